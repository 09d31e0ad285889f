"""The records of a partition's recent users, held in memory in front of its store."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.key_index import KeyIndex
from freshrank.schema.events import NEVER
from freshrank.schema.keys import keys_of
from freshrank.state.store import Store
from freshrank.state.users.arena import EXTENT, Arena

USER_PREFIX = b"user:"

_SLOT_WORDS = 20  # what a slot takes beside its record, with its key and its cells in the index
_SMALL_WORDS = 1 << 20  # an arena that is not worth compacting
_MAX_RESERVED_WORDS = 1 << 27  # at first: a bound meant for many machines may not fit this one
_USERS_AT_ONCE = 4096
_USE = np.dtype([("last", "<i8"), ("held", "?"), ("unsaved", "?")])


class RecordCache:
    """An in-memory cache of users' records, which kernels change in place.

    Each user here has a slot, whose number is good until the next `trim`. The cache is also the
    partition's timers: a user who has something due keeps the slot, though the record may go. A
    record of no words is a user who has never been seen.
    """

    def __init__(self, store: Store, max_bytes: int) -> None:
        self._store, self._max_words = store, max_bytes // 8
        self.arena = Arena(min(self._max_words, _MAX_RESERVED_WORDS))
        self._index = KeyIndex()
        self._extents = np.zeros(0, EXTENT)
        self._due = np.zeros(0, np.int64)
        self._uses = np.zeros(0, _USE)
        self._store_keys = np.zeros(0, object)
        self._reads = 0
        self._compact_at = 0  # so that its kernel is compiled with the others, not under load
        self._holds_everyone = True  # so that a new user costs no search of the store
        for keys, records in _in_batches(store.committed_items(USER_PREFIX)):
            names = [key.removeprefix(USER_PREFIX).decode() for key in keys]
            self._hold(self.slots(keys_of(names), np.array(names, object)), records)
            self.trim()

    def slots(self, users: Array, names: Array) -> Array:
        """The [users] slots of these keys and ids, which may repeat. `read` loads their records."""
        slots, firsts = self._index.add(users)
        if len(firsts):
            if len(self._index) > len(self._due):
                self._keep(np.arange(len(self._index) - len(firsts)), room=2 * len(self._index))
            new = slice(len(self._index) - len(firsts), len(self._index))
            self._extents["user"][new], self._due[new] = users[firsts], NEVER
            self._uses["held"][new] = self._holds_everyone
            self._store_keys[new] = [USER_PREFIX + name.encode() for name in names[firsts].tolist()]
        return slots

    def due(self, through: int) -> Array:
        """The slots of the users who have a window to close, or a wait to give up, by then."""
        return np.flatnonzero(self._due[: len(self._index)] <= min(through, NEVER - 1))

    def has_due(self, slots: Array, through: int) -> bool:
        return bool(self._due[slots].min(initial=NEVER) <= through)

    def waiting_users(self) -> Array:
        """The keys of all who have something due, however late."""
        return self._extents["user"][self.due(NEVER)]

    def read(self, slots: Array) -> Array:
        """A copy of the [slots] EXTENTs of these records, which are now all in the arena."""
        if not self._holds_everyone and len(absent := slots[~self._uses["held"][slots]]):
            self._hold(absent, self._store.get_many(self._store_keys[absent].tolist()))
        self._reads += 1
        self._uses["last"][slots] = self._reads
        return self._extents.take(slots)

    def write(self, slots: Array, extents: Array) -> None:
        """These records have changed, and now lie at `extents`."""
        self._extents.put(slots, extents)
        self._due[slots] = self.arena.heads["due"][extents["start"]]
        self._uses["unsaved"][slots] = True

    def erase(self, slots: Array) -> None:
        """Here and in the store."""
        self._extents["size"][slots] = self._extents["room"][slots] = 0
        self._due[slots], self._uses["unsaved"][slots] = NEVER, False
        self._store.uncommitted.update(dict.fromkeys(self._store_keys[slots].tolist()))

    def save(self) -> None:
        """Put the records that have changed in `store.uncommitted`."""
        self._save(np.flatnonzero(self._uses["unsaved"][: len(self._index)]))

    def trim(self) -> None:
        """Close the arena's gaps once it has grown by a quarter, and keep it within its bound."""
        if self._words_used() < self._compact_at:
            return
        extents = self._extents[: len(self._index)]
        if extents["room"].sum() + _SLOT_WORDS * len(extents) > 0.75 * self._max_words:
            self._drop_least_recent(down_to=self._max_words // 2)
        self.arena.compact(self._extents[: len(self._index)])
        # Timers may hold more slots than the bound allows, and each trim must still free some.
        used = self._words_used()
        self._compact_at = max(min(_SMALL_WORDS, self._max_words), used * 5 // 4)

    def _words_used(self) -> int:
        return self.arena.end + _SLOT_WORDS * len(self._index)

    def _hold(self, slots: Array, stored: Sequence[bytes | None]) -> None:
        records = Ragged.from_words(stored)
        starts, sizes = self.arena.append(records), records.sizes
        self._extents["start"][slots] = starts
        self._extents["size"][slots] = self._extents["room"][slots] = sizes
        self._due[slots[sizes > 0]] = self.arena.heads["due"][starts[sizes > 0]]
        self._uses["held"][slots] = True

    def _save(self, slots: Array) -> None:
        records = self.arena.read_bytes(self._extents.take(slots))
        self._store.uncommitted.update(zip(self._store_keys[slots].tolist(), records, strict=True))
        self._uses["unsaved"][slots] = False

    def _drop_least_recent(self, down_to: int) -> None:
        by_recency = np.argsort(-self._uses["last"][: len(self._index)])
        fits = np.cumsum(self._extents["room"][by_recency] + _SLOT_WORDS) <= down_to
        dropped = by_recency[~fits]
        self._save(dropped[self._uses["unsaved"][dropped]])
        self._extents["size"][dropped] = self._extents["room"][dropped] = 0
        self._uses["held"][dropped] = self._holds_everyone = False

        kept = by_recency[fits | (self._due[by_recency] != NEVER)]
        self._keep(kept, room=len(self._due))
        self._index = KeyIndex(len(kept))
        self._index.add(self._extents["user"][: len(kept)])

    def _keep(self, slots: Array, room: int) -> None:
        """Make these the first of so many slots."""

        def moved(column: Array) -> Array:
            fresh = np.zeros(room, column.dtype)
            fresh[: len(slots)] = column.take(slots)
            return fresh

        columns = self._extents, self._due, self._uses, self._store_keys
        self._extents, self._due, self._uses, self._store_keys = map(moved, columns)


def _in_batches(items: Iterator[tuple[bytes, bytes]]) -> Iterator[tuple[Any, ...]]:
    while batch := list(islice(items, _USERS_AT_ONCE)):
        yield tuple(zip(*batch, strict=True))
