"""Writing several records all or nothing, under an id that only one process can hold."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Iterable, Iterator, Mapping
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from aiokafka import AIOKafkaProducer, TopicPartition
from aiokafka.errors import IllegalOperation, KafkaError, TopicAuthorizationFailedError
from aiokafka.producer.message_accumulator import BatchBuilder
from aiokafka.structs import RecordMetadata

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.aiokafka_patches import InvalidRecordError, close_producer
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.connection import KafkaUnavailableError, codec_of, connection_options
from freshrank.streams.kafka.limits import MAX_INTERNAL_BYTES, alter_command
from freshrank.streams.kafka.refusals import raise_if_final as raise_if_final

# What can go wrong between a role and Kafka. The answer is always to reload the committed state.
KAFKA_TROUBLE = (KafkaError, KafkaUnavailableError, TimeoutError)
RETRY_S = 2.0


class Outgoing(NamedTuple):
    """A record to write."""

    topic: str
    key: bytes | None
    value: bytes | None
    partition: int | None = None  # by default, the key's
    headers: list[tuple[str, bytes]] | None = None


class TransactionalProducer:
    """A producer that writes whole transactions, under an id that only one process can hold."""

    def __init__(
        self, settings: Settings, transactional_id: str, group: str, timeout_s: int
    ) -> None:
        self._group = group
        self._timeout_s = timeout_s
        self._producer = AIOKafkaProducer(
            **connection_options(settings),
            transactional_id=transactional_id,
            transaction_timeout_ms=1000 * timeout_s,
            compression_type=codec_of(settings, unset="lz4"),
            max_batch_size=512 * 1024,
            max_request_size=MAX_INTERNAL_BYTES,
            retry_backoff_ms=20,
        )

    async def fence(self) -> None:
        """Take the id. Its last holder can commit nothing more, and what it left open aborts."""
        async with asyncio.timeout(3 * self._timeout_s):
            await self._producer.start()

    async def commit(
        self, records: Iterable[Outgoing], consumed: Mapping[TopicPartition, int]
    ) -> dict[str, int]:
        """Return the offset after the last record, by topic. If this raises, close the writer.

        The group's offsets are only there for tools that show lag.
        """
        try:
            return await self._commit(records, consumed)
        except (IllegalOperation, AssertionError) as error:
            # This is how aiokafka refuses the next step once it has been fenced in the background.
            raise KafkaUnavailableError(f"the transaction was lost: {error}") from error
        except KafkaError as error:
            # And this is how it hides a refusal to commit the offsets of a topic.
            if isinstance(error.__cause__, TopicAuthorizationFailedError):
                read = ", ".join(sorted({tp.topic for tp in consumed}))
                raise TopicAuthorizationFailedError(f"Read on {read}") from error
            raise

    async def _commit(
        self, records: Iterable[Outgoing], consumed: Mapping[TopicPartition, int]
    ) -> dict[str, int]:
        producer = self._producer
        async with asyncio.timeout(2 * self._timeout_s):
            await producer.begin_transaction()
            sends = [
                (topic, await producer.send_batch(one, topic, partition=number), one.record_count())
                for (topic, number), own in (await self._by_partition(records)).items()
                for one in batches(producer, own)
            ]
            if consumed:
                await producer.send_offsets_to_transaction(dict(consumed), self._group)
            # aiokafka would commit a transaction even though one of its sends had failed.
            written = await asyncio.gather(*(_sent(send, topic) for topic, send, _ in sends))
            await producer.commit_transaction()
        return {
            first.topic: first.offset + count
            for first, (*_, count) in zip(written, sends, strict=True)
        }

    async def _by_partition(
        self, records: Iterable[Outgoing]
    ) -> dict[tuple[str, int], list[Outgoing]]:
        grouped: defaultdict[tuple[str, int], list[Outgoing]] = defaultdict(list)
        for (topic, number), run in groupby(records, attrgetter("topic", "partition")):
            own = list(run)
            if number is not None:
                grouped[topic, number] += own
                continue
            count = len(await self._producer.partitions_for(topic))
            numbers = partitions_of([record.key or b"" for record in own], count)
            for number, record in zip(numbers.tolist(), own, strict=True):
                grouped[topic, number].append(record)
        return grouped

    async def close(self) -> None:
        await close_producer(self._producer)


def batches(producer: AIOKafkaProducer, records: Iterable[Outgoing]) -> Iterator[BatchBuilder]:
    """`send` would cost a future and a look at the metadata for each record."""
    batch, now = producer.create_batch(), time.time_ns() // 1_000_000
    for _, key, value, _, headers in records:
        while not batch.append(timestamp=now, key=key, value=value, headers=headers):
            yield batch  # it is full; an empty one takes a record of any size
            batch = producer.create_batch()
    yield batch


async def _sent(send: Awaitable[RecordMetadata], topic: str) -> RecordMetadata:
    try:
        return await send
    except InvalidRecordError as error:
        remedy = "check that the broker does not validate its schema"
        if topic.endswith(("examples", "models")):
            command = alter_command(topic, {"cleanup.policy": "delete"})
            remedy = f"they have no key, so it must not be compacted: {command}"
        raise FreshrankError(f"Kafka refuses the records for {topic}; {remedy}") from error
