"""What the leader and a follower both do: learn their own users' steps, a round at a time."""

from collections import ChainMap
from enum import Enum
from importlib.metadata import version
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from freshrank.core.sharing.exchange import Exchange, handed_over
from freshrank.core.sharing.group import Group
from freshrank.core.sharing.rules import When
from freshrank.core.training.item_learning import learn_clicks
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.pending import SKIP_REASONS, Outcomes
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import Array, concat, flatten, take, unflatten
from freshrank.kernels.tables import Snapshot, Table
from freshrank.schema.assignment import Assignment
from freshrank.schema.examples import STEP, Examples
from freshrank.schema.features import OWN_ONLY, Operation, Schedule


class Task(Enum):
    """What the leader asks of the followers."""

    WAIT = "wait"  # which shows that all are still there
    LEARN = "learn"
    FLUSH = "flush"
    SHOW_OPEN = "show"  # their open impressions
    LEAVE = "leave"


class Order(msgspec.Struct):
    """A task, with the state of the arms."""

    task: Task
    failures: dict[str, str] = {}  # by ranker
    assignment: Assignment = msgspec.field(default_factory=Assignment)


class Troubles(msgspec.Struct):
    """What went wrong while one trainer learned a batch."""

    failures: dict[str, str]
    skipped: dict[str, int]


class Lesson(NamedTuple):
    """One trainer's part of a batch. Its steps point into the views of one `Examples`."""

    clicks: Array  # STEP: those that UniRec learns
    released: Released
    cuts: Array  # [rounds + 1] where in `released` each round begins


class Account(NamedTuple):
    """What one trainer has learned, for the leader to count and measure."""

    outcomes: Outcomes  # with no labels, and a row of counts for each round
    facts: Array  # [labels] USER_STATS
    operation: Array
    labels: Array  # [labels, heads]
    predicted: Array  # [labels, rankers, heads]


class Member(Trainer):
    """A trainer that can be one of several. Outside a group it is a plain one."""

    _group: Group | None = None
    _exchange: Exchange
    _accounts: list[Account]

    def terms(self) -> str:
        """A digest of all in which the trainers of one group must be alike."""
        settings = self.bundle.settings
        arms = {name: arm.ranker for name, arm in self.roster.arms.items()}
        tables = {name: len(table.dirty) for name, table in self._shared_tables().items()}
        alike = self.bundle.fingerprint, list(self.arms.models), arms, settings.unirec, tables
        encoded = msgspec.json.encode([version("freshrank"), *alike], order="sorted")
        return xxh3_64_hexdigest(encoded)

    def _study(self, examples: Examples, lesson: Lesson) -> list[Snapshot]:
        """Learn in step with the others, and return the last parcel of each."""
        self._accounts = [self._no_account()]
        learn_clicks(self.bundle, examples, lesson.clicks)
        for number, (start, stop) in enumerate(pairwise(lesson.cuts.tolist())):
            if number:
                self._combine({}, When.EACH_ROUND)
            if start < stop:
                own = Released(*(column[start:stop] for column in lesson.released))
                Trainer._take(self, examples, own)
        return self._conclude(flatten(concat(self._accounts), "account"))

    def _flush_together(self) -> list[Snapshot]:
        Trainer.flush(self)
        return self._conclude({})

    def _conclude(self, parcel: Snapshot) -> list[Snapshot]:
        troubles = as_parcel("troubles", Troubles(self._failures(), self.tally.skipped))
        return self._combine(parcel | troubles, When.EACH_ROUND, When.EACH_BATCH)

    def _combine(self, parcel: Snapshot, *times: When) -> list[Snapshot]:
        assert self._group
        parcels = self._group.share(parcel | self._exchange.changes(*times))
        self._exchange.merge(parcels)
        return parcels

    def _account(
        self,
        outcomes: Outcomes,
        facts: Array,
        schedule: Schedule,
        times: Array,
        predicted: dict[str, Array],
    ) -> None:
        if not self._group:
            super()._account(outcomes, facts, schedule, times, predicted)
            return
        steps = np.flatnonzero(schedule.operation & ~OWN_ONLY != Operation.PREDICT)
        operation, row, labels = take(schedule, steps)
        counts = Outcomes(labels[:0], *(column[None] for column in outcomes[1:]))
        by_ranker = np.stack([take(one, row) for one in predicted.values()], axis=1)
        self._accounts.append(Account(counts, take(facts, row), operation, labels, by_ranker))

    def _add_open(self, parcel: Snapshot) -> None:
        self.open.add(unflatten(parcel, "open", self._no_rows))
        self._pending.load(parcel["pending"])

    def _shared_tables(self) -> dict[str, Table]:
        """Those of a failed ranker too, since not all trainers know of a failure at once."""
        rankers = (self.arms.tables_of(key) for key in self.arms.others)
        return handed_over(self._tables() | dict(ChainMap(*rankers)))

    def _failures(self) -> dict[str, str]:
        return {key: one.failure for key, one in self.roster.rankers.items() if one.failure}

    def _note_failures(self, failures: dict[str, str]) -> None:
        for key, failure in failures.items():
            ranker = self.roster.rankers[key]
            ranker.failure, ranker.held = ranker.failure or failure, False

    def _no_account(self) -> Account:
        labels, fates = self._no_labels.labels, len(SKIP_REASONS)
        shapes = (0, fates), (0, fates, len(self._heads)), (0, fates)
        counts = Outcomes(labels, *(np.zeros(shape, np.int64) for shape in shapes))
        predicted = np.zeros((0, len(self.arms.models), len(self._heads)))
        return Account(counts, self._no_examples.views.facts, np.zeros(0, "i1"), labels, predicted)

    def _lesson_in(self, parcel: Snapshot) -> tuple[Examples, Lesson]:
        like = self._no_examples
        released = Released(*(np.zeros(0, kind) for kind in (STEP, "i1", "i1", "i8", "i4")))
        lesson = unflatten(parcel, "lesson", Lesson(like.steps, released, np.zeros(0, np.int64)))
        views = unflatten(parcel, "views", like.views)
        features = unflatten(parcel, "features", like.features)
        return Examples(lesson.clicks, views, {}, features), lesson


def as_parcel(name: str, message: msgspec.Struct) -> Snapshot:
    return {name: np.frombuffer(msgspec.msgpack.encode(message), np.uint8)}
