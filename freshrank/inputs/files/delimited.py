"""CSV and its relatives.

Polars reads each block that has one full row on each line. It pads short rows and names no line in
its errors, so the `csv` module goes through any other block, and reads it or finds the fault.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import polars as pl

from freshrank.config.mapping import Mapping
from freshrank.errors import FreshrankError
from freshrank.inputs.files.header import Dialect, read_header
from freshrank.inputs.files.spelling import Spellings, UntypedBatch
from freshrank.inputs.files.text import Text, count_of
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.columns import trimmed
from freshrank.inputs.mapping.faults import quoted

_TOTALS = r"(?:Grand [Tt]otal|Totals?|TOTALS?):?"
_NAMELESS = r"(?:Unnamed: 0(?:\.\d+)?)?"  # as pandas calls its index, once it has read that back
_LINE = "line"  # the column of each row's first line, beside those that are named by their number


def read_delimited(
    text: Text, opening: list[str], mapping: Mapping, spellings: Spellings
) -> Iterator[Batch]:
    """`opening` has the file's first lines."""
    names, dialect = read_header(text, opening, mapping)
    headers = [name or f"column {number}" for number, name in enumerate(names, 1)]
    spellings.has_decimal_comma = dialect.separator == ";"
    spellings.unnamed = {
        x for x, y in zip(headers, names, strict=True) if re.fullmatch(_NAMELESS, y)
    }
    untidy = {b" ", b"\t", b'"', b"\\"} - {dialect.separator.encode()}

    def column(cells: pl.Series, header: str, is_tidy: bool) -> pl.Series:
        if len(twins := [one for one in headers if one.lower() == header.lower()]) > 1:
            raise FreshrankError(
                f"{text.name}: the columns {quoted(twins[0])} and {quoted(twins[1])} have the same "
                "name; rename or remove one"
            )
        return cells if is_tidy else trimmed(cells)

    last, blocks = None, text.blocks()
    for first, block in chain([next(blocks, (0, b""))], blocks):
        rows = _parse_regular(block, first, text.line - first, len(names), dialect)
        rows = _parse_irregular(text, block, first, names, dialect) if rows is None else rows
        is_tidy = block.isascii() and not any(mark in block for mark in untidy)
        rows = _without_blanks(rows, names, is_tidy)
        columns = ((x, partial(column, rows[:, n], x, is_tidy)) for n, x in enumerate(headers))
        yield UntypedBatch(columns, rows[_LINE], spellings)
        last = rows.row(-1) if rows.height else last
    # A spreadsheet's sums would otherwise become an item or a user, or a puzzling error.
    if last and re.fullmatch(_TOTALS, last[0] or ""):
        where = f"{text.name}, line {last[-1]}: {headers[0]} is {quoted(last[0])}"
        raise FreshrankError(f"{where}; remove the row of totals")


def _parse_regular(
    block: bytes, first: int, lines: int, width: int, dialect: Dialect
) -> pl.DataFrame | None:
    """None unless each of the block's lines is one full row."""
    mark = dialect.mark
    block = block if mark == dialect.separator else dialect.marked(block.decode()).encode()
    with suppress(pl.exceptions.PolarsError):  # as for a long row beside a short one
        if dialect.quote and b'"' in block:
            cell = rf'(?:"(?:[^"\n]|"")*"|[^"\n{mark}]*)'
            line = f"(?:{cell}[{mark}]){{{width - 1}}}{cell}\n"
            is_regular = pl.Series([block.decode()]).str.contains(f"^(?:{line})*$").item()
        else:
            is_regular = block and count_of(mark, block) == lines * (width - 1)
        if is_regular:
            rows = pl.read_csv(
                block,
                has_header=False,
                schema=_schema(width),
                separator=mark,
                quote_char=dialect.quote,
            )
            if rows.height == lines:
                return rows.with_columns(pl.int_range(first, first + lines).alias(_LINE))
    return None


def _parse_irregular(
    text: Text, block: bytes, first: int, names: list[str], dialect: Dialect
) -> pl.DataFrame:
    lines, width, found = [f"{x}\n" for x in block.decode().split("\n")[:-1]], len(names), []
    needed = max((number for number, name in enumerate(names, 1) if name), default=1)
    # A quoted cell with a line break in it may run on beyond the block.
    for number, row in dialect.rows(text.name, first, chain(lines, text.lines()), len(lines)):
        if not any(map(str.strip, row)):
            continue
        if len(row) < needed or any(map(str.strip, row[width:])):
            raise FreshrankError(
                f"{text.name}, line {number}: {quoted(dialect.separator.join(row))} has {len(row)} "
                f"cells and the header has {needed}; give each row a cell for each column, "
                f"and put double quotes around a cell that holds {dialect.separator!r}"
            )
        found.append([*(cell or None for cell in (row + [""] * width)[:width]), number])
    return pl.DataFrame(found, {**_schema(width), _LINE: pl.Int64}, orient="row")


def _schema(width: int) -> dict[str, type[pl.DataType]]:
    return {str(number): pl.String for number in range(width)}


def _without_blanks(rows: pl.DataFrame, names: list[str], is_tidy: bool) -> pl.DataFrame:
    """Files that were joined end to end repeat the header, too."""
    cells = [pl.nth(n).str.strip_chars(" \t\ufeff").fill_null("") for n in range(len(names))]
    firsts = rows.to_series() if is_tidy else rows.select(cells[0]).to_series().replace("", None)
    if not firsts.has_nulls() and not (firsts == names[0]).any():
        return rows
    is_blank = pl.all_horizontal(cell == "" for cell in cells)
    is_header = pl.all_horizontal(cell == name for cell, name in zip(cells, names, strict=True))
    return rows.filter(~is_blank & ~is_header)
