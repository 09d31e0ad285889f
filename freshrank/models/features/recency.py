"""Dense inputs that say what a user has been doing lately."""

import math

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop, routine
from freshrank.schema.features import UserFeatures
from freshrank.schema.heads import BUILT_IN

_SPANS = np.array([1, 3, 8, 20, 60])  # closed impressions
_OUTCOMES = len(BUILT_IN)  # a user's record keeps those of clicks and dislikes
WIDTH = _OUTCOMES * len(_SPANS) + 8
REPEATS = 3


def repeats(exposure: Array) -> Array:
    """[rows, REPEATS]: how often the item was shown to this user, and how lately it was shown and
    clicked. All are 0 for a first showing."""
    out = np.empty((len(exposure), REPEATS), np.float32)
    _repeats(exposure, out)
    return out


def describe(views: UserFeatures) -> Array:
    """Recent label rates, and how long ago the last impression and each kind of event was."""
    out = np.empty((len(views.facts), WIDTH), np.float32)
    _describe(views.facts, views.history, views.ages_s, out)
    return out


@loop
def _describe(facts: Array, history: Array, ages_s: Array, out: Array) -> None:
    for row in range(len(facts)):
        fact, rates, rest = facts[row], out[row], out[row, _OUTCOMES * len(_SPANS) :]
        for i, longest in enumerate(_SPANS):
            span = min(fact.closed, longest)
            for head in range(_OUTCOMES):
                hits = _count_bits(fact.outcomes[head] & ((1 << span) - 1))
                rates[head * len(_SPANS) + i] = (2 * hits - span) / (span + 1)
        since_shown_s = fact.since_shown_ms / 1000
        rest[0] = _log_scale(since_shown_s)
        rest[1] = math.exp(-since_shown_s / 10) if since_shown_s >= 0 else 0
        rest[2] = since_shown_s == 0
        for kind in range(3):
            rest[3 + kind] = _log_scale(ages_s[row, kind, 0] if history[row, kind, 0] else -1)
        rest[6], rest[7] = _log_of_next(fact.closed) / 3, _log_of_next(fact.open)


@loop
def _repeats(exposure: Array, out: Array) -> None:
    for row, own in enumerate(exposure):
        out[row, 0] = _log_of_next(own.shown)
        out[row, 1] = (3 - _log_scale(own.since_shown_s)) / 4
        out[row, 2] = (3 - _log_scale(own.since_clicked_s)) / 4


@routine
def _count_bits(bits: int) -> int:
    """LLVM turns this loop into one instruction."""
    count = 0
    while bits:
        bits &= bits - 1
        count += 1
    return count


@routine
def _log_scale(seconds: float) -> float:
    """Seconds to years land between -1 and 2.5; a value that is unknown (negative) lands above."""
    return 3.0 if seconds < 0 else _log_of_next(seconds) / 5 - 1


@routine
def _log_of_next(value: float) -> float:
    """`log1p`, as precise as an input needs to be and several times faster."""
    return math.log(np.float32(1 + value))
