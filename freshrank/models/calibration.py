"""The last stage for clicks: a small regression that weighs the model's parts anew.

A feed that serves our lists shows the items on which the parts erred upwards, and they learn that
slowly. This learns it in a few thousand labels, from predictions as they were made. It also bends
the logit by position and by repeats, which scale a chance and not its odds.
"""

import math

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, loop
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates, Table
from freshrank.models.base import odds_of
from freshrank.models.features import crosses, dense
from freshrank.models.features.dense import CLICK_LOGIT, TASTE
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.kalman import Prior, Regression
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import OWN_ONLY, Batch, Operation
from freshrank.schema.heads import CLICK_HEAD

_ITEM_SEEN, _USER_SEEN = dense.seen_column(crosses.ITEM), dense.seen_column(crosses.USER)
_MOOD = dense.click_column(bayesian_lr.MEANS + crosses.USER_ATTRIBUTE_NOW)
_READ = np.array(
    [
        *map(dense.click_column, range(bayesian_lr.INPUT_LINES)),
        *range(dense.FACTORS.start, CLICK_LOGIT + 1),
        *(_ITEM_SEEN, _USER_SEEN),
    ]
)
_DERIVED = 8
_PRIOR = Prior(variance=0.02, drift=1e-6)
_RECENT_CLICKS, _MOST_CORRECTED = 200, 0.3
_LABELS_SEEN = dense.seen_column(crosses.BIAS)
_DOUBLING = math.log(2) / 4  # of a count, as it is logged
_SEEN, _TRUST = range(2)
_TRUSTED_CLICKS = 200


class Calibration:
    """Corrects the click's logit, which the other parts never see."""

    def __init__(self, dropped: DroppedUpdates) -> None:
        self._regression = Regression(len(_READ) + _DERIVED, CLICK_HEAD, _PRIOR, dropped)
        # Moving sums of the clicks on time, of the corrections, and of their sizes.
        self._clicks = ArrayTable((1, 3), np.float64, served=False, trained=True)
        # The labels that the model had seen at the latest showing, as logged, and the trust.
        self._experience = ArrayTable((1, 2), np.float64, trained=True)

    def predict(self, batch: Batch, predicting: Targets, logits: Array, logged: Array) -> None:
        """Add to the [rows, outputs] `logits`, without changing any state."""
        self._walk(batch, predicting, logits, logged, self._experience.values[0, _TRUST])

    def learn(self, batch: Batch, targets: Targets, logits: Array, logged: Array) -> None:
        """Learn the labels, and add to `logits`, which has a row for each PREDICT step.

        It fills in the targets' `on_time` for clicks.
        """
        _note_lateness(self._clicks.values[0], targets)
        targets, trust = targets._replace(weight=targets.weight.copy()), np.empty(len(logits))
        _note_experience(self._experience.values[0], targets, logged, trust)
        self._clicks.dirty[:] = self._experience.dirty[:] = CHANGED
        self._walk(batch, targets, logits, logged, trust)

    def tables(self) -> dict[str, Table]:
        own = self._regression
        counts = {"clicks": self._clicks, "experience": self._experience}
        return {"weights": own.weights, "covariance": own.learned, **counts}

    def _walk(
        self, batch: Batch, targets: Targets, logits: Array, logged: Array, trust: Array
    ) -> None:
        shown = targets.schedule.row[targets.schedule.taking(Operation.PREDICT)]
        logged[shown, CLICK_LOGIT] = logits[:, CLICK_HEAD]
        inputs = _inputs(logged, targets.schedule.row, batch.position, batch.exposure)
        added = self._regression.walk(targets, inputs, logged[targets.schedule.row, CLICK_LOGIT])
        logits[:, CLICK_HEAD] += trust * added


@kernel
def _inputs(logged: Array, rows: Array, positions: Array, exposure: Array) -> Array:
    inputs = np.empty((len(rows), len(_READ) + _DERIVED), np.float32)
    for step, row in enumerate(rows):
        own = logged[row]
        for i, column in enumerate(_READ):
            inputs[step, i] = own[column]
        chance = 4 / (1 + odds_of(-own[CLICK_LOGIT]))
        depth, repeats = math.log(1 + max(positions[row], 0)), math.log(1 + exposure[row].shown)
        rest = inputs[step, len(_READ) :]
        rest[0], rest[1], rest[2] = chance, depth, depth * chance
        rest[3], rest[4], rest[5] = repeats, repeats * chance, exposure[row].shown > 0
        rest[6], rest[7] = max(own[_MOOD], 0) ** 2, own[TASTE] * own[_ITEM_SEEN]
    return inputs


@loop
def _note_lateness(sums: Array, targets: Targets) -> None:
    for step, operation in enumerate(targets.schedule.operation):
        label = targets.schedule.labels[step, CLICK_HEAD]
        if operation in (Operation.LEARN.value, Operation.CORRECT.value) and abs(label) > 0:
            for i in range(len(sums)):
                sums[i] -= sums[i] / _RECENT_CLICKS
            if operation == Operation.LEARN:
                sums[0] += label
            else:
                sums[1], sums[2] = sums[1] + label, sums[2] + abs(label)
        total = sums[0] + sums[1] + 1
        is_prompt = sums[2] < _MOST_CORRECTED * total
        targets.on_time[step, CLICK_HEAD] = (sums[0] + 1) / total if is_prompt else 0


@loop
def _note_experience(experience: Array, targets: Targets, logged: Array, trust: Array) -> None:
    """Give each PREDICT step its share of the correction, which is only noise at first.

    A label gets no weight if the model has doubled its labels since the row was shown. The parts
    have outgrown that error by themselves, and it would be corrected twice.
    """
    schedule, shown = targets.schedule, 0
    for step, operation in enumerate(schedule.operation):
        seen = logged[schedule.row[step], _LABELS_SEEN]
        if operation & ~OWN_ONLY == Operation.PREDICT:
            trust[shown] = experience[_TRUST]
            if operation == Operation.PREDICT:
                experience[_SEEN] = seen
            shown += 1
        elif not seen or seen < experience[_SEEN] - _DOUBLING:
            targets.weight[step, CLICK_HEAD] = 0
        elif operation == Operation.LEARN and schedule.labels[step, CLICK_HEAD] > 0:
            experience[_TRUST] = min(experience[_TRUST] + 1 / _TRUSTED_CLICKS, 1)
