"""Arrays of changing sizes, sent into the tensors of fixed shapes that a CUDA graph reads."""
# mypy: allow-untyped-calls

import math
from collections.abc import Sequence
from itertools import accumulate, cycle

import torch
from torch import Tensor

from freshrank.kernels.columns import Array

Shape = tuple[int, ...]

_ALIGNMENT = 256  # bytes, as if each tensor had been allocated by itself
_IN_FLIGHT = 3


class Staging:
    """Tensors of fixed shapes on a device, which arrays from the host are copied into.

    Each array fills a corner of its tensor, and the rest is zeros. All the tensors lie in one block
    of memory, which crosses the bus in one copy.
    """

    def __init__(
        self, shapes: Sequence[Shape], like: Sequence[Array], device: torch.device
    ) -> None:
        self._kinds = [
            (shape, torch.from_numpy(array).dtype)
            for shape, array in zip(shapes, like, strict=True)
        ]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in self._kinds]
        *self._starts, total = accumulate((size + -size % _ALIGNMENT for size in sizes), initial=0)
        self._block = torch.zeros(total, dtype=torch.uint8, device=device)
        self.tensors = self._split(self._block)
        kind = _PinnedParcel if device.type == "cuda" else _Parcel
        parcels = [kind(self._block) for _ in range(_IN_FLIGHT)]
        self._parcels = cycle(
            [(one, [_Corner(part.numpy()) for part in self._split(one.host)]) for one in parcels]
        )

    def send(self, arrays: Sequence[Array]) -> None:
        """Work that was asked for earlier still sees the old values."""
        parcel, corners = next(self._parcels)
        parcel.wait()
        for array, corner in zip(arrays, corners, strict=True):
            corner.hold(array)
        parcel.deliver()

    def _split(self, block: Tensor) -> list[Tensor]:
        return [
            block[start : start + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            for start, (shape, dtype) in zip(self._starts, self._kinds, strict=True)
        ]


class _Corner:
    """An array of zeros, but for one corner."""

    def __init__(self, zeros: Array) -> None:
        self._whole = zeros
        self._used = (0,) * zeros.ndim

    def hold(self, array: Array) -> None:
        """Only what the last array covered is cleared, so the room to spare costs nothing."""
        before = tuple(map(slice, self._used))
        for axis, (used, was_used) in enumerate(zip(array.shape, self._used, strict=True)):
            if used < was_used:
                self._whole[(*before[:axis], slice(used, was_used), *before[axis + 1 :])] = 0
        self._whole[tuple(map(slice, array.shape))] = array
        self._used = array.shape


class _Parcel:
    """The host's copy of a block."""

    def __init__(self, block: Tensor) -> None:
        self._block = block
        self.host = torch.zeros(len(block), dtype=block.dtype, pin_memory=block.is_cuda)

    def wait(self) -> None:
        """Until `host` may be written again."""

    def deliver(self) -> None:
        self._block.copy_(self.host)


class _PinnedParcel(_Parcel):
    """It crosses the bus once the work before it is done, and the host does not wait for that."""

    def __init__(self, block: Tensor) -> None:
        super().__init__(block)
        self._delivered = torch.cuda.Event()

    def wait(self) -> None:
        self._delivered.synchronize()

    def deliver(self) -> None:
        # On a second stream it would overlap the last step, but cost the host more than that saves.
        self._block.copy_(self.host, non_blocking=True)
        self._delivered.record()
