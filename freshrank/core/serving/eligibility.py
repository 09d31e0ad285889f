"""The items that a list may hold: those that are live or listed, and not removed."""

import numpy as np

from freshrank.kernels.columns import Array, distinct
from freshrank.kernels.trees import MaxTree, SumTree
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader
from freshrank.state.items.stats import Items


class EligibleItems:
    """The items that may be offered to anyone, with their names, trends and arrivals.

    It follows the items and the catalogue by their changes, never by reading either whole.
    """

    def __init__(self, items: Items, catalogue: Catalogue) -> None:
        self._items = items
        self._catalogue = catalogue
        self._changed_slots = Reader(items.table.changes)
        self._changed_keys = Reader(catalogue.changes)
        self.revision = 0  # rises when any of the following may have changed
        self.live: Array = np.zeros(items.capacity + 1, bool)  # by slot; false at -1
        self.trends = MaxTree(items.capacity)
        self.arrivals = MaxTree(items.capacity)
        self._unlisted = SumTree(items.capacity)

    def catch_up(self) -> None:
        if not (self._changed_slots.is_behind or self._changed_keys.is_behind):
            return
        slots, keys = self._changed_slots.pop(), self._changed_keys.pop()
        if slots is None or keys is None:
            slots = np.flatnonzero(self.live[:-1] | (self._items.table.keys != 0))
        else:
            slots = distinct(np.append(slots, self._items.slots(keys)))
        if len(slots := slots[slots >= 0]):
            self._review(slots)

    def __len__(self) -> int:
        return int(self._unlisted.root) + len(self._catalogue.listed)

    def holds(self, keys: Array) -> Array:
        """Whether each key is one of them."""
        held: Array = self.live[self._items.slots(keys)] | (self._catalogue.listed.rows(keys) >= 0)
        return held

    def names(self, keys: Array) -> list[str | None]:
        """Every eligible item has one."""
        names = self._items.names(keys)
        if all(names):
            return names
        pairs = zip(keys.tolist(), names, strict=True)
        return [name or self._catalogue.name(key) for key, name in pairs]

    def draw(self, seeds: Array) -> Array:
        """A key for each seed, all equally likely."""
        unlisted, indices = int(self._unlisted.root), seeds % len(self)
        keys, listed = np.empty_like(seeds), indices >= unlisted
        keys[listed] = self._catalogue.draw(seeds[listed])
        keys[~listed] = self._items.keys(self._unlisted.find((indices[~listed] + 0.5) / unlisted))
        return keys

    def _review(self, slots: Array) -> None:
        items, keys = self._items.table.read(slots), self._items.keys(slots)
        live = self.live[slots] = (keys != 0) & (self._catalogue.removed.rows(keys) < 0)
        self.trends.set(slots, items["trend"] * live)
        self.arrivals.set(slots, items["arrival"] * live)
        self._unlisted.set(slots, live & (self._catalogue.listed.rows(keys) < 0))
        self.revision += 1
