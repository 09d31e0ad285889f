"""A column: a polars series of plain cells, or a list of whatever JSON, Avro or a frame holds."""

from contextlib import suppress
from datetime import date
from decimal import Decimal
from types import NoneType
from typing import Any
from uuid import uuid4

import msgspec
import polars as pl

Column = pl.Series | list[Any]  # a series is trimmed, and null where it is empty
NOWHERE = pl.Series([False])  # a mask of one entry stands for any number that are alike
_encode = msgspec.json.Encoder(enc_hook=str).encode


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_list()


def taken(column: Column, rows: pl.Series) -> Column:
    return [column[row] for row in rows.to_list()] if isinstance(column, list) else column[rows]


def blanked(column: Column, where: pl.Series) -> Column:
    if not where.any():
        return column
    if isinstance(column, list):
        return [None if is_blank else x for x, is_blank in zip(column, where, strict=True)]
    return pl.select(pl.when(~where).then(column)).to_series()


def first_of(columns: list[Column]) -> Column | None:
    """Row by row, the first that has a value. Avro often has "" where JSON would have nothing."""
    if len(columns) < 2:
        return columns[0] if columns else None
    found = as_list(columns[0])
    for others in map(as_list, columns[1:]):
        found = [y if x is None or x == "" else x for x, y in zip(found, others, strict=True)]
    return found


def as_cells(column: Column) -> pl.Series:
    """Any values as one series. A value's text never depends on its neighbours."""
    if isinstance(column, pl.Series):
        return column
    types = set(map(type, column)) - {NoneType}
    if types == {int}:
        with suppress(OverflowError, TypeError):  # beyond 64 bits
            return pl.Series(column, dtype=pl.Int64)
    return trimmed(pl.Series(column if types <= {str} else map(_text, column), dtype=pl.String))


def as_ids(column: Column) -> tuple[pl.Series, pl.Series]:
    """The cells, and where they hold what is no id, such as 1.5 or an object."""
    if isinstance(column, list):
        is_plain = set(map(type, column)) <= {str, int, NoneType}
        return as_cells(column), NOWHERE if is_plain else pl.Series(map(_is_no_id, column))
    if column.dtype == pl.String or column.dtype.is_integer():
        return column, NOWHERE
    cells, is_odd = as_ids(column.to_list())
    return cells, is_odd | is_rounded(column)


def is_rounded(cells: pl.Series) -> pl.Series:
    """Where floats of under 64 bits are too narrow to hold whole numbers of their size."""
    limit = 2**24 if cells.dtype == pl.Float32 else 2**11 if cells.dtype == pl.Float16 else None
    return (cells.abs() >= limit).fill_null(False) if limit else NOWHERE


def trimmed(cells: pl.Series) -> pl.Series:
    cells = cells.str.strip_chars()
    # `\N` is the empty cell of MySQL, PostgreSQL and Hive exports.
    return cells.set(cells.is_in(["", r"\N"]).fill_null(False), None)


def as_json(value: Any) -> Any:
    """Avro's and Parquet's logical types, as JSON would have them. NaN is pandas' empty cell."""
    if value is None or isinstance(value, str | int | dict | list):
        return value
    if isinstance(value, float | Decimal):
        if value != value:
            return None
        exact_below = 1e15 if isinstance(value, float) else 1e28
        return int(value) if abs(float(value)) < exact_below and value % 1 == 0 else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def opened(value: Any) -> Any:
    """The object or the list that a text holds as JSON. Anything else stays as it is."""
    if type(value) is str and value.startswith(("{", "[")):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(value)
    return value


def encoded(value: Any) -> str:
    """JSON. What is too deep for that, or has flags for keys, gets a text that is its alone."""
    try:
        return _encode(value).decode()
    except (RecursionError, TypeError):
        return f"[... {uuid4().hex}]"


def _text(value: Any) -> str | None:
    plain = as_json(value)
    if plain is None or isinstance(plain, str):
        return plain
    return str(plain) if type(plain) in (int, float) else encoded(plain)


def _is_no_id(value: Any) -> bool:
    return isinstance(value, date) or isinstance(as_json(value), bool | float | dict | list)
