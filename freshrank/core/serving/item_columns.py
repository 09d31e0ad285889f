"""What rules read of items, as columns: of a few given items, or of all the eligible ones."""

from functools import cached_property

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems
from freshrank.kernels.columns import Array, Ragged, distinct
from freshrank.kernels.key_index import KeyIndex
from freshrank.rules.columns import BIRTH, ID, MISSING, Column
from freshrank.rules.tree import Field
from freshrank.schema.events import NEVER
from freshrank.schema.tokens import VALUE_MASK
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Changes, Reader
from freshrank.state.items.stats import Items

_COLUMNS_KEPT, _COLUMNS_KEPT_OF_MANY = 64, 16  # of 16 bytes a row
_MANY_ROWS = 250_000


class SomeItems:
    """The columns of these keys, be they eligible or unknown."""

    def __init__(self, items: Items, catalogue: Catalogue, keys: Array) -> None:
        self._items = items
        self._catalogue = catalogue
        self._keys = keys

    @cached_property
    def _values(self) -> Ragged:
        return self._catalogue.values(self._keys)

    def column(self, field: Field) -> Column:
        column = Column.of(self._values, field)
        if field.name == ID:
            lacking = column.identities == MISSING
            column.identities[lacking] = self._keys[lacking] & VALUE_MASK
        return column

    def births(self) -> Array:
        """[keys] epoch ms: `published`, or else the first listing or showing, or else NEVER."""
        noted = self._items.births(self._items.slots(self._keys))
        births: Array = np.minimum(noted, self._catalogue.listed_ms(self._keys))
        published = self.column(BIRTH).numbers
        is_given = np.isfinite(published)
        births[is_given] = published[is_given]
        return births


class AllItems:
    """A row for each eligible item, so that a rule takes one quick pass over a few columns.

    It follows the items and the catalogue by their changes. An item that goes leaves its row
    blank; when the rows run out they are numbered anew, and `epoch` rises.
    """

    def __init__(self, items: Items, catalogue: Catalogue, eligible: EligibleItems) -> None:
        self._items = items
        self._catalogue = catalogue
        self._eligible = eligible
        self._changed_slots = Reader(items.table.changes)
        self._changed_keys = Reader(catalogue.changes)
        self.epoch = 0  # nothing is built until the first `catch_up`

    def catch_up(self) -> None:
        """After that of the eligible items."""
        if self.epoch and not (self._changed_slots.is_behind or self._changed_keys.is_behind):
            return
        slots, keys = self._changed_slots.pop(), self._changed_keys.pop()
        if not self.epoch or keys is None:
            self._build()
            return
        slots = np.arange(self._items.capacity) if slots is None else slots
        now = np.stack([self._items.table.keys[slots], self._items.births(slots)])
        moved = (now != self._by_slot[:, slots]).any(0)  # most have only been clicked
        keys = distinct(np.concatenate([keys, now[0, moved], self._by_slot[0, slots[moved]]]))
        self._by_slot[:, slots[moved]] = now[:, moved]
        if len(keys := keys[keys != 0]):
            self._review(keys)

    def some(self, keys: Array) -> SomeItems:
        return SomeItems(self._items, self._catalogue, keys)

    def rows(self, keys: Array) -> Array:
        """-1 for a key that has none. That row is always blank."""
        return self._index.find(keys)

    def column(self, field: Field) -> Column:
        """It is made when it is first asked for, and brought up to date only then."""
        column, reader = self._columns.pop(field, None) or (None, Reader(self.changes))
        if column is None or reader.is_behind:
            if (rows := reader.pop()) is None or column is None:
                column = self.some(self.keys).column(field)
            else:
                rows = distinct(rows)
                column = column.with_rows(rows, self.some(self.keys[rows]).column(field))
        self._columns[field] = column, reader
        is_large = len(self.keys) > _MANY_ROWS
        if len(self._columns) > (_COLUMNS_KEPT_OF_MANY if is_large else _COLUMNS_KEPT):
            del self._columns[next(iter(self._columns))]
        return column

    def _build(self) -> None:
        keys, slots = self._eligible.keys, np.arange(self._items.capacity)
        room = len(keys) + len(keys) // 4 + 64
        self._index, self._used = KeyIndex(len(keys)), 0
        self._by_slot: Array = np.stack([self._items.table.keys, self._items.births(slots)])
        self._columns: dict[Field, tuple[Column, Reader]] = {}
        self.keys: Array = np.zeros(room, np.int64)  # 0 in a blank row
        self.slots: Array = np.full(room, -1)
        self.births: Array = np.full(room, NEVER)
        self.changes = Changes(room // 4)  # rows
        self.epoch += 1
        self._review(keys)

    def _review(self, keys: Array) -> None:
        """These are distinct."""
        held, rows = self._eligible.holds(keys), self.rows(keys)
        added = held & (rows < 0)
        self._used += int(np.count_nonzero(added))
        if self._used >= len(self.keys):
            self._build()
            return
        rows[added] = self._index.add(keys[added]).numbers
        keys, rows = (keys * held)[rows >= 0], rows[rows >= 0]
        self.keys[rows], self.slots[rows] = keys, self._items.slots(keys)
        self.births[rows] = self.some(keys).births()
        self.changes.extend(rows)
