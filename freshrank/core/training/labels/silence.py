"""Notices when a declared kind of feedback stops, and says which of its labels are unknown.

Once none has come where `MISSING_CLICKS` were due, closed windows wait, for at most `PATIENCE`
windows. If the feedback was only late, they are learned whole. Otherwise they are learned without
that one label, as are all later ones until the kind flows again. If it has proved to come in
batches, each window waits that long for the next, and the head learns from those that it reaches.
"""

import numpy as np

from freshrank.core.training.labels.shortfall import MIN_CLICKS, MISSING_CLICKS, PATIENCE
from freshrank.kernels.columns import Record
from freshrank.kernels.jit import routine
from freshrank.schema.events import NEVER

FLOWING, DOUBTED, RESUMED, STOPPED = range(4)
NEVER_CAME = 10_000  # impressions, after which a kind that has had no feedback is reported

_ENOUGH = 10  # labels, to show that a kind flows again or that it was only late
_RATE_MEMORY = 500  # labels at least, and a horizon: that holds a whole period of any batches
_MOST_OWED = 10.0
_GAPS = 4

SILENCE = np.dtype(  # one for each head; it counts witnesses, and only the first part of a label
    [
        ("begun", "<i8"),
        ("declared_at", "<i8"),  # before it, some worker did not accept this kind
        ("labels", "<f8"),  # halved now and then, and without the gaps
        ("shown", "<f8"),
        ("halved_at", "<i8"),
        ("known", "<i8"),  # the labels so far
        ("heard_at", "<i8"),
        ("shown_since", "<i8"),
        ("phase", "<i8"),
        ("phase_at", "<i8"),
        ("flowing", "<i8"),  # labels since the last silence
        ("doubts", "<i8", (2,)),  # the times between which the feedback was first missed
        ("found", "<i8"),  # labels that have come since for the impressions between them
        ("batch_ms", "<i8"),  # the length of a long silence whose feedback came in the end
        ("silent_at", "<i8"),
        ("owed", "<f8"),  # how many labels the head has lately been taught too few
        ("gap_for", "<i8"),  # the doubt that the latest gap comes from
        ("gaps", "<i8", (_GAPS, 2)),  # the latest first: windows that closed between these times
    ]
)


@routine
def hear_impression(state: Record, at: int, horizon_ms: int) -> None:
    state.shown, state.shown_since = state.shown + 1, state.shown_since + 1
    if state.labels < _RATE_MEMORY or state.phase != FLOWING:
        state.halved_at = at
    elif at > state.halved_at + horizon_ms:
        state.labels, state.shown, state.halved_at = state.labels / 2, state.shown / 2, at
    if state.known < MIN_CLICKS or state.shown_since * _rate(state) < MISSING_CLICKS:
        return
    state.flowing, state.silent_at = 0, at
    if state.phase == FLOWING:
        state.phase, state.phase_at, state.found = DOUBTED, at, 0
        state.doubts[0], state.doubts[1] = state.heard_at, at


@routine
def hear_feedback(state: Record, is_first: bool, shown_at: int, at: int, window_ms: int) -> None:
    """`is_first` of its label. `shown_at` is its impression's time if it is late, or else NEVER."""
    state.known, state.flowing = state.known + is_first, state.flowing + is_first
    state.heard_at, state.shown_since = at, 0
    if at > state.silent_at + state.batch_ms:
        state.batch_ms = 0
    if is_first and state.doubts[0] <= shown_at <= state.doubts[1]:
        state.found += 1
        if state.found == _ENOUGH and at > state.doubts[1] + PATIENCE * window_ms:
            state.batch_ms = at - state.doubts[0]
    if state.phase == DOUBTED:  # impressions come in bursts, so a short silence means nothing
        state.phase, state.phase_at = RESUMED if at > state.phase_at + window_ms else FLOWING, at
    elif state.phase == STOPPED and state.flowing >= _ENOUGH:
        state.phase, state.gaps[0, 1] = FLOWING, at + window_ms


@routine
def holds(state: Record, closed_at: int, clock: int, patient_at: int, window_ms: int) -> bool:
    """Whether the oldest window must wait. If it need not, its verdict is made.

    `patient_at` is the present, quiet time included, or NEVER if the window can wait no longer.
    """
    if state.phase == DOUBTED:
        awaits_batch = state.batch_ms and clock < state.heard_at + 1.5 * state.batch_ms
        if patient_at < (closed_at if awaits_batch else state.phase_at) + PATIENCE * window_ms:
            return True
        if awaits_batch:
            _add_gap(state, closed_at, closed_at + 1)
        elif clock > state.phase_at + window_ms:
            state.phase = STOPPED
            _add_gap(state, closed_at, NEVER)
        else:  # the impressions have stopped too
            state.phase = FLOWING
    elif state.phase == RESUMED:
        if patient_at < state.phase_at + window_ms:  # late feedback may still be catching up
            return True
        state.phase = FLOWING
        if state.found < _ENOUGH:
            _add_gap(state, closed_at, state.phase_at + window_ms)
    return False


@routine
def is_in_gap(state: Record, closed_at: int) -> bool:
    found = False
    for gap in range(_GAPS):
        found |= state.gaps[gap, 0] <= closed_at < state.gaps[gap, 1]
    return found


@routine
def note_window(state: Record, is_known: bool) -> None:
    """A witness's window is learned, with or without a label of this kind."""
    if is_known:
        state.owed = min(state.owed + _rate(state), _MOST_OWED)
    else:
        state.shown = max(state.shown - 1, 0.0)


@routine
def note_label(state: Record) -> None:
    state.labels, state.owed = state.labels + 1, max(state.owed - 1, 0.0)


@routine
def may_stand_in(state: Record) -> bool:
    """Whether late feedback on a window in a gap is learned. It has no zero of its own to correct,
    but while the lag lasts it makes up for those that are being learned now."""
    return bool(state.owed >= 1)


@routine
def _add_gap(state: Record, start: int, stop: int) -> None:
    if state.gap_for == state.doubts[1]:  # one silence makes one gap
        state.gaps[0, 1] = stop
        return
    state.gap_for = state.doubts[1]
    for gap in range(_GAPS - 1, 0, -1):
        state.gaps[gap, 0], state.gaps[gap, 1] = state.gaps[gap - 1, 0], state.gaps[gap - 1, 1]
    state.gaps[0, 0], state.gaps[0, 1] = start, stop


@routine
def _rate(state: Record) -> float:
    return float(state.labels / max(state.shown, 1.0))
