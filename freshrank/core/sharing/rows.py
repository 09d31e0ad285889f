"""Finds the rows that this trainer has changed, and merges those of all trainers."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freshrank.core.sharing.group import TrainerLostError
from freshrank.core.sharing.merges import Clash
from freshrank.core.sharing.rules import Rule
from freshrank.kernels.columns import Array, as_bytes, from_bytes
from freshrank.kernels.jit import kernel, loop
from freshrank.kernels.tables import CHANGED, ArrayTable, Snapshot, Table

# The flag of a row that all trainers have, and that the workers lack. While rows are being merged,
# it counts on from there.
AGREED = CHANGED + 1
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
        self._likes = [table.read(np.arange(0)) for table in self.tables]
        self.bases = list(map(_copy_of, self.tables)) if rule.merge else []
        for table in self.tables:
            table.dirty[table.dirty == CHANGED] = AGREED

    def changes(self) -> Snapshot:
        is_changed = self.tables[0].dirty == CHANGED
        for table in self.tables[1:]:
            is_changed |= table.dirty == CHANGED
        if not len(rows := np.flatnonzero(is_changed)):
            return {}
        named = zip(self._names, self.tables, strict=True)
        values = {f"{name}.values": table.read(rows) for name, table in named}
        return {f"{self.name}.rows": rows.astype(np.int32), **values}

    def within(self, parcel: Snapshot) -> Change | None:
        if (rows := parcel.get(f"{self.name}.rows")) is None:
            return None
        named = zip(self._names, self._likes, strict=True)
        values = [from_bytes(parcel[f"{name}.values"], like) for name, like in named]
        rows = rows.view(np.int32).astype(np.int64)
        if not 0 <= rows.min() <= rows.max() < len(self.tables[0].dirty):  # kernels do not check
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
            self._write(change)
        for rows, values in changes:
            for table in self.tables:
                _agree(table.dirty, rows)
            for base, own in zip(self.bases, values, strict=False):
                base.write(rows, own)

    def _write(self, change: Change) -> None:
        for table, values in zip(self.tables, change.values, strict=True):
            table.write(change.rows, values)

    def _settle(self, change: Change, at: Array, earlier: Array) -> None:
        rows, sides = change.rows[at], zip(change.values, self.tables, self.bases, strict=True)
        clashes = [
            Clash(new.take(at, axis=0), table.read(rows), base.read(rows), earlier)
            for new, table, base in sides
        ]
        assert self.rule.merge
        with np.errstate(all="ignore"):  # a ranker that is not finite is failed or held elsewhere
            self.rule.merge(*clashes)
        for values, clash in zip(change.values, clashes, strict=True):
            # As bytes, since numpy would copy records field by field.
            as_bytes(values).reshape(len(values), -1)[at] = as_bytes(clash.new).reshape(len(at), -1)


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
    copy = ArrayTable((size, *values.shape[1:]), values.dtype)
    copy.write(rows, values)
    return copy
