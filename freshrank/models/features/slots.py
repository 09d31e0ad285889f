"""Where features live in a hashed table, worked out before a kernel walks them.

Laid out in the order of the walk, the slots tell the kernel what to prefetch.
"""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import high_product, kernel
from freshrank.models.features.crosses import Features

AHEAD = 64  # features between a prefetch and its use: some hundred nanoseconds of work


class Slots(NamedTuple):
    """The table slots of each step's features: from `starts[i]` up to `starts[i + 1]`."""

    starts: Array
    values: Array  # AHEAD spare ones follow the last, so that looking ahead needs no check
    widest: int


@kernel
def locate(features: Features, rows: Array, size: int, copies: bool) -> Slots:
    """`key % size` for each of those rows' features, with or without the copies that end them."""
    starts, widest = np.zeros(len(rows) + 1, np.int64), 0
    for step, row in enumerate(rows):
        first, last = features.starts[row], features.starts[row + 1]
        while not copies and last > first and not features.values[last - 1]:
            last -= 1
        starts[step + 1], widest = starts[step] + last - first, max(widest, last - first)

    slots, inverse = (
        np.empty(starts[-1] + AHEAD, np.uint32),
        np.uint64(2**64 - 1) // np.uint64(size),
    )
    for step, row in enumerate(rows):
        first, at = features.starts[row], starts[step]
        for i in range(starts[step + 1] - at):
            # Barrett's reduction: the quotient is at most one too small, and takes no division.
            key = features.keys[np.uint64(first + i)]
            rest = key - high_product(key, inverse) * size
            slots[np.uint64(at + i)] = rest - size if rest >= size else rest
    return Slots(starts, slots, widest)
