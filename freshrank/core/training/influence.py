"""Bounds how much one user can change what the others see.

Each bound is a token bucket that other users' events refill, so it holds a user to a share of the
traffic at any size of feed. An event beyond it still trains that user's own weights.
"""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, loop, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.messages import DAY_MS
from freshrank.schema.examples import Examples, Step
from freshrank.schema.tokens import mix

# A witness also counts towards the guards' click rate, in which a user has far less say.
PRIVATE, SHARED, WITNESS = range(3)


class _Limit(NamedTuple):
    name: int
    burst: float  # events, which a day also refills
    share: float  # of each event of the other users


_LABELS, _ITEM_LABELS = _Limit(1, 1000.0, 1 / 50), _Limit(2, 5.0, 1 / 20)
_CLICKS, _ITEM_CLICKS = _Limit(3, 1000.0, 1 / 50), _Limit(4, 3.0, 1 / 20)
_CORRECTIONS, _ITEM_CORRECTIONS = _LABELS._replace(name=5), _ITEM_LABELS._replace(name=6)
_WITNESSES, _CLICK_WITNESSES = _Limit(7, 5.0, 1 / 16), _Limit(8, 5.0, 1 / 16)

# A bucket that loses its slot starts full again, once in about as many events as there are slots.
_BUCKET = np.dtype([("check", "<i4"), ("spent", "<f4"), ("events", "<u4"), ("at_s", "<u4")])
_WHOLE_FEED = 0
_AHEAD = 8  # steps, whose buckets are on their way from memory


class _Tables(NamedTuple):
    buckets: Array
    bucket_marks: Array
    events: Array  # so far, of the whole feed or of an item; it wraps around
    event_marks: Array


class Influence:
    """The buckets of each user, and of each user with each item, in hashed tables."""

    def __init__(self, max_items: int) -> None:
        slots = 1 << (max_items - 1).bit_length()
        self._buckets = ArrayTable(max(4 * slots, 1 << 16), _BUCKET, served=False)
        self._events = ArrayTable(max(slots, 1 << 14), np.uint32, served=False)

    def judge(self, examples: Examples) -> Array:
        """PRIVATE, SHARED or WITNESS for each impression, click and correction, in order."""
        says, buckets, events = np.zeros(len(examples.steps), np.int8), self._buckets, self._events
        tables = _Tables(buckets.values, buckets.dirty, events.values, events.dirty)
        _judge(tables, examples.steps, examples.views.facts["user"].copy(), says)
        return says

    def tables(self) -> dict[str, Table]:
        return {"buckets": self._buckets, "events": self._events}


@loop
def _judge(tables: _Tables, steps: Array, users: Array, says: Array) -> None:
    for i, step in enumerate(steps):
        later = steps[min(i + _AHEAD, len(steps) - 1)]
        if later.view_row >= 0:
            on_item, _ = _limits(later.kind)
            key = mix(mix(on_item.name, later.item), users[later.view_row])
            prefetch(tables.buckets, key & len(tables.buckets) - 1)
        if step.view_row < 0:
            continue
        user, at_s, (on_item, in_all) = users[step.view_row], step.at // 1000, _limits(step.kind)
        if _spend(tables, on_item, step.item, user, at_s) and _spend(
            tables, in_all, _WHOLE_FEED, user, at_s
        ):
            limit = _CLICK_WITNESSES if step.kind == Step.CLICKED else _WITNESSES
            may_witness = step.kind != Step.CORRECTED
            says[i] = SHARED + (may_witness and _spend(tables, limit, _WHOLE_FEED, user, at_s))


@inlined
def _limits(kind: int) -> tuple[_Limit, _Limit]:
    """On one item, and in all."""
    if kind == Step.CLICKED:
        return _ITEM_CLICKS, _CLICKS
    return (_ITEM_LABELS, _LABELS) if kind == Step.SHOWN else (_ITEM_CORRECTIONS, _CORRECTIONS)


@inlined
def _spend(tables: _Tables, limit: _Limit, scope: int, user: int, at_s: int) -> bool:
    """Count the event, and return whether the user's bucket had a token for it."""
    scope = mix(limit.name, scope)
    key, counter = mix(scope, user), scope & len(tables.events) - 1
    slot = key & len(tables.buckets) - 1
    bucket, events, spent = tables.buckets[slot], np.int64(tables.events[counter]), 0.0
    if bucket.check == key >> 32:
        others = (events - np.int64(bucket.events)) & 0xFFFFFFFF
        days = max(at_s - int(bucket.at_s), 0) * 1000 / DAY_MS
        spent = max(bucket.spent - limit.share * others - limit.burst * days, 0.0)
    has_token: bool = spent + 1 <= limit.burst
    tables.events[counter] = bucket.events = events + 1
    bucket.check, bucket.spent, bucket.at_s = key >> 32, spent + has_token, at_s
    tables.bucket_marks[slot] = tables.event_marks[counter] = CHANGED
    return has_token
