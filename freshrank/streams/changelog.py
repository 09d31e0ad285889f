"""A partition's local store is a cache of its changelog, and is brought up to date from it."""

import asyncio
import logging
import shutil
from pathlib import Path

import msgspec

from freshrank.config import Settings
from freshrank.state.store import Store, StoreError
from freshrank.streams.fetching import Follower
from freshrank.streams.reports import now_ms
from freshrank.streams.topic_configs import TOMBSTONE_RETENTION_MS

_MARK_KEY = b"local"  # never in the changelog
_log = logging.getLogger(__name__)


class _Mark(msgspec.Struct):
    offset: int
    written_ms: int


async def restore(settings: Settings, topic: str, number: int, folder: Path) -> Store:
    """Call this only after fencing the last owner, so that the changelog's end is final."""
    store, offset = await asyncio.to_thread(_open, folder)
    try:
        async with Follower(settings, topic, {number: offset}) as changelog:
            async for records in changelog.catch_up(past_open_transactions=True):
                if records:
                    store.uncommitted.update((record.key, record.value) for record in records)
                    commit_locally(store, records[-1].offset + 1)
    except BaseException:
        store.close()
        raise
    return store


def commit_locally(store: Store, changelog_offset: int) -> None:
    store.commit({_MARK_KEY: msgspec.msgpack.encode(_Mark(changelog_offset, now_ms()))})


def _open(folder: Path) -> tuple[Store, int]:
    """Wipe a store that is damaged, or old enough to hold users whose tombstones are gone."""
    try:
        store = Store(folder)
    except StoreError as error:
        _log.error("Rebuilding from the changelog: %s", error)
    else:
        stored = store.get(_MARK_KEY)
        mark = msgspec.msgpack.decode(stored, type=_Mark) if stored else _Mark(0, now_ms())
        if now_ms() - mark.written_ms < TOMBSTONE_RETENTION_MS:
            return store, mark.offset
        store.close()
    shutil.rmtree(folder)
    return Store(folder), 0
