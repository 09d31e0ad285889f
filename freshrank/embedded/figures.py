"""How well a log was predicted, each row before it was learned."""

import math
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from freshrank.core.training.progress import Learned
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import Quality
from freshrank.models.base import Scores
from freshrank.schema.heads import Heads

_BLOCK_ROWS = 1 << 16


@dataclass(frozen=True)
class MeanQuality:
    """How good the predicted means of a number were. A figure is None where it is undefined.

    `mean` is the observed one, to compare with `mean_predicted`. `r2` is the share of the variance
    that the predictions explain: 0 for a constant that knows the mean, and 1 at best.
    """

    mean: float | None
    mean_predicted: float | None
    rmse: float | None
    mae: float | None
    r2: float | None


@dataclass(frozen=True)
class Figures:
    """What `Learner.learn` returns: a head's figures for each kind of feedback, and the counts.

    `click` and `dislike` have `auc`, `log_loss` and more, as do the binary kinds in `feedback`. The
    counts include all that was learned before. `scores` and `labels` have a row for each shown
    item, in the input's order; a resend is not predicted, and has NaN.

    The three shares, and the sentences in `misfits`, say how well this log and its attributes fit.
    """

    rows: int
    click: Quality
    dislike: Quality
    feedback: dict[str, Quality | MeanQuality]
    learned: Learned
    skipped: dict[str, int]
    items_with_attributes: float | None
    users_with_attributes: float | None
    join_rate: float | None
    misfits: list[str]
    heads: Heads = field(repr=False)
    scores: Scores = field(repr=False, compare=False)
    labels: Array = field(repr=False, compare=False)  # [rows, heads] float32

    def predictions(self, rows: slice = slice(None)) -> pl.DataFrame:
        """The columns of `--predictions`: p_click, p_dislike, score, and one for each kind."""
        columns = [
            pl.Series(head.column, self.scores.predicted[rows, index], nan_to_null=True)
            for index, head in enumerate(self.heads)
        ]
        columns.insert(2, pl.Series("score", self.scores.score[rows], nan_to_null=True))
        return pl.DataFrame(columns)


def measure_means(values: Array, predicted: Array) -> MeanQuality:
    """Judge predicted means, [rows], against the values that came, [rows]."""
    if not (rows := len(values)):
        return MeanQuality(None, None, None, None, None)
    mean, sums = float(values.mean(dtype=np.float64)), np.zeros(3)
    for start in range(0, rows, _BLOCK_ROWS):  # the log may be larger than memory
        own = values[start : start + _BLOCK_ROWS].astype(np.float64)
        errors = own - predicted[start : start + _BLOCK_ROWS]
        sums += np.square(errors).sum(), np.abs(errors).sum(), np.square(own - mean).sum()
    squared, absolute, variance = (sums / rows).tolist()
    r2 = 1 - squared / variance if variance else None
    return MeanQuality(mean, float(predicted.mean()), math.sqrt(squared), absolute, r2)
