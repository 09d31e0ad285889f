"""Epoch milliseconds from a column of numbers or ISO 8601 times."""

import time
from collections import Counter
from functools import partial

import polars as pl

from freshrank.inputs.files.fields import ROUNDED_BY_SPREADSHEET
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import Table
from freshrank.messages import DAY_MS

# A modern date is from 1990 to a year from now. Each unit's range is a thousand times the one
# before, so they never overlap and the size of a number tells its unit.
_MODERN_FROM_S = 631_152_000
_UNITS = {"seconds": 1, "milliseconds": 10**3, "microseconds": 10**6, "nanoseconds": 10**9}
_FORMS = "write epoch milliseconds, or ISO 8601 such as 2026-01-31T18:30:00Z"
_ISO = (
    r"(?i)^(?<year>\d{4})[-/](?<month>\d\d?)[-/](?<day>\d\d?)"
    r"(?:[T ](?<minute>\d\d?:\d\d)(?::(?<second>\d\d)(?:[.,](?<fraction>\d+))?)?"
    r" ?(?:Z|UTC|GMT|(?<offset>[+-]\d\d(?::?\d\d)?))?)?$"
)
_DATE_AS_DIGITS = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?$"


def read_times(table: Table, name: str) -> Cells:
    column = table.column(name)
    table.refuse_rounded(name)
    numbers = column.integers or _read_numbers(table, name)
    if column.cells.matches(_DATE_AS_DIGITS).all():
        table.refuse(name, column.cells.filled(), f"that looks like a date in digits; {_FORMS}")
    per_second = _units_per_second(table, name, numbers.cast(pl.Float64()))
    times = column.compact.map(partial(_times, per_second=per_second), numbers).kept(table.spill)
    table.refuse(name, times.empty(), _FORMS)
    table.refuse(name, times.map(lambda ms: ms < 0), f"that is before 1970; {_FORMS}")
    tomorrow = time.time_ns() // 10**6 + DAY_MS
    ahead = times.map(lambda ms: ms >= tomorrow)
    table.refuse(name, ahead, f"that is a day or more in the future; {_FORMS}")
    return times


def _read_numbers(table: Table, name: str) -> Cells:
    cells = table.column(name).cells
    table.refuse(name, cells.empty(), "give every row a time, or remove the row")
    table.refuse(
        name,
        # With fewer digits than this, the times of a whole minute have become one.
        cells.map(lambda c: c.str.contains(ROUNDED_BY_SPREADSHEET) & (c.str.len_bytes() < 15)),
        "a spreadsheet has rounded this time; export the column again with all its digits",
    )
    return cells.map(lambda text: _numbers(text, table.decimal_comma)).kept(table.spill)


def _numbers(cells: pl.Series, decimal_comma: bool) -> pl.Series:
    text = cells.str.replace(",", ".", literal=True) if decimal_comma else cells
    return text.cast(pl.Float64, strict=False)


def _times(cells: pl.Series, numbers: pl.Series, per_second: int) -> pl.Series:
    whole = cells.cast(pl.Int64, strict=False)
    times = whole * 1000 if per_second == 1 else whole // (per_second // 1000)
    if times.has_nulls():
        # Rounding to the microsecond first keeps 0.123 s from becoming 122 ms.
        fractional = (numbers * (1000 / per_second)).round(3).floor()
        times = times.fill_null(fractional.cast(pl.Int64, strict=False))
    return times.fill_null(_from_iso(cells)) if times.has_nulls() else times


def _units_per_second(table: Table, name: str, numbers: Cells) -> int:
    first, last = _MODERN_FROM_S, time.time() + 365 * DAY_MS / 1000

    def fits(chunk: pl.Series, unit: str) -> pl.Series:
        return chunk.is_between(first * _UNITS[unit], last * _UNITS[unit])

    votes, count = Counter[str](), 0
    for chunk in numbers:
        votes.update({unit: int(fits(chunk, unit).sum()) for unit in _UNITS})
        count += chunk.count()
    unit = max(_UNITS, key=votes.__getitem__)
    # A made-up log that counts milliseconds from 0 passes through the range of seconds in its
    # second and third week, so seconds need nearly every row to agree.
    if unit == "seconds" and votes[unit] <= 0.9 * count:
        unit = next((other for other in list(_UNITS)[1:] if votes[other]), "")
    if not unit:
        # Spreadsheets count days, with the time of day as a fraction.
        table.refuse(name, numbers.map(lambda chunk: chunk != chunk.floor()), _FORMS)
        return 1000
    table.refuse(
        name,
        numbers.map(lambda chunk: ~fits(chunk, unit)),
        f"other rows hold epoch {unit} of a modern date and this does not; "
        "correct it, and use one unit throughout",
    )
    return _UNITS[unit]


def _from_iso(cells: pl.Series) -> pl.Series:
    """A time without an offset is UTC, so that a log reads the same on every machine."""
    canonical = pl.format(
        "{}-{}-{}T{}:{}.{}{}",
        "year",
        "month",
        "day",
        pl.col("minute").fill_null("00:00"),
        pl.col("second").fill_null("00"),
        pl.col("fraction").fill_null("0"),
        pl.col("offset").fill_null("Z"),
    )
    times = canonical.str.to_datetime(
        "%Y-%m-%dT%H:%M:%S%.f%#z", time_unit="ms", time_zone="UTC", strict=False
    )
    return cells.str.extract_groups(_ISO).struct.unnest().select(times.dt.epoch("ms")).to_series()
