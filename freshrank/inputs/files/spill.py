"""Frames and arrays of any size: what does not fit in a fixed allowance waits on disk."""

import io
import os
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
        if error.errno is None:  # as for a damaged gzip file
            raise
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
        texts = frame.dtypes.count(pl.String())
        self._room -= int(frame.estimated_size()) + _STRING_HEADER_BYTES * texts * frame.height
        if self._room >= 0:
            return lambda: frame
        # This layout is the smaller, and compressing it would take a quarter of a read's time.
        frame.write_ipc(buffer := io.BytesIO(), compat_level=pl.CompatLevel.oldest())
        with needing_room():
            if self._file is None:
                self._file = tempfile.TemporaryFile(prefix="freshrank-")  # noqa: SIM115
                weakref.finalize(self, self._file.raw.close)
            start, size = self._file.tell(), self._file.write(buffer.getbuffer())
            self._file.flush()
        return lambda: pl.read_ipc(os.pread(self._file.fileno(), size, start))  # type: ignore[union-attr]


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
