"""A small logistic regression that learns as a Kalman filter.

It keeps its weights' full covariance, so inputs that are strongly correlated cost it no time.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop, summing_routine
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates
from freshrank.models.base import odds_of
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import OWN_ONLY, Operation

# Corrections come with no logged features. While they are common, the weights fade at this rate.
_FADING = 1e-3


class Prior(NamedTuple):
    """What a `Regression` believes of each weight before any label."""

    variance: float
    drift: float  # of the way back to it with each label, so that learning never stops


class Regression:
    """Learns what to add to one head's logit, from `size` inputs and an intercept."""

    def __init__(self, size: int, column: int, prior: Prior, dropped: DroppedUpdates) -> None:
        self._column, self._prior, self._dropped = column, prior, dropped
        self.weights = ArrayTable((1, size + 1), np.float64, trained=True)
        # The prior's covariance less the present one, so that a blank table is the prior.
        self.learned = ArrayTable((1, size + 1, size + 1), np.float64, served=False, trained=True)

    def walk(self, targets: Targets, inputs: Array, logits: Array) -> Array:
        """Learn the labels, and return what to add at each PREDICT step.

        `inputs` is [steps, size], and `logits` [steps], less the baseline. Both are as shown.
        """
        weights, learned = self.weights.values[0], self.learned.values[0]
        added, scratch = np.empty(len(targets.schedule.row)), np.empty((2, len(weights)))
        rows = np.ascontiguousarray(inputs, np.float32), np.ascontiguousarray(logits, np.float32)
        shown, dropped = _walk(
            weights, learned, self._prior, targets, self._column, *rows, scratch, added
        )
        if dropped:
            self._dropped.add(dropped)
        if shown < len(added):
            self.weights.dirty[:] = self.learned.dirty[:] = CHANGED
        return added[:shown]


@loop
def _walk(
    weights: Array,
    learned: Array,
    prior: Prior,
    targets: Targets,
    column: int,
    inputs: Array,
    logits: Array,
    scratch: Array,
    out: Array,
) -> tuple[int, int]:
    """Return how many steps predicted, and how many were dropped for not being finite."""
    schedule, own, size, shown, dropped = targets.schedule, scratch[0], inputs.shape[1], 0, 0
    for step, operation in enumerate(schedule.operation):
        added, own[size] = weights[size], 1
        for i in range(size):
            own[i] = inputs[step, i]
            added += weights[i] * own[i]
        if operation & ~OWN_ONLY == Operation.PREDICT:
            out[shown] = added
            shown += 1
        elif operation == Operation.LEARN and targets.weight[step, column]:
            odds = odds_of(targets.baseline[step, column] + logits[step] + added)
            p, on_time = odds / (1 + odds), targets.on_time[step, column]
            error = schedule.labels[step, column] - on_time * p
            if not on_time:
                for i in range(size + 1):
                    weights[i] *= 1 - _FADING
            elif math.isfinite(error + added):
                _update(weights, learned, prior, own, scratch[1], error, p * (1 - p))
            else:
                dropped += 1
    return shown, dropped


@summing_routine
def _update(
    weights: Array,
    learned: Array,
    prior: Prior,
    inputs: Array,
    gain: Array,
    error: float,
    curvature: float,
) -> None:
    size, variance = len(weights), 0.0
    for j in range(size):
        line, total = learned[j], 0.0
        for i in range(size):
            total += line[i] * inputs[i]
        gain[j] = prior.variance * inputs[j] - total
        variance += gain[j] * inputs[j]
    share, kept = 1 / (1 + curvature * variance), 1 - prior.drift
    for j in range(size):
        weights[j] += share * error * gain[j]
        line, value = learned[j], share * curvature * gain[j]
        for i in range(size):
            line[i] = line[i] * kept + value * gain[i]
