"""Parquet files, and polars and pandas frames. pandas is never imported, nor is pyarrow."""

import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Any, Protocol

import msgspec
import numpy as np
import polars as pl

from freshrank.errors import FreshrankError
from freshrank.inputs.mapping.batch import Batch, LazyColumns
from freshrank.inputs.mapping.columns import Column, trimmed
from freshrank.schema.calls import to_plain

FRAME_ROWS = 1 << 18  # in a batch


class PandasFrame(Protocol):
    """As much of `pandas.DataFrame` as tells it from other things."""

    @property
    def iloc(self) -> Any: ...

    @property
    def columns(self) -> Any: ...


Source = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasFrame


def read_parquet(stream: IO[bytes], name: str) -> Iterator[Batch]:
    def collect(query: pl.LazyFrame) -> pl.DataFrame:
        try:
            return query.collect()
        except (pl.exceptions.PolarsError, pl.exceptions.PanicException, OSError) as error:
            raise FreshrankError(
                f"{name} is not valid Parquet ({error}); export it again"
            ) from error

    file = pl.scan_parquet(stream)
    size = collect(file.select(pl.len())).item()
    return _batches(size, 1, lambda start: _of_polars(file.slice(start, FRAME_ROWS), collect))


def read_frame(frame: Any, name: str) -> Iterator[Batch]:
    if isinstance(frame, pl.DataFrame | pl.LazyFrame):
        whole = frame.lazy().collect()
        parts = partial(_of_polars, collect=pl.LazyFrame.collect)
        return _batches(len(whole), 0, lambda start: parts(whole.slice(start, FRAME_ROWS).lazy()))
    if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
        raise FreshrankError(
            f"{name} must be a path, or a pandas or polars frame, not {type(frame).__name__}"
        )
    # As after `set_index("item")`. An index with no name only numbers the rows.
    if levels := [level for level in frame.index.names if level and level not in frame]:
        frame = frame.reset_index(levels)

    def columns(start: int) -> LazyColumns:
        part = frame.iloc[start : start + FRAME_ROWS]
        return ((str(label), partial(_of_pandas, column)) for label, column in part.items())

    return _batches(len(frame), 0, columns)


def _batches(size: int, first: int, columns: Callable[[int], LazyColumns]) -> Iterator[Batch]:
    for start in range(0, size or 1, FRAME_ROWS):
        origins = pl.int_range(start + first, min(start + FRAME_ROWS, size) + first, eager=True)
        yield Batch(columns(start), origins, is_caseless=True)


def _of_polars(rows: pl.LazyFrame, collect: Callable[[pl.LazyFrame], pl.DataFrame]) -> LazyColumns:
    """A struct's fields are columns of their own, such as `context.tab`."""

    def read(column: pl.Expr) -> Column:
        return _plain(collect(rows.select(column)).to_series())

    def leaves(name: str, column: pl.Expr, dtype: Any) -> LazyColumns:
        if not isinstance(dtype, pl.Struct):
            yield name, partial(read, column)
        for index, field in enumerate(getattr(dtype, "fields", ())):
            yield from leaves(f"{name}.{field.name}", column.struct[index], field.dtype)

    for index, (name, dtype) in enumerate(rows.collect_schema().items()):
        yield from leaves(name, pl.nth(index), dtype)


def _plain(cells: pl.Series) -> Column:
    dtype = cells.dtype
    if dtype in (pl.String, pl.Categorical, pl.Enum, pl.Null):
        return trimmed(cells.cast(pl.String))
    if dtype.is_integer() or dtype in (pl.Boolean, pl.Datetime, pl.Date):
        return cells
    return cells.fill_nan(None) if dtype.is_float() else cells.to_list()


def _of_pandas(column: Any) -> Column:
    if (dtype := column.dtype).kind == "M":
        in_utc = column if column.dt.tz is None else column.dt.tz_convert(None)
        return pl.Series(in_utc.to_numpy("datetime64[ms]"))
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return _plain(pl.Series(column.to_numpy()))
    if dtype.kind == "f":  # nullable, and its width tells whether it has been rounded
        return _plain(pl.Series(column.to_numpy(f"f{dtype.itemsize}", na_value=np.nan)))
    plain = msgspec.to_builtins(column.tolist(), enc_hook=_plain_or_nested)
    return [list(value) if type(value) is tuple else value for value in plain]


def _plain_or_nested(value: object) -> object:
    """What is no value is left out as any nested list is, and its column is named."""
    try:
        return to_plain(value)
    except TypeError:
        return [[type(value).__name__]]
