"""Replay a log through the embedded shell, predicting every shown item before learning it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import polars as pl

from freshrank.columns import Array, Ragged, take
from freshrank.config import Settings
from freshrank.core.progress import Learned
from freshrank.embedded import Embedded
from freshrank.evaluation import Quality, measure
from freshrank.events import (
    CLICK,
    DISLIKE,
    EVENT,
    IMPRESSION,
    NEVER,
    NO_EVENTS,
    Events,
    key_of,
    keys_of,
    tokens_of,
)
from freshrank.examples import Examples
from freshrank.logs import FlatLog, Log
from freshrank.logs.spill import zeros
from freshrank.logs.timeline import timeline
from freshrank.messages import Attributes, UserUpdate
from freshrank.models.base import HEADS, Scores
from freshrank.replay_state import engine_for

_BATCH_EVENTS = 32_768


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
        engine.update_users(UserUpdate(*pair) for pair in users.items())
        if observer:
            observer.begin(engine)
        progress = engine.partition.progress
        results = _Results(log, progress.next_serial)
        for events, own_rows in _batches(log, timeline(log, settings.feedback_delay)):
            events.rows["at"] = events.rows["ts"].clip(min=progress.clock)
            first_serial = progress.next_serial
            examples = engine.join(events, int(events.rows["at"][-1]))
            predictions = engine.learn(examples)
            rows = own_rows[predictions.serial - first_serial]
            results.predicted[:, rows] = predictions.scores
            shown = results.note_events(events.rows, own_rows, first_serial)
            results.note_labels(examples)
            if observer:
                observer.observe(examples, rows)
            on_rows(shown)
        closing = engine.join(NO_EVENTS, progress.clock, quiet_ms=NEVER)
        engine.learn(closing)
        engine.trainer.flush()
        results.note_labels(closing)

    return Replayed(
        Scores(*results.predicted),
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
        size, figures = log.counts.shown, len(Scores._fields)
        self.predicted = zeros(figures * size, np.float64).reshape(figures, size)
        self.predicted[:] = np.nan
        self.labels = zeros(HEADS * size, bool).reshape(size, HEADS)
        self._users = zeros(size, np.int64)
        self._first_serial = first_serial
        self._rows = None if isinstance(log, FlatLog) else zeros(sum(log.counts), np.int64)

    def note_events(self, events: Array, rows: Array, first_serial: int) -> int:
        """Return how many of them are shown items."""
        shown = events["kind"] == IMPRESSION
        self._users[rows[shown]] = events["user"][shown]
        if self._rows is None:
            self.labels[rows[~shown], events["kind"][~shown]] = True
        else:
            start = first_serial - self._first_serial
            self._rows[start : start + len(rows)] = rows
        return int(np.count_nonzero(shown))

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


def _batches(log: Log, stretches: Iterable[pl.DataFrame]) -> Iterator[tuple[Events, Array]]:
    """Events, and their rows. Those of one instant stay together, as the clock passes them all at
    once. Where the stretches were cut makes no difference."""
    contexts = Ragged.of([[], *(tokens_of("context", one) for one in log.contexts)])
    rest: list[pl.DataFrame] = []
    for stretch in stretches:
        stretch = pl.concat([*rest, stretch])
        columns, ts, start = _Columns(log, stretch, contexts), stretch["ts"].to_numpy(), 0
        while start + _BATCH_EVENTS <= len(ts):
            stop = int(np.searchsorted(ts, ts[start + _BATCH_EVENTS - 1], side="right"))
            yield columns.batch(slice(start, stop))
            start = stop
        rest = [stretch[start:]]
    if rest[0].height:
        yield columns.batch(slice(start, None))


class _Columns:
    """A stretch of the timeline, with each distinct id hashed once."""

    def __init__(self, log: Log, stretch: pl.DataFrame, contexts: Ragged) -> None:
        self._user, self._user_names, self._user_keys = _factorise(stretch["user"])
        self._item, self._item_names, self._item_keys = _factorise(stretch["item"])
        self._row, self._contexts = stretch["row"].to_numpy(), contexts
        self._plain = {name: stretch[name].to_numpy() for name in ("kind", "ts", "position")}
        shown = self._plain["kind"] == IMPRESSION
        self._context = np.where(shown, stretch["context"].to_numpy().astype(np.int64) + 1, 0)
        if isinstance(log, FlatLog):
            ids = ~((key_of(log.digest) >> 1) + self._row)
            slate = np.ones(len(ids), np.int16)
            self._plain |= {"id": ids, "impression": np.where(shown, 0, ids), "slate": slate}
        else:
            self._plain |= {name: _keys(stretch[name]) for name in ("id", "impression")}
            self._plain["slate"] = stretch["slate"].to_numpy()

    def batch(self, part: slice) -> tuple[Events, Array]:
        user, item = self._user[part], self._item[part]
        rows = np.zeros(len(user), EVENT)
        for name, column in self._plain.items():
            rows[name] = column[part]
        rows["user"], rows["item"] = self._user_keys[user], self._item_keys[item]
        tokens = take(self._contexts, self._context[part])
        return Events(rows, tokens, self._user_names[user], self._item_names[item]), self._row[part]


def _factorise(column: pl.Series) -> tuple[Array, Array, Array]:
    names = column.unique(maintain_order=True)
    codes = column.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int64)
    return codes, names.to_numpy(), keys_of(names)


def _keys(ids: pl.Series) -> Array:
    """0 where there is no id."""
    keys = np.zeros(len(ids), np.int64)
    keys[ids.is_not_null().to_numpy()] = keys_of(ids.drop_nulls())
    return keys
