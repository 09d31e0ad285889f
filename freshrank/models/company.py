"""What a user has been shown, and whom an item has been shown to.

A feed does not choose at random, so these say something before any label has arrived.
"""

import numpy as np

from freshrank.columns import Array
from freshrank.jit import kernel
from freshrank.models import beliefs, counters
from freshrank.models.base import CLICKS, HEADS, Batch
from freshrank.models.crosses import ATTRIBUTE, ITEM, USER, USER_LATELY
from freshrank.models.tables import CHANGED, ArrayTable

_RATES = np.array([[0.5, 0.1], [0.05, 0.05]])  # of a user's two moving averages, and an item's
WIDTH = _RATES.size

_ENTRY = np.dtype([("key", "<i8"), ("averages", "<f4", (2,))])


class Company:
    """Averages the appeal of a user's items, and the eagerness and activity of an item's users."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, _ENTRY)

    def walk(self, batch: Batch, rows: Array, counted: Array, *, shown: bool) -> Array:
        """Describe those rows in order. If they were `shown`, each then joins the averages."""

        def belief(group: int) -> Array:
            means: Array = counted[rows, counters.COUNTED + beliefs.MEANS + group * HEADS + CLICKS]
            return means

        appeal, eagerness = belief(ITEM) + belief(ATTRIBUTE), belief(USER) + belief(USER_LATELY)
        activity = counted[rows, USER * counters.PER_GROUP]
        values = np.column_stack([appeal, appeal, eagerness, activity])
        keys = np.column_stack([~batch.views.facts["user"][rows], batch.item[rows]])
        _walk(self.table.values, self.table.marks, keys, values, shown)
        return values


@kernel
def _walk(table: Array, marks: Array, keys: Array, values: Array, shown: bool) -> None:
    """Swap each value for the average that it is about to join."""
    for row in range(len(keys)):
        for side in range(2):
            slot = keys[row, side] % len(table)
            entry, known = table[slot], table[slot].key == keys[row, side]
            for i in range(2):
                value = values[row, 2 * side + i]
                average = values[row, 2 * side + i] = entry.averages[i] if known else 0.0
                if shown:
                    rate = _RATES[side, i] if known else 1.0
                    entry.averages[i] = average + rate * (value - average)
            if shown:
                entry.key, marks[slot] = keys[row, side], CHANGED
