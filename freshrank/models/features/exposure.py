"""Exposure statistics: what a user has been shown, and whom an item has been shown to.

A feed does not choose at random, so these say something before any label has arrived.
"""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.features.counters import LoggedLayout
from freshrank.models.features.crosses import ATTRIBUTE, ITEM, USER, USER_LATELY
from freshrank.models.linear import bayesian_lr
from freshrank.schema.features import Batch
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD

_RATES = np.array([[0.5, 0.1], [0.05, 0.05]])  # of a user's two moving averages, and an item's
WIDTH = _RATES.size

_ENTRY = np.dtype([("key", "<i8"), ("averages", "<f4", (2,))])
_LOGGED = LoggedLayout(len(BUILT_IN))
# Where the logged features have the click weights that make up an item's bias, and a user's.
_ITEM, _ATTRIBUTES, _USER, _LATELY = (
    _LOGGED.line(bayesian_lr.MEANS + group) + CLICK_HEAD
    for group in (ITEM, ATTRIBUTE, USER, USER_LATELY)
)
_ACTIVITY = _LOGGED.seen(USER)
_ROWS_AHEAD = 8


class ExposureStats:
    """Moving averages of the bias of a user's items, and of the bias and activity of an item's
    users."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, _ENTRY, trained=True)

    def walk(self, batch: Batch, rows: Array, logged: Array, sides: Array) -> Array:
        """Describe those rows in order. Each then joins the averages of as many `sides` as it has:
        none, its user's, or its item's too."""
        averages, table = np.empty((len(rows), WIDTH), np.float32), self.table
        keys = np.column_stack([~batch.views.facts["user"][rows], batch.item[rows]])
        _walk(table.values, table.dirty, keys, rows, logged, sides, averages)
        return averages


@kernel
def _walk(
    table: Array, dirty: Array, keys: Array, rows: Array, logged: Array, sides: Array, out: Array
) -> None:
    """Give each row the averages as they stand before it joins them."""
    for at, row in enumerate(rows):
        item_bias = logged[row, _ITEM] + logged[row, _ATTRIBUTES]
        user_bias = logged[row, _USER] + logged[row, _LATELY]
        values = item_bias, item_bias, user_bias, logged[row, _ACTIVITY]
        for side in range(2):
            prefetch(table, keys[min(at + _ROWS_AHEAD, len(rows) - 1), side] % len(table))
            slot = keys[at, side] % len(table)
            entry, known = table[slot], table[slot].key == keys[at, side]
            shown = side < sides[at]
            for i in range(2):
                average = out[at, 2 * side + i] = entry.averages[i] if known else 0.0
                if shown:
                    rate = _RATES[side, i] if known else 1.0
                    entry.averages[i] = average + rate * (values[2 * side + i] - average)
            if shown:
                entry.key, dirty[slot] = keys[at, side], CHANGED
