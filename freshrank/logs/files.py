"""Opens a file as a `Table`. Its content tells the format, since names often do not."""

import gzip
import io
import re
import zlib
from pathlib import Path

from freshrank.errors import FreshrankError
from freshrank.logs.delimited import read_delimited
from freshrank.logs.table import Table
from freshrank.logs.typed import read_json_lines, read_parquet

_FORMATS = "CSV, TSV, Parquet or JSON Lines"


def read_table(path: Path, key: str) -> Table:
    """`key` names a column that the file must have; it tells the header from a title above it."""
    data = _read_bytes(path)
    if data.startswith(b"PAR1"):
        return read_parquet(path, data)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FreshrankError(f"{path} is a workbook or a zip archive; save the table as {_FORMATS}")
    text = _decode(path, data)
    if not text or text.isspace():
        raise FreshrankError(f"{path} is empty; give a {_FORMATS} file with rows in it")
    if re.match(r"\s*\[\s*[{\]]", text):
        raise FreshrankError(f"{path} is a JSON array; write one object on each line instead")
    # A stray first line should be reported as bad JSON, not as a bad CSV header.
    if re.match(r'\s*(?:\{|.*\n\{")', text):
        return read_json_lines(path, text)
    return read_delimited(path, text, key)


def _read_bytes(path: Path) -> bytes:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise FreshrankError(f"cannot read {path}: {error.strerror}; check the path") from error
    try:
        return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except (OSError, EOFError, zlib.error) as error:
        raise FreshrankError(f"{path} is a damaged gzip file ({error}); copy it again") from error


def _decode(path: Path, data: bytes) -> str:
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise FreshrankError(
            f"{path}, line {line}: byte {error.object[error.start]:#04x} is not UTF-8; "
            f"save the file as {_FORMATS}, with text in UTF-8"
        ) from error
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise FreshrankError(f"{path}, line {line}: a NUL byte is not text; save the file as UTF-8")
    return text
