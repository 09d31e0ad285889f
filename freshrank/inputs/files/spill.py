"""Columns of any length: a chunk is in memory while it is worked on, and the rest are on disk."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import IO

import numpy as np
import polars as pl
from numpy.typing import DTypeLike

from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array

MEMORY_BYTES = 48 << 20  # that one spill or one array may take before it goes to disk
_STRING_HEADER_BYTES = 16  # which polars' own estimate leaves out


@contextmanager
def needing_room() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise FreshrankError(
            f"cannot write temporary files in {tempfile.gettempdir()}: {error.strerror}; "
            "make room there, or set TMPDIR to another folder"
        ) from error


class Spill:
    """A store of frames that overflows to a nameless file, which no process can leave behind."""

    def __init__(self) -> None:
        self._room = MEMORY_BYTES
        self._file: IO[bytes] | None = None

    def put(self, frame: pl.DataFrame) -> Callable[[], pl.DataFrame]:
        """Return what gets the frame back."""
        texts = sum(not (dtype.is_numeric() or dtype == pl.Boolean) for dtype in frame.dtypes)
        self._room -= int(frame.estimated_size()) + _STRING_HEADER_BYTES * texts * frame.height
        if self._room >= 0:
            return lambda: frame
        buffer = io.BytesIO()
        frame.write_ipc(buffer, compression="lz4")
        with needing_room():
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="freshrank-")  # noqa: SIM115
                weakref.finalize(self, self._file.raw.close)
            start = self._file.tell()
            size = self._file.write(buffer.getbuffer())
            self._file.flush()
        return partial(self._get, self._file.fileno(), start, size)

    def put_series(self, series: pl.Series) -> Callable[[], pl.Series]:
        get = self.put(series.to_frame())
        return lambda: get().to_series()

    def _get(self, descriptor: int, start: int, size: int) -> pl.DataFrame:
        return pl.read_ipc(os.pread(descriptor, size, start))


class Cells:
    """A column in one or more chunks. The columns of a table are cut at the same rows."""

    def __init__(self, chunks: Sequence[Callable[[], pl.Series]]) -> None:
        self._chunks = chunks

    def __iter__(self) -> Iterator[pl.Series]:
        return (chunk() for chunk in self._chunks)

    def map(self, change: Callable[..., pl.Series], *others: "Cells") -> "Cells":
        """Lazy: `change` runs on each chunk, and on those of `others`, whenever it is read."""

        def changed(index: int) -> pl.Series:
            return change(*(cells._chunks[index]() for cells in (self, *others)))

        return Cells([partial(changed, index) for index in range(len(self._chunks))])

    def kept(self, spill: Spill) -> "Cells":
        """Worked out now, once."""
        return Cells.of(self, spill)

    @staticmethod
    def of(chunks: Iterable[pl.Series], spill: Spill) -> "Cells":
        return Cells([spill.put_series(chunk) for chunk in chunks])

    def cast(self, dtype: pl.DataType) -> "Cells":
        return self.map(lambda cells: cells.cast(dtype))

    def matches(self, pattern: str) -> "Cells":
        return self.map(lambda cells: cells.str.contains(pattern))

    def empty(self) -> "Cells":
        return self.map(pl.Series.is_null)

    def filled(self) -> "Cells":
        return self.map(pl.Series.is_not_null)

    def all(self) -> bool:
        """Empty cells have no say."""
        return all(chunk.all() for chunk in self)

    def sum(self) -> int:
        return sum(int(chunk.sum()) for chunk in self)

    def whole(self) -> pl.Series:
        return pl.concat(list(self))

    def distinct(self) -> pl.Series:
        return pl.concat([chunk.drop_nulls().unique() for chunk in self]).unique()

    def gather(self, rows: pl.Series) -> pl.Series:
        """The cells in these rows, which are sorted."""
        numbers, parts, start = rows.to_numpy(), [], 0
        for chunk in self:
            first, last = np.searchsorted(numbers, [start, start + len(chunk)])
            parts.append(chunk.gather(numbers[first:last] - start))
            start += len(chunk)
        return pl.concat(parts)


def zeros(size: int, dtype: DTypeLike) -> Array:
    """An array with an entry for each row of a log: memory-mapped, if it is large."""
    size_bytes = size * np.dtype(dtype).itemsize
    if size_bytes <= MEMORY_BYTES:
        return np.zeros(size, dtype)
    with needing_room(), tempfile.TemporaryFile(prefix="freshrank-") as file:
        # Written out now, since a full disk under a mapped page would kill the process.
        for start in range(0, size_bytes, 1 << 20):
            file.write(bytes(min(1 << 20, size_bytes - start)))
        file.flush()
        return np.asarray(np.memmap(file, dtype, "r+", shape=(size,)))
