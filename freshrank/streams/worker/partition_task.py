"""A partition that this worker owns, and the one place that decides the order of its commit."""

import asyncio
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.core.fit.meter import LiveMeter
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.queue import Cause
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.events import BEGINNING, PROFILE
from freshrank.schema.examples import Examples
from freshrank.schema.formats import CONTROL
from freshrank.state import deltas
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures
from freshrank.streams.kafka.admin import Identity
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics import control, wire
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import PartitionReport, announce, now_ms
from freshrank.streams.worker import changelog, erasure, repair
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import OFFSETS_KEY, CommittedOffsets, worker_inputs
from freshrank.streams.worker.opening import Opened, look_at_inputs, opening, reconcile
from freshrank.streams.worker.rekeying.frontiers import Frontiers
from freshrank.streams.worker.rekeying.share import Share


class Commit(NamedTuple):
    """What one transaction writes, and the offsets that it reports to the consumer group."""

    records: list[Outgoing]
    consumed: dict[TopicPartition, int]
    nudges: bool  # whether an `erasure.nudge` follows it
    profiled: dict[str, bool]  # the users whose attributes it changes, and whether each has any


class PartitionTask:
    """One partition in a worker: its inputs, its users' state, and its transactional producer."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        opened: Opened,
        frontiers: Frontiers | None,
    ) -> None:
        self.number = number
        self.model_stalls: list[str] = []  # the worker's, for this partition's report
        self.arm_faults: dict[str, str] = {}  # likewise
        self.worker_ms: Callable[[], int] = now_ms  # the serving time of all its worker's tasks
        self.catalogue = Catalogue(0)  # the worker gives it its own
        self._settings, self._layout, self._topics = settings, layout, layout.topics
        self._inputs = worker_inputs(layout)
        self._writer, self._watch, identities, restored, committed, fit = opened
        store, end = restored.store, restored.held.stop
        self._changelog = changelog.ChangelogWriter(store, layout.topics.changelog, number, end)
        self._identities, self._store, self._committed = identities, store, committed
        self._last_encoded = store.get(OFFSETS_KEY)
        self._scrubber = erasure.Scrubber(store)
        reconcile(settings, layout, number, committed, identities)
        published = settings.published_surfaces
        self.retired = set(committed.surfaces) - set(published)  # whose lists must be withdrawn
        committed.surfaces = sorted(self.retired.union(published) - {DEFAULT_SURFACE})
        self._partition = Partition(store, settings, number, layout.partitions)
        self.served = self._partition.served
        clock = self._partition.progress.clock
        self.inputs = Inputs(settings, layout, number, committed, clock, frontiers)
        self._share = Share(settings, layout, number, committed, identities, self.inputs)
        self._meter = LiveMeter(self._partition.progress, settings, layout.partitions, fit)
        self.inputs.values.found = fit.lookalikes
        self._note_missing(identities)
        self._announced: tuple[int, bool] | None = None
        self._owned_at = time.monotonic()
        self._advanced_at = 0.0

    @classmethod
    async def open(
        cls,
        settings: Settings,
        layout: Layout,
        number: int,
        folder: Path,
        frontiers: Frontiers | None = None,
    ) -> Self:
        """A layout that has copies needs `frontiers` that are followed."""
        async with opening(settings, layout, number, folder) as opened:
            task = await asyncio.to_thread(cls, settings, layout, number, opened, frontiers)
        task._share.start()
        return task

    async def close(self) -> None:
        await self._share.stop()
        await self._writer.close()
        await self._watch.close()
        await self._scrubber.stop()
        self._store.close()

    @property
    def may_publish(self) -> bool:
        """A recent commit proves that no other worker has taken over."""
        is_owner = time.monotonic() - self._owned_at < self._settings.session_timeout.seconds
        return is_owner and self.inputs.knows_dislikes

    @property
    def commit_due_ratio(self) -> float:
        """The next commit is due at 1."""
        return max(self._join_due_ratio, self._share.due_ratio)

    @property
    def _join_due_ratio(self) -> float:
        """A backlog goes in larger commits, in which each user is written once for many events,
        unless a partition waits to hear how far the others have come."""
        interval_s = self._settings.commit_interval.seconds
        if self.inputs.can_read_on and not self.inputs.frontiers.are_awaited:
            interval_s = max(interval_s, self._proof_interval_s)
        return (time.monotonic() - self._advanced_at) / max(interval_s, 0.001)

    @property
    def _proof_interval_s(self) -> float:
        return self._settings.session_timeout.seconds / 3

    def serving_ms(self) -> int:
        """A partition that has had no event has no time of its own, but its items must age."""
        own = self.inputs.serving_ms()
        return self.worker_ms() if own == BEGINNING and not self.inputs.merge.waiting() else own

    def serving_features(self, users: Sequence[str]) -> ServingFeatures:
        unapplied = self.inputs.unapplied(users)
        return self._partition.serving_features(users, unapplied, self.serving_ms())

    def stored_users(self, start: str, count: int) -> dict[str, int]:
        return self._partition.stored_users(start, count)

    def note_withdrawn(self, surface: str) -> None:
        """None of its users has a list of that retired surface any more."""
        self.retired.discard(surface)
        self._committed.surfaces = [name for name in self._committed.surfaces if name != surface]

    def announce_once(self, text: str) -> None:
        if all(notice.text != text for notice in self._committed.notices):
            announce(self._committed.notices, text)

    def advance(self) -> Commit:
        """Apply what the clock allows. The result must be committed before the next call; reading
        and scoring may go on meanwhile."""
        topics, merge, changes = self._topics, self.inputs.merge, self._store.uncommitted
        # A commit that has come early for the sake of copies leaves the join to its own turn.
        joins = self._join_due_ratio >= 1 or self._share.due_ratio < 1
        if joins:
            # All partitions join at the same ticks, since the trainer waits for the last of them.
            interval_s = max(self._settings.commit_interval.seconds, 0.001)
            self._advanced_at = time.monotonic() - time.time() % interval_s
        events, records = self.inputs.release(merged=joins)
        records += self._share.take()
        quiet_ms = merge.quiet_ms()
        examples = self._partition.apply(events, merge.clock, quiet_ms or 0)
        self._meter.note(events, examples, self.catalogue)
        rows = events.rows["kind"] == PROFILE
        profiled = dict(zip(events.user_names[rows], events.tokens.sizes[rows] > 0, strict=True))
        if users := self.inputs.pop_forgotten():
            profiled |= dict.fromkeys(users, False)
            examples = Examples.merged([examples, self._partition.forget(users)])
            tombstones = erasure.tombstones(self._settings, self._layout, self.number, users)
            records += (one for one in tombstones if one.topic not in self.inputs.missing)
            erasure.note_erasure(self._committed, now_ms())

        state = merge.clock, quiet_ms is not None
        if len(examples.steps) or state != self._announced:
            self._announced = state
            for message in wire.encode_examples(wire.Announced(examples, *state)):
                records.append(Outgoing(topics.examples, None, message, self.number))

        committed = self.inputs.offsets()
        nudges = erasure.take_nudge(committed, now_ms())
        if changes or msgspec.msgpack.encode(committed) != self._last_encoded:
            committed.commits += 1
            changes[OFFSETS_KEY] = self._last_encoded = msgspec.msgpack.encode(committed)
        records += self._changelog.records(is_behind=self.inputs.is_behind)

        offsets = self._by_topic(committed.applied).items()
        consumed = {TopicPartition(topic, self.number): at for topic, at in offsets}
        consumed = consumed | self._share.offsets() if records and joins else {}
        is_overdue = time.monotonic() - self._owned_at > self._proof_interval_s
        if records or is_overdue or self._share.has_news:
            report = msgspec.msgpack.encode(self._report(committed))
            records.append(Outgoing(topics.control, control.partition_key(self.number), report, 0))
        return Commit(records, consumed, nudges, profiled)

    async def commit(self, commit: Commit, executor: SerialExecutor) -> None:
        """Kafka first, then the disk. If this raises, the task must be closed and opened anew.

        1. The inputs are checked to be the topics in which the offsets count.
        2. One transaction holds the examples, users' changes, copies, dead letters and offsets.
        3. The store takes the same changes, all or nothing.

        After a crash before they are on its disk, `open` replays them from the changelog.
        """
        if not commit.records:
            return
        started = time.monotonic()
        found = await look_at_inputs(self._watch, self._layout)
        for topic, identity in found.items():
            if identity != self._identities.get(topic) or topic in self.inputs.missing:
                raise KafkaUnavailableError(f"the topic {topic} has been re-created, or has grown")
        self._share.check(found)
        if self._inputs.keys() - found:
            await executor.take(lambda: self._note_missing(found))
        consumed = {tp: offset for tp, offset in commit.consumed.items() if tp.topic in found}
        ends = await self._writer.commit(commit.records, consumed)
        self._owned_at = started
        if end := ends.get(self._topics.changelog):
            size = len(commit.records)
            was_truncated = await executor.take_for(size, lambda: self._changelog.confirm(end))
            if was_truncated:
                await self._mend_truncation(executor)
        await self._follow_up(commit, executor)

    async def _follow_up(self, commit: Commit, executor: SerialExecutor) -> None:
        """The slow jobs, which only a proven owner may do."""
        self._scrubber.keep_up(self._committed.erasures)
        if found := await self.inputs.peek_behind_transactions():
            await executor.take(lambda: self.inputs.note_hidden(found))
        if commit.nudges:
            where = self._settings, self._layout, self.number
            if failure := await asyncio.to_thread(erasure.nudge, *where):
                announce(self._committed.notices, failure)

    async def _mend_truncation(self, executor: SerialExecutor) -> None:
        """Its owner has seen every commit succeed, and so has what the changelog has lost."""
        topic = self._topics.changelog
        announce(
            self._committed.notices,
            f"Kafka has truncated {topic} partition {self.number}, which is written again from "
            "this worker's store. Check for an unclean leader election.",
        )
        await executor.take(self._store.flush)
        await repair.write_again(self._settings, self._store, topic, self.number, self._writer)
        await executor.take(lambda: deltas.forget_chains(self._store))

    def _by_topic(self, offsets: dict[int, int]) -> dict[str, int]:
        return {topic: offsets[source] for topic, source in self._inputs.items()}

    def _report(self, committed: CommittedOffsets) -> PartitionReport:
        progress = self._partition.progress
        skipped = progress.skipped | ({"expired": committed.expired} if committed.expired else {})
        report = PartitionReport(
            CONTROL.version,
            now_ms(),
            self._by_topic(committed.applied),
            progress.users,
            skipped,
            committed.dead_letters,
            len(committed.forgetting),
            uniform_users=progress.uniform_users,
            joined=progress.joined,
            unjoined=dict(progress.unjoined),
            address=self._settings.http_advertise,
            commits=committed.commits,
            next_serial=progress.next_serial,
            clock=progress.clock,
            stalls=self.inputs.stall_sentences() + self.model_stalls,
            arm_faults=self.arm_faults,
            notices=committed.notices,
            served=self.served.clicks,
            surfaces=committed.surfaces,
            waiting_for_lists=len(self.inputs.queue),
            overdue_for_lists=self.inputs.queue.count(Cause.LISTLESS, Cause.OVERDUE),
            fit=self._meter.report(self.inputs.values.lookalikes()),
            checked=self._by_topic(committed.checked),
        )
        self._share.describe(report)
        return report

    def _note_missing(self, found: dict[str, Identity]) -> None:
        self.inputs.go_on_without(self._inputs.keys() - found, time.monotonic())
