"""Tables that each hold some of the columns of one row of a tensor."""

import numpy as np
import torch

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import CHANGED
from freshrank.models.engines.devices import torch_threads
from freshrank.models.nn.optimisers import TensorTable


class Part:
    """A table of one row: some entries along the last axis of another such table.

    Cleared, as by a snapshot that lacks it, it returns to the values that it began with.
    """

    def __init__(self, whole: TensorTable, entries: Array | None = None) -> None:
        self.served, self.trained = whole.served, whole.trained
        self.dirty: Array = np.full(1, CHANGED, np.uint8)
        self._values = whole.values
        self._entries = (
            slice(None) if entries is None else torch.from_numpy(entries).to(whole.values.device)
        )
        self._first = self._values[..., self._entries].clone()

    @property
    def tensor(self) -> torch.Tensor:
        """Its row, on its own device. It may be a copy."""
        return self._values[0][..., self._entries]

    @tensor.setter
    def tensor(self, values: torch.Tensor) -> None:
        self._values[0][..., self._entries] = values.to(self._values.device)

    @torch_threads(1)
    def read(self, rows: Array) -> Array:
        return self._values[: len(rows), ..., self._entries].cpu().numpy().copy()

    @torch_threads(1)
    def write(self, rows: Array, values: Array) -> None:
        if len(rows):
            self._values[..., self._entries] = torch.tensor(values, device=self._values.device)

    @torch_threads(1)
    def clear(self, rows: Array) -> None:
        if len(rows):
            self._values[..., self._entries] = self._first


def divide(
    name: str, whole: TensorTable, owners: Array | None, kinds: list[str]
) -> dict[str, Part]:
    """`owners` has bit k set for each entry that belongs to `kinds[k]`, which names its part."""
    if owners is None:
        return {name: Part(whole)}
    parts = {}
    for bits in np.unique(owners).tolist():
        suffix = "+".join(kind for k, kind in enumerate(kinds) if bits >> k & 1)
        parts[f"{name}.{suffix}" if bits else name] = Part(whole, np.flatnonzero(owners == bits))
    return parts
