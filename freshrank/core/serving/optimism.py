"""Orders a list as if what the ranker is unsure of would turn out well."""

import math

import numpy as np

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
    """
    users, count = rows.shape
    ranked, values, spent = np.empty(rows.shape, np.int64), np.empty(count), np.empty(count)
    tokens = np.zeros(cells_for(count * MOST_ATTRIBUTES), np.int64)
    left, cells = np.empty(len(tokens)), np.empty((count, MOST_ATTRIBUTES), np.int64)
    sizes, is_placed = np.empty(count, np.int64), np.empty(count, np.bool_)
    for user in range(users):
        tokens[:] = 0
        for at, row in enumerate(rows[user]):
            sizes[at], spent[at], is_placed[at], values[at] = 0, 0, False, -math.inf
            if row >= 0:
                values[at] = _raised(scores, row, hopes[row])
                for token in attributes_of(attributes, row):
                    cell = cells[at, sizes[at]] = cell_of(tokens, token)
                    tokens[cell], left[cell] = token, attribute_hope
                    sizes[at] += 1
        for position in range(count):
            best = -1
            for at in range(count):
                if not is_placed[at] and (best < 0 or values[at] > values[best]):
                    best = at
            ranked[user, position], is_placed[best] = best, True
            if position >= k or not sizes[best]:
                continue
            for i in range(sizes[best]):
                left[cells[best, i]] *= _LEFT
            for at, row in enumerate(rows[user]):
                total = 0.0
                for i in range(sizes[at]):
                    total += attribute_hope - left[cells[at, i]]
                if total != spent[at]:
                    spent[at], values[at] = total, _raised(scores, row, hopes[row] - total)
    return ranked


@inlined
def _raised(scores: Scores, row: int, hope: float) -> float:
    """A score gains the share that its chance of a click would."""
    odds, score = math.exp(hope), scores.score[row]
    gain = odds / (1 + scores.predicted[row, CLICK_HEAD] * (odds - 1)) - 1
    return -math.inf if math.isnan(score + gain) else float(score + abs(score) * gain)
