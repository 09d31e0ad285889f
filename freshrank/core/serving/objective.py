"""The score that orders a list, and the entries that carry it."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.messages import ScoredItem
from freshrank.models.base import Scores
from freshrank.schema.heads import BUILT_IN, Heads


def score_of(scores: Scores, objective: Mapping[str, float], heads: Heads) -> Array:
    """[rows]: the sum of weight times prediction or, with no objective, the model's own score."""
    return weighted(scores.predicted, objective, heads, otherwise=scores.score)


def weighted(
    predicted: Array, objective: Mapping[str, float], heads: Heads, *, otherwise: Array
) -> Array:
    """The objective's sum over the last axis, which has the heads, if it weighs any of them."""
    if not any(objective.get(head.name) for head in heads):  # a published model may lack a kind
        return otherwise
    total = np.zeros(otherwise.shape)
    for column, head in enumerate(heads):  # a matrix product would round a row by its position
        if weight := objective.get(head.name):
            total += weight * predicted[..., column]
    return total


def entries(
    names: Sequence[str | None], scores: Scores, heads: Heads, propensities: Array
) -> Iterator[ScoredItem]:
    """An entry for each row. `propensities`, [rows], has NaN for those that were not explored."""
    explored = ~np.isnan(propensities)
    chances = np.full(len(explored), None)
    chances[explored] = propensities[explored]
    return map(
        ScoredItem,
        names,
        *(column.tolist() for column in (scores.score, scores.p_click, scores.p_dislike, explored)),
        chances.tolist(),
        by_declared_kind(scores.predicted, heads),
    )


def by_declared_kind(values: Array, heads: Heads) -> Sequence[dict[str, float] | None]:
    """The declared kinds' values by name, if there are any, for each of [rows, heads]."""
    if not (names := [head.name for head in heads[len(BUILT_IN) :]]):
        return [None] * len(values)
    return [dict(zip(names, row, strict=True)) for row in values[:, len(BUILT_IN) :].tolist()]
