"""Numbers that are a date since 1990 in no unit: a made-up log's times, or a mistake."""

import polars as pl

from freshrank.config.mapping import Section
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.cells import MODERN_FROM_S, TIME_FORMS, units_of
from freshrank.inputs.mapping.faults import quoted

_DATE_AS_DIGITS = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?$"


class EarlyTimes:
    """Counts them in a table whose settings do not say how its times are written."""

    def __init__(self, section: Section) -> None:
        self.count, self.has_modern = 0, False
        self._paths = section.fields.get("ts", ())
        self._is_guessed = not (section.ts_unit or section.ts_format)
        self._first, self._are_dates = (0, ""), True

    def note(self, batch: Batch, rows: pl.DataFrame) -> None:
        if not (self._paths and self._is_guessed and "ts" in rows.columns):
            return
        is_early = rows["ts"] < 1000 * MODERN_FROM_S
        self.has_modern |= not is_early.all()
        records = rows["record"].filter(is_early).unique().sort()
        cells = batch.cells(self._paths)[records].cast(pl.String)
        if len(records) and (units_of(cells) == 0).any():
            if not self.count:
                found = f"{batch.header(self._paths[0])} is {quoted(cells[0])}"
                self._first = batch.origins[records[0]], found
            self._are_dates &= cells.str.contains(_DATE_AS_DIGITS).all()
            self.count += len(records)

    def mistake(self) -> tuple[int, str] | None:
        """The line of the first, and what is wrong with it."""
        origin, found = self._first
        if self.count and self.has_modern:
            fix = "other rows hold a modern date and this does not; correct it, or set ts_unit"
            return origin, f"{found}; {fix}"
        if self.count and self._are_dates:
            return origin, f"{found}; that looks like a date in digits; {TIME_FORMS}"
        return None
