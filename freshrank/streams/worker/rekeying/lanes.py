"""How far in event time a partition of an input has been copied, and whether it must pause."""

import time
from collections import deque
from collections.abc import Collection

from freshrank.core.joining.merge import MAX_WAITING, stamp
from freshrank.kernels.columns import Array
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.topics.reports import Frontier, now_ms


class Lane:
    """One partition of an input topic, from which copies may come.

    It runs ahead of the slowest by about `room` rows at most, since they wait in their owners'
    memory until that one has caught up.
    """

    def __init__(self, clock: int, horizon_ms: int, room: int = MAX_WAITING) -> None:
        self.time = clock  # all that it has given is due by then, but for a leap at its end
        self.ended_at: float | None = None  # when it last had nothing more; None while behind
        self._horizon_ms, self._room = int(horizon_ms), room
        self._ahead: deque[tuple[int, int]] = deque()  # a time, and the rows copied up to it
        self._rows_ahead = 0

    def stamp(self, rows: Array) -> None:
        """Give its next events the times at which they are due."""
        self.time = stamp(rows, self.time, self._horizon_ms)

    def note_copied(self, rows: int) -> None:
        if rows:
            self._ahead.append((self.time, rows))
            self._rows_ahead += rows

    def note_fetch(self, fetched: Slice, now: float, *, is_held_up: bool, is_paused: bool) -> None:
        """A producer's open transaction counts as its end when it is first met, and again once it
        `is_held_up` for too long. A lane that `is_paused` cannot confirm its end."""
        is_met = fetched.behind_open_transaction and fetched.end > fetched.start
        at_end = fetched.at_end or is_met or is_held_up
        if is_paused or (fetched.records and not at_end):
            self.ended_at = None
        elif at_end:
            self.ended_at = now

    def is_full(self, pace: int) -> bool:
        """Given the event time of the slowest in the deployment."""
        while self._ahead and self._ahead[0][0] <= pace:
            self._rows_ahead -= self._ahead.popleft()[1]
        return self._rows_ahead >= self._room


def frontier_of(lanes: Collection[Lane], waits_at: int | None = None) -> Frontier:
    now = time.monotonic()
    behind = [lane.time for lane in lanes if lane.ended_at is None]
    ended_at = min((lane.ended_at for lane in lanes if lane.ended_at is not None), default=now)
    ended_ms = now_ms() - round(1000 * (now - ended_at))
    return Frontier(min(behind, default=None), ended_ms, waits_at)
