"""From a contest's predictions to its figures. These records are also the `--json` output."""

from dataclasses import dataclass

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.quality import CalibrationBin, calibration_curve, measure
from freshrank.replay.comparison.bootstrap import RESAMPLES, Estimate, draws, estimate, resample
from freshrank.replay.comparison.classes import UserClass
from freshrank.replay.comparison.contest import Outcome

_MAX_STRETCHES, _MIN_STRETCH_ROWS = 20, 100


@dataclass(frozen=True)
class Standing:
    """A difference is this contender's figure minus the chosen model's, which itself has none."""

    auc: Estimate
    log_loss: Estimate
    auc_difference: Estimate | None
    log_loss_difference: Estimate | None


@dataclass(frozen=True)
class Group:
    rows: int
    users: int
    positives: int
    contenders: dict[str, Standing]


@dataclass(frozen=True)
class Stretch:
    """The rows from `start` up to `stop`, in the order shown."""

    start: int
    stop: int
    auc: float | None
    log_loss: float | None


@dataclass(frozen=True)
class Results:
    """For one label. The curves are by contender."""

    groups: dict[str, Group]
    learning: dict[str, list[Stretch]]
    calibration: dict[str, list[CalibrationBin]]


@dataclass(frozen=True)
class Comparison:
    chosen: str
    resamples: int
    click: Results
    dislike: Results | None

    def by_label(self) -> dict[str, Results]:
        return {"click": self.click} | ({"dislike": self.dislike} if self.dislike else {})


def judge(outcome: Outcome, seed: int) -> Comparison:
    weights = resample(int(outcome.user.max()) + 1, seed)
    results = {}
    for head, (label, y) in enumerate(outcome.labels.items()):
        predicted = {name: heads[:, head] for name, heads in outcome.predicted.items()}
        results[label] = Results(
            groups={
                name: _group(y, predicted, outcome.user, weights, rows)
                for name, rows in _groups(outcome).items()
            },
            learning={name: _learning_curve(y, p, outcome.user) for name, p in predicted.items()},
            calibration={name: calibration_curve(y, p) for name, p in predicted.items()},
        )
    chosen = next(iter(outcome.predicted))
    return Comparison(chosen, RESAMPLES, results["click"], results.get("dislike"))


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
    drawn = {name: draws(y, p[rows], user, weights) for name, p in predicted.items()}
    chosen = next(iter(drawn.values()))
    standings = {
        name: Standing(
            estimate(own.auc, users),
            estimate(own.log_loss, users),
            None if own is chosen else estimate(own.auc - chosen.auc, users),
            None if own is chosen else estimate(own.log_loss - chosen.log_loss, users),
        )
        for name, own in drawn.items()
    }
    return Group(len(y), users, int(y.sum()), standings)


def _learning_curve(y: Array, p: Array, user: Array) -> list[Stretch]:
    """An even number of stretches, so that one begins where the frozen copy stops learning."""
    count = max(min(len(y) // _MIN_STRETCH_ROWS, _MAX_STRETCHES) // 2 * 2, 1)
    curve = []
    for number in range(count):
        start, stop = len(y) * number // count, len(y) * (number + 1) // count
        quality = measure(y[start:stop], p[start:stop], user[start:stop])
        curve.append(Stretch(start, stop, quality.auc, quality.log_loss))
    return curve
