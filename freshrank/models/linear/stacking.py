"""A last, small logistic regression for each declared kind, over what its counters log.

A network weighs the counts and the Bayesian model's parts for clicks and dislikes, but its inputs
leave out the declared kinds. This does that job for them: it adds to the logit that all the other
parts gave, and those never see it. The inputs are strongly correlated, so it learns as a Kalman
filter with their full covariance.
"""

import math

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop, routine
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates, Table
from freshrank.models.base import odds_of
from freshrank.models.features.counters import LoggedLayout
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.blocks import Block
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import OWN_ONLY, Operation

_LAYOUT = LoggedLayout(1)
_INPUTS = _LAYOUT.line(bayesian_lr.INPUT_LINES)
_SIZE = _INPUTS + 1  # with an intercept
# A kind's logged features are its counters', then the others' logit less the baseline.
_SHOWN_LOGIT = _LAYOUT.width
WIDTH = _SHOWN_LOGIT + 1

_PRIOR_VARIANCE = 0.01
_DRIFT = 1e-7  # of the way back to the prior with each label, so that it never stops learning
# Corrections come with no logged features. While they are common, the weights fade at this rate.
_FADING = 1e-3


class Stacker:
    """The regression of one declared kind."""

    def __init__(self, block: Block, first_column: int, dropped: DroppedUpdates) -> None:
        self._block, self._first_column, self._dropped = block, first_column, dropped
        self._weights = ArrayTable((1, _SIZE), np.float64, trained=True)
        # The prior's covariance less the present one, so that a blank table is the prior.
        self._learned = ArrayTable((1, _SIZE, _SIZE), np.float64, served=False, trained=True)

    def walk(self, targets: Targets, logits: Array, logged: Array) -> None:
        """Add to `logits`, which has a row for each PREDICT step, and learn the labels."""
        state = self._weights.values[0], self._learned.values[0], np.empty((2, _SIZE))
        column, first = self._block.columns[0], self._first_column
        if dropped := _walk(*state, targets, column, logits, logged, first):
            self._dropped.add(dropped)
        if targets.schedule.operation.any():
            self._weights.dirty[:] = self._learned.dirty[:] = CHANGED

    def tables(self) -> dict[str, Table]:
        name = self._block.table
        return {name("stack_weights"): self._weights, name("stack_covariance"): self._learned}


@loop
def _walk(
    weights: Array,
    learned: Array,
    scratch: Array,
    targets: Targets,
    column: int,
    logits: Array,
    logged: Array,
    first_column: int,
) -> int:
    """Return how many updates were dropped for not being finite."""
    schedule, inputs, shown, dropped = targets.schedule, scratch[0], 0, 0
    for step, operation in enumerate(schedule.operation):
        own, baseline = logged[schedule.row[step]][first_column:], targets.baseline[step, column]
        added, inputs[_INPUTS] = weights[_INPUTS], 1
        for i in range(_INPUTS):
            inputs[i] = own[i]
            added += weights[i] * own[i]
        if operation & ~OWN_ONLY == Operation.PREDICT:
            own[_SHOWN_LOGIT] = logits[shown, column] - baseline
            logits[shown, column] += added
            shown += 1
        elif operation == Operation.LEARN and targets.weight[step, column]:
            odds = odds_of(baseline + own[_SHOWN_LOGIT] + added)
            p, on_time = odds / (1 + odds), targets.on_time[step, column]
            if not on_time:
                for i in range(_SIZE):
                    weights[i] *= 1 - _FADING
            elif math.isfinite(p + added):
                error = schedule.labels[step, column] - on_time * p
                _update(weights, learned, inputs, scratch[1], error, p * (1 - p))
            else:
                dropped += 1
    return dropped


@routine
def _update(
    weights: Array, learned: Array, inputs: Array, gain: Array, error: float, curvature: float
) -> None:
    for i in range(_SIZE):
        gain[i] = _PRIOR_VARIANCE * inputs[i]
    for j in range(_SIZE):
        line, value = learned[j], inputs[j]
        for i in range(_SIZE):
            gain[i] -= line[i] * value
    variance = 0.0
    for i in range(_SIZE):
        variance += gain[i] * inputs[i]
    share = 1 / (1 + curvature * variance)
    for j in range(_SIZE):
        weights[j] += share * error * gain[j]
        line, value = learned[j], share * curvature * gain[j]
        for i in range(_SIZE):
            line[i] = line[i] * (1 - _DRIFT) + value * gain[i]
