"""Minibatches padded to fixed shapes, which a CUDA graph needs.

The padding is empty bags, empty histories and rows of zeros. Their slopes are zero too.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from freshrank.columns import Array, length
from freshrank.models.network import Minibatch

_HEADROOM = 1.25


class Capacity(NamedTuple):
    rows: int
    bags: int
    readings: int  # of embedding rows, in all the bags

    def fitting(self, minibatch: Minibatch) -> "Capacity":
        """This one if it will do. Growing takes a new capture, so it leaves room to grow on."""
        bags, readings = length(minibatch.bags), len(minibatch.bags.values)
        if bags <= self.bags and readings <= self.readings:
            return self
        return self._replace(
            bags=max(self.bags, int(_HEADROOM * bags)),
            readings=max(self.readings, int(_HEADROOM * readings)),
        )


def padded_columns(minibatch: Minibatch, capacity: Capacity, pinned: bool) -> list[Tensor]:
    """In the order that `Network.inputs` takes."""
    dense, (starts, readings), sequences = minibatch
    columns = [
        padded(dense, capacity.rows, pinned),
        padded(starts, capacity.bags + 1, pinned, filler=len(readings)),
        padded(readings, capacity.readings, pinned),
    ]
    if sequences:
        by_row, by_sequence = sequences[:2], sequences[2:]
        columns += [padded(column, capacity.rows, pinned) for column in by_row]
        columns += [padded(column, capacity.rows, pinned, axis=1) for column in by_sequence]
    return columns


def padded(array: Array, size: int, pinned: bool, axis: int = 0, filler: int = 0) -> Tensor:
    source, shape = torch.from_numpy(array), [*array.shape]
    used, shape[axis] = shape[axis], size
    result = torch.empty(shape, dtype=source.dtype, pin_memory=pinned)
    result.narrow(axis, 0, used).copy_(source)
    result.narrow(axis, used, size - used).fill_(filler)
    return result
