"""A trainer that learns the partitions which the leader gives it. The last also learns UniRec."""

from collections.abc import Callable

import msgspec
import numpy as np

from freshrank.core.sharing.group import LEADER, Group
from freshrank.core.sharing.member import Lesson, Member, Order, Task
from freshrank.core.sharing.retrieval import Retrieval
from freshrank.core.sharing.rules import OF_RANKERS, OF_UNIREC, When
from freshrank.core.sharing.shares import Shares
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.core.training.pending import PendingFeedback
from freshrank.kernels import tables
from freshrank.kernels.columns import flatten, unflatten
from freshrank.kernels.tables import Snapshot
from freshrank.schema.examples import STEP, Examples
from freshrank.schema.features import Schedule


class Follower(Member):
    """It holds its users' open impressions and a copy of the model, and stores nothing."""

    _retrieval: Retrieval | None = None

    def follow(self, group: Group, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Work until the leader ends the group, or `goes_on`, which is called as each task comes,
        says no. It raises `TrainerLostError` if the group breaks. Either way, this is spent."""
        self._group = group
        if self.bundle.unirec and group.rank == group.size - 1:
            self._retrieval = Retrieval(self.bundle)
            group.meanwhile = self._retrieval.go_on
        self._take_deal(group, None)
        while True:
            parcel = group.share({})[LEADER]
            if not (goes_on() and self._obey(group, parcel)):
                return

    def _take_deal(self, group: Group, before: Shares | None) -> None:
        parcel = group.share({}, slowly=True)[LEADER]
        shares = msgspec.msgpack.decode(parcel["shares"].data, type=Shares)
        if (before.learners if before else 0) <= group.rank < shares.learners:
            self._load(parcel, *OF_RANKERS)
        if self._retrieval and not before:
            self._load(parcel, *OF_UNIREC)
        self.open, self._pending = OpenImpressions(), PendingFeedback(self._heads)
        self._add_open(parcel)
        del parcel
        group.share({}, slowly=True)
        self._take_share(shares, before)
        group.share({}, slowly=True)

    def _load(self, parcel: Snapshot, *times: When) -> None:
        own = self._shared_tables(*times)
        rows = {f"{name}.rows": parcel[f"{name}.rows"].view(np.int32) for name in own}
        tables.load(own, parcel | rows, whole=True)

    def _obey(self, group: Group, parcel: Snapshot) -> bool:
        order = msgspec.msgpack.decode(parcel["order"].data, type=Order)
        self._note_failures(order.failures)
        self.roster.assignment, self.tally.skipped = order.assignment, {}
        if order.task == Task.LEARN:
            self._learn_batch(parcel)
        elif order.task == Task.FLUSH:
            self._flush_rankers()
            self._report(*self._retrieval.finish(flush=True) if self._retrieval else ({}, 0))
        elif order.task != Task.WAIT:
            rows = flatten(self.open.all(self._no_rows), "open")
            group.report(rows | {"pending": self._pending.snapshot()}, slowly=True)
            if order.task == Task.DEAL:
                self._take_deal(group, self._shares)
        return order.task != Task.LEAVE

    def _learn_batch(self, parcel: Snapshot) -> None:
        changes, unirec_s = self._retrieval.finish() if self._retrieval else ({}, 0)
        if self._retrieval:
            steps = parcel["items.steps"].view(STEP)
            self._retrieval.begin(self._unpacked(parcel, "items")._replace(steps=steps))
        released = Released(*(np.zeros(0, kind) for kind in (STEP, "i1", "i1", "i8", "i4")))
        lesson = unflatten(parcel, "lesson", Lesson(released, np.zeros(0, np.int64)))
        self._report(self._study(self._unpacked(parcel, "lesson"), lesson) | changes, unirec_s)

    def _unpacked(self, parcel: Snapshot, name: str) -> Examples:
        none = self._no_examples
        views = unflatten(parcel, f"{name}.views", none.views)
        features = unflatten(parcel, f"{name}.features", none.features)
        return none._replace(views=views, features=features)

    def _sample(self, rows: Shown, schedule: Schedule) -> None:
        """The gate tries the model on the leader's users alone."""
