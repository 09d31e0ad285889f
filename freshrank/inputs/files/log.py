"""What flat logs and event logs share: checked columns, contexts, and a digest."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl

from freshrank.inputs.files.fields import constant
from freshrank.inputs.files.spill import Cells, Spill
from freshrank.inputs.files.table import Table
from freshrank.inputs.files.values import read_fields
from freshrank.messages import Attributes
from freshrank.schema.attribute_columns import as_dicts
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.heads import BUILT_IN, Heads

_IDS = ("user", "item")
FEEDBACK = "feedback."  # begins the name of a flat log's column for a declared kind


class Counts(NamedTuple):
    """A log's impressions, clicks and dislikes."""

    shown: int  # items, each of a slate's counted
    clicks: int
    dislikes: int


@dataclass(frozen=True)
class Log(ABC):
    """A log in the input's order, which need not be the order of time.

    Among `columns` are user and item (String), ts (Int64, epoch milliseconds), position (Int32,
    -1 where absent) and context (UInt32, an index into `contexts`). `contexts` are distinct; a log
    without any has the one empty context. `unused` lists the file's other columns. If any shown
    item has features of its own, they are in the column features (String), as JSON.

    Ids that are all whole numbers are Int64 in `columns` and `events`, and text everywhere else.
    """

    columns: dict[str, Cells]
    contexts: list[Attributes]
    unused: list[str]
    heads: Heads = BUILT_IN
    declared: Declared = UNDECLARED

    @property
    @abstractmethod
    def counts(self) -> Counts: ...

    @property
    @abstractmethod
    def actions(self) -> dict[str, int]:
        """How many events there are of each declared kind, and under "undo" of those, if any."""

    @abstractmethod
    def events(self, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
        """Chunks with the columns above, kind, and row, which numbers the shown items.

        If there are `actions`, they also have head (Int32), value (Float64) and undo (Boolean), as
        in `schema.events.EVENT`.
        """

    @property
    def size(self) -> int:
        """How many events it stands for."""
        return sum(self.counts) + sum(self.actions.values())

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The whole log in memory. `chunks` serves for a log of any size."""
        return pl.concat(self.chunks())

    @property
    def shown(self) -> pl.DataFrame:
        """Those of `rows` that are a shown item."""
        return self.rows

    def chunks(self) -> Iterator[pl.DataFrame]:
        return map(with_text_ids, self.compact_chunks())

    def compact_chunks(self) -> Iterator[pl.DataFrame]:
        for chunk in zip(*self.columns.values(), strict=True):
            yield pl.DataFrame(dict(zip(self.columns, chunk, strict=True)))

    def timing(self) -> Self:
        """With only the columns that tell when its events happen."""
        names = self.columns.keys() & {"ts", "kind", "click", "dislike"}
        names |= {name for name in self.columns if name.startswith(FEEDBACK)}
        return replace(self, columns={name: self.columns[name] for name in names})

    @cached_property
    def span(self) -> tuple[int, int]:
        """The earliest and the latest time of a row."""
        times = [chunk.to_numpy() for chunk in self.columns["ts"].map(_extremes) if len(chunk)]
        return int(min(map(min, times))), int(max(map(max, times)))

    @cached_property
    def digest(self) -> str:
        """Identifies the rows, however the file was saved.

        Event ids derive from this, so the bytes hashed are ours and not a library's layout.
        Changing them would make a log that is sent again count twice.
        """
        height = sum(map(len, self.columns["ts"]))
        digest = hashlib.sha256(json.dumps([height, self.contexts], sort_keys=True).encode())
        for name, compact in self.columns.items():
            # So a kind that is declared later can be sent alone, and features make no row new.
            if name.startswith(FEEDBACK) or name == "features":
                continue
            cells = compact.cast(pl.String()) if name in _IDS else compact
            if (dtype := next(iter(cells)).dtype) != pl.String:
                for chunk in cells:
                    numbers = chunk.to_numpy().astype("<f8" if dtype.is_float() else "<i8")
                    digest.update(numbers.tobytes())
                continue
            for chunk in cells:
                digest.update(chunk.str.len_bytes().fill_null(0).to_numpy().astype("<u4").tobytes())
            for chunk in cells:
                digest.update(chunk.str.join("").item().encode())
        return digest.hexdigest()[:16]


def with_text_ids(rows: pl.DataFrame) -> pl.DataFrame:
    return rows.with_columns(pl.col(_IDS).cast(pl.String))


def kept(columns: dict[str, Cells]) -> dict[str, Cells]:
    """In a spill of their own, so that the file's text can go."""
    spill = Spill()
    return {name: cells.kept(spill) for name, cells in columns.items()}


def unused_columns(table: Table, used: Iterable[str]) -> list[str]:
    names = set(used)
    return [column.header for name, column in table.columns.items() if name not in names]


def read_contexts(
    table: Table, names: dict[str, str], declared: Declared
) -> tuple[list[Attributes], Cells]:
    """The distinct contexts in order of first use, and each row's index into them."""
    if not names:
        return [{}], constant(table, 0, pl.UInt32())
    first, *others = (table.column(name).compact for name in names.values())
    keys = list(map(str, range(len(names))))

    def frame(*chunk: pl.Series) -> pl.DataFrame:
        return pl.DataFrame(dict(zip(keys, chunk, strict=True)))

    parts, start = [], 0
    for chunk in zip(first, *others, strict=True):
        rows = pl.int_range(start, start + len(chunk[0]), dtype=pl.Int64)
        parts.append(_firsts(frame(*chunk).with_columns(row=rows), keys))
        start += len(chunk[0])
        if len(parts) == 16:
            parts = [_firsts(pl.concat(parts), keys)]
    distinct = _firsts(pl.concat(parts), keys)

    # Cells that differ, such as 1 and 1.0, can still be one context.
    seen: dict[str, tuple[int, Attributes]] = {}
    fields = read_fields(table, names, distinct["row"], declared)
    indices = [
        seen.setdefault(repr(values), (len(seen), values))[0]
        for values in as_dicts(fields, np.arange(len(distinct)))
    ]
    distinct = distinct.with_columns(row=pl.Series(indices, dtype=pl.UInt32))

    def look_up(*chunk: pl.Series) -> pl.Series:
        found = frame(*chunk).join(distinct, keys, "left", nulls_equal=True, maintain_order="left")
        return found["row"]

    return [values for _, values in seen.values()], first.map(look_up, *others)


def _firsts(frame: pl.DataFrame, keys: list[str]) -> pl.DataFrame:
    return frame.unique(keys, keep="first", maintain_order=True)


def _extremes(times: pl.Series) -> pl.Series:
    return pl.Series([times.min(), times.max()], dtype=pl.Int64).drop_nulls()
