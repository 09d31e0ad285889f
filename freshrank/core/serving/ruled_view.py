"""The eligible items that pass a `where` and a `max_age`, and a bounded cache of such views."""

from collections.abc import Callable, Hashable
from functools import cached_property

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems, ItemView
from freshrank.core.serving.item_columns import AllItems
from freshrank.kernels.columns import Array, distinct
from freshrank.rules.evaluation import passing
from freshrank.rules.tree import Condition
from freshrank.schema.events import BEGINNING, NEVER
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader
from freshrank.state.items.stats import Items

MAX_VIEWS = 128
MAX_VIEW_BYTES = 128 << 20  # of them all


class _Members:
    """One set of the table's rows, in each of the forms that have been asked for."""

    def __init__(self, table: AllItems, mask: Array, capacity: int) -> None:
        self._table, self._capacity = table, capacity
        self.mask, self.rows = mask, np.flatnonzero(mask)

    @cached_property
    def keys(self) -> Array:
        return self._table.keys.take(self.rows)

    @cached_property
    def slots(self) -> Array:
        slots = self._table.slots.take(self.rows)
        return slots.compress(slots >= 0)

    @cached_property
    def live(self) -> Array:
        live = np.zeros(self._capacity + 1, bool)
        live[self.slots] = True
        return live


class RuledView(ItemView):
    """The eligible items that pass one rule, in which the user's values already stand."""

    def __init__(
        self,
        items: Items,
        catalogue: Catalogue,
        eligible: EligibleItems,
        table: AllItems,
        rule: Condition,
    ) -> None:
        super().__init__(items, catalogue)
        self._eligible = eligible
        self._rule = rule
        self._epoch = self._followed = -1  # of the table, and the eligible items' revision
        self._cuts = (
            NEVER,
            NEVER,
        )  # cuts after the first, up to the second, give these members
        self.table = table
        self.trend_levels = eligible.trend_levels

    def catch_up(self, cut_ms: int) -> None:
        """After that of the table. An item that was born before the cut is too old."""
        has_changed = self._evaluate() or not self._cuts[0] < cut_ms <= self._cuts[1]
        if has_changed:
            mask, births, capacity = self._passing, self.table.births, self.items.capacity
            is_timed = cut_ms > BEGINNING
            self._members = _Members(
                self.table, mask & (births >= cut_ms) if is_timed else mask, capacity
            )
            oldest = births.take(self._members.rows).min(initial=NEVER) if is_timed else NEVER
            # Partitions' clocks differ, so time may also step back.
            expired = births.max(initial=BEGINNING, where=mask & ~self.mask) if is_timed else 0
            self._cuts = (int(expired), int(oldest)) if is_timed else (BEGINNING - 1, BEGINNING)
        if has_changed or self._followed != self._eligible.revision:
            self._followed = self._eligible.revision
            self._revise()

    def __len__(self) -> int:
        return len(self._members.rows)

    @property
    def mask(self) -> Array:
        """By row of the table."""
        return self._members.mask

    @property
    def size_bytes(self) -> int:
        return 2 * len(self.mask) + self.items.capacity + 24 * len(self)

    @property
    def live(self) -> Array:
        return self._members.live

    @property
    def slots(self) -> Array:
        return self._members.slots

    @property
    def keys(self) -> Array:
        return self._members.keys

    def holds(self, keys: Array) -> Array:
        return self.mask.take(self.table.rows(keys))

    def trending(self, count: int) -> Array:
        return self._top_slots("trending", count, self._eligible.trending, self.trend_levels)

    def arrivals(self, count: int) -> Array:
        numbers = self._eligible.arrival_numbers
        return self._top_slots("arrivals", count, self._eligible.arrivals, numbers)

    def newest(self, count: int) -> Array:
        def among_own(size: int) -> Array:
            return greatest(self.keys, self._catalogue.listed.rows(self.keys) + 1, size)

        return self._top("newest", count, self._eligible.newest, self.holds, among_own)

    def draw(self, seeds: Array) -> Array:
        keys: Array = self.table.keys[self._members.rows[seeds % len(self)]]
        return keys

    def _top_slots(
        self, name: str, count: int, among_all: Callable[[int], Array], by_slot: Array
    ) -> Array:
        def among_own(size: int) -> Array:
            return greatest(self.slots, by_slot.take(self.slots), size)

        return self._top(name, count, among_all, lambda slots: self.live[slots], among_own)

    def _top(
        self,
        name: str,
        count: int,
        among_all: Callable[[int], Array],
        is_own: Callable[[Array], Array],
        among_own: Callable[[int], Array],
    ) -> Array:
        """A large view sifts the top of all items, which views share. A small one sorts its own."""
        size = 1 << max(count - 1, 0).bit_length()  # so that few sizes are kept

        def make() -> Array:
            depth = 2 * size * len(self._eligible) // max(len(self), 1)
            if 2 * depth < len(self):
                top = among_all(depth)
                if len(own := top.compress(is_own(top))) >= size or len(top) < depth:
                    return own[:size]
            return among_own(size)

        return self.derived((name, size), make)[:count]

    def _evaluate(self) -> bool:
        """Return whether any row that passed, or now passes, has changed."""
        table, rows = self.table, None
        if self._epoch != table.epoch:
            self._epoch, self._changed_rows = table.epoch, Reader(table.changes)
            self._changed_rows.pop()
        elif not self._changed_rows.is_behind:
            return False
        else:
            rows = self._changed_rows.pop()
        # A row costs far more when its values must first be gathered.
        if rows is None or 100 * len(rows) > len(table.keys):
            self._passing = passing(self._rule, table.column, len(table.keys)) & (table.keys != 0)
            return True
        keys = table.keys[rows := distinct(rows)]
        passed = self._passing[rows].any()
        self._passing[rows] = passing(self._rule, table.some(keys).column, len(keys)) & (keys != 0)
        return bool(passed or self._passing[rows].any())


class ItemViews:
    """The views that were used last. Each catches up when it is next asked for."""

    def __init__(self, items: Items, catalogue: Catalogue, eligible: EligibleItems) -> None:
        self._parts = items, catalogue, eligible
        self._eligible = eligible
        self._views: dict[Hashable, RuledView] = {}
        self.table = AllItems(items, catalogue, eligible)

    def get(self, rule: Condition, max_age: int | None, now_ms: int) -> RuledView:
        self._eligible.catch_up()
        self.table.catch_up()
        known = self._views.pop((rule, max_age), None)
        view = RuledView(*self._parts, self.table, rule) if known is None else known
        view.catch_up(max(now_ms - max_age, BEGINNING) if max_age else BEGINNING)
        if known is None:
            spare = MAX_VIEW_BYTES - sum(one.size_bytes for one in (view, *self._views.values()))
            while self._views and (spare < 0 or len(self._views) >= MAX_VIEWS):
                spare += self._views.pop(next(iter(self._views))).size_bytes
        self._views[rule, max_age] = view
        return view

    def drop_rough(self) -> None:
        for view in self._eligible, *self._views.values():
            view.drop_rough()


def greatest(named: Array, values: Array, count: int) -> Array:
    """Those of `named` whose `values` are greatest and above 0, the greatest first."""
    rows = np.flatnonzero(values > 0)
    if len(rows) > count:
        rows = rows[np.argpartition(-values[rows], count)[:count]]
    return named.take(rows[np.argsort(-values[rows], kind="stable")])
