"""The latest labelled impressions, on which the gate tries a model, and a test of two losses."""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.open_impressions import Shown
from freshrank.kernels.columns import Array, concat, length, take
from freshrank.schema.heads import BUILT_IN

ROWS = 256
WORSE_BY = 0.1  # of the other's loss
STANDARD_ERRORS = 3.0
_LEAST_CHANCE = 0.001
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Labelled(NamedTuple):
    """A weighted sample of impressions, with the labels that their windows closed with."""

    shown: Shown
    labels: Array  # [rows, heads] float32; NaN where a declared kind's is unknown
    weights: Array  # [rows] how many impressions each row stands for


def sampled(recent: Labelled, rows: Shown, row: Array, labels: Array, rate: float) -> Labelled:
    """`recent`, with some of those `row`s added.

    It keeps all that have a click or a dislike, and about as many others at this click `rate`:
    where clicks are rare, the last few rows would hold none. The declared kinds together add up to
    as many again, so that a rare one is there and a common one does not crowd out the clicks.
    """
    chance = min(max(rate / max(1 - rate, _LEAST_CHANCE), _LEAST_CHANCE), 1) if rate else 1
    chances = np.where(np.logical_or.reduce(list(labels.T[: len(BUILT_IN)])), 1.0, chance)
    declared = range(len(BUILT_IN), labels.shape[1])
    for column in declared:
        has_it = labels[:, column] > 0
        hits = recent.weights[recent.labels[:, column] > 0].sum() + np.count_nonzero(has_it)
        if hits:
            own = chance * (recent.weights.sum() + len(labels)) / hits / len(declared)
            chances[has_it] = np.maximum(chances[has_it], min(own, 1))
    draws = rows.serial[row].astype(np.uint64) * _GOLDEN / 2**64
    kept = np.flatnonzero(draws <= chances)[-ROWS:]
    if not len(kept):
        return recent
    both = concat([recent, Labelled(take(rows, row[kept]), labels[kept], 1 / chances[kept])])
    return take(both, np.arange(length(both))[-ROWS:])


def is_clearly_worse(own: Array, other: Array, weights: Array) -> bool:
    """Whether the losses `own` are higher by more than a margin, and by more than chance."""
    excess, shares = own - other, weights / weights.sum()
    mean = shares @ excess
    noise = STANDARD_ERRORS * np.linalg.norm(shares * (excess - mean))
    return bool(mean > max(WORSE_BY * (shares @ other), noise))
