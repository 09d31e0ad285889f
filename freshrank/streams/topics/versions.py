"""The messages on `models`: each version of the model, in chunks of a packed safetensors file."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import msgspec
import numpy as np
import safetensors.numpy
import zstandard
from aiokafka import ConsumerRecord

from freshrank.core.fingerprint import Fingerprint
from freshrank.core.lineup import Lineup
from freshrank.kernels.columns import Array
from freshrank.kernels.slices import sliced
from freshrank.kernels.tables import Snapshot, Table
from freshrank.migration import models as migration
from freshrank.migration.weights import upgrade_rows
from freshrank.schema.formats import MODELS, Versioned
from freshrank.schema.tensor_file import TensorFile

CHUNK_BYTES = 512 << 10  # the least that a transaction must carry in time
_FEW_BYTES = 256
_QUIET_BYTES = 64 << 10  # up to which the tightest packing takes a few milliseconds
_BUSY_BYTES = 4 << 20  # beyond which the trainer's time counts for more than a few bytes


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
    interim: bool = False  # it lacks the report and the ledger, so no trainer can go on from it
    tables: Mapping[str, Table] = {}  # to be sent whole beside `rows`, and read only as they are

    @property
    def whole(self) -> bool:
        return self.base is None


class ModelChunk(Versioned):
    """One record on `models`: a piece of a `Version`. Only the last has the report and lineup."""

    version: int
    base: int | None
    index: int
    count: int
    fingerprint: Fingerprint  # empty in a delta, which has that of its base
    content: bytes
    closed_ms: int | None = None
    outdates: int = 0
    report: bytes = b""
    lineup: Lineup = Lineup()
    interim: bool = False
    packed: bool = False  # as by `_pack`; otherwise the contents are the file itself


def encode_version(version: Version) -> list[bytes]:
    number, base, fingerprint, rows, closed_ms, outdates, report, lineup, interim, tables = version
    parts = _pack(rows if version.whole else _in_planes(rows), tables)
    count, fingerprint = len(parts), fingerprint if version.whole else {}
    for index in range(count):  # in place, so that a snapshot is not held twice
        chunk = ModelChunk(
            MODELS.version, number, base, index, count, fingerprint, parts[index], closed_ms
        )
        chunk.outdates, chunk.interim, chunk.packed = outdates, interim, True
        if index == count - 1:
            chunk.report, chunk.lineup = report, lineup
        parts[index] = msgspec.msgpack.encode(chunk)
    return parts


def _pack(rows: Snapshot, tables: Mapping[str, Table]) -> list[bytes]:
    """One zstd frame in parts, of a file in which each list of row numbers stands as its gaps."""
    arrays = rows | sliced(tables)
    for name, raw in arrays.items():
        if isinstance(raw, np.ndarray) and _are_numbers(name):
            arrays[name] = _gaps(raw)
    file = TensorFile(arrays)
    level = 16 if file.size < _QUIET_BYTES else 3 if file.size < _BUSY_BYTES else 1
    chunker = zstandard.ZstdCompressor(level).chunker(file.size, CHUNK_BYTES)
    parts = [part for piece in file for part in chunker.compress(piece)]
    return [*parts, *chunker.finish()]  # type: ignore[no-untyped-call]


def _in_planes(rows: Snapshot) -> Snapshot:
    """A delta's tables that have rows. Their values go as "NAME.planes", with the first byte of
    every row, then the second, and so on: like bytes then lie together, and pack well."""
    found = {}
    for name in (key.removesuffix(".rows") for key in rows if _are_numbers(key)):
        numbers, values = rows[f"{name}.rows"], rows[f"{name}.values"]
        if len(numbers):
            found[f"{name}.rows"] = numbers
            width = len(values) // len(numbers) if len(numbers) > 1 else 4
            if _FEW_BYTES < len(values) < _BUSY_BYTES and not len(values) % width:
                found[f"{name}.planes"] = values.reshape(-1, width).T.copy()
            else:
                found[f"{name}.values"] = values
    return found


def _unpack(content: bytes) -> Snapshot:
    rows = safetensors.numpy.load(zstandard.decompress(content))
    for name in [name for name in rows if name.endswith(".planes")]:
        rows[f"{name.removesuffix('.planes')}.values"] = rows.pop(name).T.ravel()
    return {name: _numbers(raw) if _are_numbers(name) else raw for name, raw in rows.items()}


def _are_numbers(name: str) -> bool:
    return name.endswith(".rows")


def _gaps(numbers: Array) -> Array:
    """[4, rows] uint8: the bytes of the differences. The high ones are nearly all zeros."""
    return np.diff(numbers, prepend=0).astype("<i4").view(np.uint8).reshape(-1, 4).T.copy()


def _numbers(gaps: Array) -> Array:
    return gaps.T.copy().view("<i4").cumsum(dtype=np.int32)


class VersionReader:
    """Puts chunks together into each snapshot, and each delta that builds on the last version."""

    def __init__(self) -> None:
        self._chunks: list[ModelChunk] = []
        self._last: int | None = None
        self._fingerprint: Fingerprint = {}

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
                    self._fingerprint = chunk.fingerprint or self._fingerprint
                    yield _joined(chunks, record)._replace(fingerprint=self._fingerprint)


def _joined(chunks: list[ModelChunk], last_record: ConsumerRecord) -> Version:
    header, last = msgspec.msgpack.decode(last_record.value), chunks[-1]
    load = _unpack if last.packed else safetensors.numpy.load
    content = b"".join(chunk.content for chunk in chunks)
    chunks.clear()  # or they would be held beside the rows
    rows = load(content)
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
        last.interim,
    )
