"""Dislikes behind an open transaction. They keep their items out of lists before they count.

Some may yet be aborted, so nothing is stored: each is dropped once ordinary reading has passed it.
"""

import asyncio
from collections.abc import Sequence

import numpy as np
from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.kernels.columns import Array, concat, take
from freshrank.schema.decoding import blocks_of
from freshrank.schema.events import NO_EVENTS, Events
from freshrank.streams.kafka.fetching import MAX_RECORDS
from freshrank.streams.topics.intake import consumer_at

_MAX_HELD = 50_000
_TIMEOUT_S = 5


class HiddenDislikes:
    def __init__(self) -> None:
        self._blocks = NO_EVENTS
        self._next = 0

    def of(self, users: Array) -> Events:
        if not len(self._blocks.rows):
            return NO_EVENTS
        return take(self._blocks, np.flatnonzero(np.isin(self._blocks.rows["user"], users)))

    def drop_before(self, offset: int) -> None:
        """Ordinary reading has come this far."""
        self._next = max(self._next, offset)
        if len(offsets := self._blocks.rows["offset"]) and offsets[0] < offset:
            self._blocks = take(self._blocks, np.flatnonzero(offsets >= offset))

    async def peek(self, settings: Settings, place: TopicPartition) -> list[ConsumerRecord]:
        """The next records, committed or not."""
        if len(self._blocks.rows) >= _MAX_HELD:
            return []
        async with (
            asyncio.timeout(_TIMEOUT_S),
            consumer_at(settings, {place: self._next}, "read_uncommitted") as consumer,
        ):
            found = await consumer.getmany(timeout_ms=300, max_records=MAX_RECORDS)
        return list(found.get(place, []))

    def add(self, records: Sequence[ConsumerRecord]) -> list[str]:
        """Returns their users."""
        blocks = blocks_of(record for record in records if record.offset >= self._next)
        self._blocks = concat([self._blocks, blocks])
        self._next = max(self._next, records[-1].offset + 1)
        return list(blocks.user_names)
