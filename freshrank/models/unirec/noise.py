"""The random draws of training. Torch's global generator is never touched."""

from typing import Protocol

import numpy as np
import torch
from torch import Tensor


class Noise(Protocol):
    def normal(self, *shape: int) -> Tensor: ...

    def octets(self, *shape: int) -> Tensor:
        """Each from 0 to 255."""


class HostNoise:
    """From numpy, whose bytes cost a tenth of torch's draws on a CPU."""

    def __init__(self, random: np.random.Generator) -> None:
        self._random = random

    def normal(self, *shape: int) -> Tensor:
        return torch.from_numpy(self._random.standard_normal(shape, np.float32))

    def octets(self, *shape: int) -> Tensor:
        drawn = bytearray(self._random.bytes(int(np.prod(shape))))
        return torch.frombuffer(drawn, dtype=torch.uint8).view(shape)


class DeviceNoise:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.generator = torch.Generator("cuda" if device.type == "cuda" else "cpu")

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self._device)

    def octets(self, *shape: int) -> Tensor:
        return torch.randint(
            256, shape, generator=self.generator, dtype=torch.uint8, device=self._device
        )


def drop(x: Tensor, share: float, noise: Noise | None) -> Tensor:
    """Dropout, in steps of a 256th."""
    if not (noise and share):
        return x
    cut = int(256 * share)
    return x * ((noise.octets(*x.shape) >= cut) * (256 / (256 - cut)))
