"""What a worker copies from topics that it reads whole: the model, and the catalogue."""

import heapq
from collections.abc import Iterable
from itertools import groupby
from operator import attrgetter

from aiokafka import ConsumerRecord

from freshrank.core.knowledge import Knowledge
from freshrank.decoding import BadRecordError, decode_item
from freshrank.models import tables
from freshrank.state.catalogue import Catalogue
from freshrank.streams import wire


class Replica:
    """Applies each whole version, if it is a snapshot or builds on the version held."""

    def __init__(self, knowledge: Knowledge) -> None:
        self._knowledge = knowledge
        self._chunks: list[wire.ModelChunk] = []

    def read(self, records: Iterable[ConsumerRecord]) -> None:
        knowledge = self._knowledge
        for record in records:
            chunk = wire.decode(record.value, wire.ModelChunk, record.topic)
            if chunk.index == 0:
                self._chunks = []
            elif chunk.index != len(self._chunks) or chunk.version != self._chunks[0].version:
                continue  # the topic was trimmed under this reader; a snapshot follows
            self._chunks.append(chunk)
            if len(self._chunks) == chunk.count:
                chunks, self._chunks = self._chunks, []
                if chunk.base in (None, knowledge.version):
                    knowledge.check_shape(chunk.shape, f"the model on {record.topic}")
                    rows = wire.decode_model(chunks)
                    tables.load(knowledge.served_tables(), rows, whole=chunk.base is None)
                    knowledge.version = chunk.version


def read_items(
    catalogue: Catalogue, records: Iterable[ConsumerRecord]
) -> list[tuple[ConsumerRecord, BadRecordError]]:
    """Update the catalogue, and return the records that it could not use."""
    refused = []
    # Kafka's timestamps tell which items are new, across partitions; offsets decide the rest.
    for record in heapq.merge(*_by_partition(records), key=attrgetter("timestamp")):
        try:
            catalogue.update(decode_item(record.key, record.value))
        except BadRecordError as reason:
            refused.append((record, reason))
    return refused


def _by_partition(records: Iterable[ConsumerRecord]) -> list[list[ConsumerRecord]]:
    return [list(own) for _, own in groupby(records, attrgetter("partition"))]
