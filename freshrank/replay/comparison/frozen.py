"""Copies of the chosen model that are seldom or never refreshed, as a worker's replica would be.

A copy's weights and counters stand still, while each row brings its user's live history.
"""

from itertools import pairwise
from typing import Protocol

import numpy as np

from freshrank.config import Settings
from freshrank.embedded.asking import copy_back, impressions_of
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, concat, length, take
from freshrank.kernels.key_index import numbered
from freshrank.messages import DAY_MS
from freshrank.models.base import Scores
from freshrank.models.protocol import Model, served
from freshrank.models.registry import build_model
from freshrank.schema.features import Batch, Operation, Schedule


class Timetable(Protocol):
    """When a copy is taken."""

    is_repeated: bool

    def due(self, batch: Batch, schedule: Schedule) -> Array:
        """The steps before which it is. Each call has the steps that follow the last call's."""


class Nightly:
    """Every 24 hours from the log's first row. The copy is taken for the day's first row, and so
    has every label that is known by then: training takes it no time."""

    is_repeated = True

    def __init__(self) -> None:
        self._first_ms: int | None = None
        self._day = 0

    def due(self, batch: Batch, schedule: Schedule) -> Array:
        if not len(steps := schedule.taking(Operation.PREDICT)):
            return steps
        times = batch.views.facts["ts"][schedule.row[steps]]
        self._first_ms = int(times[0]) if self._first_ms is None else self._first_ms
        days = np.append(self._day, (times - self._first_ms) // DAY_MS)
        self._day = int(days[-1])
        found: Array = steps[np.diff(days) > 0]
        return found


class Once:
    """After so many impressions."""

    is_repeated = False

    def __init__(self, rows: int) -> None:
        self._left = rows

    def due(self, batch: Batch, schedule: Schedule) -> Array:
        steps, left = impressions_of(schedule), self._left
        self._left -= len(steps)
        return steps[left : left + 1] if left >= 0 else steps[:0]


class Copies:
    """A `Teach` that cuts the schedule wherever a copy is due, and has the copies predict too."""

    def __init__(self, settings: Settings, timetables: dict[str, Timetable]) -> None:
        self._settings, self._timetables = settings, timetables
        self._models: dict[str, Model] = {}
        # [PREDICT steps, heads] of the last schedule; NaN until the copy is first taken.
        self.predicted: dict[str, Array] = {}

    def __call__(self, model: Model, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
        due = {name: own.due(batch, schedule) for name, own in self._timetables.items()}
        cuts = sorted({0, *(step for steps in due.values() for step in steps.tolist())})
        scores, predicted = [], {name: list[Array]() for name in due}
        for start, stop in pairwise([*cuts, length(schedule)]):
            part = take(schedule, np.arange(start, stop))
            shown = part.row[part.taking(Operation.PREDICT)]
            for name, steps in due.items():
                if start in steps:
                    self._refresh(name, model)
                predicted[name].append(self._predict(name, batch, shown))
            if len(cuts) == 1:
                scores.append(model.learn(batch, logged, schedule))
            else:
                scores.append(_learn_part(model, batch, logged, part))
        self.predicted = {name: concat(parts) for name, parts in predicted.items()}
        return concat(scores)

    def _refresh(self, name: str, live: Model) -> None:
        """With no flush, which would cut the live model's minibatch short."""
        if is_first := name not in self._models:
            self._models[name] = build_model(self._settings, self._settings.device)
        newest, own = served(live.tables()), served(self._models[name].tables())
        rows = tables.snapshot(newest, tables.SHIPPED if is_first else tables.CHANGED)
        tables.load(own, rows, whole=is_first)
        if self._timetables[name].is_repeated:
            tables.mark_shipped(newest, rows)

    def _predict(self, name: str, batch: Batch, rows: Array) -> Array:
        if name not in self._models or not len(rows):
            return np.full((len(rows), len(self._settings.heads)), np.nan)
        model = self._models[name]
        logged = np.zeros((len(rows), model.logged_width), np.float32)
        return model.log_features(take(batch, rows), logged).predicted


def _learn_part(model: Model, batch: Batch, logged: Array, part: Schedule) -> Scores:
    """On a copy of its own rows, so that later ones are left as they are."""
    numbers, firsts = numbered(part.row)
    rows = part.row[firsts]
    copy, own_logged = take(batch, rows), logged[rows]
    scores = model.learn(copy, own_logged, part._replace(row=numbers))
    copy_back(copy, own_logged, np.arange(len(rows)), batch, logged, rows)
    return scores
