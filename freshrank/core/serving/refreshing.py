"""When the published list of a user who does nothing is made anew."""

import numpy as np

from freshrank.config import Settings
from freshrank.kernels.columns import Array
from freshrank.messages import DAY_MS
from freshrank.schema.events import BEGINNING

_IDLE_AFTER_MS = 30 * DAY_MS
_LEAST_LIFETIME_MS = 1000


def idle_until(clock: int) -> int:
    """A user with no event after this gets no new list unasked, so that theirs expires at last."""
    return max(clock - _IDLE_AFTER_MS, BEGINNING)


class Schedule:
    """The times after a user's last event at which their list is due.

    One is when their last window has closed and been learned. The others are 1, 4, 9... times
    `list_lifetime`: a user's chance to return falls as they stay idle, and for a given number of
    lists, those served are freshest if their rate goes with the root of that chance.

    Both methods take a time for each user's last event, and one or as many other times.
    """

    def __init__(self, settings: Settings) -> None:
        self._lifetime_ms = max(int(settings.list_lifetime), _LEAST_LIFETIME_MS)
        self._learned_ms = int(
            settings.window
            + settings.settle
            + settings.commit_interval
            + settings.flush_interval
            + settings.publish_interval
        )

    def first_after(self, as_of: Array, at_ms: Array | int) -> Array:
        idle = np.maximum(at_ms - as_of, 0)
        step = self._lifetime_ms * (self._steps(idle) + 1) ** 2
        return np.asarray(
            as_of + np.where(idle < self._learned_ms, step.clip(max=self._learned_ms), step)
        )

    def last_until(self, as_of: Array, at_ms: Array | int) -> Array:
        idle = np.maximum(at_ms - as_of, 0)
        step = self._lifetime_ms * self._steps(idle) ** 2
        return np.asarray(
            as_of + np.where(idle < self._learned_ms, step, step.clip(min=self._learned_ms))
        )

    def _steps(self, idle: Array) -> Array:
        return np.asarray(np.sqrt(idle // self._lifetime_ms), np.int64)
