"""Reading from offsets that the caller owns. Whoever holds the state says where to read next."""

import time
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Any, NamedTuple, Self

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.streams.connection import connection_options
from freshrank.streams.topics import KafkaUnavailableError

MAX_RECORDS = 20_000  # in one fetch
_STALLED_S = 60  # longer than any transaction of ours stays open
_FRESH_MS = 500  # the broker's word that a partition has ended is trusted for this long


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
        if _position(consumer, tp) != offset:
            consumer.seek(tp, offset)
    assignment = _assignment(consumer)
    found = await consumer.getmany(*wanted, timeout_ms=1000 * wait_s, max_records=MAX_RECORDS)
    if _assignment(consumer) is not assignment:  # a rebalance has moved the positions
        return {}
    slices = {}
    for tp, start in wanted.items():
        end = _position(consumer, tp) or 0
        heard_ms, highwater = consumer.last_poll_timestamp(tp), consumer.highwater(tp)
        fresh = heard_ms is not None and 1000 * time.time() - heard_ms < _FRESH_MS
        blocked = fresh and consumer.last_stable_offset(tp) <= end < highwater
        slices[tp] = Slice(start, end, found.get(tp, []), fresh and end >= highwater, blocked)
    return slices


def _assignment(consumer: AIOKafkaConsumer) -> Any:
    return consumer._subscription.subscription.assignment


def _position(consumer: AIOKafkaConsumer, tp: TopicPartition) -> int | None:
    """`consumer.position` would wait for a committed offset, and those mean nothing here."""
    state = _assignment(consumer).state_value(tp)
    return int(state.position) if state.has_valid_position else None


class Follower:
    """Reads whole partitions outside any group, from their start or from given offsets."""

    def __init__(
        self, settings: Settings, topic: str, offsets: Mapping[int, int] | None = None
    ) -> None:
        self._topic = topic
        self._offsets = offsets
        self._consumer = AIOKafkaConsumer(
            **consumer_options(settings),
            max_partition_fetch_bytes=16 << 20,
            auto_offset_reset="earliest",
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
            offsets = dict.fromkeys(await self._consumer._client._wait_on_metadata(self._topic), 0)
        self._consumer.assign([TopicPartition(self._topic, number) for number in offsets])
        for number, offset in offsets.items():
            self._consumer.seek(TopicPartition(self._topic, number), offset)

    async def stop(self) -> None:
        await self._consumer.stop()

    async def poll(self, wait_s: float = 0) -> list[ConsumerRecord]:
        found = await self._consumer.getmany(timeout_ms=1000 * wait_s, max_records=MAX_RECORDS)
        return [record for records in found.values() for record in records]

    async def offset_ranges(
        self, places: Iterable[tuple[str, int]]
    ) -> dict[tuple[str, int], range]:
        """The offsets that each (topic, partition) holds now, over this reader's connection."""
        partitions = [TopicPartition(*place) for place in places]
        first = await self._consumer.beginning_offsets(partitions)
        end = await self._consumer.end_offsets(partitions)
        return {(tp.topic, tp.partition): range(first[tp], end[tp]) for tp in partitions}

    async def skip_to_last(self, offsets: int) -> None:
        for place, held in (await self.offset_ranges(self._consumer.assignment())).items():
            self._consumer.seek(TopicPartition(*place), max(held.start, held.stop - offsets))

    async def catch_up(
        self, *, past_open_transactions: bool = False
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """Read to the present end. Committed records can stand behind another writer's open
        transaction; to be sure of seeing them all, wait for it to end."""
        consumer = self._consumer
        for tp, end in (await consumer.end_offsets(list(consumer.assignment()))).items():
            if past_open_transactions:
                async for records in self._poll_until(tp, None):
                    yield records
                end = max(end, consumer.highwater(tp))
            async for records in self._poll_until(tp, end):
                yield records

    async def _poll_until(
        self, tp: TopicPartition, end: int | None
    ) -> AsyncIterator[list[ConsumerRecord]]:
        """With no `end`, until the broker has said where the partition ends."""
        last, moved_at = None, time.monotonic()
        while True:
            position = _position(self._consumer, tp) or 0
            if self._consumer.highwater(tp) is not None if end is None else position >= end:
                return
            if position != last:
                last, moved_at = position, time.monotonic()
            if time.monotonic() - moved_at > _STALLED_S:
                raise KafkaUnavailableError(f"Kafka has stopped delivering {self._topic}")
            yield await self.poll(0.05)
