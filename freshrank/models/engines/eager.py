"""A network's step as tensor operations, launched one by one in float32."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array
from freshrank.models.nn.optimisers import Adam
from freshrank.models.rankers.network import Inputs, Minibatch, Network, Step

_ROWS_AT_ONCE = 4096


class Tape(NamedTuple):
    """A forward pass that autograd has recorded."""

    inputs: Inputs
    means: Tensor
    logits: Tensor


class GpuEngine:
    def __init__(self, network: Network, options: DeepOptions) -> None:
        self.network = network
        self.adam = Adam(network, options.learning_rate)
        self.rows_at_once = max(_ROWS_AT_ONCE, options.minibatch)

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        first, *others = map(self.network.tensors, minibatches)
        tape = self._record(first)
        with torch.no_grad():
            logits = torch.cat([tape.logits, *(self._record(other).logits for other in others)])

        def step(slopes: Array) -> None:
            self._update(tape, torch.from_numpy(slopes).to(self.network.device))

        return logits.cpu().numpy(), step

    def _logits(self, inputs: Inputs, means: Tensor) -> Tensor:
        logits: Tensor = self.network(inputs, means)
        return logits

    def _record(self, inputs: Inputs) -> Tape:
        """Autograd starts from the means, so that no gradient is as large as the table."""
        means = inputs.bags.means(self.network.embeddings.vectors.values).requires_grad_()
        return Tape(inputs, means, self._logits(inputs, means))

    def _update(self, tape: Tape, slopes: Tensor) -> None:
        of_weights, of_means = self.adam.gradients((tape.logits * slopes).sum(), tape.means)
        self.adam.apply(of_weights)
        self.network.embeddings.step(tape.inputs.bags, of_means)
