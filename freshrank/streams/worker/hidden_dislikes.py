"""Dislikes that ordinary reading has yet to reach: behind an open transaction, or deep in a backlog
of other actions. They keep their items out of lists before they count.

Some may yet be aborted, so nothing is stored: each is dropped once ordinary reading has passed it.
"""

import asyncio
import math
from collections.abc import Sequence

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.kernels.columns import Array, concat, take
from freshrank.schema.event_batches import blocks_of
from freshrank.schema.events import NO_EVENTS, Events
from freshrank.streams.kafka.fetching import MAX_RECORDS
from freshrank.streams.topics.intake import consumer_at

_MAX_HELD = 50_000
_TIMEOUT_S = 5
_BACKLOG = 500  # records in a fetch that is not the last
_SEARCH_EVERY_S = 0.5


class HiddenDislikes:
    """The dislikes found ahead in one partition of `dislikes` or `actions`, as `kind` says."""

    def __init__(self, kind: int, offset: int) -> None:
        self.next = offset  # the first that has not been searched
        self.is_searching = False  # whether fetches look ahead, and ordinary reading waits
        self._search_after = -math.inf
        self._kind = kind
        self._blocks = NO_EVENTS

    @property
    def is_full(self) -> bool:
        return len(self._blocks.rows) >= _MAX_HELD

    def of(self, users: Array) -> Events:
        if not len(self._blocks.rows):
            return NO_EVENTS
        return take(self._blocks, np.flatnonzero(np.isin(self._blocks.rows["user"], users)))

    def note_lag(self, records: int, now: float) -> None:
        """A fetch of so many has not reached the end. In a backlog, searches take turns with it."""
        if records >= _BACKLOG:
            self.is_searching = now >= self._search_after

    def end_search(self, now: float) -> None:
        self.is_searching, self._search_after = False, now + _SEARCH_EVERY_S

    def drop_before(self, offset: int) -> None:
        """Ordinary reading has come this far."""
        self.next = max(self.next, offset)
        if len(offsets := self._blocks.rows["offset"]) and offsets[0] < offset:
            self._blocks = take(self._blocks, np.flatnonzero(offsets >= offset))

    async def peek(self, settings: Settings, partition: TopicPartition) -> list[ConsumerRecord]:
        """The next records, committed or not."""
        if self.is_full:
            return []
        async with (
            asyncio.timeout(_TIMEOUT_S),
            consumer_at(settings, {partition: self.next}, "read_uncommitted") as consumer,
        ):
            found = await consumer.getmany(timeout_ms=300, max_records=MAX_RECORDS)
        return list(found.get(partition, []))

    def add(self, records: Sequence[ConsumerRecord], end: int) -> list[str]:
        """Search the records up to the offset `end`, and return the dislikes' users."""
        blocks = blocks_of((one for one in records if one.offset >= self.next), self._kind)
        self._blocks = concat([self._blocks, blocks])
        self.next = max(self.next, end)
        return list(blocks.user_names)
