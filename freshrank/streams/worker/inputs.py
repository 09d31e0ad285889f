"""One partition of the user-keyed topics: decoded, checked, and held until it can be merged."""

from collections.abc import Collection, Sequence

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.core.joining.merge import Merge
from freshrank.core.serving.queue import Cause, ScoringQueue
from freshrank.core.serving.serving_time import ServingTime
from freshrank.kernels.columns import concat, take
from freshrank.schema.decoding import Decoded, blocks_of, decode_events, received_ms
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, NO_EVENTS, PROFILE, Events, keys_of
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.partitioning import partition_of, partitions_of
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.kafka.upstream import UpstreamStalls
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.headers import BLOCK_HEADER, NUDGE_HEADER, has_header
from freshrank.streams.topics.layout import FORGET_HEADER, SENT_HEADER, Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.hidden_dislikes import HiddenDislikes
from freshrank.streams.worker.offsets import CommittedOffsets, kinds_by_topic

_MERGED = (CLICK, DISLIKE, IMPRESSION)
_MAX_REMEMBERED_DISLIKES = 2000


class Inputs:
    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        bookmark: CommittedOffsets,
        clock: int,
    ) -> None:
        self.merge = Merge(_MERGED, clock, settings.horizon, settings.settle.seconds)
        self.queue = ScoringQueue(bookmark.disliked, settings.list_lifetime.seconds)
        self.misplaced: str | None = None  # where the first record in a wrong partition stands
        self.stalls = UpstreamStalls(settings, "Lists go on; learning waits for any events.")
        self.missing: set[str] = set()  # topics that have been deleted
        self.hidden = HiddenDislikes()
        self._layout = layout
        self._number = number
        self._kinds = kinds_by_topic(layout.inputs)
        self._bookmark = bookmark
        self._next = dict(bookmark.applied)
        self._has_ended: set[int] = set()
        self._lagging: set[int] = set()
        self._profiles: list[Events] = []
        self._letters: list[Outgoing] = []
        self._dislike_ms = 0
        self._time = ServingTime(bookmark.anchor, clock, now_ms())

    @property
    def knows_dislikes(self) -> bool:
        """After a handover, the end of the router's topic is not yet the end of the dislikes."""
        awaited = self._bookmark.dislike_ms if self._layout.routed else 0
        has_come = not awaited or max(self._dislike_ms, self.merge.clock) >= awaited
        return DISLIKE in self._has_ended and has_come

    @property
    def is_behind(self) -> bool:
        return bool(self._lagging) or any(map(self.merge.is_full, _MERGED))

    @property
    def can_read_on(self) -> bool:
        """Whether a backlog is coming in that there is still room for."""
        return any(kind == PROFILE or not self.merge.is_full(kind) for kind in self._lagging)

    def serving_ms(self) -> int:
        """The time of an impression shown now. In a backlog, nothing later is known in full."""
        return self.merge.clock if self.is_behind else self._time.now_ms(now_ms())

    def wanted(self) -> dict[TopicPartition, int]:
        """Attributes are read to their end before any event is."""
        return {
            TopicPartition(topic, self._number): self._next[kind]
            for topic, kind in self._kinds.items()
            if topic not in self.missing
            and (kind == PROFILE or (PROFILE in self._has_ended and not self.merge.is_full(kind)))
        }

    def go_on_without(self, topics: Collection[str], now: float) -> None:
        """These are missing as of `now`, which is as good as a fetch that finds their end."""
        self.missing.update(topics)
        self.stalls.note_missing(topics)
        for kind in map(self._kinds.__getitem__, topics):
            self._has_ended.add(kind)
            self._lagging.discard(kind)
            if kind != PROFILE:
                self.merge.add(kind, NO_EVENTS, at_end=True, now=now)

    def read(self, topic: str, fetched: Slice, now: float) -> None:
        kind = self._kinds[topic]
        if fetched.start != self._next[kind] or topic in self.missing:
            return  # fetched for an earlier life of this partition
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
        if kind == DISLIKE:
            self.hidden.drop_before(fetched.end)
        if fetched.at_end or fetched.behind_open_transaction:
            self._has_ended.add(kind)
            self._lagging.discard(kind)
        elif fetched.records:
            self._lagging.add(kind)
        if kind != PROFILE:
            self.merge.add(kind, events, at_end=fetched.at_end, now=now)
            if received:
                self._time.note(self.merge.newest(), received[-1])

    def note_hidden(self, dislikes: Sequence[ConsumerRecord]) -> None:
        users = self.hidden.add(dislikes)
        if not self._layout.routed:  # the partition that it belongs in makes a stray's list
            users = [u for u in users if partition_of(u, self._layout.partitions) == self._number]
        self.queue.note_feedback(DISLIKE, users, [now_ms()] * len(users))

    def unapplied(self, users: Sequence[str]) -> Events:
        """What is known of these users that their records do not yet reflect."""
        keys = keys_of(users)
        waiting, hidden = self.merge.waiting_from(keys), self.hidden.of(keys)
        return concat([waiting, hidden]) if len(hidden.rows) else waiting

    def release(self) -> tuple[Events, list[Outgoing]]:
        """The events that can be applied now, and the dead letters found since the last call."""
        events = concat([NO_EVENTS, *self._profiles, self.merge.release()])
        letters, self._letters, self._profiles = self._letters, [], []
        return events, letters

    def pop_forgotten(self) -> list[str]:
        """The users to erase now: nothing that they did before the request can bring them back."""
        forgetting = self._bookmark.forgetting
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

    def bookmark(self) -> CommittedOffsets:
        """Where the inputs stand once all that was released has been applied."""
        bookmark = self._bookmark
        for kind, offset in self._next.items():
            waiting = None if kind == PROFILE else self.merge.first_waiting_offset(kind)
            bookmark.applied[kind] = offset if waiting is None else waiting
            bookmark.checked[kind] = max(offset, bookmark.checked.get(kind, 0))
        if not self._layout.routed:
            is_waiting = self.merge.first_waiting_offset(DISLIKE) is not None
            bookmark.dislike_ms = self._dislike_ms if is_waiting else 0
        bookmark.disliked = self.queue.last(Cause.DISLIKED, _MAX_REMEMBERED_DISLIKES)
        return bookmark

    def _decode(
        self, kind: int, records: list[ConsumerRecord]
    ) -> tuple[Decoded[ConsumerRecord], int | None]:
        """Stops short of an event in the wrong partition, and returns its offset too. Here it
        would never meet its impression or its feedback."""
        decoded = _decoded(kind, records)
        if self._layout.routed:
            return decoded, None
        users = list(map(str.encode, decoded.events.user_names))
        strays = np.flatnonzero(partitions_of(users, self._layout.partitions) != self._number)
        if not len(strays):
            return decoded, None
        stop = int(decoded.events.rows["offset"][strays[0]])
        return _decoded(kind, [one for one in records if one.offset < stop]), stop

    def _take_in(self, kind: int, decoded: Decoded[ConsumerRecord], now: float) -> None:
        """Everything but the merge."""
        (events, accepted, refused, received), bookmark = decoded, self._bookmark
        for record, reason in refused:
            is_new = record.offset >= bookmark.checked.get(kind, 0)
            if is_new and not has_header(record, BLOCK_HEADER):
                bookmark.dead_letters += 1
                self._letters.append(dead_letter(self._layout.topics, record, reason))
        users = events.user_names.tolist()
        if kind == IMPRESSION:
            self.queue.note_shown(users, now)
        elif kind == PROFILE:
            self._profiles.append(events)
            for user, record in zip(users, accepted, strict=True):
                if record.value is None and has_header(record, FORGET_HEADER):
                    if not bookmark.forgetting:
                        bookmark.forgetting_from = record.offset
                    bookmark.forgetting[user] = now_ms()
        else:
            self.queue.note_feedback(kind, users, _sent_ms(accepted, received))
        if kind == DISLIKE and len(times := events.rows["ts"][events.rows["kind"] == DISLIKE]):
            newest = self._dislike_ms if self._layout.routed else 0
            self._dislike_ms = max(newest, int(times[-1]))


def _decoded(kind: int, records: list[ConsumerRecord]) -> Decoded[ConsumerRecord]:
    """A refused dislike that can block its item is among the accepted as well."""
    if kind == PROFILE:
        records = [one for one in records if one.value or not has_header(one, NUDGE_HEADER)]
    now = now_ms()
    decoded = decode_events(kind, records, now)
    if kind != DISLIKE or not decoded.refused:
        return decoded
    events = concat([decoded.events, blocks_of(record for record, _ in decoded.refused)])
    events = take(events, np.argsort(events.rows["offset"]))
    offsets = set(events.rows["offset"].tolist())
    accepted = [record for record in records if record.offset in offsets]
    received = [received_ms(record.timestamp, now) for record in accepted]
    return Decoded(events, accepted, decoded.refused, received)


def _sent_ms(records: Sequence[ConsumerRecord], stamps: list[int]) -> list[int]:
    """When each entered Kafka, which for the router's copies is in a header."""
    return [
        int.from_bytes(first[:8])
        if record.headers and (first := dict(record.headers).get(SENT_HEADER))
        else received
        for record, received in zip(records, stamps, strict=True)
    ]
