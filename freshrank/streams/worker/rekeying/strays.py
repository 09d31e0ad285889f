"""Forwards the records in a partition of the native topics whose users belong to another."""

from collections.abc import Mapping
from itertools import compress

import numpy as np
from aiokafka import ConsumerRecord

from freshrank.kernels.columns import Array, take
from freshrank.schema.event_batches import Decoded
from freshrank.schema.events import BLOCK, DISLIKE, PROFILE, Events
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.headers import is_erasure
from freshrank.streams.topics.layout import FORGET_HEADER, Layout
from freshrank.streams.topics.reports import now_ms
from freshrank.streams.worker.offsets import CommittedOffsets, kinds_by_topic
from freshrank.streams.worker.rekeying.copies import block_of, copy_of
from freshrank.streams.worker.rekeying.lanes import Lane


def owners_of(events: Events, partitions: int) -> Array:
    """The partition of each message's user."""
    users = events.user_names[events.rows["slate"] > 0]
    return partitions_of(list(map(str.encode, users)), partitions)


class Strays:
    """Makes copies of one partition's strays, which go out with its next commit.

    As with dead letters, the committed offset `checked` says which have gone out before.
    """

    def __init__(
        self,
        layout: Layout,
        number: int,
        committed: CommittedOffsets,
        lanes: Mapping[int, Lane],
    ) -> None:
        self.outgoing: list[Outgoing] = []
        self._lanes = lanes  # by kind of event
        self._partitions, self._number, self._committed = layout.partitions, number, committed
        self._topics = {k: topic for topic, k in kinds_by_topic(layout.topics.rekeyed()).items()}

    def take(self) -> list[Outgoing]:
        records, self.outgoing = self.outgoing, []
        return records

    def sift(self, kind: int, decoded: Decoded[ConsumerRecord]) -> Decoded[ConsumerRecord]:
        """Return the rest."""
        events, accepted, refused, received = decoded
        rows, lane = events.rows, self._lanes.get(kind)
        if lane and len(rows):
            lane.stamp(rows)
        owners = owners_of(events, self._partitions)
        if (is_own := owners == self._number).all():
            return decoded
        firsts, checked = np.flatnonzero(rows["slate"]), self._committed.checked.get(kind, 0)
        new = np.flatnonzero(~is_own & (rows["offset"][firsts] >= checked))
        records = [(accepted[at], received[at]) for at in new.tolist()]
        self._forward(kind, events, firsts[new], owners[new], records)
        own = take(events, np.flatnonzero(np.repeat(is_own, rows["slate"][firsts])))
        return Decoded(
            own, list(compress(accepted, is_own)), refused, list(compress(received, is_own))
        )

    def _forward(
        self,
        kind: int,
        events: Events,
        firsts: Array,
        owners: Array,
        records: list[tuple[ConsumerRecord, int]],
    ) -> None:
        """The messages that begin at those rows, each with its record and when that was sent."""
        rows, topic, copying = events.rows[firsts], self._topics[kind], self._committed.copying
        columns = owners, events.user_names[firsts], events.item_names[firsts], rows["at"]
        erasures = 0
        for (record, sent_ms), is_block, number, user, item, due_ms in zip(
            records, rows["kind"] == BLOCK, *(column.tolist() for column in columns), strict=True
        ):
            flags = [FORGET_HEADER] if kind == PROFILE and is_erasure(record) else []
            erasures += len(flags)
            self.outgoing.append(
                block_of(self._topics[DISLIKE], number, user, item, sent_ms)
                if is_block
                else copy_of(topic, number, user, record.value, sent_ms, due_ms, *flags)
            )
        if len(rows) > erasures:  # `forget` writes those to every partition on purpose
            copying.misplaced += len(rows) - erasures
            copying.misplaced_ms = now_ms()
        if len(rows) and (lane := self._lanes.get(kind)):
            lane.note_copied(int(rows["slate"].sum()))
            copying.note_time(int(rows["at"].max()))
