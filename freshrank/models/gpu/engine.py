"""A network's step as tensor operations, which wait for the host only to hand over the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from freshrank.columns import Array
from freshrank.models.network import Inputs, Minibatch, Network, Step
from freshrank.models.optimisers import Adam


class GpuEngine:
    def __init__(self, network: Network, learning_rate: float) -> None:
        self.network = network
        self.adam = Adam(network, learning_rate)

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        first, *others = map(self.network.tensors, minibatches)
        with torch.enable_grad():
            means = self._means(first).requires_grad_()
            logits = self.network(first, means)
        with torch.no_grad():
            rest = [self.network(inputs, self._means(inputs)) for inputs in others]

        def step(slopes: Array) -> None:
            *of_weights, of_means = torch.autograd.grad(
                logits,
                [*self.network.parameters(), means],
                torch.from_numpy(slopes).to(logits),
                materialize_grads=True,
            )
            self.adam.apply(torch.cat([gradient.flatten() for gradient in of_weights]))
            self.network.embeddings.step(first.bags, of_means)

        return torch.cat([logits.detach(), *rest]).cpu().numpy(), step

    def _means(self, inputs: Inputs) -> Tensor:
        return inputs.bags.means(self.network.embeddings.vectors.values)
