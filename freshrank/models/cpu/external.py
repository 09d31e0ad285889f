"""`attention.ExternalAttention`, a block at a time.

For one summary a, the first layer on a ‖ b ‖ a−b ‖ a⊙b is a linear map of the unclick b alone.
"""

import math
from typing import NamedTuple

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import allocator, kernel, routine
from freshrank.models.cpu.blocks import (
    Behaviours,
    History,
    Sequence,
    add_history_slopes,
    add_rows,
    add_totals,
    add_up,
    dot,
    exponentiate,
    multiply,
    new_history,
    places,
    read_history,
    read_rows,
)
from freshrank.models.lanes import every, total, zeros

_A, _B, _DIFFERENCE, _PRODUCT = range(4)


class Weights(NamedTuple):
    """Or their gradients."""

    hidden: Array  # [units, 4·size]
    bias: Array
    output: Array  # [1, units]


class _Block(NamedTuple):
    summary: Array  # [size]
    linear: Array  # [size, units]: that map
    hidden: Array  # [unclicks, units]
    weights: Array  # [1, unclicks]


@kernel
def forward(
    out: Array, summaries: Array, sequence: Sequence, parts: Behaviours, w: Weights
) -> None:
    """Add each row's pooled unclicks to `out`."""
    history, block = _allocate(parts, w)
    pooled = zeros(1, out.shape[1])[0]
    for rows in sequence.blocks:
        count = places(sequence, rows) - 1
        if count:
            read_history(history, sequence, parts, rows)
            read_rows(block.summary, summaries, rows, True)
            _weigh(block, history, count, w)
            for d in range(len(pooled)):
                pooled[d] = dot(block.weights[0, :count], history.x[1:, d])
            add_rows(out, rows, pooled)


@kernel
def backward(
    slopes: Array,
    summaries: Array,
    sequence: Sequence,
    parts: Behaviours,
    w: Weights,
    of_summaries: Array,
    of_parts: Behaviours,
    of_w: Weights,
) -> None:
    """Add to the last three."""
    history, block = _allocate(parts, w)
    (longest, size), units = parts.positions.shape, len(w.bias)
    of_pooled, of_summary, of_x = zeros(1, size), zeros(1, size)[0], zeros(longest + 1, size)
    of_hidden, of_linear = zeros(longest, units), zeros(size, units)
    of_scores, of_first_layer = zeros(1, longest)[0], zeros(units, 4 * size)
    for rows in sequence.blocks:
        count = places(sequence, rows) - 1
        if not count:
            continue
        read_history(history, sequence, parts, rows)
        read_rows(block.summary, summaries, rows, True)
        _weigh(block, history, count, w)

        read_rows(of_pooled[0], slopes, rows, False)
        unclicks, weights = history.x[1 : count + 1], block.weights[0, :count]
        for j in range(count):
            of_scores[j] = dot(of_pooled[0], unclicks[j])
        mean = dot(weights, of_scores)
        for j in range(count):
            of_scores[j] = weights[j] * (of_scores[j] - mean) * (1 / math.sqrt(size))
            for unit in range(units):
                of_hidden[j, unit] = of_scores[j] * w.output[0, unit] * (block.hidden[j, unit] > 0)
        for unit in range(units):
            of_w.output[0, unit] += total(dot(of_scores[:count], block.hidden[:, unit]))
        multiply(of_x[1 : count + 1], block.weights[:, :count].T, of_pooled, False)
        multiply(of_x[1 : count + 1], of_hidden[:count], block.linear.T, True)
        multiply(of_linear, unclicks.T, of_hidden[:count], False)
        _through_the_map(of_summary, of_first_layer, of_linear, of_hidden[:count], block, w, of_w)
        add_rows(of_summaries, rows, of_summary)
        add_history_slopes(of_parts, of_x, history, sequence, rows)
    add_totals(of_w.hidden, of_first_layer)


@allocator
def _allocate(parts: Behaviours, w: Weights) -> tuple[History, _Block]:
    (longest, size), units = parts.positions.shape, len(w.bias)
    block = _Block(zeros(1, size)[0], zeros(size, units), zeros(longest, units), zeros(1, longest))
    return new_history(longest, size), block


@routine
def _weigh(block: _Block, history: History, count: int, w: Weights) -> None:
    size, hidden, weights = len(block.summary), block.hidden[:count], block.weights[0, :count]
    for unit in range(len(w.bias)):
        on, offset = w.hidden[unit], every(w.bias[unit])
        for d in range(size):
            a, on_difference = block.summary[d], on[_DIFFERENCE * size + d]
            offset += a * (on[_A * size + d] + on_difference)
            block.linear[d, unit] = a * on[_PRODUCT * size + d] + (
                on[_B * size + d] - on_difference
            )
        for j in range(count):
            hidden[j, unit] = offset
    multiply(hidden, history.x[1 : count + 1], block.linear, True)
    for j in range(count):
        for unit in range(len(w.bias)):
            hidden[j, unit] = max(hidden[j, unit], 0)
        weights[j] = dot(hidden[j], w.output[0]) * (1 / math.sqrt(size))
    scale = 1 / exponentiate(weights, history.present[1:])[1]
    for j in range(count):
        weights[j] *= scale * history.present[j + 1]


@routine
def _through_the_map(
    of_summary: Array,
    of_first_layer: Array,
    of_linear: Array,
    of_hidden: Array,
    block: _Block,
    w: Weights,
    of_w: Weights,
) -> None:
    size = len(of_summary)
    for d in range(size):
        of_summary[d] = every(0)
    for unit in range(len(w.bias)):
        on, of_on, of_offset = w.hidden[unit], of_first_layer[unit], add_up(of_hidden[:, unit])
        of_w.bias[unit] += total(of_offset)
        for d in range(size):
            a, slope = block.summary[d], of_linear[d, unit]
            of_on[_A * size + d] += of_offset * a
            of_on[_B * size + d] += slope
            of_on[_DIFFERENCE * size + d] += of_offset * a - slope
            of_on[_PRODUCT * size + d] += slope * a
            of_summary[d] += of_offset * (on[_A * size + d] + on[_DIFFERENCE * size + d])
            of_summary[d] += slope * on[_PRODUCT * size + d]
