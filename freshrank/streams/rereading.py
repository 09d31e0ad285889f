"""Reads `examples` again, for a trainer that has a published version and no checkpoint of it."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

import numpy as np

from freshrank.columns import Array
from freshrank.config import Settings
from freshrank.core.progress import Cursor
from freshrank.core.trainer import Trainer
from freshrank.examples import Examples, Step
from freshrank.streams import wire
from freshrank.streams.fetching import Follower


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
    settings: Settings, topic: str, cursors: Sequence[Cursor], closings: int
) -> list[Cursor]:
    """Where a trainer stands that went on from `cursors`, in time order, for so many closings."""
    if closings <= 0:
        return list(cursors)
    lanes = [await _outline(settings, topic, *one, closings) for one in enumerate(cursors)]
    steps = np.concatenate(lanes)
    steps = steps[np.argsort(steps["at"], kind="stable")]
    ends = np.flatnonzero(steps["closes"])
    if not len(ends):
        return list(cursors)
    # Steps at one time are taken together, so those beside the last closing were taken too.
    stop = np.searchsorted(steps["at"], steps["at"][ends[:closings][-1]], side="right")
    taken = steps[: min([stop, *ends[closings : closings + 1]])]
    found = list(cursors)
    for partition in np.unique(taken["partition"]).tolist():
        last = taken[taken["partition"] == partition][-1]
        found[partition] = Cursor(int(last["offset"]), int(last["index"]) + 1)
    return found


_OUTLINE = np.dtype(
    [("at", "<i8"), ("offset", "<i8"), ("index", "<i4"), ("partition", "<i4"), ("closes", "?")]
)


async def _outline(
    settings: Settings, topic: str, partition: int, cursor: Cursor, closings: int
) -> Array:
    """The steps after the cursor, until they hold more than so many closings."""
    parts = [np.zeros(0, _OUTLINE)]
    async with aclosing(_batches(settings, topic, partition, cursor.offset)) as batches:
        async for offset, (steps, _, _) in batches:
            part = np.zeros(len(steps), _OUTLINE)
            part["at"], part["index"] = steps["at"], np.arange(len(steps))
            part["offset"], part["partition"] = offset, partition
            part["closes"] = np.isin(steps["kind"], [Step.CLOSED, Step.CLOSED_EARLY])
            parts.append(part[cursor.steps if offset == cursor.offset else 0 :])
            if (closings := closings - int(parts[-1]["closes"].sum())) < 0:
                break
    return np.concatenate(parts)


async def _batches(
    settings: Settings, topic: str, partition: int, start: int
) -> AsyncGenerator[tuple[int, Examples], None]:
    async with Follower(settings, topic, {partition: start}) as follower:
        async for records in follower.catch_up():
            for record in records:
                announced = wire.decode_examples(record.value, settings.history, topic)
                yield record.offset, announced.examples
