"""The trainer's commits: model versions, checkpoints and its report, under one fenced id."""

import asyncio
import copy
import logging
from collections.abc import Sequence

import msgspec
from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core import checkpoint
from freshrank.core.gate import Gate
from freshrank.core.progress import Cursor
from freshrank.core.trainer import Trainer
from freshrank.errors import FreshrankError
from freshrank.formats import FORMAT
from freshrank.models import tables
from freshrank.streams import control, wire
from freshrank.streams.fetching import Follower
from freshrank.streams.outdating import Outdating
from freshrank.streams.replica import Versions
from freshrank.streams.reports import now_ms
from freshrank.streams.shelf import Shelf, worth_keeping
from freshrank.streams.topics import Layout, offset_ranges, trim
from freshrank.streams.trainer_report import CheckpointName, TrainerReport
from freshrank.streams.transactions import Outgoing, Writer

_TRANSACTION_TIMEOUT_S = 30  # a whole snapshot goes in one
_MIN_BYTES_BETWEEN_SNAPSHOTS = 64 << 20
_log = logging.getLogger(__name__)


class Publisher:
    def __init__(self, settings: Settings, layout: Layout, shelf: Shelf, trainer: Trainer) -> None:
        self.report = TrainerReport(FORMAT, 0, trainer.knowledge.shape)
        self.closed_ms: int | None = None  # of the oldest window learned and not yet shipped
        self._settings = settings
        self._layout = layout
        self._topics = layout.topics
        self._shelf = shelf
        self._trainer = trainer
        trainer.knowledge.items.track_evictions()
        self._gate = Gate(settings)
        self.outdating = Outdating(self.report.outdated)
        name = layout.topics.trainer_id
        self._writer = Writer(settings, name, layout.topics.trainers, _TRANSACTION_TIMEOUT_S)
        self._has_base = False  # whether the workers hold a version that a delta can build on
        self._bytes_until_snapshot = 0

    async def fence(self) -> None:
        await self._writer.fence()

    async def close(self) -> None:
        await self._writer.close()

    async def resume(self, last: TrainerReport | None) -> list[Cursor]:
        """Load the last trainer's newest checkpoint, and say where that left off."""
        if last is None:
            return [Cursor()] * self._layout.partitions
        self.report, knowledge = last, self._trainer.knowledge
        self.outdating = Outdating(last.outdated)
        knowledge.check_shape(last.shape, f"the model on {self._topics.models}")
        name = await asyncio.to_thread(self._shelf.resume, self._trainer, last.checkpoints)
        await asyncio.to_thread(self._check_examples, name.cursors)
        knowledge.version = last.version  # versions only rise
        if name.held:
            await self._resume_holding()
        return name.cursors

    async def publish(
        self, cursors: list[Cursor], letters: Sequence[Outgoing], *, save: bool
    ) -> None:
        """Ship the rows that changed and, with `save`, name a checkpoint of that very version.

        1. Write the checkpoint. 2. Commit it all. 3. Only then, remove what nothing needs.
        """
        delta, snapshot = await asyncio.to_thread(self._next_version)
        before = self.report.checkpoints
        if save:
            name = await asyncio.to_thread(self._save, cursors)
            self.report.checkpoints = worth_keeping([*before, name])
        self.report.dead_letters += len(letters)
        versions = [Outgoing(self._topics.models, None, chunk, 0) for chunk in delta + snapshot]
        consumed = {
            TopicPartition(self._topics.examples, n): c.offset for n, c in enumerate(cursors)
        }
        item_stats = await asyncio.to_thread(self._item_stats)
        records = [*versions, *item_stats, *letters, self._report_record()]
        ends = await self._writer.commit(records, consumed)

        self._bytes_until_snapshot -= sum(map(len, delta))
        unneeded = {}
        if snapshot:
            size = sum(map(len, snapshot))
            self._bytes_until_snapshot = max(3 * size, _MIN_BYTES_BETWEEN_SNAPSHOTS)
            # Its delta stays too, since no worker has read that yet.
            unneeded[self._topics.models, 0] = ends[self._topics.models] - len(versions)
        if save:
            kept = self.report.checkpoints
            oldest = next(name.cursors for name in kept if name.cursors)
            unneeded |= {(self._topics.examples, n): c.offset for n, c in enumerate(oldest)}
            dropped = [name for name in before if name.url not in {one.url for one in kept}]
            await asyncio.to_thread(self._shelf.tidy, kept, dropped)
        try:
            await asyncio.to_thread(trim, self._settings, unneeded)
        except FreshrankError as error:
            _log.warning("Old records stay until the next try: %s", error)

    async def stay_alive(self) -> None:
        """Report now and then while idle, which also shows whether another has taken over."""
        if now_ms() - self.report.written_ms > self._settings.session_timeout / 2:
            await self._writer.commit([self._report_record()], {})

    def roll_back(self, version: int) -> None:
        """The next `publish` must `save`: no earlier checkpoint may be resumed from now on."""
        names = self.report.checkpoints
        target = next((n for n in reversed(names) if n.version == version and not n.held), None)
        if target is None:
            raise checkpoint.UnreadableError(f"version {version} is no longer kept")
        trainer = self._trainer
        manifest, snapshot = checkpoint.read(trainer, self._shelf.find(target), target.checksum)
        trainer.roll_back(snapshot, manifest.tally.learned)
        trainer.tally.log_loss = manifest.tally.log_loss
        self.report.checkpoints = [name.for_rollback_only() for name in names]
        self._gate.holding, self._has_base = False, False
        self.outdating.force()

    def _next_version(self) -> tuple[list[bytes], list[bytes]]:
        """The chunks of a delta and of a snapshot, either of which may be left out.

        A snapshot that is only there to keep the topic short comes with its delta, so that no
        running worker has to load it.
        """
        knowledge, gate = self._trainer.knowledge, self._gate
        gate.judge(knowledge.model, self._trainer.recent)
        if gate.holding != self.report.held and gate.holding:
            _log.error(
                "The model is clearly worse than version %d, which stays.", knowledge.version
            )
        self.report.held = gate.holding
        if gate.holding:
            return [], []
        served, whole = knowledge.served_tables(), not self._has_base
        rows = tables.snapshot(served, tables.SHIPPED if whole else tables.CHANGED)
        tables.mark_shipped(served, rows)
        gate.serve(rows, whole=whole)
        knowledge.version, self._has_base = knowledge.version + 1, True
        closed_ms, self.closed_ms = self.closed_ms, None
        version, impressions = knowledge.version, self._trainer.tally.learned.impressions
        outdated = self.report.outdated = self.outdating.note(version, impressions)

        def chunks(rows: tables.Snapshot, base: int | None) -> list[bytes]:
            return wire.encode_model(
                rows, version, base, knowledge.shape, closed_ms, outdated.below
            )

        if whole:
            return [], chunks(rows, None)
        delta = chunks(rows, knowledge.version - 1)
        is_long = self._bytes_until_snapshot <= 0
        return delta, chunks(tables.snapshot(served), None) if is_long else []

    def _save(self, cursors: list[Cursor]) -> CheckpointName:
        trainer, now = self._trainer, now_ms()
        version, impressions = trainer.knowledge.version, trainer.tally.learned.impressions
        url = self._shelf.new_url(version, now)
        checksum = checkpoint.save(trainer, url)
        held = self._gate.holding
        return CheckpointName(url, checksum, version, now, impressions, held, cursors)

    def _item_stats(self) -> list[Outgoing]:
        topic = self._topics.item_stats
        return [
            Outgoing(topic, name.encode(), msgspec.json.encode(stats) if stats else None)
            for name, stats in self._trainer.knowledge.items.pop_changes().items()
        ]

    def _report_record(self) -> Outgoing:
        report, trainer = self.report, self._trainer
        report.written_ms, report.version = now_ms(), trainer.knowledge.version
        report.tally, report.open_impressions = copy.deepcopy(trainer.tally), len(trainer.open)
        report.dropped_updates = trainer.knowledge.dropped_updates()
        report.items, report.frequent_items = trainer.knowledge.count_items()
        report.click_outage = trainer.guard.ongoing
        return Outgoing(
            self._topics.control, control.TRAINER_KEY, msgspec.msgpack.encode(report), 0
        )

    def _check_examples(self, cursors: list[Cursor]) -> None:
        topic, partitions = self._topics.examples, self._layout.partitions
        if len(cursors) != partitions:
            raise FreshrankError(
                f"the model was trained with {len(cursors)} partitions, and the topics now have "
                f"{partitions}. Users cannot move between them; start afresh with another --prefix."
            )
        ranges = offset_ranges(self._settings, [(topic, n) for n in range(partitions)])
        for (_, number), held in ranges.items():
            if not held.start <= cursors[number].offset <= held.stop:
                raise FreshrankError(
                    f"the checkpoint goes on from offset {cursors[number].offset} of {topic} "
                    f"partition {number}, which Kafka no longer holds. That topic must have "
                    "retention.ms=-1; start afresh with another --prefix."
                )

    async def _resume_holding(self) -> None:
        """Learn what is being served, since the checkpoint is not it."""
        self._gate.holding, versions = True, Versions(self._trainer.knowledge)
        async with Follower(self._settings, self._topics.models) as models:
            async for records in models.catch_up():
                for version in versions.read(records):
                    self._gate.serve(version.rows, whole=version.whole)
