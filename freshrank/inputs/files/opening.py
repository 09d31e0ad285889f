"""Opens a file or a data frame, for as many readings as it takes. Its content tells its format."""

import gzip
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, cast

from freshrank.config.mapping import Mapping
from freshrank.config.sources import Registry
from freshrank.errors import FreshrankError
from freshrank.inputs.files.delimited import read_delimited
from freshrank.inputs.files.dumps import with_topics
from freshrank.inputs.files.frames import Source, read_frame, read_parquet
from freshrank.inputs.files.json_lines import read_json_lines
from freshrank.inputs.files.spelling import Spellings
from freshrank.inputs.files.spill import needing_room
from freshrank.inputs.files.text import FORMATS, Text
from freshrank.inputs.mapping.batch import Batch

_OPENING_LINES = 50  # within which the header must stand
_WORKBOOK = f"a workbook or a zip archive; save the table as {FORMATS}"
_OTHERS = {b"PK\x03\x04": _WORKBOOK, b"\xd0\xcf\x11\xe0": _WORKBOOK} | {
    magic: f"compressed with {name}; unpack it, or use gzip"
    for magic, name in {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2"}.items()
}


class File:
    """A path or a data frame. `role` is what messages call a frame, which has no name."""

    def __init__(self, source: Source, role: str, registry: Registry) -> None:
        self._source, self._registry = source, registry
        self._copy: IO[bytes] | None = None
        self.name, self.unit = role, "row"
        if isinstance(source, str | os.PathLike):
            self.name = str(source)
            with self._opened() as stream:
                # A pipe can be read only once, and Parquet is read from its end.
                is_zipped = isinstance(stream, gzip.GzipFile) and stream.peek(4)[:4] == b"PAR1"
                if is_zipped or not Path(source).is_file():
                    with needing_room():
                        copy = tempfile.TemporaryFile(prefix="freshrank-")  # noqa: SIM115
                        weakref.finalize(self, copy.close)
                        shutil.copyfileobj(stream, copy)
                        copy.flush()
                    self._copy = copy

    def place(self, origin: object) -> str:
        return f"{self.name}, {self.unit} {origin}"

    def batches(self, mapping: Mapping, spellings: Spellings | None = None) -> Iterator[Batch]:
        """At least one, though it may have no records."""
        return (with_topics(one, mapping) for one in self._read(mapping, spellings or Spellings()))

    def _read(self, mapping: Mapping, spellings: Spellings) -> Iterator[Batch]:
        if not isinstance(self._source, str | os.PathLike):
            yield from read_frame(self._source, self.name)
            return
        with self._opened() as stream:
            magic = stream.read(8)
            stream.seek(0)
            if magic.startswith(b"PAR1"):
                yield from read_parquet(stream, self.name)
                return
            for start in filter(magic.startswith, _OTHERS):
                raise FreshrankError(f"{self.name} is {_OTHERS[start]}")
            opening = list(islice(Text(self.name, stream).lines(), _OPENING_LINES))
        self.unit, joined = "line", "".join(opening)
        if not joined.strip():
            raise FreshrankError(f"{self.name} is empty; give a {FORMATS} file with rows in it")
        if re.match(r"\s*\[\s*[{\]]", joined) and not re.match(r"\s*\[.*\]\s*\n", joined):
            raise FreshrankError(f"{self.name} is a JSON array; write one object on each line")
        with self._opened() as stream:
            text = Text(self.name, stream)
            # A stray first line should be reported as bad JSON, not as a bad CSV header.
            if re.match(r'\s*(?:\{|\[\s*[{\]]|.*\n\{")', joined):
                yield from read_json_lines(text, mapping, self._registry)
            else:
                yield from read_delimited(text, opening, mapping, spellings)

    @contextmanager
    def _opened(self) -> Iterator[IO[bytes]]:
        try:
            with ExitStack() as stack:
                if self._copy:
                    os.lseek(self._copy.fileno(), 0, os.SEEK_SET)
                place = os.dup(self._copy.fileno()) if self._copy else self.name
                stream = stack.enter_context(open(place, "rb"))  # noqa: PTH123
                is_zipped = stream.peek(2).startswith(b"\x1f\x8b")
                yield (
                    cast(IO[bytes], stack.enter_context(gzip.open(stream))) if is_zipped else stream
                )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise FreshrankError(
                f"{self.name} is a damaged gzip file ({error}); copy it again"
            ) from error
        except OSError as error:
            raise FreshrankError(
                f"cannot read {self.name}: {error.strerror}; check the path"
            ) from error
