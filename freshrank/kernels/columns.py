"""Batches of columns: named tuples whose fields are arrays, ragged arrays or further batches."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from freshrank.kernels.jit import kernel

Array = NDArray[Any]
Record = Any  # one row of a structured array; a kernel reads its fields as attributes
Columns = TypeVar("Columns")

_FEW_ROWS = 512


class Ragged(NamedTuple):
    """Rows of differing length: row i is `values[starts[i]:starts[i + 1]]`."""

    starts: Array  # [rows + 1] int64
    values: Array

    @staticmethod
    def of(rows: Sequence[Sequence[int]]) -> "Ragged":
        sizes = np.fromiter(map(len, rows), np.int64, len(rows))
        return Ragged.sized(sizes, np.fromiter(chain.from_iterable(rows), np.int64))

    @staticmethod
    def from_words(rows: Sequence[bytes | None]) -> "Ragged":
        """Each row is the bytes of 64-bit integers; None is an empty one."""
        present = [raw or b"" for raw in rows]
        sizes = np.fromiter(map(len, present), np.int64, len(present)) // 8
        return Ragged.sized(sizes, np.frombuffer(bytearray().join(present), np.int64))

    @staticmethod
    def sized(sizes: Array, values: Array) -> "Ragged":
        starts = np.zeros(len(sizes) + 1, np.int64)
        np.cumsum(sizes, out=starts[1:])
        return Ragged(starts, values)

    @staticmethod
    def blank(rows: int) -> "Ragged":
        return Ragged(np.zeros(rows + 1, np.int64), np.zeros(0, np.int64))

    @property
    def sizes(self) -> Array:
        return self.starts[1:] - self.starts[:-1]

    def to_words(self) -> list[bytes]:
        raw = self.values.tobytes()
        return [raw[start:stop] for start, stop in pairwise((self.starts * 8).tolist())]

    def row(self, index: int) -> Array:
        return self.values[self.starts[index] : self.starts[index + 1]]


def length(columns: Any) -> int:
    if isinstance(columns, Ragged):
        return len(columns.starts) - 1
    return length(columns[0]) if isinstance(columns, tuple) else len(columns)


def take(columns: Columns, rows: Array) -> Columns:
    """Copy the numbered rows of every column."""
    if isinstance(columns, Ragged):
        rows = np.ascontiguousarray(rows, np.int64)
        return cast(Columns, Ragged(*_take_ragged(columns.starts, columns.values, rows)))
    if isinstance(columns, tuple):
        return cast(Columns, type(columns)(*(take(column, rows) for column in columns)))
    return cast(Columns, cast(Array, columns).take(rows, axis=0))


def concat(parts: Sequence[Columns]) -> Columns:
    """Join one or more batches of a kind, end to end."""
    first: Any = parts[0]
    others: Sequence[Any] = parts
    if len(parts) == 1:
        return parts[0]
    if isinstance(first, Ragged):
        sizes = np.concatenate([part.sizes for part in others])
        values = [part.values[part.starts[0] : part.starts[-1]] for part in others]
        return cast(Columns, Ragged.sized(sizes, np.concatenate(values)))
    if isinstance(first, tuple):
        return cast(Columns, type(first)(*map(concat, zip(*others, strict=True))))
    if first.dtype.names:  # numpy would copy records field by field
        joined = np.concatenate([as_bytes(part) for part in others])
        return cast(Columns, joined.view(first.dtype))
    return cast(Columns, np.concatenate(others))


def distinct(values: Array) -> Array:
    """Sorted, as from `np.unique`, which takes several times as long over integers."""
    ordered = np.sort(values, axis=None)
    is_first = np.ones(len(ordered), bool)
    np.not_equal(ordered[1:], ordered[:-1], out=is_first[1:])
    return ordered[is_first]


def gather(parts: Sequence[tuple[Columns, Array]]) -> Columns:
    """`take` those rows of each batch and `concat` them, copying a wide column only once."""
    first: Any = parts[0][0]
    others: Sequence[tuple[Any, Array]] = parts
    if len(parts) == 1 or isinstance(first, Ragged):
        return concat([take(columns, rows) for columns, rows in parts])
    if isinstance(first, tuple):
        fields = ([(columns[i], rows) for columns, rows in others] for i in range(len(first)))
        return cast(Columns, type(first)(*map(gather, fields)))
    joined = np.empty((sum(len(rows) for _, rows in parts), *first.shape[1:]), first.dtype)
    start = 0
    for column, rows in others:
        # The mode that checks the rows would first copy them to a buffer.
        column.take(rows, axis=0, out=joined[start : start + len(rows)], mode="clip")
        start += len(rows)
    return cast(Columns, joined)


def order_by(*columns: Array) -> Array:
    """The rows in the order of these integer columns, the first deciding first. It is stable.

    If a row's values and its number fit one word, sorting those words is several times faster.
    """
    size = len(columns[0])
    if size < _FEW_ROWS:
        return np.lexsort(columns[::-1])
    packed, bits = np.arange(size), size.bit_length()
    for column in reversed(columns):
        column = column.astype(np.int64)
        least = int(column.min())
        shift, bits = bits, bits + (int(column.max()) - least).bit_length()
        if bits > 63:
            return np.lexsort(columns[::-1])
        column -= least
        column <<= shift
        packed |= column
    packed.sort()
    packed &= (1 << size.bit_length()) - 1
    return packed


def as_bytes(array: Array) -> Array:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def from_bytes(raw: Array, like: Array) -> Array:
    """Undo `as_bytes`, given an array whose rows have the same type and shape."""
    return raw.view(like.dtype).reshape(-1, *like.shape[1:])


def flatten(columns: Any, name: str) -> dict[str, Array]:
    """Give each array's bytes a dotted name, for a file or a message."""
    if not isinstance(columns, tuple):
        return {name: as_bytes(columns)}
    fields = cast(Any, columns)._asdict().items()
    return {
        path: raw
        for field, column in fields
        for path, raw in flatten(column, f"{name}.{field}").items()
    }


def unflatten(arrays: Mapping[str, Array], name: str, like: Columns) -> Columns:
    """Undo `flatten`, given any batch of the same kind."""
    if not isinstance(like, tuple):
        return cast(Columns, from_bytes(arrays[name], cast(Array, like)))
    fields = cast(Any, like)._asdict().items()
    parts: list[Any] = []
    for field, column in fields:
        if isinstance(column, np.ndarray) and 0 in column.shape[1:]:  # no bytes tell its length
            parts.append(np.zeros((length(parts[0]), *column.shape[1:]), column.dtype))
        else:
            parts.append(unflatten(arrays, f"{name}.{field}", column))
    return cast(Columns, type(like)(*parts))


@kernel
def _take_ragged(starts: Array, values: Array, rows: Array) -> tuple[Array, Array]:
    taken_starts = np.zeros(len(rows) + 1, np.int64)
    for i, row in enumerate(rows):
        if not 0 <= row < len(starts) - 1:
            raise IndexError("no such row in a ragged column")
        taken_starts[i + 1] = taken_starts[i] + starts[row + 1] - starts[row]
    taken = np.empty(taken_starts[-1], values.dtype)
    for i, row in enumerate(rows):
        for j in range(starts[row + 1] - starts[row]):
            taken[taken_starts[i] + j] = values[starts[row] + j]
    return taken_starts, taken
