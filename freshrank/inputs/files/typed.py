"""Parquet and JSON Lines, whose values have types.

Values become text, as in CSV, so that one set of rules reads every format; `Kind` keeps the type.
A value's text never depends on its neighbours, so it does not matter where the chunks are cut.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, repeat
from pathlib import Path
from typing import Any

import msgspec
import polars as pl

from freshrank.errors import FreshrankError
from freshrank.inputs.files.table import (
    MAX_DIGITS,
    OF_ENTRIES,
    OWN_BAR,
    SEVERAL,
    Kind,
    Piece,
    Table,
    TableBuilder,
    Wanted,
    quoted,
)
from freshrank.inputs.files.text import Text, lines_of

PARQUET_ROWS = 1 << 17  # in a chunk

_KINDS = {str: Kind.TEXT, int: Kind.NUMBER, float: Kind.NUMBER, bool: Kind.BOOLEAN}
_DTYPES = {str: pl.String, int: pl.Int64, bool: pl.Boolean}
_EXACT_BELOW: dict[object, int] = {pl.Float16(): 2**11, pl.Float32(): 2**24}  # whole numbers
_UNUSED = Piece(pl.Series([], dtype=pl.String))


def read_parquet(path: Path, source: Path, wanted: Wanted) -> Table:
    """`source` is `path`, or a plain copy of it."""
    builder = TableBuilder(path, wanted)
    try:
        file = pl.scan_parquet(source.absolute(), glob=False, hive_partitioning=False)
        for start in range(0, file.select(pl.len()).collect().item() or 1, PARQUET_ROWS):
            frame = file.slice(start, PARQUET_ROWS).collect()
            row_numbers = pl.int_range(start + 1, start + frame.height + 1, eager=True)
            builder.add(series_pieces(frame, wanted), row_numbers, str(path))
    except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
        raise FreshrankError(f"{path} is not valid Parquet ({error}); export it again") from error
    return replace(builder.build(), unit="row")


def read_json_lines(text: Text, wanted: Wanted) -> Table:
    # Polars' own reader would coerce or refuse a column whose values differ in type.
    builder, decoder = TableBuilder(text.path, wanted), msgspec.json.Decoder(dict[str, Any])
    for first, block in text.blocks():
        lines = lines_of(block)
        lines = lines.str.strip_chars().str.strip_prefix("\ufeff")  # as in files that were joined
        filled = lines != ""
        lines, row_numbers = lines.filter(filled), filled.arg_true().cast(pl.Int64) + first
        records: list[dict[str, Any]] = []
        try:
            records.extend(map(decoder.decode, lines))
        except (msgspec.DecodeError, RecursionError) as error:
            row, fix = len(records), "write one whole JSON object on each line"
            if re.search(r"[:,\[] ?(?:NaN|-?Infinity)\b", lines[row]):  # as Python writes them
                fix = "JSON has no NaN or Infinity, so write null"
            raise FreshrankError(
                f"{text.path}, line {row_numbers[row]}: cannot read {quoted(lines[row])} "
                f"({error}); {fix}"
            ) from error
        builder.add(json_pieces(records, wanted), row_numbers, str(text.path))
    return builder.build()


def series_pieces(
    columns: Iterable[pl.Series], wanted: Wanted, prefix: str = ""
) -> Iterator[tuple[str, Piece]]:
    for series in columns:
        header = prefix + series.name
        name = header.strip().lower()
        if series.dtype == pl.Struct and name in wanted.nested:
            yield from series_pieces(series.struct.unnest(), wanted, f"{header}.")
        elif name == wanted.slate and getattr(series.dtype, "inner", None) == pl.Struct:
            yield from json_pieces(series.to_frame().to_dicts(), wanted, prefix)
        elif wanted.needs(name):
            yield header, _from_series(series, name == wanted.slate)
        else:
            yield header, _UNUSED


def json_pieces(
    records: list[dict[str, Any]], wanted: Wanted, prefix: str = ""
) -> Iterator[tuple[str, Piece]]:
    for key in dict.fromkeys(chain.from_iterable(records)):
        header = prefix + key
        name, values = header.strip().lower(), list(map(dict.get, records, repeat(key)))
        if name in wanted.nested:
            objects = [value if type(value) is dict else {} for value in values]
            yield from json_pieces(objects, wanted, f"{header}.")
            values = [None if type(value) is dict else value for value in values]
            if not any(values):
                continue
        if name == wanted.slate and any(map(_has_entries, values)):
            slates = [own if type(own) is list else () for own in values]
            features = [[_features(entry) for entry in own] for own in slates]
            yield header + OF_ENTRIES, _from_values(features, is_slate=True)
            values = [list(map(_id, own)) if type(own) is list else own for own in values]
        yield header, _from_values(values, name == wanted.slate) if wanted.needs(name) else _UNUSED


def _has_entries(slate: object) -> bool:
    return type(slate) is list and dict in map(type, slate)


def _id(entry: object) -> object:
    """An object that has no `item` stays, to be refused."""
    return entry.get("item", entry) if type(entry) is dict else entry


def _features(entry: object) -> str | None:
    own = entry.get("features") if type(entry) is dict else None
    return None if own is None else msgspec.json.encode(own, enc_hook=str).decode()


def _from_values(values: list[Any], is_slate: bool) -> Piece:
    types = set(map(type, values)) - {type(None)}
    if len(types) == 1 and (dtype := _DTYPES.get(next(iter(types)))):
        series = pl.Series(values, dtype=dtype, strict=False)
        if series.null_count() == values.count(None):  # else an integer overflowed
            piece = _from_series(series, is_slate)
            return Piece(piece.cells) if types == {str} and not any(values) else piece
    cells = [value if type(value) is list else [value] for value in values]
    if types == {list} and not is_slate and _are_fractions(values):  # vectors, which are many
        texts = [own and msgspec.json.encode(own).decode()[1:-1] for own in values]
        listed = pl.Series([text or None for text in texts], dtype=pl.String)
        listed = listed.str.replace_all(",", SEVERAL, literal=True)
        return Piece.of(listed, [Kind.NUMBER], True)
    kinds = {
        _KINDS.get(type(value), Kind.UNREADABLE)
        for value in chain.from_iterable(cells)
        if value not in (None, "")
    }
    if Kind.UNREADABLE in kinds:
        nested = [repr(c[0]) if {dict, list} & set(map(type, c)) else None for c in cells]
        return Piece.of(pl.Series(nested, dtype=pl.String), [Kind.UNREADABLE])
    texts = [
        SEVERAL.join("" if one is None else _text(one).replace(SEVERAL, OWN_BAR) for one in value)
        if is_slate and type(value) is list
        else SEVERAL.join(_text(one) for one in cell if one is not None)
        for value, cell in zip(values, cells, strict=True)
    ]
    return Piece.of(pl.Series(texts, dtype=pl.String), kinds, list in types)


def _are_fractions(lists: list[Any]) -> bool:
    return set(map(type, chain.from_iterable(filter(None, lists)))) == {float}


def _text(value: str | bool | int | float) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()


def _from_series(series: pl.Series, is_slate: bool) -> Piece:
    if series.dtype.is_integer() and _are_plain(series):
        return Piece(series, frozenset([Kind.NUMBER]))
    if isinstance(series.dtype, pl.Array):
        series = series.arr.to_list()
    dtype = series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    if dtype.is_nested() or dtype in (pl.Binary, pl.Duration, pl.Object):
        shown = pl.select(pl.when(series.is_not_null()).then(pl.lit(str(series.dtype))))
        return Piece.of(shown.to_series(), [Kind.UNREADABLE])

    def as_text(values: pl.Expr) -> pl.Expr:
        # NaN is how pandas writes an empty cell.
        return (values.fill_nan(None) if dtype.is_float() else values).cast(pl.String)

    if isinstance(series.dtype, pl.List):
        parts = as_text(pl.element())
        if is_slate:
            parts = parts.str.replace_all(SEVERAL, OWN_BAR, literal=True).fill_null("")
        cells = series.list.eval(parts).list.join(SEVERAL)
    else:
        cells = pl.select(as_text(pl.lit(series))).to_series()
    kind = Kind.NUMBER if dtype.is_numeric() else Kind.BOOLEAN if dtype == pl.Boolean else Kind.TEXT
    return Piece.of(cells, [kind], series.dtype == pl.List)._replace(rounded=_is_rounded(series))


def _is_rounded(series: pl.Series) -> bool:
    is_list = isinstance(series.dtype, pl.List)
    limit = _EXACT_BELOW.get(
        series.dtype.inner if isinstance(series.dtype, pl.List) else series.dtype
    )
    if limit is None:
        return False
    sizes = (series.list.explode() if is_list else series).fill_nan(None).abs()
    return bool((sizes >= limit).any())


def _are_plain(numbers: pl.Series) -> bool:
    within = numbers.cast(pl.Int64, strict=False).is_between(0, 10**MAX_DIGITS, closed="left")
    return bool(within.fill_null(False).all())
