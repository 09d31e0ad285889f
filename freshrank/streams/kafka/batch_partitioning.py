"""Java's default partitioner, for a whole batch of keys."""

from collections.abc import Sequence

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel

_SEED, _FACTOR, _WORD = 0x9747B28C, 0x5BD1E995, 0xFFFFFFFF


def partitions_of(keys: Sequence[bytes], partitions: int) -> Array:
    """The partition of each key, as [keys] int64."""
    sizes = np.fromiter(map(len, keys), np.int64, len(keys))
    return (_murmur2(np.frombuffer(b"".join(keys), np.uint8), sizes) & 0x7FFFFFFF) % partitions


@kernel
def _murmur2(joined: Array, sizes: Array) -> Array:
    hashes, start = np.empty(len(sizes), np.int64), 0
    for row, size in enumerate(sizes):
        state = _SEED ^ size
        for at in range(0, size, 4):
            word, width = 0, min(size - at, 4)
            for byte in range(width):
                word |= int(joined[start + at + byte]) << 8 * byte
            if width == 4:
                word = word * _FACTOR & _WORD
                state = (state * _FACTOR ^ (word ^ word >> 24) * _FACTOR) & _WORD
            else:
                state = (state ^ word) * _FACTOR & _WORD
        state = (state ^ state >> 13) * _FACTOR & _WORD
        hashes[row], start = state ^ state >> 15, start + size
    return hashes
