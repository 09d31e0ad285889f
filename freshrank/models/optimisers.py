"""Torch parameters with their optimisers, held as tables on the training device."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, Ragged
from freshrank.jit import kernel
from freshrank.models.tables import CHANGED, DroppedUpdates, Table

PADDING = 0  # the embedding row that stays zero


class TensorTable:
    trained = True

    def __init__(self, values: Tensor, served: bool = True) -> None:
        self.values = values
        self.marks: Array = np.zeros(len(values), np.uint8)
        self.served = served

    def read(self, rows: Array) -> Array:
        return self.values[torch.from_numpy(rows)].cpu().numpy()

    def write(self, rows: Array, values: Array) -> None:
        self.values[torch.from_numpy(rows)] = torch.tensor(values, device=self.values.device)

    def clear(self, rows: Array) -> None:
        self.values[torch.from_numpy(rows)] = 0


class Adam:
    """Adam over all of a module's parameters at once, which become views of one vector.

    For a small network, the per-tensor bookkeeping of `torch.optim` costs more than the step.
    """

    BETAS, EPSILON = (0.9, 0.999), 1e-8

    def __init__(self, module: nn.Module, rate: float) -> None:
        self._rate = rate
        self._parameters = list(module.parameters())
        flat = nn.utils.parameters_to_vector(self._parameters).detach()
        nn.utils.vector_to_parameters(flat, self._parameters)
        self._weights = TensorTable(flat[None])
        self._moments = TensorTable(flat.new_zeros(1, 2, len(flat)), served=False)
        self._steps = TensorTable(torch.zeros(1, dtype=torch.int64), served=False)
        self._weights.marks[:] = CHANGED
        self._dropped = DroppedUpdates()

    def step(self) -> None:
        """A gradient that is not finite, or whose square is not, changes nothing."""
        gradient = torch.cat(
            [(torch.zeros_like(p) if p.grad is None else p.grad).ravel() for p in self._parameters]
        )
        for parameter in self._parameters:
            parameter.grad = None
        if not gradient.dot(gradient).isfinite():
            self._dropped.add(1)
            return
        steps = int(self._steps.values.add_(1))
        (beta1, beta2), (mean, square) = self.BETAS, self._moments.values[0]
        mean.lerp_(gradient, 1 - beta1)
        square.lerp_(gradient.square_(), 1 - beta2)
        spread = (square / (1 - beta2**steps)).sqrt_().add_(self.EPSILON)
        self._weights.values[0].addcdiv_(mean, spread, value=-self._rate / (1 - beta1**steps))
        for table in self.tables().values():
            table.marks[:] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {
            "weights": self._weights,
            "moments": self._moments,
            "steps": self._steps,
            "dropped": self._dropped,
        }


def finite_rows(gradient: Tensor) -> Tensor:
    """Zero each row that would make a weight or a sum infinite. `Adam` does the counting."""
    return gradient.where(gradient.square().sum(1, keepdim=True).isfinite(), 0)


class _Lookup(NamedTuple):
    rows: Array
    vectors: Tensor
    bag_sizes: Array | None


class Embeddings:
    """A hashed embedding table under sparse row-wise AdaGrad: a step costs only the rows it read.

    Rows start at zero, so an id that was never trained adds nothing to a prediction.
    """

    INITIAL_SUM = 0.1
    MAX_SUM = 1000.0  # the accumulator's cap, which keeps a floor under every learning rate

    def __init__(self, rows: int, size: int, rate: float, device: torch.device) -> None:
        self._rate = rate
        self._device = device
        self._vectors = TensorTable(torch.zeros(rows + 1, size, device=device))
        self._sums = TensorTable(torch.zeros(rows + 1, device=device), served=False)
        self._lookups: list[_Lookup] = []

    def rows(self, keys: Array) -> Array:
        """The row of each key; key 0 means that there is nothing, and gets PADDING."""
        return np.where(keys == 0, PADDING, 1 + keys % (len(self._vectors.marks) - 1))

    def lookup(self, rows: Array) -> Tensor:
        vectors = nn.functional.embedding(self._tensor(rows), self._vectors.values)
        return self._track(_Lookup(rows.ravel(), vectors, None))

    def means(self, bags: Ragged) -> Tensor:
        """The mean vector of each bag of rows; an empty bag gives zeros."""
        rows, starts = self._tensor(bags.values), self._tensor(bags.starts[:-1])
        vectors = nn.functional.embedding_bag(rows, self._vectors.values, starts, mode="mean")
        return self._track(_Lookup(bags.values, vectors, bags.sizes))

    def step(self) -> None:
        """Apply the gradients of everything read with autograd on since the last step."""
        for rows, vectors, bag_sizes in self._lookups:
            if vectors.grad is None:
                continue
            gradient = vectors.grad.reshape(-1, vectors.shape[-1])
            sizes = np.ones(len(rows), np.int64) if bag_sizes is None else bag_sizes
            update = self._update_on_host if gradient.is_cpu else self._update_on_device
            update(rows, sizes, gradient)
            self._vectors.marks[rows] = self._sums.marks[rows] = CHANGED
        self._vectors.values[PADDING] = 0
        self._lookups.clear()

    def _update_on_device(self, rows: Array, bag_sizes: Array, gradient: Tensor) -> None:
        vectors, sums = self._vectors.values, self._sums.values
        index, sizes = self._tensor(rows), self._tensor(bag_sizes)
        gradient = finite_rows(gradient) / sizes.clamp(min=1)[:, None]
        gradient = gradient.repeat_interleave(sizes, 0, output_size=len(rows))
        sums.scatter_add_(0, index, gradient.square().mean(1))
        scale = (sums.take(index).clamp_(max=self.MAX_SUM) + self.INITIAL_SUM).rsqrt_()
        change = gradient * scale.mul_(-self._rate)[:, None]
        vectors.scatter_add_(0, index[:, None].expand_as(change), change)

    def _update_on_host(self, rows: Array, bag_sizes: Array, gradient: Tensor) -> None:
        """The same update as a loop, which a CPU runs several times faster."""
        _adagrad(
            self._vectors.values.numpy(),
            self._sums.values.numpy(),
            rows.astype(np.int64),
            bag_sizes,
            gradient.contiguous().numpy(),
            (float(self._rate), self.INITIAL_SUM, self.MAX_SUM),
        )

    def tables(self) -> dict[str, Table]:
        return {"vectors": self._vectors, "sums": self._sums}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _track(self, lookup: _Lookup) -> Tensor:
        if torch.is_grad_enabled():
            lookup.vectors.requires_grad_()
            self._lookups.append(lookup)
        return lookup.vectors


@kernel
def _adagrad(
    vectors: Array,
    sums: Array,
    rows: Array,
    bag_sizes: Array,
    gradient: Array,
    settings: tuple[float, float, float],
) -> None:
    (rate, initial_sum, max_sum), size = settings, vectors.shape[1]
    at = 0
    for bag in range(len(bag_sizes)):
        squares = np.float32(0)
        for j in range(size):
            squares += gradient[bag, j] * gradient[bag, j]
        if not math.isfinite(squares):  # as `finite_rows` does
            squares = np.float32(0)
            for j in range(size):
                gradient[bag, j] = 0
        for _ in range(bag_sizes[bag]):
            sums[rows[at]] += squares / (size * bag_sizes[bag] * bag_sizes[bag])
            at += 1
    at = 0
    for bag in range(len(bag_sizes)):
        for _ in range(bag_sizes[bag]):
            row = rows[at]
            spread = math.sqrt(min(sums[row], max_sum) + initial_sum)
            scale = np.float32(rate / (spread * bag_sizes[bag]))
            for j in range(size):
                vectors[row, j] -= scale * gradient[bag, j]
            at += 1
