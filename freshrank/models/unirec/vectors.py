"""A vector for each item slot, under row-wise AdaGrad: a step costs only the rows that it read."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.nn.optimisers import RowAdagrad, TensorTable
from freshrank.models.nn.tensors import rows_of
from freshrank.models.unirec.attributes import Inheritance
from freshrank.models.unirec.inputs import NO_SLOT
from freshrank.models.unirec.noise import Noise

INITIAL_SPREAD = 0.02
INITIAL_SUM = 0.003  # is stored, so that a sum of 0 means that the item has not been trained
MAX_SUM = 100.0
_EPSILON = 1e-12  # for NO_SLOT, whose sum stays 0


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
    """The items' vectors, by slot, with their optimiser.

    An item that was never trained has only what it inherits. NO_SLOT has the last row, of zeros.
    Given tensors of slots, only NO_SLOT may stand twice, and the host must `mark` what changed.
    """

    def __init__(
        self, slots: int, size: int, rate: float, device: torch.device, attribute_rate: float = 0
    ) -> None:
        self.device = device
        self._rows, self._size = slots + 1, size
        untouched = np.zeros((slots + 1, size), np.float32)  # takes no memory until it is written
        self._vectors = _MirroredTable(torch.as_tensor(untouched, device=device))
        self._adagrad = RowAdagrad(self._vectors, rate, _EPSILON, MAX_SUM)
        self.inheritance = Inheritance(self._vectors, attribute_rate)

    def __getitem__(self, slots: Array) -> Tensor:
        if self.device.type == "cpu":  # one call, where torch takes five
            return torch.from_numpy(self._vectors.host.take(slots, axis=0))
        return self.at(torch.from_numpy(slots).to(self.device))

    def at(self, slots: Tensor) -> Tensor:
        """A copy, [*slots.shape, size]."""
        return rows_of(self._vectors.values, slots % self._rows)

    def on_host(self) -> Array:
        """[slots + 1, size]. From another device, only the rows that changed are fetched."""
        return self._vectors.host if self.device.type == "cpu" else self._vectors.mirrored()

    def begin(self, slots: Tensor, noise: Noise) -> None:
        """Add a random vector to each of these items that has not been trained."""
        rows, sums = slots % self._rows, self._adagrad.sums.values
        fresh = (sums[rows] == 0) & (slots != NO_SLOT)
        drawn = noise.normal(len(slots), self._size) * (INITIAL_SPREAD * fresh[:, None])
        self._vectors.values.index_add_(0, rows, drawn)
        sums.index_add_(0, rows, INITIAL_SUM * fresh)

    def begin_on_host(self, slots: Array, random: np.random.Generator) -> None:
        """The same, with draws for those items alone."""
        sums = self._adagrad.sums
        if len(fresh := slots[sums.read(slots) == 0]):
            drawn = random.standard_normal((len(fresh), self._size), np.float32)
            self._vectors.write(fresh, self._vectors.read(fresh) + INITIAL_SPREAD * drawn)
            sums.write(fresh, np.full(len(fresh), INITIAL_SUM, np.float32))
            self.mark(fresh)

    def inherit(self, slots: Tensor, traits: Tensor) -> None:
        self.inheritance.renew(slots % self._rows, traits)

    def step(self, slots: Tensor, gradient: Tensor) -> None:
        self._adagrad.apply(slots % self._rows, gradient.where((slots != NO_SLOT)[:, None], 0))

    def step_on_host(self, slots: Array, gradient: Array) -> None:
        self._adagrad.apply_on_host(Ragged(np.arange(len(slots) + 1), slots), gradient)

    def mark(self, slots: Array) -> None:
        self._adagrad.mark(slots)
        self._vectors.stale[slots] = True

    def endow(self, slots: Array, traits: Array) -> None:
        """Give distinct new items what they inherit, ahead of any step that reads them."""
        described = np.flatnonzero(traits[:, :1].any(1))
        if len(slots := slots[described]):
            self.inherit(
                *(
                    torch.from_numpy(one).to(self.device, non_blocking=True)
                    for one in (slots, traits[described])
                )
            )
            self._vectors.dirty[slots] = self.inheritance.shares.dirty[slots] = CHANGED
            self._vectors.stale[slots] = True

    def reset(self, slots: Array) -> None:
        for table in self.tables().values():
            if len(written := slots[table.dirty[slots] > 0]):
                table.clear(written)
                table.dirty[written] = CHANGED

    def tables(self) -> dict[str, Table]:
        """Those that are by slot."""
        return {
            "vectors": self._vectors,
            "sums": self._adagrad.sums,
            "shares": self.inheritance.shares,
        }
