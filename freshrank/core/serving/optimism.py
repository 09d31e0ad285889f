"""Orders a list as if what the ranker is unsure of would turn out well."""

import math

import numpy as np

from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import inlined, kernel
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.models.base import Scores
from freshrank.models.factors.vectors import MOST_ATTRIBUTES, attributes_of
from freshrank.schema.heads import CLICK_HEAD

_LEFT = 0.7  # of an attribute's hope, once one more entry has it


@kernel
def order_hopefully(
    rows: Array, scores: Scores, hopes: Array, attributes: Ragged, attribute_hope: float, k: int
) -> Array:
    """The order of each user's candidates. `rows` has their rows of the other arguments, or -1.

    Hopes are log-odds of a click. An item has its own, and the user's liking for each of its
    attributes has one. The entries above have already tried that liking, so it is partly spent.

    A value can only fall, so it is brought up to date only when it leads.
    """
    users, count = rows.shape
    ranked, values, spent = np.empty(rows.shape, np.int64), np.empty(count), np.empty(count)
    tokens = np.zeros(cells_for(count * MOST_ATTRIBUTES), np.int64)
    left, cells = np.empty(len(tokens)), np.empty((count, MOST_ATTRIBUTES), np.int64)
    sizes, waiting = np.empty(count, np.int64), np.empty(count, np.int64)
    for user in range(users):
        tokens[:] = 0
        for at, row in enumerate(rows[user]):
            sizes[at], spent[at], value = 0, 0, -math.inf
            if row >= 0:
                value = _raised(scores, row, hopes[row])
                for token in attributes_of(attributes, row):
                    cell = cells[at, sizes[at]] = cell_of(tokens, token)
                    tokens[cell], left[cell] = token, attribute_hope
                    sizes[at] += 1
            heaps.push(values, waiting, at, value, at)
        position = 0
        while position < count:
            at, total = heaps.pop(values, waiting, count - position), 0.0
            for i in range(sizes[at]):
                total += attribute_hope - left[cells[at, i]]
            if total > spent[at]:
                row, spent[at] = rows[user, at], total
                value = _raised(scores, row, hopes[row] - total)
                heaps.push(values, waiting, count - position - 1, value, at)
                continue
            for i in range(sizes[at] if position < k else 0):
                left[cells[at, i]] *= _LEFT
            ranked[user, position] = at
            position += 1
    return ranked


@inlined
def _raised(scores: Scores, row: int, hope: float) -> float:
    """A score gains the share that its chance of a click would."""
    odds, score = math.exp(hope), scores.score[row]
    gain = odds / (1 + scores.predicted[row, CLICK_HEAD] * (odds - 1)) - 1
    return -math.inf if math.isnan(score + gain) else float(score + abs(score) * gain)
