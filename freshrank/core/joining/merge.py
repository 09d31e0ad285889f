"""The event-time merge: how far the clock may go, given how far each source has been read."""

import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, concat, take
from freshrank.kernels.jit import kernel
from freshrank.schema.events import BEGINNING, BLOCK, NEVER, NO_EVENTS, Events

MAX_WAITING = 50_000  # rows of one source, beyond which the shell stops reading it
_LIVE_SHARE, _MIN_LIVE_S = 0.1, 0.2  # of `settle`, for which live events wait


class Watermark(NamedTuple):
    """How far one source has been read. Wall times are seconds on any steady scale."""

    complete_through: int  # nothing still unread is at or before this event time
    ended_at: float | None  # when a fetch last found nothing more; None if more is known to come
    times: Array  # [waiting]: the event times of what waits to be released
    read_at: Array  # [waiting]: and when each was read


def safe_clock(sources: Sequence[Watermark], settle_s: float) -> int:
    """The time through which every source has had its say.

    A source at its end might still get something older. It stops holding back an event once a
    fetch, `settle_s` after that event was read, has again found nothing.
    """
    settled = BEGINNING
    if ends := [source.ended_at for source in sources if source.ended_at is not None]:
        read_by = min(ends) - settle_s
        settled = max(s.times[s.read_at <= read_by].max(initial=BEGINNING) for s in sources)
    return min(
        int(s.complete_through if s.ended_at is None else max(s.complete_through, settled))
        for s in sources
    )


class Settling:
    """How long a source at its end holds back the others: less while only live events come.

    Passing a live event too soon moves the clock by a moment. In an old log, which is sent far
    faster than it happened, the same wait can stand for hours.

    An event is live if it is less than `settle_s` older than `present_ms()`. Without that, none is.
    """

    def __init__(self, settle_s: float, present_ms: Callable[[], int] | None = None) -> None:
        self.is_live = False
        self._settle_s, self._present_ms = settle_s, present_ms
        self._live_s = min(settle_s, max(settle_s * _LIVE_SHARE, _MIN_LIVE_S))
        self._old_at = -math.inf  # when an old event was last read

    @property
    def seconds(self) -> float:
        return self._live_s if self.is_live else self._settle_s

    @property
    def is_short(self) -> bool:
        return self.seconds < self._settle_s

    def note(self, times: Array, clock: int, now: float) -> None:
        """Events of these times have been read. Those behind the clock cannot move it."""
        if self._present_ms and len(ahead := times[times > clock]):
            if ahead.min() < self._present_ms() - 1000 * self._settle_s:
                self._old_at = now
            self.is_live = now - self._old_at > self._settle_s


def in_order(parts: Iterable[Events]) -> Events:
    """Interleave by `at`; at equal times, feedback comes before impressions."""
    events = concat(list(parts) or [NO_EVENTS])
    return take(events, np.lexsort((events.rows["kind"], events.rows["at"])))


@dataclass
class _Source:
    is_ordered: bool
    events: Events = NO_EVENTS
    read_at: Array = field(default_factory=lambda: np.zeros(0))
    ended_at: float | None = None
    is_idle: bool = False
    through: int = BEGINNING  # it is complete so far, whatever it holds
    limit: int = NEVER  # and, beyond that, only so far


class Merge:
    """Holds back a partition's events until they can be released in time order.

    A source that is `unordered` has several writers. Its rows come with their `at`, and say
    nothing of those to come: only `through` and `promise` do.
    """

    def __init__(
        self,
        sources: Iterable[int],
        clock: int,
        horizon_ms: int,
        settle_s: float,
        present_ms: Callable[[], int] | None = None,
        unordered: Container[int] = (),
    ) -> None:
        self.clock = clock
        self._sources = {source: _Source(source not in unordered) for source in sources}
        self._horizon_ms = int(horizon_ms)
        self._settling = Settling(settle_s, present_ms)
        self._last_read_at: float | None = None

    @property
    def is_live(self) -> bool:
        """Whether all that has lately moved the clock had only just happened."""
        return self._settling.is_live

    def add(
        self,
        source: int,
        events: Events,
        *,
        at_end: bool,
        now: float,
        is_idle: bool = False,
        through: int = BEGINNING,
    ) -> None:
        """Note one fetch, even an empty one. At its end, an idle source holds back nothing.

        `through` is how far it has been read, if more than these events shows that.
        """
        waiting = self._sources[source]
        waiting.ended_at, waiting.is_idle = now if at_end else None, is_idle and at_end
        waiting.through, waiting.limit = max(waiting.through, through), NEVER
        if len(events.rows) or self._last_read_at is None:
            self._last_read_at = now
        if len(events.rows):
            self._settling.note(events.rows["ts"], self.clock, now)
            waiting.events = concat([waiting.events, events])
            waiting.read_at = np.append(waiting.read_at, np.full(len(events.rows), now))

    def promise(self, source: int, limit: int, ended_at: float | None) -> None:
        """Until the next `add`: those of its writers that are behind have come as far as `limit`,
        and the others had nothing more at `ended_at`."""
        self._sources[source].limit, self._sources[source].ended_at = limit, ended_at

    def release(self) -> Events:
        """Move the clock as far as is safe, and hand over the events up to it."""
        if not self.waiting():
            return NO_EVENTS
        heard = [one for one in self._sources.values() if len(one.read_at) or not one.is_idle]
        watermarks = [self._watermark(source) for source in heard]
        limit = min(max(source.through, source.limit) for source in heard)
        self.clock = max(self.clock, min(safe_clock(watermarks, self._settling.seconds), limit))
        released = []
        for source in self._sources.values():
            if (is_due := source.events.rows["at"] <= self.clock).any():
                released.append(take(source.events, np.flatnonzero(is_due)))
                source.events = take(source.events, np.flatnonzero(~is_due))
                source.read_at = source.read_at[~is_due]
        if not released:
            return NO_EVENTS
        events = in_order(released)
        # Left as it is, an absurd timestamp would stay its user's newest moment for good.
        rows = events.rows
        np.minimum(rows["ts"], rows["at"], out=rows["ts"], where=rows["kind"] != BLOCK)
        return events

    def waiting(self) -> int:
        return sum(len(source.read_at) for source in self._sources.values())

    def waiting_from(self, users: Array) -> Events:
        """The events of these users that have been read but not released, in order."""
        parts = []
        for source in self._sources.values():
            rows = source.events.rows
            if len(rows) and len(theirs := _rows_of(rows, users)):
                self._restamp(source)
                parts.append(take(source.events, theirs))
        return in_order(parts)

    def newest(self) -> int:
        """Where the clock will stand once all that has been read is released."""
        waiting = [source for source in self._sources.values() if len(source.read_at)]
        for source in waiting:
            self._restamp(source)
        return max((int(one.events.rows["at"].max()) for one in waiting), default=self.clock)

    def waiting_offsets(self, source: int) -> Array:
        """Of each row, in the order of reading."""
        return self._sources[source].events.rows["offset"]

    def first_waiting_offset(self, source: int) -> int | None:
        offsets = self.waiting_offsets(source)
        return int(offsets[0]) if len(offsets) else None

    def is_full(self, source: int) -> bool:
        return _is_full(self._sources[source])

    def quiet_ms(self) -> int | None:
        """For how long every source has surely had nothing; None while any event is outstanding."""
        sources = self._sources.values()
        ends = [s.ended_at for s in sources if s.ended_at is not None and s.limit == NEVER]
        if self.waiting() or len(ends) < len(sources) or self._last_read_at is None:
            return None
        return max(int(1000 * (min(ends) - self._last_read_at - self._settling.seconds)), 0)

    def _restamp(self, source: _Source) -> int:
        """As `stamp` does, by the clock as it is now."""
        rows = source.events.rows
        if source.is_ordered:
            return stamp(rows, self.clock, self._horizon_ms)
        times = np.maximum(rows["at"], self.clock, out=rows["at"])
        last = times.max(initial=self.clock)
        before = times.max(initial=self.clock, where=times < last)
        return int(before if last - before > self._horizon_ms else last)

    def _watermark(self, source: _Source) -> Watermark:
        rows, trusted = source.events.rows, self._restamp(source)
        # A leap in time with no event after it may be a bad clock, so it waits for a quiet spell.
        read_at = np.where(rows["at"] > trusted, self._last_read_at or 0.0, source.read_at)
        reached = trusted if source.is_ordered else BEGINNING
        if _is_full(source):  # it is not fetched, so it can wait for no further fetch
            return Watermark(max(reached, source.through), None, rows["at"], read_at)
        times = rows["at"]
        if self._settling.is_short:  # a live event shows that the time before its wait has passed
            wait_s, sure = self._settling.seconds, times <= trusted
            read_at = np.append(read_at, read_at[sure] - wait_s)
            times = np.append(times, times[sure] - round(1000 * wait_s))
        # More events may share the last time read.
        return Watermark(max(reached - 1, source.through), source.ended_at, times, read_at)


def _is_full(source: _Source) -> bool:
    """What an unordered source waits for may lie further on in it. Its writers bound it."""
    if source.is_ordered or len(source.read_at) < MAX_WAITING:
        return len(source.read_at) >= MAX_WAITING
    return bool(np.count_nonzero(source.events.rows["at"] <= source.through) >= MAX_WAITING)


@kernel
def _rows_of(rows: Array, users: Array) -> Array:
    maybe = np.zeros(1024, np.bool_)  # rules out nearly every other user at a glance
    for user in users:
        maybe[user & 1023] = True
    found, count = np.empty(len(rows), np.int64), 0
    for row in range(len(rows)):
        if maybe[rows[row].user & 1023]:
            found[count] = row
            for user in users:
                if user == rows[row].user:
                    count += 1
                    break
    return found[:count]


@kernel
def stamp(rows: Array, clock: int, horizon_ms: int) -> int:
    """Give each row the time at which it applies, and return the latest that can be trusted.

    That time never goes back. A leap of more than the horizon counts only once the next message
    bears it out, so that one absurd timestamp cannot drag the clock with it.
    """
    at = trusted = clock
    start = 0
    while start < len(rows):
        stop = start + max(rows[start].slate, 1)
        ts = 0 if rows[start].kind == BLOCK else rows[start].ts  # that is no event time
        if stop < len(rows) and at - horizon_ms <= rows[stop].ts < ts - horizon_ms:
            ts = rows[stop].ts
        if stop < len(rows) or ts <= at + horizon_ms:
            trusted = max(at, ts)
        at = max(at, ts)
        for row in range(start, stop):
            rows[row].at = at
        start = stop
    return trusted
