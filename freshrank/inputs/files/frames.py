"""pandas and polars data frames, which are read by the rules for a Parquet file.

pandas is never imported, and its columns are taken without pyarrow.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Protocol

import msgspec
import numpy as np
import polars as pl

from freshrank.errors import FreshrankError
from freshrank.inputs.files.table import Piece, Table, TableBuilder, Wanted
from freshrank.inputs.files.typed import PARQUET_ROWS, json_pieces, series_pieces
from freshrank.schema.calls import to_plain


class PandasFrame(Protocol):
    """As much of `pandas.DataFrame` as tells it from other things."""

    @property
    def iloc(self) -> Any: ...

    @property
    def columns(self) -> Any: ...


Frame = pl.DataFrame | pl.LazyFrame | PandasFrame
Source = str | os.PathLike[str] | Frame


def read_frame(frame: Any, name: str, wanted: Wanted) -> Table:
    """`name` stands for it in messages, which count its rows from 0."""
    if isinstance(frame, pl.LazyFrame):
        frame = frame.collect()
    is_polars = isinstance(frame, pl.DataFrame)
    if not is_polars:
        if not (hasattr(frame, "iloc") and hasattr(frame, "columns")):
            raise FreshrankError(
                f"{name} must be a path, or a pandas or polars frame, not {type(frame).__name__}"
            )
        # As after `set_index("item")`. An index with no name only numbers the rows.
        if levels := [level for level in frame.index.names if level and level not in frame]:
            frame = frame.reset_index(levels)
    builder = TableBuilder(name, wanted)
    for start in range(0, len(frame) or 1, PARQUET_ROWS):
        rows = slice(start, min(start + PARQUET_ROWS, len(frame)))
        pieces = (
            series_pieces(frame[rows], wanted) if is_polars else _pieces(frame.iloc[rows], wanted)
        )
        builder.add(pieces, pl.int_range(rows.start, rows.stop, eager=True), name)
    return replace(builder.build(), unit="row")


def _pieces(frame: Any, wanted: Wanted) -> Iterator[tuple[str, Piece]]:
    for label, column in frame.items():
        header, dtype = str(label), column.dtype
        if dtype.kind == "M":
            in_utc = column if column.dt.tz is None else column.dt.tz_convert(None)
            yield from series_pieces([pl.Series(header, in_utc.to_numpy("datetime64[ms]"))], wanted)
        elif isinstance(dtype, np.dtype) and dtype.kind in "biufm":
            numbers = column.to_numpy("timedelta64[ms]" if dtype.kind == "m" else None)
            yield from series_pieces([pl.Series(header, numbers)], wanted)
        elif dtype.kind == "f":  # nullable, and its width tells whether it has been rounded
            numbers = column.to_numpy(f"f{dtype.itemsize}", na_value=np.nan)
            yield from series_pieces([pl.Series(header, numbers)], wanted)
        elif column.empty or not _is_wanted(header.strip().lower(), wanted):
            yield header, Piece(pl.repeat(None, len(column), dtype=pl.String, eager=True))
        else:
            values = column.astype(object).where(column.notna(), None).tolist()
            plain = msgspec.to_builtins(values, enc_hook=_plain_or_unreadable, str_keys=True)
            listed = (list(value) if type(value) is tuple else value for value in plain)
            yield from json_pieces([{header: value} for value in listed], wanted)


def _is_wanted(name: str, wanted: Wanted) -> bool:
    return name in wanted.nested or wanted.needs(name)


def _plain_or_unreadable(value: object) -> object:
    """The reader refuses an object, and names its cell."""
    try:
        return to_plain(value)
    except TypeError:
        return {"type": type(value).__name__}
