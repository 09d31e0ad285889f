"""The part that both networks end in: whitening, ReLU layers and the output."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from freshrank.columns import Array
from freshrank.models.network import Network

Backward = Callable[[Array], tuple[Array, Array]]


def gradient_of(parameter: Tensor) -> Tensor:
    assert parameter.grad is not None
    return parameter.grad


class Layers:
    def __init__(self, network: Network) -> None:
        self._whitening = network.whitening
        hidden = [tuple(layer.parameters()) for layer in network.hidden]
        self._hidden = [(weight.detach(), bias.detach()) for weight, bias in hidden]
        self._gradients = [(gradient_of(weight), gradient_of(bias)) for weight, bias in hidden]
        self._output = network.output.weight.detach()
        self._output_gradient = gradient_of(network.output.weight)

    def forward(self, dense: Array, learned: Array, direct: Array) -> tuple[Array, Backward]:
        """`dense` and `learned` go through the layers, and `direct` straight to the output.

        The backward pass sets the weights' gradients, and returns the slopes of the last two.
        """
        split = dense.shape[1]
        inputs = np.empty((len(dense), split + learned.shape[1]), np.float32)
        inputs[:, split:] = learned
        self._whitening.into(torch.from_numpy(inputs[:, :split]), torch.from_numpy(dense))
        activations = [torch.from_numpy(inputs)]
        for weight, bias in self._hidden:
            activations.append(torch.nn.functional.linear(activations[-1], weight, bias).relu_())
        last = torch.cat([torch.from_numpy(direct), activations[-1]], 1)

        def backward(of_logits: Array) -> tuple[Array, Array]:
            slopes = torch.from_numpy(of_logits)
            torch.mm(slopes.T, last, out=self._output_gradient)
            slopes = slopes @ self._output
            of_direct, slopes = slopes[:, : direct.shape[1]], slopes[:, direct.shape[1] :]
            for depth in reversed(range(len(self._hidden))):
                (weight, _), (of_weight, of_bias) = self._hidden[depth], self._gradients[depth]
                slopes = slopes * activations[depth + 1].sign()
                torch.mm(slopes.T, activations[depth], out=of_weight)
                torch.sum(slopes, 0, out=of_bias)
                slopes = slopes @ (weight if depth else weight[:, split:])
            return slopes.numpy()[:, -learned.shape[1] :], of_direct.numpy()

        return torch.nn.functional.linear(last, self._output).numpy(), backward
