"""Flat logs: a row for each impression, with its labels."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from freshrank.errors import FreshrankError
from freshrank.logs.fields import read_ids, read_labels, read_positions
from freshrank.logs.files import read_table
from freshrank.logs.table import Table
from freshrank.logs.times import read_times
from freshrank.logs.values import read_values
from freshrank.messages import Attributes

_REQUIRED = ("user", "item", "ts", "click")
_FIELDS = (*_REQUIRED, "dislike", "position")
_PREFIX = "context."


@dataclass(frozen=True)
class FlatLog:
    """A log in the input's order, which need not be the order of time.

    `rows` has user and item (String), ts (Int64, epoch milliseconds), click and dislike
    (Boolean), position (Int32, -1 where absent) and context (UInt32, an index into `contexts`).
    `contexts` are distinct; a log without any has the one empty context. `unused` lists the
    file's other columns. `digest` identifies the rows, however the file was saved.
    """

    rows: pl.DataFrame
    contexts: list[Attributes]
    unused: list[str]
    digest: str


def read_log(path: Path, context: Sequence[str] = ()) -> FlatLog:
    """Read a flat log; `context` names columns to use beside those called `context.*`."""
    table = read_table(path, "user")
    for name in _REQUIRED:  # a missing column is better news than a bad cell in another
        table.column(name)
    if table.places.is_empty():
        raise FreshrankError(f"{path} has no rows; give a log with a row for each impression")
    names = _context_columns(table, context)
    contexts, indices = _read_contexts(table, names)
    clicks = read_labels(table, "click")
    table.refuse("click", clicks.is_null(), "write 1 or 0, or true or false")
    dislikes = read_labels(table, "dislike") if "dislike" in table.columns else None
    positions = read_positions(table, "position") if "position" in table.columns else -1
    rows = pl.select(
        user=read_ids(table, "user"),
        item=read_ids(table, "item"),
        ts=read_times(table, "ts"),
        click=clicks,
        dislike=pl.lit(dislikes, pl.Boolean).fill_null(False),
        position=pl.lit(positions, pl.Int32),
        context=indices,
    )
    used = {*_FIELDS, *names.values()}
    unused = [column.header for name, column in table.columns.items() if name not in used]
    return FlatLog(rows, contexts, unused, _digest(rows, contexts))


def _context_columns(table: Table, asked: Sequence[str]) -> dict[str, str]:
    """The column that holds each context attribute."""
    names = {n.removeprefix(_PREFIX): n for n in table.columns if n.startswith(_PREFIX)}
    for name in (name.strip().lower() for name in asked):
        if name in _FIELDS:
            raise FreshrankError(
                f"{name!r} is one of the log's own fields and cannot be context; name other columns"
            )
        if name in names and name not in table.columns:
            continue
        table.column(name)
        if names.setdefault(name.removeprefix(_PREFIX), name) != name:
            raise FreshrankError(
                f"{table.path}: {name!r} and {names[name]!r} are the same context; rename one"
            )
    return dict(sorted(names.items()))


def _read_contexts(table: Table, names: dict[str, str]) -> tuple[list[Attributes], pl.Series]:
    """The distinct contexts in order of first use, and each row's index into them."""
    if not names:
        return [{}], pl.zeros(len(table.places), pl.UInt32, eager=True)
    cells = pl.DataFrame(
        {str(n): table.column(name).cells for n, name in enumerate(names.values())}
    )
    first_row = pl.col("row").first().over(cells.columns)
    firsts = cells.with_row_index("row").select(first_row).to_series()
    rows = firsts.unique().sort()
    # Cells that differ, such as 1 and 1.0, can still be one context.
    seen: dict[str, tuple[int, Attributes]] = {}
    indices = [
        seen.setdefault(repr(values), (len(seen), values))[0]
        for values in read_values(table, names, rows)
    ]
    contexts = [values for _, values in seen.values()]
    return contexts, firsts.replace_strict(rows, pl.Series(indices), return_dtype=pl.UInt32)


def _digest(rows: pl.DataFrame, contexts: list[Attributes]) -> str:
    """Event ids derive from this, so the bytes hashed are ours and not a library's layout.

    Changing them would make a log that is sent again count twice.
    """
    digest = hashlib.sha256(json.dumps([rows.height, contexts], sort_keys=True).encode())
    for name in ("user", "item"):
        digest.update(rows[name].str.len_bytes().to_numpy().astype("<u4").tobytes())
        digest.update(rows[name].str.join("").item().encode())
    for name in ("ts", "click", "dislike", "position", "context"):
        digest.update(rows[name].to_numpy().astype("<i8").tobytes())
    return digest.hexdigest()[:16]
