"""What the trainer knows about each item: frequency, class, trend and co-clicked neighbours.

A decayed count is stored as a level, log2(count) + clicks seen / half-life. Levels need no
upkeep between an item's clicks, and compare directly. Level 0 means never clicked.
"""

import math
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from freshrank.columns import Array
from freshrank.config import Settings
from freshrank.jit import kernel, routine
from freshrank.messages import ItemStats
from freshrank.models.tables import CHANGED, ArrayTable, Table
from freshrank.models.unirec.inputs import Links
from freshrank.state import coclicks

HYSTERESIS = 0.05  # a class changes only this far beyond the cut, as a share of clicked items
_WAYS = 16  # an item may live in any slot of its bucket; a full bucket evicts its rarest

_ITEM = np.dtype(
    [
        ("key", "<i8"),
        ("level", "<f8"),
        ("trend", "<f8"),
        ("born_level", "<f8"),  # what one click was worth on arrival; spares a new item eviction
        ("arrival", "<i8"),
        ("high", "<i8"),
    ]
)
_TOTALS = np.dtype([("clicks", "<i8"), ("arrivals", "<i8"), ("next_cut", "<i8")])


class _Names:
    """A table of strings."""

    served, trained = True, False

    def __init__(self, rows: int) -> None:
        self.values: Array = np.full(rows, None, object)
        self.marks: Array = np.zeros(rows, np.uint8)

    def read(self, rows: Array) -> Array:
        return np.frombuffer(msgspec.msgpack.encode(self.values[rows].tolist()), np.uint8)

    def write(self, rows: Array, values: Array) -> None:
        self.values[rows] = msgspec.msgpack.decode(values.tobytes(), type=list[str])

    def clear(self, rows: Array) -> None:
        self.values[rows] = None


class Items:
    """At most `max_items` items, each in a slot that the item's other tables share."""

    def __init__(self, settings: Settings) -> None:
        slots = settings.max_items // _WAYS * _WAYS
        self._items = ArrayTable(slots, _ITEM)
        self._names = _Names(slots)
        self._neighbours = ArrayTable((slots, coclicks.NEIGHBOURS), coclicks.NEIGHBOUR)
        self._totals = ArrayTable(1, _TOTALS)
        self._half_lives = (float(settings.frequency_half_life), float(settings.trending_half_life))
        self._frequent_share = settings.frequent_share
        self._evicted: set[str] = set()
        self._restated: Array = np.zeros(slots, bool)

    def observe(self, items: Array, clicked: Array, names: Mapping[int, str]) -> Array:
        """Admit the items in order, counting a click for those that are `clicked`.

        Return the slots that went to a new item.
        """
        totals, done = self._totals.values, 0
        taken = [np.zeros(0, np.int64)]
        self._totals.marks[:] = CHANGED
        while done < len(items):
            slots = np.empty(len(items) - done, np.int64)
            count = _observe(
                self._items.values, totals, self._half_lives, items[done:], clicked[done:], slots
            )
            taken.append(np.unique(~slots[:count][slots[:count] < 0]))
            self._name_arrivals(taken[-1], names)
            changed = np.where(slots[:count] < 0, ~slots[:count], slots[:count])
            changed = changed[(slots[:count] < 0) | clicked[done : done + count]]
            self._items.marks[changed], self._restated[changed] = CHANGED, True
            done += count
            if totals["clicks"][0] > totals["next_cut"][0]:
                self._reclassify()
        return np.concatenate(taken)

    def pair(self, items: Array, earlier: Array, ages_s: Array | None = None) -> None:
        """Link each clicked item with the items that its user clicked just before."""
        table, gaps_s = self._neighbours, np.zeros(earlier.shape, np.float32)
        gaps_s[:] = 0 if ages_s is None else ages_s
        slots, earlier_slots = self.slots(items), self.slots(earlier)
        coclicks.pair(table.values, table.marks, items, slots, earlier, earlier_slots, gaps_s)

    @property
    def capacity(self) -> int:
        return len(self._items.marks)

    def occupied(self) -> Array:
        return np.flatnonzero(self._items.marks > 0)

    def keys(self, slots: Array) -> Array:
        return self._column("key", slots)

    def are_frequent(self, slots: Array) -> Array:
        return self._column("high", slots) > 0

    def frequencies(self, slots: Array) -> Array:
        return self._counts(self._column("level", slots), self._half_lives[0])

    def trends(self, slots: Array) -> Array:
        return self._counts(self._column("trend", slots), self._half_lives[1])

    def links(self, slots: Array) -> Links:
        lists = self._neighbours.read(slots)
        return Links(self.slots(lists["key"]), lists["weight"], lists["gap_s"])

    def slots(self, keys: Array) -> Array:
        """Each key's slot, or -1."""
        return _slots(self._items.values, keys.ravel()).reshape(keys.shape)

    def names(self, keys: Array) -> list[str | None]:
        slots = self.slots(keys)
        return [self._names.values[slot] if slot >= 0 else None for slot in slots.tolist()]

    def neighbours(self, recent_clicks: Array, count: int) -> Array:
        """For each row of clicked items, the keys most often clicked near them, padded with 0."""
        return coclicks.gather(self._neighbours.values, self.slots(recent_clicks), count)

    def trending(self, count: int) -> Array:
        return self._top("trend", count)

    def newest(self, count: int) -> Array:
        return self._top("arrival", count)

    def stats(self, slots: Array) -> Iterator[ItemStats]:
        items = self._items.read(slots)
        frequencies = self.frequencies(slots).tolist()
        for name, frequency, high in zip(
            self._names.values[slots], frequencies, items["high"], strict=True
        ):
            yield ItemStats(name, frequency, "high" if high else "low")

    def pop_changes(self) -> dict[str, ItemStats | None]:
        """The items clicked, admitted, reclassified or (None) evicted since the last call."""
        changes: dict[str, ItemStats | None] = dict.fromkeys(self._evicted)
        changes |= {stats.item: stats for stats in self.stats(np.flatnonzero(self._restated))}
        self._evicted, self._restated[:] = set(), False
        return changes

    def tables(self) -> dict[str, Table]:
        return {
            "items": self._items,
            "names": self._names,
            "neighbours": self._neighbours,
            "totals": self._totals,
        }

    def _column(self, field: str, slots: Array) -> Array:
        """Slot -1 reads as zero."""
        return np.where(slots < 0, 0, self._items.values[field][slots])

    def _counts(self, levels: Array, half_life: float) -> Array:
        now = self._totals.values["clicks"][0] / half_life
        return np.where(levels > 0, np.exp2(levels - now), 0)

    def _top(self, field: str, count: int) -> Array:
        items = self._items.read(np.flatnonzero(self._items.marks))
        items = items[items[field] > 0]
        if len(items) > count:
            items = items[np.argpartition(-items[field], count)[:count]]
        return items["key"][np.argsort(-items[field], kind="stable")]

    def _name_arrivals(self, slots: Array, names: Mapping[int, str]) -> None:
        replaced = slots[self._names.marks[slots] > 0]
        self._evicted.update(self._names.values[replaced])
        self._neighbours.clear(replaced)
        self._neighbours.marks[replaced] = CHANGED
        self._names.values[slots] = [
            names[key] for key in self._items.values["key"][slots].tolist()
        ]
        self._names.marks[slots] = CHANGED

    def _reclassify(self) -> None:
        """Cut the clicked items anew, as often as costs little beside the clicks themselves."""
        items, totals = self._items.values, self._totals.values
        slots = np.flatnonzero(self._items.marks)
        slots = slots[items["level"][slots] > 0]
        levels, was_high = items["level"][slots], items["high"][slots] > 0
        margins = np.array([-HYSTERESIS, HYSTERESIS])
        leave, enter = np.quantile(levels, (1 - self._frequent_share + margins).clip(0, 1))
        flipped = slots[np.where(was_high, levels < leave, levels > enter)]
        items["high"][flipped] ^= 1
        self._items.marks[flipped], self._restated[flipped] = CHANGED, True
        clicks = totals["clicks"][0]
        totals["next_cut"] = clicks + min(clicks // 8, max(1024, len(slots) // 8))


@routine
def _first_slot(items: Array, key: int) -> int:
    return key % (len(items) // _WAYS) * _WAYS


@routine
def _find(items: Array, key: int) -> int:
    first = _first_slot(items, key)
    for slot in range(first, first + _WAYS):
        if key and items[slot].key == key:
            return slot
    return -1


@routine
def _rarest(items: Array, key: int) -> int:
    first = _first_slot(items, key)
    victim, least = first, math.inf
    for slot in range(first, first + _WAYS):
        worth = max(items[slot].level, items[slot].born_level) if items[slot].key else -math.inf
        if worth < least:
            victim, least = slot, worth
    return victim


@routine
def _add_click(level: float, now: float) -> float:
    return now + math.log2(1 + 2 ** (level - now)) if level else now


@kernel
def _slots(items: Array, keys: Array) -> Array:
    slots = np.empty(len(keys), np.int64)
    for i, key in enumerate(keys):
        slots[i] = _find(items, key)
    return slots


@kernel
def _observe(
    items: Array,
    totals: Array,
    half_lives: tuple[float, float],
    keys: Array,
    clicked: Array,
    slots: Array,
) -> int:
    """Stop when a cut is due, and return how many were done. A new item's slot is inverted."""
    total = totals[0]
    for i, key in enumerate(keys):
        slot = slots[i] = _find(items, key)
        if slot < 0:
            slot = _rarest(items, key)
            slots[i] = ~slot
            total.arrivals += 1
            item = items[slot]
            item.key, item.arrival = key, total.arrivals
            item.born_level = total.clicks / half_lives[0]
            item.level = item.trend = item.high = 0
        if clicked[i]:
            total.clicks += 1
            items[slot].level = _add_click(items[slot].level, total.clicks / half_lives[0])
            items[slot].trend = _add_click(items[slot].trend, total.clicks / half_lives[1])
            if total.clicks > total.next_cut:
                return i + 1
    return len(keys)
