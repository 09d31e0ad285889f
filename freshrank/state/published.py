"""An index of one partition of the `scores` topic: where each user's list is, and what it holds."""

from enum import IntEnum

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.key_queue import KeyQueue
from freshrank.kernels.keysets import cell_of, cells_for

LIST = np.dtype([("offset", "<i8"), ("version", "<i8"), ("as_of", "<i8"), ("flags", "u1")])


class Flag(IntEnum):
    """The bits that say what a published list needs."""

    UNFIT = 1  # it may hold an item that must not be shown
    MISSED = 2  # that item is one which its user has disliked or clicked
    SURPLUS = 4  # there is no room to watch it
    STALE = 8  # it is worth making anew, whatever its version
    QUEUED = 16  # its user waits for a new one


class Published:
    """The index of some users' published lists, which themselves stay in Kafka.

    It takes about 80 bytes for each list and 4 for each of its items. An item is known by 32 bits
    of its key, so a list may now and then be flagged needlessly.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._users = KeyQueue(np.zeros(0, np.int64))
        self._lists: Array = np.zeros(len(self._users.keys), LIST)
        self._items: Array = np.zeros((len(self._lists), 0), np.uint32)  # padded with 0

    def __len__(self) -> int:
        return len(self._users)

    @property
    def is_full(self) -> bool:
        return len(self) > self._cap

    def get(self, users: Array) -> Array:
        """A LIST for each, whose offset is -1 if they have none."""
        rows = self._users.rows(users)
        lists: Array = self._lists[rows]
        lists["offset"][rows < 0] = -1
        return lists

    def put(self, users: Array, lists: Array, items: Ragged) -> None:
        """Note these distinct users' lists, except where a later one is known."""
        self._add(users[self._users.rows(users) < 0])
        if (wider := int(items.sizes.max(initial=0)) - self._items.shape[1]) > 0:
            self._items = np.pad(self._items, ((0, 0), (0, wider)))
        padded = np.zeros((len(users), self._items.shape[1]), np.uint32)
        padded[np.arange(padded.shape[1]) < items.sizes[:, None]] = _short_keys(items.values)
        rows = self._users.rows(users)
        later = lists["offset"] >= self._lists["offset"][rows]
        self._lists[rows[later]], self._items[rows[later]] = lists[later], padded[later]

    def drop(self, users: Array, offsets: Array) -> None:
        """These distinct users have had no list since those offsets."""
        rows = self._users.rows(users)
        self._clear(rows[(rows >= 0) & (self._lists["offset"][rows] <= offsets)])

    def drop_at(self, offsets: Array) -> None:
        """Kafka no longer holds the lists at these offsets."""
        self._clear(np.flatnonzero(self._live & np.isin(self._used["offset"], offsets)))

    def set_flags(self, users: Array, flags: Array) -> None:
        """Of users who have a list."""
        self._lists["flags"][self._users.rows(users)] = flags

    def flag_holders(self, items: Array) -> None:
        """Every list that holds one of these keys is unfit."""
        holds = _holders(self._items[: len(self._used)], _short_keys(items))
        self._used["flags"][holds] |= Flag.UNFIT.value

    def unfit(self) -> Array:
        """The offsets of those lists, in order. Past the cap, the idlest users' are among them."""
        lists = self._used
        if self.is_full:
            rows = np.flatnonzero(self._live)
            idlest = _least(rows, lists["as_of"][rows], len(self) - self._cap * 9 // 10)
            lists["flags"][idlest] |= Flag.UNFIT | Flag.SURPLUS
        return np.sort(lists["offset"][lists["flags"] & Flag.UNFIT != 0])

    def stale(self, outdates: int, most: int) -> Array:
        """The offsets, in order, of the stale lists whose users were active last."""
        rows = np.flatnonzero(self._live & is_stale(self._used, outdates))
        return np.sort(self._lists["offset"][_least(rows, -self._lists["as_of"][rows], most)])

    @property
    def _used(self) -> Array:
        return self._lists[: len(self._users.used)]

    @property
    def _live(self) -> Array:
        return np.asarray(self._users.used != 0)

    def _clear(self, rows: Array) -> None:
        for row in rows.tolist():
            self._users.drop(row)
        self._lists[rows], self._items[rows] = 0, 0

    def _add(self, users: Array) -> None:
        if len(self._used) + len(users) <= len(self._lists):
            for user in users.tolist():
                self._users.add(user)
            return
        rows, lists, items = np.flatnonzero(self._live), self._lists, self._items
        self._users = KeyQueue(np.append(self._users.keys[rows], users))
        self._lists = np.zeros(len(self._users.keys), LIST)
        self._items = np.zeros((len(self._lists), items.shape[1]), np.uint32)
        self._lists[: len(rows)], self._items[: len(rows)] = lists[rows], items[rows]


def is_stale(lists: Array, outdates: int) -> Array:
    """Which of these should be ranked again, and do not yet wait for that."""
    is_due = (lists["version"] < outdates) | (lists["flags"] & Flag.STALE != 0)
    return np.asarray(is_due & (lists["flags"] & Flag.QUEUED == 0))


def _least(rows: Array, values: Array, count: int) -> Array:
    return rows if len(rows) <= count else rows[np.argpartition(values, count)[:count]]


def _short_keys(keys: Array) -> Array:
    return np.asarray(np.maximum(keys.astype(np.uint32), 1))


@kernel
def _holders(items: Array, wanted: Array) -> Array:
    table = np.zeros(cells_for(len(wanted) + 512), np.int64)  # so that most probes find it empty
    for key in wanted:
        table[cell_of(table, np.int64(key))] = key  # type: ignore[arg-type]
    holds = np.zeros(len(items), np.bool_)
    for row in range(len(items)):
        for column in range(items.shape[1]):
            holds[row] |= table[cell_of(table, np.int64(items[row, column]))] != 0  # type: ignore[arg-type]
    return holds
