"""The trainer's role: of all the processes that offer it, one leads and the others stand by."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.core.backlog import Backlog
from freshrank.core.trainer import Trainer
from freshrank.decoding import BadRecordError
from freshrank.state.catalogue import Catalogue
from freshrank.streams import wire
from freshrank.streams.dead_letters import dead_letter
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.fetching import Follower
from freshrank.streams.publisher import Publisher
from freshrank.streams.replica import read_items
from freshrank.streams.topics import Layout
from freshrank.streams.transactions import KAFKA_TROUBLE

_RETRY_S = 2.0
_MAX_SHARE = 0.2  # of the trainer's time, for publishing and again for checkpoints
_log = logging.getLogger(__name__)


class TrainerRole:
    exclusive = True

    def __init__(self, settings: Settings, layout: Layout, folder: Path) -> None:
        self.group = layout.topics.name("freshrank-trainers")
        self.topics: tuple[str, ...] = (layout.topics.examples,)
        self._new_term = partial(_Term, settings, layout, folder, self.group)
        self._term: _Term | None = None
        self._begin_after = 0.0

    async def start(self) -> None:
        """Nothing is loaded until this process is chosen to lead."""

    def wanted(self) -> dict[TopicPartition, int]:
        return self._term.wanted() if self._term else {}

    def patience_s(self) -> float:
        return 0.1

    async def assign(self, partitions: set[int]) -> None:
        if not partitions:
            _log.info("Another process is the trainer; standing by.")
            await self._end_term()

    async def handle(self, bundle: Bundle) -> None:
        try:
            if bundle.error:
                raise bundle.error
            if self._term:
                await self._term.handle(bundle)
            elif time.monotonic() >= self._begin_after:
                self._term = self._new_term()
                await self._term.begin()
        except KAFKA_TROUBLE as trouble:
            _log.warning("Reloading the last checkpoint after trouble with Kafka: %r", trouble)
            await self._end_term()
            self._begin_after = time.monotonic() + _RETRY_S
        except BaseException:
            await self._end_term()  # its state may be half updated, and must not be saved
            raise

    async def close(self) -> None:
        try:
            if self._term:
                await self._term.save()
        except KAFKA_TROUBLE as trouble:
            _log.warning("The next trainer will begin at the checkpoint before: %r", trouble)
        finally:
            await self._end_term()

    async def _end_term(self) -> None:
        term, self._term = self._term, None
        if term:
            await term.close()


class _Timer:
    """Work that is owed, done at an interval that stretches if the work is slow."""

    def __init__(self, interval_s: float) -> None:
        self.owed = False
        self._interval_s = interval_s
        self._after = time.monotonic() + interval_s

    @property
    def is_due(self) -> bool:
        return self.owed and time.monotonic() >= self._after

    @contextmanager
    def paying(self) -> Iterator[None]:
        started, self.owed = time.monotonic(), False
        yield
        self._after = started + max(self._interval_s, (time.monotonic() - started) / _MAX_SHARE)


class _Term:
    """One unbroken stretch as the trainer, from a checkpoint to a stop or a lost transaction."""

    def __init__(self, settings: Settings, layout: Layout, folder: Path, group: str) -> None:
        self._settings = settings
        self._topics = layout.topics
        self._group = group
        self._catalogue = Catalogue()
        self._items = Follower(settings, layout.topics.items)
        self._trainer = Trainer(settings, self._catalogue)
        self._publisher = Publisher(settings, layout, folder, self._trainer)
        self._backlog = Backlog([], 0)
        self._next: list[int] = []
        self._refused: list[tuple[ConsumerRecord, BadRecordError]] = []
        self._flush = _Timer(settings.flush_interval.seconds)
        self._publish = _Timer(settings.publish_interval.seconds)
        self._checkpoint = _Timer(settings.checkpoint_interval.seconds)

    async def begin(self) -> None:
        cursors = await self._publisher.take_over()
        self._backlog = Backlog(cursors, self._settings.settle.seconds)
        self._next = [cursor.offset for cursor in cursors]
        await self._items.start()
        async for records in self._items.catch_up():
            self._read_items(records)
        await self._publish_version()
        learned = self._trainer.tally.learned.impressions
        _log.info(
            "Trainer ready: %s, %s impressions learned.", self._settings.model, f"{learned:,}"
        )

    def wanted(self) -> dict[TopicPartition, int]:
        return {
            TopicPartition(self._topics.examples, number): offset
            for number, offset in enumerate(self._next)
            if not self._backlog.is_full(number)
        }

    async def handle(self, bundle: Bundle) -> None:
        self._read_items(await self._items.poll())
        await asyncio.to_thread(self._learn, bundle)
        if self._publish.is_due:
            await self._publish_version()
        elif self._checkpoint.is_due:
            await self.save()
        else:
            await self._publisher.stay_alive(self._group)

    async def save(self) -> None:
        if self._checkpoint.owed:
            with self._checkpoint.paying():
                await self._publish_version()
                await self._publisher.checkpoint(self._backlog.cursors(), self._group)

    async def close(self) -> None:
        await self._publisher.close()
        await self._items.stop()

    def _learn(self, bundle: Bundle) -> None:
        for (topic, number), fetched in bundle.slices.items():
            if fetched.start == self._next[number]:
                self._next[number] = fetched.end
                for record in fetched.records:
                    announced = wire.decode_examples(record.value, self._settings.history, topic)
                    self._backlog.add(number, record.offset, *announced, bundle.fetched_at)
                self._backlog.note_fetch(number, at_end=fetched.at_end, now=bundle.fetched_at)
        if examples := self._backlog.release():
            self._trainer.learn(examples)
            self._flush.owed = self._publish.owed = self._checkpoint.owed = True
        if self._flush.is_due:
            with self._flush.paying():
                self._trainer.flush()
                self._publish.owed = True

    def _read_items(self, records: list[ConsumerRecord]) -> None:
        checked = self._publisher.report.items_checked
        for record, reason in read_items(self._catalogue, records):
            if record.offset >= checked.get(record.partition, 0):
                self._refused.append((record, reason))
                self._publish.owed = True

    async def _publish_version(self) -> None:
        with self._publish.paying():
            refused, self._refused = self._refused, []
            for record, _ in refused:
                self._publisher.report.items_checked[record.partition] = record.offset + 1
            letters = [dead_letter(self._topics, record, reason) for record, reason in refused]
            await self._publisher.publish(letters, self._backlog.cursors(), self._group)
