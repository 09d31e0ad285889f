"""Copies a partition's share of the sources to the `rekeyed-*` topics: native, and keyed by user.

The sources are the mapped topics, and the native ones that have another number of partitions.
"""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.inputs.topics.outage import RegistryUnavailableError
from freshrank.inputs.topics.translation import Outcome, Translated, Translator
from freshrank.messages import Impression, ItemUpdate, UserUpdate
from freshrank.schema.decoding import received_ms
from freshrank.schema.events import EVENT
from freshrank.streams.kafka.fetching import MAX_RECORDS, Slice, fetch
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.transactions import RETRY_S, Outgoing
from freshrank.streams.kafka.upstream import UpstreamStalls
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.headers import NUDGE_HEADER, has_header, is_erasure
from freshrank.streams.topics.intake import consumer_at
from freshrank.streams.topics.layout import FORGET_HEADER, Layout
from freshrank.streams.topics.reports import Frontier, now_ms
from freshrank.streams.worker.offsets import CommittedOffsets
from freshrank.streams.worker.rekeying.copies import block_of, copy_of
from freshrank.streams.worker.rekeying.frontiers import Frontiers
from freshrank.streams.worker.rekeying.lanes import Lane, frontier_of

_ROOM, _MIN_ROOM = 200_000, 1000  # rows, for all of a copier's lanes and for each
_SPACING_S = 0.1  # between live fetches, since a translation costs milliseconds however small
_LEAST_EVIDENCE = 1000  # records, before a path or a value is said to match nothing
_log = logging.getLogger(__name__)


@dataclass
class _Step:
    """What one fetch has become. It is committed whole."""

    records: list[Outgoing] = field(default_factory=list)
    offsets: dict[TopicPartition, int] = field(default_factory=dict)
    mapped: int = 0
    misplaced: int = 0
    dead_letters: int = 0
    unmapped: int = 0


class Copier:
    """Reads and translates in the background. Its partition's commits write what it has made, with
    the offsets, so a record is copied once however many owners there have been."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        offsets: dict[TopicPartition, int],
        clock: int,
    ) -> None:
        self.stalls = UpstreamStalls(settings, "The other partitions go on, and it comes late.")
        self.misfits: list[str] = []
        self._settings, self._layout, self._copies = settings, layout, layout.topics.rekeyed()
        self._number, self._committed, self._next = number, committed, dict(offsets)
        self._translator = Translator(settings, layout.topics, layout.unread)
        room = max(_ROOM // len(offsets), _MIN_ROOM)
        self._lanes = {tp: Lane(clock, settings.horizon, room) for tp in offsets}
        self.frontier = frontier_of(self._lanes.values())  # of all that has been taken
        self._made: deque[tuple[_Step, Frontier]] = deque()  # `take` may run on another thread
        self._outages: dict[str, str] = {}  # by topic
        self._task: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        """The records that `take` would return."""
        return sum(len(step.records) for step, _ in list(self._made))

    @property
    def waiting_for(self) -> str:
        return min(list(self._outages.values()), default="")

    def start(self, frontiers: Frontiers) -> None:
        self._task = asyncio.create_task(self._run(frontiers))

    def check(self) -> None:
        """Raise what has stopped it, if anything has."""
        if self._task and self._task.done():
            self._task.result()

    async def stop(self) -> None:
        await cancel(self._task)

    def take(self) -> list[Outgoing]:
        """All that it has made, which the committed offsets and counts then reflect."""
        committed, copying, records = self._committed, self._committed.copying, []
        for _ in range(len(self._made)):
            step, self.frontier = self._made.popleft()
            records += step.records
            for (topic, number), offset in step.offsets.items():
                copying.offsets[topic][number] = offset
            committed.dead_letters += step.dead_letters
            copying.mapped += step.mapped
            copying.misplaced += step.misplaced
            copying.unmapped += step.unmapped
        return records

    async def _run(self, frontiers: Frontiers) -> None:
        async with consumer_at(self._settings, self._next) as consumer:
            while True:
                next_at = time.monotonic() + _SPACING_S
                if self.waiting >= MAX_RECORDS or not await self._step(consumer, frontiers):
                    await asyncio.sleep(RETRY_S if self._outages else next_at - time.monotonic())

    async def _step(self, consumer: AIOKafkaConsumer, frontiers: Frontiers) -> bool:
        """Return whether more can be read at once."""
        pace = frontiers.pace
        wanted = {tp: at for tp, at in self._next.items() if not self._lanes[tp].is_full(pace)}
        slices, step = await fetch(consumer, wanted, _SPACING_S), _Step()
        now = time.monotonic()
        if any(fetched.records for fetched in slices.values()):
            await asyncio.to_thread(self._translate, slices, step)
        is_behind = False
        for tp, fetched in slices.items():
            lane, is_refused = self._lanes[tp], bool(fetched.records) and tp.topic in self._outages
            if not is_refused:
                self._next[tp] = step.offsets[tp] = fetched.end
                self.stalls.note(tp, fetched, now)
            is_held_up = self.stalls.is_behind_transaction(tp)
            is_paused = is_refused or lane.is_full(pace)
            lane.note_fetch(fetched, now, is_held_up=is_held_up, is_paused=is_paused)
            is_behind |= bool(fetched.records) and lane.ended_at is None
        self._made.append((step, frontier_of(self._lanes.values())))
        return is_behind and not self._outages

    def _translate(self, slices: dict[TopicPartition, Slice], step: _Step) -> None:
        now = now_ms()
        for topic in sorted({tp.topic for tp, fetched in slices.items() if fetched.records}):
            own = {tp: fetched.records for tp, fetched in slices.items() if tp.topic == topic}
            try:
                outcomes = self._translator.translate([r for one in own.values() for r in one], now)
            except RegistryUnavailableError as error:
                if self._outages.get(topic) != str(error):
                    _log.error("Re-keying waits, and loses nothing: %s.", error)
                self._outages[topic] = str(error)
                continue
            self._outages.pop(topic, None)
            found = iter(outcomes)
            for tp, records in own.items():
                self._copy(tp, [(record, next(found)) for record in records], step, now)
        self.misfits = self._translator.misfits(_LEAST_EVIDENCE)

    def _copy(
        self, tp: TopicPartition, read: list[tuple[ConsumerRecord, Outcome]], step: _Step, now: int
    ) -> None:
        due_times = iter(self._stamp(tp, [one for _, found in read for one in found.messages]))
        # While this topic was read directly, its dead letters and strays went out up to there.
        checked = self._committed.copying.checked.get(tp.topic, 0) * (tp.partition == self._number)
        copies, partitions = [], self._layout.partitions
        for record, outcome in read:
            if record.value is None and has_header(record, NUDGE_HEADER):
                continue
            sent_ms = received_ms(record.timestamp, now)
            made = [self._outgoing(one, record, sent_ms, due_times) for one in outcome.messages]
            for disliked in outcome.disliked if outcome.error else ():
                user, item = str(disliked.user), str(disliked.item)
                number = partition_of(user, partitions)
                made.append(block_of(self._copies.dislikes, number, user, item, sent_ms))
            step.unmapped += not made and not outcome.error
            if record.offset < checked:
                made = [one for one in made if one.partition in (None, self._number)]
            elif outcome.error:
                step.records.append(dead_letter(self._layout.topics, record, outcome.error))
                step.dead_letters += 1
            copies += made
        step.records += copies
        if tp.topic in self._layout.reshaped:
            step.misplaced += len(copies)
        else:
            step.mapped += len(copies)

    def _stamp(self, tp: TopicPartition, translated: list[Translated]) -> list[int]:
        """When each of the events among these messages is due."""
        events = [m for _, m, _ in translated if not isinstance(m, ItemUpdate | UserUpdate)]
        rows = np.zeros(len(events), EVENT)
        rows["ts"], rows["slate"] = [int(event.ts or 0) for event in events], 1
        self._lanes[tp].stamp(rows)
        slates = (len(e.items) if isinstance(e, Impression) and e.items else 1 for e in events)
        self._lanes[tp].note_copied(sum(slates))
        return list(rows["at"].tolist())

    def _outgoing(
        self, translated: Translated, record: ConsumerRecord, sent_ms: int, due_times: Iterator[int]
    ) -> Outgoing:
        section, message, value = translated
        topic = getattr(self._copies, section)
        if isinstance(message, ItemUpdate):
            return Outgoing(topic, str(message.item).encode(), value)
        user = str(message.user)
        number = partition_of(user, self._layout.partitions)
        if not isinstance(message, UserUpdate):
            return copy_of(topic, number, user, value, sent_ms, next(due_times))
        is_forget = record.topic == self._layout.topics.users and is_erasure(record)
        kept = None if message.attributes is None else value
        return copy_of(topic, number, user, kept, sent_ms, 0, *[FORGET_HEADER] * is_forget)
