"""A trainer that learns the partitions which the leader gives it."""

from collections.abc import Callable

import msgspec
import numpy as np

from freshrank.core.sharing.exchange import Exchange
from freshrank.core.sharing.group import LEADER, Group
from freshrank.core.sharing.member import Member, Order, Task
from freshrank.core.training.item_learning import pair_clicks
from freshrank.core.training.open_impressions import Shown
from freshrank.kernels import tables
from freshrank.kernels.columns import flatten
from freshrank.kernels.tables import Snapshot
from freshrank.schema.features import Schedule


class Follower(Member):
    """It holds its users' open impressions and a copy of the model, and stores nothing."""

    def follow(self, group: Group, goes_on: Callable[[], bool] = lambda: True) -> None:
        """Work until the leader ends the group, or `goes_on`, which is called between tasks, says
        no. It raises `TrainerLostError` if the group breaks. Either way, this object is spent."""
        self._group = group
        state, own = group.share({}, slowly=True)[LEADER], self._shared_tables()
        state |= {name: raw.view(np.int32) for name, raw in state.items() if name.endswith(".rows")}
        tables.load(own, state, whole=True)
        self._exchange = Exchange(own)
        del state
        self._add_open(group.share({}, slowly=True)[LEADER])
        while goes_on() and self._obey(group):
            pass

    def _obey(self, group: Group) -> bool:
        parcel = group.share({})[LEADER]
        order = msgspec.msgpack.decode(parcel["order"].data, type=Order)
        self._note_failures(order.failures)
        self.roster.assignment, self.tally.skipped = order.assignment, {}
        if order.task == Task.LEARN:
            self._take_items(parcel)
            examples, lesson = self._lesson_in(parcel)
            if self.bundle.unirec:
                pair_clicks(self.bundle.items, examples, lesson.clicks)
            self._study(examples, lesson)
        elif order.task == Task.FLUSH:
            self._flush_together()
        elif order.task in (Task.SHOW_OPEN, Task.LEAVE):
            parcels: list[Snapshot] = [{} for _ in range(group.size)]
            parcels[LEADER] = flatten(self.open.all(self._no_rows), "open")
            parcels[LEADER]["pending"] = self._pending.snapshot()
            group.swap(parcels, slowly=True)
        return order.task != Task.LEAVE

    def _sample(self, rows: Shown, schedule: Schedule) -> None:
        """The gate tries the model on the leader's users alone."""

    def _take_items(self, parcel: Snapshot) -> None:
        """The leader has counted the batch's items. A slot's new item has no neighbours yet."""
        items = self.bundle.items
        slots = parcel.get("items.items.rows", np.zeros(0, np.uint8)).view(np.int32)
        before = items.keys(slots)
        self._exchange.merge([parcel])
        items.neighbours.clear(slots[(before != 0) & (before != items.keys(slots))])
