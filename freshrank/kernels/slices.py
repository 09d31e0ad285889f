"""Snapshots that are read a slice at a time as they are written out, and so never held whole."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array, Ragged, as_bytes, flatten, gather
from freshrank.kernels.tables import BLANK, Snapshot, Table

SLICE_BYTES = 1 << 20


@dataclass(frozen=True)
class Sliced:
    """Stands for the bytes of some rows, which must not change until they are read."""

    nbytes: int
    parts: Callable[[], Iterator[Array]]

    def __iter__(self) -> Iterator[Array]:
        return map(as_bytes, self.parts())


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
            found[f"{name}.values"] = Sliced(
                len(rows) * first.nbytes, partial(_read, table, numbers)
            )
        else:
            found[f"{name}.values"] = as_bytes(table.read(rows))
    return found


def gathered(parts: Sequence[tuple[Any, Array]], name: str) -> dict[str, Array | Sliced]:
    """As `flatten` of `gather`. Only the ragged columns are copied now."""
    first = parts[0][0]
    if isinstance(first, Ragged):
        return {**flatten(gather(parts), name)}
    if not isinstance(first, tuple):
        nbytes = sum(len(rows) * column[:1].nbytes for column, rows in parts)
        return {name: Sliced(nbytes, lambda: (column.take(rows, 0) for column, rows in parts))}
    found: dict[str, Array | Sliced] = {}
    for at, field in enumerate(parts[0][0]._fields):
        found |= gathered([(columns[at], rows) for columns, rows in parts], f"{name}.{field}")
    return found


def copied(arrays: SlicedSnapshot) -> Snapshot:
    return {
        name: np.concatenate([*array]) if isinstance(array, Sliced) else array
        for name, array in arrays.items()
    }


def _read(table: Table, rows: Array) -> Iterator[Array]:
    return map(table.read, in_slices(table, rows))
