"""What follows a user's erasure, so that the bytes go too: in RocksDB's files, and in Kafka's."""

import asyncio
import time
from contextlib import closing, suppress

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.messages import DAY_MS
from freshrank.state.store import Store, StoreError
from freshrank.streams.kafka.admin import partition_counts
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.configs import COMPACTION_LAG_MS, TOMBSTONE_RETENTION_MS
from freshrank.streams.topics.headers import NUDGE_HEADER
from freshrank.streams.topics.layout import Layout
from freshrank.streams.worker.offsets import CommittedOffsets

SCRUBBED_KEY = b"scrubbed"  # never in the changelog
_NUDGE_MS = DAY_MS // 4
# One cleaning leaves only the tombstone, and another takes that once it has been kept long enough.
_NUDGING_MS = TOMBSTONE_RETENTION_MS + 4 * COMPACTION_LAG_MS
_REST_FACTOR, _MAX_REST_S = 20, 3600


class Scrubber:
    """Rewrites a store's files on a thread after erasures, in at most a twentieth of the time."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._erasures = int(store.get(SCRUBBED_KEY) or 0)
        self._running: asyncio.Task[None] | None = None
        self._rests_until = 0.0

    def keep_up(self, erasures: int) -> None:
        """So many erasures have reached the store's files. Raises what stopped the last rewrite."""
        if self._running and self._running.done():
            running, self._running = self._running, None
            running.result()
        is_free = not self._running and time.monotonic() > self._rests_until
        if is_free and erasures != self._erasures:
            self._running = asyncio.create_task(asyncio.to_thread(self._scrub, erasures))

    async def stop(self) -> None:
        """Before the store is closed. Whoever opens it next begins again."""
        if self._running:
            self._store.interrupt()
            with suppress(StoreError):
                await self._running

    def _scrub(self, erasures: int) -> None:
        began = time.monotonic()
        self._store.rewrite_files({SCRUBBED_KEY: b"%d" % erasures})
        ended, self._erasures = time.monotonic(), erasures
        self._rests_until = ended + min(_REST_FACTOR * (ended - began), _MAX_REST_S)


def note_erasure(committed: CommittedOffsets, now_ms: int) -> None:
    """The commit that is being made erases users."""
    if not _owes_nudges(committed):
        committed.nudged_ms = now_ms
    committed.erasures, committed.erased_ms = committed.erasures + 1, now_ms


def take_nudge(committed: CommittedOffsets, now_ms: int) -> bool:
    """Whether a `nudge` is due, which then counts as sent.

    Kafka compacts only closed segments, and closes one only when a later record comes. So an idle
    partition would keep an erased user for ever.
    """
    if is_due := _owes_nudges(committed) and now_ms - committed.nudged_ms >= _NUDGE_MS:
        committed.nudged_ms = now_ms
    return is_due


def tombstones(settings: Settings, layout: Layout, number: int, users: list[str]) -> list[Outgoing]:
    """For these erased users' lists, and for any copy of their attributes."""
    topics, keys = layout.topics, list(map(str.encode, users))
    lists = map(topics.scores_of, settings.published_surfaces)
    records = [Outgoing(topic, key, None) for topic in lists for key in keys]
    if layout.has_copies:
        copies, unread = topics.rekeyed().users, [(NUDGE_HEADER, b"")]
        records += (Outgoing(copies, key, None, number, unread) for key in keys)
    return records


def nudge(settings: Settings, layout: Layout, number: int) -> str | None:
    """Send a tombstone of nobody to wherever this partition's users can be in a compacted topic.

    The changelog gets the offsets instead. Returns a notice if this fails, which stops nothing.
    """
    topics = layout.topics
    names = sorted({*map(topics.scores_of, settings.published_surfaces), topics.users})
    names += [topics.rekeyed().users] * layout.has_copies
    try:
        with closing(Sender(settings)) as sender:
            for topic, count in partition_counts(settings, names).items():
                has_strays = layout.has_copies and topic == topics.users
                is_unkeyed = has_strays or count != layout.partitions
                for partition in range(count) if is_unkeyed else [number]:
                    sender.send(
                        topic, NUDGE_HEADER, None, [(NUDGE_HEADER, b"")], partition=partition
                    )
    except FreshrankError as error:
        return (
            f"A forgotten user's bytes may stay in {', '.join(names)} until other records come: "
            f"{error}. Allow the workers to write to these topics."
        )
    return None


def _owes_nudges(committed: CommittedOffsets) -> bool:
    return committed.erasures > 0 and committed.nudged_ms < committed.erased_ms + _NUDGING_MS
