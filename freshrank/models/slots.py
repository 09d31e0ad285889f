"""Where features live in a hashed table, worked out before a kernel walks them.

Laid out in the order of the walk, the slots tell the kernel what to prefetch.
"""

import numpy as np

from freshrank.columns import Array, Ragged
from freshrank.jit import high_product, kernel, routine
from freshrank.models.crosses import Features

AHEAD = 64  # features between a prefetch and its use: some hundred nanoseconds of work


def locate(features: Features, rows: Array, size: int, groups: int) -> Ragged:
    """`key % size` for the features of each of those rows that are in the first `groups`.

    AHEAD spare slots follow the last, so that looking ahead needs no check.
    """
    most = (features.starts[rows + 1] - features.starts[rows]).sum()
    slots = Ragged(np.zeros(len(rows) + 1, np.int64), np.empty(most + AHEAD, np.uint32))
    _locate(features, rows, size, groups, slots)
    return slots


@kernel
def _locate(features: Features, rows: Array, size: int, groups: int, slots: Ragged) -> None:
    inverse = np.uint64(2**64 - 1) // np.uint64(size)
    for step, row in enumerate(rows):
        first, last, at = features.starts[row], features.starts[row + 1], slots.starts[step]
        while last > first and features.groups[last - 1] >= groups:
            last -= 1
        for i in range(last - first):
            # Barrett's reduction: the quotient is at most one too small, and takes no division.
            key = features.keys[np.uint64(first + i)]
            rest = key - high_product(key, inverse) * size
            slots.values[np.uint64(at + i)] = rest - size if rest >= size else rest
        slots.starts[step + 1] = at + last - first


@routine
def widest(slots: Ragged) -> int:
    most = 0
    for step in range(len(slots.starts) - 1):
        most = max(most, slots.starts[step + 1] - slots.starts[step])
    return most
