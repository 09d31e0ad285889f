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
_PER_OCTAVE, _SHORTEST, _BINS = 8, 1 / 64, 192  # bin 0 is on time; the others are in windows

DELAYS = np.dtype(  # one for each head
    [
        ("seen", "<i8"),
        ("wait_ms", "<i8"),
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
