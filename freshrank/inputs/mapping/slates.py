"""From records that each hold a list of items, to a row for each item."""

import ast
import re
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from freshrank.config.mapping import Section
from freshrank.inputs.mapping.batch import Column, as_cells, as_list, taken
from freshrank.inputs.mapping.cells import read_ids
from freshrank.inputs.mapping.fields import Fault, Fields
from freshrank.inputs.mapping.values import MAX_BYTES, SEVERAL
from freshrank.messages import MAX_SLATE

_OTHER_MARKS = re.compile(r"[\[{(].*[\]})]|[^|]*[,;][^|]*", re.DOTALL)
_QUOTE, _NUMBERS_GAP = re.compile("['\"]"), r"(?<=[\d.])\s+(?=[-\d])"
MISFIT = object()  # stands for a list that has not one entry for each item


class Spread(NamedTuple):
    """A row for each listed item, and one for each record that has no list."""

    rows: pl.DataFrame  # the record's columns, and listed (its id, or null), rank and size
    features: list[Any] | None  # of entries such as {"item": "a", "features": {...}}


def spread(fields: Fields, section: Section, rows: pl.DataFrame, lists: Column) -> Spread:
    batch, paths = fields.batch, section.fields["items"]
    setting = section.name and f"{section.name}.items"

    def refuse(records: pl.Series, fix: str, cells: pl.Series | None = None) -> None:
        if len(records):
            shown = as_cells(taken(lists, records)) if cells is None else cells
            fields.faults.append(Fault(records, batch.header(paths[0]), shown, fix, setting))

    slates = list(map(entries_of, as_list(taken(lists, rows["record"]))))
    is_unread = pl.Series([slate is MISFIT for slate in slates], dtype=pl.Boolean)
    fix = f"separate the items with {SEVERAL} alone, or say how they are, as in 'items ~ [^,]+'"
    refuse(rows["record"].filter(is_unread), fix)
    sizes = np.array([len(slate) if isinstance(slate, list) else -1 for slate in slates], np.int64)
    refuse(rows["record"].filter(sizes > MAX_SLATE), f"keep to {MAX_SLATE} items")
    sizes[sizes > MAX_SLATE] = -1
    # Feedback on an empty list is none. An impression of one is left to be refused.
    counts = np.abs(sizes) if section.role == "feedback" else sizes.clip(1)
    entries = list(
        chain.from_iterable(
            slate if size > 0 else [None] * count
            for slate, size, count in zip(slates, sizes.tolist(), counts.tolist(), strict=True)
        )
    )
    features = None
    if dict in set(map(type, entries)):
        features = [one.get("features") if type(one) is dict else None for one in entries]
        entries = [one.get("item", one) if type(one) is dict else one for one in entries]

    owners = np.repeat(np.arange(len(counts)), counts)
    rows = rows[owners].with_columns(
        rank=np.arange(len(owners)) - (counts.cumsum() - counts)[owners], size=sizes.clip(0)[owners]
    )
    records, found = rows["record"], as_cells(entries, as_ids=True)
    ids = read_ids(batch.ids(batch.header(paths[0]), found, batch.origins[records]))
    for bad, fix in ids.faults:
        refuse(records.filter(bad), fix, as_cells(entries).filter(bad))
    refuse(records.filter(found.is_null() & (rows["size"] > 0)), "one of its ids is empty")
    lengths = np.bincount(owners, ids.values.str.len_bytes().fill_null(0).to_numpy())
    too_large = pl.Series(lengths[owners] > MAX_BYTES) & (rows["rank"] == 0)
    refuse(records.filter(too_large), f"keep to {MAX_BYTES:,} bytes")
    return Spread(rows.with_columns(listed=ids.values), features)


def each_items_own(column: Column, rows: pl.DataFrame) -> Column:
    """Of a value that is a list beside a slate, each row takes its own entry."""
    found = taken(column, rows["record"])
    if "size" not in rows.columns or isinstance(found, pl.Series):
        return found
    return list(map(_entry, found, rows["rank"].to_list(), rows["size"].to_list()))


def _entry(value: Any, rank: int, size: int) -> Any:
    if size and isinstance(value, dict):
        entries = {name: _entry(inner, rank, size) for name, inner in value.items()}
        return MISFIT if MISFIT in entries.values() else entries
    if size and isinstance(value, list):
        return value[rank] if len(value) == size else MISFIT
    return value


def entries_of(value: Any) -> Any:
    """A list, however it is written. None for an empty cell, and `MISFIT` for an unknown form."""
    if isinstance(value, str):
        if not _OTHER_MARKS.fullmatch(value := value.strip()):
            return value.split(SEVERAL) if value else None
        return MISFIT if (listed := printed_list(value)) is None else listed
    return value if value is None or isinstance(value, list) else [value]


def printed_list(text: str) -> list[Any] | None:
    """A list as JSON, pandas or numpy writes it in a cell."""
    if text.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            # numpy leaves the commas out, and Python would join or subtract such neighbours.
            gap = r"""(?<=[^\s,\[]['"])\s+(?=['"])""" if _QUOTE.search(text) else _NUMBERS_GAP
            found = ast.literal_eval(re.sub(gap, ",", text))
            return found if isinstance(found, list) else None
    return None
