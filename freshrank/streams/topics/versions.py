"""The messages on `models`: each version of the model, in chunks of one safetensors file."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
import safetensors.numpy
from aiokafka import ConsumerRecord

from freshrank.core.fingerprint import Fingerprint
from freshrank.core.lineup import Lineup
from freshrank.kernels.tables import Snapshot
from freshrank.migration import models as migration
from freshrank.migration.weights import upgrade_rows
from freshrank.schema.formats import MODELS, Versioned
from freshrank.schema.tensor_file import pieces

CHUNK_BYTES = 512 << 10  # the least that a transaction must carry in time


class Version(NamedTuple):
    """One version of the model: a snapshot of all its rows, or a delta of those that changed."""

    number: int
    base: int | None  # the version that a delta changes
    fingerprint: Fingerprint
    rows: Snapshot
    closed_ms: int | None = None  # when the oldest window closed that is new in this version
    outdates: int = 0  # published lists from versions below this must be made anew
    report: bytes = b""  # the trainer's, for one that has to go on from this version
    lineup: Lineup = Lineup()

    @property
    def whole(self) -> bool:
        return self.base is None


class ModelChunk(Versioned):
    """One record on `models`: a piece of a `Version`. Only the last has the last two fields."""

    version: int
    base: int | None
    index: int
    count: int
    fingerprint: Fingerprint
    content: bytes
    closed_ms: int | None = None
    outdates: int = 0
    report: bytes = b""
    lineup: Lineup = Lineup()


def encode_version(version: Version) -> list[bytes]:
    number, base, fingerprint, rows, closed_ms, outdates, report, lineup = version
    content: Any = memoryview(b"".join(pieces(rows)))  # so that its parts are not copies
    parts = [content[at : at + CHUNK_BYTES] for at in range(0, len(content), CHUNK_BYTES)]
    chunks = [
        ModelChunk(
            MODELS.version, number, base, index, len(parts), fingerprint, part, closed_ms, outdates
        )
        for index, part in enumerate(parts)
    ]
    chunks[-1].report, chunks[-1].lineup = report, lineup
    return [msgspec.msgpack.encode(chunk) for chunk in chunks]


class VersionReader:
    """Puts chunks together into each snapshot, and each delta that builds on the last version."""

    def __init__(self) -> None:
        self._chunks: list[ModelChunk] = []
        self._last: int | None = None

    def read(self, records: Iterable[ConsumerRecord]) -> Iterator[Version]:
        for record in records:
            chunk = MODELS.decode(record.value, ModelChunk, record.topic, migration.upgrade_chunk)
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
                    self._last = chunk.version
                    yield _joined(chunks, record)


def _joined(chunks: list[ModelChunk], last_record: ConsumerRecord) -> Version:
    rows = safetensors.numpy.load(b"".join(chunk.content for chunk in chunks))
    header, last = msgspec.msgpack.decode(last_record.value), chunks[-1]
    if MODELS.is_older(header["format"], last_record.topic):
        rows = upgrade_rows(rows, header)
    return Version(
        last.version,
        last.base,
        last.fingerprint,
        rows,
        last.closed_ms,
        last.outdates,
        last.report,
        last.lineup,
    )
