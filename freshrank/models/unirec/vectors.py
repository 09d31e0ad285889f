"""A vector for each item slot, under row-wise AdaGrad: a step costs only the rows that it read."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freshrank.columns import Array
from freshrank.models.optimisers import TensorTable, finite_rows
from freshrank.models.tables import CHANGED, Table
from freshrank.models.unirec.inputs import NO_SLOT

INITIAL_SPREAD = 0.02
INITIAL_SUM = 0.03
MAX_SUM = 100.0  # the accumulator's cap, which keeps a floor under every learning rate


class Borrowed:
    """The distinct rows that one training step reads, gathered once to collect their gradients."""

    def __init__(self, slots: Array, values: Tensor) -> None:
        self.slots = slots  # sorted, so NO_SLOT is the first
        self.values = values.requires_grad_()

    def places(self, slots: Array) -> Array:
        return np.searchsorted(self.slots, slots)

    def __getitem__(self, slots: Array) -> Tensor:
        return _rows(self.values, self.places(slots))


class ItemVectors:
    """An item that was never trained has zeros, as does NO_SLOT, which has a last row to itself."""

    def __init__(self, slots: int, size: int, rate: float, device: torch.device) -> None:
        self._rate = rate
        untouched = np.zeros((slots + 1, size), np.float32)  # takes no memory until it is written
        self._vectors = TensorTable(torch.as_tensor(untouched, device=device))
        self._sums = TensorTable(torch.zeros(slots + 1, device=device), served=False)

    def __getitem__(self, slots: Array) -> Tensor:
        return _rows(self._vectors.values, slots % len(self._vectors.marks))

    def on_host(self) -> Array:
        """A row for each slot. Only from another device is it a copy."""
        return self._vectors.values.cpu().numpy()

    def borrow(self, wanted: Sequence[Array], random: np.random.Generator) -> Borrowed:
        slots = np.unique(np.concatenate([[NO_SLOT], *(part.ravel() for part in wanted)]))
        fresh = slots[1:][self._sums.read(slots[1:]) == 0]
        if len(fresh):
            shape = len(fresh), self._vectors.values.shape[1]
            self._vectors.write(fresh, INITIAL_SPREAD * random.standard_normal(shape, np.float32))
            self._sums.write(fresh, np.full(len(fresh), INITIAL_SUM, np.float32))
        return Borrowed(slots, self[slots])

    def step(self, borrowed: Borrowed) -> None:
        assert borrowed.values.grad is not None
        slots, gradient = borrowed.slots[1:], finite_rows(borrowed.values.grad[1:])
        rows = torch.as_tensor(slots, device=gradient.device)
        sums = (self._sums.values[rows] + gradient.square().mean(1)).clamp_(max=MAX_SUM)
        self._sums.values[rows] = sums
        rates = sums.rsqrt().mul_(-self._rate)[:, None]
        moved = borrowed.values.detach()[1:].addcmul(gradient, rates)
        self._vectors.values.index_copy_(0, rows, moved)
        self._vectors.marks[slots] = self._sums.marks[slots] = CHANGED

    def reset(self, slots: Array) -> None:
        for table in self.tables().values():
            written = slots[table.marks[slots] > 0]
            table.clear(written)
            table.marks[written] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {"vectors": self._vectors, "sums": self._sums}


def _rows(table: Tensor, rows: Array) -> Tensor:
    chosen = table.index_select(0, torch.as_tensor(rows.ravel(), device=table.device))
    return chosen.view(*rows.shape, table.shape[1])
