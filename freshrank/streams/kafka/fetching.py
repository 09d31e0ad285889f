"""Reading from offsets that the caller owns. Whoever holds the state says where to read next."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.errors import OffsetOutOfRangeError

from freshrank.config import Settings
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.aiokafka_patches import (
    assignment_of,
    close_consumer,
    position_of,
    refresh_metadata,
    topic_id,
    wait_for_partitions,
)
from freshrank.streams.kafka.connection import KafkaUnavailableError, connection_options
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.summary import SUMMARY_KEY, Summary, windows_backwards
from freshrank.streams.kafka.waiting import cancel

MAX_RECORDS = 20_000  # in one fetch
_STALLED_S = 60  # longer than any transaction of ours stays open
_FRESH_MS = 500  # the broker's word that a partition has ended is trusted for this long
METADATA_AGE_MS = 2000  # so soon is a topic seen to have grown, or been re-created

_log = logging.getLogger(__name__)


class Slice(NamedTuple):
    """The committed records from `start` up to `end`; markers and compaction leave gaps."""

    start: int
    end: int
    records: list[ConsumerRecord]
    at_end: bool
    behind_open_transaction: bool = False  # all before it has been read, and more may come


def consumer_options(settings: Settings) -> dict[str, Any]:
    return {
        **connection_options(settings),
        "isolation_level": "read_committed",
        "enable_auto_commit": False,
        "fetch_max_wait_ms": 100,
    }


async def fetch(
    consumer: AIOKafkaConsumer, wanted: Mapping[TopicPartition, int], wait_s: float
) -> dict[TopicPartition, Slice]:
    """A slice of each wanted partition that is assigned, even an empty one."""
    wanted = {tp: wanted[tp] for tp in consumer.assignment() & wanted.keys()}
    if not wanted:
        return {}
    for tp, offset in wanted.items():
        if position_of(consumer, tp) != offset:
            consumer.seek(tp, offset)
    assignment = assignment_of(consumer)
    found = await consumer.getmany(*wanted, timeout_ms=1000 * wait_s, max_records=MAX_RECORDS)
    if assignment_of(consumer) is not assignment:  # a rebalance has moved the positions
        return {}
    slices = {}
    for tp, start in wanted.items():
        end = position_of(consumer, tp) or 0
        heard_ms, highwater = consumer.last_poll_timestamp(tp), consumer.highwater(tp)
        fresh = heard_ms is not None and 1000 * time.time() - heard_ms < _FRESH_MS
        blocked = fresh and consumer.last_stable_offset(tp) <= end < highwater
        slices[tp] = Slice(start, end, found.get(tp, []), fresh and end >= highwater, blocked)
    return slices


class TopicReader:
    """Reads a topic outside any group: all of it, or some partitions from given offsets.

    Without `offsets` it also reads partitions that are added later, and gives `control` as its
    latest summary and the records since. A re-created topic is read again from its start, which
    `restarts` counts.
    """

    def __init__(
        self, settings: Settings, topic: str, offsets: Mapping[int, int] | None = None
    ) -> None:
        self.restarts = 0
        self.summarised_to = 0  # the offset of the summary that it began with
        self._topic = topic
        self._offsets = offsets
        self._has_summaries = offsets is None and topic == Topics.under(settings.prefix).control
        self._summarised: list[ConsumerRecord] = []
        self._id_read: bytes | None = None
        self._id_seen: bytes | None = None
        self._watching: asyncio.Task[None] | None = None
        self._consumer = AIOKafkaConsumer(
            **consumer_options(settings),
            max_partition_fetch_bytes=16 << 20,
            auto_offset_reset="none",
            metadata_max_age_ms=METADATA_AGE_MS,
        )

    async def __aenter__(self) -> Self:
        try:
            await self.start()
        except BaseException:
            await self.stop()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.stop()

    async def start(self) -> None:
        await self._consumer.start()
        offsets = self._offsets
        if offsets is None:
            offsets = dict.fromkeys(await wait_for_partitions(self._consumer, self._topic), 0)
        self._id_read = self._id_seen = await topic_id(self._consumer, self._topic)
        self._assign(offsets)
        if self._has_summaries:
            await self._skip_to_summary()
        self._watching = asyncio.create_task(self._watch())

    async def stop(self) -> None:
        await cancel(self._watching)
        await close_consumer(self._consumer)

    async def poll(self, wait_s: float = 0) -> list[ConsumerRecord]:
        if self._summarised:
            records, self._summarised = self._summarised, []
            return records
        self._adapt()
        try:
            found = await self._consumer.getmany(timeout_ms=1000 * wait_s, max_records=MAX_RECORDS)
        except OffsetOutOfRangeError as error:  # trimmed, unless it is another topic by now
            restarts = self.restarts
            await self._look()
            self._adapt()
            if self.restarts == restarts:
                await self._consumer.seek_to_beginning(*error.args[0])
            return []
        return [record for records in found.values() for record in records]

    def position(self, number: int) -> int:
        """The offset in this partition before which every record has been returned."""
        return position_of(self._consumer, TopicPartition(self._topic, number)) or 0

    async def offset_ranges(
        self, wanted: Iterable[tuple[str, int]]
    ) -> dict[tuple[str, int], range]:
        """The offsets that each (topic, partition) holds now, over this reader's connection."""
        partitions = [TopicPartition(*tp) for tp in wanted]
        first = await self._consumer.beginning_offsets(partitions)
        end = await self._consumer.end_offsets(partitions)
        return {(tp.topic, tp.partition): range(first[tp], end[tp]) for tp in partitions}

    async def skip_to_last(self, offsets: int) -> None:
        for tp, held in (await self.offset_ranges(self._consumer.assignment())).items():
            self._consumer.seek(TopicPartition(*tp), max(held.start, held.stop - offsets))

    async def catch_up(
        self, *, past_open_transactions: bool = False
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """Read to the present end. Committed records can stand behind another writer's open
        transaction; to be sure of seeing them all, wait for it to end."""
        if self._summarised:
            yield await self.poll()
        consumer, restarts = self._consumer, None
        while restarts != self.restarts:
            self._adapt()
            restarts = self.restarts
            for tp, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
                if past_open_transactions:
                    async for records in self._poll_until(tp, None, restarts):
                        yield records
                    end = max(end, consumer.highwater(tp)) if restarts == self.restarts else 0
                async for records in self._poll_until(tp, end, restarts):
                    yield records

    async def _poll_until(
        self, tp: TopicPartition, end: int | None, restarts: int
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """With no `end`, until the broker has said where the partition ends. A restart makes
        `end` meaningless, and so ends this too."""
        last, moved_at = None, time.monotonic()
        while restarts == self.restarts:
            position = position_of(self._consumer, tp) or 0
            if self._consumer.highwater(tp) is not None if end is None else position >= end:
                return
            if position != last:
                last, moved_at = position, time.monotonic()
            if time.monotonic() - moved_at > _STALLED_S:
                raise KafkaUnavailableError(f"Kafka has stopped delivering {self._topic}")
            yield await self.poll(0.05)

    def _assign(self, offsets: Mapping[int, int]) -> None:
        self._consumer.assign([TopicPartition(self._topic, number) for number in offsets])
        for number, offset in offsets.items():
            self._consumer.seek(TopicPartition(self._topic, number), offset)

    async def _watch(self) -> None:
        was_gone = False
        while True:
            await asyncio.sleep(METADATA_AGE_MS / 1000)
            await self._look()
            is_gone = not self._consumer.partitions_for_topic(self._topic)
            if is_gone and not was_gone:
                _log.error("The topic %s is gone. It will be read when it is back.", self._topic)
            was_gone = is_gone

    async def _look(self) -> None:
        if (found := await topic_id(self._consumer, self._topic)) not in (None, self._id_seen):
            await refresh_metadata(self._consumer)  # for its partitions
            self._id_seen = found

    def _adapt(self) -> None:
        """Follow what has been seen to happen to the topic. Never during a fetch."""
        consumer = self._consumer
        numbers = consumer.partitions_for_topic(self._topic)
        if numbers is None:
            return
        reading = {tp.partition: tp for tp in consumer.assignment()}
        if self._offsets is not None:
            numbers = reading.keys()
        self._id_read = self._id_read or self._id_seen
        if self._id_seen != self._id_read or len(numbers) < len(reading):
            _log.warning("The topic %s was re-created, and is read from its start.", self._topic)
            self._id_read, self.restarts = self._id_seen, self.restarts + 1
            self._assign(dict.fromkeys(numbers, 0))
        elif len(numbers) > len(reading):
            _log.info("The topic %s has grown to %d partitions.", self._topic, len(numbers))
            positions = {number: position_of(consumer, tp) or 0 for number, tp in reading.items()}
            self._assign(dict.fromkeys(numbers, 0) | positions)

    async def _skip_to_summary(self) -> None:
        tp, found = TopicPartition(self._topic, 0), None
        for window in windows_backwards((await self.offset_ranges([tp]))[tp]):
            self._consumer.seek(tp, window.start)
            async for records in self._poll_until(tp, window.stop, self.restarts):
                found = next((r for r in reversed(records) if r.key == SUMMARY_KEY), found)
            if found:
                summary = CONTROL.decode(found.value, Summary, self._topic)
                values = summary.values.items()
                self._summarised = [replace(found, key=key, value=value) for key, value in values]
                self._consumer.seek(tp, summary.offset)
                self.summarised_to = summary.offset
                return
        self._consumer.seek(tp, 0)
