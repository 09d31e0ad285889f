"""What the leader and a follower both do: learn their own users' steps, a round at a time."""

import time
from collections import ChainMap
from enum import Enum
from importlib.metadata import version
from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np
from xxhash import xxh3_64_hexdigest

from freshrank.core.sharing.exchange import Exchange
from freshrank.core.sharing.group import Group
from freshrank.core.sharing.rules import OF_RANKERS, OF_UNIREC, When, shared_when
from freshrank.core.sharing.shares import Shares
from freshrank.core.training.assembly import OPERATIONS
from freshrank.core.training.influence import PRIVATE
from freshrank.core.training.labels.holding import LEARNED, Released
from freshrank.core.training.pending import SKIP_REASONS, Outcomes
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import Array, concat, flatten, take, unflatten
from freshrank.kernels.tables import Snapshot, Table
from freshrank.schema.assignment import Assignment
from freshrank.schema.examples import Examples
from freshrank.schema.features import OWN_ONLY, Operation, Schedule

USUAL_ROUND = 1024  # labels, in all trainers


class Task(Enum):
    """What the leader asks of the followers."""

    WAIT = "wait"  # which shows that all are still there
    LEARN = "learn"
    FLUSH = "flush"
    SHOW_OPEN = "show"  # their open impressions
    DEAL = "deal"  # give them back, and take new shares
    LEAVE = "leave"


class Order(msgspec.Struct):
    """A task, with the state of the arms."""

    task: Task
    failures: dict[str, str] = {}  # by ranker
    assignment: Assignment = msgspec.field(default_factory=Assignment)


class Report(msgspec.Struct):
    """What went wrong while one trainer learned a batch, and the CPU time that it took."""

    failures: dict[str, str]
    skipped: dict[str, int]
    rankers_s: float
    unirec_s: float


class Lesson(NamedTuple):
    """One trainer's part of a batch. Its steps point into the views of one `Examples`."""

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
    _shares: Shares
    _exchange: Exchange | None = None  # while it learns the rankers together with others
    _in_minibatch = 0  # labels that wait for the network's next step
    _rankers_s = _merging_s = 0.0  # CPU time, since the last report
    _accounts: list[Account]

    def terms(self) -> str:
        """A digest of all in which the trainers of one group must be alike."""
        settings = self.bundle.settings
        arms = {name: arm.ranker for name, arm in self.roster.arms.items()}
        shared = self._shared_tables(*OF_RANKERS, *OF_UNIREC)
        tables = {name: len(table.dirty) for name, table in shared.items()}
        alike = self.bundle.fingerprint, list(self.arms.models), arms, settings.unirec, tables
        encoded = msgspec.json.encode([version("freshrank"), *alike], order="sorted")
        return xxh3_64_hexdigest(encoded)

    def _take_share(self, shares: Shares, before: Shares | None) -> None:
        """All that have partitions must hold the same rankers by now."""
        assert self._group
        self._shares = shares
        if before is None or before.learners != shares.learners:
            self._exchange, learners = None, shares.learners
            rounds = self._group.first(learners if learners > 1 else 0, f"deal {shares.number}")
            if rounds:
                self._exchange = Exchange(self._shared_tables(*OF_RANKERS), rounds)
        self._see_share_of_feed(shares.fraction(self._group.rank) or 1)

    def _see_share_of_feed(self, fraction: float) -> None:
        """A busy feed is sampled by the rate of the whole."""
        for model in self.arms.models.values():
            model.see_share(fraction)

    def _study(self, examples: Examples, lesson: Lesson) -> Snapshot:
        """Learn in step with the others, and return the account of it."""
        self._accounts = [self._no_account()]
        cuts = self._at_minibatches(lesson) if self._exchange else [0, len(lesson.released.steps)]
        for number, (start, stop) in enumerate(pairwise(cuts), 2):
            self._rankers_s -= time.thread_time()
            if start < stop:
                own = Released(*(column[start:stop] for column in lesson.released))
                Trainer._take(self, examples, own)
            self._rankers_s += time.thread_time()
            if self._exchange:
                self._merging_s -= time.thread_time()
                self._exchange.combine(ends_batch=number == len(cuts), has_learned=start < stop)
                self._merging_s += time.thread_time()
        return flatten(concat(self._accounts), "account")

    def _at_minibatches(self, lesson: Lesson) -> list[int]:
        """Move each cut to the nearest end of a minibatch, whose rows then take one pass. A large
        minibatch spans rounds instead, since the linear parts cannot wait that long."""
        released, cuts = lesson
        size, waiting = self.bundle.settings.deep.minibatch, self._in_minibatch
        is_label = OPERATIONS.take(released.steps["kind"]) == Operation.LEARN
        labels = np.flatnonzero(is_label & (released.fates == LEARNED) & (released.says != PRIVATE))
        self._in_minibatch = (waiting + len(labels)) % size
        if self.bundle.settings.model == "ftrl" or size * self._shares.learners > USUAL_ROUND:
            return list(cuts)
        ends = np.r_[0, labels[size - 1 - waiting :: size] + 1, cuts[-1]]
        nearest = np.abs(ends[:, None] - cuts).argmin(0)
        return list(ends[nearest])

    def _flush_rankers(self) -> None:
        self.arms.flush()
        self._in_minibatch = 0
        if self._exchange:
            self._exchange.combine(ends_batch=True)

    def _report(self, parcel: Snapshot, unirec_s: float = 0) -> list[Snapshot]:
        """End a task. The leader gets the parcels of all."""
        assert self._group
        report = Report(self._failures(), self.tally.skipped, self._rankers_s, unirec_s)
        self._rankers_s = 0
        return self._group.report(parcel | as_parcel("report", report))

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

    def _shared_tables(self, *times: When) -> dict[str, Table]:
        """Those of a failed ranker too, since not all trainers know of a failure at once."""
        rankers = (self.arms.tables_of(key) for key in self.arms.others)
        return shared_when(self._tables() | dict(ChainMap(*rankers)), *times)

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


def as_parcel(name: str, message: msgspec.Struct) -> Snapshot:
    return {name: np.frombuffer(msgspec.msgpack.encode(message), np.uint8)}


def packed(examples: Examples, name: str) -> Snapshot:
    """What the steps point to."""
    return flatten(examples.views, f"{name}.views") | flatten(examples.features, f"{name}.features")
