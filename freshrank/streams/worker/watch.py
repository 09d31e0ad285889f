"""Watches the lists of a worker's users in one partition of `scores`, and says how to mend them."""

import time
from collections.abc import Mapping, Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.queue import Cause, has_shrunk, idle_until
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.messages import Ranking
from freshrank.schema.events import BEGINNING, keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader
from freshrank.state.published import Flag, Published, is_stale
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.topics.list_records import Listed, count_by_row, outline, with_only
from freshrank.streams.worker.partition_task import PartitionTask

REFRESHED_AT_ONCE = 256  # users of one partition
_NEAR = 128  # offsets, which are cheaper to read through than to seek past
_NO_OFFSETS = np.zeros(0, np.int64)


class ScoresPartition(NamedTuple):
    """A partition of `scores`, with the counts that say whose lists belong in it."""

    number: int
    total: int  # of `scores`
    user_partitions: int  # of the deployment


class Mending(NamedTuple):
    """Records to write in this partition. `listed` has a row for each, tombstones too."""

    keys: list[bytes]
    values: list[bytes | None]
    listed: Listed


class Watch:
    """An index of the lists in one partition of `scores`, which finds those to mend.

    The topic is the truth. The index has every record before `position`, and all that this worker
    has written since the watch began; those it never reads back.

    A list is a stray if its key now leads to another partition, as after the topic has grown. It is
    never written again, since it could pass for newer than the user's real one.
    """

    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        partition: ScoresPartition,
        tasks: Mapping[int, PartitionTask],
    ) -> None:
        self.partition, self.tasks = partition, tasks
        self.position = 0
        self.end: int | None = None  # of the partition, unless records may have come since
        self.is_void = False  # its offsets mean nothing, as when the topic has been made anew
        self.doubted_at = self.checked_at = time.monotonic()
        self._removals = Reader(catalogue.changes)
        self._removals.pop()  # each list is checked against the earlier ones as it is read
        self._top_k = settings.top_k
        self._catalogue = catalogue
        self._index = Published(settings.max_users * 5 // 4 // partition.total + 1000)
        self._unindexed: dict[str, tuple[Ranking, int]] = {}
        self._sweep: Array = _NO_OFFSETS  # of the lists to fetch again, in order
        self._outdates = 0
        self._census = dict.fromkeys(tasks, "")  # by task, the next user who may lack a list
        self._may_have_unfit = self._may_have_stale = False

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
        may_need_ranking = self._may_have_stale or bool(self._census)
        return self._may_have_unfit or (may_need_ranking and self._has_room())

    def doubt(self) -> None:
        """Something may have been written that the index lacks."""
        self.end, self.doubted_at = None, time.monotonic()

    def outdate(self, version: int) -> None:
        if version > self._outdates:
            self._may_have_stale, self._census = True, dict.fromkeys(self.tasks, "")
        self._outdates = version

    def note_ranked(self, rankings: Sequence[Ranking], offsets: Sequence[int]) -> None:
        """They are indexed later, with many others."""
        for ranking, offset in zip(rankings, offsets, strict=True):
            self._unindexed[ranking.user] = ranking, offset
        self._passed(offsets)

    def note_mended(self, mending: Mending, offsets: Sequence[int]) -> None:
        mending.listed.lists["offset"] = offsets
        is_gone = np.array([value is None for value in mending.values])
        self._index.drop(mending.listed.users[is_gone], mending.listed.lists["offset"][is_gone])
        self._put(take(mending.listed, np.flatnonzero(~is_gone)))
        self._passed(offsets)

    def check_removals(self) -> None:
        """Flag the lists that hold an item removed since the last call. It scans the index."""
        self._index_ranked()
        self.checked_at = time.monotonic()
        keys, removed = self._removals.pop(), self._catalogue.removed
        keys = removed.used if keys is None else keys
        if len(keys := keys[removed.rows(keys) >= 0]):
            self._index.flag_holders(keys)
            self._may_have_unfit = True

    def recheck(self, users: Sequence[str]) -> None:
        """Flag these users' lists, which may hold an item that they have disliked or clicked."""
        self._index_ranked()
        lists = self._index.get(keys := keys_of(users))
        if (known := lists["offset"] >= 0).any():
            self._index.set_flags(keys[known], lists["flags"][known] | Flag.UNFIT | Flag.MISSED)
            self._may_have_unfit = True

    def plan(self) -> None:
        """Choose the lists to fetch again: all that are unfit, or else a few that are stale."""
        self._index_ranked()
        if self._may_have_unfit:
            self._sweep = self._index.unfit()
            self._may_have_unfit = bool(len(self._sweep))
        if not len(self._sweep) and self._may_have_stale and self._has_room():
            self._sweep = self._index.stale(self._outdates, REFRESHED_AT_ONCE)
            self._may_have_stale = bool(len(self._sweep))
        if not len(self._sweep) and self._census and self._has_room():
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
        is_own = np.isin(self._user_partitions_of(keys), list(self.tasks))
        is_watched = is_own | self._are_strays(keys)
        rows = np.flatnonzero(is_watched & (offsets > self._index.get(users)["offset"]))
        outlines = [outline(keys[row], latest[keys[row]].value) for row in rows.tolist()]
        is_list = np.array([found is not None for found in outlines], bool)
        self._index.drop(users[rows[~is_list]], offsets[rows[~is_list]])
        if lists := list(filter(None, outlines)):
            listed = Listed.of(lists, offsets[rows[is_list]].tolist())
            missed = count_by_row(listed.items, self._missed([one.user for one in lists], listed))
            listed.lists["flags"][missed > 0] |= Flag.UNFIT | Flag.MISSED | Flag.STALE
            self._flag_short(listed)
            self._put(listed)
        self.position = max(self.position, fetched.end)

    def mend(self, fetched: Slice) -> Mending | None:
        """Deal with the lists that `plan` chose among these, and queue the stale ones' users."""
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
        if not len(rows):
            return None
        listed, read = take(listed._replace(lists=known), rows), [read[at] for at in rows.tolist()]
        keys, names = [record.key for record, _ in read], [found.user for _, found in read]

        flags, items = listed.lists["flags"], listed.items
        barred = self._catalogue.removed.rows(items.values) >= 0
        if (flags & Flag.MISSED).any():
            barred |= self._missed(names, listed)
        lost = count_by_row(items, barred)
        is_due, is_stray = is_stale(listed.lists, self._outdates), self._are_strays(keys)
        is_surplus, is_withdrawn = flags & Flag.SURPLUS != 0, is_stray & (is_due | (lost > 0))
        # A sweep for unfit lists may meet any number of stale ones. They keep until their turn.
        is_queued = ~is_surplus & (is_withdrawn | (is_due & (flags & Flag.UNFIT == 0)))
        is_withdrawn |= is_surplus | self._queue(names, listed, is_queued)
        flags[is_queued] |= Flag.QUEUED.value
        flags &= Flag.STALE | Flag.QUEUED
        is_written = is_withdrawn | (lost > 0)
        self._index.set_flags(listed.users[~is_written], flags[~is_written])
        self._may_have_stale |= bool(is_stale(listed.lists, self._outdates).any())
        if not len(rows := np.flatnonzero(is_written)):
            return None

        kept, starts, gone = (~barred).tolist(), items.starts.tolist(), is_withdrawn.tolist()
        values = [
            None if gone[at] else with_only(read[at][0].value, kept[starts[at] : starts[at + 1]])
            for at in rows.tolist()
        ]
        listed = listed._replace(items=Ragged.sized(items.sizes - lost, items.values[~barred]))
        self._flag_short(listed)
        return Mending([keys[at] for at in rows.tolist()], values, take(listed, rows))

    def _queue_the_listless(self) -> None:
        """Among the next few stored users. A queue that is lost or full leaves some without."""
        number, start = self._census.popitem()
        task = self.tasks[number]
        newest = task.stored_users(start, REFRESHED_AT_ONCE)
        if len(newest) == REFRESHED_AT_ONCE:
            self._census[number] = next(reversed(newest)) + "\0"
        names = [name for name, as_of in newest.items() if as_of > idle_until(self._clock())]
        has_none = self._index.get(keys_of(names))["offset"] < 0
        is_here = ~self._are_strays(list(map(str.encode, names)))
        _queue_known(task, list(compress(names, has_none & is_here)))

    def _queue(self, names: list[str], listed: Listed, chosen: Array) -> Array:
        """Return which of the chosen are unknown: nothing is left to rank their lists from."""
        rows, is_unknown = np.flatnonzero(chosen), chosen.copy()
        rows = rows[np.argsort(-listed.lists["as_of"][rows], kind="stable")]
        numbers = self._user_partitions_of([names[row].encode() for row in rows.tolist()])
        for number, task in self.tasks.items():
            own = rows[numbers == number]
            is_unknown[own] = ~_queue_known(task, [names[row] for row in own.tolist()])
        return is_unknown

    def _missed(self, names: list[str], listed: Listed) -> Array:
        """For each entry, whether its user has disliked or clicked it."""
        items, numbers = listed.items, self._user_partitions_of([name.encode() for name in names])
        # Keys are hashes, so each pair of a user and an item has its own exclusive or.
        pairs, excluded = items.values ^ listed.users.repeat(items.sizes), []
        for number, task in self.tasks.items():
            if len(rows := np.flatnonzero(numbers == number)):
                own = task.serving_features([names[row] for row in rows.tolist()]).excluded
                excluded.append(own.values ^ listed.users[rows].repeat(own.sizes))
        return np.isin(pairs, np.concatenate([_NO_OFFSETS, *excluded]))

    def _flag_short(self, listed: Listed) -> None:
        shrunk = has_shrunk(listed.items.sizes, listed.lists["as_of"], self._top_k, self._clock())
        listed.lists["flags"][shrunk] |= Flag.STALE.value

    def _clock(self) -> int:
        return max(task.inputs.merge.clock for task in self.tasks.values())

    def _index_ranked(self) -> None:
        if self._unindexed:
            rankings, offsets = zip(*self._unindexed.values(), strict=True)
            self._unindexed = {}
            self._put(Listed.of(rankings, offsets))

    def _put(self, listed: Listed) -> None:
        """A list may have been on its way while one of its items was removed."""
        users, lists, items = listed
        removed = count_by_row(items, self._catalogue.removed.rows(items.values) >= 0)
        lists["flags"][removed > 0] |= Flag.UNFIT.value
        self._index.put(users, lists, items)
        self._may_have_unfit |= self._index.is_full or bool((lists["flags"] & Flag.UNFIT).any())
        self._may_have_stale |= bool(is_stale(lists, self._outdates).any())

    def _passed(self, offsets: Sequence[int]) -> None:
        self.is_void |= min(offsets) < self.position
        for offset in offsets:
            self.position += offset == self.position

    def _has_room(self) -> bool:
        waiting = sum(task.inputs.queue.count(Cause.STALE) for task in self.tasks.values())
        return waiting < REFRESHED_AT_ONCE

    def _user_partitions_of(self, keys: list[bytes]) -> Array:
        return partitions_of(keys, self.partition.user_partitions)

    def _are_strays(self, keys: list[bytes]) -> Array:
        return np.asarray(partitions_of(keys, self.partition.total) != self.partition.number)


def _queue_known(task: PartitionTask, users: list[str]) -> Array:
    """Return which of these distinct users were queued: those of whom the task has an event."""
    is_known = task.serving_features(users).as_of != BEGINNING if users else np.zeros(0, bool)
    for user in compress(users, is_known):
        task.inputs.queue.note_stale(user)
    return is_known
