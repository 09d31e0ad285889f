"""Binary deltas: a value written as runs copied from its last version, and the bytes between.

zstd's own dictionary mode does this in bytes. In a table of look-alike rows it loses its place, and
takes thousands of bytes for one new row. So the runs are found here, and zstd packs the rest.
"""

import threading
from typing import NamedTuple

import msgspec
import numpy as np
import zstandard
from xxhash import xxh3_64_intdigest

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, kernel

_WINDOW = 4  # units that must be equal for a run that has moved to be found
_MAX_CANDIDATES = 512
_SHORTEST_RUN_BYTES = 6  # a shorter one costs more to name than to repeat
_MIXER = 0x2545F4914F6CDD1D


class _Delta(NamedTuple):
    checksum: int  # of the result
    unit: int  # in bytes
    runs: list[int]  # threes: so many new units, how far the source has moved, so many copied
    added: bytes


class _Codec(threading.local):
    def __init__(self) -> None:
        self.compressor = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_CODEC = _Codec()
_DECODER = msgspec.msgpack.Decoder(_Delta)


def diff(old: bytes, new: bytes) -> bytes:
    """What `patch` needs to make `new` from `old`. It is small if the two are alike."""
    unit = 1 if len(old) % 8 or len(new) % 8 else 8
    shortest = -(-_SHORTEST_RUN_BYTES // unit)
    runs = _runs(_units(old, unit), _units(new, unit), shortest).tolist()
    added, at = [], 0
    for fresh, copied in zip(runs[::3], runs[2::3], strict=True):
        added.append(new[at : at + unit * fresh])
        at += unit * (fresh + copied)
    delta = _checksum(new), unit, runs, b"".join(added)
    return _CODEC.compressor.compress(msgspec.msgpack.encode(delta))


def patch(old: bytes, delta: bytes) -> bytes | None:
    """The new value, or None if the delta is damaged or was made from another `old`."""
    try:
        checksum, unit, runs, added = _DECODER.decode(_CODEC.decompressor.decompress(delta))
    except (zstandard.ZstdError, msgspec.DecodeError):
        return None
    parts: list[bytes | memoryview] = []
    source, taken, at = memoryview(old), 0, 0
    for fresh, moved, copied in zip(runs[::3], runs[1::3], runs[2::3], strict=False):
        start = at + unit * (fresh + moved)
        at = start + unit * copied
        parts += added[taken : taken + unit * fresh], source[start:at]
        taken += unit * fresh
    new = b"".join(parts)
    return new if _checksum(new) == checksum else None


def _checksum(value: bytes) -> int:
    return xxh3_64_intdigest(value) >> 32


def _units(value: bytes, unit: int) -> Array:
    units = np.frombuffer(value, np.int64 if unit == 8 else np.uint8).astype(np.int64, copy=False)
    units.flags.writeable = False  # or Numba would compile `_runs` twice
    return units


@kernel
def _runs(old: Array, new: Array, shortest: int) -> Array:
    """Take the longest run at each position of `new`. Returns `_Delta.runs`, which cover it all."""
    mask = 255
    while mask < len(old):
        mask = 2 * mask + 1
    # Chains of the positions with one hash, the first first: what slides keeps its order.
    firsts, nexts = np.zeros(mask + 1, np.int32), np.empty(len(old) + 1, np.int32)
    for source in range(len(old) - _WINDOW, -1, -1):
        slot = _hash(old, source) & mask
        nexts[source + 1], firsts[slot] = firsts[slot], source + 1

    runs = np.empty(3 * len(new) + 3, np.int64)
    count = at = covered = shift = 0
    while at < len(new):
        source = at + shift
        longest = _shared(old, source, new, at)
        link = firsts[_hash(new, at) & mask] if at + _WINDOW <= len(new) else 0
        for _ in range(_MAX_CANDIDATES):
            if not link or at + longest == len(new):
                break
            other, link = link - 1, nexts[link]
            if other + longest < len(old) and old[other + longest] == new[at + longest]:
                size = _shared(old, other, new, at)
                if size > longest:
                    source, longest = other, size
        if longest < shortest:
            at += 1
            continue
        runs[count], runs[count + 1], runs[count + 2] = at - covered, source - at - shift, longest
        count, shift = count + 3, source - at
        covered = at = at + longest
    if covered < len(new):
        runs[count], runs[count + 1], runs[count + 2] = len(new) - covered, 0, 0
        count += 3
    return runs[:count]


@inlined
def _hash(units: Array, at: int) -> int:
    mixed = 0
    for offset in range(_WINDOW):
        mixed = (mixed + units[at + offset]) * _MIXER
    return mixed >> 40


@inlined
def _shared(old: Array, source: int, new: Array, at: int) -> int:
    size, most = 0, min(len(old) - source, len(new) - at)
    while size < most and old[source + size] == new[at + size]:
        size += 1
    return size
