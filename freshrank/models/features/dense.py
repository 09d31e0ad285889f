"""A network's dense inputs, gathered from the counters, the company and the user's recent past."""

import numpy as np

from freshrank.kernels.columns import Array, length
from freshrank.kernels.tables import DroppedUpdates, Table
from freshrank.models.features import counters, exposure, recency
from freshrank.models.features.crosses import Features
from freshrank.models.linear import bayesian_lr
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule

WIDTH = counters.WIDTH + exposure.WIDTH + recency.WIDTH
NOTES = counters.NOTES + exposure.WIDTH
LABELS_SEEN = 0  # by the bias, which every row has
BELIEF_LOGITS = slice(counters.COUNTED + bayesian_lr.LOGIT, counters.COUNTED + bayesian_lr.DOUBT)
_COUNTERS_PER_ID = 4  # a user or an item has at least this many features


class Dense:
    def __init__(self, counter_rows: int, dropped: DroppedUpdates) -> None:
        self._dropped = dropped
        self._counters = counters.Counters(counter_rows)
        self._company = exposure.ExposureStats(max(counter_rows // _COUNTERS_PER_ID, 1))

    def note(self, batch: Batch, features: Features, notes: Array) -> Array:
        """Fill in the rows' notes without changing any state, and return their inputs."""
        rows, sides = np.arange(length(batch)), np.zeros(length(batch), np.int64)
        notes[:, : counters.NOTES] = self._counters.describe(features, batch.views.facts["ts"])
        notes[:, counters.NOTES :] = self._company.walk(batch, rows, notes, sides)
        return as_noted(batch, notes)

    def walk(self, batch: Batch, features: Features, schedule: Schedule, notes: Array) -> Array:
        """Learn the schedule's labels, and return each row's inputs as of when it was shown."""
        if dropped := self._counters.walk(features, batch.views.facts["ts"], schedule, notes):
            self._dropped.add(dropped)
        steps = schedule.taking(Operation.PREDICT)
        shown, sides = schedule.row[steps], np.where(schedule.operation[steps] & OWN_ONLY, 1, 2)
        notes[shown, counters.NOTES :] = self._company.walk(batch, shown, notes, sides)
        return as_noted(batch, notes)

    def tables(self) -> dict[str, Table]:
        return {**self._counters.tables(), "company": self._company.table}


def as_noted(batch: Batch, notes: Array) -> Array:
    counted, kept = notes[:, : counters.WIDTH], notes[:, counters.NOTES :]
    return np.hstack([counted, kept, recency.describe(batch.views)])
