"""Keeps one surface's published lists fit to show, and fresh, those of idle users too."""

import asyncio
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.upkeep import ListKeeper, as_published
from freshrank.messages import Ranking
from freshrank.runtime.executor import SerialExecutor
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.scores import ScoresReader, ScoresWriter
from freshrank.streams.worker.partition_task import Commit, PartitionTask
from freshrank.streams.worker.watch import Mending, ScoresPartition, Watch

_LOOK_EVERY_S = 1.0  # for records that others wrote
_CHECK_EVERY_S = 1.0  # for lists that have become unfit, or due
_MAX_BUDGET_S = 10.0  # that one check may spend
_MAX_SCAN_SHARE = 0.1  # of the worker's time
_SCAN_AT_ONCE_S = 0.002
_BRIEF_BELOW = 200_000  # lists in an index


class Serving(NamedTuple):
    """What a worker makes lists from. Its arms are replaced when the model is."""

    catalogue: Catalogue
    replica: Replica
    arms: Callable[[], Arms]


class _Ends(NamedTuple):
    """By partition: how far each watch had come when Kafka was asked, and the answer."""

    asked_at: float
    positions: dict[int, int]
    ends: dict[int, int]


class Upkeep:
    """Writes a worker's lists of one surface, and mends those that its users already have.

    Its steps run between the rounds of new lists, never beside one, so that a mended list cannot
    land after a newer one.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        serving: Serving,
        executor: SerialExecutor,
        surface: str,
    ) -> None:
        self._settings, self._serving, self._surface = settings, serving, surface
        self._user_partitions = layout.partitions
        self._writer = ScoresWriter(settings, layout.topics.scores_of(surface))
        self._reader = ScoresReader(settings, self._writer.topic)
        self._executor = executor
        self._watches: dict[int, Watch] = {}
        self._arranged_for: object = None
        self._erasing: dict[int, asyncio.Task[None]] = {}  # commits, by task
        self._looking: asyncio.Task[_Ends] | None = None
        self._look_after = self._scan_after = 0.0

    @property
    def has_work(self) -> bool:
        return any(watch.has_work for watch in self._ready())

    @property
    def is_empty(self) -> bool:
        """Whether it is sure that no list stands in the partitions that it watches."""
        return all(watch.is_current and not len(watch) for watch in self._watches.values())

    async def publish(self, rankings: Sequence[Ranking]) -> None:
        rankings = list(map(as_published, rankings))
        users, values = [one.user for one in rankings], list(map(msgspec.json.encode, rankings))
        for number, (rows, offsets) in (await self._writer.send_keyed(users, values)).items():
            if (watch := self._watches.get(number)) is not None:
                watch.note_ranked([rankings[row] for row in rows], offsets)

    def recheck(self, users: Sequence[str]) -> None:
        for watch in self._watches.values():
            watch.recheck(users)

    def note_overdue(self, task: PartitionTask, users: list[str]) -> None:
        for watch in self._watches.values():
            if task.number in watch.tasks:
                watch.note_overdue(task, users)

    def note_commit(self, task: PartitionTask, commit: Commit, running: asyncio.Task[None]) -> None:
        """If it forgets a user, nothing is mended until its tombstone has been read."""
        if any(record.topic == self._writer.topic for record in commit.records):
            self._erasing[task.number] = running
        for watch in self._watches.values():
            if commit.profiled and task.number in watch.tasks:
                watch.note_profiles(task, commit.profiled)

    async def step(
        self, tasks: Mapping[int, PartitionTask], assigned: Collection[int], *, refreshes: bool
    ) -> None:
        await self._arrange(tasks, assigned)
        self._doubt_erasers()
        self._look()
        for number, watch in self._watches.items():
            if watch.is_void:
                self._watches[number] = self._watch(watch.partition, watch.tasks)
            self._watches[number].outdate(self._serving.replica.outdates)
        await self._check(refreshes)
        wanted, spent_s = {}, 0.0
        for watch in sorted(self._ready(), key=attrgetter("planned_at")):
            if watch.must_plan and spent_s < _SCAN_AT_ONCE_S:
                spent_s += await self._take_for_index(watch, watch.plan)
            number = watch.partition.number
            if (offset := watch.wanted(self._reader.position(number))) is not None:
                wanted[number] = offset
        await self._deal_with(wanted)

    async def disconnect(self) -> None:
        """After trouble with Kafka, nobody knows which lists landed, so all are read anew."""
        await self._writer.disconnect()
        await self._stop_looking()
        self._watches, self._erasing, self._arranged_for = {}, {}, None
        await self._reader.disconnect()

    async def _arrange(self, tasks: Mapping[int, PartitionTask], assigned: Collection[int]) -> None:
        """Watch each partition that can hold these tasks' lists, once all of those are open."""
        count = await self._writer.partitions() if tasks else 0
        if (arrangement := (count, dict(tasks), set(assigned))) == self._arranged_for:
            return
        await self._stop_looking()
        watches, period = {}, math.gcd(count, self._user_partitions)
        for number in range(count):
            numbers = {one for one in assigned if one % period == number % period}
            if numbers and numbers <= tasks.keys():
                partition = ScoresPartition(number, count, self._user_partitions)
                own, watch = {one: tasks[one] for one in numbers}, self._watches.get(number)
                if watch is None or (watch.partition, watch.tasks) != (partition, own):
                    watch = self._watch(partition, own)
                watches[number] = watch
        self._watches, self._arranged_for, self._look_after = watches, arrangement, 0
        await (self._reader.assign(watches) if watches else self._reader.disconnect())

    def _watch(self, partition: ScoresPartition, tasks: Mapping[int, PartitionTask]) -> Watch:
        settings, (catalogue, _, arms) = self._settings, self._serving
        cap = settings.max_users * 5 // 4 // partition.total + 1000
        return Watch(
            partition, tasks, partial(ListKeeper, settings, self._surface, cap, catalogue, arms)
        )

    def _ready(self) -> list[Watch]:
        return [watch for watch in self._watches.values() if _may_publish(watch)]

    def _doubt_erasers(self) -> None:
        for watch in self._watches.values():
            if self._erasing.keys() & watch.tasks.keys():
                watch.doubt()
        if ended := [number for number, task in self._erasing.items() if task.done()]:
            self._erasing = {n: task for n, task in self._erasing.items() if n not in ended}
            self._look_after = 0

    def _look(self) -> None:
        """Ask where the partitions end, beside the worker's loop. Raise what went wrong before."""
        if self._looking and self._looking.done():
            looking, self._looking = self._looking, None
            self._note_ends(*looking.result())
        if self._watches and not self._looking and time.monotonic() >= self._look_after:
            self._look_after = time.monotonic() + _LOOK_EVERY_S
            self._looking = asyncio.create_task(self._ask_for_ends())

    async def _ask_for_ends(self) -> _Ends:
        positions = {number: watch.position for number, watch in self._watches.items()}
        return _Ends(time.monotonic(), positions, await self._reader.ends(positions))

    def _note_ends(self, asked_at: float, positions: dict[int, int], ends: dict[int, int]) -> None:
        for number, watch in self._watches.items():
            if asked_at >= watch.doubted_at:
                watch.end = ends[number]
                watch.is_void |= ends[number] < positions[number]

    async def _stop_looking(self) -> None:
        looking, self._looking = self._looking, None
        await cancel(looking)

    async def _check(self, refreshes: bool) -> None:
        """The changes of a second or more share one pass over each index. Each partition is a
        random sample of the users, and so gets an equal share of the budget."""
        started, spent_s = time.monotonic(), 0.0
        if started < self._scan_after:
            return
        for watch in sorted(self._watches.values(), key=attrgetter("checked_at")):
            if started - watch.checked_at < _CHECK_EVERY_S or spent_s > _SCAN_AT_ONCE_S:
                break
            budget_s = min(started - watch.checked_at, _MAX_BUDGET_S) / len(self._watches)
            budget_s *= refreshes and _may_publish(watch)
            checking = partial(watch.check, self._serving.replica.bundle.version, budget_s)
            spent_s += await self._take_for_index(watch, checking)
        self._scan_after = started + spent_s / _MAX_SCAN_SHARE

    async def _take_for_index(self, watch: Watch, job: Callable[[], None]) -> float:
        """Return how long the job itself took."""

        def timed() -> float:
            started = time.monotonic()
            job()
            return time.monotonic() - started

        is_brief = len(watch) < _BRIEF_BELOW
        return await (self._executor.take_briefly if is_brief else self._executor.take)(timed)

    async def _deal_with(self, wanted: Mapping[int, int]) -> None:
        mendings: dict[int, Mending] = {}
        for number, fetched in (await self._reader.read(wanted)).items():
            job = partial(_take_in, self._watches[number], fetched)
            if mending := await self._executor.take_for(len(fetched.records), job):
                mendings[number] = mending
        # A process that was frozen meanwhile may have lost its partitions.
        mendings = {n: own for n, own in mendings.items() if _may_publish(self._watches[n])}
        records = {
            number: list(map(partial(Outgoing, self._writer.topic), own.keys, own.values))
            for number, own in mendings.items()
        }
        for number, offsets in (await self._writer.send(records) if records else {}).items():
            noting = partial(self._watches[number].note_mended, mendings[number], offsets)
            await self._executor.take_briefly(noting)


def _may_publish(watch: Watch) -> bool:
    return all(task.may_publish for task in watch.tasks.values())


def _take_in(watch: Watch, fetched: Slice) -> Mending | None:
    if watch.is_current:
        return watch.mend(fetched)
    watch.learn(fetched)
    return None
