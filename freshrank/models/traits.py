"""What each item is made of, remembered by its id, as a user's sequences hold only ids."""

import numpy as np

from freshrank.columns import Array, Ragged
from freshrank.jit import kernel
from freshrank.models.tables import CHANGED, ArrayTable

MAX_TRAITS = 14  # with the item's key, one cache line
_SPANS = np.array([1, 2, 4, 8, 64])  # the newest behaviours
OVERLAPS = 3 * len(_SPANS)

_ENTRY = np.dtype([("item", "<i8"), ("traits", "<i4", (MAX_TRAITS,))])


def padded(rows: Ragged) -> Array:
    """The first MAX_TRAITS values of each row, padded with 0."""
    filled = np.arange(MAX_TRAITS) < rows.sizes[:, None]
    traits = np.zeros(filled.shape, np.int32)
    traits[filled] = rows.values[(rows.starts[:-1, None] + np.arange(MAX_TRAITS))[filled]]
    return traits


class Traits:
    """The embedding rows of items' attributes. Of two items that collide, the later one stays."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, _ENTRY)

    def remember(self, items: Array, traits: Array) -> None:
        entries, slots = np.empty(len(items), _ENTRY), items % len(self.table.values)
        entries["item"], entries["traits"] = items, traits
        before = self.table.read(slots)
        self.table.write(slots, entries)
        self.table.marks[slots[self.table.read(slots) != before]] = CHANGED

    def recall(self, items: Array) -> Array:
        """An item that is not remembered has no traits."""
        entries = self.table.read(items % len(self.table.values))
        traits: Array = entries["traits"] * (entries["item"] == items)[:, None]
        return traits


def overlaps(targets: Array, owner: Array, history: Array, traits: Array) -> Array:
    """How many traits each target shares with the newest few behaviours of each sequence.

    `history[owner[i]]` holds target i's sequences, as numbers of rows of `traits`.
    """
    shared = np.zeros((len(targets), *history.shape[1:]), np.float32)
    _share(targets, owner, history, traits, shared)
    within = np.arange(history.shape[2])[:, None] < _SPANS
    return np.log1p(shared.reshape(-1, len(within)) @ within).reshape(-1, OVERLAPS)


@kernel
def _share(targets: Array, owner: Array, history: Array, traits: Array, shared: Array) -> None:
    for row in range(len(targets)):
        for sequence in range(history.shape[1]):
            for at in range(history.shape[2]):
                item, count = history[owner[row], sequence, at], 0
                for i in range(MAX_TRAITS):
                    if not traits[item, i]:
                        break
                    for j in range(MAX_TRAITS):
                        count += traits[item, i] == targets[row, j]
                shared[row, sequence, at] = count
