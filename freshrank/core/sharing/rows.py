"""Finds the rows that this trainer has changed, and merges those of all trainers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freshrank.core.sharing.group import TrainerLostError
from freshrank.core.sharing.merges import Clash
from freshrank.core.sharing.rules import Rule
from freshrank.kernels.columns import Array, as_bytes, distinct, from_bytes
from freshrank.kernels.jit import copy, inlined, kernel, loop, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable, Snapshot, Table

# The flag of a row that all trainers have, and that the workers lack. While rows are being merged,
# it counts on from there.
AGREED = CHANGED + 1
_AHEAD = 16  # rows between a prefetch and its use
_SMALL = 64  # rows; only such a table may have blank rows that are not zeros


class Change(NamedTuple):
    """Rows that one trainer has changed."""

    rows: Array
    values: list[Array]  # for each table


class SharedRows:
    """Tables with the same rows under one rule. All trainers must hold the same when it is made."""

    def __init__(self, tables: dict[str, Table], rule: Rule) -> None:
        self.name, self.rule = next(iter(tables)), rule
        self._names, self.tables = list(tables), list(tables.values())
        self._memories = list(map(_memory_of, self.tables))
        self._likes = [table.read(np.arange(0)) for table in self.tables]
        self.bases = list(map(_copy_of, self.tables)) if rule.merge else []
        self._base_memories = [_by_row(base.values) for base in self.bases]
        for table in self.tables:
            table.dirty[table.dirty == CHANGED] = AGREED

    def changes(self) -> Snapshot:
        if not len(rows := _changed_in(self.tables)):
            return {}
        named = zip(self._names, self._read(rows), strict=True)
        values = {f"{name}.values": own for name, own in named}
        return {f"{self.name}.rows": rows.astype(np.int32), **values}

    def within(self, parcel: Snapshot) -> Change | None:
        if (rows := parcel.get(f"{self.name}.rows")) is None:
            return None
        named = zip(self._names, self._likes, strict=True)
        values = [from_bytes(parcel[f"{name}.values"], like) for name, like in named]
        rows = rows.view(np.int32).astype(np.int64)
        fits = all(len(own) == len(rows) for own in values)  # kernels do not check
        if not (fits and 0 <= rows.min() <= rows.max() < len(self.tables[0].dirty)):
            raise TrainerLostError(f"a trainer sent rows that {self.name} does not have")
        return Change(rows, values)

    def merge(self, changes: Sequence[Change]) -> None:
        """Given the same changes in the same order, every trainer ends with the same bytes."""
        flags, can_clash = self.tables[0].dirty, self.rule.merge and len(changes) > 1
        for change in changes:
            if can_clash:
                at, earlier = _claim(flags, change.rows)
                if len(at):
                    self._settle(change, at, earlier)
            for table, memory, own in zip(self.tables, self._memories, change.values, strict=True):
                if memory is None:
                    table.write(change.rows, own)
                else:
                    _put(memory, change.rows, as_bytes(own))
        for rows, values in changes:
            for table in self.tables:
                _agree(table.dirty, rows)
            for base, own in zip(self._base_memories, values, strict=False):
                _put(base, rows, as_bytes(own))

    def _read(self, rows: Array) -> list[Array]:
        sides = zip(self.tables, self._memories, self._likes, strict=True)
        return [
            table.read(rows) if memory is None else from_bytes(_got(memory, rows), like)
            for table, memory, like in sides
        ]

    def _settle(self, change: Change, at: Array, earlier: Array) -> None:
        rows = change.rows[at]
        sides = zip(change.values, self._read(rows), self.bases, strict=True)
        clashes = [
            Clash(new.take(at, axis=0), merged, base.read(rows), earlier)
            for new, merged, base in sides
        ]
        assert self.rule.merge
        with np.errstate(all="ignore"):  # a ranker that is not finite is failed or held elsewhere
            self.rule.merge(*clashes)
        for values, clash in zip(change.values, clashes, strict=True):
            _put(_by_row(values), at, as_bytes(clash.new))


def _changed_in(tables: list[Table]) -> Array:
    rows = [_changed(table.dirty) for table in tables]
    return rows[0] if len(rows) == 1 else distinct(np.concatenate(rows))


def _memory_of(table: Table) -> Array | None:
    """Of a table that is only an array on the host, so that kernels can read and write it."""
    if type(table) is ArrayTable:
        return _by_row(table.values)
    from freshrank.models.nn.optimisers import TensorTable  # and torch, which `ftrl` does without

    return _by_row(table.host) if type(table) is TensorTable and table.values.is_cpu else None


def _by_row(values: Array) -> Array:
    return as_bytes(values).reshape(len(values), -1)


@kernel
def _changed(flags: Array) -> Array:
    """Few of the flags are CHANGED, so it looks at a cache line of them at a time."""
    rows, found = np.empty(len(flags) // 64 + 64, np.int64), 0
    words = flags[: len(flags) // 8 * 8].view(np.uint64)
    for first in range(0, len(words), 8):
        hits = np.uint64(0)
        for at in range(first, min(first + 8, len(words))):
            hits |= _changed_bytes(words[at])
        if not hits:
            continue
        if found + 72 > len(rows):
            rows = np.concatenate((rows, rows, rows))
        for at in range(first, min(first + 8, len(words))):
            for row in range(8 * at, 8 * at + 8 if _changed_bytes(words[at]) else 0):
                rows[found] = row
                found += flags[row] == CHANGED
    for row in range(8 * len(words), len(flags)):
        rows[found] = row
        found += flags[row] == CHANGED
    return rows[:found]


@inlined
def _changed_bytes(word: np.uint64) -> np.uint64:
    """Not zero if one of its bytes is CHANGED."""
    ones = np.uint64(0x0101010101010101)
    rest = word ^ (ones * np.uint64(CHANGED))
    return (rest - ones) & ~rest & (ones << np.uint64(7))


@kernel
def _got(memory: Array, rows: Array) -> Array:
    size = memory.shape[1]
    values, flat = np.empty(len(rows) * size, np.uint8), memory.ravel()
    for i, row in enumerate(rows):
        prefetch(memory, rows[min(i + _AHEAD, len(rows) - 1)])
        copy(flat, row * size, values, i * size, size)
    return values


@kernel
def _put(memory: Array, rows: Array, values: Array) -> None:
    size, flat = memory.shape[1], memory.ravel()
    for i, row in enumerate(rows):
        prefetch(memory, rows[min(i + _AHEAD, len(rows) - 1)])
        copy(values, i * size, flat, row * size, size)


@kernel
def _claim(flags: Array, rows: Array) -> tuple[Array, Array]:
    """Count one more change of each row. Return those that had some before, and how many."""
    at, earlier, found = np.empty(len(rows), np.int64), np.empty(len(rows), np.uint8), 0
    for i, row in enumerate(rows):
        before = max(flags[row], AGREED)
        at[found], earlier[found], flags[row] = i, before - AGREED, before + 1
        found += before > AGREED
    return at[:found], earlier[:found]


@loop
def _agree(flags: Array, rows: Array) -> None:
    for row in rows:
        flags[row] = AGREED


def _copy_of(table: Table) -> ArrayTable:
    size = len(table.dirty)
    rows = np.arange(size) if size <= _SMALL else np.flatnonzero(table.dirty)
    values = table.read(rows)
    base = ArrayTable((size, *values.shape[1:]), values.dtype)
    base.write(rows, values)
    return base
