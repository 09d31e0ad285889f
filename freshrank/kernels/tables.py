"""State as tables of rows, so that one mechanism checkpoints it and ships it to the workers."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from freshrank.kernels.columns import Array, as_bytes, from_bytes

# A row's dirty flag. A row that was never written is all zeros, and is left out of snapshots.
BLANK, SHIPPED, CHANGED = range(3)

_TOUCH_STRIDE = 32  # rows: no more than a page of memory holds

# For each table, "NAME.rows" has int32 row numbers, and "NAME.values" those rows' bytes.
Snapshot = dict[str, Array]
_Value = TypeVar("_Value")


class Table(Protocol):
    """Rows of state, each with a flag that says whether it has changed."""

    dirty: Array  # [rows] uint8: BLANK, SHIPPED or CHANGED
    served: bool  # whether scoring needs it; optimiser state stays with the trainer
    trained: bool  # whether it holds weights or optimiser state, which a rollback returns

    def read(self, rows: Array) -> Array: ...

    def write(self, rows: Array, values: Array) -> None: ...

    def clear(self, rows: Array) -> None: ...


class ArrayTable:
    """A table in host memory. Whoever writes to `values` marks the row CHANGED."""

    def __init__(
        self,
        shape: int | tuple[int, ...],
        dtype: DTypeLike,
        served: bool = True,
        trained: bool = False,
    ) -> None:
        self.values: Array = np.zeros(shape, dtype)
        self.dirty: Array = np.zeros(len(self.values), np.uint8)
        self.served = served
        self.trained = trained

    def read(self, rows: Array) -> Array:
        return self.values.take(rows, axis=0)

    def write(self, rows: Array, values: Array) -> None:
        given = _opaque(np.asarray(values, self.values.dtype)).reshape(len(rows))
        _opaque(self.values).put(rows, given)

    def clear(self, rows: Array) -> None:
        whole_rows = _opaque(self.values)
        whole_rows.put(rows, np.zeros(1, whole_rows.dtype))


class DroppedUpdates(ArrayTable):
    """Counts the updates that an optimiser left out because they were not finite."""

    def __init__(self) -> None:
        super().__init__(1, np.int64, served=False)

    def add(self, count: int) -> None:
        self.values[0] += count
        self.dirty[0] = CHANGED


def prefixed(prefix: str, tables: Mapping[str, _Value]) -> dict[str, _Value]:
    return {f"{prefix}.{name}": table for name, table in tables.items()}


def snapshot(tables: Mapping[str, Table], at_least: int = SHIPPED) -> Snapshot:
    """Copy every written row or, with `at_least=CHANGED`, those not yet shipped."""
    copied: Snapshot = {}
    for name, table in tables.items():
        rows = np.flatnonzero(table.dirty >= at_least)
        copied[f"{name}.rows"] = rows.astype(np.int32)
        copied[f"{name}.values"] = as_bytes(table.read(rows))
    return copied


def mark_shipped(tables: Mapping[str, Table], shipped: Snapshot) -> None:
    for name, table in tables.items():
        table.dirty[shipped[f"{name}.rows"]] = SHIPPED


def load(tables: Mapping[str, Table], copied: Snapshot, *, whole: bool) -> None:
    """Write the rows of a snapshot; if it is `whole`, blank all the others. It may lack a table."""
    for name, table in tables.items():
        rows = copied.get(f"{name}.rows", np.zeros(0)).astype(np.int64)
        if whole:
            table.dirty[rows] = BLANK  # these are about to be overwritten
            stale = np.flatnonzero(table.dirty != BLANK)
            table.clear(stale)
            table.dirty[stale] = BLANK
        if len(rows):
            table.write(rows, from_bytes(copied[f"{name}.values"], like=table.read(rows[:0])))
            table.dirty[rows] = SHIPPED


def merged(copies: Sequence[Snapshot]) -> Snapshot:
    """One snapshot with the last value of each row. Within a table, rows must be of one size."""
    whole: Snapshot = {}
    for name in {
        key.removesuffix(".rows") for one in copies for key in one if key.endswith(".rows")
    }:
        newest_first = [one for one in reversed(copies) if len(one.get(f"{name}.rows", ()))]
        if newest_first:
            rows = np.concatenate([one[f"{name}.rows"] for one in newest_first])
            values = np.concatenate([one[f"{name}.values"] for one in newest_first])
            whole[f"{name}.rows"], latest = np.unique(rows, return_index=True)
            whole[f"{name}.values"] = values.reshape(len(rows), -1)[latest].ravel()
    return whole


def touch(tables: Mapping[str, Table]) -> None:
    """Make the system back the served tables with memory now. It can take seconds to find it, and
    hashed rows would ask for all of it in the first loads, while requests wait."""
    for table in tables.values():
        if table.served:
            rows = np.arange(0, len(table.dirty), _TOUCH_STRIDE)
            table.clear(rows[table.dirty[rows] == BLANK])


def _opaque(array: Array) -> Array:
    """Each row as one item of plain bytes. Numpy would copy records field by field."""
    row_bytes = array.itemsize * math.prod(array.shape[1:])
    return as_bytes(array).view(f"V{row_bytes}")
