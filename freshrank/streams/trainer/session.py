"""One unbroken stretch as the trainer: from a checkpoint, to a stop or a lost transaction."""

import asyncio
import logging
import time
from typing import NoReturn

from aiokafka import ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.core.fit.lookalikes import SAMPLE
from freshrank.core.fit.meter import RecentValues
from freshrank.core.sharing.leader import Leader
from freshrank.core.training.backlog import Backlog
from freshrank.core.training.drift import Drift
from freshrank.errors import FreshrankError
from freshrank.schema.decoding import BadRecordError
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.topics import control, wire
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.replica import read_items
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.topics.trainer_report import ReadPosition
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.trainer.closings import Closings
from freshrank.streams.trainer.leading import Followers
from freshrank.streams.trainer.openings import Openings
from freshrank.streams.trainer.periodic import PeriodicTask
from freshrank.streams.trainer.publisher import Publisher
from freshrank.streams.trainer.uploading import Pace

_PATIENCE_SESSIONS = 3  # by then, another worker has had time to take a partition over
_log = logging.getLogger(__name__)


class TrainerSession:
    """Reads `examples`, learns them, obeys commands, and decides when to publish and save."""

    def __init__(
        self, settings: Settings, layout: Layout, store: CheckpointStore, pace: Pace | None = None
    ) -> None:
        self._settings = settings
        self._topics = layout.topics
        self._catalogue = Catalogue(settings.max_catalogue, settings.declared)
        self._items = TopicReader(settings, layout.topics.items)
        self._item_values = RecentValues(settings.declared)
        self._commands = TopicReader(settings, layout.topics.control)
        self._control = control.Control()
        self._trainer = Leader(settings, self._catalogue)
        self._followers = Followers(settings, self._trainer, layout.partitions)
        self._publisher = Publisher(settings, layout, store, self._trainer, pace or Pace())
        self._drift = Drift(settings.heads)
        self.is_busy = False
        self._backlog = Backlog([], 0)
        self._closings = Closings()
        self._openings = Openings(ReadPosition([], []), self._trainer.open.serials())
        self._heard_at = time.monotonic()  # when examples with steps last came
        self._moved_at = time.monotonic()  # when no partition last held the others back
        self._topic_stalls: list[str] = []
        self._skipping: set[str] = set()
        self._next: list[int] = []
        self._refused: list[tuple[ConsumerRecord, BadRecordError]] = []
        self._flushing = PeriodicTask(settings.flush_interval.seconds)
        self._publishing = PeriodicTask(settings.publish_interval.seconds)
        self._saving = PeriodicTask(settings.checkpoint_interval.seconds)
        self._watching = PeriodicTask(settings.session_timeout.seconds)

    async def begin(self) -> None:
        await self._publisher.fence()
        await self._commands.start()
        async for records in self._commands.catch_up(past_open_transactions=True):
            self._read_control(records)
        if (seed := self._control.seed) and not seed.done:
            raise control.WarmStartPendingError(seed.by)
        recovery = await self._publisher.take_over(self._control.trainer)
        await self._items.start()
        async for records in self._items.catch_up():
            self._read_items(records)
        position, is_saved = await recovery.load()
        self._followers.describe(self._publisher.report)
        report, settle_s = self._publisher.report, self._settings.settle.seconds
        transit_ms, idle = self._settings.commit_interval, report.examples_lost
        self._backlog = Backlog(
            position.cursors, settle_s, lambda: now_ms() - transit_ms, idle=idle
        )
        self._openings = Openings(position, self._trainer.open.serials())
        self._next = [cursor.offset for cursor in position.cursors]
        await self._publish(save=not is_saved)  # which proves at once that it can be saved
        self._heard_at = self._moved_at = time.monotonic()
        learned = f"{self._trainer.tally.learned.impressions:,}"
        _log.info("Trainer ready: %s, %s impressions learned.", self._settings.model, learned)

    def wanted(self) -> dict[TopicPartition, int]:
        return {
            TopicPartition(self._topics.examples, number): offset
            for number, offset in enumerate(self._next)
            if not self._backlog.is_full(number)
        }

    async def handle(self, bundle: Bundle) -> None:
        items = await self._items.poll()
        if self._items.restarts:
            await self._end_for(self._topics.items)
        self._read_items(items)
        self._read_control(await self._commands.poll())
        await self._watch_topics()
        await self._obey()
        if await self._followers.have_come():
            await self.save()  # so that losing one of them undoes nothing that was learned alone
            await self._followers.begin()
        self._followers.describe(self._publisher.report)
        await self._heed_workers()
        await asyncio.to_thread(self._learn, bundle)
        if self._saving.is_due:
            await self.save()
        elif self._publishing.is_due and not self._awaits_commits():
            with self._publishing.doing():
                await self._publish(save=False)
        else:
            await self._publisher.stay_alive()

    async def save(self) -> None:
        if self._saving.owed:
            with self._saving.doing():
                await self._publish(save=True)

    async def close(self) -> None:
        await self._followers.close()
        await self._publisher.close()
        await self._items.stop()
        await self._commands.stop()

    def _awaits_commits(self) -> bool:
        """Partitions commit one after another, and a version between them would hold little."""
        half_ms = self._settings.commit_interval // 2
        patience_ms = min(half_ms, self._settings.publish_interval)
        return 1000 * self._publishing.overdue_s < patience_ms and self._backlog.is_ahead(half_ms)

    def _learn(self, bundle: Bundle) -> None:
        self._queue(bundle)
        self.is_busy = not self._control.paused and self._advance()
        self._publisher.outdating.caught_up = self._backlog.is_drained
        self._publishing.owed |= self._publisher.would_outdate_lists
        if self._flushing.is_due and not self._control.paused:
            with self._flushing.doing():
                self._trainer.flush()
                self._publishing.owed = True
        self._publisher.report.lookalikes = self._item_values.lookalikes()
        self._note_stalls()

    def _queue(self, bundle: Bundle) -> None:
        for (topic, number), fetched in bundle.slices.items():
            if fetched.start == self._next[number]:
                self._next[number] = fetched.end
                for record in fetched.records:
                    announced = wire.decode_examples(record.value, self._settings.history, topic)
                    self._backlog.add(number, record.offset, *announced, bundle.fetched_at)
                    self._closings.note(record, announced.examples)
                    self._openings.note(number, record.offset, announced.examples)
                self._backlog.note_fetch(number, at_end=fetched.at_end, now=bundle.fetched_at)

    def _advance(self) -> bool:
        """Learn what the clock allows, or what silence has settled. Say if more may be ready."""
        tally = self._trainer.tally
        fall, skipped = tally.click_fall, dict(tally.skipped)
        if examples := self._backlog.release():
            self._trainer.learn(examples)
            self._heard_at = time.monotonic()
            closed_ms = self._closings.pop_oldest_ms(self._backlog.cursors())
            self._publisher.closed_ms = self._publisher.closed_ms or closed_ms
        else:
            quiet_ms = int(1000 * (time.monotonic() - self._heard_at))
            if not (self._backlog.is_idle and self._trainer.wait(quiet_ms)):
                return False
        self._flushing.owed = self._publishing.owed = self._saving.owed = True
        report = self._publisher.report
        if fall is None and tally.click_fall is not None:
            _log.error(
                "Clicks have suddenly fallen to %.0f%% of their rate.", 100 * tally.click_fall
            )
        self._note_skipped(skipped)
        for rise in self._drift.rises(*self._trainer.last_learned):
            report.drifts, report.last_drift_ms = report.drifts + 1, now_ms()
            _log.warning("The loss of %s has drifted from %.4f to %.4f.", *rise)
        return True

    def _note_skipped(self, before: dict[str, int]) -> None:
        """Once for each stretch of them."""
        counts = self._trainer.tally.skipped.items()
        reasons = {reason for reason, count in counts if count > before.get(reason, 0)}
        for reason in sorted(reasons - self._skipping - {"forgotten"}):
            _log.warning("Events are being skipped as %s; `status` counts them.", reason)
        self._skipping = reasons

    def _note_stalls(self) -> None:
        stalls = self._trainer.stalls() + self._topic_stalls + self._followers.stalls
        now = time.monotonic()
        laggards = [] if self.is_busy or self._control.paused else self._backlog.laggards()
        if not laggards:
            self._moved_at = now
        elif now - self._moved_at > _PATIENCE_SESSIONS * self._settings.session_timeout.seconds:
            stalls += [
                f"Learning waits for partition {number} of {self._topics.examples}, whose worker "
                "is down or held up."
                for number in laggards
            ]
        for stall in stalls:
            if stall not in self._publisher.stalls:
                _log.error("%s", stall)
        for stall in self._publisher.stalls:
            if stall not in stalls:
                _log.info("No longer so: %s", stall)
        self._publisher.stalls = stalls

    async def _watch_topics(self) -> None:
        self._watching.owed = True
        if not self._watching.is_due:
            return
        recreated, self._topic_stalls = [], []
        with self._watching.doing():
            try:
                recreated = await asyncio.to_thread(self._publisher.recreated_topics)
                if not recreated and await asyncio.to_thread(self._publisher.has_lost_snapshot):
                    self._publishing.owed = True
            except KafkaUnavailableError as error:
                self._topic_stalls = [f"The trainer cannot check its topics: {error}."]
        if recreated:
            await self._end_for(recreated[0])

    async def _end_for(self, recreated: str) -> NoReturn:
        """The next session finds its position in the new topic."""
        await self.save()
        raise KafkaUnavailableError(f"the topic {recreated} was re-created")

    async def _obey(self) -> None:
        report, rollback = self._publisher.report, self._control.rollback
        if report.paused != self._control.paused:
            report.paused = self._control.paused
            _log.info("Learning is paused." if report.paused else "Learning goes on.")
            await self._publish(save=self._saving.owed)
        if rollback and rollback.id != report.last_rollback and now_ms() < rollback.expires_ms:
            report.last_rollback, report.rollback_error = rollback.id, ""
            await self._followers.dismiss()
            try:
                await asyncio.to_thread(self._publisher.roll_back, rollback.version)
                _log.info("Rolled back to the weights of version %d.", rollback.version)
            except FreshrankError as error:
                report.rollback_error = str(error)
            await self._publish(save=not report.rollback_error)
        order = self._control.promotion
        if order and order.id != report.last_promotion and now_ms() < order.expires_ms:
            self._publisher.promotion = order
            await self._publish(save=self._saving.owed)

    async def _heed_workers(self) -> None:
        live = [one for one in self._control.partitions.values() if one.is_recent(self._settings)]
        faults = {arm: why for one in live for arm, why in one.arm_faults.items()}
        if self._trainer.split.withdraw(faults):
            await self._publish(save=self._saving.owed)

    def _read_control(self, records: list[ConsumerRecord]) -> None:
        for record in records:
            self._control.note(record.topic, record.key, record.value)

    def _read_items(self, records: list[ConsumerRecord]) -> None:
        for record in records[-SAMPLE:]:
            self._item_values.add("item", record.key or record.offset, record.value)
        checked = self._publisher.report.items_checked
        for record, reason in read_items(self._catalogue, records):
            if record.offset >= checked.get(record.partition, 0):
                self._refused.append((record, reason))
                self._publishing.owed = True

    async def _publish(self, *, save: bool) -> None:
        refused, self._refused = self._refused, []
        for record, _ in refused:
            self._publisher.report.items_checked[record.partition] = record.offset + 1
        letters = [dead_letter(self._topics, record, reason) for record, reason in refused]
        if save:
            await asyncio.to_thread(self._trainer.flush)  # the version and its checkpoint agree
            self._saving.owed = self._flushing.owed = False
        self._publishing.owed = False
        await self._publisher.publish(await asyncio.to_thread(self._position), letters, save=save)

    def _position(self) -> ReadPosition:
        return self._openings.position(self._backlog.cursors(), self._trainer.open.serials())
