"""Torch parameters with their optimisers, held as tables on the training device."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, Ragged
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
    bag_sizes: Tensor | None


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
        return self._track(_Lookup(bags.values, vectors, self._tensor(bags.sizes)))

    def step(self) -> None:
        """Apply the gradients of everything read with autograd on since the last step."""
        vectors, sums = self._vectors.values, self._sums.values
        for lookup in self._lookups:
            if lookup.vectors.grad is None:
                continue
            rows = self._tensor(lookup.rows)
            gradient = finite_rows(lookup.vectors.grad.reshape(-1, vectors.shape[1]))
            if lookup.bag_sizes is not None:
                gradient = gradient / lookup.bag_sizes.clamp(min=1)[:, None]
                gradient = gradient.repeat_interleave(lookup.bag_sizes, 0, output_size=len(rows))
            sums.scatter_add_(0, rows, gradient.square().mean(1))
            scale = (sums.take(rows).clamp_(max=self.MAX_SUM) + self.INITIAL_SUM).rsqrt_()
            change = gradient * scale.mul_(-self._rate)[:, None]
            vectors.scatter_add_(0, rows[:, None].expand_as(change), change)
            self._vectors.marks[lookup.rows] = self._sums.marks[lookup.rows] = CHANGED
        vectors[PADDING] = 0
        self._lookups.clear()

    def tables(self) -> dict[str, Table]:
        return {"vectors": self._vectors, "sums": self._sums}

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _track(self, lookup: _Lookup) -> Tensor:
        if torch.is_grad_enabled():
            lookup.vectors.requires_grad_()
            self._lookups.append(lookup)
        return lookup.vectors
