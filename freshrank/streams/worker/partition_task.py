"""A partition that this worker owns, and the one place that decides the order of its commit."""

import asyncio
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Self

import msgspec
from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core.joining.partition import Partition
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.examples import Examples
from freshrank.schema.formats import CONTROL
from freshrank.state.store import Store
from freshrank.state.users.sequences import ServingFeatures
from freshrank.streams.kafka.admin import Identity, offset_ranges
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.topic_watch import TopicWatch
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from freshrank.streams.topics import control, wire
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import PartitionReport, announce, now_ms
from freshrank.streams.worker import changelog, erasure, repair
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import BOOKMARK_KEY, CommittedOffsets, kinds_by_topic

_TRANSACTION_TIMEOUT_S = 10


class HandedOverError(Exception):
    """This partition belongs on the router's topics: it has moved, or its inputs demand it."""


class Commit(NamedTuple):
    records: list[Outgoing]
    consumed: dict[TopicPartition, int]
    nudges: bool = False  # whether an `erasure.nudge` follows it


class _Opened(NamedTuple):
    writer: TransactionalProducer
    watch: TopicWatch
    identities: dict[str, Identity]  # of the inputs that exist
    store: Store
    bookmark: CommittedOffsets
    changelog_end: int


class PartitionTask:
    def __init__(self, settings: Settings, layout: Layout, number: int, opened: _Opened) -> None:
        self.number = number
        self._settings, self._layout, self._topics = settings, layout, layout.inputs
        self._writer, self._watch, identities, store, bookmark, self._changelog_end = opened
        self._identities, self._store, self._bookmark = identities, store, bookmark
        self._committed_bookmark = store.get(BOOKMARK_KEY)
        self._scrubber = erasure.Scrubber(store)
        is_reshaped = any(one.partitions != layout.partitions for one in identities.values())
        if is_reshaped or (bookmark.handover and not layout.routed):
            raise HandedOverError
        if layout.routed and not bookmark.handover:
            bookmark.hand_over(Topics.under(settings.prefix))
        self._reconcile(bookmark)
        self._partition = Partition(store, settings, number, layout.partitions)
        self.inputs = Inputs(settings, layout, number, bookmark, self._partition.progress.clock)
        self._note_missing(identities)
        self._announced: tuple[int, bool] | None = None
        self._owned_at = time.monotonic()
        self._advanced_at = 0.0

    @classmethod
    async def open(cls, settings: Settings, layout: Layout, number: int, folder: Path) -> Self:
        topics = layout.topics
        writer = TransactionalProducer(
            settings, topics.worker_id(number), topics.workers, _TRANSACTION_TIMEOUT_S
        )
        watch = TopicWatch(settings, [*kinds_by_topic(layout.inputs), topics.changelog])
        store = None
        try:
            await _look_at_inputs(watch, layout)
            await writer.fence()
            restored = await changelog.restore(
                settings, topics.changelog, number, folder / f"partition-{number}"
            )
            store = restored.store
            if by := store.get(control.SEED_KEY):
                raise control.WarmStartPendingError(by.decode())
            report = await repair.last_report(settings, topics.control, number)
            bookmark = await repair.repair(restored, report, topics, number, writer)
            identities = await _look_at_inputs(watch, layout)
            opened = _Opened(writer, watch, identities, store, bookmark, restored.held.stop)
            return await asyncio.to_thread(cls, settings, layout, number, opened)
        except BaseException:
            await writer.close()
            await watch.close()
            if store:
                store.close()
            raise

    async def close(self) -> None:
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
        """The next commit is due at 1. A backlog goes in larger commits, in which each user is
        written once for many events."""
        interval_s = self._settings.commit_interval.seconds
        if self.inputs.can_read_on:
            interval_s = max(interval_s, self._proof_interval_s)
        return (time.monotonic() - self._advanced_at) / max(interval_s, 0.001)

    @property
    def _proof_interval_s(self) -> float:
        return self._settings.session_timeout.seconds / 3

    def present(self, users: Sequence[str]) -> ServingFeatures:
        return self._partition.present(
            users, self.inputs.unapplied(users), self.inputs.serving_ms()
        )

    def stored_users(self, start: str, count: int) -> dict[str, int]:
        return self._partition.stored_users(start, count)

    def advance(self) -> Commit:
        """Apply what the clock allows. The result must be committed before the next call; reading
        and scoring may go on meanwhile."""
        self._advanced_at = time.monotonic()
        topics, merge, changes = self._topics, self.inputs.merge, self._store.uncommitted
        events, records = self.inputs.release()
        quiet_ms = merge.quiet_ms()
        examples = self._partition.apply(events, merge.clock, quiet_ms or 0)
        if users := self.inputs.pop_forgotten():
            examples = Examples.merged([examples, self._partition.forget(users)])
            records += (Outgoing(topics.scores, user.encode(), None) for user in users)
            erasure.note_erasure(self._bookmark, now_ms())

        state = merge.clock, quiet_ms is not None
        if len(examples.steps) or state != self._announced:
            self._announced = state
            for message in wire.encode_examples(wire.Announced(examples, *state)):
                records.append(Outgoing(topics.examples, None, message, self.number))

        bookmark = self.inputs.bookmark()
        nudges = erasure.take_nudge(bookmark, now_ms())
        if changes or msgspec.msgpack.encode(bookmark) != self._committed_bookmark:
            bookmark.commits += 1
            changes[BOOKMARK_KEY] = self._committed_bookmark = msgspec.msgpack.encode(bookmark)
        records += (Outgoing(topics.changelog, *change, self.number) for change in changes.items())

        offsets = self._offsets(bookmark) if records else {}
        if records or time.monotonic() - self._owned_at > self._proof_interval_s:
            report = msgspec.msgpack.encode(self._report(bookmark))
            records.append(Outgoing(topics.control, control.partition_key(self.number), report, 0))
        consumed = {TopicPartition(topic, self.number): at for topic, at in offsets.items()}
        return Commit(records, consumed, nudges)

    async def commit(self, commit: Commit, turn: SerialExecutor) -> None:
        """Kafka first, then the disk. If this raises, the shard must be closed and opened anew.

        1. The inputs are checked to be the topics in which the offsets count.
        2. One transaction holds the examples, the changed users, the offsets and dead letters.
        3. The store takes the same changes, all or nothing.

        After a crash before they are on its disk, `open` replays them from the changelog.
        """
        if not commit.records:
            return
        started = time.monotonic()
        found = await _look_at_inputs(self._watch, self._layout)
        for topic, identity in found.items():
            if identity != self._identities.get(topic) or topic in self.inputs.missing:
                raise KafkaUnavailableError(f"the topic {topic} has been re-created, or has grown")
        if len(found) < len(kinds_by_topic(self._topics)):
            await turn.take(lambda: self._note_missing(found))
        consumed = {tp: offset for tp, offset in commit.consumed.items() if tp.topic in found}
        ends = await self._writer.commit(commit.records, consumed)
        self._owned_at = started
        if changed := len(self._store.uncommitted):
            before, end = self._changelog_end, ends[self._topics.changelog]
            self._changelog_end = end
            await turn.take(lambda: changelog.commit_locally(self._store, end))
            if end - changed < before:
                await self._mend_truncation(turn)
        await self._follow_up(commit, turn)

    async def _follow_up(self, commit: Commit, turn: SerialExecutor) -> None:
        """The slow chores, which only a proven owner may do."""
        self._scrubber.keep_up(self._bookmark.erasures)
        dislikes = TopicPartition(self._topics.dislikes, self.number)
        is_hidden = self.inputs.stalls.is_behind_transaction(dislikes)
        if is_hidden and (found := await self.inputs.hidden.peek(self._settings, dislikes)):
            await turn.take(lambda: self.inputs.note_hidden(found))
        if commit.nudges:
            place = self._settings, self._layout, self.number
            if failure := await asyncio.to_thread(erasure.nudge, *place):
                announce(self._bookmark.notices, failure)

    async def _mend_truncation(self, turn: SerialExecutor) -> None:
        """Its owner has seen every commit succeed, and so has what the changelog has lost."""
        topic = self._topics.changelog
        announce(
            self._bookmark.notices,
            f"Kafka has truncated {topic} partition {self.number}, which is written again from "
            "this worker's store. Repeat any recent `forget`, and check for an unclean leader "
            "election.",
        )
        await turn.take(self._store.flush)
        await repair.write_again(self._store, topic, self.number, self._writer)

    def _offsets(self, bookmark: CommittedOffsets) -> dict[str, int]:
        return {name: bookmark.applied[kind] for name, kind in kinds_by_topic(self._topics).items()}

    def _report(self, bookmark: CommittedOffsets) -> PartitionReport:
        progress = self._partition.progress
        skipped = progress.skipped | ({"expired": bookmark.expired} if bookmark.expired else {})
        offsets = self._offsets(bookmark)
        return PartitionReport(
            CONTROL.version,
            now_ms(),
            offsets,
            progress.users,
            skipped,
            bookmark.dead_letters,
            len(bookmark.forgetting),
            uniform_users=progress.uniform_users,
            handover=bookmark.handover,
            address=self._settings.http_advertise,
            commits=bookmark.commits,
            stalls=self.inputs.stalls.sentences(),
            notices=bookmark.notices,
        )

    def _reconcile(self, bookmark: CommittedOffsets) -> None:
        kinds = kinds_by_topic(self._topics)
        places = [(topic, self.number) for topic in self._identities]
        for place, held in (offset_ranges(self._settings, places) if places else {}).items():
            bookmark.reconcile(kinds[place[0]], place, self._identities[place[0]].id, held)
        for kind in kinds.values():  # of a topic that is missing, and has never been read
            bookmark.applied.setdefault(kind, 0)

    def _note_missing(self, found: dict[str, Identity]) -> None:
        self.inputs.go_on_without(kinds_by_topic(self._topics).keys() - found, time.monotonic())


async def _look_at_inputs(watch: TopicWatch, layout: Layout) -> dict[str, Identity]:
    found = await watch.look()
    repair.require_same_changelog(layout, found.pop(layout.topics.changelog, None))
    return found
