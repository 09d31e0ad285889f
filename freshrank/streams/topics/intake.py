"""The input topics: which offsets they hold, and reading them outside any group."""

from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple

from aiokafka import AIOKafkaConsumer, TopicPartition

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import offset_ranges, partition_counts
from freshrank.streams.kafka.aiokafka_patches import close_consumer
from freshrank.streams.kafka.fetching import consumer_options

_METADATA_AGE_MS = 500  # a partition that is added must be seen before its events fall behind


def require_mapped(settings: Settings) -> None:
    mapped = settings.mapping.topics
    if mapped and (missing := sorted(set(mapped) - partition_counts(settings, mapped).keys())):
        raise FreshrankError(
            f"[sources] names {', '.join(missing)}, but Kafka at {settings.kafka} has no such "
            "topic, or does not allow reading it; freshrank never creates a mapped topic"
        )


def held_offsets(settings: Settings, topics: Iterable[str]) -> dict[TopicPartition, range]:
    """Every partition of those topics that exist."""
    counts = partition_counts(settings, topics)
    partitions = [(name, number) for name, count in counts.items() for number in range(count)]
    ranges = offset_ranges(settings, partitions) if partitions else {}
    return {TopicPartition(*tp): held for tp, held in ranges.items()}


class Resumption(NamedTuple):
    """The offset from which a partition is read on, and what was lost before it."""

    offset: int
    expired: int = 0  # offsets that retention removed before they were read
    is_recreated: bool = False
    notice: str = ""


def resume(
    tp: tuple[str, int], offset: int | None, held: range, was: str | None, now: str | None
) -> Resumption:
    """Where to read on from a stored `offset`, given the topic's id as it `was` and is `now`.

    Without both ids, a re-created topic shows only by being shorter than what has been read.
    """
    topic, number = tp
    if offset is None:
        return Resumption(held.start)
    if was != now if was and now else offset > held.stop:
        return Resumption(held.start, held.start, True, recreation(tp, offset))
    if offset > held.stop:
        notice = (
            f"Kafka has truncated {topic} partition {number}: it ends at offset {held.stop}, "
            f"though {offset} had been reached. Reading goes on from there, and misses what was "
            "written since the truncation. Check for an unclean leader election."
        )
        return Resumption(held.stop, notice=notice)
    if offset < held.start:
        notice = (
            f"Retention removed offsets {offset} to {held.start - 1} of {topic} partition "
            f"{number} before they were read."
        )
        return Resumption(held.start, held.start - offset, notice=notice)
    return Resumption(offset)


def recreation(tp: tuple[str, int], offset: int) -> str:
    return (
        f"The topic {tp[0]} was re-created, and is read from its start. Whatever the old one "
        f"held in partition {tp[1]} from offset {offset} on is lost."
    )


@asynccontextmanager
async def consumer_at(
    settings: Settings, offsets: Mapping[TopicPartition, int], isolation: str = "read_committed"
) -> AsyncIterator[AIOKafkaConsumer]:
    consumer = AIOKafkaConsumer(
        **consumer_options(settings) | {"isolation_level": isolation},
        auto_offset_reset="none",
        metadata_max_age_ms=_METADATA_AGE_MS,
    )
    try:
        await consumer.start()
        consumer.assign(list(offsets))
        for tp, offset in offsets.items():
            consumer.seek(tp, offset)
        yield consumer
    finally:
        await close_consumer(consumer)
