"""One partition of the user-keyed topics: decoded, checked, and held until it can be merged."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.core.joining.merge import Merge
from freshrank.core.serving.queue import Cause
from freshrank.core.serving.serving_time import ServingTime
from freshrank.kernels.columns import concat, take
from freshrank.schema.events import (
    ACTION,
    BEGINNING,
    CLICK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
)
from freshrank.schema.keys import keys_of
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.kafka.upstream import UpstreamStalls
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Frontier, now_ms
from freshrank.streams.worker.hidden_dislikes import HiddenDislikes
from freshrank.streams.worker.input_records import InputRecords
from freshrank.streams.worker.offsets import COPY, CommittedOffsets, is_copy, kind_of, worker_inputs
from freshrank.streams.worker.rekeying.arrivals import Arrivals
from freshrank.streams.worker.rekeying.frontiers import Frontiers
from freshrank.streams.worker.rekeying.lanes import Lane, frontier_of

_MERGED = (CLICK, DISLIKE, IMPRESSION, ACTION)
_MAX_REMEMBERED_DISLIKES = 2000
_IDLE_AFTER_S = 60  # with no kind declared, `actions` holds nothing back once it is silent so long

Peeked = dict[int, list[ConsumerRecord]]  # by input


class Inputs:
    """What a worker has read of one partition and not yet applied, and whose lists that asks for.

    Its inputs are the native topics and any `rekeyed-*` ones, each under its number, its `source`.
    While `actions` has a backlog, reading alternates with searching ahead in it for dislikes.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        clock: int,
        frontiers: Frontiers | None = None,
    ) -> None:
        self._sources = worker_inputs(layout)
        numbers = {*self._sources.values()}
        self._merged = [s for kind in _MERGED for s in (kind, COPY + kind) if s in numbers]
        self._profile_sources = [s for s in (COPY + PROFILE, PROFILE) if s in numbers]
        copies, settle_s = [*filter(is_copy, self._merged)], settings.settle.seconds
        self.merge = Merge(self._merged, clock, settings.horizon, settle_s, now_ms, copies)
        self.frontiers = frontiers = frontiers or Frontiers(settings, layout)
        self._arrivals = Arrivals(
            settings, layout, number, committed.copying, self.merge, frontiers
        )
        with_strays = {*self._merged} - {*copies} if layout.has_copies else ()
        self._lanes = {kind: Lane(clock, settings.horizon) for kind in with_strays}
        self._records = InputRecords(
            settings, layout, number, committed, self._arrivals, self._lanes
        )
        self.queue, self.values = self._records.queue, self._records.values
        self.misplaced: str | None = None  # where a stray stands, if there is nowhere to copy it
        self.stalls = UpstreamStalls(settings, "Lists go on; learning waits for any events.")
        self.missing: set[str] = set()  # topics that have been deleted
        self._settings, self._layout, self._number = settings, layout, number
        self._committed = committed
        self._next = {source: committed.applied.get(source, 0) for source in self._sources.values()}
        self._hidden = {
            source: HiddenDislikes(kind_of(source), offset)
            for source, offset in self._next.items()
            if kind_of(source) in (DISLIKE, ACTION)
        }
        self._has_ended: set[int] = set()
        self._lagging: set[int] = set()
        self._profiles: list[Events] = []
        self._idle_after = -math.inf  # of `actions`
        self._time = ServingTime(committed.anchor, clock, now_ms())
        is_expected = settings.feedback and not settings.mapping.yields_actions
        has_come = any(committed.copying.offsets.get(layout.topics.actions, {}).values())
        if layout.unread and (is_expected or has_come):
            self.stalls.lasting.append(layout.why_unread)

    @property
    def knows_dislikes(self) -> bool:
        return self._hidden.keys() <= self._has_ended

    @property
    def has_strays(self) -> bool:
        """Whether the next `release` will give copies."""
        return self._records.has_strays

    @property
    def is_behind(self) -> bool:
        return bool(self._lagging) or any(map(self.merge.is_full, self._merged))

    @property
    def can_read_on(self) -> bool:
        """Whether a backlog is coming in that there is still room for."""
        return not all(map(self._is_full, self._lagging))

    def serving_ms(self) -> int:
        """The time of an impression shown now. In a backlog, nothing later is known in full."""
        return self.merge.clock if self.is_behind else self._time.now_ms(now_ms())

    def wanted(self) -> dict[TopicPartition, int]:
        """Attributes are read to their end before any event is, and their older copies first."""
        unread = [source for source in self._profile_sources if source not in self._has_ended]
        wanted = {}
        for topic, source in self._sources.items():
            is_early = bool(unread) and source not in (unread[0], COPY + PROFILE)
            if is_early or topic in self.missing:
                continue
            if self._searches(source):
                wanted[TopicPartition(topic, self._number)] = self._hidden[source].next
            elif not self._is_full(source):
                wanted[TopicPartition(topic, self._number)] = self._next[source]
        return wanted

    def go_on_without(self, topics: Collection[str], now: float) -> None:
        """These are missing as of `now`, which is as good as a fetch that finds their end."""
        self.missing.update(topics)
        self.stalls.note_missing(topics)
        for source in map(self._sources.__getitem__, topics):
            self._has_ended.add(source)
            self._lagging.discard(source)
            self._lanes.pop(source, None)
            self._arrivals.go_on_without(source)
            if source in self._merged:
                self._merge(source, NO_EVENTS, at_end=True, now=now)

    def read(self, topic: str, fetched: Slice, now: float) -> None:
        source = self._sources.get(topic)
        if source is None or topic in self.missing:
            return
        if self._searches(source):
            if fetched.start == self._hidden[source].next:
                self._search(source, fetched, now)
        elif fetched.start == self._next[source]:  # or it was for an earlier life of this partition
            self._read(topic, source, fetched, now)

    async def peek_behind_transactions(self) -> Peeked:
        """The next records wherever an open transaction may hide dislikes."""
        peeked = {}
        for topic, source in self._sources.items():
            partition, hidden = TopicPartition(topic, self._number), self._hidden.get(source)
            is_held_up = self.stalls.is_behind_transaction(partition)
            if hidden and is_held_up and (records := await hidden.peek(self._settings, partition)):
                peeked[source] = records
        return peeked

    def note_hidden(self, peeked: Peeked) -> None:
        for source, records in peeked.items():
            self._queue_hidden(self._hidden[source].add(records, records[-1].offset + 1))

    def unapplied(self, users: Sequence[str]) -> Events:
        """What is known of these users that their records do not yet reflect."""
        keys = keys_of(users)
        parts = [
            take(one, np.flatnonzero(np.isin(one.rows["user"], keys))) for one in self._profiles
        ]
        parts += self.merge.waiting_from(keys), *(one.of(keys) for one in self._hidden.values())
        return concat([one for one in parts if len(one.rows)] or [NO_EVENTS])

    def release(self, *, merged: bool = True) -> tuple[Events, list[Outgoing]]:
        """The attributes and the `merged` events that can be applied now, and the dead letters and
        strays found since the last call."""
        events = concat([NO_EVENTS, *self._profiles, self.merge.release() if merged else NO_EVENTS])
        self._profiles = []
        return events, self._records.take_outgoing()

    def frontier(self) -> Frontier | None:
        """How far its strays have been released, if it has anywhere to copy them."""
        if not self._layout.has_copies:
            return None
        waits = self._arrivals.are_expected and self.merge.waiting()
        return frontier_of(self._lanes.values(), self.merge.clock if waits else None)

    def stall_sentences(self) -> list[str]:
        return self.stalls.sentences() + self._arrivals.stalls()

    def pop_forgotten(self) -> list[str]:
        """The users to erase now: nothing that they did before the request can bring them back."""
        forgetting = self._committed.forgetting
        is_read = len(self._has_ended) == len(self._sources) and not self.is_behind

        def is_due(user: str, asked_ms: int) -> bool:
            times, clock = self.merge.waiting_from(keys_of([user])).rows["at"], self.merge.clock
            # A commit that does not join leaves even those that the clock has passed.
            return bool((times > clock).all()) if clock >= asked_ms else is_read and not len(times)

        due = [
            user
            for user, asked_ms in forgetting.items()
            if self._arrivals.are_complete(asked_ms) and is_due(user, asked_ms)
        ]
        for user in due:
            del forgetting[user]
        self.queue.drop(due)
        return due

    def offsets(self) -> CommittedOffsets:
        """Where the inputs stand once all that was released has been applied."""
        committed = self._committed
        for source, offset in self._next.items():
            waiting = self.merge.first_waiting_offset(source) if source in self._merged else None
            committed.applied[source] = offset if waiting is None else waiting
            committed.checked[source] = max(offset, committed.checked.get(source, 0))
        self._arrivals.note_applied(self._next)
        if ACTION in self._next:
            applied, read = committed.applied[ACTION], self._next[ACTION]
            committed.judged = self._records.judged.to_commit(applied, read)
        committed.disliked = self.queue.last(Cause.DISLIKED, _MAX_REMEMBERED_DISLIKES)
        return committed

    def _read(self, topic: str, source: int, fetched: Slice, now: float) -> None:
        self.stalls.note((topic, self._number), fetched, now)
        events, received = NO_EVENTS, list[int]()
        if fetched.records:
            (events, _, _, received), stop = self._records.sort(source, fetched.records, now)
            if kind_of(source) == PROFILE:
                self._profiles.append(events)
            if stop is not None:
                self.misplaced = f"{topic} partition {self._number} offset {stop}"
                fetched = fetched._replace(end=stop, at_end=False, behind_open_transaction=False)
        self._next[source] = fetched.end
        if hidden := self._hidden.get(source):
            hidden.drop_before(fetched.end)
        if fetched.at_end or fetched.behind_open_transaction:
            self._has_ended.add(source)
            self._lagging.discard(source)
        elif fetched.records:
            self._lagging.add(source)
            if hidden and kind_of(source) == ACTION:
                hidden.note_lag(len(fetched.records), now)
        if source not in self._merged:
            return
        if is_copy(source):
            if self._arrivals.are_expected or self._committed.forgetting:
                self._arrivals.note_read(source, self._next)
            self._arrivals.merge(source, events, fetched, now)
        else:
            self._merge(source, events, at_end=fetched.at_end, now=now)
        if lane := self._lanes.get(source):
            is_held_up = self.stalls.is_behind_transaction((topic, self._number))
            lane.note_fetch(fetched, now, is_held_up=is_held_up, is_paused=self._is_full(source))
        if received:
            self._time.note(self.merge.newest(), received[-1])

    def _merge(self, source: int, events: Events, *, at_end: bool, now: float) -> None:
        if source == ACTION and len(events.rows):
            self._idle_after = now + _IDLE_AFTER_S
        is_idle = source == ACTION and not self._settings.feedback and now >= self._idle_after
        lane = self._lanes.get(source)  # its strays show how far it has come, too
        through = lane.time if lane and self._arrivals.are_expected else BEGINNING
        at_end &= not (lane and lane.is_full(self.frontiers.pace))
        self.merge.add(source, events, at_end=at_end, now=now, is_idle=is_idle, through=through)

    def _is_full(self, source: int) -> bool:
        if (lane := self._lanes.get(source)) and lane.is_full(self.frontiers.pace):
            return True
        return source in self._merged and self.merge.is_full(source)

    def _searches(self, source: int) -> bool:
        """Whether this topic's next fetch looks ahead for dislikes."""
        if kind_of(source) != ACTION or self._hidden[source].is_full:
            return False
        return self._hidden[source].is_searching or self.merge.is_full(source)

    def _search(self, source: int, fetched: Slice, now: float) -> None:
        self._queue_hidden(self._hidden[source].add(fetched.records, fetched.end))
        if fetched.at_end or fetched.behind_open_transaction:
            self._has_ended.add(source)
            self._hidden[source].end_search(now)

    def _queue_hidden(self, users: list[str]) -> None:
        """The partition that it belongs in makes a stray's list."""
        users = [u for u in users if partition_of(u, self._layout.partitions) == self._number]
        self.queue.note_feedback(DISLIKE, users, [now_ms()] * len(users))
