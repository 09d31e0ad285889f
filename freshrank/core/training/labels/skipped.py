"""Remembers which windows were skipped. Their late feedback has nothing to correct."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.schema.examples import SERIAL_BITS, Step

_REMEMBERED = 4096
_RANGE = np.dtype([("fate", "<i8"), ("episode", "<i8"), ("first", "<i8"), ("last", "<i8")])


class SkippedRanges:
    """Ranges of the serials of skipped windows. A partition's close in order, so few are needed."""

    def __init__(self) -> None:
        self.table = ArrayTable(_REMEMBERED, _RANGE, served=False)

    def apply(self, steps: Array, fates: Array, episodes: Array) -> None:
        """Note the windows that have a fate, and give it to their corrections."""
        if len(skipped := np.flatnonzero((fates != 0) & (steps["kind"] != Step.CORRECTED))):
            serials = steps["serial"][skipped]
            keys = np.column_stack([fates[skipped], episodes[skipped], serials >> SERIAL_BITS])
            for key in np.unique(keys, axis=0):
                self._remember(key, serials[(keys == key).all(1)])
        if len(late := np.flatnonzero(steps["kind"] == Step.CORRECTED)):
            serials = steps["serial"][late]
            for fate, _, first, last in self.table.values[self.table.dirty > 0].tolist():
                fates[late[(first <= serials) & (serials <= last)]] = fate

    def _remember(self, key: Array, serials: Array) -> None:
        (fate, episode, partition), ranges = key, self.table.values
        own = (ranges["fate"] == fate) & (ranges["first"] >> SERIAL_BITS == partition)
        if (same := own & (ranges["episode"] == episode)).any():
            slot = same.argmax()
            ranges["last"][slot] = max(ranges["last"][slot], serials.max())
        else:  # in place of a blank range, or else of the oldest of its kind
            is_blank = ranges["fate"] == 0
            slot = np.lexsort((ranges["episode"], ranges["fate"] != fate, ~is_blank))[0]
            ranges[slot] = fate, episode, serials.min(), serials.max()
        self.table.dirty[slot] = CHANGED
