"""Notices when clicks stop arriving while impressions flow, so that no model learns the silence.

The evidence is the clicks that the impressions since the last click should have brought. Each user
adds only a little, so one who never clicks proves nothing. Once it is overwhelming, windows that
close are not trusted, nor are those that were open when clicks came back.
"""

import numpy as np

from freshrank.columns import Array, Record
from freshrank.examples import SERIAL_BITS, Examples, Step
from freshrank.jit import kernel, routine
from freshrank.models.tables import CHANGED, ArrayTable, Table

MISSING_CLICKS = 30.0
MAX_PER_USER = 2.0
MIN_CLICKS = 100  # before that many, the click rate is not known well enough to miss any
_RATE_MEMORY = 5000  # clicks
_LEAD_HALF_LIFE = 10  # windows
_USER_SLOTS = 4096
_REMEMBERED_RANGES = 4096

_STATE = np.dtype(
    [
        ("clicks", "<i8"),
        ("recent_clicks", "<f8"),
        ("recent_shown", "<f8"),
        ("shown", "<i8"),  # since the last click
        ("missing", "<f8"),
        ("overdue_at", "<i8"),  # when `missing` became overwhelming
        ("lead_ms", "<f8"),  # how long that has lately preceded honest clicks, as after a burst
        ("lead_at", "<i8"),
        ("outages", "<i8"),
        ("ongoing", "<i8"),
        ("doubted_through", "<i8"),
        ("ranges", "<i8"),
    ]
)
_USER = np.dtype([("clicks", "<i8"), ("missing", "<f8")])
_RANGE = np.dtype([("outage", "<i8"), ("first", "<i8"), ("last", "<i8")])  # of serials


class OutageGuard:
    def __init__(self, window_ms: int) -> None:
        self._window_ms = int(window_ms)
        self._state = ArrayTable(1, _STATE, served=False)
        self._users = ArrayTable(_USER_SLOTS, _USER, served=False)
        self._ranges = ArrayTable(_REMEMBERED_RANGES, _RANGE, served=False)

    @property
    def ongoing(self) -> bool:
        return bool(self._state.values["ongoing"][0])

    def doubted(self, examples: Examples) -> Array:
        """Which steps carry labels that must not be learned."""
        steps, users = examples.steps, examples.views.facts["user"].copy()
        outage = _judge(self._state.values, self._users.values, steps, users, self._window_ms)
        self._state.marks[:] = self._users.marks[:] = CHANGED
        doubted = outage > 0
        self._remember(outage[doubted], steps["serial"][doubted])

        # A click that arrives after all has nothing to correct: its impression was never learned.
        late = np.flatnonzero(steps["kind"] == Step.CORRECTED)
        serials = steps["serial"][late]
        for _, first, last in self._ranges.values[self._ranges.marks > 0].tolist():
            doubted[late] |= (first <= serials) & (serials <= last)
        return doubted

    def tables(self) -> dict[str, Table]:
        return {"state": self._state, "users": self._users, "ranges": self._ranges}

    def _remember(self, outages: Array, serials: Array) -> None:
        """A partition's windows close in the order of their serials, so a range covers them."""
        ranges, state = self._ranges.values, self._state.values[0]
        partitions = serials >> SERIAL_BITS
        for outage, partition in sorted(set(zip(outages, partitions, strict=True))):
            own = serials[(outages == outage) & (partitions == partition)]
            same = (ranges["outage"] == outage) & (ranges["first"] >> SERIAL_BITS == partition)
            if same.any():
                ranges["last"][same] = np.maximum(ranges["last"][same], own.max())
            else:
                slot = state["ranges"] % _REMEMBERED_RANGES
                ranges[slot], self._ranges.marks[slot] = (outage, own.min(), own.max()), CHANGED
                state["ranges"] += 1


@kernel
def _judge(states: Array, slots: Array, steps: Array, users: Array, window_ms: int) -> Array:
    """For each closing window, the number of the outage that spoils it, or 0."""
    state, outage = states[0], np.zeros(len(steps), np.int64)
    for i, step in enumerate(steps):
        if step.kind == Step.CLICKED:
            _hear_click(state, step.at, window_ms)
        elif step.kind == Step.SHOWN:
            _expect_click(state, slots[users[step.view_row] % len(slots)], step.at)
        elif step.kind == Step.CLOSED or step.kind == Step.CLOSED_EARLY:
            if not state.ongoing and _is_silent(state, step.at, window_ms):
                state.ongoing = True
                state.outages += 1
            if state.ongoing or (state.outages and step.at < state.doubted_through):
                outage[i] = state.outages
    return outage


@routine
def _expect_click(state: Record, user: Record, at: int) -> None:
    state.shown += not state.ongoing
    if state.missing >= MISSING_CLICKS:
        return
    if user.clicks != state.clicks:
        user.clicks, user.missing = state.clicks, 0.0
    rate = (state.recent_clicks + 1) / (state.recent_shown + 10)
    added = min(rate, MAX_PER_USER - user.missing)
    user.missing += added
    state.missing += added
    state.overdue_at = at


@routine
def _hear_click(state: Record, at: int, window_ms: int) -> None:
    if state.ongoing:
        state.doubted_through = at + window_ms
    elif state.missing >= MISSING_CLICKS:
        state.lead_ms = max(at - state.overdue_at, _lead_ms(state, at, window_ms))
        state.lead_at = at
    kept = 1 - 1 / _RATE_MEMORY
    state.recent_clicks = kept * state.recent_clicks + 1
    state.recent_shown = kept * state.recent_shown + state.shown
    state.clicks += 1
    state.shown = state.missing = state.ongoing = 0


@routine
def _is_silent(state: Record, at: int, window_ms: int) -> bool:
    if state.clicks < MIN_CLICKS or state.missing < MISSING_CLICKS:
        return False
    return bool(at - state.overdue_at > min(2 * _lead_ms(state, at, window_ms), window_ms))


@routine
def _lead_ms(state: Record, at: int, window_ms: int) -> float:
    half_lives = max(at - state.lead_at, 0) / (_LEAD_HALF_LIFE * window_ms)
    return float(min(state.lead_ms, window_ms) * 0.5**half_lives)
