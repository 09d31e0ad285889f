"""Figures with 95% intervals, from resampling whole users.

A user's rows are alike, so resampling rows would give intervals that are too narrow. Every
contender meets the same resamples, which makes their differences paired.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.kernels.quality import log_losses

RESAMPLES = 500
MIN_USERS = 10
_MIN_DEFINED = 0.95  # of the resamples; those that are left would understate the spread
_Z_95 = 1.96


@dataclass(frozen=True)
class Estimate:
    """A figure and its interval, `value` ± `margin`. Each is None where the rows cannot tell."""

    value: float | None
    margin: float | None


class Draws(NamedTuple):
    """A figure on the log itself, then on each resample; NaN where it is undefined."""

    auc: Array  # [1 + resamples], like the other
    log_loss: Array


def resample(users: int, seed: int, resamples: int = RESAMPLES) -> Array:
    """[users, 1 + resamples]: how often each user is drawn. Column 0 is the log itself."""
    random = np.random.default_rng(seed)
    weights = np.ones((users, 1 + resamples), np.uint8)
    for column in weights.T[1:]:
        column[:] = np.bincount(random.integers(users, size=users), minlength=users)
    return weights


def draws(labels: Array, probabilities: Array, users: Array, weights: Array) -> Draws:
    """`users` numbers each row's user as `weights` does."""
    order = np.argsort(probabilities)
    y, p = labels[order].astype(bool), probabilities[order]
    wins, positives, negatives, loss = _sums(y, p, log_losses(y, p), users[order], weights)
    with np.errstate(invalid="ignore"):
        return Draws(wins / (positives * negatives), loss / (positives + negatives))


class MeanDraws(NamedTuple):
    """`Draws` for a kind of feedback that is a number."""

    mean_predicted: Array  # [1 + resamples], like the other
    rmse: Array


def mean_draws(values: Array, predicted: Array, users: Array, weights: Array) -> MeanDraws:
    """As `draws`, for predicted means."""
    mean, squared = means_by_user([predicted, np.square(predicted - values)], users, weights)
    return MeanDraws(mean, np.sqrt(squared))


def means_by_user(columns: list[Array], users: Array, weights: Array) -> Array:
    """[columns, 1 + resamples]: each column's mean over the rows of the users drawn."""
    sums = np.array([np.bincount(users, own, len(weights)) for own in (None, *columns)], np.float64)
    present = np.flatnonzero(sums[0])
    totals = np.einsum("fu,ur->fr", sums[:, present], weights[present])
    with np.errstate(invalid="ignore"):
        means: Array = totals[1:] / totals[0]
    return means


def estimate(drawn: Array, users: int) -> Estimate:
    """The normal interval: the figure, give or take 1.96 of its bootstrap standard errors."""
    value, resampled = float(drawn[0]), drawn[1:]
    if np.isnan(value):
        return Estimate(None, None)
    if users < MIN_USERS or np.isfinite(resampled).mean() < _MIN_DEFINED:
        return Estimate(value, None)
    return Estimate(value, _Z_95 * float(np.nanstd(resampled, ddof=1)))


@kernel
def _sums(
    y: Array, p: Array, losses: Array, users: Array, weights: Array
) -> tuple[Array, Array, Array, Array]:
    """One pass over rows sorted by `p`, with all the resamples side by side."""
    size = weights.shape[1]
    wins, loss = np.zeros(size), np.zeros(size)
    positives, negatives = np.zeros(size), np.zeros(size)
    tied = np.zeros((2, size))  # the negatives and positives that share the current p
    for row in range(len(y)):
        drawn, side, own_loss = weights[users[row]], tied[1 if y[row] else 0], losses[row]
        for i in range(size):
            side[i] += drawn[i]
            loss[i] += drawn[i] * own_loss
        if row + 1 == len(y) or p[row + 1] != p[row]:
            for i in range(size):
                wins[i] += tied[1, i] * (negatives[i] + tied[0, i] / 2)
                negatives[i] += tied[0, i]
                positives[i] += tied[1, i]
            tied[:] = 0
    return wins, positives, negatives, loss
