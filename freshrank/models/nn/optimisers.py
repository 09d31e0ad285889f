"""The optimisers, whose state is held as tables on the training device."""

import math
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim.adam import adam

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, kernel, loop, prefetch
from freshrank.kernels.tables import CHANGED, Table
from freshrank.models.engines.devices import torch_threads

AHEAD = 24  # rows between a prefetch and its use
_VANISHED = 1e-30  # a moment that has decayed this far is on its way to being a slow denormal


class TensorTable:
    """A table whose rows are those of a tensor, on any device."""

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

    @torch_threads(1)
    def read(self, rows: Array) -> Array:
        return self.values[torch.from_numpy(rows)].cpu().numpy()

    @torch_threads(1)
    def write(self, rows: Array, values: Array) -> None:
        self.values[torch.from_numpy(rows)] = torch.tensor(values, device=self.values.device)

    @torch_threads(1)
    def clear(self, rows: Array) -> None:
        self.values[torch.from_numpy(rows)] = 0


class Adam:
    """Adam over all of a module's trained parameters at once, which become views of one vector.

    For a small network, the per-tensor bookkeeping of `torch.optim.Adam` costs more than the step.
    A gradient that is not finite, or whose square is not, is counted and changes nothing.
    """

    def __init__(self, module: nn.Module, rate: float, device: torch.device | None = None) -> None:
        """`device` matters only for a module with nothing to train."""
        self._rate = float(rate)
        trained = [parameter for parameter in module.parameters() if parameter.requires_grad]
        self._parameters = trained or [nn.Parameter(torch.zeros(1, device=device).float())]
        flat = torch.cat([parameter.detach().flatten() for parameter in self._parameters])
        nn.utils.vector_to_parameters(flat, self._parameters)
        self._views = [parameter.data for parameter in self._parameters]
        steps, dropped = (flat.new_zeros(1, dtype=torch.int64) for _ in range(2))
        self.weights = TensorTable(flat[None])
        self.moments = TensorTable(flat.new_zeros(1, 2, len(flat)), served=False)
        self.steps = TensorTable(steps, served=False)
        self.dropped = TensorTable(dropped, served=False, trained=False)
        self._state = flat, *self.moments.values[0]
        self.weights.dirty[:] = CHANGED

    def reclaim(self) -> None:
        """Take back the parameters whose memory a forward pass has replaced, with their values.

        `weight.data = ...` does that, and so does an RNN's `flatten_parameters` on a GPU.
        """
        for parameter, view in zip(self._parameters, self._views, strict=True):
            if parameter.data_ptr() != view.data_ptr():
                view.copy_(parameter.detach())
                parameter.data = view

    def gradients(self, loss: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Of all the weights, as `apply` takes it, and then of each of the other tensors."""
        if not loss.requires_grad:
            loss.requires_grad_()
        found = torch.autograd.grad(loss, [*self._parameters, *others], materialize_grads=True)
        count = len(self._parameters)
        return torch.cat([gradient.flatten() for gradient in found[:count]]), *found[count:]

    def apply(self, gradient: Tensor, pace: float | Tensor = 1) -> Tensor:
        """Step at `pace` times the rate. Return whether the step was taken, as a tensor, so that
        nothing waits for the device."""
        (weights, means, squares), moments = self._state, self.moments.values
        is_finite = gradient.dot(gradient) < math.inf
        is_dropped = ~is_finite
        adam(
            *([weights], [gradient], [means], [squares], [], [self.steps.values.float()]),
            fused=True,
            found_inf=is_dropped.float(),
            lr=pace * self._rate,
            beta1=0.9,
            beta2=0.999,
            eps=1e-8,
            weight_decay=0,
            amsgrad=False,
            maximize=False,
        )
        torch.hardshrink(moments, _VANISHED, out=moments)
        self.steps.values.add_(is_finite)
        self.dropped.values.add_(is_dropped)
        return is_finite

    def mark(self) -> None:
        """Call it on the host after `apply`."""
        for table in self.tables().values():
            table.dirty[0] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {
            "weights": self.weights,
            "moments": self.moments,
            "steps": self.steps,
            "dropped": self.dropped,
        }


class RowAdagrad:
    """AdaGrad with one sum of squares for each row of a table. A step costs only the rows it read.

    A row learns at `rate / sqrt(min(sum, max_sum) + initial_sum)`, so never below a floor. A
    gradient that is not finite, or whose square is not, moves nothing.
    """

    def __init__(
        self, vectors: TensorTable, rate: float, initial_sum: float, max_sum: float
    ) -> None:
        self._vectors = vectors
        self._options = float(rate), float(initial_sum), float(max_sum)
        self.sums = TensorTable.zeros(vectors.values.shape[:1], vectors.values.device, served=False)

    def apply(self, rows: Tensor, gradient: Tensor) -> None:
        """`gradient` is [len(rows), size]. Rows may repeat, and a gradient of 0 changes nothing."""
        (rate, initial_sum, max_sum), sums = self._options, self.sums.values
        gradient = _finite_rows(gradient)
        sums.index_add_(0, rows, gradient.square().mean(1))
        rates = (sums[rows].clamp(max=max_sum) + initial_sum).rsqrt() * -rate
        self._vectors.values.index_add_(0, rows, gradient * rates[:, None])

    def apply_on_host(self, bags: Ragged, gradient: Array) -> None:
        """The same as a loop, which a CPU runs many times faster. `gradient` is [bags, size], and
        goes to each row of its bag."""
        gradient = np.ascontiguousarray(gradient)
        _adagrad(self._vectors.host, self.sums.host, *bags, gradient, *self._options)

    def mark(self, rows: Array) -> None:
        """Call it on the host after either."""
        _mark(self._vectors.dirty, self.sums.dirty, rows)


def _finite_rows(gradient: Tensor) -> Tensor:
    """Zero each row that would make a weight or a sum infinite. `Adam` does the counting."""
    return gradient.where(gradient.square().sum(1, keepdim=True).isfinite(), 0)


@inlined
def prefetch_row(table: Array, row: int) -> None:
    """Both of its ends: a row seldom fits one cache line."""
    prefetch(table, row)
    prefetch(table, row + 1)


@kernel
def _adagrad(
    vectors: Array,
    sums: Array,
    starts: Array,
    rows: Array,
    gradient: Array,
    rate: float,
    initial_sum: float,
    max_sum: float,
) -> None:
    size, finite = vectors.shape[1], np.empty(len(gradient), np.bool_)
    for bag in range(len(gradient)):
        squares = np.float32(0)
        for j in range(size):
            squares += gradient[bag, j] * gradient[bag, j]
        finite[bag], growth = math.isfinite(squares), squares / np.float32(size)
        for at in range(starts[bag], starts[bag + 1] if finite[bag] else 0):
            prefetch(sums, rows[min(at + AHEAD, len(rows) - 1)])
            sums[rows[at]] += growth
    for bag in range(len(gradient)):
        for at in range(starts[bag], starts[bag + 1] if finite[bag] else 0):
            prefetch_row(vectors, rows[min(at + AHEAD, len(rows) - 1)])
            row = np.uint64(rows[at])  # unsigned, so that no index is checked for a minus sign
            spread = np.sqrt(min(sums[row], np.float32(max_sum)) + np.float32(initial_sum))
            pace = np.float32(rate) / spread
            for j in range(size):
                vectors[row, j] -= pace * gradient[bag, j]


@loop
def _mark(dirty: Array, more_dirty: Array, rows: Array) -> None:
    for row in rows:
        dirty[row] = more_dirty[row] = CHANGED
