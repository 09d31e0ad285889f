"""How a user's dislikes and unclicks move their query."""

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.tables import Table
from freshrank.models.nn.optimisers import RowAdagrad, TensorTable
from freshrank.models.unirec.inputs import PASSED

_INITIAL_SUM, _MAX_SUM = 1e3, 1e4
_SHRINKAGE = 4.0  # a sum of vectors much shorter than its root counts for little


class Leanings:
    """Two learned weights: how far a query leans towards the user's dislikes, and their unclicks.

    Both start at 0 and may take either sign: an unclick tells what was offered to the user, as
    well as what they refused.
    """

    def __init__(self, rate: float, device: torch.device) -> None:
        self.weights = TensorTable.zeros((2, 1), device)
        self._adagrad = RowAdagrad(self.weights, rate, _INITIAL_SUM, _MAX_SUM)
        self._rows = torch.arange(2, device=device)
        self._recency = torch.arange(1.0, PASSED + 1, device=device).rsqrt()

    def shifts(self, passed: Tensor, weights: Tensor) -> Tensor:
        """[users, size] from the items' vectors, [users, 2, length, size], the newest first."""
        sums = (passed * self._recency[: passed.shape[2], None]).sum(2)
        return (sums * (weights * (sums.square().sum(2, keepdim=True) + _SHRINKAGE).rsqrt())).sum(1)

    def step(self, gradient: Tensor) -> None:
        self._adagrad.apply(self._rows, gradient)

    def mark(self) -> None:
        self._adagrad.mark(np.arange(2))

    def tables(self) -> dict[str, Table]:
        return {"leanings": self.weights, "leaning_sums": self._adagrad.sums}
