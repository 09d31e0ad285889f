"""The queue in which closed windows wait for late feedback, before any model learns them.

On a punctual feed it is empty. Otherwise it acts as a longer window would: a late click becomes
its impression's label, and every part of every ranker learns the row once, as it was shown.
"""

import numpy as np

from freshrank.core.training.labels import arrivals, delays, holding, shortfall
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.labels.skipped import SkippedRanges
from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import numbered
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.schema.examples import STEP, Step
from freshrank.schema.features import CLICKS, HEADS

MAX_HELD = 1 << 19
SKIP_REASONS = {holding.OUTAGE: "click_outage", holding.OVERFLOW: "late_overflow"}


class LabelGuard:
    """Holds back the closing of windows. Its result does not depend on how the steps were cut."""

    def __init__(self, window_ms: int, horizon_ms: int, capacity: int = MAX_HELD) -> None:
        self._timing = int(window_ms), int(horizon_ms)
        self._ring = ArrayTable(capacity, shortfall.HELD, served=False)
        self._queue = ArrayTable(1, holding.QUEUE, served=False)
        self._delays = ArrayTable(HEADS, delays.DELAYS, served=False)
        self._arrivals = ArrayTable(1, arrivals.ARRIVALS, served=False)
        self._shortfall = ArrayTable(1, shortfall.SHORTFALL, served=False)
        self._skipped = SkippedRanges()

    def __len__(self) -> int:
        return int(self._queue.values["end"][0] - self._queue.values["first"][0])

    @property
    def ongoing(self) -> bool:
        """Whether impressions flow but clicks have stopped."""
        return bool(len(self) and self._shortfall.values["silent"][0])

    @property
    def awaits_first_click(self) -> bool:
        closed = self._queue.values["end"][0]
        return bool(closed >= holding.FEW and not self._delays.values["seen"][CLICKS])

    @property
    def fall(self) -> float | None:
        """After a sudden fall in clicks, their rate as a share of what it was."""
        state = self._shortfall.values[0]
        return float(state["rate_since"] / state["rate_before"]) if state["rate_before"] else None

    @property
    def wait_ms(self) -> int:
        """How much longer than `window` each impression now waits for late feedback."""
        return int(self._queue.values["wait_ms"][0])

    def serials(self) -> Array:
        """Of the windows held, the oldest first."""
        numbers = self._queue.values["first"][0] + np.arange(len(self))
        serials: Array = self._ring.values["serial"][numbers % len(self._ring.values)]
        return serials

    def release(self, steps: Array, says: Array, view_ts: Array, quiet_ms: int = 0) -> Released:
        """Take steps in, and return those whose time has come. Clicks are only heard.

        `says` has each step's influence, and `view_ts` each view's time.
        """
        state = holding.State(
            self._ring.values,
            self._ring.dirty,
            self._queue.values,
            self._delays.values,
            self._arrivals.values,
            self._shortfall.values,
            *self._timing,
        )
        room = len(steps) + len(self)
        out = Released(*(np.empty(room, kind) for kind in (STEP, np.int8, np.int8, np.int64)))
        size = holding.release(state, steps, says, view_ts, self._closings(steps), quiet_ms, out)
        for table in (self._queue, self._delays, self._arrivals, self._shortfall):
            table.dirty[:] = CHANGED
        out = Released(*(column[:size] for column in out))
        self._skipped.apply(out.steps, out.fates, out.episodes)
        return out

    def tables(self) -> dict[str, Table]:
        return {
            "held": self._ring,
            "queue": self._queue,
            "delays": self._delays,
            "arrivals": self._arrivals,
            "shortfall": self._shortfall,
            "skipped": self._skipped.table,
        }

    def _closings(self, steps: Array) -> Array:
        """For each correction, where its window stands among those held and then the steps."""
        kinds, places = steps["kind"], np.full(len(steps), -1)
        if len(late := np.flatnonzero(kinds == Step.CORRECTED)):
            closed = np.flatnonzero((kinds == Step.CLOSED) | (kinds == Step.CLOSED_EARLY))
            serials = np.concatenate([self.serials(), steps["serial"][np.append(closed, late)]])
            numbers, firsts = numbered(serials)
            where = np.concatenate([np.arange(len(self)), len(self) + closed, places[late]])
            places[late] = where[firsts[numbers[-len(late) :]]]
        return places
