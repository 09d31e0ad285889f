"""A Bayesian logistic model over the hashed features: a Gaussian belief about every weight.

Counts cannot tell a dull item from one that was shown to picky users; this model can. It gives
each label to the features that it is least sure of, lets some weights drift with time, and learns
how much each group of features matters. `docs/ranking.md` has the formulas.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array
from freshrank.jit import routine
from freshrank.models.base import HEADS
from freshrank.models.crosses import GROUPS, LASTING
from freshrank.models.tables import CHANGED, ArrayTable

# What the labels say about a weight, apart from its prior, so that a prior can change later.
# The belief has the variance 1 / (prior precision + `precision`), and that times `pull` as mean.
FIELDS = [("precision", "<f4", (HEADS,)), ("pull", "<f4", (HEADS,)), ("at_s", "<u4")]

# A row's notes, each with a column for every head. The network reads the first WIDTH.
MEANS, LOGIT, DOUBT = 0, GROUPS * HEADS, (GROUPS + 1) * HEADS
WIDTH = _SLOPES = (GROUPS + 2) * HEADS
NOTES = WIDTH + GROUPS * HEADS

# The prior variances that each group starts from, and how long its weights take to drift away.
_VARIANCES = np.array(
    [1, 0.1, 0.5, 0.5, 0.1, 0.1, 0.1, 0.05, 0.03, 0.05, 0.01, 0.01, 0.01, 0.2, 0.1, 0.1, 0.05, 0.01]
)
DRIFT_S = np.array([math.inf] * LASTING + [300, 86_400, 60 * 86_400, 86_400, 3600])

PRECISION, _SQUARES = range(2)  # of a prior; its optimiser's accumulator
_TUNING_RATE = 0.1
_MAX_SQUARES = 1000.0  # keeps a floor under that rate
_LEAST_PRECISION, _MOST_PRECISION = 0.25, 10_000.0


def new_priors() -> ArrayTable:
    priors = ArrayTable((1, GROUPS, HEADS, 2), np.float64, trained=True)
    priors.values[0, :, :, PRECISION] = 1 / _VARIANCES[:, None]
    priors.marks[:] = CHANGED
    return priors


class Row(NamedTuple):
    """The beliefs about one row's features, as they stand at its time."""

    slots: Array  # in the table, or -1
    precision: Array  # [features, HEADS], as are the next three
    pull: Array
    mean: Array
    variance: Array
    logit: Array  # [HEADS]
    doubt: Array  # the variance of the sum of the weights

    @staticmethod
    def scratch(features: int) -> "Row":
        each = np.empty((4, features, HEADS))
        return Row(np.empty(features, np.int64), *each, *np.empty((2, HEADS)))


@routine
def read(table: Array, priors: Array, groups: Array, now_s: int, row: Row) -> None:
    for head in range(HEADS):
        row.logit[head] = row.doubt[head] = 0
    for i in range(len(groups)):
        slot, kept = row.slots[i], 1.0
        if slot >= 0 and groups[i] >= LASTING:
            kept = math.exp(min(float(table[slot].at_s) - now_s, 0.0) / DRIFT_S[groups[i]])
        for head in range(HEADS):
            prior, precision, pull = priors[groups[i], head, PRECISION], 0.0, 0.0
            if slot >= 0:
                precision, pull = table[slot].precision[head], table[slot].pull[head]
            if kept < 1:  # the mean shrinks by `kept`, and the variance returns to the prior's
                left = kept * prior / (prior + precision * (1 - kept * kept))
                precision, pull = precision * left * kept, pull * left
            variance = 1 / (prior + precision)
            row.precision[i, head], row.pull[i, head] = precision, pull
            row.mean[i, head], row.variance[i, head] = pull * variance, variance
            row.logit[head] += pull * variance
            row.doubt[head] += variance
    for head in range(HEADS):
        row.logit[head] /= math.sqrt(1 + math.pi / 8 * row.doubt[head])


@routine
def describe(priors: Array, groups: Array, row: Row, notes: Array) -> None:
    for at in range(NOTES):
        notes[at] = 0
    for head in range(HEADS):
        notes[LOGIT + head], notes[DOUBT + head] = row.logit[head], math.sqrt(row.doubt[head])
        for i in range(len(groups)):
            at, prior = groups[i] * HEADS + head, priors[groups[i], head, PRECISION]
            notes[MEANS + at] += row.mean[i, head]
            # How the mean would move with the log of the prior's variance.
            notes[_SLOPES + at] += row.mean[i, head] * row.variance[i, head] * prior


@routine
def update(table: Array, groups: Array, now_s: int, row: Row, labels: Array, is_new: bool) -> None:
    """One Newton step for each weight, discounted by the doubt about all the others."""
    for head in range(HEADS):
        p = 1 / (1 + math.exp(-row.logit[head]))
        curvature = p * (1 - p)
        # A correction adds the gradient of y = 1 and takes back that of y = 0: p cancels.
        error, sharpening = labels[head] - p * is_new, curvature * is_new
        for i in range(len(groups)):
            if row.slots[i] >= 0:
                belief = table[row.slots[i]]
                share = 1 / (1 + curvature * (row.doubt[head] - row.variance[i, head]))
                pull = sharpening * row.mean[i, head] + error
                belief.precision[head] = row.precision[i, head] + share * sharpening
                belief.pull[head] = row.pull[i, head] + share * pull
                belief.at_s = max(belief.at_s, now_s)


@routine
def tune(priors: Array, notes: Array, labels: Array) -> None:
    """Widen the priors of the groups that pointed the right way, and narrow the others.

    It judges the prediction made when the row was shown. One made now would reward a group for
    labels that came in since, such as those of the same slate.
    """
    for head in range(HEADS):
        p = 1 / (1 + math.exp(-notes[LOGIT + head]))
        error = (labels[head] - p) / (1 + p * (1 - p) * notes[DOUBT + head] ** 2)
        for group in range(GROUPS):
            slope = error * notes[_SLOPES + group * HEADS + head]
            if slope:
                squares = min(priors[group, head, _SQUARES] + slope * slope, _MAX_SQUARES)
                step = _TUNING_RATE * slope / math.sqrt(squares + 1e-4)
                precision = priors[group, head, PRECISION] * (1 - step)
                priors[group, head, PRECISION] = min(
                    max(precision, _LEAST_PRECISION), _MOST_PRECISION
                )
                priors[group, head, _SQUARES] = squares
