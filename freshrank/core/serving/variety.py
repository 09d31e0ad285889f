"""`max_per`: how many items of a list may share a value, and where to find others."""

from collections.abc import Iterable, Iterator, Mapping
from functools import reduce
from itertools import pairwise
from operator import or_

import numpy as np

from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.ruled_view import RuledView, greatest
from freshrank.kernels.columns import Array, Ragged
from freshrank.rules.columns import field_bits
from freshrank.rules.tree import Field
from freshrank.schema.tokens import FIELD_MASK, VALUE_MASK
from freshrank.state.items.catalogue import Catalogue

_TRIED_FOR_EACH = 4  # item that is missing, of the most trending and again of all the others


class Tally:
    """The values that one list has so far. Each is a word of `rules.columns`."""

    def __init__(self, limits: Mapping[int, int]) -> None:
        self._limits = limits  # by a field's bits
        self._room: dict[int, int] = {}
        self.full: set[int] = set()

    def add(self, values: Iterable[int]) -> None:
        room, limits = self._room, self._limits
        for value in values:
            room[value] = (room[value] if value in room else limits[value & FIELD_MASK]) - 1
            if room[value] <= 0:
                self.full.add(value)


class Variety:
    """One surface's `max_per`. An item counts towards each value that it has, and may have none."""

    def __init__(self, max_per: Mapping[str, int], catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._fields = {field_bits(Field("item", name)): Field("item", name) for name in max_per}
        self._limits = dict(zip(self._fields, max_per.values(), strict=True))

    def tally(self, earlier: Array | None = None, times: int = 1) -> Tally:
        """That of a list which begins with those keys, under limits so many times as high."""
        tally = Tally({bits: times * limit for bits, limit in self._limits.items()})
        if earlier is not None and len(earlier):
            tally.add(self._values(earlier).values.tolist())
        return tally

    def may_exceed(self, lists: Array, times: int = 1) -> Array:
        """A quick sieve of [lists, any] keys: false only for one within the limits so raised."""
        values, least = self._values(lists.ravel()), times * min(self._limits.values())
        owners = np.arange(len(lists)).repeat(np.diff(values.starts[:: max(lists.shape[1], 1)]))
        ordered = values.values[np.lexsort((values.values, owners))]
        is_over = (ordered[least:] == ordered[:-least]) & (owners[least:] == owners[:-least])
        return np.bincount(owners[least:][is_over], minlength=len(lists)) > 0

    def admitted(self, keys: Array, tally: Tally, most: int) -> list[int]:
        """The indices of the first `most` keys that fit in turn, which the tally gains."""
        found: list[int] = []
        for index, values in enumerate(self._each(keys)):
            if len(found) == most:
                break
            if tally.full.isdisjoint(values):
                tally.add(values)
                found.append(index)
        return found

    def more(self, view: ItemView, tally: Tally, barred: Array, count: int) -> list[int]:
        """Up to `count` keys of the view that fit. If they are fewer, no other does."""
        assert isinstance(view, RuledView)
        table, found = view.table, list[int]()
        left, dropped = view.mask.copy(), set[int]()
        left[table.rows(barred)] = False
        while len(found) < count:
            left &= ~self._having(tally.full - dropped, view)
            dropped |= tally.full
            if not len(rows := np.flatnonzero(left)):
                break
            tried, slots = _TRIED_FOR_EACH * count, table.slots[rows]
            trending = greatest(rows, view.trend_levels[slots] * (slots >= 0), tried)
            # One author may lead the trends by thousands of items, so look all over as well.
            rows = np.append(trending, rows[:: -max(len(rows) // tried, 1)])
            keys = table.keys[list(dict.fromkeys(rows.tolist()))]
            found += keys[self.admitted(keys, tally, count - len(found))].tolist()
            left[rows] = False
        return found

    def make_room(self, chosen: Array, drawn: Array, tally: Tally) -> Array:
        """Reorder a list, whose tally this is, so that its draws fit once its last keys go.

        Return that order. A draw that would have to displace more than one entry becomes 0. That
        depends on no other draw, and no two share a value, so their propensities stay exact.
        """
        positions, is_displaced = np.flatnonzero(drawn[: len(chosen)]), np.zeros(len(chosen), bool)
        for position, values in zip(positions, self._each(drawn[positions]), strict=True):
            full = tally.full.intersection(values)
            if len(full) > 1 or drawn[position] in chosen:
                drawn[position] = 0
            elif full:
                entries = enumerate(self._each(chosen))
                is_displaced[max(at for at, own in entries if not full.isdisjoint(own))] = True
        return np.argsort(is_displaced, kind="stable")

    def alike(self, key: int, keys: Array) -> Array:
        """Which of the keys are this one, or share a value with it."""
        values, alike = self._values(np.append(key, keys)), keys == key
        owners = np.arange(-1, len(keys)).repeat(values.sizes)
        shared = (values.values[:, None] == values.row(0)).any(1)
        alike[owners[shared & (owners >= 0)]] = True
        found: Array = alike
        return found

    def count_alike(self, key: int, view: ItemView) -> int:
        """Of the view's items, which this is one of."""
        assert isinstance(view, RuledView)
        values = set(self._values(np.array([key])).values.tolist())
        return max(int(np.count_nonzero(self._having(values, view) & view.mask)), 1)

    def _having(self, values: set[int], view: RuledView) -> Array:
        """By row of the view's table."""
        having = np.zeros(len(view.mask), bool)
        for bits, field in self._fields.items():
            if own := [value & VALUE_MASK for value in values if value & FIELD_MASK == bits]:
                having |= view.table.column(field).has(own)
        return having

    def _values(self, keys: Array) -> Ragged:
        starts, words = self._catalogue.values(keys)
        fields = words[::2] & FIELD_MASK
        own = np.flatnonzero(reduce(or_, (fields == bits for bits in self._fields)))
        return Ragged(own.searchsorted(starts >> 1), words[2 * own])

    def _each(self, keys: Array) -> Iterator[list[int]]:
        starts, values = (column.tolist() for column in self._values(keys))
        return (values[start:stop] for start, stop in pairwise(starts))
