"""Keeps a partition within `max_users`, by choosing the idlest users to forget."""

from collections.abc import Iterable

import numpy as np

from freshrank.kernels.columns import Array, distinct
from freshrank.schema.events import NEVER
from freshrank.schema.keys import keys_of
from freshrank.state.store import Store
from freshrank.state.users.cache import USER_PREFIX, RecordCache
from freshrank.state.users.record import HEAD

_AT_ONCE = 2000
_SCANNED_PER_NEWCOMER = 20  # so the cap is passed by at most a twentieth before a scan ends
_MIN_IDLE_SHARE = 0.02


class _Scan:
    """Finds the users who have nothing due, a page of the store at a time.

    What it has read may be out of date by its end, so each user is checked again before they go.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._names: list[Array] = []
        self._as_of: list[Array] = []
        self._start = USER_PREFIX
        store.flush()
        self._unwritten = set(store.uncommitted)
        self._note(item for item in store.uncommitted.items() if item[0].startswith(USER_PREFIX))

    def go_on(self, count: int) -> bool:
        """Whether it has ended."""
        page = self._store.page(USER_PREFIX, self._start, count)
        self._note(item for item in page if item[0] not in self._unwritten)
        if page:
            self._start = page[-1][0] + b"\0"
        return len(page) < count

    def idlest(self, count: int) -> tuple[Array, Array]:
        """Their [count] names, and the [count] times of their newest events."""
        names, as_of = np.concatenate(self._names), np.concatenate(self._as_of)
        if count < len(names):
            chosen = np.argpartition(as_of, count)[:count]
            names, as_of = names[chosen], as_of[chosen]
        return names, as_of

    def _note(self, items: Iterable[tuple[bytes, bytes | None]]) -> None:
        names, raw_heads = [], bytearray()
        for key, record in items:
            if record:
                names.append(key.removeprefix(USER_PREFIX).decode())
                raw_heads += record[: HEAD.itemsize]
        heads = np.frombuffer(raw_heads, HEAD)
        idle = heads["due"] == NEVER
        self._names.append(np.array(names, object)[idle])
        self._as_of.append(heads["as_of"][idle])


class UserEviction:
    """Erases a partition's idlest tenth past its cap, a few with each batch of events."""

    def __init__(self, store: Store, cache: RecordCache, max_users: int) -> None:
        self._store, self._cache, self._max_users = store, cache, max_users
        self._names: Array = np.zeros(0, object)  # of those to go
        self._as_of: Array = np.zeros(0, np.int64)  # one who has been active since then stays
        self._scan: _Scan | None = None
        self._users = 0  # at the last call

    def evict(self, users: int, active: Array) -> Array:
        """Erase some of so many `users`, but none of the `active` keys. Return their [n] HEADs."""
        newcomers, self._users = max(users - self._users, 0), users
        if not len(self._names):
            self._search(users, active, min(newcomers, len(active)))
        if not len(self._names):
            return np.zeros(0, HEAD)
        names, self._names = np.split(self._names, [_AT_ONCE + len(active)])
        as_of, self._as_of = np.split(self._as_of, [len(names)])

        slots = self._cache.slots(keys_of(names), names)
        extents = self._cache.read(slots)
        known = extents["size"] > 0
        heads = self._cache.arena.heads[extents["start"][known]]
        still_idle = (heads["as_of"] == as_of[known]) & (heads["due"] == NEVER)
        still_idle &= ~np.isin(heads["user"], active)
        self._cache.erase(slots[known][still_idle])
        return np.compress(still_idle, heads)

    def _is_worth_a_scan(self, users: int, active: Array) -> bool:
        """It reads every record, so it waits while nearly all of them must stay."""
        staying = len(distinct(np.append(self._cache.waiting_users(), active)))
        return users - staying > _MIN_IDLE_SHARE * users

    def _search(self, users: int, active: Array, newcomers: int) -> None:
        if not self._scan and users > self._max_users and self._is_worth_a_scan(users, active):
            self._cache.save()
            self._scan = _Scan(self._store)
        if self._scan and self._scan.go_on(_AT_ONCE + _SCANNED_PER_NEWCOMER * newcomers):
            self._names, self._as_of = self._scan.idlest(max(users - int(0.9 * self._max_users), 0))
            self._scan = None
