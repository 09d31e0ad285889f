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
_LEAKY_AUC, _LEAST_ROWS = 0.98, 20  # with a click, and without


@dataclass(frozen=True)
class Baseline:
    """What the logged scores are like. With a `flaw`, they are no contender."""

    column: str
    rows: int
    missing: int
    flaw: str | None
    in_unit_range: bool
    are_probabilities: bool

    @staticmethod
    def of(column: str, scores: Array, clicks: Array) -> "Baseline":
        has_one = ~np.isnan(scores)
        flaw = flaw_of(scores, clicks)
        scores, clicks = scores[has_one], clicks[has_one]
        in_range = bool(((scores >= 0) & (scores <= 1)).all())
        return Baseline(
            column,
            rows=len(scores),
            missing=len(has_one) - len(scores),
            flaw=flaw,
            in_unit_range=in_range,
            are_probabilities=in_range and _are_calibrated(scores, clicks),
        )


def flaw_of(scores: Array, clicks: Array) -> str | None:
    """Why these cannot be what a ranker said before the items were shown."""
    has_one, clicks = ~np.isnan(scores), clicks > 0
    hits, misses = (np.count_nonzero(has_one & own) for own in (clicks, ~clicks))
    if len(np.unique(scores[has_one])) == 1:
        return "its scores are all the same; name the column that your ranker orders by"
    if hits >= _LEAST_ROWS and not misses and not clicks.all():
        return "only clicked rows have a score; log one for every shown item"
    if min(hits, misses) < _LEAST_ROWS:
        return None
    if (auc := measure(clicks[has_one], as_shares(scores[has_one])).auc or 0) >= _LEAKY_AUC:
        return (
            f"its scores give the clicks away, with an AUC of {auc:.2f}; name a column that was "
            "written before the items were shown"
        )
    return None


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
    """The same order, ties and gaps, between 0 and 1."""
    shares = np.sort(scores).searchsorted(scores) / max(len(scores), 1)
    return np.where(np.isnan(scores), np.nan, shares)


def _are_calibrated(scores: Array, clicks: Array) -> bool:
    """A similarity or a rescaled rank lies in [0, 1] too, and its log-loss would be a straw man."""
    quality = measure(clicks, scores, bins=_BINS)
    if quality.rate is None or quality.calibration_error is None:
        return False
    by_chance = math.sqrt(_BINS * quality.rate * (1 - quality.rate) / len(scores))
    rarer = min(quality.rate, 1 - quality.rate)
    return quality.calibration_error <= _MOST_ERROR * rarer + by_chance
