"""Sets of keys by open addressing. Keys are hashes already, and 0 is never one."""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine


@routine
def places_for(keys: int) -> int:
    """A size of table that so many keys leave at least half empty."""
    places = 2
    while places < 2 * keys:
        places *= 2
    return places


@routine
def place_of(table: Array, key: int) -> int:
    """Where the key is, or else the empty place where it belongs."""
    place = key & (len(table) - 1)
    while table[place] and table[place] != key:
        place = (place + 1) & (len(table) - 1)
    return place


class KeyQueue:
    """Distinct keys in the order of their arrival, each in a numbered row.

    A key that leaves blanks its row. When the queue is `untidy`, its owner makes it anew.
    """

    def __init__(self, keys: Array) -> None:
        self._size = self._end = len(keys)
        self._start = 0
        self.keys: Array = np.zeros(2 * len(keys) + 64, np.int64)
        self.keys[: len(keys)] = keys
        self._index: Array = np.full(1 << (3 * len(self.keys) // 2).bit_length(), -1, np.int32)
        _index_all(self._index, self.keys, len(keys))

    def __len__(self) -> int:
        return self._size

    def __contains__(self, key: int) -> bool:
        return self.row(key) >= 0

    @property
    def untidy(self) -> bool:
        """Whether it is out of rows, or most are blank."""
        return self._end == len(self.keys) or self._end > 2 * self._size + 32

    @property
    def used(self) -> Array:
        """The keys in order, with 0 in each blank row."""
        return self.keys[: self._end]

    def row(self, key: int) -> int:
        """Or -1."""
        return _row(self._index, self.keys, key)

    def rows(self, keys: Array) -> Array:
        return _rows(self._index, self.keys, keys)

    def add(self, key: int) -> int:
        """Return the row of this key, which is not yet in the queue."""
        row = self._end
        _add(self._index, self.keys, key, row)
        self._size, self._end = self._size + 1, row + 1
        return row

    def drop(self, row: int) -> None:
        self.keys[row] = 0
        self._size -= 1

    def oldest(self) -> int:
        """Its row."""
        while not self.keys[self._start]:
            self._start += 1
        return self._start


@routine
def _probe(index: Array, keys: Array, key: int) -> int:
    """A blank row keeps its place in the index, so that the keys behind it are still found."""
    place = key & (len(index) - 1)
    while index[place] >= 0 and keys[index[place]] != key:
        place = (place + 1) & (len(index) - 1)
    return place


@kernel
def _index_all(index: Array, keys: Array, count: int) -> None:
    for row in range(count):
        index[_probe(index, keys, keys[row])] = row


@kernel
def _add(index: Array, keys: Array, key: int, row: int) -> None:
    index[_probe(index, keys, key)], keys[row] = row, key


@kernel
def _row(index: Array, keys: Array, key: int) -> int:
    return index[_probe(index, keys, key)] if key else -1


@kernel
def _rows(index: Array, keys: Array, wanted: Array) -> Array:
    # Loops without branches let the processor wait for many cache misses at once.
    rows = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        rows[i] = index[wanted[i] & (len(index) - 1)]
    found = np.empty(len(wanted), np.int64)
    for i in range(len(wanted)):
        found[i] = keys[rows[i]]
    for i in range(len(wanted)):
        if not wanted[i]:
            rows[i] = -1
        elif found[i] != wanted[i]:
            rows[i] = index[_probe(index, keys, wanted[i])]
    return rows
