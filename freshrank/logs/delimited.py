"""CSV and its relatives.

Polars reads a file that has one full row on each line. It pads short rows and names no line in
its errors, so any other file goes to the slower `csv` module, which reads it or finds the fault.
"""

import csv
import io
import re
from pathlib import Path

import polars as pl

from freshrank.errors import FreshrankError
from freshrank.logs.table import Column, Table, by_name, quoted

_SEPARATORS = ",;\t|"
_MAX_TITLE_LINES = 50


def read_delimited(path: Path, text: str, key: str) -> Table:
    """Read the table whose header holds `key`."""
    lines = pl.Series([text]).str.split("\n").explode()
    start, separator = _find_header(lines.head(_MAX_TITLE_LINES).to_list(), key)
    lines = lines[start:]
    if _is_regular(lines, separator):
        cells, places = _parse_regular(lines, separator, start)
    else:
        cells, places = _parse_irregular(path, lines, separator, start)
    if cells.is_empty():
        raise FreshrankError(f"{path} is empty; give a file with a header and rows")

    columns = [Column.of(series[0] or "", series) for series in cells]
    filled = pl.select(pl.any_horizontal(column.cells.is_not_null() for column in columns))
    # Files that were joined end to end repeat the header.
    header = pl.select(
        pl.all_horizontal(
            column.cells.str.strip_prefix("\ufeff").eq_missing(column.cells[0])
            for column in columns
        )
    )
    rows = filled.to_series() & ~header.to_series()
    kept = [
        Column(column.header or f"column {number}", column.cells.filter(rows), column.kind)
        for number, column in enumerate(columns, 1)
        if column.cells.is_not_null().any()
    ]
    named = by_name(f"{path}, line {start + 1}", kept)
    unnamed = frozenset(f"column {n}" for n, column in enumerate(columns, 1) if not column.header)
    return Table(
        path,
        named,
        places.filter(rows),
        decimal_comma=separator == ";",
        unnamed=unnamed & named.keys(),
    )


def _find_header(lines: list[str], key: str) -> tuple[int, str]:
    """The header's index and its separator. Only comments and one-cell titles may precede it."""
    for index, line in enumerate(lines):
        splits = {mark: _split(line, mark) for mark in _SEPARATORS}
        fits = [mark for mark, cells in splits.items() if key in cells]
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


def _is_regular(lines: pl.Series, separator: str) -> bool:
    lines = lines.filter(lines != "")
    if lines.str.contains('"', literal=True).any():
        mark = re.escape(separator)
        cell = f'(?:"(?:[^"]|"")*"|[^"{mark}]*)'
        if not lines.str.contains(f"^{cell}(?:{mark}{cell})*$").all():
            return False
        lines = lines.str.replace_all('"[^"]*"', "")
    return lines.str.count_matches(separator, literal=True).n_unique() == 1


def _parse_regular(lines: pl.Series, separator: str, start: int) -> tuple[pl.DataFrame, pl.Series]:
    filled = lines != ""
    data = lines.filter(filled).str.join("\n").item().encode() + b"\n"
    cells = pl.read_csv(data, separator=separator, has_header=False, infer_schema=False)
    return cells, filled.arg_true() + start + 1


def _parse_irregular(
    path: Path, lines: pl.Series, separator: str, start: int
) -> tuple[pl.DataFrame, pl.Series]:
    text = io.StringIO(lines.str.join("\n").item())
    reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[list[str]] = []
    places: list[int] = []
    line, width, needed = start + 1, 0, 0
    try:
        for row in reader:
            if any(map(str.strip, row)):
                if not rows:  # the header, which may end in stray separators
                    width = len(row)
                    needed = max(number for number, cell in enumerate(row, 1) if cell.strip())
                if len(row) < needed or any(map(str.strip, row[width:])):
                    raise FreshrankError(
                        f"{path}, line {line}: {quoted(separator.join(row))} has {len(row)} cells "
                        f"and the header has {needed}; give each row a cell for each column, "
                        f"and put double quotes around a cell that holds {separator!r}"
                    )
                rows.append(row[:width] + [""] * (width - len(row)))
                places.append(line)
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise FreshrankError(
            f"{path}, line {line}: cannot read {quoted(lines[line - start - 1])} ({error}); "
            'end each quoted cell with " just before the separator, and write a " inside it as ""'
        ) from error
    schema = {str(number): pl.String for number in range(width)}
    return pl.DataFrame(rows, schema=schema, orient="row"), pl.Series(places)
