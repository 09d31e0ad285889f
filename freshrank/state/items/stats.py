"""What the trainer knows about each item: frequency, class, trend and co-clicked neighbours."""

from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.kernels.columns import Array, distinct
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.kernels.trees import LevelSumTree, SumTree
from freshrank.messages import ItemStats
from freshrank.schema.events import NEVER
from freshrank.state.items import buckets, coclicks
from freshrank.state.items.changes import Reader
from freshrank.state.items.coclicks import Links

HYSTERESIS = 0.05  # a class changes only this far beyond the cut, as a share of clicked items
_BIRTH = np.dtype([("key", "<i8"), ("ms", "<i8")])  # the key tells if the slot has changed hands
_CLASSES = np.array(["low", "high"], object)


class _Names:
    """A table of strings."""

    served, trained = True, False

    def __init__(self, rows: int) -> None:
        self.values: Array = np.full(rows, None, object)
        self.dirty: Array = np.zeros(rows, np.uint8)

    def read(self, rows: Array) -> Array:
        return np.frombuffer(msgspec.msgpack.encode(self.values[rows].tolist()), np.uint8)

    def write(self, rows: Array, values: Array) -> None:
        self.values[rows] = msgspec.msgpack.decode(values.tobytes(), type=list[str])

    def clear(self, rows: Array) -> None:
        self.values[rows] = None


class Items:
    """The statistics of at most `max_items` items, each in a slot that its other tables share."""

    def __init__(self, settings: Settings) -> None:
        slots = settings.max_items // buckets.WAYS * buckets.WAYS
        self.table = buckets.ItemTable(slots)
        self.neighbours = coclicks.Neighbours(slots)
        self._names = _Names(slots)
        self._births = ArrayTable(slots, _BIRTH)
        self._totals = ArrayTable(1, buckets.TOTALS)
        self._half_lives = (float(settings.frequency_half_life), float(settings.trending_half_life))
        self._frequent_share = settings.frequent_share
        self._evicted: set[str] = set()
        self._tracks_evictions = False
        self._restated: Array = np.zeros(slots, bool)
        # Only UniRec's prior reads these, and they catch up when it does.
        self._live, self._trends = SumTree(slots), LevelSumTree(slots)
        self._unsummed = Reader(self.table.changes)

    def observe(self, items: Array, clicked: Array, names: Mapping[int, str]) -> Array:
        """Admit the items in order, counting a click for those that are `clicked`.

        Return the slots that went to a new item.
        """
        table, totals = self.table, self._totals.values
        all_taken = [np.zeros(0, np.int64)]
        self._totals.dirty[:] = CHANGED
        while len(items):
            done, taken, counted = buckets.observe(
                table.values, table.keys, totals, self._half_lives, items, clicked
            )
            if len(taken):
                all_taken.append(distinct(taken))
                self._name_arrivals(all_taken[-1], names)
            self._mark(np.append(taken, counted))
            if totals["clicks"][0] > totals["next_cut"][0]:
                self._reclassify()
            items, clicked = items[done:], clicked[done:]
        return np.concatenate(all_taken)

    def pair(self, items: Array, earlier: Array, ages_s: Array | None = None) -> None:
        """Link each clicked item with the items that its user clicked just before."""
        table, gaps_s = self.neighbours, np.zeros(earlier.shape, np.float32)
        gaps_s[:] = 0 if ages_s is None else ages_s
        slots, earlier_slots = self.slots(items), self.slots(earlier)
        table.make_room(np.append(slots, earlier_slots[:, : coclicks.PAIRED_CLICKS]))
        lists = table.lists, table.places, table.dirty
        coclicks.pair(*lists, items, slots, earlier, earlier_slots, gaps_s)

    def note_births(self, slots: Array, at_ms: Array) -> None:
        """The items in these distinct slots were first listed or shown then."""
        births = self._births.values
        births["key"][slots], births["ms"][slots] = self.table.keys[slots], at_ms
        self._births.dirty[slots] = self.table.dirty[slots] = CHANGED
        self.table.note(slots)

    def births(self, slots: Array) -> Array:
        """As noted, or NEVER."""
        births = self._births.read(slots)
        is_noted = (slots >= 0) & (births["key"] == self.table.keys[slots])
        return np.where(is_noted, births["ms"], NEVER)

    def convert(self, frequency_half_life: int, trending_half_life: int) -> None:
        """Restate levels that were counted under those half-lives, keeping each present count."""
        clicks, then = self._totals.values["clicks"][0], (frequency_half_life, trending_half_life)
        if then == self._half_lives:
            return
        level, trend = clicks / np.array(self._half_lives) - clicks / np.array(then)
        for name, shift in {"level": level, "born_level": level, "trend": trend}.items():
            column = self.table.values[name]
            column[column > 0] = (column[column > 0] + shift).clip(min=1e-9)  # 0 is "never"
        self._mark(np.flatnonzero(self.table.dirty))

    @property
    def capacity(self) -> int:
        return len(self.table.dirty)

    def count(self) -> tuple[int, int]:
        """All of them, and the frequent ones."""
        return int(np.count_nonzero(self.table.dirty)), int(np.count_nonzero(self.table.high))

    def keys(self, slots: Array) -> Array:
        return _at(self.table.keys, slots)

    def are_frequent(self, slots: Array) -> Array:
        return _at(self.table.high, slots)

    def frequencies(self, slots: Array) -> Array:
        levels = _at(self.table.values["level"], slots)
        now = self._totals.values["clicks"][0] / self._half_lives[0]
        return np.where(levels > 0, np.exp2(levels - now), 0)

    def trend_levels(self, slots: Array) -> Array:
        return _at(self.table.values["trend"], slots)

    def census(self) -> tuple[int, float]:
        """How many are live, and the level of all their trends together."""
        self._sum_up()
        return int(self._live.root), self._trends.root

    def draw(self, evenly: Array, by_trend: Array) -> Array:
        """The slot under each point from 0 to 1, with the live items laid end to end."""
        self._sum_up()
        return np.append(self._live.find(evenly), self._trends.find(by_trend))

    def links(self, slots: Array) -> Links:
        lists = self.neighbours.read(slots)
        return Links(self.slots(lists["key"]), lists["weight"], lists["gap_s"])

    def slots(self, keys: Array) -> Array:
        """Each key's slot, or -1."""
        return buckets.find_all(self.table.keys, keys.ravel()).reshape(keys.shape)

    def names(self, keys: Array) -> list[str | None]:
        slots = self.slots(keys)
        names = self._names.values[slots]
        names[slots < 0] = None
        found: list[str | None] = names.tolist()
        return found

    def stats(self, slots: Array) -> Iterator[ItemStats]:
        classes = _CLASSES.take(self.table.high[slots])
        columns = self._names.values[slots], self.frequencies(slots), classes
        return map(ItemStats, *(column.tolist() for column in columns))

    def pop_changes(self) -> dict[str, ItemStats | None]:
        """The items clicked, admitted, reclassified or (None) evicted since the last call."""
        slots = np.flatnonzero(self._restated)
        changes: dict[str, ItemStats | None] = dict.fromkeys(self._evicted)
        changes.update(zip(self._names.values[slots].tolist(), self.stats(slots), strict=True))
        self._evicted, self._restated[slots] = set(), False
        return changes

    def replace(self, before: "Items") -> None:
        """Make the next `pop_changes` overwrite or withdraw all that `before` had stated."""
        self._restated[:] = self.table.dirty > 0
        if self._tracks_evictions:
            self._evicted.update(before._names.values[before._names.dirty > 0])

    def track_evictions(self) -> None:
        """Only for a shell that calls `pop_changes`. In any other, their names would pile up."""
        self._tracks_evictions = True

    def tables(self) -> dict[str, Table]:
        return {
            "items": self.table,
            "names": self._names,
            "neighbours": self.neighbours,
            "totals": self._totals,
            "births": self._births,
        }

    def _mark(self, slots: Array) -> None:
        self.table.dirty[slots], self._restated[slots] = CHANGED, True
        self.table.note(slots)

    def _sum_up(self) -> None:
        if self._unsummed.is_behind:
            changed = self._unsummed.pop()
            slots = np.arange(self.capacity) if changed is None else distinct(changed)
            self._live.set(slots, self.table.keys[slots] != 0)
            self._trends.set(slots, self.table.values["trend"][slots])

    def _name_arrivals(self, slots: Array, names: Mapping[int, str]) -> None:
        replaced = slots[self._names.dirty[slots] > 0]
        if self._tracks_evictions:
            self._evicted.update(self._names.values[replaced])
        linked = replaced[self.neighbours.lists["key"][self.neighbours.places[replaced], 0] != 0]
        self.neighbours.clear(linked)
        self.neighbours.dirty[linked] = CHANGED
        self._names.values[slots] = [names[key] for key in self.table.keys[slots].tolist()]
        self._names.dirty[slots] = CHANGED

    def _reclassify(self) -> None:
        """Cut the clicked items anew, as often as costs little beside the clicks themselves."""
        items, totals = self.table.values, self._totals.values
        slots = np.flatnonzero(self.table.clicked)
        levels, was_high = items["level"][slots], self.table.high[slots]
        margins = np.array([-HYSTERESIS, HYSTERESIS])
        leave, enter = np.quantile(levels, (1 - self._frequent_share + margins).clip(0, 1))
        flipped = slots[np.where(was_high, levels < leave, levels > enter)]
        items["high"][flipped] ^= 1
        self._mark(flipped)
        clicks = totals["clicks"][0]
        totals["next_cut"] = clicks + min(clicks // 8, max(1024, len(slots) // 8))


def _at(column: Array, slots: Array) -> Array:
    """Slot -1 reads as zero."""
    values: Array = column[slots] * (slots >= 0)
    return values
