"""A Bayesian logistic regression over the hashed features, with a Gaussian for every weight.

Counts cannot tell a dull item from one that was shown to picky users; this model can. It gives
each label to the features that it is least sure of, lets some weights drift with time, and learns
how much each group of features matters. `docs/ranking.md` has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.models.features.crosses import BIAS_NOW, GROUPS, ITEM, LASTING, USER_ATTRIBUTE_NOW
from freshrank.models.linear.vectors import (
    Lanes,
    count_not_finite,
    load,
    load_columns,
    sigmoid,
    single,
    store,
    store_columns,
    width,
)

# A row's logged features are lines, with a number for each head of a block. A network reads the
# first INPUT_LINES.
MEANS, LOGIT, DEVIATION = 0, GROUPS, GROUPS + 1
INPUT_LINES = _GRADIENTS = GROUPS + 2
LINES = INPUT_LINES + GROUPS

# The prior variances that each group starts from, and how long its weights take to drift away.
_VARIANCES = np.concatenate(
    [
        [1, 0.1, 0.5, 0.5, 0.1, 0.1, 0.1, 0.05, 0.03, 0.05, 0.01, 0.01, 0.01],
        [0.2, 0.1, 0.1, 0.05, 0.01],
        [0.05, 0.02, 0.1, 0.05, 0.05, 0.2, 0.02, 0.3, 0.01, 0.05, 0.3, 0.02],
    ]
)
DRIFT_S = np.full(GROUPS, math.inf)
DRIFT_S[LASTING : BIAS_NOW + 1] = 300, 86_400, 60 * 86_400, 86_400, 3600
DRIFT_S[USER_ATTRIBUTE_NOW] = 600

PRECISION = 0  # a prior's first column; the second is its optimiser's sum of squared gradients
_TUNING_RATE = 0.1
_MAX_SQUARES = 1000.0  # keeps a floor under that rate
_LEAST_PRECISION, _MOST_PRECISION = 0.25, np.full(GROUPS, 10_000.0)
# A feed keeps showing the items that were lucky. Judged on those, items would all seem alike, and
# a new one would need too many clicks to rise.
_MOST_PRECISION[ITEM] = 2.2


def fields(heads: int) -> list[tuple[object, ...]]:
    """What the labels say about a weight, apart from its prior, so that a prior can change later.

    Its variance is 1 / (prior precision + `precision`), and its mean that times `weighted_mean`.
    """
    return [("precision", "<f4", (heads,)), ("weighted_mean", "<f4", (heads,)), ("at_s", "<u4")]


class Priors(ArrayTable):
    """Each group's prior for each head, as one row. Blank, it has the priors to start from."""

    def __init__(self, heads: int) -> None:
        super().__init__((1, GROUPS, heads, 2), np.float64, trained=True)
        self.clear(np.arange(1))
        self.dirty[:] = CHANGED

    def clear(self, rows: Array) -> None:
        super().clear(rows)
        self.values[rows, :, :, PRECISION] = 1 / _VARIANCES[:, None]


class Posterior(NamedTuple):
    """The Gaussian of one feature's weight, as it stands at a row's time."""

    precision: Lanes
    weighted_mean: Lanes
    variance: Lanes


class Label(NamedTuple):
    """One step of `Targets`, for the heads of a block."""

    value: Lanes
    baseline: Lanes
    weight: Lanes


class Evidence(NamedTuple):
    """What one label says to all the features of its row."""

    error: Lanes
    added_precision: Lanes
    curvature: Lanes
    variance: Lanes  # of the sum of the weights


@inlined
def recall(
    table: Array, slot: int, priors: Array, group: int, now_s: int, zero: Lanes
) -> Posterior:
    """A feature that has no slot (-1) has its group's prior."""
    prior = single(load_columns(priors, group, zero)[PRECISION])
    precision = weighted_mean = zero
    if slot >= 0:
        entry = table[slot]
        precision, weighted_mean = (
            load(entry.precision, 0, zero),
            load(entry.weighted_mean, 0, zero),
        )
        if DRIFT_S[group] < math.inf and entry.at_s < now_s:
            # The mean shrinks by `kept`, and the variance returns to the prior's.
            kept = math.exp((float(entry.at_s) - now_s) / DRIFT_S[group])
            left = kept * prior / (prior + precision * (1 - kept * kept))
            precision, weighted_mean = precision * left * kept, weighted_mean * left
    return Posterior(precision, weighted_mean, 1 / (prior + precision))


@inlined
def logit(summed_means: Lanes, variance: Lanes) -> Lanes:
    """Without the baseline."""
    return summed_means / math.sqrt(1 + math.pi / 8 * variance)


@inlined
def add_to_group(
    posterior: Posterior, amount: float, priors: Array, group: int, logged: Array
) -> None:
    """Add a feature to its group's logged features."""
    mean = posterior.weighted_mean * posterior.variance * amount
    # How the mean would move with the log of the prior's variance.
    gradient = mean * posterior.variance * load_columns(priors, group, mean)[PRECISION]
    at = (MEANS + group) * width(mean)
    store(logged, at, load(logged, at, mean) + mean)
    at = (_GRADIENTS + group) * width(mean)
    store(logged, at, load(logged, at, mean) + gradient)


@inlined
def evidence(logit: Lanes, variance: Lanes, label: Label, is_new: bool) -> Evidence:
    p = sigmoid(logit + label.baseline)
    curvature = p * (1 - p) * label.weight
    # A correction adds the gradient of the new label and takes back the old one's: p cancels.
    error = (label.value - p * int(is_new)) * label.weight
    return Evidence(error, curvature * int(is_new), curvature, variance)


@inlined
def update(
    entry: Record, posterior: Posterior, amount: float, evidence: Evidence, now_s: int
) -> None:
    """One Newton step for a weight, discounted by the variance of all the others."""
    precision, weighted_mean, variance = posterior
    share = 1 / (1 + evidence.curvature * (evidence.variance - variance * (amount * amount)))
    added = evidence.added_precision * (amount * amount)
    step = added * weighted_mean * variance + evidence.error * amount
    store(entry.precision, 0, precision + share * added)
    store(entry.weighted_mean, 0, weighted_mean + share * step)
    entry.at_s = max(entry.at_s, now_s)


@inlined
def tune(priors: Array, logged: Array, label: Label) -> bool:
    """Widen the priors of the groups that pointed the right way, and narrow the others.

    It judges the prediction made when the row was shown. One made now would reward a group for
    labels that came in since, such as those of the same slate. Return whether that was finite.
    """
    value, baseline, weight = label
    heads = width(value)
    logit, deviation = load(logged, LOGIT * heads, value), load(logged, DEVIATION * heads, value)
    p = sigmoid(logit + baseline)
    error = (value - p) * weight / (1 + p * (1 - p) * weight * deviation * deviation)
    if count_not_finite(error + logit):
        return False
    for group in range(GROUPS):
        precision, squares = load_columns(priors, group, value)
        gradient = error * load(logged, (_GRADIENTS + group) * heads, value)
        squares = min(squares + gradient * gradient, _MAX_SQUARES)
        step = _TUNING_RATE * gradient / math.sqrt(single(squares) + 1e-4)
        precision = min(max(precision - precision * step, _LEAST_PRECISION), _MOST_PRECISION[group])
        store_columns(priors, group, precision, squares)
    return True
