"""`--baseline`: the scores that a team's own ranker gave, as its log has them."""

import math
from dataclasses import dataclass

import numpy as np

from freshrank.config import Settings
from freshrank.inputs.files import Log, Number
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import measure
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

_FLAG = "--baseline"
_BINS = 10
_MOST_ERROR = 1 / 3  # in calibration, as a share of the rarer label's rate


@dataclass(frozen=True)
class Baseline:
    """What the logged scores are like. Rows that lack one are compared for no contender."""

    column: str
    rows: int
    missing: int
    in_unit_range: bool
    are_probabilities: bool

    @staticmethod
    def of(column: str, scores: Array, clicks: Array) -> "Baseline":
        has_one = ~np.isnan(scores)
        scores, clicks = scores[has_one], clicks[has_one]
        in_range = bool(((scores >= 0) & (scores <= 1)).all())
        are_probabilities = in_range and _are_calibrated(scores, clicks)
        return Baseline(
            column, len(scores), len(has_one) - len(scores), in_range, are_probabilities
        )


def baseline_number(column: str) -> Number:
    """What to read the log with."""
    return Number(_FLAG, (column,), may_be_empty=True, is_withheld=True)


def logged_scores(log: Log, settings: Settings) -> Array:
    """[rows, heads]: the score, for each binary kind that a feed wants more of; else NaN."""
    is_wanted = [
        column == CLICK_HEAD
        or not (column == DISLIKE_HEAD or head.numeric or settings.objective.get(head.name, 0) < 0)
        for column, head in enumerate(settings.heads)
    ]
    return np.where(is_wanted, log.numbers(_FLAG)[:, None], np.nan)


def as_shares(scores: Array) -> Array:
    """The same order and the same ties, between 0 and 1."""
    return np.sort(scores).searchsorted(scores) / max(len(scores), 1)


def _are_calibrated(scores: Array, clicks: Array) -> bool:
    """A similarity or a rescaled rank lies in [0, 1] too, and its log-loss would be a straw man."""
    quality = measure(clicks, scores, bins=_BINS)
    if quality.rate is None or quality.calibration_error is None:
        return False
    by_chance = math.sqrt(_BINS * quality.rate * (1 - quality.rate) / len(scores))
    rarer = min(quality.rate, 1 - quality.rate)
    return quality.calibration_error <= _MOST_ERROR * rarer + by_chance
