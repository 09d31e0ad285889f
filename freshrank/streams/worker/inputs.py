"""One partition of the user-keyed topics: decoded, checked, and held until it can be merged."""

import math
from collections.abc import Collection, Container, Sequence
from functools import partial
from itertools import compress

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.core.fit.lookalikes import SAMPLE
from freshrank.core.fit.meter import RecentValues
from freshrank.core.joining.merge import Merge
from freshrank.core.serving.queue import Cause, ScoringQueue
from freshrank.core.serving.serving_time import ServingTime
from freshrank.kernels.columns import concat, take
from freshrank.schema.event_batches import Decoded
from freshrank.schema.events import (
    ACTION,
    BLOCK,
    CLICK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
    keys_of,
)
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.kafka.upstream import UpstreamStalls
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.headers import has_header
from freshrank.streams.topics.layout import FORGET_HEADER, Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.hidden_dislikes import HiddenDislikes
from freshrank.streams.worker.input_records import decode_records, times_sent_ms
from freshrank.streams.worker.judged_actions import JudgedActions
from freshrank.streams.worker.offsets import CommittedOffsets, DislikeTimes, worker_inputs

_MERGED = (CLICK, DISLIKE, IMPRESSION, ACTION)
_MAX_REMEMBERED_DISLIKES = 2000
_IDLE_AFTER_S = 60  # with no kind declared, `actions` holds nothing back once it is silent so long

Peeked = dict[int, list[ConsumerRecord]]  # by the kind of their topic


class Inputs:
    """What a worker has read of one partition and not yet applied, and whose lists that asks for.

    While `actions` has a backlog, reading alternates with searching ahead in it for dislikes.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        clock: int,
    ) -> None:
        self._kinds = worker_inputs(layout)
        self._merged = [kind for kind in _MERGED if kind in self._kinds.values()]
        self.merge = Merge(self._merged, clock, settings.horizon, settings.settle.seconds, now_ms)
        self.queue = ScoringQueue(committed.disliked)
        self.misplaced: str | None = None  # where the first record in a wrong partition stands
        self.stalls = UpstreamStalls(settings, "Lists go on; learning waits for any events.")
        self.values = RecentValues(settings.declared)
        self.missing: set[str] = set()  # topics that have been deleted
        self._settings, self._heads = settings, settings.heads
        self._layout = layout
        self._number = number
        self._committed = committed
        self._next = {kind: committed.applied.get(kind, 0) for kind in self._kinds.values()}
        self._hidden = {
            kind: HiddenDislikes(kind, offset)
            for kind, offset in self._next.items()
            if kind in (DISLIKE, ACTION)
        }
        self._judged = JudgedActions(committed, self._heads)
        self._has_ended: set[int] = set()
        self._lagging: set[int] = set()
        self._profiles: list[Events] = []
        self._letters: list[Outgoing] = []
        self._dislikes = DislikeTimes()
        self._idle_after = -math.inf  # of `actions`
        self._time = ServingTime(committed.anchor, clock, now_ms())
        is_expected = settings.feedback and not settings.mapping.yields_actions
        has_come = ACTION not in self._next and committed.applied.get(ACTION)
        if layout.unread and (is_expected or has_come):
            self.stalls.lasting.append(layout.why_unread)

    @property
    def knows_dislikes(self) -> bool:
        """After a handover, the end of the router's topic is not yet the end of the dislikes."""
        awaited = self._committed.dislike_ms if self._layout.routed else 0
        has_come = not awaited or max(self._dislikes.newest_ms, self.merge.clock) >= awaited
        return self._hidden.keys() <= self._has_ended and has_come

    @property
    def is_behind(self) -> bool:
        return bool(self._lagging) or any(map(self.merge.is_full, self._merged))

    @property
    def can_read_on(self) -> bool:
        """Whether a backlog is coming in that there is still room for."""
        return any(kind == PROFILE or not self.merge.is_full(kind) for kind in self._lagging)

    def serving_ms(self) -> int:
        """The time of an impression shown now. In a backlog, nothing later is known in full."""
        return self.merge.clock if self.is_behind else self._time.now_ms(now_ms())

    def wanted(self) -> dict[TopicPartition, int]:
        """Attributes are read to their end before any event is."""
        wanted = {}
        for topic, kind in self._kinds.items():
            if topic in self.missing or (kind != PROFILE and PROFILE not in self._has_ended):
                continue
            if self._searches(kind):
                wanted[TopicPartition(topic, self._number)] = self._hidden[kind].next
            elif kind == PROFILE or not self.merge.is_full(kind):
                wanted[TopicPartition(topic, self._number)] = self._next[kind]
        return wanted

    def go_on_without(self, topics: Collection[str], now: float) -> None:
        """These are missing as of `now`, which is as good as a fetch that finds their end."""
        self.missing.update(topics)
        self.stalls.note_missing(topics)
        for kind in map(self._kinds.__getitem__, topics):
            self._has_ended.add(kind)
            self._lagging.discard(kind)
            if kind != PROFILE:
                self._merge(kind, NO_EVENTS, at_end=True, now=now)

    def read(self, topic: str, fetched: Slice, now: float) -> None:
        kind = self._kinds.get(topic)
        if kind is None or topic in self.missing:
            return
        if self._searches(kind):
            if fetched.start == self._hidden[kind].next:
                self._search(fetched, now)
        elif fetched.start == self._next[kind]:  # or it was for an earlier life of this partition
            self._read(topic, kind, fetched, now)

    async def peek_behind_transactions(self) -> Peeked:
        """The next records wherever an open transaction may hide dislikes."""
        peeked = {}
        for topic, kind in self._kinds.items():
            partition = TopicPartition(topic, self._number)
            is_held_up = kind in self._hidden and self.stalls.is_behind_transaction(partition)
            if is_held_up and (records := await self._hidden[kind].peek(self._settings, partition)):
                peeked[kind] = records
        return peeked

    def note_hidden(self, peeked: Peeked) -> None:
        for kind, records in peeked.items():
            self._queue_hidden(self._hidden[kind].add(records, records[-1].offset + 1))

    def unapplied(self, users: Sequence[str]) -> Events:
        """What is known of these users that their records do not yet reflect."""
        keys = keys_of(users)
        parts = [
            take(one, np.flatnonzero(np.isin(one.rows["user"], keys))) for one in self._profiles
        ]
        parts += self.merge.waiting_from(keys), *(one.of(keys) for one in self._hidden.values())
        return concat([one for one in parts if len(one.rows)] or [NO_EVENTS])

    def release(self) -> tuple[Events, list[Outgoing]]:
        """The events that can be applied now, and the dead letters found since the last call."""
        events = concat([NO_EVENTS, *self._profiles, self.merge.release()])
        letters, self._letters, self._profiles = self._letters, [], []
        return events, letters

    def pop_forgotten(self) -> list[str]:
        """The users to erase now: nothing that they did before the request can bring them back."""
        forgetting = self._committed.forgetting
        is_read = len(self._has_ended) == len(self._kinds) and not self.is_behind
        due = [
            user
            for user, asked_ms in forgetting.items()
            if self.merge.clock >= asked_ms
            or (is_read and not len(self.merge.waiting_from(keys_of([user])).rows))
        ]
        for user in due:
            del forgetting[user]
        self.queue.drop(due)
        return due

    def offsets(self) -> CommittedOffsets:
        """Where the inputs stand once all that was released has been applied."""
        committed = self._committed
        for kind, offset in self._next.items():
            waiting = None if kind == PROFILE else self.merge.first_waiting_offset(kind)
            committed.applied[kind] = offset if waiting is None else waiting
            committed.checked[kind] = max(offset, committed.checked.get(kind, 0))
        if ACTION in self._next:
            committed.judged = self._judged.to_commit(committed.applied[ACTION], self._next[ACTION])
        if not self._layout.routed:
            committed.dislike_ms = self._dislikes.unapplied_ms(committed.applied)
        committed.disliked = self.queue.last(Cause.DISLIKED, _MAX_REMEMBERED_DISLIKES)
        return committed

    def _read(self, topic: str, kind: int, fetched: Slice, now: float) -> None:
        self.stalls.note((topic, self._number), fetched, now)
        events, received = NO_EVENTS, list[int]()
        if fetched.records:
            decoded, stop = self._decode(kind, fetched.records)
            self._take_in(kind, decoded, now)
            events, received = decoded.events, decoded.received_ms
            if stop is not None:
                self.misplaced = f"{topic} partition {self._number} offset {stop}"
                fetched = fetched._replace(end=stop, at_end=False, behind_open_transaction=False)
        self._next[kind] = fetched.end
        if kind in self._hidden:
            self._hidden[kind].drop_before(fetched.end)
        if fetched.at_end or fetched.behind_open_transaction:
            self._has_ended.add(kind)
            self._lagging.discard(kind)
        elif fetched.records:
            self._lagging.add(kind)
            if kind == ACTION:
                self._hidden[kind].note_lag(len(fetched.records), now)
        if kind != PROFILE:
            self._merge(kind, events, at_end=fetched.at_end, now=now)
            if received:
                self._time.note(self.merge.newest(), received[-1])

    def _merge(self, kind: int, events: Events, *, at_end: bool, now: float) -> None:
        if kind == ACTION and len(events.rows):
            self._idle_after = now + _IDLE_AFTER_S
        is_idle = kind == ACTION and not self._settings.feedback and now >= self._idle_after
        self.merge.add(kind, events, at_end=at_end, now=now, is_idle=is_idle)

    def _searches(self, kind: int) -> bool:
        """Whether this topic's next fetch looks ahead for dislikes."""
        if kind != ACTION or self._hidden[kind].is_full:
            return False
        return self._hidden[kind].is_searching or self.merge.is_full(kind)

    def _search(self, fetched: Slice, now: float) -> None:
        self._queue_hidden(self._hidden[ACTION].add(fetched.records, fetched.end))
        if fetched.at_end or fetched.behind_open_transaction:
            self._has_ended.add(ACTION)
            self._hidden[ACTION].end_search(now)

    def _queue_hidden(self, users: list[str]) -> None:
        if not self._layout.routed:  # the partition that it belongs in makes a stray's list
            users = [u for u in users if partition_of(u, self._layout.partitions) == self._number]
        self.queue.note_feedback(DISLIKE, users, [now_ms()] * len(users))

    def _decode(
        self, kind: int, records: list[ConsumerRecord]
    ) -> tuple[Decoded[ConsumerRecord], int | None]:
        """Stops short of an event in the wrong partition, and returns its offset too. Here it
        would never meet its impression or its feedback. Only new dead letters are `refused`."""
        now, checked = now_ms(), self._committed.checked.get(kind, 0)
        lettered: Container[int] = range(checked)
        if kind == ACTION:
            records, lettered = self._judged.sift(records, now)
        decode = partial(
            decode_records,
            kind,
            heads=self._heads,
            now_ms=now,
            lettered=lettered,
            declared=self._settings.declared,
        )
        decoded = decode(records)
        if self._layout.routed:
            return decoded, None
        users = list(map(str.encode, decoded.events.user_names))
        strays = np.flatnonzero(partitions_of(users, self._layout.partitions) != self._number)
        if not len(strays):
            return decoded, None
        stop = int(decoded.events.rows["offset"][strays[0]])
        return decode([one for one in records if one.offset < stop]), stop

    def _take_in(self, kind: int, decoded: Decoded[ConsumerRecord], now: float) -> None:
        """Everything but the merge."""
        (events, accepted, refused, received), committed = decoded, self._committed
        for record, reason in refused:
            committed.dead_letters += 1
            self._letters.append(dead_letter(self._layout.topics, record, reason))
        users = events.user_names.tolist()
        if kind == IMPRESSION:
            self.queue.note_shown(users, now)
            for record in accepted[-SAMPLE:]:
                self.values.add("context", record.offset, record.value)
        elif kind == PROFILE:
            self._profiles.append(events)
            for user, record in zip(users, accepted, strict=True):
                self.values.add("user", user, record.value)
                if record.value is None and has_header(record, FORGET_HEADER):
                    if not committed.forgetting:
                        committed.forgetting_from = record.offset
                    committed.forgetting[user] = now_ms()
        else:
            self._note_feedback(kind, events, times_sent_ms(accepted, received))

    def _note_feedback(self, source: int, events: Events, sent_ms: list[int]) -> None:
        """A dislike, or the undo of one, is urgent whichever topic it came on."""
        rows = events.rows
        kinds = np.where(rows["kind"] == BLOCK, DISLIKE, rows["kind"])
        for kind in DISLIKE, CLICK, ACTION:
            if (chosen := kinds == kind).any():
                users = events.user_names[chosen].tolist()
                self.queue.note_feedback(kind, users, list(compress(sent_ms, chosen)))
        self._dislikes.note(source, rows)
