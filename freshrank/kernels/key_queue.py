"""Keys in the order of their arrival, for tables that drop their oldest rows."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import MISSING, KeyIndex


class KeyQueue:
    """Distinct keys in the order of their arrival, each in a numbered row.

    A key that leaves blanks its row. When the queue is `untidy`, its owner makes it anew.
    """

    def __init__(self, keys: Array) -> None:
        self._start, self._end = 0, len(keys)
        self.keys: Array = np.zeros(2 * len(keys) + 64, np.int64)
        self.keys[: len(keys)] = keys
        self._index = KeyIndex(len(keys))
        self._index.add(keys)

    def __len__(self) -> int:
        return len(self._index)

    def __contains__(self, key: int) -> bool:
        return self._index.find_one(key) != MISSING

    @property
    def untidy(self) -> bool:
        """Whether it is out of rows, or most are blank."""
        return self._end == len(self.keys) or self._end > 2 * len(self._index) + 32

    @property
    def used(self) -> Array:
        """The keys in order, with 0 in each blank row."""
        return self.keys[: self._end]

    def row(self, key: int) -> int:
        """Or -1."""
        return self._index.find_one(key)

    def rows(self, keys: Array) -> Array:
        return self._index.find(keys)

    def add(self, key: int) -> int:
        """Return the row of this key, which is not yet in the queue."""
        row = self._index.add_one(key)
        self.keys[row], self._end = key, row + 1
        return row

    def drop(self, row: int) -> None:
        self._index.pop(self.keys[row : row + 1])
        self.keys[row] = 0

    def oldest(self) -> int:
        """Its row."""
        while not self.keys[self._start]:
            self._start += 1
        return self._start
