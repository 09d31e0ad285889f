"""CSV and its relatives.

Polars reads each block that has one full row on each line. It pads short rows and names no line in
its errors, so the `csv` module goes through any other block, and reads it or finds the fault.
"""

import csv
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

import polars as pl

from freshrank.config.mapping import Mapping
from freshrank.config.mapping.paths import parse_path
from freshrank.errors import FreshrankError
from freshrank.inputs.files.spelling import Spellings, UntypedBatch
from freshrank.inputs.files.text import Text, count_of
from freshrank.inputs.mapping.batch import Batch, trimmed
from freshrank.inputs.mapping.fields import quoted

_DOUBLE_COLON, _ITS_STAND_IN = "::", "\x01"  # parsers take one character
_SEPARATORS = (",", ";", "\t", "|", _DOUBLE_COLON)
_TOTALS = r"(?:Grand [Tt]otal|Totals?|TOTALS?):?"


class _Layout(NamedTuple):
    names: list[str]
    separator: str
    has_quotes: bool

    def unfolded(self, line: str) -> str:
        return (
            line.replace(_DOUBLE_COLON, _ITS_STAND_IN) if self.separator == _ITS_STAND_IN else line
        )


def read_delimited(
    text: Text, opening: list[str], mapping: Mapping, spellings: Spellings
) -> Iterator[Batch]:
    """`opening` has the file's first lines."""
    layout = _read_header(text, opening, mapping)
    headers = [name or f"column {number}" for number, name in enumerate(layout.names, 1)]
    spellings.is_in_use, spellings.has_decimal_comma = True, layout.separator == ";"
    spellings.unnamed = {x for x, name in zip(headers, layout.names, strict=True) if not name}
    last = None

    def column(cells: pl.Series, header: str, is_tidy: bool) -> pl.Series:
        if len(twins := [one for one in headers if one.lower() == header.lower()]) > 1:
            raise FreshrankError(
                f"{text.name}: the columns {quoted(twins[0])} and {quoted(twins[1])} have the same "
                "name; rename or remove one"
            )
        return cells if is_tidy else trimmed(cells)

    for first, block in chain(text.blocks(), [(0, b"")]):
        if block or last is None:
            marks = {b" ", b"\t", b'"', b"\\"} - {layout.separator.encode()}
            is_tidy = block.isascii() and not any(map(block.__contains__, marks))
            rows, lines = _parse(text, block, first, layout)
            firsts = rows.to_series()
            if not is_tidy or firsts.has_nulls() or (firsts == layout.names[0]).any():
                rows, lines = _without_blanks(rows, lines, layout.names)
            columns = (
                (x, partial(column, y, x, is_tidy)) for x, y in zip(headers, rows, strict=True)
            )
            yield UntypedBatch(columns, lines, spellings)
            last = (lines[-1], rows[-1, 0]) if len(lines) else last
    # A spreadsheet's sums would otherwise become an item or a user, or a puzzling error.
    if last and re.fullmatch(_TOTALS, last[1] or ""):
        where = f"{text.name}, line {last[0]}: {headers[0]} is {quoted(last[1])}"
        raise FreshrankError(f"{where}; remove the row of totals")


def _read_header(text: Text, opening: list[str], mapping: Mapping) -> _Layout:
    """It is the line that names an id's column. Only comments and one-cell titles precede it."""
    paths = (
        x for one in mapping.sections for x in one.fields.get("user", one.fields.get("item", ()))
    )
    keys = {
        str(x).lower() for path in map(parse_path, paths) for x in (path.place, *path.steps[:1])
    }
    start, separator = next(((n, ",") for n, line in enumerate(opening) if line.strip()), (0, ","))
    for index, line in enumerate(opening):
        splits = {mark: _split(line, mark) for mark in _SEPARATORS}
        fits = [mark for mark, cells in splits.items() if keys.intersection(cells)]
        is_named = not fits and mapping.header
        fits = fits or [mark for mark in splits if len(splits[mark]) == len(mapping.header) > 0]
        widest = max(fits or splits, key=lambda mark: len(splits[mark]))
        is_comment = line.startswith("#") and not line.startswith(f"#{widest}")
        if not is_comment and (fits or sum(map(bool, splits[widest])) > 1):
            start, separator = index, widest
            break
    list(islice(text.lines(), start))
    layout = _Layout([], separator.replace(_DOUBLE_COLON, _ITS_STAND_IN), mapping.has_quotes)
    is_data = any(re.fullmatch(r"[-\d.]+", cell) for cell in _split(opening[start], separator))
    if is_named and (is_data or fits):
        return layout._replace(names=list(mapping.header))
    _, header = next(_rows(text, text.line, text.lines(), layout))
    if not keys.intersection(name.strip().lower() for name in header):
        for number, line in enumerate(opening[start + 1 : start + 3], start + 2):
            for key in sorted(keys.intersection(_split(line, separator))):
                raise FreshrankError(
                    f"{text.name}, line {start + 1} has no {key!r} column, but line {number} has "
                    "that word; if the header is there, remove the rows above it"
                )
        if is_data:
            raise FreshrankError(
                f"{text.name} has no header: line {start + 1} holds data. Add a line of column "
                "names, or give a log's with --header, or use --format mind or --format movielens"
            )
    return layout._replace(names=[name.strip() for name in header])


def _split(line: str, separator: str) -> list[str]:
    short = line[: csv.field_size_limit()].replace(separator, _ITS_STAND_IN)
    return [
        x.strip(' \t\n"').lower() for x in next(csv.reader([short], delimiter=_ITS_STAND_IN), [])
    ]


def _parse(text: Text, block: bytes, first: int, layout: _Layout) -> tuple[pl.DataFrame, pl.Series]:
    """A block's rows, and the line that each begins on."""
    names, separator, has_quotes = layout
    schema, count = {str(number): pl.String for number in range(len(names))}, text.line - first
    block = layout.unfolded(block.decode()).encode() if separator == _ITS_STAND_IN else block
    with suppress(pl.exceptions.PolarsError):  # as for a long row beside a short one
        if has_quotes and b'"' in block:
            cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{separator}]*)'
            line = f"(?:{cell}[{separator}]){{{len(names) - 1}}}{cell}\n"
            is_regular = pl.Series([block.decode()]).str.contains(f"^(?:{line})*$")[0]
        else:
            is_regular = block and count_of(separator, block) == count * (len(names) - 1)
        if is_regular:
            options: Any = {"separator": separator, "quote_char": '"' if has_quotes else None}
            rows = pl.read_csv(block, has_header=False, schema=schema, **options)
            if rows.height == count:
                return rows, pl.int_range(first, first + count, eager=True)

    lines, needed = (
        block.decode().split("\n")[:-1],
        max(n for n, x in enumerate(names, 1) if x or n == 1),
    )
    found, numbers = [], []
    # A quoted cell with a line break in it may run on beyond the block.
    source = chain((f"{line}\n" for line in lines), text.lines())
    for number, row in _rows(text, first, source, layout, len(lines)):
        if any(map(str.strip, row)):
            if len(row) < needed or any(map(str.strip, row[len(names) :])):
                raise FreshrankError(
                    f"{text.name}, line {number}: {quoted(separator.join(row))} has {len(row)} "
                    f"cells and the header has {needed}; give each row a cell for each column, "
                    f"and put double quotes around a cell that holds {separator!r}"
                )
            found.append([cell or None for cell in (row + [""] * len(names))[: len(names)]])
            numbers.append(number)
    return pl.DataFrame(found, schema, orient="row"), pl.Series(numbers, dtype=pl.Int64)


def _rows(
    text: Text, first: int, lines: Iterator[str], layout: _Layout, within: int = 1
) -> Iterator[tuple[int, list[str]]]:
    """The rows that begin `within` so many lines, each with the number of its first line."""
    quote = '"' if layout.has_quotes else None
    reader = csv.reader(
        map(layout.unfolded, lines),
        delimiter=layout.separator,
        quotechar=quote,
        skipinitialspace=True,
        strict=True,
    )
    while reader.line_num < within:
        number = first + reader.line_num
        try:
            yield number, next(reader)
        except csv.Error as error:
            raise FreshrankError(
                f"{text.name}, line {number}: cannot read the row ({error}); end each quoted cell "
                'with " just before the separator, and write a " inside it as ""'
            ) from error


def _without_blanks(
    rows: pl.DataFrame, lines: pl.Series, names: list[str]
) -> tuple[pl.DataFrame, pl.Series]:
    """Files that were joined end to end repeat the header, too."""
    firsts = rows.to_series().str.strip_chars(" \t\ufeff")
    if not firsts.has_nulls() and not firsts.is_in(["", names[0]]).any():
        return rows, lines
    cells = [pl.col(x).str.strip_chars(" \t\ufeff").fill_null("") for x in rows.columns]
    is_blank = pl.all_horizontal(cell == "" for cell in cells)
    is_header = pl.all_horizontal(cell == name for cell, name in zip(cells, names, strict=True))
    keep = rows.select(~is_blank & ~is_header).to_series()
    return rows.filter(keep), lines.filter(keep)
