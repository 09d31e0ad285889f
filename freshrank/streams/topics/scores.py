"""Writing lists to a topic such as `scores`, outside any transaction, and reading them back."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer, TopicPartition

from freshrank.config import Settings
from freshrank.streams.kafka.aiokafka_patches import close_consumer, close_producer
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.connection import codec_of, connection_options
from freshrank.streams.kafka.fetching import Slice, consumer_options
from freshrank.streams.kafka.transactions import Outgoing, batches

_TIMEOUT_S = 10
_BATCH_BYTES = 256 * 1024
_READ_AT_ONCE = 1000  # lists; new feedback waits while they are dealt with
_READ_WAIT_MS = 10


class ScoresWriter:
    """A producer of lists, connected on first use."""

    def __init__(self, settings: Settings, topic: str) -> None:
        self.topic = topic
        self._settings = settings
        self._producer: AIOKafkaProducer | None = None

    async def partitions(self) -> int:
        """How many the topic has, as last heard."""
        async with asyncio.timeout(_TIMEOUT_S):
            return len(await (await self._connected()).partitions_for(self.topic))

    async def send(self, records: Mapping[int, Sequence[Outgoing]]) -> dict[int, list[int]]:
        """By partition. Return each one's offset, which is negative if Kafka did not say."""
        offsets: dict[int, list[int]] = {number: [] for number in records}
        async with asyncio.timeout(_TIMEOUT_S):
            producer = await self._connected()
            sends = [
                (number, await producer.send_batch(batch, self.topic, partition=number), batch)
                for number, own in records.items()
                for batch in batches(producer, own)
            ]
            written = await asyncio.gather(*(send for _, send, _ in sends))
        for (number, _, batch), first in zip(sends, written, strict=True):
            start = first.offset if first.offset >= 0 else -batch.record_count()
            offsets[number] += range(start, start + batch.record_count())
        return offsets

    async def send_keyed(
        self, names: Sequence[str], values: Sequence[bytes | None]
    ) -> dict[int, tuple[list[int], list[int]]]:
        """Each to its name's partition. Return, by partition, which went there, and the offsets."""
        keys = list(map(str.encode, names))
        rows: defaultdict[int, list[int]] = defaultdict(list)
        for row, number in enumerate(partitions_of(keys, await self.partitions()).tolist()):
            rows[number].append(row)
        records = {
            number: [Outgoing(self.topic, keys[row], values[row]) for row in own]
            for number, own in rows.items()
        }
        return {number: (rows[number], at) for number, at in (await self.send(records)).items()}

    async def disconnect(self) -> None:
        """At once, so that no list still held here can land after a newer one."""
        producer, self._producer = self._producer, None
        if producer:
            await close_producer(producer)

    async def _connected(self) -> AIOKafkaProducer:
        if self._producer is None:
            self._producer = AIOKafkaProducer(
                **connection_options(self._settings),
                enable_idempotence=True,
                compression_type=codec_of(self._settings),
                max_batch_size=_BATCH_BYTES,
            )
            await self._producer.start()
        return self._producer


class ScoresReader:
    """A consumer of `scores` that fetches nothing but what was last asked for.

    It reads uncommitted records too, so that no open transaction hides a list. Transactions write
    only the tombstones of forgotten users here, and one that aborts is written again.
    """

    def __init__(self, settings: Settings, topic: str) -> None:
        self._topic = topic
        self._settings = settings
        self._consumer: AIOKafkaConsumer | None = None
        self._positions: dict[int, int] = {}  # of the partitions being fetched

    async def assign(self, numbers: Collection[int]) -> None:
        if self._consumer is None:
            options = consumer_options(self._settings) | {
                "isolation_level": "read_uncommitted",
                "fetch_max_wait_ms": _READ_WAIT_MS,
                "max_partition_fetch_bytes": _BATCH_BYTES,
                "auto_offset_reset": "earliest",
            }
            self._consumer = AIOKafkaConsumer(**options)
            await self._consumer.start()
        self._consumer.assign([self._partition(number) for number in numbers])
        self._positions = dict.fromkeys(numbers, 0)
        self._hold(numbers)

    async def ends(self, numbers: Collection[int]) -> dict[int, int]:
        assert self._consumer
        ends = await self._consumer.end_offsets(list(map(self._partition, numbers)))
        return {tp.partition: end for tp, end in ends.items()}

    def position(self, number: int) -> int | None:
        """Where reading on needs no new fetch."""
        return self._positions.get(number)

    async def read(self, wanted: Mapping[int, int]) -> dict[int, Slice]:
        """From these offsets, by partition. It hardly waits; what is on its way comes next time."""
        self._hold(self._positions.keys() - wanted.keys())
        if not wanted:
            return {}
        consumer = self._consumer
        assert consumer
        for number, offset in wanted.items():
            if self._positions.get(number) != offset:
                consumer.seek(self._partition(number), offset)
                consumer.resume(self._partition(number))
        found = await consumer.getmany(timeout_ms=_READ_WAIT_MS, max_records=_READ_AT_ONCE)
        slices = {}
        async with asyncio.timeout(_TIMEOUT_S):
            for number, start in wanted.items():
                end = self._positions[number] = await consumer.position(self._partition(number))
                if end > start:
                    slices[number] = Slice(
                        start, end, found.get(self._partition(number), []), False
                    )
        return slices

    async def disconnect(self) -> None:
        consumer, self._consumer, self._positions = self._consumer, None, {}
        if consumer:
            await close_consumer(consumer)

    def _hold(self, numbers: Collection[int]) -> None:
        """A seek discards what was fetched ahead, which would hold up the other partitions."""
        for number in numbers:
            assert self._consumer
            self._consumer.pause(self._partition(number))
            self._consumer.seek(self._partition(number), self._positions.pop(number))

    def _partition(self, number: int) -> TopicPartition:
        return TopicPartition(self._topic, number)
