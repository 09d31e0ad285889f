"""The part of a module's state that no optimiser trains: its buffers and frozen parameters."""
# mypy: allow-untyped-calls

from functools import reduce

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.kernels.columns import Array
from freshrank.models.nn.optimisers import TensorTable


def stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Those of its `state_dict`, the parameters first. One that has two names stands once."""
    persistent = module.state_dict(keep_vars=True)
    buffers = {name: buffer for name, buffer in module.named_buffers() if name in persistent}
    return {**dict(module.named_parameters()), **buffers}


class Buffers:
    """A module's untrained tensors, of any types, which become views of one table of bytes."""

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        untrained = [one for one in stored_tensors(module).items() if not one[1].requires_grad]
        # The widest types come first, so that each tensor is aligned.
        self._tensors = dict(sorted(untrained, key=lambda one: -one[1].itemsize))
        sizes = [tensor.nbytes for tensor in self._tensors.values()]
        self._module = module
        self._bytes = torch.zeros(sum(sizes), dtype=torch.uint8, device=device)
        self._saved = self._bytes.clone()
        self._views = []
        for tensor, part in zip(self._tensors.values(), self._bytes.split(sizes), strict=True):
            self._views.append(part.view(tensor.dtype).view(tensor.shape).copy_(tensor))
            tensor.data = self._views[-1]
        self.table = TensorTable(self._bytes[None])

    def __len__(self) -> int:
        return len(self._tensors)

    def by_byte(self, by_element: dict[str, Array]) -> Array:
        """A value for each element of each tensor, as one for each byte of the table."""
        own = self._tensors.items()
        return np.concatenate([by_element[name].ravel().repeat(one.itemsize) for name, one in own])

    def save(self) -> None:
        """Call it before a pass in train mode."""
        self._saved.copy_(self._bytes)

    def collect(self) -> Tensor:
        """Call it after the backward pass. Return whether no value has ceased to be finite.

        A module may have replaced a buffer, as in `self.seen = self.seen + 1`, where the table
        needs it changed in place.
        """
        verdicts = [torch.ones((), dtype=torch.bool, device=self._bytes.device)]
        saved = self._saved.split([view.nbytes for view in self._views])
        for (name, tensor), view, old in zip(
            self._tensors.items(), self._views, saved, strict=True
        ):
            *path, own = name.split(".")
            owner = reduce(getattr, path, self._module)
            now = getattr(owner, own)
            if now is not tensor or now.data_ptr() != view.data_ptr():
                view.copy_(now.detach())
                tensor.data = view
                setattr(owner, own, tensor)
            tensor.detach_()
            if view.is_floating_point():  # a mask may hold infinities from the start
                verdicts.append(
                    (view.isfinite() | (view == old.view(view.dtype).view_as(view))).all()
                )
        return torch.stack(verdicts).all()

    def keep_if(self, keep: Tensor) -> None:
        """Otherwise return to what was saved. Nothing waits for the device."""
        self._bytes.copy_(self._bytes.where(keep, self._saved))
