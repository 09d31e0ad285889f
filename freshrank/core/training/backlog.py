"""The trainer's merge: each partition's examples wait until every other has reached their time."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from freshrank.core.joining.merge import Settling, Watermark, safe_clock
from freshrank.core.training.progress import Cursor
from freshrank.schema.events import BEGINNING, NEVER
from freshrank.schema.examples import Examples

# Steps of one partition, beyond which the shell stops reading it: its share of three releases.
MIN_WAITING, MAX_WAITING = 4096, 20_000
MAX_RELEASED = 16_384  # steps at once, so that the trainer can publish and obey in between


@dataclass
class _Batch:
    offset: int
    examples: Examples
    clock: int
    read_at: float
    done: int = 0


@dataclass
class _Lane:
    cursor: Cursor
    batches: deque[_Batch] = field(default_factory=deque)
    clock: int = BEGINNING
    idle: bool = False
    at_end: bool = False
    ended_at: float | None = None


class Backlog:
    """The examples that have been read and not yet learned, by partition.

    A cursor stays on the last batch begun, so that a restart hears that partition's clock.
    """

    def __init__(
        self,
        cursors: Sequence[Cursor],
        settle_s: float,
        present_ms: Callable[[], int] | None = None,
        *,
        idle: bool = False,
    ) -> None:
        """With `idle`, a partition that says nothing is taken to have nothing on its way."""
        self._lanes = [_Lane(cursor, idle=idle) for cursor in cursors]
        self._settling = Settling(settle_s, present_ms)
        self._clock = BEGINNING  # the latest that has been released
        self._was_cut = False  # the last release left steps that were ready

    @property
    def is_drained(self) -> bool:
        """Every partition has been read to its end, and all that the clock allows is released."""
        return not self._was_cut and all(lane.at_end for lane in self._lanes)

    @property
    def is_idle(self) -> bool:
        """Nothing waits here or in Kafka, and no worker has anything on its way."""
        return all(lane.ended_at is not None and not lane.batches for lane in self._lanes)

    def is_ahead(self, by_ms: int) -> bool:
        """Whether some partition's waiting steps reach so far beyond what has been released."""
        waiting = [lane.batches[-1].examples.steps["at"] for lane in self._lanes if lane.batches]
        return any(len(times) and int(times[-1]) > self._clock + by_ms for times in waiting)

    def laggards(self) -> list[int]:
        """The partitions that have nothing more to read, and that keep the next step waiting."""
        step = self._time_of_step(0)
        if step == NEVER:
            return []
        return [
            number
            for number, lane in enumerate(self._lanes)
            if lane.at_end and not lane.idle and lane.clock < step
        ]

    def add(
        self,
        partition: int,
        offset: int,
        examples: Examples,
        clock: int,
        idle: bool,
        now: float,
    ) -> None:
        self._settling.note(examples.steps["at"], self._clock, now)
        lane = self._lanes[partition]
        done = lane.cursor.steps if offset == lane.cursor.offset else 0
        lane.batches.append(_Batch(offset, examples, clock, now, done))
        lane.clock, lane.idle = clock, idle

    def note_fetch(self, partition: int, *, at_end: bool, now: float) -> None:
        """A partition that is not idle holds the clock even at its end: its worker is behind."""
        lane = self._lanes[partition]
        lane.at_end = at_end
        # A full lane is not fetched again, so its end would never be confirmed.
        lane.ended_at = now if at_end and lane.idle and not self.is_full(partition) else None

    def release(self) -> Examples | None:
        clock = safe_clock([_watermark(lane) for lane in self._lanes], self._settling.seconds)
        limit = self._time_of_step(MAX_RELEASED)
        self._was_cut, clock, parts = limit < clock, min(clock, limit), []
        self._clock = max(self._clock, clock)
        for lane in self._lanes:
            while lane.batches:
                batch = lane.batches[0]
                steps = batch.examples.steps
                stop = max(int(np.searchsorted(steps["at"], clock, side="right")), batch.done)
                if stop > batch.done:
                    parts.append(batch.examples.between(batch.done, stop))
                batch.done, lane.cursor = stop, Cursor(batch.offset, stop)
                if stop < len(steps):
                    break
                lane.batches.popleft()
        return Examples.merged(parts) if parts else None

    def cursors(self) -> list[Cursor]:
        return [lane.cursor for lane in self._lanes]

    def is_full(self, partition: int) -> bool:
        batches, share = self._lanes[partition].batches, 3 * MAX_RELEASED // len(self._lanes)
        waiting = sum(len(batch.examples.steps) - batch.done for batch in batches)
        return waiting >= min(max(share, MIN_WAITING), MAX_WAITING)

    def _time_of_step(self, number: int) -> int:
        batches = [batch for lane in self._lanes for batch in lane.batches]
        times = [batch.examples.steps["at"][batch.done :] for batch in batches]
        if sum(map(len, times)) <= number:
            return NEVER
        return int(np.partition(np.concatenate(times), number)[number])


def _watermark(lane: _Lane) -> Watermark:
    clocks = np.array([batch.clock for batch in lane.batches], np.int64)
    read_at = np.array([batch.read_at for batch in lane.batches])
    return Watermark(lane.clock, lane.ended_at, clocks, read_at)
