"""Replay a log through the embedded shell, predicting every shown item before learning it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from freshrank.config import Settings
from freshrank.core.training.progress import Learned
from freshrank.embedded.saved_state import engine_for
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import FlatLog, Log
from freshrank.inputs.files.batches import batches, profiles
from freshrank.inputs.files.spill import zeros
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import Quality, measure
from freshrank.messages import Attributes
from freshrank.models.base import Scores
from freshrank.schema.events import (
    CLICK,
    DISLIKE,
    IMPRESSION,
    NEVER,
    NO_EVENTS,
    key_of,
)
from freshrank.schema.examples import Examples
from freshrank.schema.features import HEADS


@dataclass(frozen=True)
class Replayed:
    """`scores` and `labels` have a row for each shown item, in the input's order.

    A resend is not predicted, and has NaN. The counts include earlier replays' state.
    """

    scores: Scores
    labels: Array  # [rows, HEADS]
    click: Quality
    dislike: Quality
    learned: Learned
    skipped: dict[str, int]


class Observer(Protocol):
    """Is given what the replay's own trainer is given."""

    def begin(self, engine: Embedded) -> None:
        """The engine has its attributes and any earlier state, and no event of the log."""

    def observe(self, examples: Examples, rows: Array) -> None:
        """`rows` has the log's row for each impression that these examples show."""


def replay(
    settings: Settings,
    log: Log,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    observer: Observer | None = None,
) -> Replayed:
    if settings.state is None:  # only the ranker is measured, and nothing is kept to serve from
        settings = settings.model_copy(update={"learned_retrieval": False})
    with engine_for(settings, log, items) as engine:
        for events in profiles(users):
            engine.apply(events, engine.partition.progress.clock)
        if observer:
            observer.begin(engine)
        progress = engine.partition.progress
        # A flat log's rows need ids, which no other log replayed into the same state may have.
        first_id = key_of(log.digest) >> 1 if settings.state else 0
        results = _Results(log, progress.next_serial)
        for events, own_rows in batches(log, settings.feedback_delay, first_id):
            events.rows["at"] = events.rows["ts"].clip(min=progress.clock)
            first_serial = progress.next_serial
            examples = engine.join(events, int(events.rows["at"][-1]))
            predictions = engine.learn(examples)
            rows = own_rows[predictions.serial - first_serial]
            for kept, scores in zip(results.scores, predictions.scores, strict=True):
                kept[rows] = scores
            shown = results.note_events(events.rows, own_rows, first_serial)
            results.note_labels(examples)
            if observer:
                observer.observe(examples, rows)
            on_rows(shown)
        closing = engine.join(NO_EVENTS, progress.clock, quiet_ms=NEVER)
        engine.learn(closing)
        engine.drain()
        results.note_labels(closing)

    return Replayed(
        results.scores,
        results.labels,
        results.quality(CLICK),
        results.quality(DISLIKE),
        engine.trainer.tally.learned,
        progress.skipped | engine.trainer.tally.skipped,
    )


class _Results:
    """All that is kept for each shown item. A flat log's labels are its own, whatever the window
    and the horizon let through; an event log's are what the join makes of its feedback."""

    def __init__(self, log: Log, first_serial: int) -> None:
        size = log.counts.shown
        self.predicted = zeros(HEADS * size, np.float64).reshape(HEADS, size)
        self.scores = Scores(self.predicted.T, zeros(size, np.float64))
        self.predicted[:] = self.scores.score[:] = np.nan
        self.labels = zeros(HEADS * size, bool).reshape(size, HEADS)
        self._users = zeros(size, np.int64)
        self._first_serial = first_serial
        self._rows = None if isinstance(log, FlatLog) else zeros(sum(log.counts), np.int64)

    def note_events(self, events: Array, rows: Array, first_serial: int) -> int:
        """Return how many of them are shown items."""
        kinds = events["kind"].copy()
        shown = np.flatnonzero(kinds == IMPRESSION)
        self._users[rows[shown]] = events["user"][shown]
        if self._rows is None:
            for head in (CLICK, DISLIKE):
                self.labels[:, head][rows.compress(kinds == head)] = True
        else:
            start = first_serial - self._first_serial
            self._rows[start : start + len(rows)] = rows
        return len(shown)

    def note_labels(self, examples: Examples) -> None:
        if self._rows is not None:
            steps, heads = np.nonzero(examples.steps["labels"])
            index = examples.steps["serial"][steps] - self._first_serial
            own = index >= 0  # the others correct an earlier replay's impressions
            self.labels[self._rows[index[own]], heads[own]] = True

    def quality(self, head: int) -> Quality:
        resent = np.isnan(self.predicted[head])
        rows = ~resent if resent.any() else slice(None)
        return measure(self.labels[rows, head], self.predicted[head, rows], self._users[rows])
