"""A partition's changelog: writes a store's changes to it, and brings a store up to date from it.

`state/deltas.py` says what its records are.
"""

import asyncio
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.core.joining.partition import PROGRESS_KEY
from freshrank.errors import FreshrankError
from freshrank.migration import users as migration
from freshrank.state import deltas
from freshrank.state.store import Changes, Store, StoreError
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.configs import TOMBSTONE_RETENTION_MS
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.offsets import OFFSETS_KEY, CommittedOffsets

POSITION_KEY = b"local"  # never in the changelog
_MIN_BULK_CHANGES = 1000
_log = logging.getLogger(__name__)


class _Position(msgspec.Struct):
    offset: int  # the store reflects all records before it
    written_ms: int  # and was the whole of the changelog at this time, or was empty


class Restored(NamedTuple):
    """A store that has all that its changelog holds, and what was found on the way."""

    store: Store
    held: range  # the changelog's offsets
    read_from: int  # 0 unless a local store was kept
    was_ahead: bool  # the local store held commits that the changelog has lost, and was wiped


class ChangelogWriter:
    """Turns each commit's changes into records, and keeps them in the store once Kafka has them."""

    def __init__(self, store: Store, topic: str, number: int, end: int) -> None:
        self.end = end  # the offset after its last record
        self._store, self._topic, self._number = store, topic, number
        self._encoded = deltas.Encoded({}, {})
        # Each owner begins these anew, so that any release finds the format in the first of them.
        self._whole = {OFFSETS_KEY, PROGRESS_KEY}
        self._was_behind = False

    def records(self, *, is_behind: bool) -> list[Outgoing]:
        """For `store.uncommitted`, which must not change until `confirm`."""
        changes = self._store.uncommitted
        if None in changes.values():  # older offsets may name a user who is now erased
            self._whole.add(OFFSETS_KEY)
        in_bulk = (is_behind or self._was_behind) and len(changes) >= _MIN_BULK_CHANGES
        self._encoded = deltas.encode(self._store, in_bulk=in_bulk, whole=self._whole)
        self._whole, self._was_behind = {k for k in self._whole if k not in changes}, is_behind
        topic, number = self._topic, self._number
        return [Outgoing(topic, key, value, number) for key, value in self._encoded.records.items()]

    def confirm(self, end: int) -> bool:
        """Kafka has the records, up to that offset. Returns whether it has lost earlier ones."""
        (records, local), self._encoded = self._encoded, deltas.Encoded({}, {})
        was_truncated, self.end = end - len(records) < self.end, end
        if was_truncated:
            local[deltas.BROKEN_KEY] = b"1"
        self._store.commit(local | position(end, now_ms()))
        return was_truncated


async def restore(settings: Settings, topic: str, number: int, folder: Path) -> Restored:
    """Call this only after fencing the last owner, so that the changelog's end is final."""
    (held,) = (await asyncio.to_thread(offset_ranges, settings, [(topic, number)])).values()
    store, (offset, written_ms) = await asyncio.to_thread(_open, folder)
    try:
        was_ahead = is_stale = offset > held.stop
        if not was_ahead:
            rewound_ms = CommittedOffsets.of(store, topic).rewound_ms
            start = max(offset, held.start)
            broken = await replay(settings, topic, number, store, start, written_ms)
            # Another owner has found it truncated, and has since written past this store's offset.
            is_rewound = CommittedOffsets.of(store, topic).rewound_ms != rewound_ms
            is_stale = offset > 0 and (is_rewound or (broken > 0 and held.start == 0))
        if is_stale:
            _log.error("Rebuilding %s, which holds commits that %s has lost.", folder, topic)
            store.close()
            await asyncio.to_thread(shutil.rmtree, folder)
            store, (offset, written_ms) = await asyncio.to_thread(_open, folder)
            await replay(settings, topic, number, store, held.start, written_ms)
    except BaseException:
        store.close()
        raise
    return Restored(store, held, offset, was_ahead)


async def replay(
    settings: Settings, topic: str, number: int, store: Store, start: int = 0, written_ms: int = 0
) -> int:
    """Apply the records from `start` on. Returns how many values could not be made from them."""

    def copy(records: list[tuple[bytes, bytes | None]], end: int) -> None:
        # The time stays, or a restore that is cut short would outlive tombstones that it needs.
        reached = position(end, written_ms)
        try:
            deltas.copy(store, migration.upgraded(records, topic), reached)
        except ValueError as error:
            raise FreshrankError(
                f"{topic} partition {number} holds a record that freshrank did not write, before "
                f"offset {end} ({error}); if it belongs to something else, choose another --prefix"
            ) from error

    await asyncio.to_thread(migration.upgrade_store, store)
    async with TopicReader(settings, topic, {number: start}) as changelog:
        async for records in changelog.catch_up(past_open_transactions=True):
            if records:
                pairs = [(record.key, record.value) for record in records]
                await asyncio.to_thread(copy, pairs, records[-1].offset + 1)
    return await asyncio.to_thread(deltas.fold, store)


def position(offset: int, written_ms: int) -> Changes:
    """The local key that says how much of the changelog a store reflects."""
    return {POSITION_KEY: msgspec.msgpack.encode(_Position(offset, written_ms))}


def _open(folder: Path) -> tuple[Store, tuple[int, int]]:
    """Wipe a store that is damaged, or old enough to hold users whose tombstones are gone."""
    try:
        store = Store(folder)
    except StoreError as error:
        _log.error("Rebuilding from the changelog: %s", error)
    else:
        stored = store.get(POSITION_KEY)
        found = msgspec.msgpack.decode(stored, type=_Position) if stored else _Position(0, now_ms())
        if now_ms() - found.written_ms < TOMBSTONE_RETENTION_MS:
            return store, (found.offset, found.written_ms)
        store.close()
    shutil.rmtree(folder)
    return Store(folder), (0, now_ms())
