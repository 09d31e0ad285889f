"""What a column of cells means: ids, times, flags, numbers and positions."""

import time
from typing import NamedTuple

import numpy as np
import polars as pl

from freshrank.config.mapping import Unit
from freshrank.inputs.mapping.columns import is_rounded
from freshrank.messages import DAY_MS, MAX_ID_LENGTH, MAX_POSITION
from freshrank.schema.decoding import MAX_VALUE
from freshrank.schema.times import parse_time

FLAG_FORMS = "write 1 or 0, or true or false"
NUMBER_FORMS = "write a number, 0 or more, with no unit and no grouping, as 8100.5"
TIME_FORMS = "write epoch milliseconds, or ISO 8601 such as 2026-01-31T18:30:00Z, or set ts_format"
ROUNDED = r"^\d[.,]\d+E\+\d\d$"  # what a spreadsheet leaves of a long number: 1.65081E+12
GAP = r"(?i)^(?:#?n/?a|<na>|nan|null|none)$"
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}

MODERN_FROM_S = 631_152_000  # 1990
_FLAGS = {
    **dict.fromkeys(["1", "true", "t", "yes", "y"], True),
    **dict.fromkeys(["0", "false", "f", "no", "n"], False),
}
_NO_ID = {  # by how its text begins
    "{": "write one id, or a path to the id within this, as in items[].id",
    "[": "write one id; a list of them goes under `items`",
    "": "write one id, as text or as an integer; a float may be a rounded one",
}
_NARROW = "a float of under 64 bits has rounded it; make the column again, as integers"


class Read(NamedTuple):
    """A column's values, null where a cell is empty or bad, and the bad cells with each remedy."""

    values: pl.Series
    faults: tuple[tuple[pl.Series, str], ...] = ()

    def unless(self, bad: pl.Series, fix: str) -> "Read":
        if not bad.any():
            return self
        bad = bad.fill_null(False) & pl.repeat(True, len(self.values), eager=True)
        values = pl.select(pl.when(~bad).then(self.values)).to_series()
        return Read(values, (*self.faults, (bad, fix)))

    def unless_unread(self, cells: pl.Series, fix: str, *, has_gaps: bool = False) -> "Read":
        if self.values.null_count() == cells.null_count():
            return self
        bad = self.values.is_null() & cells.is_not_null()
        return self.unless(bad & ~cells.cast(pl.String).str.contains(GAP) if has_gaps else bad, fix)

    def judged(self, answers: pl.Series) -> pl.Series:
        """The answers to a test of the values: false for an empty cell, and null for a bad one."""
        answers = answers.fill_null(False)
        for bad, _ in self.faults:
            answers = answers.set(bad, None)
        return answers


def read_ids(cells: pl.Series, is_odd: pl.Series) -> Read:
    ids = Read(cells.cast(pl.String))
    for start, fix in _NO_ID.items() if is_odd.any() else ():
        ids = ids.unless(is_odd & ids.values.str.starts_with(start), fix)
    if cells.dtype.is_integer() or (cells.str.len_bytes() <= MAX_ID_LENGTH).all():
        return ids
    return ids.unless(cells.str.len_chars() > MAX_ID_LENGTH, f"keep to {MAX_ID_LENGTH} characters")


def read_flags(cells: pl.Series) -> Read:
    if cells.dtype == pl.Boolean:
        return Read(cells)
    one, zero = (1, 0) if cells.dtype.is_numeric() else ("1", "0")
    cells = cells if cells.dtype.is_numeric() else cells.cast(pl.String)
    if ((flags := cells == one) | (cells == zero)).all():
        return Read(flags)
    spellings = cells.drop_nulls().unique()
    words = spellings.cast(pl.String).str.replace(r"[.,]0+$", "").str.to_lowercase()
    meanings = words.replace_strict(_FLAGS, default=None, return_dtype=pl.Boolean)
    flags = cells.replace_strict(spellings, meanings, default=None, return_dtype=pl.Boolean)
    return Read(flags).unless_unread(cells, FLAG_FORMS, has_gaps=True)


def read_numbers(cells: pl.Series) -> Read:
    cells = cells if cells.dtype.is_numeric() else cells.cast(pl.String)
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() > cells.null_count():
        numbers = in_ascii(cells).cast(pl.Float64, strict=False)
    return Read(numbers.fill_nan(None)).unless_unread(cells, NUMBER_FORMS, has_gaps=True)


def read_amounts(cells: pl.Series) -> Read:
    numbers = read_numbers(cells)
    return numbers.unless(~numbers.values.is_between(0, MAX_VALUE), NUMBER_FORMS)


def read_positions(cells: pl.Series, first: int) -> Read:
    # Not as floats, which would read a grouped 1.000 as 1.
    text = cells if cells.dtype.is_integer() else cells.cast(pl.String)
    if (numbers := text.cast(pl.Int32, strict=False)).has_nulls() and text.dtype == pl.String:
        numbers = text.str.replace(r"[.,]00?$", "").cast(pl.Int32, strict=False)
    fix = f"write a whole number from {first} to {MAX_POSITION}, or leave it empty"
    read = Read(numbers - first).unless_unread(cells, fix)
    return read.unless(~numbers.is_between(first, MAX_POSITION), fix)


def units_of(cells: pl.Series) -> pl.Series:
    """For each number, how many of its unit make a second, if in one it is a date since 1990.

    That is 0 for any other number, and null for text. One entry stands for all that are alike.
    """
    numbers = cells.cast(pl.Float64, strict=False)
    first, last = MODERN_FROM_S, time.time() + 365 * DAY_MS / 1000
    # Each unit's range is a thousand times the one before, so they never overlap.
    bounds = np.outer([*PER_SECOND.values()], [first, last]).ravel()
    units = pl.Series([unit for scale in PER_SECOND.values() for unit in (0, scale)] + [0])
    ends = bounds.searchsorted(pl.Series([numbers.min(), numbers.max()]).to_numpy(), "right")
    if ends[0] == ends[1] and not numbers.has_nulls():
        return units[ends[:1]]
    found = units[bounds.searchsorted(numbers.to_numpy(), "right")]
    return found.set(numbers.is_null(), None)


def read_times(
    cells: pl.Series, unit: Unit | None, form: str | None, received: int | pl.Series
) -> Read:
    """Epoch milliseconds. `received` is the time now, or each record's Kafka timestamp."""
    if cells.dtype in (pl.Datetime, pl.Date):
        read = Read(cells.dt.epoch("ms"))
    elif form:
        text = cells.cast(pl.String)
        moments = text.str.to_datetime(form, time_unit="ms", time_zone="UTC", strict=False)
        read = Read(moments.dt.epoch("ms")).unless_unread(
            cells, f"it does not fit ts_format, {form}"
        )
    else:
        read = _from_numbers_or_iso(
            cells if cells.dtype.is_numeric() else cells.cast(pl.String), unit
        )
    read = read.unless(read.values < 0, f"that is before 1970; {TIME_FORMS}")
    hint = f"check ts_unit ({unit})" if unit else TIME_FORMS
    return read.unless(
        read.values >= received + DAY_MS, f"that is a day or more in the future; {hint}"
    )


def _from_numbers_or_iso(cells: pl.Series, unit: Unit | None) -> Read:
    whole = cells.cast(pl.Int64, strict=False) if not cells.dtype.is_float() else None
    is_whole = whole is not None and whole.null_count() == cells.null_count()
    numbers = whole if whole is not None and is_whole else cells.cast(pl.Float64, strict=False)
    modern = pl.Series([PER_SECOND[unit]]) if unit else units_of(numbers)
    scale = modern.replace(0, 1000)  # a made-up log counts milliseconds from 0
    if is_whole:
        return Read(_scaled(numbers, scale))
    # Rounding to the microsecond first keeps 0.123 s from becoming 122 ms.
    times = (numbers * (1000 / scale)).round(3).floor().cast(pl.Int64, strict=False)
    times = times if whole is None else _scaled(whole, scale).fill_null(times)
    if len(texts := (numbers.is_null() & cells.is_not_null()).arg_true()):
        times = times.scatter(
            texts, pl.Series(map(parse_time, cells[texts].to_list()), dtype=pl.Int64)
        )
    text = cells.cast(pl.String)
    return (
        Read(times)
        .unless_unread(cells, TIME_FORMS)
        .unless(is_rounded(cells), _NARROW)
        .unless((modern == 0) & (numbers % 1 != 0), TIME_FORMS)  # spreadsheets count days so
        .unless(  # with fewer digits than this, the times of a whole minute have become one
            (text.str.len_bytes() < 15) & text.str.contains(ROUNDED),
            "a spreadsheet has rounded this time; export the column again with all its digits",
        )
    )


def _scaled(whole: pl.Series, per_second: pl.Series) -> pl.Series:
    up, down = (1000 // per_second).clip(1), (per_second // 1000).clip(1)
    return (whole // down).clip(-(2**52), 2**52) * up


def in_ascii(cells: pl.Series) -> pl.Series:
    """Full-width digits and the typographic minus, as a number parser knows them."""
    if (cells.str.len_bytes() == cells.str.len_chars()).all():
        return cells
    return cells.str.normalize("NFKC").str.replace("\u2212", "-", literal=True)
