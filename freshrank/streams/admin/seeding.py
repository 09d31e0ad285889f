"""Writing a replay's state into a deployment that has learned nothing, while others may be up.

1. One transaction marks the control topic and every partition of the changelog. A worker or a
   trainer that finds the mark waits.
2. Fencing their ids stops those that began before the mark. If one of them has learned something
   after all, the mark is withdrawn.
3. Users and items go out in as many transactions as they need. Writing them twice does no harm.
4. One transaction writes each partition's progress, names the checkpoint and lifts the mark.
"""

import asyncio
import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.core.joining.partition import PROGRESS_KEY, stored_progress
from freshrank.core.joining.split import Split, profile_of
from freshrank.core.lineup import Lineup
from freshrank.core.training import checkpoint
from freshrank.core.training.progress import Cursor
from freshrank.embedded.saved_state import Generation, Saved
from freshrank.errors import FreshrankError
from freshrank.messages import Attributes, ItemStats, ItemUpdate
from freshrank.schema.decoding import BadRecordError, decode_item
from freshrank.schema.events import BEGINNING
from freshrank.schema.formats import CONTROL
from freshrank.state.deltas import held_deltas
from freshrank.state.store import Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, Outgoing, TransactionalProducer
from freshrank.streams.kafka.waiting import finish_all
from freshrank.streams.topics import control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.trainer_report import CheckpointName, TrainerReport
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.worker import changelog

_TRANSACTION_TIMEOUT_S = 30
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 10_000, 8 << 20
_FENCED_AT_ONCE = 16
_log = logging.getLogger(__name__)


class Replay(NamedTuple):
    """A state folder that has been checked."""

    saved: Saved
    generation: Generation
    manifest: checkpoint.Manifest
    items: Mapping[str, Attributes | None]  # None for one that was removed
    item_stats: list[ItemStats]


class _Found(NamedTuple):
    """What a deployment holds before it has applied any event."""

    report: TrainerReport
    profiles: dict[bytes, bytes]  # by store key, the attributes that its workers have read
    deltas: dict[tuple[int, bytes], list[bytes]]  # by partition and key, the keys of its deltas


class AlreadyLearnedError(FreshrankError):
    """The deployment has learned from other events, so no replay can become its past."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(
            f"--state holds a replay, but the deployment with the topic {layout.topics.changelog} "
            "has already learned from other events, and is left as it is. Warm-start a new one "
            "under another --prefix, or join this one with an empty --state."
        )


class Seeding:
    """One attempt to write a replay into Kafka. After trouble with Kafka, make another."""

    def __init__(
        self, settings: Settings, layout: Layout, checkpoints: CheckpointStore, mark: control.Seed
    ) -> None:
        self._settings, self._layout, self._topics = settings, layout, layout.topics
        self._checkpoints, self._mark = checkpoints, mark
        name = layout.topics.name("warm-start")
        self._writer = TransactionalProducer(
            settings, name, layout.topics.workers, _TRANSACTION_TIMEOUT_S
        )

    async def run(self, replay: Replay) -> None:
        """Does nothing if another process turns out to have begun, or finished."""
        try:
            if not (await read_settled(self._settings)).seed:
                await self._survey(replay)  # so that a deployment at work is not even disturbed
            await self._writer.fence()
            if not self._mark.may_follow((await read_settled(self._settings)).seed, self._settings):
                return
            await self._writer.commit(self._marks(self._mark), {})
            await self._fence_others()
            try:
                found = await self._survey(replay)
            except KAFKA_TROUBLE:
                raise
            except FreshrankError:
                await self._writer.commit(self._marks(None), {})
                raise
            await self._write(replay, found)
        finally:
            await self._writer.close()

    async def _survey(self, replay: Replay) -> _Found:
        """Refuse a deployment that has applied any event."""
        fingerprint, topic = replay.manifest.fingerprint, self._topics.changelog
        report = (await read_settled(self._settings)).trainer
        report = report or TrainerReport(CONTROL.version, 0, fingerprint)
        if report.tally.learned.events or report.open_impressions:
            raise AlreadyLearnedError(self._layout)
        found = _Found(report, {}, {})
        for number in range(self._layout.partitions):
            with TemporaryDirectory() as scratch, closing(Store(Path(scratch))) as store:
                await changelog.replay(self._settings, topic, number, store)
                if stored_progress(store).clock != BEGINNING:
                    raise AlreadyLearnedError(self._layout)
                users = store.committed_items(USER_PREFIX)
                found.profiles.update((key, profile_of(record)) for key, record in users)
                found.deltas.update(((number, key), own) for key, own in held_deltas(store))
        return found

    async def _fence_others(self) -> None:
        async def fence(name: str) -> None:
            writer = TransactionalProducer(
                self._settings, name, self._topics.workers, _TRANSACTION_TIMEOUT_S
            )
            try:
                await writer.fence()
            finally:
                await writer.close()

        names = [*map(self._topics.worker_id, range(self._layout.partitions))]
        names.append(self._topics.trainer_id)
        for start in range(0, len(names), _FENCED_AT_ONCE):
            some = map(fence, names[start : start + _FENCED_AT_ONCE])
            await finish_all(some)

    async def _write(self, replay: Replay, found: _Found) -> None:
        def replacing(key: bytes, value: bytes, number: int) -> list[Outgoing]:
            own = found.deltas.get((number, key), [])
            tombstones = [Outgoing(topics.changelog, delta, None, number) for delta in own]
            return [*tombstones, Outgoing(topics.changelog, key, value, number)]

        topics, partitions, report = self._topics, self._layout.partitions, found.report
        home = partial(partition_of, partitions=partitions)
        await asyncio.to_thread(self._adopt_checkpoint, replay, report)
        with closing(Store(replay.generation.users)) as store:
            split = Split(store, replay.saved.last_row_ms, partitions, home, found.profiles)
            with closing(split.users()) as batches:
                await self._send(replacing(*user) for batch in batches for user in batch)
        lacking = await self._lacking_items(replay.items)
        await self._send(
            [Outgoing(topics.items, name.encode(), msgspec.json.encode(update))]
            for name, update in lacking.items()
        )
        await self._send(
            [Outgoing(topics.item_stats, stats.item.encode(), msgspec.json.encode(stats))]
            for stats in replay.item_stats
        )

        progress = split.progress()
        records = [
            record
            for number, own in enumerate(progress)
            for record in replacing(PROGRESS_KEY, msgspec.msgpack.encode(own), number)
        ]
        records.append(
            Outgoing(topics.control, control.TRAINER_KEY, msgspec.msgpack.encode(report), 0)
        )
        done = msgspec.structs.replace(self._mark, done=True)
        await self._writer.commit([*records, *self._marks(done)], {})
        _log.info(
            "Warm start done: %s users, %s items that Kafka lacked, %s impressions learned.",
            f"{sum(own.users for own in progress):,}",
            f"{len(lacking):,}",
            f"{report.tally.learned.impressions:,}",
        )

    def _adopt_checkpoint(self, replay: Replay, report: TrainerReport) -> None:
        """Copy it to the checkpoint store, and make `report` the one that names it."""
        examples = [(self._topics.examples, number) for number in range(self._layout.partitions)]
        ranges = offset_ranges(self._settings, examples)
        cursors = [Cursor(ranges[one].stop) for one in examples]  # nothing before holds a step
        now, tally = now_ms(), replay.manifest.tally
        report.version, report.tally = max(report.version + 1, replay.manifest.version), tally
        url, learned = self._checkpoints.new_url(report.version, now), tally.learned.impressions
        checksum = checkpoint.write(replay.generation.checkpoint.read_bytes(), url)
        report.fingerprint = own = replay.manifest.fingerprint
        report.lineup = Lineup(replay.manifest.roster.assignment)
        opened = [cursor.offset for cursor in cursors]
        report.checkpoints = [
            CheckpointName(url, checksum, report.version, now, learned, False, cursors, opened, own)
        ]

    async def _lacking_items(self, items: Mapping[str, Attributes | None]) -> dict[str, ItemUpdate]:
        """What the topic says of an item stands, be it only that the item was removed."""
        lacking = {name: ItemUpdate(name, own, removed=own is None) for name, own in items.items()}
        async with TopicReader(self._settings, self._topics.items) as topic:
            async for records in topic.catch_up():
                for record in records:
                    with suppress(BadRecordError):
                        update = decode_item(record.key, record.value, self._settings.declared)
                        lacking.pop(str(update.item), None)
        return lacking

    async def _send(self, groups: Iterable[list[Outgoing]]) -> None:
        for batch in _batches(groups):  # each renews the mark, to show that this process lives
            await self._writer.commit([*batch, self._mark_record(self._mark)], {})

    def _marks(self, mark: control.Seed | None) -> list[Outgoing]:
        holder = mark.by.encode() if mark and not mark.done else None
        return [
            self._mark_record(mark),
            *(
                Outgoing(self._topics.changelog, control.SEED_KEY, holder, number)
                for number in range(self._layout.partitions)
            ),
        ]

    def _mark_record(self, mark: control.Seed | None) -> Outgoing:
        renewed = mark and msgspec.structs.replace(mark, written_ms=now_ms())
        value = None if renewed is None else msgspec.msgpack.encode(renewed)
        return Outgoing(self._topics.control, control.SEED_KEY, value, 0)


async def read_settled(settings: Settings) -> control.Control:
    """The control topic, once the transactions that are now open have ended."""
    found = control.Control()
    async with TopicReader(settings, Topics.under(settings.prefix).control) as topic:
        async for records in topic.catch_up(past_open_transactions=True):
            for record in records:
                found.note(record.topic, record.key, record.value)
    return found


def _batches(groups: Iterable[list[Outgoing]]) -> Iterator[list[Outgoing]]:
    """A group stays in one transaction."""
    batch: list[Outgoing] = []
    size = 0
    for group in groups:
        batch += group
        size += sum(len(record.value or b"") for record in group)
        if len(batch) >= _RECORDS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
