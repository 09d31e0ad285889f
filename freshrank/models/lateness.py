"""How much of each kind of feedback arrives within its window, which a network must allow for."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.linear.blocks import blocks_of
from freshrank.schema.features import Operation, Schedule
from freshrank.schema.heads import Heads

_MEMORY = 200  # positive labels


class Lateness:
    """Moving sums of each head's positive labels: on time, and late."""

    def __init__(self, heads: Heads) -> None:
        self._positives = {
            block: ArrayTable((2, len(block.columns)), np.float64, served=False, trained=True)
            for block in blocks_of(heads)
        }

    def count(self, schedule: Schedule) -> None:
        for block, positives in self._positives.items():
            _count(positives.values, block.columns[0], schedule.operation, schedule.labels)
            positives.dirty[:] = CHANGED

    def share_on_time(self) -> Array:
        """[heads]. It is above 1 if more is taken back afterwards than comes late.

        Call it once for each step of the network, as it also lets the sums fade.
        """
        for own in self._positives.values():
            own.dirty[:] = CHANGED
        return np.concatenate([_share_on_time(own.values) for own in self._positives.values()])

    def tables(self) -> dict[str, Table]:
        return {block.table("positives"): table for block, table in self._positives.items()}


@kernel
def _count(positives: Array, first: int, operation: Array, labels: Array) -> None:
    for step in range(len(operation)):
        if operation[step] == Operation.LEARN or operation[step] == Operation.CORRECT:
            for head in range(positives.shape[1]):
                label = labels[step, first + head]
                if not np.isnan(label):
                    positives[int(operation[step] == Operation.CORRECT), head] += label


@kernel
def _share_on_time(positives: Array) -> Array:
    shares = np.empty(positives.shape[1])
    for head in range(len(shares)):
        counted = positives[0, head] + abs(positives[1, head])
        kept = _MEMORY / max(counted, _MEMORY)
        on_time, late = kept * positives[0, head], kept * positives[1, head]
        positives[0, head], positives[1, head] = on_time, late
        shares[head] = (on_time + 1) / (max(on_time + late, 0) + 1)
    return shares
