"""Opens a file or a data frame as a `Table`. A file's content tells its format, not its name."""

import gzip
import io
import os
import re
import tempfile
import zlib
from contextlib import ExitStack
from pathlib import Path
from typing import cast

from freshrank.errors import FreshrankError
from freshrank.inputs.files.delimited import read_delimited
from freshrank.inputs.files.frames import Source, read_frame
from freshrank.inputs.files.spill import needing_room
from freshrank.inputs.files.table import Table, Wanted
from freshrank.inputs.files.text import FORMATS, Text
from freshrank.inputs.files.typed import read_json_lines, read_parquet

_OPENING = 1 << 16  # characters, enough to tell the format
_OTHER_COMPRESSIONS = {b"\x28\xb5\x2f\xfd": "zstd", b"\xfd7zXZ": "xz", b"BZh91AY": "bzip2"}


def read_table(source: Source, wanted: Wanted, role: str = "the log") -> Table:
    """`role` is what messages call a data frame, which has no name of its own."""
    if not isinstance(source, str | os.PathLike):
        return read_frame(source, role, wanted)
    path = Path(source)
    try:
        with ExitStack() as stack:
            stream = stack.enter_context(path.open("rb"))
            if zipped := stream.peek(2).startswith(b"\x1f\x8b"):
                stream = cast(io.BufferedReader, stack.enter_context(gzip.open(stream)))
            if not stream.peek(4).startswith(b"PAR1"):
                return _read_text(path, stream, wanted)
            if path.is_file() and not zipped:
                return read_parquet(path, path, wanted)
            # Parquet is read from its end, which a pipe or a gzip stream cannot offer.
            with needing_room():
                copy = stack.enter_context(tempfile.NamedTemporaryFile(prefix="freshrank-"))
            while block := stream.read(1 << 20):
                with needing_room():
                    copy.write(block)
                    copy.flush()
            return read_parquet(path, Path(copy.name), wanted)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FreshrankError(f"{path} is a damaged gzip file ({error}); copy it again") from error
    except OSError as error:
        raise FreshrankError(f"cannot read {path}: {error.strerror}; check the path") from error


def _read_text(path: Path, stream: io.BufferedReader, wanted: Wanted) -> Table:
    magic = stream.peek(8)
    if magic.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FreshrankError(f"{path} is a workbook or a zip archive; save the table as {FORMATS}")
    for start, name in _OTHER_COMPRESSIONS.items():
        if magic.startswith(start):
            raise FreshrankError(f"{path} is compressed with {name}; unpack it, or use gzip")
    text = Text(path, stream)
    opening = text.peek(_OPENING)
    if not opening or opening.isspace():
        raise FreshrankError(f"{path} is empty; give a {FORMATS} file with rows in it")
    if re.match(r"\s*\[\s*[{\]]", opening):
        raise FreshrankError(f"{path} is a JSON array; write one object on each line instead")
    # A stray first line should be reported as bad JSON, not as a bad CSV header.
    if re.match(r'\s*(?:\{|.*\n\{")', opening):
        return read_json_lines(text, wanted)
    return read_delimited(text, wanted)
