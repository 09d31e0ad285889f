"""The trainer that judges every step, deals the partitions out, and holds all that is saved."""

import logging
import threading
import time
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.sharing import retrieval
from freshrank.core.sharing.group import LEADER, Group
from freshrank.core.sharing.member import Member, Order, Report, Task, as_parcel, packed
from freshrank.core.sharing.partitions import SpreadImpressions, deal, round_starts
from freshrank.core.sharing.rules import OF_RANKERS, OF_UNIREC
from freshrank.core.sharing.shares import Costs, Dealer, Shares
from freshrank.core.training.backlog import MAX_RELEASED
from freshrank.core.training.item_learning import count_items
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.core.training.pending import Outcomes, PendingFeedback
from freshrank.core.training.trainer import Predictions, Trainer
from freshrank.kernels import slices, tables
from freshrank.kernels.columns import Array, concat, flatten, take, unflatten
from freshrank.kernels.tables import Snapshot
from freshrank.models.base import Scores
from freshrank.schema.examples import Examples
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.state.items.catalogue import Catalogue

_log = logging.getLogger(__name__)


class Leader(Member):
    """A trainer that learns alone until it is given a group to `lead`.

    Between calls its tables are the whole model's, and its snapshot is that of a single trainer.
    After a `TrainerLostError` it must be thrown away.
    """

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self._counted = self._no_examples  # the batch's steps whose items have been counted
        self._is_behind = False  # the last batch was a large one
        self._studied = 1.0  # the share of its own latest rows
        self._own_s = 0.0  # CPU time in rounds
        self._heard_s = 0.0  # `_led_s` at the last reports
        self._talking = threading.RLock()  # a roll call must not fall within another task

    @property
    def trainers(self) -> int:
        """How many share the work now."""
        return self._group.size if self._group else 1

    def lead(self, group: Group, partitions: int) -> None:
        """Give the followers the model, and each the open impressions of its partitions.

        If this fails, the leader still has all, and may go on alone.
        """
        self.flush()
        self._take_on_rates()
        self._dealer = Dealer(self.bundle.settings, group.size, partitions)
        with ExitStack() as on_failure:
            on_failure.callback(self._go_on_alone)
            self._group = group
            self._hand_out(self._dealer.first(), None)
            on_failure.pop_all()

    def deal_anew(self, shares: Shares) -> None:
        """Move partitions, with their open impressions."""
        self.flush()
        with self._talking:
            self._take_back(Task.DEAL)
            self._hand_out(shares, self._shares)

    def dismiss(self) -> None:
        """Take all the work back, and end the group."""
        if self._group:
            self.flush()
            with self._talking:
                self._take_back(Task.LEAVE)
                self._go_on_alone()

    def hang_up(self) -> None:
        """Give up the followers and what they hold. Every later call that needs them fails."""
        with self._talking:
            if self._group:
                self._group.close()

    def call_roll(self) -> None:
        """Any thread may call it, and one must well within each timeout."""
        with self._talking:
            if self._group:
                self._order(Task.WAIT)

    def flush(self) -> None:
        if not self._group:
            super().flush()
            return
        with self._talking:
            self._order(Task.FLUSH)
            self._flush_rankers()
            self._hear(self._report({}))

    def state(self) -> tuple[dict[str, tables.Table], slices.SlicedSnapshot]:
        own, snapshot = super().state()
        if not self._group:
            return own, snapshot
        parcels = self._their_open(Task.SHOW_OPEN)
        theirs: list[Shown] = [unflatten(one, "open", self._no_rows) for one in parcels]
        parts = self.open.parts(self._no_rows) + [(x, np.arange(len(x.serial))) for x in theirs]
        pending = np.concatenate([self._pending.snapshot(), *(one["pending"] for one in parcels)])
        return own, {**snapshot, **slices.gathered(parts, "open"), "pending": pending}

    def _learn_items(self, examples: Examples) -> None:
        if not self._group:
            super()._learn_items(examples)
            return
        taken = count_items(self.bundle.items, examples, examples.steps)
        if self.bundle.unirec:
            self.bundle.unirec.admit(taken)
            self._counted = examples

    def _take(self, examples: Examples, released: Released) -> Predictions:
        """In a group it returns no predictions. The tally has their losses."""
        if not self._group:
            return super()._take(examples, released)
        assert isinstance(self.open, SpreadImpressions)
        learned, shares = self.tally.learned.impressions, self._shares
        starts = round_starts(released.steps, learned, shares.learners, self._studied)
        own, *theirs = deal(examples, released, starts, shares)
        orders = [packed(used, "lesson") | flatten(lesson, "lesson") for used, lesson in theirs]
        for _, lesson in theirs:
            self.open.follow(lesson.released)
        if self.bundle.unirec:
            sightings = retrieval.sightings(self._counted, self._births.admitted)
            orders[-1] |= packed(sightings, "items") | {"items.steps": sightings.steps}
            self._counted, self._births.admitted = self._no_examples, self._births.admitted[:0]
        with self._talking:
            self._order(Task.LEARN, orders)
            self._own_s -= time.process_time()
            parcels = self._report(self._study(*own))
            self._own_s += time.process_time()
        self._hear(parcels, len(released.steps))
        self._count(parcels, released.steps["at"])
        if better := self._dealer.better_than(shares):
            self.deal_anew(better)
        return Predictions(np.zeros(0, np.int64), Scores(self._no_rows.predicted, np.zeros(0)))

    def _sample(self, rows: Shown, schedule: Schedule) -> None:
        super()._sample(rows, schedule)
        self._studied = self.arms.studied_share(rows)

    def _count(self, parcels: list[Snapshot], times: Array) -> None:
        like = self._no_account()
        counts, facts, operation, labels, predicted = concat(
            [unflatten(one, "account", like) for one in parcels]
        )
        outcomes = Outcomes(labels, *(column.sum(0) for column in counts[1:]))
        schedule = Schedule(operation, np.arange(len(labels)), labels)
        by_key = {key: predicted[:, at] for at, key in enumerate(self.arms.models)}
        Trainer._account(self, outcomes, facts, schedule, times, by_key)
        self._report_guard()

    def _hear(self, parcels: list[Snapshot], steps: int | None = None) -> None:
        reports = [msgspec.msgpack.decode(one["report"].data, type=Report) for one in parcels]
        for report in reports[LEADER + 1 :]:
            self._note_failures(report.failures)
            for reason, events in report.skipped.items():
                self.tally.skip(reason, events)
        retrieval.take_changes(self.bundle, parcels[-1])
        rankers_s = sum(report.rankers_s for report in reports)
        led_s, self._heard_s = self._led_s() - self._heard_s, self._led_s()
        was_behind = self._is_behind
        self._is_behind = was_behind if steps is None else steps > MAX_RELEASED // 2
        if was_behind and self._is_behind:  # otherwise its time includes idle polling
            self._dealer.note(Costs(led_s, rankers_s, reports[-1].unirec_s, self._merging_s))
        self._merging_s = 0

    def _led_s(self) -> float:
        """A clock of the CPU time outside the rounds, which the followers wait through."""
        return time.process_time() - self._own_s

    def _hand_out(self, shares: Shares, before: Shares | None) -> None:
        assert self._group
        rows, ranks = self.open.all(self._no_rows), range(shares.trainers)
        owners = shares.owners_of(rows.serial)
        parcels = [as_parcel("shares", shares) for _ in ranks]
        lacking = ranks[before.learners if before else LEADER + 1 : shares.learners]
        rankers = tables.snapshot(self._shared_tables(*OF_RANKERS)) if lacking else {}
        for rank, parcel in enumerate(parcels):
            theirs = take(rows, np.flatnonzero(owners == rank))
            parcel |= flatten(theirs, "open") | {"pending": self._pending.snapshot(theirs.serial)}
            parcel |= rankers if rank in lacking else {}
        if self.bundle.unirec and not before:
            parcels[-1] |= tables.snapshot(self._shared_tables(*OF_UNIREC))
            self._births.admitted = self._births.admitted[:0]
        self._group.swap(parcels, slowly=True)
        self._group.share({}, slowly=True)  # until all have loaded theirs
        self._take_share(shares, before)
        self._group.share({}, slowly=True)
        self.open = SpreadImpressions(rows.serial[owners != LEADER], rows.say[owners != LEADER])
        self._pending = PendingFeedback(self._heads)
        self._add_open(parcels[LEADER])
        self._heard_s = self._led_s()
        _log.info("The trainers have %s partitions.", ", ".join(map(str, shares.counts)))

    def _take_back(self, task: Task) -> None:
        own, theirs = self.open.all(self._no_rows), self._their_open(task)
        self.open = OpenImpressions()
        self.open.add(own)
        for parcel in theirs:
            self._add_open(parcel)

    def _go_on_alone(self) -> None:
        assert self._group
        self._group.close()
        self._group = self._exchange = None
        self._see_share_of_feed(1)

    def _order(self, task: Task, parcels: Sequence[Snapshot] = ()) -> None:
        assert self._group
        order = as_parcel("order", Order(task, self._failures(), self.roster.assignment))
        if parcels:
            self._group.swap([{}, *(order | one for one in parcels)])
        else:
            self._group.share(order)

    def _their_open(self, task: Task) -> list[Snapshot]:
        assert self._group
        with self._talking:
            self._order(task)
            return self._group.report({}, slowly=True)[LEADER + 1 :]

    def _take_on_rates(self) -> None:
        """A ranker converts its sums to new learning rates when it is first taught, and a sum of
        several conversions would be wrong. So each is asked about a row, which leaves no trace."""
        asking = Schedule(
            np.full(1, Operation.PREDICT + OWN_ONLY, np.int8),
            np.zeros(1, np.int64),
            np.full((1, len(self._heads)), np.nan, np.float32),
        )
        for key in self.arms.working():
            model, batch = self.arms.models[key], Batch.blank(1, self.bundle.settings.history)
            with self.arms.guarding(key):
                model.learn(batch, np.zeros((1, model.logged_width), np.float32), asking)
