"""One partition of the user-keyed topics: decoded, checked, and held until it can be merged."""

import msgspec
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.columns import concat
from freshrank.config import Settings
from freshrank.core.merge import Merge
from freshrank.core.queue import ScoringQueue
from freshrank.decoding import BadRecordError, EventBuilder, decode_event
from freshrank.events import CLICK, DISLIKE, IMPRESSION, NO_EVENTS, PROFILE, Events, keys_of
from freshrank.streams.control import now_ms
from freshrank.streams.dead_letters import dead_letter
from freshrank.streams.fetching import Slice
from freshrank.streams.topics import FORGET_HEADER, Layout, Topics, partition_of
from freshrank.streams.transactions import Outgoing

_MERGED = (CLICK, DISLIKE, IMPRESSION)
_MAX_REMEMBERED_DISLIKES = 2000


def kinds_by_topic(topics: Topics) -> dict[str, int]:
    return {
        topics.impressions: IMPRESSION,
        topics.clicks: CLICK,
        topics.dislikes: DISLIKE,
        topics.users: PROFILE,
    }


class Bookmark(msgspec.Struct):
    """Committed with the state. Offsets are by kind of event."""

    format: int
    applied: dict[int, int] = {}  # the first record whose events the state does not reflect
    checked: dict[int, int] = {}  # the first that has not had its chance to be a dead letter
    dead_letters: int = 0
    expired: int = 0  # offsets that retention removed before they were read
    disliked: list[str] = []  # users whose published list may still hold a disliked item
    forgetting: dict[str, int] = {}  # users to erase, and when that was asked


class Inputs:
    def __init__(
        self, settings: Settings, layout: Layout, number: int, bookmark: Bookmark, clock: int
    ) -> None:
        self.merge = Merge(_MERGED, clock, settings.horizon, settings.settle.seconds)
        self.queue = ScoringQueue(bookmark.disliked, settings.list_lifetime.seconds)
        self._layout = layout
        self._number = number
        self._kinds = kinds_by_topic(layout.topics)
        self._bookmark = bookmark
        self._next = dict(bookmark.applied)
        self._has_ended: set[int] = set()
        self._lagging: set[int] = set()
        self._profiles: list[Events] = []
        self._letters: list[Outgoing] = []

    @property
    def knows_dislikes(self) -> bool:
        return DISLIKE in self._has_ended

    @property
    def is_behind(self) -> bool:
        return bool(self._lagging) or any(map(self.merge.is_full, _MERGED))

    def wanted(self) -> dict[TopicPartition, int]:
        """Attributes are read to their end before any event is."""
        return {
            TopicPartition(topic, self._number): self._next[kind]
            for topic, kind in self._kinds.items()
            if kind == PROFILE or (PROFILE in self._has_ended and not self.merge.is_full(kind))
        }

    def read(self, topic: str, fetched: Slice, now: float) -> None:
        kind = self._kinds[topic]
        if fetched.start != self._next[kind]:
            return  # fetched for an earlier life of this partition
        self._next[kind] = fetched.end
        if fetched.at_end:
            self._has_ended.add(kind)
            self._lagging.discard(kind)
        elif fetched.records:
            self._lagging.add(kind)
        sent_ms: dict[str, int] = {}
        events = self._decode(kind, fetched.records, sent_ms)
        if kind != PROFILE:
            self.merge.add(kind, events, at_end=fetched.at_end, now=now)
            self.queue.note(kind, events, now, sent_ms)
        elif fetched.records:
            self._profiles.append(events)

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

    def bookmark(self) -> Bookmark:
        """Where the inputs stand once all that was released has been applied."""
        bookmark = self._bookmark
        for kind, offset in self._next.items():
            waiting = None if kind == PROFILE else self.merge.first_waiting_offset(kind)
            bookmark.applied[kind] = offset if waiting is None else waiting
            bookmark.checked[kind] = max(offset, bookmark.checked.get(kind, 0))
        bookmark.disliked = list(self.queue.disliked)[-_MAX_REMEMBERED_DISLIKES:]
        return bookmark

    def _decode(self, kind: int, records: list[ConsumerRecord], sent_ms: dict[str, int]) -> Events:
        builder, now = EventBuilder(kind), now_ms()
        for record in records:
            try:
                event = decode_event(kind, record.key, record.value)
                self._check_partition(str(event.user))
                stamp = record.timestamp
                stamp = min(stamp, now) if stamp and stamp > 0 else now
                builder.add(event, record.offset, stamp)
                if kind in (CLICK, DISLIKE):
                    sent_ms.setdefault(str(event.user), stamp)
                if (
                    kind == PROFILE
                    and record.value is None
                    and FORGET_HEADER in dict(record.headers)
                ):
                    self._bookmark.forgetting[str(event.user)] = now
            except BadRecordError as reason:
                if record.offset >= self._bookmark.checked.get(kind, 0):
                    self._bookmark.dead_letters += 1
                    self._letters.append(dead_letter(self._layout.topics, record, reason))
        return builder.build()

    def _check_partition(self, user: str) -> None:
        """An event in the wrong partition would never meet its impression or its feedback."""
        if (home := partition_of(user, self._layout.partitions)) != self._number:
            raise BadRecordError(
                f"this user belongs in partition {home}; key each record by its user, and "
                "partition with murmur2 (in librdkafka: partitioner=murmur2_random)"
            )
