"""The latest labelled impressions, on which the gate tries a model."""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.open_impressions import Shown
from freshrank.kernels.columns import Array, concat, length, take

ROWS = 256
_LEAST_CHANCE = 0.001
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Labelled(NamedTuple):
    shown: Shown
    labels: Array  # [rows, HEADS]
    weights: Array  # how many impressions each row stands for


def sampled(recent: Labelled, rows: Shown, row: Array, labels: Array, rate: float) -> Labelled:
    """`recent`, with those `row`s added. It keeps all that have feedback, and about as many others
    at this click `rate`: where clicks are rare, the last few rows would hold none."""
    chance = min(max(rate / max(1 - rate, _LEAST_CHANCE), _LEAST_CHANCE), 1) if rate else 1
    has_feedback = np.logical_or.reduce(list(labels.T))
    draws = rows.serial[row].astype(np.uint64) * _GOLDEN / 2**64
    kept = np.flatnonzero(has_feedback | (draws <= chance))[-ROWS:]
    if not len(kept):
        return recent
    weights = np.where(has_feedback[kept], 1, 1 / chance)
    both = concat([recent, Labelled(take(rows, row[kept]), labels[kept], weights)])
    return take(both, np.arange(length(both))[-ROWS:])
