"""Parquet and JSON Lines, whose values have types.

Values become text, as in CSV, so that one set of rules reads every format; `Kind` keeps the type.
A nested object becomes columns named `object.key`.
"""

import io
from collections.abc import Iterator
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from freshrank.errors import FreshrankError
from freshrank.logs.table import SEVERAL, Column, Kind, Table, by_name, quoted

_NESTED = ("context", "attributes")
_KINDS = {str: Kind.TEXT, int: Kind.NUMBER, float: Kind.NUMBER, bool: Kind.BOOLEAN}
_DTYPES = {str: pl.String, int: pl.Int64, float: pl.Float64, bool: pl.Boolean}


def read_parquet(path: Path, data: bytes) -> Table:
    try:
        frame = pl.read_parquet(io.BytesIO(data))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise FreshrankError(f"{path} is not valid Parquet ({error}); export it again") from error
    columns = []
    for series in frame:
        if series.dtype == pl.Struct and series.name.lower() in _NESTED:
            fields = series.struct.unnest()
            columns += [_from_series(f"{series.name}.{field.name}", field) for field in fields]
        else:
            columns.append(_from_series(series.name, series))
    places = pl.int_range(1, frame.height + 1, eager=True)
    return Table(path, by_name(str(path), columns), places, unit="row")


def read_json_lines(path: Path, text: str) -> Table:
    # Polars' own reader would coerce or refuse a column whose values differ in type.
    lines = pl.Series([text]).str.split("\n").explode().str.strip_chars()
    filled = lines != ""
    lines, places = lines.filter(filled), filled.arg_true() + 1
    records: list[dict[str, Any]] = []
    try:
        records.extend(map(msgspec.json.Decoder(dict[str, Any]).decode, lines))
    except (msgspec.DecodeError, RecursionError) as error:
        row = len(records)
        raise FreshrankError(
            f"{path}, line {places[row]}: cannot read {quoted(lines[row])} ({error}); "
            "write one whole JSON object on each line"
        ) from error
    return Table(path, by_name(str(path), _json_columns(records)), places)


def _json_columns(records: list[dict[str, Any]], prefix: str = "") -> Iterator[Column]:
    for key in dict.fromkeys(chain.from_iterable(records)):
        values = list(map(dict.get, records, repeat(key)))
        if not prefix and key.lower() in _NESTED and dict in map(type, values):
            yield from _json_columns([v if type(v) is dict else {} for v in values], f"{key}.")
            values = [None if type(value) is dict else value for value in values]
            if not any(values):
                continue
        yield _from_values(prefix + key, values)


def _from_values(header: str, values: list[Any]) -> Column:
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and (dtype := _DTYPES.get(next(iter(types)))):
        series = pl.Series(values, dtype=dtype, strict=False)
        if series.null_count() == values.count(None):  # else an integer overflowed
            return _from_series(header, series)
    cells = [value if type(value) is list else [value] for value in values]
    kinds = {
        _KINDS.get(type(value), Kind.UNREADABLE)
        for value in chain.from_iterable(cells)
        if value not in (None, "")
    }
    if Kind.UNREADABLE in kinds:
        nested = [repr(c[0]) if {dict, list} & set(map(type, c)) else None for c in cells]
        return Column.of(header, pl.Series(nested, dtype=pl.String), Kind.UNREADABLE)
    texts = [SEVERAL.join(_text(value) for value in cell if value is not None) for cell in cells]
    kind = kinds.pop() if len(kinds) == 1 else Kind.UNDECLARED
    return Column.of(header, pl.Series(texts, dtype=pl.String), kind, list in types)


def _text(value: str | bool | int | float) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _from_series(header: str, series: pl.Series) -> Column:
    if isinstance(series.dtype, pl.Array):
        series = series.arr.to_list()
    dtype = series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
        shown = pl.select(pl.when(series.is_not_null()).then(pl.lit(str(series.dtype))))
        return Column.of(header, shown.to_series(), Kind.UNREADABLE)

    def as_text(values: pl.Expr) -> pl.Expr:
        # NaN is how pandas writes an empty cell.
        return (values.fill_nan(None) if dtype.is_float() else values).cast(pl.String)

    if isinstance(series.dtype, pl.List):
        cells = series.list.eval(as_text(pl.element())).list.join(SEVERAL)
    else:
        cells = pl.select(as_text(pl.lit(series))).to_series()
    kind = Kind.NUMBER if dtype.is_numeric() else Kind.BOOLEAN if dtype == pl.Boolean else Kind.TEXT
    return Column.of(header, cells, kind, series.dtype == pl.List)
