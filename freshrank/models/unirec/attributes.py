"""What items inherit from their attributes, so that one with few clicks or none has a vector."""

import numpy as np
from torch import Tensor, nn

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.nn.embeddings import row_of
from freshrank.models.nn.optimisers import RowAdagrad, TensorTable
from freshrank.models.nn.tensors import rows_of
from freshrank.schema.tokens import NUMBER, mix

MOST_TRAITS = 12  # of an item
# Categories come first, then each number to within about a fifth, then to within about 0.3%.
_DROPPED_BITS = (0, 21, 15)
_INITIAL_SUM, _MAX_SUM = 0.03, 1e4
_LEAST_ROWS, _SLOTS_PER_ROW = 1024, 4


def trait_count(slots: int) -> int:
    return max(slots // _SLOTS_PER_ROW, _LEAST_ROWS)


@kernel
def traits_of(tokens: Ragged, table_rows: int) -> Array:
    """Each item's rows of the table of traits: [items, the most that one has], padded with 0."""
    traits, most = np.zeros((len(tokens.starts) - 1, MOST_TRAITS), np.int64), 0
    for item in range(len(traits)):
        count = 0
        for dropped in _DROPPED_BITS:
            for token in tokens.values[tokens.starts[item] : tokens.starts[item + 1]]:
                if count < MOST_TRAITS and (token & NUMBER != 0) == (dropped != 0):
                    traits[item, count] = row_of(mix(token >> dropped, dropped), table_rows)
                    count += 1
        most = max(most, count)
    return traits[:, :most].copy()


class Inheritance:
    """A vector for each trait (a hashed value of an attribute), and each item's share of them.

    An item's stored vector includes its share, as of the last time that training read the item.
    So a worker needs none of these tables, and a search costs the same with attributes or without.
    `traits` is always [items, any], as `traits_of` gives it.
    """

    def __init__(self, items: TensorTable, rate: float) -> None:
        (slots, size), device = items.values.shape, items.values.device
        self._items = items
        self._traits = TensorTable.zeros((1 + trait_count(slots - 1), size), device, served=False)
        self._adagrad = RowAdagrad(self._traits, rate, _INITIAL_SUM, _MAX_SUM)
        self.shares = TensorTable.zeros((slots, size), device, served=False)

    def renew(self, rows: Tensor, traits: Tensor) -> None:
        """Bring these items' shares up to date. One with no traits keeps what it has."""
        scales = _scales(traits)
        shares = _sums(self._traits.values, traits) * scales
        change = (shares - rows_of(self.shares.values, rows)) * (scales > 0)
        self._items.values.index_add_(0, rows, change)
        self.shares.values.index_add_(0, rows, change)

    def step(self, traits: Tensor, gradient: Tensor) -> None:
        """`gradient` is that of the items' vectors."""
        each = (gradient * _scales(traits))[:, None].where(traits[:, :, None] > 0, 0)
        self._adagrad.apply(traits.flatten(), each.flatten(0, 1))

    def step_on_host(self, traits: Tensor, gradient: Tensor) -> None:
        rows = traits.numpy()
        bags = Ragged.sized(np.count_nonzero(rows, axis=1), rows[rows > 0])
        self._adagrad.apply_on_host(bags, (gradient * _scales(traits)).numpy())

    def mark(self, slots: Array, traits: Array) -> None:
        self.shares.dirty[slots[traits[:, :1].any(1)]] = CHANGED
        self._adagrad.mark(traits[traits > 0])

    def tables(self) -> dict[str, Table]:
        return {"traits": self._traits, "trait_sums": self._adagrad.sums}


def _sums(table: Tensor, traits: Tensor) -> Tensor:
    """[items, size]. On a CPU, with no copy of each trait's vector."""
    if traits.is_cpu and traits.numel():
        return nn.functional.embedding_bag(traits, table, mode="sum")
    return rows_of(table, traits).sum(1)


def _scales(traits: Tensor) -> Tensor:
    """[items, 1]: one over the root of each item's number of traits, or 0 if it has none."""
    counts = (traits > 0).sum(1, keepdim=True)
    return counts.rsqrt().where(counts > 0, 0)
