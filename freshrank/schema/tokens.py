"""One attribute value in one integer: a bit for numbers, 22 for the field, 40 for the value."""

import struct

import numpy as np

from freshrank.kernels.jit import routine

NUMBER = 1 << 62
VALUE_MASK = (1 << 40) - 1
FIELD_MASK = (NUMBER - 1) ^ VALUE_MASK

_LARGEST = float(np.finfo(np.float32).max)


def category(field_hash: int, value_hash: int) -> int:
    return field_hash & FIELD_MASK | value_hash & VALUE_MASK


def number(field_hash: int, value: float) -> int:
    """A number, as an integer that sorts as it does: only its rank is ever used."""
    (bits,) = struct.unpack("<i", struct.pack("<f", max(-_LARGEST, min(value, _LARGEST))))
    rank: int = bits if bits >= 0 else -(bits & 0x7FFFFFFF)
    return NUMBER | field_hash & FIELD_MASK | rank + (1 << 31)


@routine
def mix(a: int, b: int) -> int:
    """A non-negative hash of the ordered pair, through SplitMix64's finaliser."""
    x = np.uint64(a) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(b)
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((x ^ (x >> np.uint64(31))) >> np.uint64(1))  # type: ignore[return-value]
