"""Which rows changed lately, so that what is derived from a table need not read all of it."""

import numpy as np

from freshrank.kernels.columns import Array


class Changes:
    """A ring of the last `cap` rows that changed."""

    def __init__(self, cap: int) -> None:
        self.count = 0
        self._ring: Array = np.zeros(cap, np.int64)

    def append(self, row: int) -> None:
        self._ring[self.count % len(self._ring)] = row
        self.count += 1

    def extend(self, rows: Array) -> None:
        self.count += len(rows)
        kept = rows[-len(self._ring) :]
        self._ring[self._last(len(kept))] = kept

    def since(self, count: int) -> Array | None:
        """The rows changed after the first `count`, or None if some have been forgotten."""
        behind = self.count - count
        return self._ring[self._last(behind)] if behind <= len(self._ring) else None

    def _last(self, count: int) -> Array:
        return np.arange(self.count - count, self.count) % len(self._ring)


class Reader:
    """One reader's offset in the changes."""

    def __init__(self, changes: Changes) -> None:
        self._changes = changes
        self._read = 0

    @property
    def is_behind(self) -> bool:
        return self._read < self._changes.count

    def pop(self) -> Array | None:
        """As `Changes.since` the last call."""
        read, self._read = self._read, self._changes.count
        return self._changes.since(read)
