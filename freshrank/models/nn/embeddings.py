"""A hashed embedding table under sparse row-wise AdaGrad: a step costs only the rows it read.

It is read in bags: a `Ragged` of row numbers on the host, or `Bags` on any device.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, kernel, loop, prefetch
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.lanes import RUN, load, store
from freshrank.models.nn.optimisers import TensorTable, finite_rows

PADDING = 0  # the row that stays zero
INITIAL_SUM = 0.1
MAX_SUM = 1000.0  # the accumulator's cap, which keeps a floor under every learning rate
_AHEAD = 24  # rows between a prefetch and its use


@inlined
def row_of(key: int, rows: int) -> int:
    """Key 0 means that there is nothing."""
    return 1 + key % rows if key else PADDING


class Bags(NamedTuple):
    """Each reading of a row, with its bag and its share of that bag's mean."""

    rows: Tensor
    bag: Tensor
    share: Tensor
    sizes: Tensor  # of each bag

    @staticmethod
    def of(sizes: Tensor, rows: Tensor, table_rows: int) -> "Bags":
        """Any `rows` after the last bag's end get no share."""
        place, ends = torch.arange(len(rows), device=rows.device), sizes.cumsum(0)
        real = place < ends[-1]
        # The rest are spread out, as atomic additions to one address would wait for each other.
        bag = torch.searchsorted(ends, place, right=True).where(real, place % len(sizes))
        rows = rows.where(real, place % table_rows)
        return Bags(rows, bag, (real & (rows != PADDING)) / sizes[bag].clamp(min=1), sizes)

    def means(self, table: Tensor) -> Tensor:
        """An empty bag gives zeros. Rows wrap around a table that is too short."""
        parts = table[self.rows % len(table)] * self.share[:, None]
        return parts.new_zeros(len(self.sizes), parts.shape[1]).index_add_(0, self.bag, parts)


class Embeddings:
    """Rows start at zero, so an id that was never trained adds nothing to a prediction."""

    def __init__(self, rows: int, size: int, rate: float, device: torch.device) -> None:
        self.rows = rows
        self._rate = float(rate)
        self.vectors = TensorTable.zeros((rows + 1, size), device)
        self._sums = TensorTable.zeros((rows + 1,), device, served=False)

    def step(self, bags: Bags, slopes: Tensor) -> None:
        """Train on the slopes of the bags' means. The host must `mark` the rows."""
        vectors, sums = self.vectors.values, self._sums.values
        gradient = finite_rows(slopes)[bags.bag] * bags.share[:, None]
        sums.index_add_(0, bags.rows, gradient.square().mean(1))
        rates = (sums[bags.rows].clamp(max=MAX_SUM) + INITIAL_SUM).rsqrt() * -self._rate
        vectors.index_add_(0, bags.rows, gradient * rates[:, None])

    def step_on_host(self, bags: Ragged, slopes: Array) -> None:
        """The same update as a loop, which a CPU runs many times faster."""
        _adagrad(self.vectors.host, self._sums.host, *bags, slopes, self._rate)

    def mark(self, bags: Ragged) -> None:
        _mark(self.vectors.dirty, self._sums.dirty, bags.values)

    def tables(self) -> dict[str, Table]:
        return {"vectors": self.vectors, "sums": self._sums}


@kernel
def bag_means(table: Array, starts: Array, rows: Array) -> Array:
    """`Bags.means` on the host, for rows that are within the table."""
    means = np.zeros((len(starts) - 1, table.shape[1]), np.float32)
    for bag in range(len(means)):
        first, last = starts[bag], starts[bag + 1]
        share = np.float32(1) / np.float32(last - first)
        for at in range(first, last):
            _prefetch_row(table, rows[min(at + _AHEAD, len(rows) - 1)])
            _add_row(means, bag, table, rows[at], share)
    return means


@kernel
def _adagrad(
    vectors: Array, sums: Array, starts: Array, rows: Array, slopes: Array, rate: float
) -> None:
    size, finite = vectors.shape[1], np.empty(len(slopes), np.bool_)
    for bag in range(len(slopes)):
        first, last, squares = starts[bag], starts[bag + 1], np.float32(0)
        for j in range(size):
            squares += slopes[bag, j] * slopes[bag, j]
        finite[bag] = math.isfinite(squares)  # as `finite_rows` asks
        growth = squares / np.float32(size * (last - first) ** 2)
        for at in range(first, last if finite[bag] else first):
            prefetch(sums, rows[min(at + _AHEAD, len(rows) - 1)])
            if rows[at] != PADDING:
                sums[rows[at]] += growth
    for bag in range(len(slopes)):
        first, last = starts[bag], starts[bag + 1]
        pace = np.float32(-rate) / np.float32(last - first)
        for at in range(first, last if finite[bag] else first):
            _prefetch_row(vectors, rows[min(at + _AHEAD, len(rows) - 1)])
            if rows[at] != PADDING:
                spread = np.sqrt(min(sums[rows[at]], np.float32(MAX_SUM)) + np.float32(INITIAL_SUM))
                _add_row(vectors, rows[at], slopes, bag, pace / spread)


@loop
def _mark(dirty: Array, more_marks: Array, rows: Array) -> None:
    for row in rows:
        dirty[row] = more_marks[row] = CHANGED


@inlined
def _prefetch_row(table: Array, row: int) -> None:
    """Both of its ends: a row seldom fits one cache line."""
    prefetch(table, row)
    prefetch(table, row + 1)


@inlined
def _add_row(target: Array, to: int, source: Array, row: int, scale: np.float32) -> None:
    size = source.shape[1]
    for j in range(0, size - RUN + 1, RUN):
        store(target, to, j, load(target, to, j) + scale * load(source, row, j))
    for j in range(size % RUN):
        target[to, size - 1 - j] += scale * source[row, size - 1 - j]
