"""`Attributes` from a table's cells, for attribute files and for a log's contexts."""

from collections.abc import Callable, Mapping

import msgspec
import numpy as np
import polars as pl

from freshrank.inputs.files.fields import in_ascii, keys_of_cells
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import SEVERAL, Kind, Table
from freshrank.kernels.key_index import numbered
from freshrank.messages import MAX_MESSAGE_BYTES, MAX_VALUES, Attributes, Value, count_values
from freshrank.schema.attribute_columns import Field, as_dicts
from freshrank.schema.declared import Declared, embedding_advice, how_to_declare, vector_of

# Leaves room in a message for its ids and field names.
_MAX_BYTES = MAX_MESSAGE_BYTES - 16 * 1024
# An exponent needs its sign, or a hexadecimal code such as 12e45 would be a number.
_NUMBER = r"^-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][+-][0-9]{1,2})?$"
_DECIMAL_COMMA = r"^-?(?:0|[1-9][0-9]*),[0-9]+$"
_GROUPED = r"^-?[1-9][0-9]{0,2}(?:[,.' \u00a0\u202f][0-9]{3})+(?:[.,][0-9]+)?$"
_NO_NUMBER = r"(?i)^(?:n/?a|<na>|nan|null|none|-|#n/a|#name\?|#(?:div/0|value|ref|num|null)!)$"
_INFINITE = r"(?i)^[+-]?inf(?:inity)?$"
_ACCOUNTING = r"^(?:\([0-9][0-9.,]*\)|[0-9][0-9.,]*-)$"  # negative, as (3.5) or 3.5-
# Eight numbers or more, and a fraction among the first.
_EMBEDDING = r"^[\[({]?\s*(?:[-0-9e]+[\s,;|]+){0,8}-?[0-9]*\.(?:[-+0-9.eE]+[\s,;|]+){7}"
_PRINTED_LIST = r"""^\[\s*(?:'.*'|".*")\s*\]$"""  # as pandas writes a list of words
_WITH_UNIT = r"^\p{Sc} ?-?[0-9][0-9.,]*$|^-?[0-9][0-9.,]*(?:\s\p{L}{1,4}|\s?[%\p{Sc}])$"


def read_fields(
    table: Table, names: Mapping[str, str], rows: pl.Series, declared: Declared
) -> dict[str, Field]:
    """The attributes in each of `rows`; `names` gives the column that holds each attribute."""
    fields, size = {}, np.zeros(len(rows), np.int64)
    for attribute, name in names.items():
        if declared.holds(attribute):
            fields[attribute] = _content(table, name, rows, attribute.lower() in declared.vectors)
            size += table.column(name).cells.gather(rows).str.len_bytes().fill_null(0).to_numpy()
            continue
        integers = table.column(name).integers
        if not integers and _looks_like_vectors(whole := table.column(name).cells):
            advice = f"if it is an embedding, {how_to_declare(attribute)}"
            table.warn(name, whole.matches(_EMBEDDING), f"its numbers' order is lost; {advice}")
        column, convert = (integers, None) if integers else _interpret(table, name)
        cells = column.gather(rows)
        codes, firsts = numbered(keys_of_cells(cells))
        cells = cells.gather(firsts)
        values = cells.to_list()
        if convert:
            values = [cell and _parse(cell, convert) for cell in values]
        fields[attribute] = Field(values, codes)
        size += cells.cast(pl.String).str.len_bytes().fill_null(0).to_numpy()[codes]
        size += len(attribute) + 1
    # Each value takes two bytes or more, so short rows are within both limits.
    long = np.flatnonzero(size > MAX_VALUES)
    for row, record in zip(rows.gather(long), as_dicts(fields, long), strict=True):
        _check_limits(table, row, record, declared)
    return fields


def _looks_like_vectors(cells: Cells) -> bool:
    first = next(filter(len, cells), None)
    return first is not None and first.drop_nulls().head(20).str.contains(_EMBEDDING).any()


def _content(table: Table, name: str, rows: pl.Series, is_vector: bool) -> Field:
    """Text or vectors, each cell as it stands. Numbers take less room so than in Python's lists."""
    cells = table.column(name).cells.gather(rows)
    codes, firsts = numbered(keys_of_cells(cells))
    values, header, usual = cells.gather(firsts).to_list(), table.column(name).header, 0
    for row, value in zip(rows.gather(firsts), values if is_vector else (), strict=False):
        try:
            length = len(vector_of(value))
        except ValueError as error:
            table.fail(row, f"{header} is declared as a vector, but {error}")
        usual = usual or length
        if length not in (0, usual):
            table.fail(
                row,
                f"{header} has {length} numbers, but the rows before it have {usual}; give all one "
                "length, with no NaN or gap",
            )
    return Field(values, codes)


def _interpret(table: Table, name: str) -> tuple[Cells, Callable[[str], Value]]:
    """A column's cells, and what turns one into a value: the whole column decides that."""
    column = table.column(name)
    cells = column.cells
    if column.kind is Kind.TEXT:
        if cells.matches(_NUMBER).all():
            table.warn(name, cells.filled(), "numbers in quotes are categories, and have no order")
        return cells, str
    if column.kind is Kind.BOOLEAN:
        return cells, lambda text: text == "true"
    if column.kind is Kind.NUMBER:
        table.refuse(name, cells.matches("inf"), "write a finite number")
        return cells, _number

    distinct = cells.distinct()
    if distinct.str.to_lowercase().is_in(["true", "false"]).all():
        return cells, lambda text: text.lower() == "true"
    text, distinct = cells, in_ascii(distinct)
    cells = cells.map(in_ascii)
    # NA is a gap among numbers, but among words it may be Namibia.
    gaps = distinct.str.contains(_NO_NUMBER)
    numbers = distinct.filter(~gaps & ~distinct.str.contains(_INFINITE))
    plain = numbers.str.contains(_NUMBER)
    comma, grouped = numbers.str.contains(_DECIMAL_COMMA), numbers.str.contains(_GROUPED)
    spellings = distinct.filter(gaps).to_list()
    cells = cells.map(lambda chunk: chunk.set(chunk.is_in(spellings).fill_null(False), None))
    if numbers.is_empty() or not (plain | comma | grouped).all():
        _check_is_text(table, name, cells, numbers, plain | comma | grouped)
        return text, str
    table.refuse(name, cells.matches(_INFINITE), "write a finite number")
    if plain.all():
        if table.decimal_comma and (grouped == numbers.str.contains(".", literal=True)).all():
            table.refuse(
                name,
                cells.matches(_GROUPED),
                "in a file with semicolons that point may group thousands; "
                "write whole numbers without it, or save the file with commas",
            )
        return cells, _number
    # 1,234 alone could be either; beside 0,5 or 12,25 its comma is a decimal one.
    whole = numbers.str.contains(r"^-?[0-9]+$")
    if table.decimal_comma and (comma & ~grouped).any():
        bad = cells.map(lambda own: own.str.contains(_GROUPED) & ~own.str.contains(_DECIMAL_COMMA))
        table.refuse(name, bad, "write a number without grouping its digits, as 1234,5")
    if not (table.decimal_comma and (whole | comma).all() and (comma & ~grouped).any()):
        table.refuse(
            name,
            cells.matches(_NUMBER).map(pl.Series.not_),
            f"write a number as 1234.5, without grouping, and several values as 1{SEVERAL}2",
        )
    return cells.map(lambda chunk: chunk.str.replace(",", ".", literal=True)), _number


def _check_is_text(
    table: Table, name: str, cells: Cells, distinct: pl.Series, numeric: pl.Series
) -> None:
    """One odd cell makes a whole column text. That may be right, as with the sizes 38, 40 and XL,
    but it must not happen in silence."""
    if distinct.str.contains(_PRINTED_LIST).any():
        advice = f"that is one value; write several as a{SEVERAL}b, or use Parquet"
        table.warn(name, cells.matches(_PRINTED_LIST), advice)
    if (numeric | distinct.str.contains(_ACCOUNTING)).all():
        table.refuse(name, cells.matches(_ACCOUNTING), "write a negative number as -3.5")
    odd = distinct.filter(~numeric & ~distinct.str.contains(r"^[0-9]+$|[|]"))  # not codes or lists
    if 2 * (numeric | distinct.str.contains(_WITH_UNIT)).sum() > len(distinct):
        table.warn(
            name,
            cells.map(lambda chunk: chunk.is_in(odd.implode())),
            "so the whole column is read as text. If it holds numbers, write them bare",
        )


def _parse(cell: str, convert: Callable[[str], Value]) -> Value | list[Value]:
    if SEVERAL not in cell:
        return convert(cell)
    values = [convert(part) for part in map(str.strip, cell.split(SEVERAL)) if part]
    return values if len(values) > 1 else next(iter(values), None)


def _number(text: str) -> Value:
    if text.removeprefix("-").isdigit():
        # Beyond 64 bits it is a code, not a quantity, and its digits are the same category.
        return int(text) if len(text) <= 20 and abs(int(text)) < 2**63 else text
    number = float(text)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number


def _check_limits(table: Table, row: int, record: Attributes, declared: Declared) -> None:
    plain = {name: value for name, value in record.items() if not declared.holds(name)}
    if (count := count_values(plain)) > MAX_VALUES:
        table.fail(
            row, f"the row has {count} values; keep to {MAX_VALUES}{embedding_advice(plain)}"
        )
    size = len(msgspec.json.encode(record))
    if size > _MAX_BYTES:
        table.fail(row, f"the row's values take {size:,} bytes; keep to {_MAX_BYTES:,}")
