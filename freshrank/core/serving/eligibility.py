"""The items that a list may hold: those that are live or listed, and not removed."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from freshrank.kernels.columns import Array, distinct
from freshrank.kernels.trees import MaxTree, SumTree
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader
from freshrank.state.items.stats import Items

Derived = TypeVar("Derived")

_ONE_IN, _MOST_MISSED = 64, 64  # of a view's items, whose changes what is `rough` may have missed


class ItemView(ABC):
    """The items that one user may be offered, before what is excluded for that user alone.

    An item is *live* if it has a slot in the model. A listed item that has none has only its key.
    A `view` of this kind has nothing to do with the `views` of a batch, which are users' features.
    """

    trend_levels: Array  # by slot. All views share it, so a slot counts only if it is `live`.

    def __init__(self, items: Items, catalogue: Catalogue) -> None:
        self.items = items
        self._catalogue = catalogue
        self._derived: dict[Hashable, Any] = {}
        self._rough: dict[Hashable, Any] = {}
        self._rough_since = 0, 0, 0  # the `_counts` when the first of those was made
        self.revision = 0  # rises when its items, their attributes or their trends have changed

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def live(self) -> Array:
        """[slots + 1] bool, false at -1."""

    @property
    @abstractmethod
    def slots(self) -> Array:
        """Of all the live items."""

    @property
    @abstractmethod
    def keys(self) -> Array:
        """Of all the items."""

    @abstractmethod
    def holds(self, keys: Array) -> Array:
        """Whether each of a row of keys is one of them."""

    @abstractmethod
    def trending(self, count: int) -> Array:
        """The slots of the clicked items whose trend is highest, the highest first."""

    @abstractmethod
    def arrivals(self, count: int) -> Array:
        """The slots that were taken last, the last first."""

    @abstractmethod
    def newest(self, count: int) -> Array:
        """The keys that were listed last, the last first."""

    @abstractmethod
    def draw(self, seeds: Array) -> Array:
        """A key for each seed, all equally likely. There must be one."""

    def names(self, keys: Array) -> list[str | None]:
        """Every eligible item has one."""
        names = self.items.names(keys)
        if all(names):
            return names
        pairs = zip(keys.tolist(), names, strict=True)
        return [name or self._catalogue.name(key) for key, name in pairs]

    def derived(self, name: Hashable, make: Callable[[], Derived]) -> Derived:
        """What `make` returns, kept under that name until the next revision."""
        return _kept(self._derived, name, make)

    def rough(self, name: Hashable, make: Callable[[], Derived]) -> Derived:
        """As `derived`, but it is kept while a few items are listed, changed or lost."""
        if not self._rough:
            self._rough_since = self._counts()
        return _kept(self._rough, name, make)

    def drop_rough(self) -> None:
        self._rough.clear()

    def _revise(self) -> None:
        self.revision += 1
        self._derived.clear()
        counts = zip(self._counts(), self._rough_since, strict=True)
        slots, listings, size = (abs(now - then) for now, then in counts)
        if slots or max(listings, size) > min(len(self) // _ONE_IN, _MOST_MISSED):
            self.drop_rough()

    def _counts(self) -> tuple[int, int, int]:
        """Of the changes to the slots, of those to the catalogue, and of its items."""
        return self.items.table.changes.count, self._catalogue.changes.count, len(self)


def _kept(cache: dict[Hashable, Any], name: Hashable, make: Callable[[], Derived]) -> Derived:
    if name not in cache:
        cache[name] = make()
    made: Derived = cache[name]
    return made


class EligibleItems(ItemView):
    """The view with no rule.

    It follows the items and the catalogue by their changes, never by reading either whole.
    """

    def __init__(self, items: Items, catalogue: Catalogue) -> None:
        super().__init__(items, catalogue)
        self._changed_slots = Reader(items.table.changes)
        self._changed_keys = Reader(catalogue.changes)
        self._live: Array = np.zeros(items.capacity + 1, bool)
        self._trends = MaxTree(items.capacity)
        self._arrivals = MaxTree(items.capacity)
        self._unlisted = SumTree(items.capacity)
        self.trend_levels, self.arrival_numbers = self._trends.leaves, self._arrivals.leaves

    def catch_up(self) -> None:
        if not (self._changed_slots.is_behind or self._changed_keys.is_behind):
            return
        slots, keys = self._changed_slots.pop(), self._changed_keys.pop()
        if slots is None or keys is None:
            slots = np.flatnonzero(self.live[:-1] | (self.items.table.keys != 0))
        else:
            slots = distinct(np.append(slots, self.items.slots(keys)))
        if len(slots := slots[slots >= 0]):
            self._review(slots)
        self._revise()

    def __len__(self) -> int:
        return int(self._unlisted.root) + len(self._catalogue.listed)

    @property
    def live(self) -> Array:
        return self._live

    @property
    def slots(self) -> Array:
        return self.derived("slots", lambda: np.flatnonzero(self._live))

    @property
    def keys(self) -> Array:
        listed = self._catalogue.listed.used
        unlisted = self.items.keys(np.flatnonzero(self._unlisted.leaves))
        return np.append(unlisted, listed[listed != 0])

    def holds(self, keys: Array) -> Array:
        listed: Array = self._catalogue.listed.rows(keys) >= 0
        return listed if listed.all() else listed | self.live[self.items.slots(keys)]

    def trending(self, count: int) -> Array:
        return self._trends.top(count)

    def arrivals(self, count: int) -> Array:
        return self._arrivals.top(count)

    def newest(self, count: int) -> Array:
        return self._catalogue.newest(count)

    def draw(self, seeds: Array) -> Array:
        unlisted, indices = int(self._unlisted.root), seeds % len(self)
        keys, listed = np.empty_like(seeds), indices >= unlisted
        keys[listed] = self._catalogue.draw(seeds[listed])
        keys[~listed] = self.items.keys(self._unlisted.find((indices[~listed] + 0.5) / unlisted))
        return keys

    def _review(self, slots: Array) -> None:
        items, keys = self.items.table.read(slots), self.items.keys(slots)
        live = self.live[slots] = (keys != 0) & (self._catalogue.removed.rows(keys) < 0)
        self._trends.set(slots, items["trend"] * live)
        self._arrivals.set(slots, items["arrival"] * live)
        self._unlisted.set(slots, live & (self._catalogue.listed.rows(keys) < 0))
