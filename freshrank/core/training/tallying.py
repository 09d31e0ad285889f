"""Adds what the trainer has just learned to its tally: counts, calibration and live losses."""

import math

import numpy as np

from freshrank.core.training.labels.holding import LEARNED
from freshrank.core.training.pending import SKIP_REASONS, Outcomes
from freshrank.core.training.progress import Tally
from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Heads

_SUMS = np.dtype([(name, "<f8") for name in ("expected", "observed", "loss", "divisor", "rows")])


def count(tally: Tally, heads: Heads, outcomes: Outcomes) -> None:
    """Count each event as learned or as skipped."""
    learned = tally.learned
    clicks, dislikes, *declared = outcomes.feedback[LEARNED].tolist()
    learned.impressions += int(outcomes.impressions[LEARNED])
    learned.clicks += clicks
    learned.dislikes += dislikes
    learned.undos += int(outcomes.undos[LEARNED])
    for head, events in zip(heads[len(BUILT_IN) :], declared, strict=True):
        if events:  # a new dict, since copies of the tally may share the old one
            learned.actions = learned.actions | {
                head.name: learned.actions.get(head.name, 0) + events
            }
    totals = outcomes.impressions + outcomes.feedback.sum(1) + outcomes.undos
    for fate, events in enumerate(totals.tolist()):
        if fate != LEARNED:
            tally.skip(SKIP_REASONS[fate], events)


def measure(tally: Tally, heads: Heads, predicted: Array, labels: Array, late: Array) -> None:
    """Compare [rows, heads] predictions with their labels. `late` has each head's corrections."""
    sums = np.zeros(len(heads), _SUMS)
    _sum(predicted, labels, np.array([head.numeric for head in heads]), sums)
    observed = (sums["observed"] + late).tolist()
    tally.calibrate(int(sums[CLICK_HEAD]["rows"]), sums["expected"].tolist(), observed, heads)
    for head, (_, _, loss, divisor, rows) in zip(heads, sums.tolist(), strict=True):
        if head != heads[CLICK_HEAD]:
            tally.add_loss(head.name, rows, loss, divisor)

    p_click, clicks = predicted[:, CLICK_HEAD], sums[CLICK_HEAD]
    hits = p_click[(labels[:, CLICK_HEAD] > 0) & np.isfinite(p_click)]
    cost = float(np.log(1 / hits - 1).sum())
    tally.score(int(clicks["rows"]), float(clicks["loss"]), len(hits), cost, int(late[CLICK_HEAD]))


@loop
def _sum(predicted: Array, labels: Array, is_numeric: Array, sums: Array) -> None:
    """The loss is the log-loss, or a number's Poisson deviance. Unknown labels are left out."""
    for row in range(len(labels)):
        for head, own in enumerate(sums):
            mean, label = predicted[row, head], float(labels[row, head])
            if is_numeric[head]:
                loss = 2 * (mean - label + (label * math.log(label / mean) if label else 0.0))
            else:
                loss = -math.log(mean if label else 1 - mean)
            if math.isfinite(loss + label):  # a head predicts a mean of 0 before its first value
                own.rows, own.loss = own.rows + 1, own.loss + loss
                own.divisor += label if is_numeric[head] else 1.0
            if math.isfinite(mean + label):
                own.expected, own.observed = own.expected + mean, own.observed + label
