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
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

import msgspec

from freshrank.config import Settings
from freshrank.core.bundle import check_shape
from freshrank.core.joining.partition import PROGRESS_KEY, Progress
from freshrank.core.joining.split import Split, profile_of
from freshrank.core.training import checkpoint
from freshrank.core.training.progress import Cursor
from freshrank.embedded.saved_state import Generation, Saved
from freshrank.errors import FreshrankError
from freshrank.messages import Attributes, ItemStats, ItemUpdate
from freshrank.schema.decoding import BadRecordError, decode_item
from freshrank.schema.events import BEGINNING
from freshrank.schema.formats import CONTROL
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

_TRANSACTION_TIMEOUT_S = 30
_RECORDS_AT_ONCE, _BYTES_AT_ONCE = 10_000, 8 << 20
_FENCED_AT_ONCE = 16
_log = logging.getLogger(__name__)


class Replay(NamedTuple):
    """A state folder that has been checked."""

    saved: Saved
    generation: Generation
    manifest: checkpoint.Manifest
    items: dict[str, Attributes]
    item_stats: list[ItemStats]


class AlreadyLearnedError(FreshrankError):
    def __init__(self, layout: Layout) -> None:
        super().__init__(
            f"--state holds a replay, but the deployment with the topic {layout.topics.changelog} "
            "has already learned from other events, and is left as it is. Warm-start a new one "
            "under another --prefix, or join this one with an empty --state."
        )


class Seeding:
    """One attempt. After trouble with Kafka, make another."""

    def __init__(
        self, settings: Settings, layout: Layout, shelf: CheckpointStore, mark: control.Seed
    ) -> None:
        self._settings, self._layout, self._topics = settings, layout, layout.topics
        self._shelf, self._mark = shelf, mark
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
            await self._writer.commit(self._dirty(self._mark), {})
            await self._fence_others()
            try:
                report, profiles = await self._survey(replay)
            except KAFKA_TROUBLE:
                raise
            except FreshrankError:
                await self._writer.commit(self._dirty(None), {})
                raise
            await self._write(replay, report, profiles)
        finally:
            await self._writer.close()

    async def _survey(self, replay: Replay) -> tuple[TrainerReport, dict[bytes, bytes]]:
        """Refuse a deployment that has applied any event. Else return its trainer's report, and
        the attributes that its workers have read from the users topic."""
        shape, topic = replay.manifest.shape, self._topics.changelog
        report = (await read_settled(self._settings)).trainer
        report = report or TrainerReport(CONTROL.version, 0, shape)
        if report.tally.learned.events or report.open_impressions:
            raise AlreadyLearnedError(self._layout)
        check_shape(shape, report.shape, f"the model on {self._topics.models}")
        profiles: dict[bytes, bytes] = {}
        async with TopicReader(self._settings, topic) as changelog:
            async for records in changelog.catch_up(past_open_transactions=True):
                for record in records:
                    if record.key == PROGRESS_KEY:
                        if msgspec.msgpack.decode(record.value, type=Progress).clock != BEGINNING:
                            raise AlreadyLearnedError(self._layout)
                    elif record.value is None:
                        profiles.pop(record.key, None)
                    elif record.key.startswith(USER_PREFIX):
                        profiles[record.key] = profile_of(record.value)
        return report, profiles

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

    async def _write(
        self, replay: Replay, report: TrainerReport, profiles: dict[bytes, bytes]
    ) -> None:
        topics, partitions = self._topics, self._layout.partitions
        home = partial(partition_of, partitions=partitions)
        await asyncio.to_thread(self._adopt_checkpoint, replay, report)
        with closing(Store(replay.generation.users)) as store:
            split = Split(store, replay.saved.last_row_ms, partitions, home, profiles)
            with closing(split.users()) as batches:
                await self._send(Outgoing(topics.changelog, *u) for b in batches for u in b)
        lacking = await self._lacking_items(replay.items)
        await self._send(
            Outgoing(topics.items, name.encode(), msgspec.json.encode(ItemUpdate(name, attributes)))
            for name, attributes in lacking.items()
        )
        await self._send(
            Outgoing(topics.item_stats, stats.item.encode(), msgspec.json.encode(stats))
            for stats in replay.item_stats
        )

        progress = split.progress()
        records = [
            Outgoing(topics.changelog, PROGRESS_KEY, msgspec.msgpack.encode(own), number)
            for number, own in enumerate(progress)
        ]
        records.append(
            Outgoing(topics.control, control.TRAINER_KEY, msgspec.msgpack.encode(report), 0)
        )
        done = msgspec.structs.replace(self._mark, done=True)
        await self._writer.commit([*records, *self._dirty(done)], {})
        _log.info(
            "Warm start done: %s users, %s items that Kafka lacked, %s impressions learned.",
            f"{sum(own.users for own in progress):,}",
            f"{len(lacking):,}",
            f"{report.tally.learned.impressions:,}",
        )

    def _adopt_checkpoint(self, replay: Replay, report: TrainerReport) -> None:
        """Copy it to the shelf, and make `report` the one that names it."""
        places = [(self._topics.examples, number) for number in range(self._layout.partitions)]
        ranges = offset_ranges(self._settings, places)
        cursors = [Cursor(ranges[place].stop) for place in places]  # nothing before holds a step
        now, tally = now_ms(), replay.manifest.tally
        report.version, report.tally = max(report.version + 1, replay.manifest.version), tally
        url, learned = self._shelf.new_url(report.version, now), tally.learned.impressions
        checksum = checkpoint.write(replay.generation.checkpoint.read_bytes(), url)
        report.checkpoints = [
            CheckpointName(url, checksum, report.version, now, learned, False, cursors)
        ]

    async def _lacking_items(self, items: dict[str, Attributes]) -> dict[str, Attributes]:
        """What the topic says of an item stands, be it only that the item was removed."""
        lacking = dict(items)
        async with TopicReader(self._settings, self._topics.items) as topic:
            async for records in topic.catch_up():
                for record in records:
                    with suppress(BadRecordError):
                        lacking.pop(str(decode_item(record.key, record.value).item), None)
        return lacking

    async def _send(self, records: Iterable[Outgoing]) -> None:
        for batch in _batches(records):  # each renews the mark, to show that this process lives
            await self._writer.commit([*batch, self._mark_record(self._mark)], {})

    def _dirty(self, mark: control.Seed | None) -> list[Outgoing]:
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


def _batches(records: Iterable[Outgoing]) -> Iterator[list[Outgoing]]:
    batch: list[Outgoing] = []
    size = 0
    for record in records:
        batch.append(record)
        size += len(record.value or b"")
        if len(batch) >= _RECORDS_AT_ONCE or size >= _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
