"""Torch parameters with their optimiser, held as tables on the training device."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.kernels.tables import CHANGED, Table

_BETA1, _BETA2, _EPSILON = 0.9, 0.999, 1e-8
_VANISHED = 1e-30  # a moment that has decayed this far is on its way to being a slow denormal


class TensorTable:
    def __init__(self, values: Tensor, served: bool = True, trained: bool = True) -> None:
        self.values = values
        self.dirty: Array = np.zeros(len(values), np.uint8)
        self.served = served
        self.trained = trained

    @staticmethod
    def zeros(shape: tuple[int, ...], device: torch.device, served: bool = True) -> "TensorTable":
        """For a large table: numpy asks for huge pages, which spare a random read a page walk."""
        return TensorTable(torch.from_numpy(np.zeros(shape, np.float32)).to(device), served)

    @cached_property
    def host(self) -> Array:
        """The values themselves, of a table on the CPU."""
        return self.values.numpy()

    def read(self, rows: Array) -> Array:
        return self.values[torch.from_numpy(rows)].cpu().numpy()

    def write(self, rows: Array, values: Array) -> None:
        self.values[torch.from_numpy(rows)] = torch.tensor(values, device=self.values.device)

    def clear(self, rows: Array) -> None:
        self.values[torch.from_numpy(rows)] = 0


class Adam:
    """Adam over all of a module's parameters at once, which become views of one vector.

    For a small network, the per-tensor bookkeeping of `torch.optim` costs more than the step.
    A gradient that is not finite, or whose square is not, is counted and changes nothing.
    """

    def __init__(self, module: nn.Module, rate: float) -> None:
        self._rate = float(rate)
        self._parameters = list(module.parameters())
        flat = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(flat, self._parameters)
        steps, dropped = (flat.new_zeros(1, dtype=torch.int64) for _ in range(2))
        self.weights = TensorTable(flat[None])
        self._moments = TensorTable(flat.new_zeros(1, 2, len(flat)), served=False)
        self._steps = TensorTable(steps, served=False)
        self._dropped = TensorTable(dropped, served=False, trained=False)
        self.weights.dirty[:] = CHANGED

    def gradients(
        self, outputs: Tensor, slopes: Tensor | None, other: Tensor
    ) -> tuple[Tensor, Tensor]:
        """By autograd: of all the weights, as `apply` takes it, and of one other tensor."""
        *of_weights, of_other = torch.autograd.grad(
            outputs, [*self._parameters, other], slopes, materialize_grads=True
        )
        return torch.cat([gradient.flatten() for gradient in of_weights]), of_other

    def apply(self, gradient: Tensor) -> None:
        """Never waits for the device, even to learn whether the gradient is finite."""
        (mean, square), steps = self._moments.values[0], self._steps.values
        finite = gradient.square().isfinite().all()
        steps += finite
        self._dropped.values.add_(~finite)
        mean.copy_(mean.lerp(gradient, 1 - _BETA1).where(finite, mean))
        square.copy_(square.lerp(gradient.square(), 1 - _BETA2).where(finite, square))
        unbias_mean, unbias_square = (
            (1 / (1 - beta ** steps.double())).to(mean.dtype) for beta in (_BETA1, _BETA2)
        )
        change = self._rate * unbias_mean * mean / ((square * unbias_square).sqrt() + _EPSILON)
        self.weights.values.sub_(change.where(finite, 0))

    def apply_on_host(self, gradient: Array) -> None:
        """The same update in one pass over the memory."""
        weights, moments, steps = self.weights.host, self._moments.host, self._steps.host
        if is_finite(gradient):
            steps[0] += 1
            _adam(weights[0], moments[0, 0], moments[0, 1], gradient, self._rate, float(steps[0]))
        else:
            self._dropped.host[0] += 1

    def mark(self) -> None:
        """Call it after either `apply`."""
        for table in self.tables().values():
            table.dirty[0] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {
            "weights": self.weights,
            "moments": self._moments,
            "steps": self._steps,
            "dropped": self._dropped,
        }


def finite_rows(gradient: Tensor) -> Tensor:
    """Zero each row that would make a weight or a sum infinite. `Adam` does the counting."""
    return gradient.where(gradient.square().sum(1, keepdim=True).isfinite(), 0)


@kernel
def is_finite(values: Array) -> bool:
    """Whether each one's square is."""
    finite = True
    for i in range(len(values)):
        finite &= values[i] * values[i] < math.inf
    return finite


@kernel
def _adam(
    weights: Array, means: Array, squares: Array, gradient: Array, rate: float, steps: float
) -> None:
    real = weights.dtype.type  # a float64 constant would halve the width of every instruction
    pace, unbias = real(rate / (1 - _BETA1**steps)), real(1 / (1 - _BETA2**steps))
    for i in range(len(weights)):
        mean = means[i] + real(1 - _BETA1) * (gradient[i] - means[i])
        square = squares[i] + real(1 - _BETA2) * (gradient[i] * gradient[i] - squares[i])
        means[i] = mean if abs(mean) > real(_VANISHED) else real(0)
        squares[i] = square if square > real(_VANISHED) else real(0)
        weights[i] -= pace * mean / (np.sqrt(square * unbias) + real(_EPSILON))
