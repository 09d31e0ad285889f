"""An index of published lists: whose each is, where it stands, and what it holds."""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.key_queue import KeyQueue
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.schema.assignment import CONTROL_ARM
from freshrank.schema.keys import key_of, keys_of

LIST = np.dtype(
    [
        ("offset", "<i8"),  # in its partition
        ("version", "<i8"),  # of the model
        ("as_of", "<i8"),
        ("idle_since", "<i8"),  # that or, for a user with no event, when their first was made
        ("due", "<i8"),  # when it is next worth making anew
        ("changes", "<i8"),  # how many the model and the catalogue had had when it was made
        ("expires", "<i8"),  # when the first of its items passes `max_age`
        ("arm", "<i4"),  # the `arm_code` of the arm that it names
        ("flags", "u1"),
    ]
)
CONTROL_CODE = 0


@lru_cache(64)
def arm_code(name: str | None, external: bool) -> int:
    """A number for an arm, which is negative for an external one. No name means the control."""
    if not name or name == CONTROL_ARM:
        return CONTROL_CODE
    return (-1 if external else 1) * (key_of(name) % (2**31 - 1) + 1)


class Flag(IntEnum):
    """The bits that say what a published list needs."""

    UNFIT = 1  # it may hold an item that must not be shown
    PERSONAL = 2  # only its user's state can tell which
    SURPLUS = 4  # it is to be withdrawn
    STALE = 8  # it is worth making anew, whatever its version
    QUEUED = 16  # its user waits for a new one
    MOVED = 32  # its user is now in another arm than it names


class Listed(NamedTuple):
    """The published lists of distinct users, as columns."""

    users: Array  # [lists] keys
    names: Array  # [lists] str
    lists: Array  # [lists] LIST
    items: Ragged  # a row of keys for each list

    @staticmethod
    def of(rankings: Sequence[Any], offsets: Sequence[int] | Array | int) -> "Listed":
        """Each is a `Ranking`, or has its fields and its entries' `item`."""
        lists = np.zeros(len(rankings), LIST)
        lists["offset"] = offsets
        lists["version"] = [one.model_version for one in rankings]
        lists["as_of"] = [one.as_of for one in rankings]
        lists["arm"] = [arm_code(one.arm, one.external) for one in rankings]
        sizes = np.array([len(one.items) for one in rankings], np.int64)
        items = keys_of([entry.item for one in rankings for entry in one.items])
        names = [one.user for one in rankings]
        return Listed(keys_of(names), np.array(names, object), lists, Ragged.sized(sizes, items))

    def count_each(self, marked: Array) -> Array:
        """How many of each list's entries are marked."""
        return np.diff(np.append(0, np.cumsum(marked))[self.items.starts])


class Published:
    """The index of some users' published lists, which themselves are kept elsewhere.

    It takes about 180 bytes for each list and 4 for each of its items. An item is known by 32 bits
    of its key, so a list may now and then be taken for a holder needlessly.
    """

    def __init__(self, cap: int) -> None:
        self._cap = cap
        self._users = KeyQueue(np.zeros(0, np.int64))
        self._lists: Array = np.zeros(len(self._users.keys), LIST)
        self._names: Array = np.empty(len(self._lists), object)
        self._items: Array = np.zeros((len(self._lists), 0), np.uint32)  # padded with 0

    def __len__(self) -> int:
        return len(self._users)

    @property
    def is_full(self) -> bool:
        return len(self) > self._cap

    @property
    def lists(self) -> Array:
        """[rows] LIST, to read or change. A row's number holds until the next `put`."""
        return self._lists[: len(self._users.used)]

    @property
    def names(self) -> Array:
        """[rows]: each one's user."""
        return self._names[: len(self._users.used)]

    @property
    def users(self) -> Array:
        """[rows]: each one's user, as a key."""
        return self._users.used

    @property
    def live(self) -> Array:
        """[rows]: whether it holds a list."""
        return np.asarray(self._users.used != 0)

    def get(self, users: Array) -> Array:
        """A LIST for each, whose offset is -1 if they have none."""
        rows = self._users.rows(users)
        lists: Array = self._lists[rows]
        lists["offset"][rows < 0] = -1
        return lists

    def put(self, listed: Listed) -> None:
        """Note these lists, except where a later one is known."""
        users, names, lists, items = listed
        self._add(users[self._users.rows(users) < 0])
        if (wider := int(items.sizes.max(initial=0)) - self._items.shape[1]) > 0:
            self._items = np.pad(self._items, ((0, 0), (0, wider)))
        padded = np.zeros((len(users), self._items.shape[1]), np.uint32)
        padded[np.arange(padded.shape[1]) < items.sizes[:, None]] = _short_keys(items.values)
        rows = self._users.rows(users)
        later = lists["offset"] >= self._lists["offset"][rows]
        self._lists[rows[later]], self._items[rows[later]] = lists[later], padded[later]
        self._names[rows] = names

    def drop(self, users: Array, offsets: Array | int) -> None:
        """These distinct users have had no list since those offsets."""
        rows = self._users.rows(users)
        self._clear(rows[(rows >= 0) & (self._lists["offset"][rows] <= offsets)])

    def drop_at(self, offsets: Array) -> None:
        """The lists at these offsets are gone."""
        self._clear(np.flatnonzero(self.live & np.isin(self.lists["offset"], offsets)))

    def flag(self, users: Array, flags: int) -> bool:
        """Add these to the users' lists, and return whether any has one."""
        rows = self._users.rows(users)
        self._lists["flags"][rows[rows >= 0]] |= flags
        return bool((rows >= 0).any())

    def holders(self, items: Array) -> Array:
        """[rows]: whether it holds one of these keys."""
        return _holders(self._items[: len(self._users.used)], _short_keys(items))

    def unfit(self) -> Array:
        """Their rows. Past the cap, the idlest users' lists are among them, as surplus."""
        lists = self.lists
        if self.is_full:
            rows = np.flatnonzero(self.live)
            idlest = _least(rows, lists["as_of"][rows], len(self) - self._cap * 9 // 10)
            lists["flags"][idlest] |= Flag.UNFIT | Flag.SURPLUS
        return np.flatnonzero(lists["flags"] & Flag.UNFIT)

    def most_recent(self, chosen: Array, most: int) -> Array:
        """So many of the chosen rows, by their users' last events, the latest first."""
        rows, as_of = np.flatnonzero(chosen & self.live), self.lists["as_of"]
        rows = _least(rows, -as_of[rows], most)
        return np.asarray(rows[np.argsort(-as_of[rows], kind="stable")])

    def _clear(self, rows: Array) -> None:
        for row in rows.tolist():
            self._users.drop(row)
        self._lists[rows], self._names[rows], self._items[rows] = 0, None, 0

    def _add(self, users: Array) -> None:
        if len(self._users.used) + len(users) <= len(self._lists):
            for user in users.tolist():
                self._users.add(user)
            return
        rows = np.flatnonzero(self.live)
        self._users = KeyQueue(np.append(self._users.keys[rows], users))

        def packed(column: Array) -> Array:
            grown = np.zeros((len(self._users.keys), *column.shape[1:]), column.dtype)
            grown[: len(rows)] = column[rows]
            return grown

        self._lists, self._names, self._items = map(packed, (self._lists, self._names, self._items))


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
