"""The input topics: which offsets they hold, and reading them outside any group."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager

from aiokafka import AIOKafkaConsumer, TopicPartition

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.fetching import consumer_options
from freshrank.streams.topics import offset_ranges, partition_counts

_METADATA_AGE_MS = 500  # a partition that is added must be seen before its events fall behind
_log = logging.getLogger(__name__)


def require_mapped(settings: Settings) -> None:
    mapped = settings.sources.topics()
    if mapped and (missing := sorted(set(mapped) - partition_counts(settings, mapped).keys())):
        raise FreshrankError(
            f"[sources] names {', '.join(missing)}, but Kafka at {settings.kafka} has no such "
            "topic, or does not allow reading it; freshrank never creates a mapped topic"
        )


def held_offsets(settings: Settings, topics: Iterable[str]) -> dict[TopicPartition, range]:
    """Every partition of those topics that exist."""
    counts = partition_counts(settings, topics)
    places = [(name, number) for name, count in counts.items() for number in range(count)]
    ranges = offset_ranges(settings, places) if places else {}
    return {TopicPartition(*place): held for place, held in ranges.items()}


def count_expired(topic: str, number: int, offset: int, held: range) -> int:
    """How many records retention has removed from where reading was to go on."""
    if offset > held.stop:
        raise FreshrankError(
            f"partition {number} of {topic} ends at offset {held.stop}, but {offset} was "
            "already read: the topic was re-created. Start afresh with another --prefix."
        )
    if offset < held.start:
        _log.error(
            "Retention removed offsets %d to %d of %s partition %d before they were read.",
            *(offset, held.start - 1, topic, number),
        )
    return max(held.start - offset, 0)


@asynccontextmanager
async def consumer_at(
    settings: Settings, offsets: Mapping[TopicPartition, int]
) -> AsyncIterator[AIOKafkaConsumer]:
    consumer = AIOKafkaConsumer(
        **consumer_options(settings), auto_offset_reset="none", metadata_max_age_ms=_METADATA_AGE_MS
    )
    try:
        await consumer.start()
        consumer.assign(list(offsets))
        for tp, offset in offsets.items():
            consumer.seek(tp, offset)
        yield consumer
    finally:
        await asyncio.shield(consumer.stop())
