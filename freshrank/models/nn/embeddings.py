"""A hashed embedding table, which is read and trained in bags of rows.

The bags are a `Ragged` of row numbers on the host, or `Bags` on any device.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, kernel
from freshrank.kernels.tables import Table
from freshrank.models.nn.optimisers import AHEAD, RowAdagrad, TensorTable, prefetch_row

INITIAL_SUM = 0.1
MAX_SUM = 1000.0
SIGNATURES = 4093


@inlined
def row_of(key: int, rows: int) -> int:
    """Never row 0, which stands for nothing."""
    return 1 + key % rows


class Bags(NamedTuple):
    """Bags of rows as tensors: each reading of a row, with the bag that it is for."""

    rows: Tensor  # [readings]
    bag: Tensor  # [readings]
    is_real: Tensor  # [readings] false on padding
    sizes: Tensor  # [bags]

    @staticmethod
    def of(sizes: Tensor, rows: Tensor, table_rows: int) -> "Bags":
        """Any `rows` after the last bag's end are padding."""
        reading, ends = torch.arange(len(rows), device=rows.device), sizes.cumsum(0)
        is_real = reading < ends[-1]
        # Padding is spread out, as atomic additions to one address would wait for each other.
        bag = torch.searchsorted(ends, reading, right=True).where(is_real, reading % len(sizes))
        return Bags(rows.where(is_real, reading % table_rows), bag, is_real, sizes)


class Embedded(NamedTuple):
    """A vector for each bag. Autograd starts here, so no gradient is as large as the table."""

    vectors: Tensor  # [bags, size]
    train: Callable[[Tensor], None]  # takes their gradient; the host must then `mark` the rows


class Embeddings:
    """Rows start at zero, so an id that was never trained adds nothing to a prediction."""

    def __init__(self, rows: int, size: int, rate: float, device: torch.device) -> None:
        self.rows = rows
        self.vectors = TensorTable.zeros((rows + 1, size), device)
        self._adagrad = RowAdagrad(self.vectors, rate, INITIAL_SUM, MAX_SUM)
        # The same in every process: RandomState's stream is frozen.
        signs = np.random.RandomState(0).choice([-0.5, 0.5], (SIGNATURES, size - 1))
        self._signs = np.pad(signs, [(0, 0), (0, 1)]).astype(np.float32)
        self._signatures = torch.from_numpy(self._signs).to(device)

    def read(self, bags: Ragged | Bags, *, as_items: bool = False) -> Embedded:
        """The mean of each bag's rows, and zeros for an empty one.

        An item is instead the sum of its id and its attributes, over the root of their number.
        Each adds a fixed random signature to all but its last number, so that items that share an
        attribute are alike before anything has been learned about it.
        """
        if isinstance(bags, Ragged):
            vectors, scales = _read(self.vectors.host, self._signs, *bags, as_items)
            return Embedded(
                torch.from_numpy(vectors),
                lambda gradient: self._adagrad.apply_on_host(bags, gradient.numpy() * scales),
            )
        rows, bag, is_real, sizes = bags
        parts, counts = self.vectors.values[rows], sizes[bag].clamp(min=1)
        if as_items:
            parts, counts = parts + self._signatures[rows % SIGNATURES], counts.sqrt()
        shares = (is_real / counts)[:, None]
        return Embedded(
            parts.new_zeros(len(sizes), parts.shape[1]).index_add_(0, bag, parts * shares),
            lambda gradient: self._adagrad.apply(rows, gradient[bag] * shares),
        )

    def mark(self, bags: Ragged) -> None:
        self._adagrad.mark(bags.values)

    def tables(self) -> dict[str, Table]:
        return {"vectors": self.vectors, "sums": self._adagrad.sums}


@kernel
def _read(
    table: Array, signatures: Array, starts: Array, rows: Array, as_items: bool
) -> tuple[Array, Array]:
    """The bags' vectors, and what each one's sum was multiplied by, [bags, 1]."""
    count, size = len(starts) - 1, table.shape[1]
    vectors, scales = np.zeros((count, size), np.float32), np.empty((count, 1), np.float32)
    for bag in range(count):
        readings = np.float32(max(starts[bag + 1] - starts[bag], 1))
        scale = scales[bag, 0] = np.float32(1) / (np.sqrt(readings) if as_items else readings)
        for at in range(starts[bag], starts[bag + 1]):
            prefetch_row(table, rows[min(at + AHEAD, len(rows) - 1)])
            row = np.uint64(rows[at])  # unsigned, so that no index is checked for a minus sign
            if as_items:
                signature = row % np.uint64(SIGNATURES)
                for j in range(size):
                    vectors[bag, j] += scale * (table[row, j] + signatures[signature, j])
            else:
                for j in range(size):
                    vectors[bag, j] += scale * table[row, j]
    return vectors, scales
