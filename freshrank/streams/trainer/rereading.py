"""Reads `examples` again, for a trainer that has a published version and no checkpoint of it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np

from freshrank.config import Settings
from freshrank.core.training.progress import Cursor
from freshrank.core.training.trainer import Trainer
from freshrank.kernels.columns import Array
from freshrank.schema.examples import Examples, Step
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics import wire

_OUTLINE = np.dtype(
    [
        ("at", "<i8"),
        ("offset", "<i8"),
        ("index", "<i4"),
        ("partition", "<i4"),
        ("stage", "i1"),  # its batch is before (-1), at (0) or after (1) the last one reached
        ("closes", "?"),
    ]
)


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
    """Where a trainer stood that had gone on from `cursors` for so many closings.

    Its group's offsets tell which batches it had reached. Within those it went by time.
    """
    reached = await asyncio.to_thread(_reached, settings, topics)
    lanes = [
        await _outline(settings, topics.examples, number, cursor, reached.get(number), closings)
        for number, cursor in enumerate(cursors)
    ]
    steps = np.concatenate(lanes)
    steps = steps[np.lexsort((steps["at"], steps["stage"]))]
    ends, stop = np.flatnonzero(steps["closes"]), int(np.count_nonzero(steps["stage"] < 0))
    if len(ends[:closings]):  # steps at one time are taken together
        last = steps[ends[:closings][-1]]
        beside = np.flatnonzero((steps["stage"] == last["stage"]) & (steps["at"] == last["at"]))
        stop = max(stop, min([beside[-1] + 1, *ends[closings : closings + 1]]))
    found, taken = list(cursors), steps[:stop]
    for partition in np.unique(taken["partition"]).tolist():
        last = taken[taken["partition"] == partition][-1]
        found[partition] = Cursor(int(last["offset"]), int(last["index"]) + 1)
    return found


def _reached(settings: Settings, topics: Topics) -> dict[int, int]:
    with admin_client(settings) as admin:
        found = admin.list_group_offsets(topics.trainers)[topics.trainers]
    return {tp.partition: at.offset for tp, at in found.items() if tp.topic == topics.examples}


async def _outline(
    settings: Settings, topic: str, partition: int, cursor: Cursor, reached: int | None, most: int
) -> Array:
    """The steps after the cursor, until they have passed `reached` and hold `most` closings."""
    parts = [np.zeros(0, _OUTLINE)]
    async with aclosing(_batches(settings, topic, partition, cursor.offset)) as batches:
        async for offset, (steps, _, _) in batches:
            part = np.zeros(len(steps), _OUTLINE)
            stage = 0 if reached is None else np.sign(offset - reached)
            part["at"], part["index"] = steps["at"], np.arange(len(steps))
            part["offset"], part["partition"], part["stage"] = offset, partition, stage
            part["closes"] = np.isin(steps["kind"], [Step.CLOSED, Step.CLOSED_EARLY])
            parts.append(part[cursor.steps if offset == cursor.offset else 0 :])
            most -= int(parts[-1]["closes"].sum())
            if most < 0 <= stage:
                break
    return np.concatenate(parts)


async def _batches(
    settings: Settings, topic: str, partition: int, start: int
) -> AsyncGenerator[tuple[int, Examples], None]:
    async with TopicReader(settings, topic, {partition: start}) as follower:
        async for records in follower.catch_up():
            for record in records:
                announced = wire.decode_examples(record.value, settings.history, topic)
                yield record.offset, announced.examples
