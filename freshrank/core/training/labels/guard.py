"""The queue in which closed windows wait for late feedback, before any model learns them.

On a punctual feed it is empty. Otherwise it acts as a longer window would: a late click becomes
its impression's label, and every part of every ranker learns the row once, as it was shown.
"""

import numpy as np

from freshrank.core.training.kind_tables import by_kind
from freshrank.core.training.labels import arrivals, delays, holding, shortfall, silence
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.labels.skipped import SkippedRanges
from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import numbered
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.schema.examples import STEP, Step, shown_without
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Head, Heads

MAX_HELD = 1 << 19


class LabelGuard:
    """Holds back the closing of windows. Its result does not depend on how the steps were cut."""

    def __init__(
        self, window_ms: int, horizon_ms: int, heads: Heads = BUILT_IN, capacity: int = MAX_HELD
    ) -> None:
        self._heads = heads
        self._timing = int(window_ms), int(horizon_ms)
        self._ring = ArrayTable(capacity, shortfall.HELD, served=False)
        self._queue = ArrayTable(1, holding.QUEUE, served=False)
        self._delays = ArrayTable(len(heads), delays.DELAYS, served=False)
        self._arrivals = ArrayTable(1, arrivals.ARRIVALS, served=False)
        self._shortfall = ArrayTable(1, shortfall.SHORTFALL, served=False)
        self._silence = ArrayTable(len(heads), silence.SILENCE, served=False)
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
        return bool(closed >= holding.FEW and not self._delays.values["seen"][CLICK_HEAD])

    @property
    def fall(self) -> float | None:
        """After a sudden fall in clicks, their rate as a share of what it was."""
        state = self._shortfall.values[0]
        return float(state["rate_since"] / state["rate_before"]) if state["rate_before"] else None

    @property
    def wait_ms(self) -> int:
        """How much longer than `window` each impression now waits for late feedback."""
        return int(self._queue.values["wait_ms"][0])

    @property
    def stopped(self) -> list[str]:
        """The declared kinds whose feedback has stopped, so that their heads learn nothing."""
        return self._names(self._silence.values["phase"] == silence.STOPPED)

    @property
    def never_came(self) -> list[str]:
        """The declared kinds that have had no feedback on many impressions."""
        state = self._silence.values
        return self._names((state["known"] == 0) & (state["shown_since"] >= silence.NEVER_CAME))

    @property
    def added(self) -> list[Head]:
        """The declared kinds of which the loaded tables know nothing."""
        is_new = self._silence.values["begun"] == 0
        return [
            head
            for head, new in zip(self._heads, is_new, strict=True)
            if new and head not in BUILT_IN
        ]

    def stalls(self) -> list[str]:
        """Why labels are not being learned as their windows close."""
        reasons = {
            "Impressions have come but clicks have stopped, so labels wait.": self.ongoing,
            "Impressions have come but no click has; check its producer.": self.awaits_first_click,
        }
        stalls = [reason for reason, applies in reasons.items() if applies]
        for name in self.stopped:
            stalls.append(f"The feedback {name} has stopped, so its head learns nothing for now.")
        for name in self.never_came:
            stalls.append(f"Impressions have come but no {name} has; check its producer.")
        return stalls

    def serials(self) -> Array:
        """Of the windows held, the oldest first."""
        numbers = self._queue.values["first"][0] + np.arange(len(self))
        serials: Array = self._ring.values["serial"][numbers % len(self._ring.values)]
        return serials

    def release(
        self, steps: Array, says: Array, columns: Array, view_ts: Array, quiet_ms: int = 0
    ) -> Released:
        """Take steps in, and return those whose time has come. Clicks are only heard.

        `says` has each step's influence, `columns` its head, and `view_ts` each view's time.
        """
        self._note_declarations(steps)
        state = holding.State(
            self._ring.values,
            self._ring.dirty,
            self._queue.values,
            self._delays.values,
            self._arrivals.values,
            self._shortfall.values,
            self._silence.values,
            *self._timing,
        )
        room = len(steps) + len(self)
        out = Released(*(np.empty(room, kind) for kind in (STEP, "i1", "i1", "i8", "i4")))
        arriving = holding.Arriving(steps, says, columns, self._closings(steps), view_ts)
        size = holding.release(state, arriving, quiet_ms, out)
        for table in (self._queue, self._delays, self._arrivals, self._shortfall, self._silence):
            table.dirty[:] = CHANGED
        out = Released(*(column[:size] for column in out))
        self._skipped.apply(out.steps, out.fates, out.episodes)
        return out

    def tables(self) -> dict[str, Table]:
        return {
            "held": self._ring,
            "queue": self._queue,
            **by_kind("delays", self._delays, self._heads),
            **by_kind("silence", self._silence, self._heads),
            "arrivals": self._arrivals,
            "shortfall": self._shortfall,
            "skipped": self._skipped.table,
        }

    def _names(self, marked: Array) -> list[str]:
        return [self._heads[column].name for column in np.flatnonzero(marked)]

    def _note_declarations(self, steps: Array) -> None:
        """A kind counts from when this guard first has it, and every worker accepts it."""
        for column in range(len(BUILT_IN), len(self._heads)):
            own = self._silence.values[column]
            if not own["begun"]:
                own["begun"], own["declared_at"] = True, self._queue.values["clock"][0]
            if len(lacking := shown_without(steps, self._heads[column])):
                own["declared_at"] = max(own["declared_at"], steps["at"][lacking[-1]] + 1)

    def _closings(self, steps: Array) -> Array:
        """For each correction, where its window stands among those held and then the steps."""
        kinds, indices = steps["kind"], np.full(len(steps), -1)
        if len(late := np.flatnonzero(kinds == Step.CORRECTED)):
            closed = np.flatnonzero((kinds == Step.CLOSED) | (kinds == Step.CLOSED_EARLY))
            serials = np.concatenate([self.serials(), steps["serial"][np.append(closed, late)]])
            numbers, firsts = numbered(serials)
            where = np.concatenate([np.arange(len(self)), len(self) + closed, indices[late]])
            indices[late] = where[firsts[numbers[-len(late) :]]]
        return indices
