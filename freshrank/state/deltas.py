"""A store's changes as the records of a compacted log, and the store again from those records.

A value goes out whole under its own key, and each later change as a delta under a numbered key of
its own. Once the deltas weigh as much as the value, it goes out whole again, with a tombstone for
each of them. So the log is still a plain map of keys, which no compaction can alter. A restore
copies that map, and only then folds the deltas into their values.
"""

import struct
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from freshrank.kernels.diff import diff, patch
from freshrank.state.store import Changes, Store
from freshrank.state.users.cache import USER_PREFIX

DELTA_PREFIX = b"+"
CHAIN_PREFIX = b"#"  # never in the log
BROKEN_KEY = b"broken"  # never in the log: the store has values that the log cannot give

# What a delta weighs beyond its bytes: its key, its tombstone, and its share of a restore's time.
_DELTA_WEIGHT = 96
# The few keys that are no user's change in every commit, and may have longer chains.
_MIN_SHARED_WEIGHT = 16 << 10
_MAX_DELTAS = 0xFFFF
_SMALL_BYTES, _SMALL_IN_BULK_BYTES = 256, 16 << 10  # values that always go whole
_FOLDED_BYTES_AT_ONCE, _CHAINS_AT_ONCE = 8 << 20, 100_000
_CHAIN = struct.Struct("<HI")


class _Chain(NamedTuple):
    """The deltas of one key that the log holds."""

    length: int = 0
    weight: int = 0

    @staticmethod
    def of(stored: bytes | None) -> "_Chain":
        return _Chain(*_CHAIN.unpack(stored)) if stored else _Chain()

    def extended(self, delta: bytes) -> "_Chain":
        return _Chain(self.length + 1, self.weight + len(delta) + _DELTA_WEIGHT)


class Encoded(NamedTuple):
    """One commit's changes, made ready for the log."""

    records: Changes  # for one transaction, in this order
    local: Changes  # for the store, in the same commit as the changes themselves


def encode(store: Store, *, in_bulk: bool = False, whole: Collection[bytes] = ()) -> Encoded:
    """Encode `store.uncommitted`. The `whole` keys get no delta.

    `in_bulk` is for a backlog, where time counts for more than bytes: only large values get one.
    """
    changes, small = store.uncommitted, _SMALL_IN_BULK_BYTES if in_bulk else _SMALL_BYTES
    large = [key for key, new in changes.items() if new and len(new) > small and key not in whole]
    olds, chains = store.committed(large), store.committed([CHAIN_PREFIX + key for key in changes])
    encoded, unsent = Encoded({}, {}), dict(changes)
    for key, old in olds.items():
        new = changes[key] or b""
        delta = diff(old, new)
        chain = _Chain.of(chains.get(CHAIN_PREFIX + key)).extended(delta)
        most = len(new) if key.startswith(USER_PREFIX) else max(len(new), _MIN_SHARED_WEIGHT)
        if chain.weight <= most and chain.length <= _MAX_DELTAS:
            encoded.records[_delta_key(key, chain.length)] = delta
            encoded.local[CHAIN_PREFIX + key] = _CHAIN.pack(*chain)
            del unsent[key]
    for name, stored in chains.items():
        if name not in encoded.local:
            encoded.records.update(dict.fromkeys(_delta_keys(name, stored)))
            encoded.local[name] = None
    # Last, so that Kafka never drops a key's tombstone while it still has one of its deltas.
    encoded.records.update(unsent)
    return encoded


def copy(store: Store, records: Iterable[tuple[bytes, bytes | None]], local: Changes) -> None:
    """Commit records of the log, in its order, with the `local` keys. `fold` must follow."""
    store.uncommitted.update(records)
    ended = [
        CHAIN_PREFIX + _key_of(name)
        for name in store.uncommitted
        if name.startswith(DELTA_PREFIX) and _number_of(name) == 1
    ]
    store.commit(dict.fromkeys(ended) | local)


def fold(store: Store) -> int:
    """Apply and remove the deltas that `copy` has left. It may be cut short, and run again.

    Returns how many values lack a delta or their base, which only a log that has lost records can
    cause. Each stays at the last version that could be made, and `BROKEN_KEY` is set.
    """
    done: Changes = {}
    broken = size = 0
    for key, deltas in groupby(store.committed_items(DELTA_PREFIX), lambda one: _key_of(one[0])):
        value, stored = store.get_many([key, CHAIN_PREFIX + key])
        chain, is_whole = _Chain.of(stored), True
        for name, delta in deltas:
            patched = None if value is None else patch(value, delta)
            value, is_whole = patched or value, is_whole and patched is not None
            chain = _Chain(max(chain.length, _number_of(name)), chain.extended(delta).weight)
            done[name] = None
            size += len(name)
        done[key], done[CHAIN_PREFIX + key] = value, _CHAIN.pack(*chain)
        if not is_whole:
            done[BROKEN_KEY], broken = b"1", broken + 1
        if (size := size + len(value or b"")) >= _FOLDED_BYTES_AT_ONCE:
            store.write(done)
            done, size = {}, 0
    store.write(done)
    return broken


def forget_chains(store: Store) -> None:
    """Note that the log has been given every value whole, and has no delta left."""
    while page := store.page(CHAIN_PREFIX, CHAIN_PREFIX, _CHAINS_AT_ONCE):
        store.write(dict.fromkeys(name for name, _ in page))
    store.write({BROKEN_KEY: None})


def held_deltas(store: Store) -> Iterator[tuple[bytes, list[bytes]]]:
    """Each key that has deltas in the log, with theirs. Who replaces it must delete those."""
    for name, stored in store.committed_items(CHAIN_PREFIX):
        yield name.removeprefix(CHAIN_PREFIX), _delta_keys(name, stored)


def _delta_keys(name: bytes, stored: bytes) -> list[bytes]:
    key = name.removeprefix(CHAIN_PREFIX)
    return [_delta_key(key, number) for number in range(1, _Chain.of(stored).length + 1)]


def _delta_key(key: bytes, number: int) -> bytes:
    """Like `+8:user:ann:002a`. The length keeps one key's deltas together when they are sorted."""
    return b"%b%x:%b:%04x" % (DELTA_PREFIX, len(key), key, number)


def _key_of(delta_key: bytes) -> bytes:
    return delta_key.partition(b":")[2][:-5]


def _number_of(delta_key: bytes) -> int:
    return int(delta_key[-4:], 16)
