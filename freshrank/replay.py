"""Replay a flat log through the embedded shell, predicting every row before learning it."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np
import polars as pl

from freshrank.columns import Array, Ragged, take
from freshrank.config import Settings
from freshrank.core import checkpoint
from freshrank.core.progress import Learned
from freshrank.embedded import Embedded
from freshrank.errors import FreshrankError
from freshrank.evaluation import Quality, measure
from freshrank.events import EVENT, IMPRESSION, Events, key_of, keys_of, tokens_of
from freshrank.examples import Examples
from freshrank.logs import FlatLog
from freshrank.logs.timeline import Timeline, timeline
from freshrank.messages import Attributes, ItemUpdate, UserUpdate
from freshrank.models.base import Scores
from freshrank.state.folder import claim

_BATCH_EVENTS = 16_384


@dataclass(frozen=True)
class Replayed:
    """`scores` has a row for each row of the log; the counts include earlier replays' state."""

    scores: Scores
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
    log: FlatLog,
    items: Mapping[str, Attributes],
    users: Mapping[str, Attributes],
    on_rows: Callable[[int], None] = lambda count: None,
    observer: Observer | None = None,
) -> Replayed:
    if settings.state is None:  # only the ranker is measured, and nothing is kept to serve from
        settings = settings.model_copy(update={"learned_retrieval": False})
    columns = _Columns(log)
    predicted = np.zeros((len(Scores._fields), log.rows.height))
    with _engine(settings, log) as engine:
        engine.update_items(ItemUpdate(*pair) for pair in items.items())
        engine.update_users(UserUpdate(*pair) for pair in users.items())
        if observer:
            observer.begin(engine)
        for part in _batches(timeline(log, settings.feedback_delay)):
            events = columns.events(part, engine.partition.progress.clock)
            first_serial = engine.partition.progress.next_serial
            examples = engine.join(events, int(events.rows["at"][-1]))
            predictions = engine.learn(examples)
            rows = part.row[predictions.serial - first_serial]
            predicted[:, rows] = predictions.scores
            if observer:
                observer.observe(examples, rows)
            on_rows(len(rows))
        engine.drain()

    scores = Scores(*predicted)
    return Replayed(
        scores,
        measure(log.rows["click"].to_numpy(), scores.p_click, columns.user),
        measure(log.rows["dislike"].to_numpy(), scores.p_dislike, columns.user),
        engine.trainer.tally.learned,
        engine.partition.progress.skipped | engine.trainer.tally.skipped,
    )


class _Columns:
    """A log with each distinct id and context hashed once."""

    def __init__(self, log: FlatLog) -> None:
        self.user, self._user_names, self._user_keys = _factorise(log.rows["user"])
        self._item, self._item_names, self._item_keys = _factorise(log.rows["item"])
        self._position = log.rows["position"].to_numpy()
        self._context = log.rows["context"].to_numpy().astype(np.int64) + 1
        self._contexts = Ragged.of([[], *(tokens_of("context", one) for one in log.contexts)])
        self._first_id = key_of(log.digest) >> 1

    def events(self, part: Timeline, clock: int) -> Events:
        shown, user, item = part.kind == IMPRESSION, self.user[part.row], self._item[part.row]
        rows = np.zeros(len(part.row), EVENT)
        rows["kind"], rows["slate"], rows["position"] = part.kind, 1, self._position[part.row]
        rows["ts"], rows["at"] = part.ts, part.ts.clip(min=clock)
        rows["user"], rows["item"] = self._user_keys[user], self._item_keys[item]
        rows["id"] = ~(self._first_id + part.row)
        rows["impression"] = np.where(shown, 0, rows["id"])
        tokens = take(self._contexts, np.where(shown, self._context[part.row], 0))
        return Events(rows, tokens, self._user_names[user], self._item_names[item])


def _factorise(column: pl.Series) -> tuple[Array, Array, Array]:
    names = column.unique(maintain_order=True)
    codes = column.cast(pl.Enum(names)).to_physical().to_numpy().astype(np.int64)
    return codes, names.to_numpy(), keys_of(names)


def _batches(events: Timeline) -> Iterator[Timeline]:
    """Events at one instant stay together, as the clock passes them all at once."""
    start = 0
    while start < len(events.ts):
        last = events.ts[min(start + _BATCH_EVENTS, len(events.ts)) - 1]
        stop = int(np.searchsorted(events.ts, last, side="right"))
        yield Timeline(*(column[start:stop] for column in events))
        start = stop


class _Saved(msgspec.Struct):
    """Names the one whole generation in a state folder."""

    generation: int
    checksum: str
    logs: list[str]


@contextmanager
def _engine(settings: Settings, log: FlatLog) -> Iterator[Embedded]:
    """With `--state`, work on a copy, so that a replay that fails leaves the state as it was."""
    with ExitStack() as stack:
        if settings.state is None:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="freshrank-")))
            yield stack.enter_context(Embedded(settings, scratch))
            return

        folder = stack.enter_context(claim(settings.state, "replays"))
        pointer = folder / "replays.json"
        saved = _Saved(0, "", [])
        if pointer.exists():
            saved = msgspec.json.decode(pointer.read_bytes(), type=_Saved)
        old, new = (folder / f"replay-{saved.generation + step}" for step in (0, 1))
        shutil.rmtree(new, ignore_errors=True)
        if saved.generation:
            shutil.copytree(old / "users", new / "users")
        with Embedded(settings, new / "users") as engine:
            if saved.generation:
                checkpoint.restore(engine.trainer, str(old / "trainer.safetensors"), saved.checksum)
                _check_continues(log, engine, saved)
            yield engine
        checksum = checkpoint.save(engine.trainer, str(new / "trainer.safetensors"))
        updated = _Saved(saved.generation + 1, checksum, [*saved.logs, log.digest])
        (new / pointer.name).write_bytes(msgspec.json.encode(updated))
        (new / pointer.name).replace(pointer)
        shutil.rmtree(old, ignore_errors=True)


def _check_continues(log: FlatLog, engine: Embedded, saved: _Saved) -> None:
    settings = engine.settings
    latest_row = engine.partition.progress.clock - settings.feedback_delay
    if log.digest in saved.logs or (log.rows["ts"] < latest_row).any():
        raise FreshrankError(
            f"{settings.state} has already learned this log or later events, which would leak "
            "into the predictions; replay a later log, or choose another --state"
        )
