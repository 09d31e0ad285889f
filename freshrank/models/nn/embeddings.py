"""A hashed embedding table under sparse row-wise AdaGrad: a step costs only the rows it read.

It is read in bags: a `Ragged` of row numbers on the host, or `Bags` on any device.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from freshrank.kernels.columns import Ragged
from freshrank.kernels.jit import inlined
from freshrank.kernels.tables import Table
from freshrank.models.nn.optimisers import RowAdagrad, TensorTable

PADDING = 0  # the row that stays zero
INITIAL_SUM = 0.1
MAX_SUM = 1000.0  # the accumulator's cap, which keeps a floor under every learning rate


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
        self.vectors = TensorTable.zeros((rows + 1, size), device)
        self._adagrad = RowAdagrad(self.vectors, rate, INITIAL_SUM, MAX_SUM)

    def step(self, bags: Bags, gradient: Tensor) -> None:
        """Train on the gradient of the bags' means. The host must `mark` the rows."""
        self._adagrad.apply(bags.rows, gradient[bags.bag] * bags.share[:, None])

    def mark(self, bags: Ragged) -> None:
        self._adagrad.mark(bags.values)

    def tables(self) -> dict[str, Table]:
        return {"vectors": self.vectors, "sums": self._adagrad.sums}
