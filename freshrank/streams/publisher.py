"""The trainer's commits: model versions, checkpoints and its report, under one fenced id."""

import asyncio
import copy
import logging
from pathlib import Path

import msgspec
from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core import checkpoint
from freshrank.core.progress import Cursor
from freshrank.core.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.formats import FORMAT
from freshrank.models import tables
from freshrank.streams import control, wire
from freshrank.streams.fetching import Follower
from freshrank.streams.topics import Layout, trim
from freshrank.streams.transactions import Outgoing, Writer

KEPT_CHECKPOINTS = 3
_TRANSACTION_TIMEOUT_S = 60  # a whole snapshot goes in one
_MIN_BYTES_BETWEEN_SNAPSHOTS = 64 << 20
_log = logging.getLogger(__name__)


async def last_report(settings: Settings, topic: str) -> control.TrainerReport | None:
    reports, follower = control.Reports(), Follower(settings, topic)
    try:
        await follower.start()
        async for records in follower.catch_up():
            for record in records:
                reports.note(topic, record.key, record.value)
    finally:
        await follower.stop()
    return reports.trainer


class Publisher:
    def __init__(self, settings: Settings, layout: Layout, folder: Path, trainer: Trainer) -> None:
        self.report = control.TrainerReport(FORMAT, trainer.knowledge.shape)
        self._settings = settings
        self._layout = layout
        self._folder = folder / "checkpoints"
        self._trainer = trainer
        self._writer = Writer(settings, layout.topics.name("trainer"), _TRANSACTION_TIMEOUT_S)
        self._bytes_until_snapshot = 0

    async def take_over(self) -> list[Cursor]:
        """Fence the last trainer, load its newest checkpoint, and say where that left off."""
        await self._writer.fence()
        topic, knowledge = self._layout.topics.control, self._trainer.knowledge
        self.report = await last_report(self._settings, topic) or self.report
        knowledge.check_shape(self.report.shape, f"the model on {self._layout.topics.models}")
        cursors = await asyncio.to_thread(self._restore)
        knowledge.version = self.report.version  # versions only rise
        return cursors

    async def close(self) -> None:
        await self._writer.close()

    async def publish(self, letters: list[Outgoing], cursors: list[Cursor], group: str) -> None:
        """Ship the rows that changed. The first version, and one now and then, is a snapshot."""
        topics, whole = self._layout.topics, self._bytes_until_snapshot <= 0
        chunks, stats = await asyncio.to_thread(self._next_version, whole)
        self.report.dead_letters += len(letters)
        versions = [Outgoing(topics.models, None, chunk, 0) for chunk in chunks]
        consumed = {TopicPartition(topics.examples, n): c.offset for n, c in enumerate(cursors)}
        records = [*versions, *stats, *letters, self._report_record()]
        ends = await self._writer.commit(records, group, consumed)
        size = sum(map(len, chunks))
        self._bytes_until_snapshot -= size
        if whole:
            self._bytes_until_snapshot = max(3 * size, _MIN_BYTES_BETWEEN_SNAPSHOTS)
            await self._trim({(topics.models, 0): ends[topics.models] - len(chunks)})

    async def checkpoint(self, cursors: list[Cursor], group: str) -> None:
        """1. Write the file. 2. Name it in a commit. 3. Only then, remove what none kept needs."""
        path = self._folder / f"{self.report.version:010d}-{control.now_ms()}.safetensors"
        checksum = await asyncio.to_thread(checkpoint.save, self._trainer, path)
        named = [*self.report.checkpoints, control.CheckpointName(str(path), checksum, cursors)]
        kept = self.report.checkpoints = named[-KEPT_CHECKPOINTS:]
        await self._writer.commit([self._report_record()], group, {})

        names = {Path(one.path).name for one in kept}
        for file in self._folder.glob("*.safetensors"):
            if file.name not in names:
                file.unlink()
        topic = self._layout.topics.examples
        await self._trim({(topic, n): cursor.offset for n, cursor in enumerate(kept[0].cursors)})

    async def stay_alive(self, group: str) -> None:
        """Report now and then while idle, which also shows whether another has taken over."""
        if control.now_ms() - self.report.written_ms > self._settings.session_timeout / 2:
            await self._writer.commit([self._report_record()], group, {})

    def _next_version(self, whole: bool) -> tuple[list[bytes], list[Outgoing]]:
        trainer, knowledge = self._trainer, self._trainer.knowledge
        served = knowledge.served_tables()
        rows = tables.snapshot(served, tables.SHIPPED if whole else tables.CHANGED)
        tables.mark_shipped(served, rows)
        base, knowledge.version = None if whole else knowledge.version, knowledge.version + 1
        self.report.version, self.report.open_impressions = knowledge.version, len(trainer.open)
        self.report.tally = copy.deepcopy(trainer.tally)
        topic = self._layout.topics.item_stats
        stats = [
            Outgoing(topic, name.encode(), msgspec.json.encode(one) if one else None)
            for name, one in knowledge.items.pop_changes().items()
        ]
        return wire.encode_model(rows, knowledge.version, base, knowledge.shape), stats

    def _report_record(self) -> Outgoing:
        self.report.written_ms = control.now_ms()
        value = msgspec.msgpack.encode(self.report)
        return Outgoing(self._layout.topics.control, control.TRAINER_KEY, value, 0)

    def _restore(self) -> list[Cursor]:
        """An older checkpoint loses nothing: the examples since the oldest are all kept."""
        named = self.report.checkpoints
        while named:
            newest = named[-1]
            if len(newest.cursors) != self._layout.partitions:
                raise FreshrankError(
                    f"the model was trained with {len(newest.cursors)} partitions, and the topics "
                    f"now have {self._layout.partitions}; start afresh with another --prefix"
                )
            moved = self._folder / Path(newest.path).name
            try:
                path = moved if moved.exists() else Path(newest.path)
                checkpoint.restore(self._trainer, path, newest.checksum)
            except FreshrankError as error:
                if len(named) == 1:
                    raise
                _log.error("Trying an older checkpoint: %s", error)
                named.pop()
            else:
                return newest.cursors
        return [Cursor()] * self._layout.partitions

    async def _trim(self, before: dict[tuple[str, int], int]) -> None:
        try:
            await asyncio.to_thread(trim, self._settings, before)
        except FreshrankError as error:
            _log.warning("Old records stay until the next try: %s", error)
