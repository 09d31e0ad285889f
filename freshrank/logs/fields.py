"""Ids, labels and positions, from a table's cells."""

import polars as pl

from freshrank.logs.table import SEVERAL, Kind, Table
from freshrank.messages import MAX_ID_LENGTH, MAX_POSITION

# What a spreadsheet leaves of a long number: 1.65081E+12.
ROUNDED_BY_SPREADSHEET = r"^\d[.,]\d+E\+\d\d$"

_WHOLE = r"^(-?\d+)[.,]0+$"
_LABELS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}


def read_ids(table: Table, name: str) -> pl.Series:
    column = table.column(name)
    ids = column.cells
    table.refuse(name, ids.is_null(), "give every row an id, or remove the row")
    table.refuse(name, ids.str.len_chars() > MAX_ID_LENGTH, f"keep to {MAX_ID_LENGTH} characters")
    table.refuse(
        name,
        ids.str.contains(ROUNDED_BY_SPREADSHEET),
        "a spreadsheet has rounded this id; export the column again, as text",
    )
    if column.lists:
        table.refuse(name, ids.str.contains(SEVERAL, literal=True), "give one id on each row")
    if column.kind in (Kind.NUMBER, Kind.BOOLEAN):
        # A float holds 15 digits exactly; a longer one may have been another id.
        exact = ids.str.contains(r"^-?(?:\d+|\d{1,15}\.0+)$")
        table.refuse(name, ~exact, "write ids as text or as integers")
        return _whole(ids)
    # pandas writes a column of integers this way once it has had a gap in it.
    return _whole(ids) if ids.str.contains(r"^(?:0|[1-9]\d{0,14})\.0$").all() else ids


def read_labels(table: Table, name: str) -> pl.Series:
    """True or false, and null for an empty cell."""
    cells = table.column(name).cells
    spellings = cells.drop_nulls().unique()
    meanings = (
        _whole(spellings)
        .str.to_lowercase()
        .replace_strict(_LABELS, default=None, return_dtype=pl.Boolean)
    )
    labels = cells.replace_strict(spellings, meanings, default=None, return_dtype=pl.Boolean)
    table.refuse(name, labels.is_null() & cells.is_not_null(), "write 1 or 0, or true or false")
    return labels


def read_positions(table: Table, name: str) -> pl.Series:
    """Positions from 0, and -1 for an empty cell."""
    cells = table.column(name).cells
    # Not `_whole`, which would read a grouped 1,000 as 1.
    positions = cells.str.replace(r"[.,]00?$", "").cast(pl.Int32, strict=False)
    table.refuse(
        name,
        cells.is_not_null() & ~positions.is_between(0, MAX_POSITION).fill_null(False),
        f"write a whole number from 0 to {MAX_POSITION}, or leave the cell empty",
    )
    return positions.fill_null(-1)


def _whole(cells: pl.Series) -> pl.Series:
    return cells.str.replace(_WHOLE, "$1")
