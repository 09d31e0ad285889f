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

Place = TypeVar("Place", bound=Hashable)
Load = TypeVar("Load")


class Entry(NamedTuple, Generic[Load]):
    ts: int  # BEGINNING for what has no time, and so waits for nothing
    offset: int
    read_ms: int
    load: Load


@dataclass
class _Lane(Generic[Load]):
    entries: deque[Entry[Load]] = field(default_factory=deque)
    at_end: bool = False


class Ordering(Generic[Place, Load]):
    """Each partition keeps its own order. One that has more to give holds back all the others."""

    def __init__(
        self, places: Iterable[Place], clock: int, horizon_ms: int, settle_ms: int
    ) -> None:
        self.clock = clock  # the latest time released
        self._lanes: dict[Place, _Lane[Load]] = {place: _Lane() for place in places}
        self._room = max(MAX_WAITING // len(self._lanes), 1000)
        self._horizon_ms = horizon_ms
        self._settle_ms = settle_ms

    def add(self, place: Place, entries: Iterable[Entry[Load]], *, at_end: bool) -> None:
        """Note one fetch, even an empty one."""
        self._lanes[place].entries.extend(entries)
        self._lanes[place].at_end = at_end

    def is_full(self, place: Place) -> bool:
        return len(self._lanes[place].entries) >= self._room

    def first_waiting_offset(self, place: Place) -> int | None:
        entries = self._lanes[place].entries
        return entries[0].offset if entries else None

    def release(self, most: int, now_ms: int) -> list[Load]:
        lanes = list(self._lanes.values())
        if not all(map(self._has_had_its_say, lanes)):
            return []
        heads = [(self._due(lane), number) for number, lane in enumerate(lanes) if lane.entries]
        heapq.heapify(heads)
        is_pressed = any(map(self.is_full, self._lanes))
        released: list[Load] = []
        while heads and len(released) < most:
            due, number = heads[0]
            lane = lanes[number]
            # When a log is sent at full speed, a moment's lead of one partition is hours.
            is_replayed = self.clock < due < now_ms - _LIVE_MS
            is_settled = now_ms - lane.entries[0].read_ms >= self._settle_ms
            if is_replayed and not is_settled and not is_pressed:
                break
            released.append(lane.entries.popleft().load)
            self.clock = max(self.clock, due)
            if not self._has_had_its_say(lane):
                break
            if lane.entries:
                heapq.heapreplace(heads, (self._due(lane), number))
            else:
                heapq.heappop(heads)
        return released

    def _has_had_its_say(self, lane: _Lane[Load]) -> bool:
        """A leap needs the next record to bear it out."""
        if lane.at_end or len(lane.entries) > 1:
            return True
        return bool(lane.entries) and lane.entries[0].ts <= self.clock + self._horizon_ms

    def _due(self, lane: _Lane[Load]) -> int:
        """One absurd timestamp must not keep the rest of its partition waiting."""
        ts = lane.entries[0].ts
        if ts > self.clock + self._horizon_ms:
            later = (entry.ts for entry in islice(lane.entries, 1, None))
            following = next((one for one in later if one != BEGINNING), ts)
            if self.clock - self._horizon_ms <= following < ts - self._horizon_ms:
                return following
        return ts
