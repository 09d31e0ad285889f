"""A network's dense inputs, gathered from the counters, the company and the user's recent past."""

import numpy as np

from freshrank.columns import Array, length
from freshrank.models import beliefs, company, counters, recency
from freshrank.models.base import Action, Batch, Schedule
from freshrank.models.crosses import Features
from freshrank.models.tables import DroppedUpdates, Table

WIDTH = counters.WIDTH + company.WIDTH + recency.WIDTH
NOTES = counters.NOTES + company.WIDTH
BELIEF_LOGITS = slice(counters.COUNTED + beliefs.LOGIT, counters.COUNTED + beliefs.DOUBT)
_COUNTERS_PER_ID = 4  # a user or an item has at least this many features


class Dense:
    def __init__(self, counter_rows: int, dropped: DroppedUpdates) -> None:
        self._dropped = dropped
        self._counters = counters.Counters(counter_rows)
        self._company = company.Company(max(counter_rows // _COUNTERS_PER_ID, 1))

    def describe(self, batch: Batch, features: Features) -> Array:
        counted = self._counters.describe(features, batch.views.facts["ts"])
        kept = self._company.walk(batch, np.arange(length(batch)), counted, shown=False)
        return _gather(batch, counted, kept)

    def walk(self, batch: Batch, features: Features, schedule: Schedule, notes: Array) -> Array:
        """Learn the schedule's labels, and return each row's inputs as of when it was shown."""
        if dropped := self._counters.walk(features, batch.views.facts["ts"], schedule, notes):
            self._dropped.add(dropped)
        shown, kept = schedule.row[schedule.action == Action.PREDICT], notes[:, counters.NOTES :]
        kept[shown] = self._company.walk(batch, shown, notes, shown=True)
        return as_noted(batch, notes)

    def tables(self) -> dict[str, Table]:
        return {**self._counters.tables(), "company": self._company.table}


def as_noted(batch: Batch, notes: Array) -> Array:
    return _gather(batch, notes, notes[:, counters.NOTES :])


def _gather(batch: Batch, counted: Array, kept: Array) -> Array:
    return np.hstack([counted[:, : counters.WIDTH], kept, recency.describe(batch.views)])
