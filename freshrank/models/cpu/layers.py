"""The part that both networks end in: whitening, ReLU layers and the output.

A row has a lane here too, so no width needs to be a multiple of anything.
"""

from collections.abc import Callable

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import allocator, kernel, routine
from freshrank.models.cpu.blocks import add_totals, add_up, multiply
from freshrank.models.lanes import WIDTH, as_lanes, every, floats, total, zeros
from freshrank.models.rankers.network import Network

Backward = Callable[[Array], tuple[Array, Array]]


class Layers:
    def __init__(self, network: Network, weights: Array, gradient: Array) -> None:
        """Those are Adam's vectors. They end in each layer's matrix and bias, then the output's."""
        own = sum(p.numel() for p in [*network.hidden.parameters(), network.output.weight])
        self._weights, self._gradient = weights[-own:], gradient[-own:]
        self._widths = np.array(network.widths)
        self._transform = network.whitening.transform.numpy()
        self._outputs = network.outputs

    def forward(self, dense: Array, learned: Array, direct: Array) -> tuple[Array, Backward]:
        """`dense` and `learned` go through the layers, and `direct` straight to the output.

        The backward pass adds to the weights' gradient, and returns the slopes of the last two.
        """
        logits = np.empty((len(dense), self._outputs), np.float32)
        x = _forward(logits, dense, learned, direct, self._transform, self._weights, self._widths)

        def backward(slopes: Array) -> tuple[Array, Array]:
            of_learned, of_direct = np.empty_like(learned), np.empty_like(direct)
            _backward(slopes, x, self._weights, self._widths, self._gradient, of_learned, of_direct)
            return of_learned, of_direct

        return logits, backward


@kernel
def _forward(
    logits: Array,
    dense: Array,
    learned: Array,
    direct: Array,
    transform: Array,
    weights: Array,
    widths: Array,
) -> Array:
    """Return the activations: the inputs, each layer's, and then `direct`."""
    blocks, split, outputs = -(-len(dense) // WIDTH), dense.shape[1], logits.shape[1]
    raw, x = zeros(blocks, split), zeros(blocks, widths.sum() + direct.shape[1])
    _to_lanes(raw, dense)
    for block in range(blocks):
        for j in range(split):
            raw[block, j] = min(max(raw[block, j], transform[0, j]), transform[1, j])
            x[block, j] = every(transform[2, j])
    multiply(x[:, :split], raw, transform[3:], True)
    _to_lanes(x[:, split:], learned)
    _to_lanes(x[:, widths.sum() :], direct)

    first = at = 0
    for depth in range(len(widths) - 1):
        inputs, units = widths[depth], widths[depth + 1]
        matrix, bias, at = _layer(weights, at, inputs, units)
        out = x[:, first + inputs : first + inputs + units]
        multiply(out, x[:, first:], matrix.T, False)
        for block in range(blocks):
            for j in range(units):
                out[block, j] = max(out[block, j] + bias[j], 0)
        first += inputs

    matrix, out = weights[at:].reshape(outputs, -1), zeros(blocks, outputs)
    multiply(out, x[:, first + widths[-1] :], matrix[:, : direct.shape[1]].T, False)
    multiply(out, x[:, first:], matrix[:, direct.shape[1] :].T, True)
    _to_rows(logits, out)
    activations: Array = floats(x)
    return activations


@kernel
def _backward(
    of_logits: Array,
    activations: Array,
    weights: Array,
    widths: Array,
    gradient: Array,
    of_learned: Array,
    of_direct: Array,
) -> None:
    x, outputs, split = as_lanes(activations), of_logits.shape[1], of_direct.shape[1]
    out, slopes, strip = zeros(len(x), outputs), zeros(*x.shape), zeros(2, x.shape[1])
    _to_lanes(out, of_logits)
    last = widths.sum()
    first, at = last - widths[-1], len(weights) - outputs * (split + widths[-1])
    matrix, of_matrix = weights[at:].reshape(outputs, -1), gradient[at:].reshape(outputs, -1)
    _add_products(of_matrix[:, :split], out, x[:, last:], strip)
    _add_products(of_matrix[:, split:], out, x[:, first:last], strip)
    multiply(slopes[:, last:], out, matrix[:, :split], False)
    multiply(slopes[:, first:last], out, matrix[:, split:], False)

    unlearned = widths[0] - of_learned.shape[1]  # the dense inputs need no slopes
    for depth in range(len(widths) - 2, -1, -1):
        inputs, units = widths[depth], widths[depth + 1]
        first, last, at = first - inputs, first, at - units * (inputs + 1)
        matrix, _, _ = _layer(weights, at, inputs, units)
        of_matrix, of_bias, _ = _layer(gradient, at, inputs, units)
        out = slopes[:, last : last + units]
        for j in range(units):
            for block in range(len(x)):
                out[block, j] *= x[block, last + j] > 0
            of_bias[j] += total(add_up(out[:, j]))
        _add_products(of_matrix[:, :inputs], out, x[:, first:last], strip)
        skipped = 0 if depth else unlearned
        multiply(slopes[:, first + skipped : last], out, matrix[:, skipped:], False)
    _to_rows(of_learned, slopes[:, unlearned:])
    _to_rows(of_direct, slopes[:, widths.sum() :])


@allocator
def _layer(weights: Array, at: int, inputs: int, units: int) -> tuple[Array, Array, int]:
    """The matrix and the bias that begin there, and where they end."""
    bias = at + units * inputs
    return weights[at:bias].reshape(units, inputs), weights[bias : bias + units], bias + units


@routine
def _add_products(of_matrix: Array, slopes: Array, x: Array, strip: Array) -> None:
    """`of_matrix += slopes.T @ x` over all lanes, in strips that stay in the cache."""
    for i in range(0, len(of_matrix), len(strip)):
        some = slopes[:, i : i + len(strip)].T
        products = strip[: len(some), : x.shape[1]]
        multiply(products, some, x, False)
        add_totals(of_matrix[i:], products)


@routine
def _to_lanes(out: Array, matrix: Array) -> None:
    by_lane = floats(out)
    for row in range(len(matrix)):
        for j in range(matrix.shape[1]):
            by_lane[row // WIDTH, j, row % WIDTH] = matrix[row, j]


@routine
def _to_rows(matrix: Array, x: Array) -> None:
    by_lane = floats(x)
    for row in range(len(matrix)):
        for j in range(matrix.shape[1]):
            matrix[row, j] = by_lane[row // WIDTH, j, row % WIDTH]
