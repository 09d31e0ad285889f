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
_LEAST_RATE = 0.02  # of the second-hand averages, which are plain means until then
_FIRST_HAND = _RATES.size
WIDTH = 2 * _FIRST_HAND

ENTRY = np.dtype(
    [("key", "<i8"), ("averages", "<f4", (2,)), ("second_hand", "<f4", (2,)), ("seen", "<f4")]
)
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
    users.

    Each side also averages the other's averages, second hand: an item that is shown to users who
    are shown good items is likely good too.
    """

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, ENTRY, trained=True)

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
        own = out[at]
        for side in range(2):
            prefetch(table, keys[min(at + _ROWS_AHEAD, len(rows) - 1), side] % len(table))
            entry = table[keys[at, side] % len(table)]
            known = entry.key == keys[at, side]
            for i in range(2):
                own[2 * side + i] = entry.averages[i] if known else 0.0
                own[_FIRST_HAND + 2 * side + i] = entry.second_hand[i] if known else 0.0
        for side in range(sides[at]):
            slot = keys[at, side] % len(table)
            entry, known = table[slot], table[slot].key == keys[at, side]
            entry.seen = entry.seen + 1 if known else 1
            for i in range(2):
                first, second = own[2 * side + i], own[_FIRST_HAND + 2 * side + i]
                rate = _RATES[side, i] if known else 1.0
                entry.averages[i] = first + rate * (values[2 * side + i] - first)
                rate = max(1 / (entry.seen + 1), _LEAST_RATE)
                entry.second_hand[i] = second + rate * (own[2 * (1 - side) + i] - second)
            entry.key, dirty[slot] = keys[at, side], CHANGED
