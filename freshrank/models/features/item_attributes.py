"""Each item's attributes, remembered by its id, as a user's sequences hold only ids."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, prefetch, routine
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.nn.embeddings import row_of

MAX_ATTRIBUTES = 14  # with the item's key, one cache line
_SPANS = (1, 2, 4, 8, 64)  # the newest behaviours
OVERLAPS = 3 * len(_SPANS)
_AHEAD = 12  # entries between a prefetch and its use

_ENTRY = np.dtype([("item", "<i8"), ("attributes", "<i4", (MAX_ATTRIBUTES,))])


@kernel
def attribute_rows(tokens: Ragged, rows: Array, table_rows: int) -> Array:
    """The embedding rows of the first MAX_ATTRIBUTES attributes of each row, padded with 0."""
    attributes = np.zeros((len(rows), MAX_ATTRIBUTES), np.int32)
    for i, row in enumerate(rows):
        first, kept = tokens.starts[row], 0
        for j in range(min(tokens.starts[row + 1] - first, MAX_ATTRIBUTES)):
            if tokens.values[first + j] >= 0:  # not a word or a vector
                attributes[i, kept] = row_of(tokens.values[first + j], table_rows)
                kept += 1
    return attributes


class ItemAttributeCache:
    """Items' attributes, as embedding rows. Of two items that collide, the later one stays."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(rows, _ENTRY)

    def remember(self, items: Array, attributes: Array) -> None:
        _remember(self.table.values, self.table.dirty, items, attributes)

    def recall(self, items: Array) -> Array:
        """An item that is not remembered has no attributes."""
        return _recall(self.table.values, items)


def overlaps(
    targets: Array, group: Array, history: Array, lengths: Array, attributes: Array
) -> Array:
    """How many attributes each target shares with the newest few behaviours of each sequence.

    `history[:, group[i]]` holds target i's sequences, as numbers of rows of `attributes`.
    """
    scaled: Array = np.log(1 + _count_shared(targets, group, history, lengths, attributes))
    return scaled.reshape(-1, OVERLAPS)


@kernel
def _remember(entries: Array, dirty: Array, items: Array, attributes: Array) -> None:
    for i, item in enumerate(items):
        slot = item % len(entries)
        entry = entries[slot]
        changed, entry.item = entry.item != item, item
        for j in range(MAX_ATTRIBUTES):
            changed |= entry.attributes[j] != attributes[i, j]
            entry.attributes[j] = attributes[i, j]
        if changed:
            dirty[slot] = CHANGED


@kernel
def _recall(entries: Array, items: Array) -> Array:
    attributes = np.zeros((len(items), MAX_ATTRIBUTES), np.int32)
    slots = items % len(entries)
    for i, item in enumerate(items):
        coming = slots[min(i + _AHEAD, len(items) - 1)]
        prefetch(entries, coming)
        prefetch(entries, coming + 1)  # the table need not begin on a cache line
        entry = entries[np.uint64(slots[i])]
        if entry.item == item:
            for j in range(MAX_ATTRIBUTES):
                attributes[i, j] = entry.attributes[j]
    return attributes


@kernel
def _count_shared(
    targets: Array, group: Array, history: Array, lengths: Array, attributes: Array
) -> Array:
    """A history's attributes are first laid end to end, which is once for all of its rows. Each of
    a target's is then compared with them all in one long loop, which takes vector instructions."""
    kinds, _, longest = history.shape
    counts = np.empty((len(targets), kinds, len(_SPANS)), np.float32)
    seen = np.empty(kinds * longest * MAX_ATTRIBUTES, np.int32)
    hits, ends = np.empty_like(seen), np.empty((kinds, len(_SPANS)), np.uint64)
    for row, own in enumerate(group):
        if not row or own != group[row - 1]:
            _lay_out(history, lengths, own, attributes, seen, ends)
        laid = ends[-1, -1]
        hits[:laid] = 0
        for wanted in targets[row]:
            if not wanted:
                break
            for entry in range(laid):
                hits[entry] += seen[entry] == wanted
        start = np.uint64(0)
        for kind in range(kinds):
            shared = 0
            for span in range(len(_SPANS)):
                for entry in range(start, ends[kind, span]):
                    shared += hits[entry]
                counts[row, kind, span], start = shared, ends[kind, span]
    return counts


@routine
def _lay_out(
    history: Array, lengths: Array, group: int, attributes: Array, seen: Array, ends: Array
) -> None:
    """Fill in `seen`, and where each span of each sequence `ends` in it."""
    end = np.uint64(0)  # unsigned, so that no index is checked for a minus sign
    for kind in range(len(history)):
        at = 0
        for span in range(len(_SPANS)):
            while at < min(_SPANS[span], lengths[kind, group]):
                item = np.uint64(history[kind, group, at])
                for j in range(MAX_ATTRIBUTES):
                    if not attributes[item, j]:
                        break
                    seen[end] = attributes[item, j]
                    end += np.uint64(1)
                at += 1
            ends[kind, span] = end
