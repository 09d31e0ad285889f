"""A hash table from 64-bit keys to row numbers, which takes a column of keys at a time."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, kernel, prefetch

MISSING = -1

_CELL = np.dtype([("key", "<i8"), ("number", "<i8")])
_AT_ONCE = 1 << 17  # keys, so that many repeats of a few do not make a large table
_AHEAD = 16  # keys, whose cells are on their way from memory


class Numbered(NamedTuple):
    """The numbers that a column of keys was given."""

    numbers: Array  # [keys]
    firsts: Array  # [new keys] where each new key first stood among them


def numbered(keys: Array) -> Numbered:
    """Number the keys from 0 in the order in which they first appear."""
    return KeyIndex(min(len(keys), _AT_ONCE)).add(keys)


class KeyIndex:
    """A hash table that numbers its keys as they are added. A number is never used again."""

    def __init__(self, room: int = 0) -> None:
        self._cells = _empty_cells(room)
        self._size = self._next_number = 0

    def __len__(self) -> int:
        return self._size

    def add(self, keys: Array) -> Numbered:
        """Keys that are already here keep their numbers."""
        keys, number = np.ascontiguousarray(keys), self._next_number
        numbers, firsts = np.empty(len(keys), np.int64), np.empty(len(keys), np.int64)
        added = 0
        for start in range(0, len(keys), _AT_ONCE):
            stop = min(start + _AT_ONCE, len(keys))
            self._reserve(stop - start)
            new = _add(self._cells, keys, start, stop, number + added, numbers, firsts[added:])
            self._size += new
            added += new
        self._next_number += added
        return Numbered(numbers, firsts[:added])

    def add_one(self, key: int) -> int:
        """Return the number of this key, which is not yet here."""
        self._reserve(1)
        number = self._next_number
        _put(self._cells, key, number)
        self._size, self._next_number = self._size + 1, number + 1
        return number

    def pop(self, keys: Array) -> Array:
        """Remove the keys, and return their numbers, or MISSING."""
        numbers = np.empty(len(keys), np.int64)
        self._size -= _pop(self._cells, np.ascontiguousarray(keys), numbers)
        return numbers

    def find(self, keys: Array) -> Array:
        """The keys' numbers, or MISSING."""
        return _numbers_of(self._cells, np.ascontiguousarray(keys))

    def find_one(self, key: int) -> int:
        return _number_of(self._cells, key)

    def numbers(self) -> Array:
        """Of the keys that are here, in no order."""
        numbers: Array = self._cells["number"]
        return numbers.compress(numbers != MISSING)

    def keys(self) -> Array:
        """In no order."""
        keys: Array = self._cells["key"].compress(self._cells["number"] != MISSING)
        return keys

    def _reserve(self, more: int) -> None:
        if 2 * (self._size + more) > len(self._cells):
            cells = _empty_cells(self._size + more)
            _refill(self._cells, cells)
            self._cells = cells  # only now, so that another thread never finds it half filled


def _empty_cells(keys: int) -> Array:
    """A power of two of them, so that at most half are taken."""
    return np.full(2 << (2 * keys).bit_length(), MISSING, np.int64).view(_CELL)


@kernel
def _add(
    cells: Array,
    keys: Array,
    start: int,
    stop: int,
    next_number: int,
    numbers: Array,
    firsts: Array,
) -> int:
    added = 0
    for row in range(start, stop):
        prefetch(cells, _home(cells, keys[min(row + _AHEAD, len(keys) - 1)]))
        cell = cells[_find(cells, keys[row])]
        if cell.number == MISSING:
            cell.key, cell.number, firsts[added] = keys[row], next_number + added, row
            added += 1
        numbers[row] = cell.number
    return added


@kernel
def _numbers_of(cells: Array, keys: Array) -> Array:
    numbers = np.empty(len(keys), np.int64)
    for row in range(len(keys)):
        prefetch(cells, _home(cells, keys[min(row + _AHEAD, len(keys) - 1)]))
        numbers[row] = cells[_find(cells, keys[row])].number
    return numbers


@kernel
def _number_of(cells: Array, key: int) -> int:
    number: int = cells[_find(cells, key)].number
    return number


@kernel
def _put(cells: Array, key: int, number: int) -> None:
    cell = cells[_find(cells, key)]
    cell.key, cell.number = key, number


@kernel
def _pop(cells: Array, keys: Array, numbers: Array) -> int:
    removed = 0
    for row in range(len(keys)):
        at = _find(cells, keys[row])
        numbers[row] = cells[at].number
        if numbers[row] != MISSING:
            _vacate(cells, at)
            removed += 1
    return removed


@kernel
def _refill(old: Array, cells: Array) -> None:
    for at in range(len(old)):
        if old[at].number != MISSING:
            cells[_find(cells, old[at].key)] = old[at]


@inlined
def _home(cells: Array, key: int) -> int:
    """Keys may be consecutive numbers, so they are scattered first (Fibonacci hashing)."""
    scattered = np.uint64(key) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return np.int64(scattered * np.uint64(len(cells)) >> np.uint64(32))  # type: ignore[return-value]


@inlined
def _find(cells: Array, key: int) -> int:
    """The key's cell, or the empty one where it belongs."""
    at = _home(cells, key)
    while cells[at].number != MISSING and cells[at].key != key:
        at = at + 1 & len(cells) - 1
    return at


@inlined
def _vacate(cells: Array, hole: int) -> None:
    """Move back each later key whose search would otherwise end at the hole."""
    mask = len(cells) - 1
    at = hole + 1 & mask
    while cells[at].number != MISSING:
        if (at - _home(cells, cells[at].key)) & mask >= (at - hole) & mask:
            cells[hole] = cells[at]
            hole = at
        at = at + 1 & mask
    cells[hole].number = MISSING
