"""A partition's local store is a cache of its changelog, and is brought up to date from it."""

import shutil
from pathlib import Path

import msgspec

from freshrank.config import Settings
from freshrank.state.store import Store
from freshrank.streams.control import now_ms
from freshrank.streams.fetching import Follower
from freshrank.streams.topics import TOMBSTONE_RETENTION_MS

_MARK_KEY = b"local"  # never in the changelog


class _Mark(msgspec.Struct):
    offset: int
    written_ms: int


async def restore(settings: Settings, topic: str, number: int, folder: Path) -> Store:
    """Call this only after fencing the last owner, so that the changelog's end is final."""
    store, offset = _open(folder)
    changelog = Follower(settings, topic)
    try:
        await changelog.start({number: offset})
        async for records in changelog.catch_up():
            if records:
                store.uncommitted.update((record.key, record.value) for record in records)
                commit_locally(store, records[-1].offset + 1)
    except BaseException:
        store.close()
        raise
    finally:
        await changelog.stop()
    return store


def commit_locally(store: Store, changelog_offset: int) -> None:
    store.commit({_MARK_KEY: msgspec.msgpack.encode(_Mark(changelog_offset, now_ms()))})


def _open(folder: Path) -> tuple[Store, int]:
    store = Store(folder)
    if stored := store.get(_MARK_KEY):
        mark = msgspec.msgpack.decode(stored, type=_Mark)
        if now_ms() - mark.written_ms < TOMBSTONE_RETENTION_MS:
            return store, mark.offset
        store.close()  # it may hold users whose deletion has been compacted away
        shutil.rmtree(folder)
        store = Store(folder)
    return store, 0
