"""Ids, labels, amounts and positions, from a table's cells."""

import re
from functools import partial

import polars as pl

from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import SEVERAL, Kind, Table, quoted
from freshrank.kernels.columns import Array
from freshrank.messages import MAX_ID_LENGTH, MAX_POSITION
from freshrank.schema.decoding import MAX_VALUE
from freshrank.schema.features import NO_POSITION

# What a spreadsheet leaves of a long number: 1.65081E+12.
ROUNDED_BY_SPREADSHEET = r"^\d[.,]\d+E\+\d\d$"
LABEL_FORMS = "write 1 or 0, or true or false"

_WHOLE = r"^(-?\d+)[.,]0+$"
_GROUPED_ID = r"^[1-9][0-9]{{0,2}}(?:[,'\u00a0\u202f{marks}][0-9]{{3}})+$"
_GROUPED = r"^[1-9][0-9]{0,2}[.,][0-9]{3}$"
_GAP = r"(?i)^(?:#?n/?a|<na>|nan|null|none)$"
_TOTALS = r"(?:Grand [Tt]otal|Totals?|TOTALS?):?"
_LABELS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}


def read_ids(table: Table, name: str, *, optional: bool = False) -> Cells:
    column = table.column(name)
    ids = column.cells
    if column.integers:
        return ids
    table.refuse_rounded(name)
    if not ids.map(partial(_are_usual, optional=optional)).all():  # one pass, in place of three
        if not optional:
            table.refuse(name, ids.empty(), "give every row an id, or remove the row")
        too_long = ids.map(lambda cells: cells.str.len_chars() > MAX_ID_LENGTH)
        table.refuse(name, too_long, f"keep to {MAX_ID_LENGTH} characters")
        table.refuse(
            name,
            ids.matches(ROUNDED_BY_SPREADSHEET),
            "a spreadsheet has rounded this id; export the column again, as text",
        )
    grouped = _GROUPED_ID.format(marks="." if table.decimal_comma else "")
    if column.kind is Kind.UNDECLARED and ids.matches(f"^[0-9]+$|{grouped}").all():
        table.refuse(
            name,
            ids.matches(grouped),
            "a spreadsheet has grouped this id's digits; export the column again, as text",
        )
    if column.lists:
        table.refuse(name, ids.matches(f"[{SEVERAL}]"), "give one id on each row")
    if column.kind in (Kind.NUMBER, Kind.BOOLEAN):
        # A float holds 15 digits exactly; a longer one may have been another id.
        exact = ids.matches(r"^-?(?:\d+|\d{1,15}\.0+)$")
        table.refuse(name, exact.map(pl.Series.not_), "write ids as text or as integers")
        return ids.map(_whole)
    # pandas writes a column of integers this way once it has had a gap in it.
    return ids.map(_whole) if ids.matches(r"^(?:0|[1-9]\d{0,14})\.0$").all() else ids


def read_compact_ids(table: Table, name: str) -> Cells:
    """As Int64 if the digits say all that the text does."""
    return table.column(name).integers or read_ids(table, name)


def refuse_totals(table: Table, name: str) -> None:
    """A spreadsheet's sums would otherwise become an item or a user, or a puzzling error."""
    column, last = table.columns[name], table.height - 1
    if last < 0 or column.integers:
        return
    if re.fullmatch(_TOTALS, cell := column.cells.gather(pl.Series([last]))[0] or ""):
        table.fail(last, f"{column.header} is {quoted(cell)}; remove the row of totals")


def read_labels(table: Table, name: str, fix: str = LABEL_FORMS) -> Cells:
    """True or false, and null for an empty cell."""
    if numbers := table.column(name).integers:
        table.refuse(name, numbers.map(lambda own: own > 1), fix)
        return numbers.cast(pl.Boolean())
    cells = table.column(name).cells
    labels = cells.map(_labels).kept(table.spill)
    table.refuse(name, labels.map(_is_unread, cells), fix)
    return labels


def read_feedback(table: Table, name: str, *, numeric: bool) -> Cells:
    """A declared kind's cells, as Boolean or Float64. They are null where they are empty or NA."""
    column = table.column(name)
    if not column.integers:
        is_gap = column.cells.matches(_GAP).map(lambda own: own.fill_null(False))
        table = table.with_cells(
            name, column.cells.map(lambda own, gap: own.set(gap, None), is_gap)
        )
    if numeric:
        return _read_amounts(table, name)
    return read_labels(table, name, f"{LABEL_FORMS}; for a number, declare it with value = true")


def _read_amounts(table: Table, name: str) -> Cells:
    column = table.column(name)
    if column.integers:
        return column.integers.cast(pl.Float64())
    cells = column.cells.map(in_ascii)
    if table.decimal_comma:
        # 8,100 could be either. Beside 0,5 or 12,25 its comma is a decimal one, and so for a point.
        decimal = cells.map(lambda own: own.set(own.str.contains(_GROUPED).fill_null(False), None))
        for mark in (mark for mark in ".," if not decimal.matches(f"[{mark}]").sum()):
            table.refuse(
                name,
                cells.matches(rf"^[1-9][0-9]{{0,2}}[{mark}][0-9]{{3}}$"),
                "that mark may group thousands; write whole numbers without it, or save the file "
                "with commas between its columns",
            )
        cells = cells.map(lambda own: own.str.replace(",", ".", literal=True))
    amounts = cells.map(lambda own: own.cast(pl.Float64, strict=False)).kept(table.spill)
    is_fit = amounts.map(lambda own: own.is_between(0, MAX_VALUE).fill_null(False))
    table.refuse(
        name,
        is_fit.map(lambda fit, own: ~fit & own.is_not_null(), cells),
        "write a number, 0 or more, with no unit and no grouping, as 8100.5; or leave it empty",
    )
    return amounts


def read_ratings(table: Table, name: str) -> Cells:
    cells = table.column(name).cells
    ratings = cells.map(lambda c: c.str.replace(",", ".").cast(pl.Float32, strict=False))
    outside = ratings.map(lambda stars: ~stars.is_between(0.5, 5).fill_null(False))
    table.refuse(name, outside, "write a rating from 0.5 to 5")
    return ratings


def read_positions(table: Table, name: str | None) -> Cells:
    """Positions from 0, and -1 for an empty cell or where there is no such column."""
    if name is None:
        return constant(table, NO_POSITION, pl.Int32())
    cells = table.column(name).compact
    positions = cells.map(_positions).kept(table.spill)
    table.refuse(
        name,
        positions.map(_is_unread, cells),
        f"write a whole number from 0 to {MAX_POSITION}, or leave the cell empty",
    )
    return positions.map(lambda numbers: numbers.fill_null(NO_POSITION))


def in_ascii(cells: pl.Series) -> pl.Series:
    """Full-width digits and the typographic minus, as a number parser knows them."""
    if (cells.str.len_bytes() == cells.str.len_chars()).all():
        return cells
    return cells.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)


def keys_of_cells(cells: pl.Series) -> Array:
    """A 64-bit number that tells each cell from the different ones, in this process alone."""
    return cells.to_numpy() if cells.dtype == pl.Int64 else cells.hash().to_numpy().view("<i8")


def constant(table: Table, value: int | None, dtype: pl.DataType) -> Cells:
    return table.row_numbers.map(
        lambda row_numbers: pl.repeat(value, len(row_numbers), dtype=dtype, eager=True)
    )


def _are_usual(ids: pl.Series, optional: bool) -> pl.Series:
    usual = (ids.str.len_bytes() <= MAX_ID_LENGTH) & ~ids.str.contains("+", literal=True)
    return usual.fill_null(optional)


def _labels(cells: pl.Series) -> pl.Series:
    spellings = cells.drop_nulls().unique()
    meanings = (
        _whole(spellings)
        .str.to_lowercase()
        .replace_strict(_LABELS, default=None, return_dtype=pl.Boolean)
    )
    return cells.replace_strict(spellings, meanings, default=None, return_dtype=pl.Boolean)


def _positions(cells: pl.Series) -> pl.Series:
    if cells.dtype == pl.String:  # not `_whole`, which would read a grouped 1,000 as 1
        cells = cells.str.replace(r"[.,]00?$", "")
    numbers = cells.cast(pl.Int32, strict=False)
    return numbers.set(~numbers.is_between(0, MAX_POSITION).fill_null(True), None)


def _is_unread(values: pl.Series, cells: pl.Series) -> pl.Series:
    return values.is_null() & cells.is_not_null()


def _whole(cells: pl.Series) -> pl.Series:
    return cells.str.replace(_WHOLE, "$1")
