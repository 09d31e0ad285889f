"""Reading from offsets that the caller owns. Whoever holds the state says where to read next."""

import time
from collections.abc import AsyncIterator, Mapping
from typing import Any, NamedTuple

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from freshrank.config import Settings

MAX_RECORDS = 20_000  # in one fetch
_FRESH_MS = 500  # the broker's word that a partition has ended is trusted for this long


class Slice(NamedTuple):
    """The committed records from `start` up to `end`; markers and compaction leave gaps."""

    start: int
    end: int
    records: list[ConsumerRecord]
    at_end: bool


def consumer_options(settings: Settings) -> dict[str, Any]:
    return {
        "bootstrap_servers": settings.kafka,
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
        slices[tp] = Slice(start, end, found.get(tp, []), fresh and end >= highwater)
    return slices


def _assignment(consumer: AIOKafkaConsumer) -> Any:
    return consumer._subscription.subscription.assignment


def _position(consumer: AIOKafkaConsumer, tp: TopicPartition) -> int | None:
    """`consumer.position` would wait for a committed offset, and those mean nothing here."""
    state = _assignment(consumer).state_value(tp)
    return int(state.position) if state.has_valid_position else None


class Follower:
    """Reads whole partitions outside any group, from their start or from given offsets."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self._topic = topic
        options = consumer_options(settings) | {"max_partition_fetch_bytes": 16 << 20}
        self._consumer = AIOKafkaConsumer(**options, auto_offset_reset="earliest")
        self._ends = AIOKafkaConsumer(**options | {"isolation_level": "read_uncommitted"})

    async def start(self, offsets: Mapping[int, int] | None = None) -> None:
        await self._consumer.start()
        await self._ends.start()
        if offsets is None:
            await self._ends._client._wait_on_metadata(self._topic)
            offsets = dict.fromkeys(self._ends.partitions_for_topic(self._topic), 0)
        self._consumer.assign([TopicPartition(self._topic, number) for number in offsets])
        for number, offset in offsets.items():
            self._consumer.seek(TopicPartition(self._topic, number), offset)

    async def stop(self) -> None:
        await self._consumer.stop()
        await self._ends.stop()

    async def poll(self, wait_s: float = 0) -> list[ConsumerRecord]:
        found = await self._consumer.getmany(timeout_ms=1000 * wait_s, max_records=MAX_RECORDS)
        return [record for records in found.values() for record in records]

    async def catch_up(self) -> AsyncIterator[list[ConsumerRecord]]:
        """Read to the present end, waiting for any transaction that is still open before it."""
        ends = await self._ends.end_offsets(list(self._consumer.assignment()))
        for tp, end in ends.items():
            while await self._consumer.position(tp) < end:
                yield await self.poll(0.05)
