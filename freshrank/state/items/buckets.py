"""Which item holds which slot, and its decayed counts.

A decayed count is stored as a level, log2(count) + clicks seen / half-life. Levels need no
upkeep between an item's clicks, and compare directly. Level 0 means never clicked.
"""

import math

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, prefetch, routine
from freshrank.kernels.tables import ArrayTable
from freshrank.state.items.changes import Changes

WAYS = 16  # an item may live in any slot of its bucket; a full bucket evicts its rarest
ITEM = np.dtype(
    [
        ("key", "<i8"),
        ("level", "<f8"),
        ("trend", "<f8"),
        ("born_level", "<f8"),  # what one click was worth on arrival; spares a new item eviction
        ("arrival", "<i8"),
        ("high", "<i8"),
    ]
)
TOTALS = np.dtype([("clicks", "<i8"), ("arrivals", "<i8"), ("next_cut", "<i8")])

_AHEAD = 16  # keys whose buckets are on their way from memory


class ItemTable(ArrayTable):
    """Rows of ITEM, with narrow copies of what is searched or counted over many of them."""

    def __init__(self, slots: int) -> None:
        super().__init__(slots, ITEM)
        self.keys: Array = np.zeros(slots, np.int64)
        self.clicked: Array = np.zeros(slots, bool)
        self.high: Array = np.zeros(slots, bool)
        self.changes = Changes(slots // 4)

    def write(self, rows: Array, values: Array) -> None:
        super().write(rows, values)
        self.note(rows)

    def clear(self, rows: Array) -> None:
        super().clear(rows)
        self.note(rows)

    def note(self, rows: Array) -> None:
        """Whoever writes to `values` calls this."""
        _copy_out(self.values, rows, self.keys, self.clicked, self.high)
        self.changes.extend(rows)


@routine
def prefetch_bucket(held: Array, key: int) -> None:
    first = _first_slot(held, key)
    prefetch(held, first)
    prefetch(held, first + WAYS // 2)


@routine
def find(held: Array, key: int) -> int:
    """A bucket fills from its start, and no slot is ever left empty again."""
    first = _first_slot(held, key)
    for slot in range(first, first + WAYS):
        if not held[slot]:
            break
        if held[slot] == key:
            return slot
    return -1


@kernel
def find_all(held: Array, keys: Array) -> Array:
    slots = np.empty(len(keys), np.int64)
    for i in range(len(keys)):
        _look_ahead(held, keys, i)
        slots[i] = find(held, keys[i]) if keys[i] else -1
    return slots


@kernel
def observe(
    items: Array,
    held: Array,
    totals: Array,
    half_lives: tuple[float, float],
    keys: Array,
    clicked: Array,
) -> tuple[int, Array, Array]:
    """Stop when a cut is due. Return how many were done, the slots taken and those clicked."""
    total, done = totals[0], 0
    taken, counted = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
    arrivals = clicks = 0
    while done < len(keys) and total.clicks <= total.next_cut:
        _look_ahead(held, keys, done)
        key = keys[done]
        slot = find(held, key)
        if slot < 0:
            slot = taken[arrivals] = _rarest(items, _first_slot(held, key))
            arrivals += 1
            total.arrivals += 1
            item = items[slot]
            held[slot], item.key, item.arrival = key, key, total.arrivals
            item.born_level = total.clicks / half_lives[0]
            item.level = item.trend = item.high = 0
        if clicked[done]:
            counted[clicks] = slot
            clicks += 1
            total.clicks += 1
            items[slot].level = _add_click(items[slot].level, total.clicks / half_lives[0])
            items[slot].trend = _add_click(items[slot].trend, total.clicks / half_lives[1])
        done += 1
    return done, taken[:arrivals], counted[:clicks]


@routine
def _first_slot(held: Array, key: int) -> int:
    return key % (len(held) // WAYS) * WAYS


@routine
def _look_ahead(held: Array, keys: Array, at: int) -> None:
    if at + _AHEAD < len(keys):
        prefetch_bucket(held, keys[at + _AHEAD])


@routine
def _rarest(items: Array, first: int) -> int:
    victim, least = first, math.inf
    for slot in range(first, first + WAYS):
        if not items[slot].key:
            return slot
        worth = max(items[slot].level, items[slot].born_level)
        if worth < least:
            victim, least = slot, worth
    return victim


@routine
def _add_click(level: float, now: float) -> float:
    return now + math.log2(1 + 2 ** (level - now)) if level else now


@kernel
def _copy_out(items: Array, slots: Array, keys: Array, clicked: Array, high: Array) -> None:
    for slot in slots:
        item = items[slot]
        keys[slot], clicked[slot], high[slot] = item.key, item.level > 0, item.high > 0
