"""From records that each hold a list of items, to a row for each item."""

import ast
import re
from contextlib import suppress
from itertools import chain
from typing import Any

import numpy as np
import polars as pl

from freshrank.config.mapping import Section
from freshrank.inputs.mapping.columns import as_cells, as_list, encoded, opened, taken
from freshrank.inputs.mapping.fields import Fields
from freshrank.inputs.mapping.flattening import MAX_BYTES, SEVERAL
from freshrank.messages import MAX_SLATE

_OTHER_MARKS = re.compile(r"[\[{(].*[\]})]|[^|]*[,;][^|]*", re.DOTALL)
_BETWEEN_TEXTS, _BETWEEN_NUMBERS = r"""(?<=[^\s,\[]['"])\s+(?=['"])""", r"(?<=[\d.])\s+(?=[-\d])"
MISFIT = object()  # stands for what should be a list with an entry for each item, and is not


def spread(
    fields: Fields, section: Section, rows: pl.DataFrame
) -> tuple[pl.DataFrame, list[Any] | None]:
    """A row for each listed item, with its rank and its list's size. A record with no list keeps
    its one row. Then the features of entries such as {"item": "a", "features": {...}}, if any."""
    batch, paths = fields.batch, section.fields.get("items", ())
    if (lists := batch.find(paths)) is None:
        return rows, None

    def refuse(bad: Any, fix: str, found: pl.Series | None = None) -> None:
        fields.refuse(rows["record"].filter(bad), paths, fix, section.setting("items"), found)

    slates = list(map(entries_of, as_list(taken(lists, rows["record"]))))
    fix = f"separate the items with {SEVERAL} alone, or say how they are, as in 'items ~ [^,]+'"
    refuse([slate is MISFIT for slate in slates], fix)
    sizes = np.array([len(slate) if isinstance(slate, list) else -1 for slate in slates], np.int64)
    refuse(sizes > MAX_SLATE, f"keep to {MAX_SLATE} items")
    sizes[sizes > MAX_SLATE] = -1
    # Feedback on an empty list is none. An impression of one is left to be refused.
    counts = np.abs(sizes) if section.role == "feedback" else sizes.clip(1)
    each = zip(slates, sizes.tolist(), counts.tolist(), strict=True)
    entries = list(chain.from_iterable(x if size > 0 else [None] * n for x, size, n in each))
    features = None
    if dict in set(map(type, entries)):
        features = [one.get("features") if type(one) is dict else None for one in entries]
        entries = [one.get("item", one) if type(one) is dict else one for one in entries]

    owners = np.repeat(np.arange(len(counts)), counts)
    ranks = np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
    rows = rows[owners].with_columns(rank=ranks, size=sizes.clip(0)[owners])
    ids, faults = fields.read_ids(paths, entries, batch.origins[rows["record"]])
    for bad, fix in faults:
        refuse(bad, fix, as_cells(entries).filter(bad))
    refuse(ids.is_null() & (rows["size"] > 0), "one of its ids is empty")
    lengths = np.bincount(owners, ids.str.len_bytes().fill_null(0).to_numpy())
    refuse((lengths[owners] > MAX_BYTES) & (ranks == 0), f"keep to {MAX_BYTES:,} bytes")
    item = ids.fill_null(rows["item"]) if "item" in rows.columns else ids
    return rows.with_columns(item=item), features


def entries_of(value: Any) -> Any:
    """A list, however it is written. None for an empty cell, and `MISFIT` for an unknown form."""
    if isinstance(value, str):
        if not _OTHER_MARKS.fullmatch(value := value.strip()):
            return value.split(SEVERAL) if value else None
        return MISFIT if (listed := printed_list(value)) is None else listed
    return value if value is None or isinstance(value, list) else [value]


def entry_of(value: Any, rank: int, size: int, depth: int = 8) -> Any:
    """One item's part of what stands beside its slate. Only a list has parts."""
    if size and depth and isinstance(value, dict):
        entries = {name: entry_of(inner, rank, size, depth - 1) for name, inner in value.items()}
        return MISFIT if MISFIT in entries.values() else entries
    if size and isinstance(value, list):
        return value[rank] if len(value) == size else MISFIT
    return value


def printed_list(text: str) -> list[Any] | None:
    """A list as JSON, pandas or numpy writes it in a cell."""
    if not isinstance(found := opened(text), list) and text.startswith("["):
        # numpy leaves the commas out, and Python would join or subtract such neighbours.
        gap = _BETWEEN_TEXTS if "'" in text or '"' in text else _BETWEEN_NUMBERS
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            found = opened(encoded(ast.literal_eval(re.sub(gap, ",", text))))
    return found if isinstance(found, list) else None
