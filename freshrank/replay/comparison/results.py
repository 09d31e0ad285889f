"""From a contest's predictions to its figures. These records are also the `--json` output."""

from dataclasses import dataclass

import numpy as np

from freshrank.embedded.figures import measure_means
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import CalibrationBin, calibration_curve, measure
from freshrank.replay.comparison.bootstrap import (
    RESAMPLES,
    Estimate,
    draws,
    estimate,
    mean_draws,
    resample,
)
from freshrank.replay.comparison.classes import UserClass
from freshrank.replay.comparison.contest import Outcome

_MAX_STRETCHES, _MIN_STRETCH_ROWS = 20, 100
_BINS = 10


@dataclass(frozen=True)
class Standing:
    """One contender's figures for a binary kind.

    A difference is this contender's figure minus the chosen model's, which itself has none.
    """

    auc: Estimate
    log_loss: Estimate
    auc_difference: Estimate | None
    log_loss_difference: Estimate | None


@dataclass(frozen=True)
class MeanStanding:
    """One contender's figures for a numeric kind, with differences as in `Standing`."""

    mean_predicted: Estimate
    rmse: Estimate
    mean_predicted_difference: Estimate | None
    rmse_difference: Estimate | None


@dataclass(frozen=True)
class Group:
    """Some of the rows, and how each contender did on them. `mean` is that of their labels."""

    rows: int
    users: int
    positives: int
    mean: float | None
    contenders: dict[str, Standing | MeanStanding]


@dataclass(frozen=True)
class Stretch:
    """The figures of the rows from `start` up to `stop`, in the order shown."""

    start: int
    stop: int
    auc: float | None
    log_loss: float | None


@dataclass(frozen=True)
class MeanStretch:
    """A `Stretch` of a numeric kind."""

    start: int
    stop: int
    rmse: float | None
    r2: float | None


@dataclass(frozen=True)
class Results:
    """The comparison for one kind of feedback. The curves are by contender."""

    numeric: bool
    groups: dict[str, Group]
    learning: dict[str, list[Stretch | MeanStretch]]
    calibration: dict[str, list[CalibrationBin]]


@dataclass(frozen=True)
class Comparison:
    """The results for each kind of feedback. `feedback` has the declared kinds, by name."""

    chosen: str
    resamples: int
    click: Results
    dislike: Results | None
    feedback: dict[str, Results]

    def by_label(self) -> dict[str, Results]:
        dislike = {"dislike": self.dislike} if self.dislike else {}
        return {"click": self.click} | dislike | self.feedback


def judge(outcome: Outcome, seed: int) -> Comparison:
    weights = resample(int(outcome.user.max()) + 1, seed)
    results = {}
    for head, (label, y) in enumerate(outcome.labels.items()):
        predicted = {name: heads[:, head] for name, heads in outcome.predicted.items()}
        curve = _curve_of_means if _is_numeric(y) else calibration_curve
        results[label] = Results(
            numeric=_is_numeric(y),
            groups={
                name: _group(y, predicted, outcome.user, weights, rows)
                for name, rows in _groups(outcome).items()
            },
            learning={name: _learning_curve(y, p, outcome.user) for name, p in predicted.items()},
            calibration={name: curve(y, p) for name, p in predicted.items()},
        )
    click, dislike = results.pop("click"), results.pop("dislike", None)
    return Comparison(next(iter(outcome.predicted)), RESAMPLES, click, dislike, results)


def _is_numeric(labels: Array) -> bool:
    return bool(labels.dtype != bool)


def _groups(outcome: Outcome) -> dict[str, Array]:
    return {
        "all": np.ones(len(outcome.user), bool),
        "second_half": outcome.second_half,
        "uniform_users": outcome.user_class == UserClass.UNIFORM,
        "non_uniform_users": outcome.user_class == UserClass.NON_UNIFORM,
        "unknown_users": outcome.user_class == UserClass.UNKNOWN,
        "high_frequency_items": outcome.frequent_item,
        "low_frequency_items": ~outcome.frequent_item,
    }


def _group(
    y: Array, predicted: dict[str, Array], user: Array, weights: Array, rows: Array
) -> Group:
    y, user = y[rows], user[rows]
    users = len(np.unique(user))
    draw, kind = (mean_draws, MeanStanding) if _is_numeric(y) else (draws, Standing)
    drawn = {name: draw(y, p[rows], user, weights) for name, p in predicted.items()}
    chosen = next(iter(drawn.values()))
    standings: dict[str, Standing | MeanStanding] = {
        name: kind(
            estimate(own[0], users),
            estimate(own[1], users),
            None if own is chosen else estimate(own[0] - chosen[0], users),
            None if own is chosen else estimate(own[1] - chosen[1], users),
        )
        for name, own in drawn.items()
    }
    mean = float(y.mean(dtype=np.float64)) if len(y) else None
    return Group(len(y), users, int(np.count_nonzero(y)), mean, standings)


def _learning_curve(y: Array, p: Array, user: Array) -> list[Stretch | MeanStretch]:
    """An even number of stretches, so that one begins where the frozen copy stops learning."""
    count = max(min(len(y) // _MIN_STRETCH_ROWS, _MAX_STRETCHES) // 2 * 2, 1)
    curve: list[Stretch | MeanStretch] = []
    for number in range(count):
        start, stop = len(y) * number // count, len(y) * (number + 1) // count
        if _is_numeric(y):
            means = measure_means(y[start:stop], p[start:stop])
            curve.append(MeanStretch(start, stop, means.rmse, means.r2))
        else:
            quality = measure(y[start:stop], p[start:stop], user[start:stop])
            curve.append(Stretch(start, stop, quality.auc, quality.log_loss))
    return curve


def _curve_of_means(y: Array, p: Array) -> list[CalibrationBin]:
    """As `calibration_curve`, with the predicted mean as `mean_p` and the observed as `rate`."""
    edges = np.unique(np.sort(p)[np.arange(_BINS) * len(p) // _BINS])
    bins = edges.searchsorted(p, side="right") - 1
    rows = np.bincount(bins)
    means = ((np.bincount(bins, column) / rows).tolist() for column in (p, y))
    return list(map(CalibrationBin, rows.tolist(), *means))
