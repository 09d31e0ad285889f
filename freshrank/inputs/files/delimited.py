"""CSV and its relatives.

Most blocks are `plain`. Polars reads any other that has one full row on each line. It pads short
rows and names no line in its errors, so the rest go to the slower `csv` module, which reads them
or finds the fault.
"""

import csv
import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice

import polars as pl

from freshrank.errors import FreshrankError
from freshrank.inputs.files.plain import parse_plain
from freshrank.inputs.files.table import Piece, Table, TableBuilder, Wanted, quoted
from freshrank.inputs.files.text import Text, lines_of

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50
_HEADER_WITHIN = 1 << 16  # characters


def read_delimited(text: Text, wanted: Wanted) -> Table:
    """Read the table whose header holds one of the wanted keys."""
    opening = text.peek(_HEADER_WITHIN).split("\n", _MAX_TITLE_LINES)[:_MAX_TITLE_LINES]
    start, separator = _find_header(opening, wanted.keys)
    list(islice(text.lines(), start))
    where = f"{text.path}, line {start + 1}"
    rows = (row for _, row in _rows(text, text.line, text.lines(), separator))
    header = next((row for row in rows if any(map(str.strip, row))), None)
    if header is None:
        raise FreshrankError(f"{text.path} is empty; give a file with a header and rows")
    names = [name.strip() for name in header]
    if not wanted.keys.intersection(map(str.lower, names)):
        for number, line in enumerate(opening[start + 1 : start + 3], start + 2):
            if keys := wanted.keys.intersection(_split(line, separator)):
                raise FreshrankError(
                    f"{where} has no {min(keys)!r} column, but line {number} has that word; if "
                    "the header is there, remove the rows above it, and else see --column"
                )
    headers = [name or f"column {number}" for number, name in enumerate(names, 1)]

    builder = TableBuilder(text.path, wanted)
    nothing = Piece(pl.Series([], dtype=pl.String))
    builder.add(((header, nothing) for header in headers), nothing.cells, where)
    unnamed = {header for header, name in zip(headers, names, strict=True) if not name}
    blank = unnamed.copy()
    for first, block in text.blocks():
        columns, row_numbers = _parse(text, block, separator, first, names)
        pieces = dict(zip(headers, columns, strict=True))
        builder.add(pieces.items(), row_numbers, where)
        blank = {header for header in blank if pieces[header].cells.is_null().all()}

    table = builder.build()
    return replace(
        table,
        columns={name: column for name, column in table.columns.items() if name not in blank},
        decimal_comma=separator == ";",
        unnamed=frozenset(unnamed - blank),
    )


def _parse(
    text: Text, block: str, separator: str, first: int, names: list[str]
) -> tuple[list[Piece], pl.Series]:
    """A block's columns, and the line that each row is on."""
    # A line with a number on it is neither blank nor the header again, unless that has one too.
    if not any(map(str.isdigit, names)) and (plain := parse_plain(block, separator, len(names))):
        return plain, pl.int_range(first, first + len(plain[0].cells), eager=True)
    lines = lines_of(block)
    if _is_regular(lines, separator, len(names)):
        cells, row_numbers = _parse_regular(lines, separator, first)
    else:
        cells, row_numbers = _parse_irregular(text, lines, separator, first, names)
    columns = [Piece.of(series).cells for series in cells]
    keep = _holds_a_row(columns, names)
    return [Piece(one.filter(keep)) for one in columns], row_numbers.filter(keep)


def _holds_a_row(columns: list[pl.Series], names: list[str]) -> pl.Series:
    filled = pl.any_horizontal(cells.is_not_null() for cells in columns)
    # Files that were joined end to end repeat the header.
    header = pl.all_horizontal(
        cells.str.strip_prefix("\ufeff") == name if name else cells.is_null()
        for cells, name in zip(columns, names, strict=True)
    )
    return pl.select(filled & ~header.fill_null(False)).to_series()


def _find_header(lines: list[str], keys: frozenset[str]) -> tuple[int, str]:
    """The header's index and its separator. Only comments and one-cell titles may precede it."""
    for index, line in enumerate(lines):
        splits = {mark: _split(line, mark) for mark in _SEPARATORS}
        fits = [mark for mark, cells in splits.items() if keys.intersection(cells)]
        widest = max(fits or splits, key=lambda mark: len(splits[mark]))
        if line.startswith("#") and not re.match(rf"#{re.escape(widest)}", line):
            continue
        if fits or sum(map(bool, splits[widest])) > 1:
            return index, widest
    # No header has the key. The caller will say so, and list what the first line holds.
    return next((index for index, line in enumerate(lines) if line.strip()), 0), ","


def _split(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=separator), [])
    return [cell.strip(' \t"').lower() for cell in cells]


def _is_regular(lines: pl.Series, separator: str, width: int) -> bool:
    lines = lines.filter(lines != "")
    if lines.str.contains('"', literal=True).any():
        mark = re.escape(separator)
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        if not lines.str.contains(f"^{cell}(?:{mark}{cell})*$").all():
            return False
        lines = lines.str.replace_all('"[^"]*"', "")
    return len(lines) > 0 and (lines.str.count_matches(separator, literal=True) == width - 1).all()


def _parse_regular(lines: pl.Series, separator: str, first: int) -> tuple[pl.DataFrame, pl.Series]:
    filled = lines != ""
    data = lines.filter(filled).str.join("\n").item().encode() + b"\n"
    cells = pl.read_csv(data, separator=separator, has_header=False, infer_schema=False)
    return cells, filled.arg_true().cast(pl.Int64) + first


def _parse_irregular(
    text: Text, lines: pl.Series, separator: str, first: int, names: list[str]
) -> tuple[pl.DataFrame, pl.Series]:
    width = len(names)  # the header may end in stray separators
    needed = max(number for number, name in enumerate(names, 1) if name)
    rows: list[list[str]] = []
    row_numbers: list[int] = []
    # A quoted cell with a line break in it may run on beyond the block.
    source = chain(lines + "\n", text.lines())
    for line, row in _rows(text, first, source, separator, len(lines)):
        if any(map(str.strip, row)):
            if len(row) < needed or any(map(str.strip, row[width:])):
                raise FreshrankError(
                    f"{text.path}, line {line}: {quoted(separator.join(row))} has {len(row)} cells "
                    f"and the header has {needed}; give each row a cell for each column, "
                    f"and put double quotes around a cell that holds {separator!r}"
                )
            rows.append(row[:width] + [""] * (width - len(row)))
            row_numbers.append(line)
    schema = {str(number): pl.String for number in range(width)}
    return pl.DataFrame(rows, schema=schema, orient="row"), pl.Series(row_numbers, dtype=pl.Int64)


def _rows(
    text: Text, first: int, lines: Iterator[str], separator: str, within: int | None = None
) -> Iterator[tuple[int, list[str]]]:
    """The rows that begin `within` so many lines, each with the number of its first line."""
    taken: list[str] = []

    def remembered() -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    reader = csv.reader(remembered(), delimiter=separator, skipinitialspace=True, strict=True)
    while within is None or reader.line_num < within:
        line = first + reader.line_num
        taken.clear()
        try:
            row = next(reader, None)
        except csv.Error as error:
            shown = quoted(taken[0].removesuffix("\n"))
            raise FreshrankError(
                f"{text.path}, line {line}: cannot read {shown} ({error}); end each quoted cell "
                'with " just before the separator, and write a " inside it as ""'
            ) from error
        if row is None:
            return
        yield line, row
