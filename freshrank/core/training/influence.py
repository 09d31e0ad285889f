"""Bounds how much one user can change what the others see.

Each bound is a token bucket that other users' events refill, so it holds a user to a share of the
traffic at any size of feed. An event beyond it still trains that user's own weights.

A number is free up to the usual size of its kind. What exceeds that is paid from one more bucket,
and is cut to what the bucket holds.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.core.training.kind_tables import by_kind
from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined, loop, prefetch, routine
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.messages import DAY_MS
from freshrank.schema.examples import Step
from freshrank.schema.heads import Heads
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
_ACTIONS, _ITEM_ACTIONS = _LABELS._replace(name=9), _ITEM_LABELS._replace(name=10)
# In usual sizes, so one value may weigh as much as a user's burst of usual ones. Much less would
# cut an honest long tail short, and bring an absurd value down to one that the model believes.
_EXCESS, _UNDONE_EXCESS = _LABELS._replace(name=11), _LABELS._replace(name=12)

# A kind's usual size is a power of two, which this share of its witnesses' recent labels is below.
_USUAL_SHARE, _SIZE_MEMORY = 0.9, 2000
_LEAST_EXPONENT, _EXPONENTS = -32, 160

# A bucket that loses its slot starts full again, once in about as many events as there are slots.
_BUCKET = np.dtype([("check", "<i4"), ("spent", "<f4"), ("events", "<u4"), ("at_s", "<u4")])
_WHOLE_FEED = 0
_AHEAD = 8  # steps, whose buckets are on their way from memory


class _Tables(NamedTuple):
    buckets: Array
    buckets_dirty: Array
    events: Array  # so far, of the whole feed or of an item; it wraps around
    events_dirty: Array
    keeps_debtors: bool  # whether a slot stays with the bucket that has spent more


class Influence:
    """The token buckets of each user, and of each user with each item, in hashed tables."""

    def __init__(self, max_items: int, heads: Heads) -> None:
        slots = 1 << (max_items - 1).bit_length()
        self._buckets = ArrayTable(max(4 * slots, 1 << 16), _BUCKET, served=False)
        self._events = ArrayTable(max(slots, 1 << 14), np.uint32, served=False)
        self._excess = ArrayTable(max(slots, 1 << 16), _BUCKET, served=False)
        self._sizes = ArrayTable((len(heads), _EXPONENTS), np.float32, served=False)
        self._heads = heads

    def judge(self, steps: Array, columns: Array) -> Array:
        """PRIVATE, SHARED or WITNESS for each step but those that close a window, in order.

        It cuts the `change` of a step that is too large. `columns` is from `head_columns`.
        """
        says, buckets, events = np.zeros(len(steps), np.int8), self._buckets, self._events
        tables = _Tables(buckets.values, buckets.dirty, events.values, events.dirty, False)
        excess = _Tables(self._excess.values, self._excess.dirty, events.values, events.dirty, True)
        _judge(tables, excess, self._sizes.values, steps, columns, says)
        self._sizes.dirty[:] = CHANGED
        return says

    def tables(self) -> dict[str, Table]:
        sizes = by_kind("sizes", self._sizes, self._heads)
        return {"buckets": self._buckets, "events": self._events, "excess": self._excess} | sizes


@loop
def _judge(
    tables: _Tables, excess: _Tables, sizes: Array, steps: Array, columns: Array, says: Array
) -> None:
    """`sizes` is [heads, _EXPONENTS]: a histogram of each numeric kind's labels."""
    for i, step in enumerate(steps):
        later = steps[min(i + _AHEAD, len(steps) - 1)]
        if later.view_row >= 0:
            on_item, _ = _limits(later.kind)
            key = mix(mix(on_item.name, later.item), later.user)
            prefetch(tables.buckets, key & len(tables.buckets) - 1)
        if step.head:
            says[i] = _judge_action(tables, excess, step, sizes[columns[i]])
        elif step.view_row >= 0 and _may_share(tables, step, 1.0):
            limit = _CLICK_WITNESSES if step.kind == Step.CLICKED else _WITNESSES
            may_witness = step.kind != Step.CORRECTED
            says[i] = SHARED + (may_witness and _pays(tables, limit, _WHOLE_FEED, step, 1.0))


@inlined
def _judge_action(tables: _Tables, excess_tables: _Tables, step: Record, sizes: Array) -> int:
    is_witness = not step.undo and _pays(tables, _WITNESSES, _WHOLE_FEED, step, 1.0)
    cost = 1.0
    if step.head & 1:  # numeric: all the parts of one label together cost at most one token
        before = max(float(step.total) - step.change, 0.0)
        if is_witness:
            _move(sizes, before, step.total)
        usual = _usual_size(sizes, max(before, step.total))
        free = min(float(step.total), usual) - min(before, usual)
        excess, limit = abs(step.change - free) / usual, _UNDONE_EXCESS if step.undo else _EXCESS
        paid = _spend(excess_tables, limit, _WHOLE_FEED, step, 0.0, excess)
        if paid < excess:
            step.change = free + math.copysign(paid * usual, step.change)
        cost = abs(free) / usual
    return SHARED + is_witness if _may_share(tables, step, cost) else PRIVATE


@routine
def _move(sizes: Array, before: float, after: float) -> None:
    """Count a label that has grown at its new size."""
    if before:
        sizes[_bin(before)] = max(sizes[_bin(before)] - 1, 0)
    if after:
        sizes[_bin(after)] += 1


@routine
def _usual_size(sizes: Array, own: float) -> float:
    """Of a few labels it leaves out the largest, and with none it follows this one."""
    count = 0.0
    for one in sizes:
        count += one
    found, rank = _bin(own), max(min(_USUAL_SHARE * count, count - 1), count / 2)
    for at in range(_EXPONENTS):
        if rank > 0:
            found, rank = at, rank - sizes[at]
        if count > _SIZE_MEMORY:
            sizes[at] /= 2
    return float(2.0 ** (found + _LEAST_EXPONENT))


@routine
def _bin(size: float) -> int:
    return min(max(math.frexp(size)[1] - _LEAST_EXPONENT, 0), _EXPONENTS - 1)


@inlined
def _may_share(tables: _Tables, step: Record, cost: float) -> bool:
    on_item, in_all = _limits(step.kind)
    if not _pays(tables, on_item, step.item, step, cost):
        return False
    return _pays(tables, in_all, _WHOLE_FEED, step, cost)


@inlined
def _limits(kind: int) -> tuple[_Limit, _Limit]:
    """On one item, and in all."""
    if kind == Step.CLICKED:
        return _ITEM_CLICKS, _CLICKS
    if kind == Step.CORRECTED:
        return _ITEM_CORRECTIONS, _CORRECTIONS
    return (_ITEM_LABELS, _LABELS) if kind == Step.SHOWN else (_ITEM_ACTIONS, _ACTIONS)


@inlined
def _pays(tables: _Tables, limit: _Limit, scope: int, step: Record, cost: float) -> bool:
    return _spend(tables, limit, scope, step, cost, cost) > 0 or not cost


@inlined
def _spend(
    tables: _Tables, limit: _Limit, scope: int, step: Record, least: float, most: float
) -> float:
    """Count the event, and return how many tokens its user has paid: none if not even `least`.

    Each declared kind has buckets of its own.
    """
    scope, at_s = mix(limit.name + (step.head * 256), scope), step.at // 1000
    key, counter = mix(scope, step.user), scope & len(tables.events) - 1
    slot = key & len(tables.buckets) - 1
    bucket, events, spent = tables.buckets[slot], np.int64(tables.events[counter]), 0.0
    is_own, days = bucket.check == key >> 32, max(at_s - int(bucket.at_s), 0) * 1000 / DAY_MS
    if is_own:
        others = (events - np.int64(bucket.events)) & 0xFFFFFFFF
        spent = max(bucket.spent - limit.share * others - limit.burst * days, 0.0)
    paid = min(most, limit.burst - spent) if spent + least <= limit.burst else 0.0
    tables.events[counter], tables.events_dirty[counter] = events + 1, CHANGED
    if is_own or not tables.keeps_debtors or paid > max(bucket.spent - limit.burst * days, 0.0):
        bucket.check, bucket.spent, bucket.at_s = key >> 32, spent + paid, at_s
        bucket.events, tables.buckets_dirty[slot] = events + 1, CHANGED
    return paid
