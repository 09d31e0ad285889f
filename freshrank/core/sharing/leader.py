"""The trainer that judges every step, deals the partitions out, and holds all that is saved."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.sharing.exchange import Exchange
from freshrank.core.sharing.group import LEADER, Group
from freshrank.core.sharing.member import Lesson, Member, Order, Task, Troubles, as_parcel
from freshrank.core.sharing.partitions import SpreadImpressions, deal, owners_of, round_starts
from freshrank.core.sharing.rules import When
from freshrank.core.training.item_learning import count_items
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.core.training.pending import Outcomes, PendingFeedback
from freshrank.core.training.trainer import Predictions, Trainer
from freshrank.kernels import slices, tables
from freshrank.kernels.columns import Array, concat, flatten, take, unflatten
from freshrank.kernels.tables import Snapshot
from freshrank.models.base import Scores
from freshrank.schema.examples import Examples, Step
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.state.items.catalogue import Catalogue


class Leader(Member):
    """A trainer that learns alone until it is given a group to `lead`.

    Between calls its tables are the whole model's, and its snapshot is that of a single trainer.
    After a `TrainerLostError` it must be thrown away.
    """

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        super().__init__(settings, catalogue)
        self._clicks = self._no_examples.steps
        self._talking = threading.RLock()  # a roll call must not fall within another task

    @property
    def trainers(self) -> int:
        """How many share the work now."""
        return self._group.size if self._group else 1

    def lead(self, group: Group) -> None:
        """Give the followers the model, and each the open impressions of its partitions.

        If this fails, the leader still has all, and may go on alone.
        """
        self.flush()
        self._take_on_rates()
        own, rows, parcels = self._shared_tables(), self.open.all(self._no_rows), []
        owners = owners_of(rows.serial, group.size)
        for rank in range(group.size):
            theirs = take(rows, np.flatnonzero(owners == rank))
            pending = self._pending.snapshot(theirs.serial)
            parcels.append(flatten(theirs, "open") | {"pending": pending})
        with ExitStack() as on_failure:
            on_failure.callback(group.close)
            group.share(tables.snapshot(own), slowly=True)
            self._exchange = Exchange(own)
            group.swap(parcels, slowly=True)
            on_failure.pop_all()
        self.open = SpreadImpressions(rows.serial[owners != LEADER], rows.say[owners != LEADER])
        self._pending = PendingFeedback(self._heads)
        self._add_open(parcels[LEADER])
        self._group = group

    def dismiss(self) -> None:
        """Take all the work back, and end the group."""
        if self._group:
            self.flush()
            with self._talking:
                own, theirs = self.open.all(self._no_rows), self._their_open(Task.LEAVE)
                self._group.close()
                self._group, self.open = None, OpenImpressions()
            del self._exchange
            self.open.add(own)
            for parcel in theirs:
                self._add_open(parcel)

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
            self._note_troubles(self._flush_together())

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
            self._clicks = examples.steps.compress(examples.steps["kind"] == Step.CLICKED)

    def _take(self, examples: Examples, released: Released) -> Predictions:
        """In a group it returns no predictions. The tally has their losses."""
        if not self._group:
            return super()._take(examples, released)
        assert isinstance(self.open, SpreadImpressions)
        clicks, self._clicks, size = self._clicks, self._no_examples.steps, self._group.size
        starts = round_starts(released.steps, self.tally.learned.impressions, size)
        own, *theirs = deal(examples, clicks, released, starts, size)
        for _, lesson in theirs:
            self.open.follow(lesson.released)
        # UniRec's are the vectors of the slots that have gone to new items.
        items = self._exchange.changes(When.FROM_LEADER, When.EACH_BATCH)
        self._exchange.merge([items])
        with self._talking:
            self._order(Task.LEARN, [items | _packed(*one) for one in theirs])
            parcels = self._study(*own)
        self._note_troubles(parcels)
        self._count(parcels, released.steps["at"])
        return Predictions(np.zeros(0, np.int64), Scores(self._no_rows.predicted, np.zeros(0)))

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

    def _note_troubles(self, parcels: list[Snapshot]) -> None:
        for parcel in parcels[LEADER + 1 :]:
            troubles = msgspec.msgpack.decode(parcel["troubles"].data, type=Troubles)
            self._note_failures(troubles.failures)
            for reason, events in troubles.skipped.items():
                self.tally.skip(reason, events)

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
            return self._group.share({}, slowly=True)[LEADER + 1 :]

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


def _packed(examples: Examples, lesson: Lesson) -> Snapshot:
    pointed = flatten(examples.views, "views") | flatten(examples.features, "features")
    return pointed | flatten(lesson, "lesson")
