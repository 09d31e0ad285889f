"""Work that the trainer repeats, without letting it take over the trainer's time."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

_MAX_SHARE = 0.2  # of the trainer's time, for publishing and again for checkpoints


class PeriodicTask:
    """Work that is owed, done at an interval that stretches if the work is slow."""

    def __init__(self, interval_s: float) -> None:
        self.owed = False
        self._interval_s = interval_s
        self._after = time.monotonic() + interval_s

    @property
    def is_due(self) -> bool:
        return self.owed and time.monotonic() >= self._after

    @property
    def overdue_s(self) -> float:
        return time.monotonic() - self._after

    @contextmanager
    def doing(self) -> Iterator[None]:
        started, self.owed = time.monotonic(), False
        yield
        self._after = started + max(self._interval_s, (time.monotonic() - started) / _MAX_SHARE)
