"""How long after its window the recent feedback came, and so how long a closed window must wait."""

import math

import numpy as np

from freshrank.columns import Array, Record
from freshrank.jit import routine
from freshrank.models.base import HEADS

# By head: the share of feedback to wait for, and how much must have come before any is waited for.
# The rest is learned as corrections. Waiting for a dislike keeps the clicks waiting too.
_AWAITED, _LEAST = np.array([0.8, 0.5]), np.array([1, 10])
_MEMORY = 128
_MOST_CORRECTED = 30.0
_PER_OCTAVE, _SHORTEST, _BINS = 8, 1 / 64, 192  # bin 0 is on time; the others are in windows

DELAYS = np.dtype(  # one for each head
    [
        ("seen", "<i8"),
        ("wait_ms", "<i8"),
        ("corrected", "<f8"),  # lately, beyond the share that is not waited for
        ("latest", "u1", (_MEMORY,)),  # a ring of bins
        ("counts", "<i4", (_BINS,)),
    ]
)


@routine
def observe(delays: Array, head: int, late_ms: int, window_ms: int) -> None:
    """Note one piece of feedback. `late_ms` is 0 if it came within its window."""
    own, found = delays[head], 0
    if late_ms > 0:
        octaves = math.log2(max(late_ms / (window_ms * _SHORTEST), 1.0))
        found = min(1 + math.ceil(_PER_OCTAVE * octaves), _BINS - 1)
    place = own.seen % _MEMORY
    own.counts[own.latest[place]] -= own.seen >= _MEMORY
    own.counts[found] += 1
    own.latest[place] = found
    own.seen += 1
    if own.seen >= _LEAST[head]:
        own.wait_ms = _quantile_ms(own, _AWAITED[head], window_ms)


@routine
def may_correct(delays: Array, head: int) -> bool:
    """Whether a correction may train the shared weights. A model has long moved on from the rows
    that a burst of them corrects, and would overshoot by all of it."""
    fits: bool = delays[head].corrected < _MOST_CORRECTED
    delays[head].corrected += fits
    return fits


@routine
def note_learned(delays: Array, head: int) -> None:
    """A true label has been learned in time, which leaves room for corrections."""
    room = (1 - _AWAITED[head]) / _AWAITED[head]
    delays[head].corrected = max(delays[head].corrected - room, 0.0)


@routine
def wait_ms(delays: Array) -> int:
    longest = 0
    for head in range(HEADS):
        longest = max(longest, delays[head].wait_ms)
    return longest


@routine
def _quantile_ms(own: Record, share: float, window_ms: int) -> int:
    """The upper edge of the bin that holds it."""
    found, below = 0, own.counts[0]
    while below < share * min(own.seen, _MEMORY):
        found += 1
        below += own.counts[found]
    return math.ceil(window_ms * _SHORTEST * 2 ** ((found - 1) / _PER_OCTAVE)) if found else 0
