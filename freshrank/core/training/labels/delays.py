"""How long after its window the recent feedback came, and so how long a closed window must wait.

There are two reasons to wait. The latest feedback may be mostly late. Or batches of it may come
again and again, each too large to learn as corrections, with punctual feedback in between.
"""

import math

import numpy as np

from freshrank.core.training.labels.shortfall import PATIENCE
from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import routine
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

# For clicks, dislikes and the declared kinds: the share of the latest feedback to wait for, how
# much must have come before any is, and for how many corrections each that is on time makes room.
_AWAITED, _LEAST = np.array([0.8, 0.5, 0.5]), np.array([1, 10, 10])
_ROOM = np.array([0.25, 1.0, 3.0])
_AWAITED_OF_BATCHES = 0.95
_MEMORY = 128
_MOST_CORRECTED = 30.0  # at once
_PER_OCTAVE, _SHORTEST, _BINS = 8, 1 / 64, 192  # bin 0 is on time; the others are in windows

DELAYS = np.dtype(  # one for each head
    [
        ("seen", "<i8"),
        ("wait_ms", "<i8"),
        ("latest", "u1", (_MEMORY,)),  # a ring of bins
        ("counts", "<i8", (_BINS,)),
        ("corrected", "<f8"),  # lately, of _MOST_CORRECTED
        ("uncorrected", "<f8"),  # what that would be if no window waited
        ("epoch_at", "<i8"),  # an epoch lasts long enough to hold two batches
        ("epoch_seen", "<i8"),
        ("epoch_counts", "<i8", (_BINS,)),  # bin 0 has what corrections could cope with too
        ("epoch_waits_ms", "<i8", (2,)),  # that the last two epochs called for, the latest first
    ]
)


@routine
def observe(delays: Array, head: int, late_ms: int, at: int, window_ms: int) -> None:
    """Note one piece of feedback. `late_ms` is 0 if it came within its window."""
    own, found = delays[head], 0
    if late_ms > 0:
        octaves = math.log2(max(late_ms / (window_ms * _SHORTEST), 1.0))
        found = min(1 + math.ceil(_PER_OCTAVE * octaves), _BINS - 1)
    slot = own.seen % _MEMORY
    own.counts[own.latest[slot]] -= own.seen >= _MEMORY
    own.counts[found] += 1
    own.latest[slot] = found
    own.seen += 1
    if own.seen >= _LEAST[_family(head)]:
        rank = _AWAITED[_family(head)] * min(own.seen, _MEMORY)
        latest_ms = _quantile_ms(own.counts, rank, window_ms)
        own.wait_ms = max(latest_ms, _wait_for_batches_ms(own, head, found, at, window_ms))


@routine
def wait_ms(delays: Array, window_ms: int) -> int:
    longest = 0
    for head in range(len(delays)):
        longest = max(longest, delays[head].wait_ms * _is_awaited(delays, head, window_ms))
    return longest


@routine
def may_correct(delays: Array, head: int, window_ms: int) -> bool:
    """Whether a correction may train the shared weights. A model has long moved on from the rows
    that a burst of them corrects, and would overshoot by all of it. Dislikes that are not waited
    for have nothing else to learn from."""
    fits: bool = delays[head].corrected < _MOST_CORRECTED
    delays[head].corrected += fits
    return fits or (head == DISLIKE_HEAD and not _is_awaited(delays, head, window_ms))


@routine
def note_shown(delays: Array, head: int, window_ms: int) -> None:
    """A declared kind that is not waited for may be corrected as fast as impressions come."""
    if not _is_awaited(delays, head, window_ms):
        delays[head].corrected = 0


@routine
def note_learned(delays: Array, head: int) -> None:
    """Feedback has been learned with its impression."""
    delays[head].corrected = max(delays[head].corrected - _ROOM[_family(head)], 0.0)


@routine
def _is_awaited(delays: Array, head: int, window_ms: int) -> bool:
    """The clicks wait with every other kind, so none of those is waited for if it takes long."""
    return bool(head == CLICK_HEAD or delays[head].wait_ms <= PATIENCE * window_ms)


@routine
def _family(head: int) -> int:
    return min(head, DISLIKE_HEAD + 1)


@routine
def _wait_for_batches_ms(own: Record, head: int, found: int, at: int, window_ms: int) -> int:
    """What two epochs in a row have called for. One outage, once caught up, is no habit."""
    fits = own.uncorrected < _MOST_CORRECTED
    room = _ROOM[_family(head)]
    own.uncorrected = own.uncorrected + fits if found else max(own.uncorrected - room, 0.0)
    own.epoch_counts[0 if fits else found] += 1
    own.epoch_seen += 1
    now_ms = _quantile_ms(own.epoch_counts, _AWAITED_OF_BATCHES * own.epoch_seen, window_ms)
    last_ms, before_ms = own.epoch_waits_ms[0], own.epoch_waits_ms[1]
    if own.epoch_seen >= _MEMORY and at > own.epoch_at + 2 * (max(now_ms, last_ms) + window_ms):
        own.epoch_waits_ms[0], own.epoch_waits_ms[1] = now_ms, last_ms
        own.epoch_at, own.epoch_seen = at, 0
        for one in range(_BINS):
            own.epoch_counts[one] = 0
    return int(min(last_ms, max(now_ms, before_ms)))


@routine
def _quantile_ms(counts: Array, rank: float, window_ms: int) -> int:
    """The upper edge of the bin that holds it."""
    found, below = 0, counts[0]
    while below < rank:
        found += 1
        below += counts[found]
    return math.ceil(window_ms * _SHORTEST * 2 ** ((found - 1) / _PER_OCTAVE)) if found else 0
