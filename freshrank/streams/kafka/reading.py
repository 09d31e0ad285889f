"""Reading a topic's committed records, with no consumer group and so with no trace."""

import time
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

from kafka import KafkaAdminClient, KafkaConsumer, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError

from freshrank.config import Settings
from freshrank.streams.kafka.admin import (
    BACKOFF_MS,
    CONNECT_TIMEOUT_MS,
    admin_client,
    require_topic,
)
from freshrank.streams.kafka.connection import KafkaUnavailableError, blocking_options
from freshrank.streams.kafka.partitioning import partition_of

_POLL_MS = 100
_STALL_S = 30

Offsets = dict[TopicPartition, int]


class Record(NamedTuple):
    """A Kafka record. A `value` of None is a tombstone."""

    partition: int
    offset: int
    timestamp_ms: int
    key: bytes | None
    value: bytes | None


def read(
    settings: Settings,
    topic: str,
    *,
    key: str | None = None,
    follow: bool = False,
    from_start: bool = True,
    timeout: float | None = None,
) -> Generator[Record, None, None]:
    """A topic's committed records, in order within each partition.

    The topic's end is noted by this call, not by the first `next`, and lies before any transaction
    that is still open. Without `follow` reading stops there; without `from_start` it begins there.
    `key` reads only that key, from only its partition. `timeout` ends the reading after that many
    seconds without a record.
    """
    with admin_client(settings) as admin:
        count = require_topic(settings, admin, topic)
        numbers = range(count) if key is None else [partition_of(key, count)]
        partitions = [TopicPartition(topic, number) for number in numbers]
        start = _offsets(
            admin, partitions, OffsetSpec.EARLIEST if from_start else OffsetSpec.LATEST
        )
        end = None if follow else _offsets(admin, partitions, OffsetSpec.LATEST)
    return _consume(settings, start, end, None if key is None else key.encode(), timeout)


def _offsets(admin: KafkaAdminClient, partitions: list[TopicPartition], at: OffsetSpec) -> Offsets:
    wanted = dict.fromkeys(partitions, at)
    found = admin.list_partition_offsets(wanted, isolation_level="read_committed")
    return {partition: answer.offset for partition, answer in found.items()}


def _consume(
    settings: Settings,
    start: Offsets,
    end: Offsets | None,
    key: bytes | None,
    timeout: float | None,
) -> Generator[Record, None, None]:
    try:
        with closing(_consumer_at(settings, start)) as consumer:
            positions = start
            moved_at = found_at = time.monotonic()
            # Positions tell the end. Records cannot: the last offsets may hold transaction
            # markers or aborted records, or have been compacted away.
            while end is None or any(positions[part] < end[part] for part in end):
                for part, records in consumer.poll(_POLL_MS).items():
                    for r in records:
                        if key in (None, r.key) and (end is None or r.offset < end[part]):
                            yield Record(r.partition, r.offset, r.timestamp, r.key, r.value)
                            found_at = time.monotonic()
                latest = {part: consumer.position(part, _POLL_MS) or 0 for part in start}
                now = time.monotonic()
                if latest != positions:
                    positions, moved_at = latest, now
                if timeout is not None and now - found_at > timeout:
                    return
                if end is not None and now - moved_at > _STALL_S:
                    raise KafkaUnavailableError(
                        f"Kafka at {settings.kafka} stopped answering; check that it is running"
                    )
    except KafkaError as error:
        raise KafkaUnavailableError(
            f"cannot read from Kafka at {settings.kafka}: {error}"
        ) from error


def _consumer_at(settings: Settings, start: Offsets) -> KafkaConsumer:
    consumer = KafkaConsumer(
        **blocking_options(settings),
        bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
        reconnect_backoff_max_ms=1000,
        isolation_level="read_committed",
        auto_offset_reset="earliest",  # retention may overtake a slow reader
        allow_auto_create_topics=False,
        fetch_max_wait_ms=_POLL_MS,
        retry_backoff_ms=BACKOFF_MS,
        max_poll_records=5000,
        metrics_enabled=False,
    )
    consumer.assign(list(start))
    for partition, offset in start.items():
        consumer.seek(partition, offset)
    return consumer
