"""Attention runs on blocks of rows, with a row in each lane.

The code for one row then serves a whole block, at any size and number of heads, and all of a
block's intermediate values stay in the cache. The matrices here are matrices of lanes.
"""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import allocator, inlined, kernel, routine
from freshrank.models.lanes import WIDTH, Lanes, every, exp, floats, total, zeros
from freshrank.models.rankers.attention import MASKED


class Sequence(NamedTuple):
    """One of the three sequences, and the rows that read it."""

    blocks: Array  # [blocks, WIDTH] rows. A block that is not full repeats its last one.
    owner: Array
    item: Array
    age: Array
    length: Array


class Behaviours(NamedTuple):
    """What a behaviour is the sum of, or the slopes of those."""

    items: Array
    positions: Array
    ageing: Array


class History(NamedTuple):
    """A block's behaviours. Place 0 is kept for the target."""

    x: Array  # [places, size]
    present: Array  # [places], 1 or 0
    age: Array
    owners: Array  # a plain number for each lane


@kernel
def blocks_by_length(owner: Array, length: Array, longest: int) -> Array:
    """Sorted, as a block costs as much as its longest sequence.

    A history that fills a block has its blocks to itself, so that it is read only once.
    """
    starts, readers = np.zeros(longest + 2, np.int64), np.zeros(len(length), np.int64)
    for user in owner:
        starts[length[user] + 1] += 1
        readers[user] += 1
    for i in range(longest):
        starts[i + 1] += starts[i]
    order = np.empty(len(owner), np.int64)
    for row, user in enumerate(owner):
        order[starts[length[user]]] = row
        starts[length[user]] += 1

    blocks, at = np.empty(3 * len(owner) + WIDTH, np.int64), 0
    for i in range(len(order)):
        row = order[i]
        blocks[at] = row
        at += 1
        ends = i + 1 == len(order)
        if not ends and owner[order[i + 1]] != owner[row]:
            ends = max(readers[owner[row]], readers[owner[order[i + 1]]]) >= WIDTH
        while ends and at % WIDTH:
            blocks[at] = row
            at += 1
    return blocks[:at].reshape(-1, WIDTH)


@allocator
def new_history(longest: int, size: int) -> History:
    present, age = zeros(1, longest + 1)[0], zeros(1, longest + 1)[0]
    present[0] = every(1)
    return History(zeros(longest + 1, size), present, age, np.full(WIDTH, -1))


@inlined
def places(sequence: Sequence, rows: Array) -> int:
    """How many a block needs, with the target's."""
    count: int = 1 + sequence.length[sequence.owner[rows[-1]]]
    return count


@routine
def read_history(history: History, sequence: Sequence, parts: Behaviours, rows: Array) -> bool:
    """Return whether it is another than the one held. A user's candidates have the same."""
    changed = False
    for lane in range(WIDTH):
        changed |= history.owners[lane] != sequence.owner[rows[lane]]
        history.owners[lane] = sequence.owner[rows[lane]]
    x, present, age = floats(history.x), floats(history.present), floats(history.age)
    for j in range(1, places(sequence, rows) if changed else 0):
        for lane in range(WIDTH):
            user = history.owners[lane]
            present[j, lane] = j <= sequence.length[user]
            age[j, lane] = sequence.age[user, j - 1]
            item = sequence.item[user, j - 1]
            for d in range(x.shape[1]):
                x[j, d, lane] = parts.items[item, d]
        for d in range(x.shape[1]):
            history.x[j, d] += parts.positions[j - 1, d] + parts.ageing[d] * history.age[j]
    return changed


@routine
def add_history_slopes(
    out: Behaviours, slopes: Array, history: History, sequence: Sequence, rows: Array
) -> None:
    """`slopes` are those of `history.x`."""
    count, by_lane = places(sequence, rows), floats(slopes)
    for d in range(slopes.shape[1]):
        of_ageing = every(0)
        for j in range(1, count):
            out.positions[j - 1, d] += total(slopes[j, d])
            of_ageing += slopes[j, d] * history.age[j]
        out.ageing[d] += total(of_ageing)
    for lane in range(WIDTH):
        user = history.owners[lane]
        for j in range(sequence.length[user]):
            item = sequence.item[user, j]
            for d in range(slopes.shape[1]):
                out.items[item, d] += by_lane[j + 1, d, lane]


@routine
def read_rows(out: Array, matrix: Array, rows: Array, repeats: bool) -> None:
    """Put each of those rows of a plain matrix in its lane. Without `repeats`, they get zeros."""
    by_lane = floats(out)
    for lane in range(WIDTH):
        wanted = repeats or not lane or rows[lane] != rows[lane - 1]
        for d in range(len(out)):
            by_lane[d, lane] = matrix[rows[lane], d] if wanted else np.float32(0)


@routine
def add_rows(matrix: Array, rows: Array, values: Array) -> None:
    """Add each lane to its row of a plain matrix, once."""
    by_lane = floats(values)
    for lane in range(WIDTH):
        if not lane or rows[lane] != rows[lane - 1]:
            for d in range(len(values)):
                matrix[rows[lane], d] += by_lane[d, lane]


@routine
def add_totals(matrix: Array, values: Array) -> None:
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            matrix[i, j] += total(values[i, j])


@inlined
def exponentiate(scores: Array, present: Array) -> tuple[Lanes, Lanes]:
    """Most of a softmax over what is present. Return the top score, and the sum to divide by."""
    top, summed = every(MASKED), every(0)
    for j in range(len(scores)):
        scores[j] += (1 - present[j]) * MASKED
        top = max(scores[j], top)
    for j in range(len(scores)):
        scores[j] = exp(scores[j] - top)
        summed += scores[j]
    return top, summed


@inlined
def add_up(values: Array) -> Lanes:
    summed = every(0)
    for k in range(len(values)):
        summed += values[k]
    return summed


@inlined
def dot(a: Array, b: Array) -> Lanes:
    summed = every(0)
    for k in range(len(a)):
        summed += a[k] * b[k]
    return summed


@routine
def multiply(out: Array, a: Array, b: Array, add: bool) -> None:
    """`out = a @ b`, or `out += a @ b`. `b` may hold plain numbers, the same for all lanes."""
    (rows, columns), zero = out.shape, every(0)
    # Two by two, so that each load serves two products. An odd last one is paired with itself.
    for pair in range((rows + 1) // 2):
        i0, i1 = np.uint64(2 * pair), np.uint64(min(2 * pair + 1, rows - 1))
        for other in range((columns + 1) // 2):
            j0, j1 = np.uint64(2 * other), np.uint64(min(2 * other + 1, columns - 1))
            s00 = s01 = s10 = s11 = zero
            if add:
                s00, s01, s10, s11 = out[i0, j0], out[i0, j1], out[i1, j0], out[i1, j1]
            for k in range(len(b)):
                s00 += a[i0, k] * b[k, j0]
                s01 += a[i0, k] * b[k, j1]
                s10 += a[i1, k] * b[k, j0]
                s11 += a[i1, k] * b[k, j1]
            out[i0, j0], out[i0, j1], out[i1, j0], out[i1, j1] = s00, s01, s10, s11
