"""A partition's local store is a cache of its changelog, and is brought up to date from it."""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.state.store import Store, StoreError
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.topics.configs import TOMBSTONE_RETENTION_MS
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.offsets import CommittedOffsets

MARK_KEY = b"local"  # never in the changelog
_log = logging.getLogger(__name__)


class _Mark(msgspec.Struct):
    offset: int
    written_ms: int


class Restored(NamedTuple):
    store: Store
    held: range  # the changelog's offsets
    read_from: int  # 0 unless a local store was kept
    was_ahead: bool  # the local store held commits that the changelog has lost, and was wiped


async def restore(settings: Settings, topic: str, number: int, folder: Path) -> Restored:
    """Call this only after fencing the last owner, so that the changelog's end is final."""
    (held,) = (await asyncio.to_thread(offset_ranges, settings, [(topic, number)])).values()
    store, offset = await asyncio.to_thread(_open, folder)
    try:
        was_ahead = is_stale = offset > held.stop
        if not was_ahead:
            rewound_ms = CommittedOffsets.of(store, topic).rewound_ms
            await _replay(settings, topic, {number: max(offset, held.start)}, store)
            # Another owner has found it truncated, and has since written past this store's offset.
            is_stale = offset > 0 and CommittedOffsets.of(store, topic).rewound_ms != rewound_ms
        if is_stale:
            _log.error("Rebuilding %s, which holds commits that %s has lost.", folder, topic)
            store.close()
            await asyncio.to_thread(shutil.rmtree, folder)
            store, offset = await asyncio.to_thread(_open, folder)
            await _replay(settings, topic, {number: held.start}, store)
    except BaseException:
        store.close()
        raise
    return Restored(store, held, offset, was_ahead)


def commit_locally(store: Store, changelog_offset: int) -> None:
    store.commit({MARK_KEY: msgspec.msgpack.encode(_Mark(changelog_offset, now_ms()))})


async def _replay(settings: Settings, topic: str, start: dict[int, int], store: Store) -> None:
    async with TopicReader(settings, topic, start) as changelog:
        async for records in changelog.catch_up(past_open_transactions=True):
            if records:
                store.uncommitted.update((record.key, record.value) for record in records)
                commit_locally(store, records[-1].offset + 1)


def _open(folder: Path) -> tuple[Store, int]:
    """Wipe a store that is damaged, or old enough to hold users whose tombstones are gone."""
    try:
        store = Store(folder)
    except StoreError as error:
        _log.error("Rebuilding from the changelog: %s", error)
    else:
        stored = store.get(MARK_KEY)
        mark = msgspec.msgpack.decode(stored, type=_Mark) if stored else _Mark(0, now_ms())
        if now_ms() - mark.written_ms < TOMBSTONE_RETENTION_MS:
            return store, mark.offset
        store.close()
    shutil.rmtree(folder)
    return Store(folder), 0
