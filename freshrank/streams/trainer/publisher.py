"""The trainer's commits: model versions, checkpoints and its report, under one fenced id."""

import asyncio
import copy
import logging
from collections.abc import Sequence
from contextlib import suppress

import msgspec
from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core.fingerprint import Part
from freshrank.core.serving.outdating import Outdating
from freshrank.core.training import carry_over, checkpoint
from freshrank.core.training.gates import Gates
from freshrank.core.training.stored import UnreadableError, learned_by
from freshrank.core.training.trainer import Trainer
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from freshrank.streams.topics import control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import announce, now_ms
from freshrank.streams.topics.trainer_report import CheckpointName, ReadPosition, TrainerReport
from freshrank.streams.topics.versions import Version, encode_version
from freshrank.streams.trainer import versioning
from freshrank.streams.trainer.checkpoint_store import CheckpointStore, worth_keeping
from freshrank.streams.trainer.recovery import Recovery, watched_ids
from freshrank.streams.trainer.trimming import Trimmer
from freshrank.streams.trainer.uploading import Pace, Uploader

_TRANSACTION_TIMEOUT_S = 30
_MIN_BYTES_BETWEEN_SNAPSHOTS = 64 << 20
_log = logging.getLogger(__name__)


class Publisher:
    """Writes all that the trainer commits, and owns the order in which that happens."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        store: CheckpointStore,
        trainer: Trainer,
        pace: Pace,
    ) -> None:
        self.report = TrainerReport(CONTROL.version, 0, trainer.bundle.fingerprint)
        self.outdating = Outdating(self.report.outdated)
        self.closed_ms: int | None = None  # of the oldest window learned and not yet shipped
        self.stalls: list[str] = []  # those of learning
        self.promotion: control.Promotion | None = None  # for the next version to carry out
        self._settings = settings
        self._layout = layout
        self._topics = layout.topics
        self._store = store
        self._trainer = trainer
        trainer.bundle.items.track_evictions()
        self._gates = Gates(trainer)
        self._versions = versioning.VersionMaker(trainer, self._gates)
        name = layout.topics.trainer_id
        self._producer = TransactionalProducer(
            settings, name, layout.topics.trainers, _TRANSACTION_TIMEOUT_S
        )
        self._uploader = Uploader(self._producer, _TRANSACTION_TIMEOUT_S, pace)
        self._trimmer = Trimmer(settings)
        self._committed = msgspec.msgpack.encode(self.report)  # what `control` holds
        self._snapshot_at: int | None = None  # the offset of one that a delta can build on
        self._bytes_until_snapshot = 0
        self._told_of_slowness = False

    @property
    def would_outdate_lists(self) -> bool:
        """Whether a version is owed for that reason alone."""
        is_withheld = self.report.held or self.report.warm_up_left
        return not is_withheld and self.outdating.is_due(self._learned_by_ranker())

    async def fence(self) -> None:
        await self._producer.fence()

    async def close(self) -> None:
        await self._producer.close()

    async def take_over(self, last: TrainerReport | None) -> Recovery:
        """Adopt the last trainer's report. What is returned loads its state."""
        recovery = Recovery(self._settings, self._layout, self._store, self._trainer, self._gates)
        self._committed = msgspec.msgpack.encode(last or self.report)
        self.report = await recovery.find_report(last)
        self.outdating = Outdating(self.report.outdated)
        return recovery

    async def publish(
        self, position: ReadPosition, letters: Sequence[Outgoing], *, save: bool
    ) -> None:
        """Ship the rows that changed and, with `save`, name a checkpoint of that very version.

        1. Write the checkpoint. 2. Commit the version, its last chunk together with the report.
        3. If `models` has grown long, add a snapshot. It follows a delta of the same version, so
        that no running worker has to load it. 4. Only then, remove what nothing needs.

        A changed split is always saved, or a restart could give users to an arm's earlier weights.
        """
        report, before, split = self.report, self.report.checkpoints, self.report.assignment
        version = await asyncio.to_thread(self._next_version, position, save)
        if save := save or report.assignment != split:
            name = await asyncio.to_thread(self._save, position)
            report.checkpoints = worth_keeping([*before, name])
        report.dead_letters += len(letters)
        first = await self._commit(version, position, letters)
        is_whole = version is not None and version.whole
        if version and not (is_whole or version.interim) and self._bytes_until_snapshot <= 0:
            await self._commit(await asyncio.to_thread(self._versions.whole), position)
            is_whole = True

        unneeded = {}
        if is_whole and first is not None:  # a delta stays, since no worker has read it yet
            unneeded[self._topics.models, 0] = first
        if save:
            kept = report.checkpoints
            unneeded |= {(self._topics.examples, n): at for n, at in enumerate(report.needed())}
            dropped = [name for name in before if name.url not in {one.url for one in kept}]
            await asyncio.to_thread(self._store.tidy, kept, dropped)
        if unneeded:
            await asyncio.to_thread(self._trim, unneeded)

    async def stay_alive(self) -> None:
        """Report now and then while idle, which also shows whether another has taken over."""
        if self._is_stale(self.report):
            report = self._encode_report()
            await self._producer.commit([self._record_of(report)], {})
            self._committed = report

    def recreated_topics(self) -> list[str]:
        """Those in which this trainer's offsets have lost their meaning."""
        now = watched_ids(self._settings, self._layout)
        return [name for name, then in self.report.topic_ids.items() if now.get(name) != then]

    def has_lost_snapshot(self) -> bool:
        """Whether `models` has just been found cut. If so, the next version is a snapshot."""
        topic = self._topics.models
        if self._snapshot_at is None:
            return False
        if self._snapshot_at in offset_ranges(self._settings, [(topic, 0)])[topic, 0]:
            return False
        self._snapshot_at = None
        announce(
            self.report.notices,
            f"The topic {topic} was cut, though it must have retention.ms=-1 and "
            "retention.bytes=-1. The next version is sent whole.",
        )
        return True

    def roll_back(self, version: int) -> None:
        """The next `publish` must `save`: no earlier checkpoint may be resumed from now on."""
        names = self.report.checkpoints
        target = next((n for n in reversed(names) if n.version == version and not n.held), None)
        if target is None:
            raise UnreadableError(f"version {version} is no longer kept")
        for notice in carry_over.roll_back(self._trainer, self._store.load(target)):
            announce(self.report.notices, notice)
        self.report.checkpoints = [name.for_rollback_only() for name in names]
        self.report.served = {}  # so that nothing waits for a warm-up
        self._gates.release()
        self._snapshot_at = None
        self.outdating.force()

    def _trim(self, before: dict[tuple[str, int], int]) -> None:
        with suppress(KafkaUnavailableError):  # the next checkpoint or snapshot tries again
            if not self.recreated_topics():
                self._trimmer.trim(before)

    def _next_version(self, position: ReadPosition, save: bool) -> Version | None:
        """None while the workers are better off with the last: see `Gate` and `warm_up_left`."""
        report, trainer, own = self.report, self._trainer, self._trainer.bundle.fingerprint
        served, order, self.promotion = report.served, self.promotion, None
        if not versioning.prepare(trainer, self._gates, report, order):
            return None
        whole, interim = self._snapshot_at is None, not (save or self.would_outdate_lists)
        version = self._versions.next(report.lineup, whole=whole, interim=interim)
        if version and not version.interim:
            if version.lineup.changes_an_arm_of(report.lineup):
                self.outdating.force()
            if (shares := version.lineup.assignment.describe()) != report.assignment.describe():
                _log.info("From version %d, the arms' shares are: %s.", version.number, shares)
            report.lineup = version.lineup
            if served and carry_over.replaced_parts(served, own):
                _log.info("Version %d is the first of the changed model.", version.number)
                self.outdating.force()
            report.published, report.served = position, own if self._learned_by_ranker() else {}
            report.outdated = self.outdating.note(version.number, self._learned_by_ranker())
        return version

    def _learned_by_ranker(self) -> int:
        return learned_by(Part.RANKER, self._trainer.tally)

    async def _commit(
        self, version: Version | None, position: ReadPosition, letters: Sequence[Outgoing] = ()
    ) -> int | None:
        """Return the offset of the version's first chunk."""
        topics, report = self._topics, self._encode_report()
        chunks = await asyncio.to_thread(self._chunks, version, report) if version else []
        if version:
            version.rows.clear()  # the caller would hold them through the upload, and a snapshot's
        size = sum(map(len, chunks))
        bulk = await asyncio.to_thread(self._item_stats)
        bulk += (Outgoing(topics.models, None, chunk, 0) for chunk in chunks)
        consumed = {
            TopicPartition(topics.examples, n): c.offset for n, c in enumerate(position.cursors)
        }
        closing, self._told_of_slowness = [*letters, self._record_of(report)], False
        firsts = await self._uploader.send(bulk, closing, consumed, lambda: self._meanwhile(size))
        self._committed = report
        self._bytes_until_snapshot -= size
        if version and version.whole:
            self._snapshot_at = firsts[topics.models]
            deltas = versioning.DELTAS_PER_SNAPSHOT * size
            self._bytes_until_snapshot = max(deltas, _MIN_BYTES_BETWEEN_SNAPSHOTS)
        return firsts.get(topics.models)

    def _chunks(self, version: Version, report: bytes) -> list[bytes]:
        closed_ms, self.closed_ms, outdates = self.closed_ms, None, self.report.outdated.below
        report = b"" if version.interim else report
        return encode_version(
            version._replace(closed_ms=closed_ms, outdates=outdates, report=report)
        )

    def _meanwhile(self, size: int) -> list[Outgoing]:
        """Renew the last report while a version is on its way, to show that this trainer lives."""
        last = TrainerReport.decode(self._committed, self._topics.control)
        if not self._is_stale(self.report) or not self._is_stale(last):
            return []
        stall = (
            f"Learning waits while Kafka takes {size / 1e6:,.0f} MB of the model; a quota or the "
            "link makes that slow."
        )
        if not self._told_of_slowness:
            self._told_of_slowness = True
            _log.warning("%s", stall)
        last.written_ms, last.stalls = now_ms(), [*self.report.stalls, stall]
        self._committed = msgspec.msgpack.encode(last)
        return [self._record_of(self._committed)]

    def _is_stale(self, report: TrainerReport) -> bool:
        return now_ms() - report.written_ms > self._settings.session_timeout / 2

    def _save(self, position: ReadPosition) -> CheckpointName:
        trainer, now = self._trainer, now_ms()
        version, impressions = trainer.bundle.version, trainer.tally.learned.impressions
        url = self._store.new_url(version, now)
        checksum = checkpoint.save(trainer, url)
        held = self._gates.control.holding or bool(self.report.warm_up_left)
        return CheckpointName(
            url,
            checksum,
            version,
            now,
            impressions,
            held,
            position.cursors,
            position.opened,
            trainer.bundle.fingerprint,
            rankers=trainer.roster.sound_rankers(),
        )

    def _item_stats(self) -> list[Outgoing]:
        topic = self._topics.item_stats
        return [
            Outgoing(topic, name.encode(), msgspec.json.encode(stats) if stats else None)
            for name, stats in self._trainer.bundle.items.pop_changes().items()
        ]

    def _encode_report(self) -> bytes:
        report, trainer = self.report, self._trainer
        report.written_ms, report.version = now_ms(), trainer.bundle.version
        report.tally, report.open_impressions = copy.deepcopy(trainer.tally), len(trainer.open)
        report.measured = trainer.measuring.figures(trainer.tally.experiments)
        report.roster = copy.deepcopy(trainer.roster)
        report.dropped_updates = trainer.bundle.dropped_updates()
        report.items, report.frequent_items = trainer.bundle.count_items()
        report.click_outage = trainer.guard.ongoing
        report.stalls = self.stalls + trainer.roster.troubles() + self._trimmer.stalls
        return msgspec.msgpack.encode(report)

    def _record_of(self, report: bytes) -> Outgoing:
        return Outgoing(self._topics.control, control.TRAINER_KEY, report, 0)
