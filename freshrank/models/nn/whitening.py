"""Dense inputs, centred and decorrelated by their running moments.

Most of them measure nearly the same thing. Left so, a network that sees each example once spends
much of a log on finding their differences.
"""

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.nn.optimisers import TensorTable

_SAMPLED = 4  # after the first few minibatches, one in so many is enough
_MEMORY = 500  # sampled minibatches
_REFRESH = 64  # minibatches between transforms, after the first few
_REACH = 6.0  # standard deviations; an input unlike any in training must not swamp the others
_GREATEST = 1e18  # an input whose square float32 still holds
_LEAST_SPREAD, _LEAST_VARIANCE = 0.05, 0.2  # limit how much a faint direction is amplified


class Whitening:
    """Centres and decorrelates the dense inputs.

    The moments stay on the host, where the inputs come from, so a step waits for no device.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        # The rows are a least and a greatest input, an offset, and a matrix.
        self._transform = TensorTable(torch.zeros(1, width + 3, width).float().to(device))
        # The mean, then the covariance.
        self._moments = ArrayTable((1, width + 1, width), np.float32, served=False, trained=True)
        self._steps = ArrayTable(1, np.int64, served=False, trained=True)
        self.transform = self._transform.values[0]
        self._parts = *self.transform[:3], self.transform[3:]

    def __call__(self, dense: Tensor) -> Tensor:
        """[rows, width]. Zeros until the first step."""
        low, high, offset, matrix = self._parts
        return torch.addmm(offset, dense.clamp(low, high), matrix)

    @property
    def steps(self) -> int:
        return int(self._steps.values[0])

    def step(self, dense: Array) -> None:
        steps = self.steps + 1
        self._steps.values[0], self._steps.dirty[0] = steps, CHANGED
        if (steps > _REFRESH and steps % _SAMPLED) or not np.abs(dense).max() < _GREATEST:
            return
        mean, covariance = self._moments.values[0, 0], torch.from_numpy(self._moments.values[0, 1:])
        sampled = min(steps, _REFRESH) + max(steps - _REFRESH, 0) // _SAMPLED
        rate, before = 1 / min(sampled, _MEMORY), dense - mean
        mean += rate / len(dense) * before.sum(0)
        # In torch, which keeps to the `threads` setting as numpy would not.
        pairs = torch.from_numpy(before.T), torch.from_numpy(dense - mean)
        covariance.addmm_(*pairs, beta=1 - rate, alpha=rate / len(dense))
        self._moments.dirty[0] = CHANGED
        if steps % _REFRESH == 0 or steps.bit_count() == 1:
            self._refresh(torch.from_numpy(mean).double(), covariance.double())

    def tables(self) -> dict[str, Table]:
        return {"transform": self._transform, "moments": self._moments, "steps": self._steps}

    def _refresh(self, mean: Tensor, covariance: Tensor) -> None:
        """ZCA, which of all whitenings moves the inputs least, so that the layers stay valid."""
        spread = covariance.diagonal().clamp(min=0).sqrt()
        scale = 1 / (spread + _LEAST_SPREAD)
        variances, axes = torch.linalg.eigh(covariance * scale * scale[:, None])
        matrix = scale[:, None] * axes * (variances.clamp(min=0) + _LEAST_VARIANCE).rsqrt() @ axes.T
        bounds = [mean - _REACH * spread, mean + _REACH * spread]
        transform = torch.vstack([*bounds, -mean @ matrix, matrix]).float()
        self.transform.copy_(transform, non_blocking=True)
        self._transform.dirty[:] = CHANGED
