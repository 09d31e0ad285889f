"""Watches the lists of a worker's users in one partition of a surface's topic."""

import time
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from freshrank.core.serving.queue import IMPRESSIONS, Cause
from freshrank.core.serving.refreshing import idle_until
from freshrank.core.serving.upkeep import Features, ListKeeper
from freshrank.kernels.columns import Array, concat, take
from freshrank.messages import Ranking
from freshrank.schema.events import BEGINNING
from freshrank.schema.keys import keys_of
from freshrank.state.published import Listed
from freshrank.state.users.sequences import ServingFeatures
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.topics.list_records import outline, with_only
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.partition_task import PartitionTask

REFRESHED_AT_ONCE = 256  # users of one partition
_BUSY_ABOVE = 32  # users of one partition whose impressions wait for a list
_NEAR = 128  # offsets, which are cheaper to read through than to seek past
_NO_OFFSETS = np.zeros(0, np.int64)


class ScoresPartition(NamedTuple):
    """A partition of a topic of lists, with the counts that say whose lists belong in it."""

    number: int
    total: int  # of that topic
    user_partitions: int  # of the deployment


class Mending(NamedTuple):
    """Records to write in this partition. `listed` has a row for each, tombstones too."""

    keys: list[bytes]
    values: list[bytes | None]
    listed: Listed


class Watch:
    """Keeps a `ListKeeper` in step with one partition of a topic, and carries out what it decides.

    The topic is the truth. The index has every record before `position`, and all that this worker
    has written since the watch began; those it never reads back.

    A list is a stray if its key now leads to another partition, as after the topic has grown. It is
    never written again, since it could pass for newer than the user's real one.
    """

    def __init__(
        self,
        partition: ScoresPartition,
        tasks: Mapping[int, PartitionTask],
        make_keeper: Callable[[Features], ListKeeper],
    ) -> None:
        self.partition, self.tasks = partition, tasks
        self.position = 0
        self.end: int | None = None  # of the partition, unless records may have come since
        self.is_void = False  # its offsets mean nothing, as when the topic has been made anew
        self.doubted_at = self.checked_at = self.planned_at = time.monotonic()
        self._keeper = make_keeper(self._features)
        self._index = self._keeper.index
        self._unindexed: dict[str, tuple[Ranking, int]] = {}
        self._sweep: Array = _NO_OFFSETS  # of the lists to fetch again, in order
        self._census: dict[int, str] = {}  # by task, the next user who may lack a list
        self._census_has_newcomers = False
        self._begin_census()

    def __len__(self) -> int:
        return len(self._index)

    @property
    def is_current(self) -> bool:
        """Only then may a list be mended: the one in the index is its user's latest."""
        return self.end is not None and self.position >= self.end

    @property
    def has_work(self) -> bool:
        if not self.is_current:
            return self.end is not None
        return bool(len(self._sweep)) or self.must_plan

    @property
    def must_plan(self) -> bool:
        if not self.is_current or len(self._sweep):
            return False
        may_need_ranking = self._keeper.may_have_stale or bool(self._census)
        return self._keeper.may_have_unfit or (may_need_ranking and self._has_room())

    def doubt(self) -> None:
        """Something may have been written that the index lacks."""
        self.end, self.doubted_at = None, time.monotonic()

    def outdate(self, version: int) -> None:
        is_news = not self._keeper.is_retired and self._keeper.outdate(version)
        if is_news or self._keeper.lists_newcomers > self._census_has_newcomers:
            self._begin_census()

    def note_ranked(self, rankings: Sequence[Ranking], offsets: Sequence[int]) -> None:
        """They are indexed later, with many others."""
        for ranking, offset in zip(rankings, offsets, strict=True):
            self._unindexed[ranking.user] = ranking, offset
        self._passed(offsets)

    def note_mended(self, mending: Mending, offsets: Sequence[int]) -> None:
        mending.listed.lists["offset"] = offsets
        is_gone = np.array([value is None for value in mending.values])
        self._index.drop(mending.listed.users[is_gone], mending.listed.lists["offset"][is_gone])
        self._keeper.note_mended(take(mending.listed, np.flatnonzero(~is_gone)))
        self._passed(offsets)

    def note_profiles(self, task: PartitionTask, profiled: Mapping[str, bool]) -> None:
        """These users' attributes have changed, and each has some now or has none."""
        if self._keeper.lists_newcomers:
            self._index_ranked()
            self._keeper.note_profiles(list(profiled))
            for user in self._listless(list(compress(profiled, profiled.values()))):
                task.inputs.queue.note_stale(user)

    def recheck(self, users: Sequence[str]) -> None:
        self._index_ranked()
        self._keeper.recheck(users)

    def note_overdue(self, task: PartitionTask, users: list[str]) -> None:
        """These users' impressions were passed over. Any who has no list at all moves up."""
        if self.is_current:
            self._index_ranked()
            task.inputs.queue.note_listless(self._listless(users))

    def check(self, version: int, budget_s: float) -> None:
        """Flag the lists that have become unfit, and queue the users of those that are due, as far
        as the budget for so many seconds goes. It scans the index."""
        self._index_ranked()
        self.checked_at = time.monotonic()
        self._keeper.scan(self._now_ms())
        if self.is_current and not any(map(_is_busy, self.tasks.values())):
            self._renew(self._keeper.pop_due(version, budget_s, self._waiting()))

    def plan(self) -> None:
        """Choose all unfit lists to fetch again, or else queue a few users who need a new one."""
        self._index_ranked()
        self.planned_at = time.monotonic()
        if self._keeper.may_have_unfit:
            self._sweep = np.sort(self._index.lists["offset"][self._keeper.unfit()])
        if not len(self._sweep) and self._has_room():
            self._renew(self._keeper.pop_stale(REFRESHED_AT_ONCE))
            if self._census and self._has_room():
                self._queue_the_listless()

    def wanted(self, reader_at: int | None) -> int | None:
        """The offset to read from next, if any."""
        if not self.is_current:
            return None if self.end is None else self.position
        if not len(self._sweep):
            return None
        first = int(self._sweep[0])
        return reader_at if reader_at is not None and 0 <= first - reader_at < _NEAR else first

    def learn(self, fetched: Slice) -> None:
        """Index records that others wrote: an earlier owner, or a commit that forgot a user."""
        self._index_ranked()
        latest = {record.key: record for record in fetched.records if record.key}
        keys, offsets = list(latest), np.array([one.offset for one in latest.values()], np.int64)
        users = keys_of(key.decode(errors="replace") for key in keys)
        is_own = np.isin(partitions_of(keys, self.partition.user_partitions), list(self.tasks))
        is_watched = is_own | self._are_strays(keys)
        rows = np.flatnonzero(is_watched & (offsets > self._index.get(users)["offset"]))
        records = [latest[keys[row]] for row in rows.tolist()]
        outlines = [outline(record.key, record.value) for record in records]
        is_list = np.array([found is not None for found in outlines], bool)
        self._index.drop(users[rows[~is_list]], offsets[rows[~is_list]])
        if lists := list(filter(None, outlines)):
            self._keeper.now_ms = self._now_ms()
            ages_ms = now_ms() - np.array([record.timestamp for record in records])[is_list]
            listed = Listed.of(lists, offsets[rows[is_list]])
            self._keeper.note_found(listed, self._keeper.now_ms - ages_ms)
        self.position = max(self.position, fetched.end)

    def mend(self, fetched: Slice) -> Mending | None:
        """Deal with the lists that `plan` chose among these."""
        self._index_ranked()
        due, self._sweep = np.split(self._sweep, [self._sweep.searchsorted(fetched.end)])
        awaited = set(due.tolist())
        records = [record for record in fetched.records if record.offset in awaited]
        read = [(one, found) for one in records if (found := outline(one.key, one.value))]
        if len(read) < len(due):  # they have expired, or a later record has replaced them
            self._index.drop_at(np.setdiff1d(due, [record.offset for record, _ in read]))
        listed = Listed.of([found for _, found in read], [record.offset for record, _ in read])
        known = self._index.get(listed.users)
        rows = np.flatnonzero(known["offset"] == listed.lists["offset"])
        mended = self._keeper.mend(take(listed._replace(lists=known), rows))
        if not (records := [read[row][0] for row in rows[mended.rows].tolist()]):
            return None

        keys = [record.key for record in records]
        is_stray = self._are_strays(keys)
        if not self._keeper.is_retired:
            self._queue(mended.listed.names[is_stray].tolist())
        values = [
            None if is_gone else with_only(records[at].value, mended.kept.row(at).tolist())
            for at, is_gone in enumerate((mended.is_withdrawn | is_stray).tolist())
        ]
        return Mending(keys, values, mended.listed)

    def _renew(self, users: list[str]) -> None:
        """A stray is withdrawn before it is made anew. So, for good, is the list of a user who is
        unknown, since nothing is left to rank it from."""
        if users:
            is_stray = self._are_strays(list(map(str.encode, users)))
            queued = set(self._queue(list(compress(users, ~is_stray))))
            self._keeper.withdraw([user for user in users if user not in queued])

    def _queue(self, users: list[str]) -> list[str]:
        """Return those who were queued: all who are known well enough."""
        queued = []
        for number, rows in self._by_task(users).items():
            if task := self.tasks.get(number):
                own = [users[row] for row in rows.tolist()]
                for user in compress(own, self._keeper.deserve_lists(task.serving_features(own))):
                    task.inputs.queue.note_stale(user)
                    queued.append(user)
        return queued

    def _begin_census(self) -> None:
        self._census = {} if self._keeper.is_retired else dict.fromkeys(self.tasks, "")
        self._census_has_newcomers = self._keeper.lists_newcomers  # an arm's rule may add them

    def _queue_the_listless(self) -> None:
        """Among the next few stored users. A queue that is lost or full leaves some without."""
        number, start = self._census.popitem()
        newest = self.tasks[number].stored_users(start, REFRESHED_AT_ONCE)
        if len(newest) == REFRESHED_AT_ONCE:
            self._census[number] = next(reversed(newest)) + "\0"
        as_of = np.array(list(newest.values()), np.int64)
        is_newcomer = self._keeper.lists_newcomers & (as_of == BEGINNING)
        is_expected = (as_of > idle_until(self._now_ms())) | is_newcomer
        self._queue(self._listless(list(compress(newest, is_expected))))

    def _listless(self, users: list[str]) -> list[str]:
        """Those whose lists belong in this partition, and are not in it."""
        has_none = self._index.get(keys_of(users))["offset"] < 0
        return list(compress(users, has_none & ~self._are_strays(list(map(str.encode, users)))))

    def _features(self, users: Sequence[str]) -> ServingFeatures:
        """Another worker's user, whose list has strayed here, is one who has never been seen."""
        groups, any_task = self._by_task(users), next(iter(self.tasks.values()))
        parts = [
            self.tasks.get(number, any_task).serving_features([users[row] for row in rows.tolist()])
            for number, rows in groups.items()
        ]
        if len(parts) == 1:
            return parts[0]
        return take(concat(parts), np.concatenate(list(groups.values())).argsort())

    def _by_task(self, users: Sequence[str]) -> dict[int, Array]:
        numbers = partitions_of(list(map(str.encode, users)), self.partition.user_partitions)
        return {number: np.flatnonzero(numbers == number) for number in set(numbers.tolist())}

    def _now_ms(self) -> int:
        return max(task.serving_ms() for task in self.tasks.values())

    def _index_ranked(self) -> None:
        if self._unindexed:
            rankings, offsets = zip(*self._unindexed.values(), strict=True)
            self._unindexed = {}
            self._keeper.note_made(Listed.of(rankings, offsets), self._keeper.now_ms)

    def _passed(self, offsets: Sequence[int]) -> None:
        self.is_void |= min(offsets) < self.position
        for offset in offsets:
            self.position += offset == self.position

    def _waiting(self) -> int:
        return sum(task.inputs.queue.count(Cause.STALE) for task in self.tasks.values())

    def _has_room(self) -> bool:
        return self._waiting() < REFRESHED_AT_ONCE

    def _are_strays(self, keys: list[bytes]) -> Array:
        return np.asarray(partitions_of(keys, self.partition.total) != self.partition.number)


def _is_busy(task: PartitionTask) -> bool:
    """Idle users' lists can wait until those of active users are made."""
    waiting = task.inputs.queue.count(Cause.OTHER, *IMPRESSIONS)
    return task.inputs.is_behind or waiting > _BUSY_ABOVE
