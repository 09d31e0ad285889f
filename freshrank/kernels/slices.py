"""Snapshots that are read a slice at a time as they are written out, and so never held whole."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from freshrank.kernels.columns import Array, as_bytes
from freshrank.kernels.tables import BLANK, Table

SLICE_BYTES = 1 << 20


@dataclass(frozen=True)
class Sliced:
    """Stands for the bytes of some rows of a table, which must not change until they are read."""

    table: Table
    rows: Array
    row_bytes: int

    @property
    def nbytes(self) -> int:
        return len(self.rows) * self.row_bytes

    def __iter__(self) -> Iterator[Array]:
        for part in in_slices(self.table, self.rows):
            yield as_bytes(self.table.read(part))


SlicedSnapshot = Mapping[str, Array | Sliced]


def in_slices(table: Table, rows: Array) -> Iterator[Array]:
    """These numbers of rows, as int64, in runs whose values are small."""
    if len(rows):
        step = max(SLICE_BYTES // max(table.read(np.arange(1)).nbytes, 1), 1)
        for start in range(0, len(rows), step):
            yield rows[start : start + step].astype(np.int64)


def sliced(tables: Mapping[str, Table]) -> dict[str, Array | Sliced]:
    """As `tables.snapshot`. Only a table of strings, whose rows differ in size, is copied now."""
    found: dict[str, Array | Sliced] = {}
    for name, table in tables.items():
        rows = np.flatnonzero(table.dirty != BLANK)
        first = table.read(rows[:1])
        found[f"{name}.rows"] = numbers = rows.astype(np.int32)
        if len(first) == 1 < len(rows) and first.nbytes:  # strings come as the bytes of a list
            found[f"{name}.values"] = Sliced(table, numbers, first.nbytes)
        else:
            found[f"{name}.values"] = as_bytes(table.read(rows))
    return found
