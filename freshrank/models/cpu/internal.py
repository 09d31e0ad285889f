"""`attention.SelfAttention`, a block at a time.

Two things make it cheaper than the formula. Only the mean over the rows is wanted, so the
behaviours are pooled first, and the values' projection is applied once. And the work that is
quadratic in the length leaves out the target, so that a user's candidates share it.
"""

import math
from typing import NamedTuple

import numpy as np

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
from freshrank.models.lanes import Lanes, exp, total, zeros


class Weights(NamedTuple):
    """Or their gradients."""

    recency: Array  # [heads, 1, places]
    project: Array
    join: Array


class _Block(NamedTuple):
    """Row i of a head gives the target the weight `to_target[i]`, and j `odds[i, j]·scale[i]`."""

    qk: Array  # [places, 2·size]: queries, then keys
    odds: Array  # [heads·places, places]
    top: Array  # [heads, places]: over the history alone, each row's top score
    summed: Array  # and the sum of its odds
    scale: Array
    to_target: Array
    share: Array  # each place's weight in the mean of all rows
    pooled: Array  # [heads, size]
    values: Array  # [1, size]


@kernel
def forward(out: Array, targets: Array, sequence: Sequence, parts: Behaviours, w: Weights) -> None:
    """Add each row's summary to `out`."""
    history, block = _allocate(w)
    summary = zeros(1, len(w.join))
    for rows in sequence.blocks:
        count = places(sequence, rows)
        if read_history(history, sequence, parts, rows):
            _among_behaviours(block, history, count, w)
        read_rows(history.x[0], targets, rows, True)
        _with_target(block, history, count, w)
        multiply(summary, block.values, w.join.T, False)
        add_rows(out, rows, summary[0])


@kernel
def backward(
    slopes: Array,
    targets: Array,
    sequence: Sequence,
    parts: Behaviours,
    w: Weights,
    of_targets: Array,
    of_parts: Behaviours,
    of_w: Weights,
) -> None:
    """Add to the last three. Each block is worked out again, as that is faster than fetching it."""
    history, block = _allocate(w)
    (heads, _, longest), size = w.recency.shape, len(w.join)
    of_summary, of_values, of_pooled = zeros(1, size), zeros(1, size), zeros(heads, size)
    of_share, of_scores = zeros(heads, longest), zeros(longest, longest)
    of_x, of_qk = zeros(longest, size), zeros(longest, 2 * size)
    of_project, of_join = zeros(3 * size, size), zeros(size, size)
    for rows in sequence.blocks:
        count = places(sequence, rows)
        x = history.x[:count]
        if read_history(history, sequence, parts, rows):
            _among_behaviours(block, history, count, w)
        read_rows(x[0], targets, rows, True)
        _with_target(block, history, count, w)

        read_rows(of_summary[0], slopes, rows, False)
        multiply(of_join, of_summary.T, block.values, True)
        multiply(of_values, of_summary, w.join, False)
        for head in range(heads):
            q, _, v = _columns(head, w)
            multiply(of_project[v], of_values[:, q].T, block.pooled[head : head + 1], True)
            multiply(of_pooled[head : head + 1], of_values[:, q], w.project[v], False)
        multiply(of_x[:count], block.share[:, :count].T, of_pooled, False)
        multiply(of_share[:, :count], of_pooled, x.T, False)
        for head in range(heads):
            q, k, _ = _columns(head, w)
            scores = of_scores[:count, :count]
            _score_slopes(
                scores, of_share[head], block, head, add_up(history.present[:count]), w, of_w
            )
            multiply(of_qk[:count, q], scores, block.qk[:count, k], False)
            multiply(of_qk[:count, k], scores.T, block.qk[:count, q], False)
        multiply(of_x[:count], of_qk[:count], w.project[: 2 * size], True)
        multiply(of_project[: 2 * size], of_qk[:count].T, x, True)
        add_rows(of_targets, rows, of_x[0])
        add_history_slopes(of_parts, of_x, history, sequence, rows)
    add_totals(of_w.project, of_project)
    add_totals(of_w.join, of_join)


@allocator
def _allocate(w: Weights) -> tuple[History, _Block]:
    (heads, _, longest), size = w.recency.shape, len(w.join)
    return new_history(longest - 1, size), _Block(
        qk=zeros(longest, 2 * size),
        odds=zeros(heads * longest, longest),
        top=zeros(heads, longest),
        summed=zeros(heads, longest),
        scale=zeros(heads, longest),
        to_target=zeros(heads, longest),
        share=zeros(heads, longest),
        pooled=zeros(heads, size),
        values=zeros(1, size),
    )


@routine
def _columns(head: int, w: Weights) -> tuple[slice, slice, slice]:
    """Where a head's queries, keys and values lie in the projection."""
    size = len(w.join)
    start, stop = head * size // len(w.recency), (head + 1) * size // len(w.recency)
    keys, values = slice(size + start, size + stop), slice(2 * size + start, 2 * size + stop)
    return slice(start, stop), keys, values


@routine
def _among_behaviours(block: _Block, history: History, count: int, w: Weights) -> None:
    (heads, _, longest), size = w.recency.shape, len(w.join)
    qk, gain = block.qk[1:count], 1 / math.sqrt(size)
    multiply(qk, history.x[1:count], w.project[: 2 * size].T, False)
    for head in range(heads):
        (q, k, _), odds = _columns(head, w), block.odds[head * longest :]
        multiply(odds[1:count, 1:count], qk[:, q], qk[:, k].T, False)
        for i in range(1, count):
            for j in range(1, count):
                odds[i, j] = odds[i, j] * gain + w.recency[head, 0, j]
            top, summed = exponentiate(odds[i, 1:count], history.present[1:count])
            block.top[head, i], block.summed[head, i] = top, summed


@routine
def _with_target(block: _Block, history: History, count: int, w: Weights) -> None:
    """The target has a row of its own, and adds one term to the softmax of each other row."""
    (heads, _, longest), size = w.recency.shape, len(w.join)
    qk, present, gain = block.qk, history.present[:count], 1 / math.sqrt(size)
    multiply(qk[:1], history.x[:1], w.project[: 2 * size].T, False)
    weight = 1 / add_up(present)
    for head in range(heads):
        (q, k, v), odds = _columns(head, w), block.odds[head * longest :]
        for j in range(count):
            odds[0, j] = dot(qk[0, q], qk[j, k]) * gain + w.recency[head, 0, j]
        block.scale[head, 0] = weight / exponentiate(odds[0, :count], present)[1]
        block.share[head, 0] = block.to_target[head, 0] = odds[0, 0] * block.scale[head, 0]
        for i in range(1, count):
            score = dot(qk[i, q], qk[0, k]) * gain + w.recency[head, 0, 0]
            top = max(score, block.top[head, i])
            own, others = exp(score - top), exp(block.top[head, i] - top)
            scale = weight * present[i] / (own + others * block.summed[head, i])
            block.scale[head, i], block.to_target[head, i] = others * scale, own * scale
            block.share[head, 0] += own * scale
        for j in range(1, count):
            block.share[head, j] = dot(block.scale[head, :count], odds[:count, j])
        for d in range(size):
            block.pooled[head, d] = dot(block.share[head, :count], history.x[:count, d])
        multiply(block.values[:, q], block.pooled[head : head + 1], w.project[v].T, False)


@routine
def _score_slopes(
    out: Array, of_share: Array, block: _Block, head: int, rows: Lanes, w: Weights, of_w: Weights
) -> None:
    """Through one head's softmaxes, to each product of a query and a key. It has `rows` rows."""
    count, odds = len(out), block.odds[head * w.recency.shape[2] :]
    gain = np.float32(1 / math.sqrt(len(w.join)))
    for i in range(count):
        to_target, scale = block.to_target[head, i], block.scale[head, i]
        mean = to_target * of_share[0] + scale * dot(odds[i, 1:count], of_share[1:count])
        mean *= rows
        out[i, 0] = to_target * gain * (of_share[0] - mean)
        scale *= gain
        for j in range(1, count):
            out[i, j] = odds[i, j] * scale * (of_share[j] - mean)
    for j in range(count):
        of_w.recency[head, 0, j] += total(add_up(out[:, j])) / gain
