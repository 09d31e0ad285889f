"""The items that the ranker's first pass scores, laid out for one scan after another."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.keysets import cell_of, cells_for

_MOST_TOKENS = 256  # the commonest attributes of a pool are looked up for each user
KEPT_TRAITS = 509  # a prime


class Pool(NamedTuple):
    """Some items, made ready to be scored for any user until the model changes."""

    keys: Array  # [items], distinct
    scores: Array  # [items] float32: the parts that are the same for everyone
    vectors: Array  # [SIZE, items] float32
    inverse_lengths: Array  # [items] float32, of the vectors
    tokens: Array  # the attributes that are looked up
    holders: Ragged  # for each of those, the items that have it
    cells: Array  # the keys as a set
    items: Array  # by cell
    traits: Array  # [KEPT_TRAITS] a cache of profiles' and contexts' tokens, which users share
    trait_weights: Array  # [KEPT_TRAITS, tokens] float32

    @staticmethod
    def of(
        keys: Array,
        scores: Array,
        vectors: Array,
        inverse_lengths: Array,
        tokens: Array,
        numbers: Ragged,
    ) -> "Pool":
        """`numbers` has each item's attributes, as places in the distinct `tokens`."""
        counts = np.bincount(numbers.values)
        kept = np.argsort(-counts, kind="stable")[:_MOST_TOKENS]
        holders = Ragged(*_holders(numbers, counts, kept))
        cache = np.zeros(KEPT_TRAITS, np.int64), np.empty((KEPT_TRAITS, len(kept)), np.float32)
        return Pool(
            keys, scores, vectors, inverse_lengths, tokens[kept], holders, *_index(keys), *cache
        )

    def only(self, is_kept: Array) -> "Pool":
        """The other items are never offered."""
        return self._replace(scores=np.where(is_kept, self.scores, -np.inf))


@kernel
def _holders(numbers: Ragged, counts: Array, kept: Array) -> tuple[Array, Array]:
    """As a `Ragged`, the rows that have each of the `kept` numbers."""
    starts, next_free = np.zeros(len(kept) + 1, np.int64), np.full(len(counts), -1)
    for i, number in enumerate(kept):
        next_free[number], starts[i + 1] = starts[i], starts[i] + counts[number]
    rows = np.empty(starts[-1], np.uint32)
    for row in range(len(numbers.starts) - 1):
        for number in numbers.values[numbers.starts[row] : numbers.starts[row + 1]]:
            if next_free[number] >= 0:
                rows[next_free[number]] = row
                next_free[number] += 1
    return starts, rows


@kernel
def _index(keys: Array) -> tuple[Array, Array]:
    cells = np.zeros(cells_for(len(keys)), np.int64)
    items = np.full(len(cells), -1, np.int32)
    for item, key in enumerate(keys):
        cell = cell_of(cells, key)
        cells[cell], items[cell] = key, item
    return cells, items
