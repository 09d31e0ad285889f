"""A vector for each item slot, under row-wise AdaGrad: a step costs only the rows that it read."""

import math
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.nn.optimisers import TensorTable, finite_rows
from freshrank.models.unirec.arithmetic import add, dot
from freshrank.models.unirec.inputs import NO_SLOT
from freshrank.models.unirec.noise import Noise

INITIAL_SPREAD = 0.02
INITIAL_SUM = 0.03
MAX_SUM = 100.0  # the accumulator's cap, which keeps a floor under every learning rate


class Borrowed(NamedTuple):
    """The rows that one training step reads on a device. Only NO_SLOT may stand twice."""

    slots: Tensor
    vectors: Tensor
    sums: Tensor


class _MirroredTable(TensorTable):
    """A table on any device, which a search can read on the host."""

    def __init__(self, values: Tensor) -> None:
        super().__init__(values)
        self.stale = np.zeros(len(values), bool)

    def write(self, rows: Array, values: Array) -> None:
        super().write(rows, values)
        self.stale[rows] = True

    def clear(self, rows: Array) -> None:
        super().clear(rows)
        self.stale[rows] = True

    def mirrored(self) -> Array:
        rows = np.flatnonzero(self.stale)
        self._mirror[rows], self.stale[rows] = self.read(rows), False
        return self._mirror

    @cached_property
    def _mirror(self) -> Array:
        return np.zeros(self.values.shape, np.float32)


class ItemVectors:
    """An item that was never trained has zeros, as does NO_SLOT, which has a last row to itself."""

    def __init__(self, slots: int, size: int, rate: float, device: torch.device) -> None:
        self.device = device
        self._rate = float(rate)
        untouched = np.zeros((slots + 1, size), np.float32)  # takes no memory until it is written
        self._vectors = _MirroredTable(torch.as_tensor(untouched, device=device))
        self._sums = TensorTable(torch.zeros(slots + 1, device=device), served=False)

    def __getitem__(self, slots: Array) -> Tensor:
        return self._vectors.values[torch.from_numpy(slots)]

    def on_host(self) -> Array:
        """A row for each slot. From another device, only the rows that changed are fetched."""
        return self._vectors.host if self.device.type == "cpu" else self._vectors.mirrored()

    def begin(self, slots: Array, random: np.random.Generator) -> None:
        """Give a random vector to each of these items that has none."""
        if len(fresh := slots[self._sums.read(slots) == 0]):
            shape = len(fresh), self._vectors.values.shape[1]
            self._vectors.write(fresh, INITIAL_SPREAD * random.standard_normal(shape, np.float32))
            self._sums.write(fresh, np.full(len(fresh), INITIAL_SUM, np.float32))
            self.mark(fresh)

    def step_on_host(self, slots: Array, gradient: Array) -> None:
        self.mark(slots[_adagrad(self._vectors.host, self._sums.host, slots, gradient, self._rate)])

    def borrow(self, slots: Tensor, noise: Noise) -> Borrowed:
        """Those rows as `begin` would leave them. Changes nothing."""
        vectors, sums = self._vectors.values[slots], self._sums.values[slots]
        fresh = (sums == 0) & (slots != NO_SLOT)
        vectors += INITIAL_SPREAD * noise.normal(*vectors.shape) * fresh[:, None]
        return Borrowed(slots, vectors, sums + INITIAL_SUM * fresh)

    def step(self, borrowed: Borrowed, gradient: Tensor) -> None:
        """`step_on_host` as tensor operations. The host must `mark` the rows."""
        slots, vectors, sums = borrowed
        gradient = finite_rows(gradient) * (slots != NO_SLOT)[:, None]
        sums = (sums + gradient.square().mean(1)).clamp(max=MAX_SUM)
        rates = self._rate * sums.clamp(min=INITIAL_SUM).rsqrt()
        self._vectors.values[slots] = vectors.detach() - rates[:, None] * gradient
        self._sums.values[slots] = sums

    def mark(self, slots: Array) -> None:
        self._vectors.dirty[slots] = self._sums.dirty[slots] = CHANGED
        self._vectors.stale[slots] = True

    def reset(self, slots: Array) -> None:
        for table in self.tables().values():
            if len(written := slots[table.dirty[slots] > 0]):
                table.clear(written)
                table.dirty[written] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {"vectors": self._vectors, "sums": self._sums}


@kernel
def _adagrad(vectors: Array, sums: Array, slots: Array, gradient: Array, rate: float) -> Array:
    moved = np.zeros(len(slots), np.bool_)
    for row, slot in enumerate(slots):
        square = dot(gradient[row], gradient[row]) / vectors.shape[1]
        if 0 < square < math.inf:
            sums[slot], moved[row] = min(sums[slot] + square, MAX_SUM), True
            add(vectors[slot], np.float32(-rate / math.sqrt(sums[slot])), gradient[row])
    return moved
