"""Reads `models` and `examples` again, for a trainer whose checkpoints do not hold enough."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from functools import partial

from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.core.fingerprint import Part, settings_for
from freshrank.core.training.progress import Cursor
from freshrank.core.training.trainer import Trainer
from freshrank.kernels import tables
from freshrank.migration import positions
from freshrank.schema.examples import Examples
from freshrank.state.items.stats import Items
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics import wire
from freshrank.streams.topics.versions import Version, VersionReader
from freshrank.streams.trainer.versioning import LEDGER


async def last_version(settings: Settings, topic: str) -> Version | None:
    """The last complete version as one snapshot, whatever settings it was made with.

    It has the number of the very last, since versions only rise.
    """
    versions = VersionReader()
    last: Version | None = None
    items: dict[str, tables.Table] = {}
    parts: list[tables.Snapshot] = []
    waiting: list[tables.Snapshot] = []  # the rows of interim versions
    number = 0

    def take(records: list[ConsumerRecord]) -> None:
        nonlocal last, items, number
        for version in versions.read(records):
            number = version.number
            waiting.append(version.rows)
            if version.interim:
                continue
            last = version
            if last.whole:
                parts.clear()
                del waiting[:-1]
                # Items' names differ in length, so their bytes cannot be merged as the others' are.
                own = Items(settings_for(last.fingerprint, settings))
                items = tables.prefixed("items", own.tables())
            for rows in waiting:
                tables.load(items, rows, whole=False)
                others = ((name, raw) for name, raw in rows.items() if not Part.ITEMS.owns(name))
                parts.append({name.removeprefix(LEDGER): raw for name, raw in others})
            waiting.clear()

    async with TopicReader(settings, topic) as reader:
        async for records in reader.catch_up():
            await asyncio.to_thread(take, records)
    if last is None:
        return None
    rows = await asyncio.to_thread(lambda: tables.merged(parts) | tables.snapshot(items))
    return last._replace(number=number, base=None, rows=rows)


async def reopen(
    settings: Settings, topic: str, trainer: Trainer, partition: int, start: int, stop: Cursor
) -> None:
    """Rebuild the impressions of one partition that were open at `stop`."""
    if (start, 0) >= (stop.offset, stop.steps):
        return
    async with aclosing(_batches(settings, topic, partition, start)) as batches:
        async for offset, examples in batches:
            if offset == stop.offset:
                examples = examples.between(0, stop.steps)
            if offset <= stop.offset and len(examples.steps):
                await asyncio.to_thread(trainer.reopen, examples)
            if offset >= stop.offset:
                return


async def cursors_after(
    settings: Settings, topics: Topics, cursors: Sequence[Cursor], closings: int
) -> list[Cursor]:
    """Where a trainer stood that had gone on from `cursors` for so many closed windows."""

    def reached() -> dict[int, int]:
        with admin_client(settings) as admin:
            found = admin.list_group_offsets(topics.trainers)[topics.trainers]
        return {tp.partition: at.offset for tp, at in found.items() if tp.topic == topics.examples}

    starts = [(cursor.offset, cursor.steps) for cursor in cursors]
    batches = partial(_batches, settings, topics.examples)
    ends = await positions.cursors_after(
        starts, closings, await asyncio.to_thread(reached), batches
    )
    return [Cursor(*end) for end in ends]


async def _batches(
    settings: Settings, topic: str, partition: int, start: int
) -> AsyncGenerator[tuple[int, Examples], None]:
    async with TopicReader(settings, topic, {partition: start}) as reader:
        async for records in reader.catch_up():
            for record in records:
                announced = wire.decode_examples(record.value, settings.history, topic)
                yield record.offset, announced.examples
