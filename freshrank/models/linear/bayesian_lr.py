"""A Bayesian logistic model over the hashed features: a Gaussian belief about every weight.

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
from freshrank.models.features.crosses import GROUPS, LASTING
from freshrank.models.linear.pairs import (
    Pair,
    is_finite,
    load,
    load_columns,
    pair,
    sigmoid,
    single,
    store,
    store_columns,
)
from freshrank.schema.features import HEADS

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

PRECISION = 0  # a prior's first column; the second is its optimiser's sum of squared slopes
_TUNING_RATE = 0.1
_MAX_SQUARES = 1000.0  # keeps a floor under that rate
_LEAST_PRECISION, _MOST_PRECISION = 0.25, 10_000.0


def new_priors() -> ArrayTable:
    priors = ArrayTable((1, GROUPS, HEADS, 2), np.float64, trained=True)
    priors.values[0, :, :, PRECISION] = 1 / _VARIANCES[:, None]
    priors.dirty[:] = CHANGED
    return priors


class Belief(NamedTuple):
    """About one feature's weight, as it stands at a row's time."""

    precision: Pair
    pull: Pair
    variance: Pair


class Verdict(NamedTuple):
    """What one label says to all the features of its row."""

    error: Pair
    sharpening: Pair
    curvature: Pair
    doubt: Pair  # the variance of the sum of the weights


@inlined
def recall(table: Array, slot: int, priors: Array, group: int, now_s: int) -> Belief:
    """A feature that has no slot (-1) has its group's prior."""
    prior = single(load_columns(priors, group)[PRECISION])
    precision = pull = pair(np.float32(0), 0)
    if slot >= 0:
        entry = table[slot]
        precision, pull = load(entry.precision, 0), load(entry.pull, 0)
        if group >= LASTING and entry.at_s < now_s:
            # The mean shrinks by `kept`, and the variance returns to the prior's.
            kept = math.exp((float(entry.at_s) - now_s) / DRIFT_S[group])
            left = kept * prior / (prior + precision * (1 - kept * kept))
            precision, pull = precision * left * kept, pull * left
    return Belief(precision, pull, 1 / (prior + precision))


@inlined
def logit(summed_means: Pair, doubt: Pair) -> Pair:
    return summed_means / math.sqrt(1 + math.pi / 8 * doubt)


@inlined
def note(belief: Belief, priors: Array, group: int, notes: Array) -> None:
    """Add a feature to its group's notes."""
    mean, at = belief.pull * belief.variance, group * HEADS
    # How the mean would move with the log of the prior's variance.
    slope = mean * belief.variance * load_columns(priors, group)[PRECISION]
    store(notes, MEANS + at, load(notes, MEANS + at) + mean)
    store(notes, _SLOPES + at, load(notes, _SLOPES + at) + slope)


@inlined
def judge(logit: Pair, doubt: Pair, labels: Pair, is_new: bool) -> Verdict:
    p = sigmoid(logit)
    curvature = p * (1 - p)
    # A correction adds the gradient of y = 1 and takes back that of y = 0: p cancels.
    return Verdict(labels - p * int(is_new), curvature * int(is_new), curvature, doubt)


@inlined
def update(entry: Record, belief: Belief, verdict: Verdict, now_s: int) -> None:
    """One Newton step for a weight, discounted by the doubt about all the others."""
    share = 1 / (1 + verdict.curvature * (verdict.doubt - belief.variance))
    pull = verdict.sharpening * belief.pull * belief.variance + verdict.error
    store(entry.precision, 0, belief.precision + share * verdict.sharpening)
    store(entry.pull, 0, belief.pull + share * pull)
    entry.at_s = max(entry.at_s, now_s)


@inlined
def tune(priors: Array, notes: Array, labels: Pair) -> bool:
    """Widen the priors of the groups that pointed the right way, and narrow the others.

    It judges the prediction made when the row was shown. One made now would reward a group for
    labels that came in since, such as those of the same slate. Return whether that was finite.
    """
    logit, deviation = load(notes, LOGIT), load(notes, DOUBT)
    p = sigmoid(logit)
    error = (labels - p) / (1 + p * (1 - p) * deviation * deviation)
    if not is_finite(error + logit):
        return False
    for group in range(GROUPS):
        precision, squares = load_columns(priors, group)
        slope = error * load(notes, _SLOPES + group * HEADS)
        squares = min(squares + slope * slope, _MAX_SQUARES)
        step = _TUNING_RATE * slope / math.sqrt(single(squares) + 1e-4)
        precision = min(max(precision - precision * step, _LEAST_PRECISION), _MOST_PRECISION)
        store_columns(priors, group, precision, squares)
    return True
