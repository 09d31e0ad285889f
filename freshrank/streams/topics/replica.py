"""What a process copies from topics that it reads whole: the model, and the catalogue."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from aiokafka import ConsumerRecord

from freshrank.core.bundle import ModelBundle
from freshrank.kernels import tables
from freshrank.schema.decoding import BadRecordError, decode_item
from freshrank.schema.formats import MODELS
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.topics import wire


class Version(NamedTuple):
    number: int
    rows: tables.Snapshot
    whole: bool
    closed_ms: int | None
    outdates: int = 0  # published lists from versions below this must be made anew
    report: bytes = b""  # the trainer's, for one that has to go on from this version


class Versions:
    """Puts chunks together into each snapshot, and each delta that builds on the last version."""

    def __init__(self, fitting: ModelBundle) -> None:
        self._fitting = fitting
        self._chunks: list[wire.ModelChunk] = []
        self._last: int | None = None

    def read(self, records: Iterable[ConsumerRecord]) -> Iterator[Version]:
        for record in records:
            chunk = MODELS.decode(record.value, wire.ModelChunk, record.topic)
            if chunk.version == self._last:
                continue  # a snapshot for newcomers, of what the delta before it has just brought
            if chunk.index == 0:
                self._chunks = []
            elif chunk.index != len(self._chunks) or chunk.version != self._chunks[0].version:
                continue  # the topic was trimmed under this reader; a snapshot follows
            self._chunks.append(chunk)
            if len(self._chunks) == chunk.count:
                chunks, self._chunks = self._chunks, []
                if chunk.base in (None, self._last):
                    self._fitting.check_shape(chunk.shape, f"the model on {record.topic}")
                    self._last = chunk.version
                    rows = wire.decode_model(chunks)
                    whole = chunk.base is None
                    yield Version(
                        chunk.version, rows, whole, chunk.closed_ms, chunk.outdates, chunk.report
                    )


class Replica:
    def __init__(self, bundle: ModelBundle) -> None:
        self._bundle = bundle
        self._versions = Versions(bundle)
        self.outdates = 0  # of the version that is loaded
        tables.touch(bundle.tables())

    def read(self, records: Iterable[ConsumerRecord]) -> None:
        for version in self.decode(records):
            self.load(version)

    def decode(self, records: Iterable[ConsumerRecord]) -> list[Version]:
        """The versions that these records complete. The model may be in use meanwhile."""
        return list(self._versions.read(records))

    def load(self, version: Version) -> None:
        tables.load(self._bundle.served_tables(), version.rows, whole=version.whole)
        self._bundle.version, self.outdates = version.number, version.outdates


def read_items(
    catalogue: Catalogue, records: Iterable[ConsumerRecord]
) -> list[tuple[ConsumerRecord, BadRecordError]]:
    """Update the catalogue, and return the records that it could not use."""
    partitions = [list(own) for _, own in groupby(records, attrgetter("partition"))]
    refused = []
    # Kafka's timestamps tell which items are new, across partitions; offsets decide the rest.
    for record in heapq.merge(*partitions, key=attrgetter("timestamp")):
        try:
            catalogue.update(decode_item(record.key, record.value))
        except BadRecordError as reason:
            refused.append((record, reason))
    return refused
