"""An early warning from the clicks as they arrive, a window before the labels can give one.

The windows that close just after clicks stop lack only some of theirs. By the time that their
labels are clearly too few, a model would have learned them.
"""

import numpy as np

from freshrank.core.training.labels.shortfall import MIN_CLICKS, SUSPECT, count_rate, weight
from freshrank.kernels.columns import Record
from freshrank.kernels.jit import routine

ARRIVALS = np.dtype(
    [
        ("clicks", "<f8"),  # decayed
        ("shown", "<f8"),
        ("known", "<i8"),
        ("evidence", "<f8"),
        ("warned_at", "<i8"),
        ("warning", "<i8"),
    ]
)
NONE, FRESH, HEEDED = range(3)


@routine
def hear(state: Record, shown: int, clicks: int, at: int) -> None:
    """Note an impression or a click. Impressions come in bursts, so it errs often and briefly."""
    if state.known >= MIN_CLICKS:
        state.evidence = min(max(state.evidence + weight(state, shown, clicks), 0.0), 2 * SUSPECT)
    count_rate(state, shown, clicks)
    if state.evidence < SUSPECT / 2:
        state.warning = NONE
    elif state.evidence >= SUSPECT and state.warning == NONE:
        state.warning, state.warned_at = FRESH, at
