"""Decodes the records of a worker's inputs, whether native or copies, and sorts them."""

from collections.abc import Container, Mapping
from functools import partial
from itertools import compress

import numpy as np
from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.core.fit.lookalikes import SAMPLE
from freshrank.core.fit.meter import RecentValues
from freshrank.core.serving.queue import ScoringQueue
from freshrank.kernels.columns import concat, take
from freshrank.schema.declared import Declared
from freshrank.schema.decoding import received_ms
from freshrank.schema.event_batches import Decoded, blocks_of, decode_events
from freshrank.schema.events import ACTION, BLOCK, CLICK, DISLIKE, IMPRESSION, PROFILE, Events
from freshrank.schema.heads import Heads
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.dead_letters import dead_letter
from freshrank.streams.topics.headers import BLOCK_HEADER, NUDGE_HEADER, has_header, is_erasure
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.judged_actions import JudgedActions
from freshrank.streams.worker.offsets import CommittedOffsets, is_copy, kind_of
from freshrank.streams.worker.rekeying.arrivals import Arrivals
from freshrank.streams.worker.rekeying.lanes import Lane
from freshrank.streams.worker.rekeying.strays import Strays, owners_of


class InputRecords:
    """Sorts one partition's records into its own users' events, dead letters and strays.

    It also notes what the events ask for: new lists, and erasures.
    """

    def __init__(
        self,
        settings: Settings,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        arrivals: Arrivals,
        lanes: Mapping[int, Lane],
    ) -> None:
        self.queue = ScoringQueue(committed.disliked)
        self.values = RecentValues(settings.declared)
        self.judged = JudgedActions(committed, settings.heads)
        self._settings, self._layout, self._number = settings, layout, number
        self._committed, self._arrivals = committed, arrivals
        self._strays = Strays(layout, number, committed, lanes)
        self._letters: list[Outgoing] = []

    @property
    def has_strays(self) -> bool:
        return bool(self._strays.outgoing)

    def sort(
        self, source: int, records: list[ConsumerRecord], now: float
    ) -> tuple[Decoded[ConsumerRecord], int | None]:
        """Return its own users' events. Until there are topics for copies it stops short of a
        stray, and returns that offset too."""
        decoded, stop = self._decode(source, records)
        self._take_in(kind_of(source), decoded, now)
        return decoded, stop

    def take_outgoing(self) -> list[Outgoing]:
        """The dead letters and strays found since the last call."""
        letters, self._letters = self._letters, []
        return letters + self._strays.take()

    def _decode(
        self, source: int, records: list[ConsumerRecord]
    ) -> tuple[Decoded[ConsumerRecord], int | None]:
        now = now_ms()
        lettered: Container[int] = range(self._committed.checked.get(source, 0))
        if source == ACTION:
            records, lettered = self.judged.sift(records, now)
        elif is_copy(source):
            records = self._arrivals.unapplied(source, records)
            lettered = () if kind_of(source) == ACTION else lettered  # the kinds may have changed
        decode = partial(
            _decode_records,
            kind_of(source),
            heads=self._settings.heads,
            now_ms=now,
            lettered=lettered,
            declared=self._settings.declared,
        )
        decoded = decode(records)
        if is_copy(source):
            self._arrivals.stamp(source, decoded)
            return decoded, None
        if self._layout.has_copies:
            return self._strays.sift(source, decoded), None
        strays = np.flatnonzero(owners_of(decoded.events, self._layout.partitions) != self._number)
        if not len(strays):
            return decoded, None
        stop = decoded.accepted[strays[0]].offset
        return decode([one for one in records if one.offset < stop]), stop

    def _take_in(self, kind: int, decoded: Decoded[ConsumerRecord], now: float) -> None:
        (events, accepted, refused, received), committed = decoded, self._committed
        for record, reason in refused:
            committed.dead_letters += 1
            self._letters.append(dead_letter(self._layout.topics, record, reason))
        users = events.user_names.tolist()
        if kind == IMPRESSION:
            self.queue.note_shown(users, now)
            for record in accepted[-SAMPLE:]:
                self.values.add("context", record.offset, record.value)
        elif kind == PROFILE:
            for user, record in zip(users, accepted, strict=True):
                self.values.add("user", user, record.value)
                if is_erasure(record):
                    committed.forgetting[user] = now_ms()
        else:
            self._note_feedback(events, received)

    def _note_feedback(self, events: Events, sent_ms: list[int]) -> None:
        """A dislike, or the undo of one, is urgent whichever topic it came on."""
        rows = events.rows
        kinds = np.where(rows["kind"] == BLOCK, DISLIKE, rows["kind"])
        for kind in DISLIKE, CLICK, ACTION:
            if (chosen := kinds == kind).any():
                users = events.user_names[chosen].tolist()
                self.queue.note_feedback(kind, users, list(compress(sent_ms, chosen)))


def _decode_records(
    kind: int,
    records: list[ConsumerRecord],
    heads: Heads,
    now_ms: int,
    lettered: Container[int],
    declared: Declared,
) -> Decoded[ConsumerRecord]:
    """A refused dislike that can block its item is among the accepted as well.

    The offsets in `lettered`, and the copies that only block, have had their dead letters.
    """
    if kind == PROFILE:
        records = [one for one in records if one.value or not has_header(one, NUDGE_HEADER)]
    decoded = decode_events(kind, records, now_ms, heads, declared)
    refused = [
        (record, reason)
        for record, reason in decoded.refused
        if record.offset not in lettered and not has_header(record, BLOCK_HEADER)
    ]
    if kind not in (DISLIKE, ACTION) or not decoded.refused:
        return decoded._replace(refused=refused)
    events = concat([decoded.events, blocks_of((record for record, _ in decoded.refused), kind)])
    events = take(events, np.argsort(events.rows["offset"]))
    rows, offsets = events.rows, set(events.rows["offset"].tolist())
    accepted = [record for record in records if record.offset in offsets]
    received = [received_ms(record.timestamp, now_ms) for record in accepted]
    rows["ts"] = np.where(rows["kind"] == BLOCK, received, rows["ts"])
    return Decoded(events, accepted, refused, received)
