"""Interleaves the partitions of the sources by event time, without delaying live traffic."""

import heapq
from collections import deque
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Generic, NamedTuple, TypeVar

from freshrank.schema.events import BEGINNING

MAX_WAITING = 200_000  # records of all partitions together
_LIVE_MS = 60_000  # an event older than this is part of a log that is being sent again

Partition = TypeVar("Partition", bound=Hashable)
Payload = TypeVar("Payload")


class Entry(NamedTuple, Generic[Payload]):
    """A source's record that waits to be released, with all that it will become."""

    ts: int  # BEGINNING for what has no time, and so waits for nothing
    offset: int
    read_ms: int
    payload: Payload


@dataclass
class _Lane(Generic[Payload]):
    entries: deque[Entry[Payload]] = field(default_factory=deque)
    at_end: bool = False


class Ordering(Generic[Partition, Payload]):
    """An event-time merge of the sources' partitions.

    Each partition keeps its own order. One that has more to give holds back all the others.
    """

    def __init__(
        self, partitions: Iterable[Partition], clock: int, horizon_ms: int, settle_ms: int
    ) -> None:
        self.clock = clock  # the latest time released
        self._lanes: dict[Partition, _Lane[Payload]] = {
            partition: _Lane() for partition in partitions
        }
        self._room = max(MAX_WAITING // len(self._lanes), 1000)
        self._horizon_ms = horizon_ms
        self._settle_ms = settle_ms

    def add(self, partition: Partition, entries: Iterable[Entry[Payload]], *, at_end: bool) -> None:
        """Note one fetch, even an empty one."""
        self._lanes[partition].entries.extend(entries)
        self._lanes[partition].at_end = at_end

    def is_full(self, partition: Partition) -> bool:
        return len(self._lanes[partition].entries) >= self._room

    def first_waiting_offset(self, partition: Partition) -> int | None:
        entries = self._lanes[partition].entries
        return entries[0].offset if entries else None

    def release(self, most: int, now_ms: int) -> list[Payload]:
        lanes = list(self._lanes.values())
        if not all(map(self._has_watermark, lanes)):
            return []
        heads = [(self._due(lane), number) for number, lane in enumerate(lanes) if lane.entries]
        heapq.heapify(heads)
        is_pressed = any(map(self.is_full, self._lanes))
        released: list[Payload] = []
        while heads and len(released) < most:
            due, number = heads[0]
            lane = lanes[number]
            # When a log is sent at full speed, a moment's lead of one partition is hours.
            is_replayed = self.clock < due < now_ms - _LIVE_MS
            is_settled = now_ms - lane.entries[0].read_ms >= self._settle_ms
            if is_replayed and not is_settled and not is_pressed:
                break
            released.append(lane.entries.popleft().payload)
            self.clock = max(self.clock, due)
            if not self._has_watermark(lane):
                break
            if lane.entries:
                heapq.heapreplace(heads, (self._due(lane), number))
            else:
                heapq.heappop(heads)
        return released

    def _has_watermark(self, lane: _Lane[Payload]) -> bool:
        """A leap needs the next record to bear it out."""
        if lane.at_end or len(lane.entries) > 1:
            return True
        return bool(lane.entries) and lane.entries[0].ts <= self.clock + self._horizon_ms

    def _due(self, lane: _Lane[Payload]) -> int:
        """One absurd timestamp must not keep the rest of its partition waiting."""
        ts = lane.entries[0].ts
        if ts > self.clock + self._horizon_ms:
            later = (entry.ts for entry in islice(lane.entries, 1, None))
            following = next((one for one in later if one != BEGINNING), ts)
            if self.clock - self._horizon_ms <= following < ts - self._horizon_ms:
                return following
        return ts
