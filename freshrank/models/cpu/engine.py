"""Runs a network's hand-written passes, and then its optimisers."""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch

from freshrank.config.models import DeepOptions
from freshrank.kernels.columns import Array
from freshrank.models.cpu.dfn import DfnPass
from freshrank.models.cpu.layers import Layers
from freshrank.models.nn.embeddings import bag_means
from freshrank.models.nn.optimisers import Adam
from freshrank.models.rankers.dfn import Dfn
from freshrank.models.rankers.network import Minibatch, Network, Step


class _Pass(Protocol):
    def forward(self, minibatch: Minibatch, means: Array) -> tuple[Array, Callable[[Array], Array]]:
        """`Network.forward`, and a function from the logits' slopes to those of the means."""


class _WideDeepPass:
    def __init__(self, layers: Layers) -> None:
        self._layers = layers

    def forward(self, minibatch: Minibatch, means: Array) -> tuple[Array, Callable[[Array], Array]]:
        embedded = means.reshape(len(minibatch.dense), -1)
        logits, backward = self._layers.forward(minibatch.dense, embedded, embedded[:, :0])
        return logits, lambda slopes: backward(slopes)[0].reshape(means.shape)


class CpuEngine:
    rows_at_once = 512  # their intermediate values still fit the cache

    def __init__(self, network: Network, options: DeepOptions) -> None:
        self.network = network
        self.adam = Adam(network, options.learning_rate)
        parameters = list(network.parameters())
        sizes = [parameter.numel() for parameter in parameters]
        self._gradient = np.zeros(sum(sizes), np.float32)
        parts = torch.split(torch.from_numpy(self._gradient), sizes)
        for parameter, part in zip(parameters, parts, strict=True):
            parameter.grad = part.view_as(parameter)
        self._vectors = network.embeddings.vectors.host
        layers = Layers(network, self.adam.weights.host[0], self._gradient)
        self._pass: _Pass = (
            DfnPass(network, layers) if isinstance(network, Dfn) else _WideDeepPass(layers)
        )

    def forward(self, minibatches: Sequence[Minibatch]) -> tuple[Array, Step]:
        first, *others = minibatches
        logits, backward = self._forward(first)

        def step(slopes: Array) -> None:
            self._gradient.fill(0)
            self.network.embeddings.step_on_host(first.bags, backward(slopes))
            self.adam.apply_on_host(self._gradient)

        return np.concatenate([logits, *(self._forward(other)[0] for other in others)]), step

    def _forward(self, minibatch: Minibatch) -> tuple[Array, Callable[[Array], Array]]:
        return self._pass.forward(minibatch, bag_means(self._vectors, *minibatch.bags))
