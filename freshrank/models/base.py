"""What a ranking model returns."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.models.features.crosses import Features
from freshrank.schema.features import Batch
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD


class Scores(NamedTuple):
    """A ranker's predictions for some rows."""

    predicted: Array  # [rows, heads] float64: chances, and means in their kind's own unit
    score: Array  # [rows] what orders a list unless the settings have an objective

    @property
    def p_click(self) -> Array:
        return self.predicted[:, CLICK_HEAD]

    @property
    def p_dislike(self) -> Array:
        return self.predicted[:, DISLIKE_HEAD]

    @staticmethod
    def from_logits(logits: Array, units: Array, dislike_weight: float) -> "Scores":
        """Each head predicts its logit's sigmoid times its entry of `units`, [rows, heads].

        `score` is the chance of a click when a dislike weighs as much as several unclicks. It
        follows from those two heads if they are independent. A logit after the heads' corrects
        its odds.
        """
        scores = Scores(np.array(units, np.float64, order="C"), np.empty(len(logits)))
        _score(np.ascontiguousarray(logits, np.float64), float(dislike_weight), *scores)
        return scores


@kernel
def _score(logits: Array, dislike_weight: float, predicted: Array, score: Array) -> None:
    heads = predicted.shape[1]
    for row in range(len(logits)):
        for head in range(heads):
            odds = odds_of(logits[row, head])
            predicted[row, head] *= odds / (1 + odds)
        p_click, p_dislike = predicted[row, CLICK_HEAD], predicted[row, DISLIKE_HEAD]
        liked = p_click * (1 - p_dislike)
        for extra in range(heads, logits.shape[1]):
            liked *= odds_of(logits[row, extra])
        unliked = (1 - p_click) * (1 - p_dislike) + dislike_weight * p_dislike
        score[row] = liked / (liked + unliked)


@routine
def odds_of(logit: float) -> float:
    """Never so extreme that a probability rounds to 0 or 1. NaN stays NaN."""
    return math.exp(math.copysign(30.0, logit) if abs(logit) > 30 else logit)


class Reasons(NamedTuple):
    """What went into the scores of a batch of candidates."""

    batch: Batch  # with its numbers bucketed
    features: Features
    logits: Array  # [features, heads]: what each adds through the wide part
    attention: Array | None  # shaped like the history: each item's share of its sequence
    lifts: Array  # [tokens of `batch.features`, heads]: what each adds in the last stage
