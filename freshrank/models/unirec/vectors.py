"""A vector for each item slot, under row-wise AdaGrad: a step costs only the rows that it read."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from freshrank.columns import Array, distinct
from freshrank.jit import kernel
from freshrank.models.optimisers import TensorTable, finite_rows
from freshrank.models.tables import CHANGED, Table
from freshrank.models.unirec.arithmetic import add, dot
from freshrank.models.unirec.inputs import NO_SLOT
from freshrank.models.unirec.pooling import Lookup

INITIAL_SPREAD = 0.02
INITIAL_SUM = 0.03
MAX_SUM = 100.0  # the accumulator's cap, which keeps a floor under every learning rate


class Borrowed:
    """The distinct rows that one training step reads, gathered once to collect their gradients."""

    def __init__(self, slots: Array, values: Tensor) -> None:
        self.slots = slots  # sorted, so NO_SLOT is the first
        self.values = values.requires_grad_()

    def lookup(self, slots: Array) -> Lookup:
        return Lookup(self.values, self.slots.searchsorted(slots))

    def gather(self, *parts: Array) -> list[Tensor]:
        """All at once, since each gather's gradient is as large as `values`."""
        rows = self.lookup(np.concatenate([part.ravel() for part in parts])).gather()
        pieces = zip(parts, torch.split(rows, [part.size for part in parts]), strict=True)
        return [piece.view(*part.shape, rows.shape[1]) for part, piece in pieces]


class ItemVectors:
    """An item that was never trained has zeros, as does NO_SLOT, which has a last row to itself."""

    def __init__(self, slots: int, size: int, rate: float, device: torch.device) -> None:
        self._rate = rate
        untouched = np.zeros((slots + 1, size), np.float32)  # takes no memory until it is written
        self._vectors = TensorTable(torch.as_tensor(untouched, device=device))
        self._sums = TensorTable(torch.zeros(slots + 1, device=device), served=False)

    def __getitem__(self, slots: Array) -> Tensor:
        return self.lookup(slots).gather()

    def lookup(self, slots: Array) -> Lookup:
        return Lookup(self._vectors.values, slots % len(self._vectors.marks))

    def on_host(self) -> Array:
        """A row for each slot. Only from another device is it a copy."""
        return self._vectors.values.cpu().numpy()

    def borrow(self, wanted: Sequence[Array], random: np.random.Generator) -> Borrowed:
        slots = distinct(np.concatenate([[NO_SLOT], *(part.ravel() for part in wanted)]))
        fresh = slots[1:][self._sums.read(slots[1:]) == 0]
        if len(fresh):
            shape = len(fresh), self._vectors.values.shape[1]
            self._vectors.write(fresh, INITIAL_SPREAD * random.standard_normal(shape, np.float32))
            self._sums.write(fresh, np.full(len(fresh), INITIAL_SUM, np.float32))
            self._vectors.marks[fresh] = self._sums.marks[fresh] = CHANGED
        return Borrowed(slots, self[slots])

    def step(self, borrowed: Borrowed) -> None:
        assert borrowed.values.grad is not None
        slots, gradient = borrowed.slots[1:], borrowed.values.grad[1:]
        update = self._update_on_host if gradient.is_cpu else self._update_on_device
        moved = slots[update(slots, gradient)]
        self._vectors.marks[moved] = self._sums.marks[moved] = CHANGED

    def reset(self, slots: Array) -> None:
        for table in self.tables().values():
            if len(written := slots[table.marks[slots] > 0]):
                table.clear(written)
                table.marks[written] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {"vectors": self._vectors, "sums": self._sums}

    def _update_on_device(self, slots: Array, gradient: Tensor) -> Array:
        """Return which rows had a gradient."""
        rows, gradient = torch.as_tensor(slots, device=gradient.device), finite_rows(gradient)
        squares = gradient.square().mean(1)
        sums = self._sums.values[rows] = (self._sums.values[rows] + squares).clamp_(max=MAX_SUM)
        self._vectors.values.index_add_(
            0, rows, gradient * sums.rsqrt()[:, None], alpha=-self._rate
        )
        return (squares > 0).cpu().numpy()

    def _update_on_host(self, slots: Array, gradient: Tensor) -> Array:
        """The same update as a loop, which a CPU runs several times faster."""
        vectors, sums = self._vectors.values.numpy(), self._sums.values.numpy()
        return _adagrad(vectors, sums, slots, gradient.numpy(), float(self._rate))


@kernel
def _adagrad(vectors: Array, sums: Array, slots: Array, gradient: Array, rate: float) -> Array:
    moved = np.zeros(len(slots), np.bool_)
    for row, slot in enumerate(slots):
        square = dot(gradient[row], gradient[row]) / vectors.shape[1]
        if 0 < square < math.inf:
            sums[slot], moved[row] = min(sums[slot] + square, MAX_SUM), True
            add(vectors[slot], np.float32(-rate / math.sqrt(sums[slot])), gradient[row])
    return moved
