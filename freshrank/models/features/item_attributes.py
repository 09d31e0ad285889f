"""What each item is made of, remembered by its id, as a user's sequences hold only ids."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.nn.embeddings import row_of

MAX_TRAITS = 14  # with the item's key, one cache line
_SPANS = (1, 2, 4, 8, 64)  # the newest behaviours
OVERLAPS = 3 * len(_SPANS)
_AHEAD = 12  # entries between a prefetch and its use

_ENTRY = np.dtype([("item", "<i8"), ("traits", "<i4", (MAX_TRAITS,))])


@kernel
def traits_of(attributes: Ragged, rows: Array, table_rows: int) -> Array:
    """The embedding rows of the first MAX_TRAITS attributes of each row, padded with 0."""
    traits = np.zeros((len(rows), MAX_TRAITS), np.int32)
    for i, row in enumerate(rows):
        first = attributes.starts[row]
        for j in range(min(attributes.starts[row + 1] - first, MAX_TRAITS)):
            traits[i, j] = row_of(attributes.values[first + j], table_rows)
    return traits


class ItemAttributeCache:
    """The embedding rows of items' attributes. Of two items that collide, the later one stays."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, _ENTRY)

    def remember(self, items: Array, traits: Array) -> None:
        _remember(self.table.values, self.table.dirty, items, traits)

    def recall(self, items: Array) -> Array:
        """An item that is not remembered has no traits."""
        return _recall(self.table.values, items)


def overlaps(targets: Array, owner: Array, history: Array, lengths: Array, traits: Array) -> Array:
    """How many traits each target shares with the newest few behaviours of each sequence.

    `history[:, owner[i]]` holds target i's sequences, as numbers of rows of `traits`.
    """
    scaled: Array = np.log(1 + _count_shared(targets, owner, history, lengths, traits))
    return scaled.reshape(-1, OVERLAPS)


@kernel
def _remember(entries: Array, dirty: Array, items: Array, traits: Array) -> None:
    for i, item in enumerate(items):
        slot = item % len(entries)
        entry = entries[slot]
        changed, entry.item = entry.item != item, item
        for j in range(MAX_TRAITS):
            changed |= entry.traits[j] != traits[i, j]
            entry.traits[j] = traits[i, j]
        if changed:
            dirty[slot] = CHANGED


@kernel
def _recall(entries: Array, items: Array) -> Array:
    traits = np.zeros((len(items), MAX_TRAITS), np.int32)
    for i, item in enumerate(items):
        coming = items[min(i + _AHEAD, len(items) - 1)] % len(entries)
        prefetch(entries, coming)
        prefetch(entries, coming + 1)  # the table need not begin on a cache line
        entry = entries[item % len(entries)]
        if entry.item == item:
            for j in range(MAX_TRAITS):
                traits[i, j] = entry.traits[j]
    return traits


@kernel
def _count_shared(
    targets: Array, owner: Array, history: Array, lengths: Array, traits: Array
) -> Array:
    counts = np.empty((len(targets), len(history), len(_SPANS)), np.float32)
    for row, user in enumerate(owner):
        for kind in range(len(history)):
            shared = at = 0
            for span in range(len(_SPANS)):
                while at < min(_SPANS[span], lengths[kind, user]):
                    for i in range(MAX_TRAITS):
                        if not targets[row, i]:
                            break
                        item = history[kind, user, at]
                        for j in range(MAX_TRAITS):
                            shared += traits[item, j] == targets[row, i]
                    at += 1
                counts[row, kind, span] = shared
    return counts
