"""Estimates where on `examples` a version of format 1 stood, since it does not say.

That matters only if the trainer's disk is lost before the upgraded trainer has published.
"""

from collections.abc import AsyncGenerator, Callable, Mapping, Sequence
from contextlib import aclosing

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.schema.examples import Examples, Step

# Given a partition and an offset, each batch from there on, with its offset.
Batches = Callable[[int, int], AsyncGenerator[tuple[int, Examples], None]]
Cursor = tuple[int, int]  # a batch's offset, and how many of its steps have been learned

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


async def cursors_after(
    cursors: Sequence[Cursor], closings: int, reached: Mapping[int, int], batches: Batches
) -> list[Cursor]:
    """Where a trainer stood that had gone on from `cursors` for so many closed windows.

    Its group's offsets tell which batches it had `reached`. Within those it went by time.
    """
    lanes = [
        await _outline(batches, number, cursor, reached.get(number), closings)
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
        found[partition] = int(last["offset"]), int(last["index"]) + 1
    return found


async def _outline(
    batches: Batches, partition: int, cursor: Cursor, reached: int | None, most: int
) -> Array:
    """The steps after the cursor, until they have passed `reached` and hold `most` closings."""
    parts, (start, learned) = [np.zeros(0, _OUTLINE)], cursor
    async with aclosing(batches(partition, start)) as own:
        async for offset, examples in own:
            steps, stage = examples.steps, 0 if reached is None else np.sign(offset - reached)
            part = np.zeros(len(steps), _OUTLINE)
            part["at"], part["index"] = steps["at"], np.arange(len(steps))
            part["offset"], part["partition"], part["stage"] = offset, partition, stage
            part["closes"] = np.isin(steps["kind"], [Step.CLOSED, Step.CLOSED_EARLY])
            parts.append(part[learned if offset == start else 0 :])
            most -= int(parts[-1]["closes"].sum())
            if most < 0 <= stage:
                break
    return np.concatenate(parts)
