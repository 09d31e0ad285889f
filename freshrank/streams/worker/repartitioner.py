"""Copies the sources to the `rekeyed-*` topics: native, keyed by user, and in event-time order.

The worker that owns partition 0 runs it. Its offsets commit with its output, under one fixed
transactional id, so a record is copied once however many routers there have been.
"""

import asyncio
import logging
import time
from typing import NamedTuple, Self

import msgspec
from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition

from freshrank.config import Settings
from freshrank.inputs.topics.ordering import Entry, Ordering
from freshrank.inputs.topics.outage import RegistryUnavailableError
from freshrank.inputs.topics.translation import Outcome, Translated, Translator
from freshrank.messages import Action, Feedback, Impression, ItemUpdate, UserUpdate
from freshrank.schema.decoding import Disliked, received_ms
from freshrank.schema.events import BEGINNING
from freshrank.streams.kafka.admin import Identity, offset_ranges
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.fetching import Slice, fetch
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.topic_watch import TopicWatch
from freshrank.streams.kafka.transactions import (
    KAFKA_TROUBLE,
    RETRY_S,
    Outgoing,
    TransactionalProducer,
    raise_if_final,
)
from freshrank.streams.kafka.upstream import UpstreamStalls
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.control import ROUTER_KEY
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.headers import BLOCK_HEADER, NUDGE_HEADER, has_header
from freshrank.streams.topics.intake import consumer_at
from freshrank.streams.topics.layout import FORGET_HEADER, SENT_HEADER, Layout
from freshrank.streams.topics.reports import RouterReport, now_ms
from freshrank.streams.worker.repartitioner_offsets import last_report, reconcile

_TRANSACTION_TIMEOUT_S = 10
_MAX_RECORDS = 5000  # in one transaction
_MIN_SPACING_S = 0.1  # between transactions that are not full
_LEAST_EVIDENCE = 1000  # records, before a path or a value is said to match nothing
_log = logging.getLogger(__name__)

_Payload = list[Outgoing] | None  # None for a record that no section takes


class _SourcesChangedError(Exception):
    """What was fetched since the last commit may be of another topic than its offsets."""


class _Sources(NamedTuple):
    translator: Translator
    watch: TopicWatch
    identities: dict[str, Identity]  # of those that exist
    offsets: dict[TopicPartition, int]


class Repartitioner:
    """The background task that re-keys the sources. The manual calls it the router."""

    def __init__(self, settings: Settings, layout: Layout, translator: Translator) -> None:
        self._task = asyncio.create_task(_keep_routing(settings, layout, translator))

    @classmethod
    async def start(cls, settings: Settings, layout: Layout) -> Self:
        translator = await asyncio.to_thread(Translator, settings, layout.topics, layout.unread)
        return cls(settings, layout, translator)

    def check(self) -> None:
        """Raise what has stopped it, if anything has."""
        if self._task.done():
            self._task.result()

    async def stop(self) -> None:
        """Whoever routes next will meet any failure too."""
        await cancel(self._task)


async def _keep_routing(settings: Settings, layout: Layout, translator: Translator) -> None:
    topics = layout.topics
    while True:
        writer = TransactionalProducer(
            settings, topics.name("router"), topics.router, _TRANSACTION_TIMEOUT_S
        )
        watch = TopicWatch(settings, translator.topics)
        try:
            await writer.fence()
            report = await last_report(settings, layout, watch)
            if not (found := await watch.look()):
                raise KafkaUnavailableError("none of the sources exists")
            partitions = [(topic, n) for topic, one in found.items() for n in range(one.partitions)]
            held = await asyncio.to_thread(offset_ranges, settings, partitions)
            offsets = reconcile(report, found, held)
            sources = _Sources(translator, watch, found, offsets)
            await _RepartitionerSession(settings, layout, sources, writer, report).run()
        except _SourcesChangedError:
            _log.info("A source was deleted, created or grown. Re-keying goes on from its commit.")
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
            _log.warning("Re-keying goes on from its last commit after trouble: %r", trouble)
            await asyncio.sleep(RETRY_S)
        finally:
            await watch.close()
            await writer.close()


class _RepartitionerSession:
    """From the last commit until Kafka fails, or a source is deleted, created or grown."""

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        sources: _Sources,
        writer: TransactionalProducer,
        report: RouterReport,
    ) -> None:
        translator, self._watch, self._identities, offsets = sources
        self._settings, self._layout = settings, layout
        self._outputs = layout.inputs
        self._translator, self._writer, self._report = translator, writer, report
        if dropped := sorted(set(report.topics) - set(translator.topics) - layout.unread):
            _log.warning("No longer reading %s: [sources] has changed.", ", ".join(dropped))
        report.topics = translator.topics
        self._next = offsets
        self._ordering: Ordering[TopicPartition, _Payload] = Ordering(
            offsets, report.clock, settings.horizon, settings.settle
        )
        self._stalls = UpstreamStalls(settings, "The other partitions go on, and it comes late.")
        self._stalls.note_missing(set(report.topics) - {tp.topic for tp in offsets})
        if any(report.offsets.get(layout.topics.actions, {}).values()) and layout.unread:
            self._stalls.lasting.append(layout.why_unread)
        self._committed: dict[TopicPartition, int] = {}
        self._stuck_at: dict[TopicPartition, int] = {}
        self._committed_at = self._shown_at = 0.0

    async def run(self) -> None:
        async with consumer_at(self._settings, self._next) as consumer:
            _log.info("Re-keying %s.", ", ".join(self._report.topics))
            while not self._has_grown(consumer):
                await self._step(consumer)

    def _has_grown(self, consumer: AIOKafkaConsumer) -> bool:
        return any(
            (topic, number) not in self._next
            for topic in self._identities
            for number in consumer.partitions_for_topic(topic) or ()
        )

    async def _step(self, consumer: AIOKafkaConsumer) -> None:
        ordering, report = self._ordering, self._report
        await asyncio.sleep(self._committed_at + _MIN_SPACING_S - time.monotonic())
        wanted = {tp: offset for tp, offset in self._next.items() if not ordering.is_full(tp)}
        slices = await fetch(consumer, wanted, 0.1)
        try:
            await asyncio.to_thread(self._read, slices)
            if self._next != self._stuck_at:
                report.waiting_for = ""
        except RegistryUnavailableError as error:
            if report.waiting_for != str(error):
                _log.error("Re-keying waits, and loses nothing: %s.", error)
            report.waiting_for, self._stuck_at = str(error), dict(self._next)
        while len(payloads := ordering.release(_MAX_RECORDS, now_ms())) == _MAX_RECORDS:
            await self._commit(payloads)
        await self._commit(payloads)
        if report.waiting_for:
            await asyncio.sleep(RETRY_S)

    def _read(self, slices: dict[TopicPartition, Slice]) -> None:
        now = now_ms()
        for tp in slices:  # so that those left unread by a failure hold the others back
            self._ordering.add(tp, (), at_end=False)
        by_topic: dict[str, list[ConsumerRecord]] = {}
        for tp, fetched in slices.items():  # a call costs milliseconds, however few its records
            by_topic.setdefault(tp.topic, []).extend(fetched.records)
        outcomes = {x: iter(self._translator.translate(by_topic[x], now)) for x in by_topic}
        for tp, fetched in slices.items():
            entries = [self._entry(one, next(outcomes[tp.topic]), now) for one in fetched.records]
            self._stalls.note(tp, fetched, time.monotonic())
            # To wait any longer would keep every user's dislikes from their lists.
            at_end = fetched.at_end or self._stalls.is_behind_transaction(tp)
            self._ordering.add(tp, entries, at_end=at_end)
            self._next[tp] = fetched.end

    def _entry(self, record: ConsumerRecord, outcome: Outcome, now: int) -> Entry[_Payload]:
        topics, sent_ms = self._layout.topics, received_ms(record.timestamp, now)
        if record.value is None and has_header(record, NUDGE_HEADER):
            return Entry(BEGINNING, record.offset, now, [])
        if not (found := outcome.messages) and not outcome.error:
            return Entry(BEGINNING, record.offset, now, None)
        payload = [self._outgoing(one, sent_ms) for one in found]
        if outcome.error:
            if record.offset >= self._report.checked.get(record.topic, {}).get(record.partition, 0):
                payload.append(dead_letter(topics, record, outcome.error))
            payload += [self._block(one, sent_ms) for one in outcome.disliked]
        times = (one.ts for _, one, _ in found if isinstance(one, Impression | Feedback | Action))
        ts = min((int(one or 0) for one in times), default=BEGINNING)
        is_tombstone = found and record.topic == topics.users and record.value is None
        if is_tombstone and has_header(record, FORGET_HEADER):
            # It takes its turn, or the user's earlier events would bring them back.
            ts = sent_ms
            payload = [payload[0]._replace(headers=[(FORGET_HEADER, b"")])]
        return Entry(ts, record.offset, now, payload)

    def _outgoing(self, translated: Translated, sent_ms: int) -> Outgoing:
        section, message, value = translated
        topic = getattr(self._outputs, section)
        if isinstance(message, ItemUpdate):
            return Outgoing(topic, str(message.item).encode(), value)
        user = str(message.user)
        is_blank = isinstance(message, UserUpdate) and message.attributes is None
        number = partition_of(user, self._layout.partitions)
        is_feedback = isinstance(message, Feedback | Action)
        headers = [(SENT_HEADER, sent_ms.to_bytes(8))] if is_feedback else None
        return Outgoing(topic, user.encode(), None if is_blank else value, number, headers)

    def _block(self, disliked: Disliked, sent_ms: int) -> Outgoing:
        """A worker refuses this time as the router did the original's."""
        user = str(disliked.user)
        value = msgspec.json.encode(Feedback(user, disliked.item, ts=-1))
        number = partition_of(user, self._layout.partitions)
        headers = [(BLOCK_HEADER, b""), (SENT_HEADER, sent_ms.to_bytes(8))]
        return Outgoing(self._outputs.dislikes, user.encode(), value, number, headers)

    async def _commit(self, payloads: list[_Payload]) -> None:
        report, now = self._report, time.monotonic()
        waiting = ((tp, self._ordering.first_waiting_offset(tp)) for tp in self._next)
        offsets = {tp: self._next[tp] if first is None else first for tp, first in waiting}
        # The group's offsets are only for tools that show lag, and cost two round trips.
        show = now - self._shown_at > self._settings.commit_interval.seconds
        has_moved = offsets != self._committed
        is_overdue = now - self._committed_at > self._settings.session_timeout.seconds / 3
        if not has_moved and not is_overdue:
            return
        if await self._watch.look() != self._identities:
            raise _SourcesChangedError
        records = [record for payload in payloads for record in payload or ()]
        letters = self._layout.topics.dead_letters
        report.dead_letters += sum(record.topic == letters for record in records)
        report.unmapped += payloads.count(None)
        report.clock, report.written_ms = self._ordering.clock, now_ms()
        report.stalls = self._stalls.sentences()
        report.misfits = self._translator.misfits(_LEAST_EVIDENCE)
        for tp, offset in offsets.items():
            report.offsets.setdefault(tp.topic, {})[tp.partition] = offset
        encoded = msgspec.msgpack.encode(report)
        records.append(Outgoing(self._layout.topics.control, ROUTER_KEY, encoded, 0))
        await self._writer.commit(records, offsets if show else {})
        self._committed, self._committed_at = offsets, now
        self._shown_at = now if show else self._shown_at
