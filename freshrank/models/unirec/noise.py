"""The random draws of a training step."""

import torch
from torch import Tensor


class Noise:
    """Random tensors on one device, from a generator of their own. Torch's is never touched."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.generator = torch.Generator("cuda" if device.type == "cuda" else "cpu")

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self._device)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self._device)


def drop(x: Tensor, share: float, noise: Noise | None) -> Tensor:
    """Dropout, if there is `noise`. Torch's own would draw from the global generator."""
    if not (noise and share):
        return x
    return x * ((noise.uniform(*x.shape) >= share) / (1 - share))
