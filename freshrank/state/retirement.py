"""Keeps a partition within `max_users`, by choosing the idlest users to forget."""

from itertools import chain

import numpy as np

from freshrank.columns import Array, distinct
from freshrank.events import NEVER, keys_of
from freshrank.state.cache import USER_PREFIX, RecordCache
from freshrank.state.record import HEAD
from freshrank.state.store import Store

_AT_ONCE = 2000
_MIN_IDLE_SHARE = 0.02


class Retirement:
    """Past the cap, the idlest tenth go, a few at a time so that commits stay small."""

    def __init__(self, store: Store, cache: RecordCache, max_users: int) -> None:
        self._store, self._cache, self._max_users = store, cache, max_users
        self._names: Array = np.zeros(0, object)  # of those to go, the idlest first
        self._as_of: Array = np.zeros(0, np.int64)  # one who has been active since then stays

    def retire(self, users: int, active: Array) -> Array:
        """Erase some of so many `users`, but none of the `active` keys. Return their heads."""
        if not len(self._names):
            if users <= self._max_users or not self._is_worth_a_scan(users, active):
                return np.zeros(0, HEAD)
            self._choose(users - int(0.9 * self._max_users), active)
        names, self._names = np.split(self._names, [_AT_ONCE + len(active)])
        as_of, self._as_of = np.split(self._as_of, [len(names)])

        slots = self._cache.slots(keys_of(names), names)
        places = self._cache.read(slots)
        known = places["size"] > 0
        heads = self._cache.arena.heads[places["start"][known]]
        still_idle = (heads["as_of"] == as_of[known]) & (heads["due"] == NEVER)
        self._cache.erase(slots[known][still_idle])
        return np.compress(still_idle, heads)

    def _is_worth_a_scan(self, users: int, active: Array) -> bool:
        """It reads every record, so it waits while nearly all of them must stay."""
        staying = len(distinct(np.append(self._cache.waiting_users(), active)))
        return users - staying > _MIN_IDLE_SHARE * users

    def _choose(self, count: int, active: Array) -> None:
        self._cache.save()
        committed, changed = self._store.committed_items(USER_PREFIX), self._store.uncommitted
        unchanged = ((key, record) for key, record in committed if key not in changed)
        names, raw_heads = [], bytearray()
        for key, record in chain(unchanged, changed.items()):
            if record and key.startswith(USER_PREFIX):
                names.append(key.removeprefix(USER_PREFIX).decode())
                raw_heads += record[: HEAD.itemsize]
        heads = np.frombuffer(raw_heads, HEAD)
        idle = np.flatnonzero((heads["due"] == NEVER) & ~np.isin(heads["user"], active))
        idlest = idle[np.lexsort((heads["user"][idle], heads["as_of"][idle]))][:count]
        self._names, self._as_of = np.array(names, object)[idlest], heads["as_of"][idlest]
