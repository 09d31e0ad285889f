"""Splits a score among the model's inputs, by asking the whole model what it says without them.

What is split is the gap between an item and typical items, for one user. An input is taken from
both, so what lifts every item alike is no reason. With no inputs at all there is no gap.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial, reduce
from typing import NamedTuple

import numpy as np

from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.input_parts import Part
from freshrank.core.serving.objective import score_of
from freshrank.kernels.columns import Array
from freshrank.messages import ScorePart
from freshrank.models.base import Scores
from freshrank.schema.features import Batch
from freshrank.schema.heads import Heads

_TYPICAL = 32  # items
_SEEDS = np.random.default_rng(0).integers(1 << 62, size=_TYPICAL)  # so that asking again agrees
_ROUNDING = 1e-6  # of a score; a smaller part is the network's float32 noise
_TINY = 1e-15


class Scoring(NamedTuple):
    """How one surface scores a batch."""

    predict: Callable[[Batch], Scores]
    heads: Heads
    objective: Mapping[str, float]
    dislike_weight: float


def typical_items(view: ItemView) -> Array:
    """The keys of all of a few items, or of a sample of many."""
    return view.keys if len(view) <= _TYPICAL else view.draw(_SEEDS)


def attribute(
    scoring: Scoring, batch: Batch, count: int, stages: Sequence[Sequence[Part]]
) -> tuple[float, list[list[ScorePart]]]:
    """The typical score, and the reasons for the first `count` rows. The others are typical items.

    A stage's parts are added to those of the earlier stages, once in order and once in reverse.
    The mean of the two is their Shapley value if they interact only in pairs.
    """
    parts = [part for stage in stages for part in stage]
    is_chance = np.array([not head.numeric for head in scoring.heads] + [True])

    @cache
    def levels(missing: frozenset[Part]) -> Array:
        """[rows, heads + 1] log-odds, or the log of a mean. The last is the model's own score."""
        scores = scoring.predict(reduce(lambda rest, part: part.remove(rest), missing, batch))
        values = np.column_stack(scores).clip(_TINY, np.where(is_chance, 1 - _TINY, np.inf))
        logs: Array = np.log(values) - np.log1p(-values * is_chance)
        return logs

    def outcome(missing: frozenset[Part]) -> Array:
        """[count, heads + 1] with that gap, at this user's own level. So a user who clicks more
        than others does not seem to have a taste for what everyone likes."""
        own = levels(missing)
        return _scored(scoring, own[:count] - own[count:].mean(0) + level, is_chance)

    level = levels(frozenset())[count:].mean(0)
    changes = {part: np.zeros((count, len(level))) for part in parts}
    later = frozenset(parts)
    for stage in stages:
        for order in stage, stage[::-1]:
            missing = later
            for part in order:
                changes[part] += (outcome(missing - {part}) - outcome(missing)) / 2
                missing -= {part}
        later -= set(stage)

    typical = float(_scored(scoring, level[None], is_chance)[0, -1])
    return typical, list(map(partial(_reasons, scoring, typical, changes), range(count)))


def _scored(scoring: Scoring, levels: Array, is_chance: Array) -> Array:
    """[rows, heads + 1] the predictions, and the surface's score."""
    values: Array = np.exp(levels)
    values /= 1 + values * is_chance
    scores = Scores(values[:, :-1], values[:, -1])
    values[:, -1] = score_of(scores, scoring.objective, scoring.heads)
    return values


def _reasons(
    scoring: Scoring, typical: float, changes: Mapping[Part, Array], row: int
) -> list[ScorePart]:
    # With no objective, these are about the score's slopes.
    objective = scoring.objective or {"click": 1, "dislike": scoring.dislike_weight * typical}
    weights = np.array([objective.get(head.name, 0) for head in scoring.heads])
    reasons = [
        ScorePart(
            part.name(row),
            part.meaning,
            float(change[row, -1]),
            scoring.heads[int(np.abs(change[row, :-1] * weights).argmax())].name,
        )
        for part, change in changes.items()
        if abs(change[row, -1]) > _ROUNDING * abs(typical)
    ]
    return sorted(reasons, key=lambda reason: -abs(reason.part))
