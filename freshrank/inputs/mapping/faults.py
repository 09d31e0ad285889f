"""Why records cannot be used, in words that name the cell and the fix."""

from typing import NamedTuple, Self

import polars as pl


class Fault(NamedTuple):
    """The records that one cause makes unusable."""

    records: pl.Series  # indices in the batch
    fix: str
    setting: str = ""  # that maps the cell
    name: str = ""  # of the cell, if one is at fault
    cells: pl.Series | None = None

    @classmethod
    def of(cls, record: int, reason: str) -> Self:
        return cls(pl.Series([record], dtype=pl.UInt32), reason)

    def reason(self, index: int = 0, others: int = 0) -> str:
        more = f" (and {others:,} more like it)" if others else ""
        text = self.fix + more
        if self.cells is not None:
            name = self.name if self.name.isprintable() else quoted(self.name)
            cell = self.cells[index : index + 1].cast(pl.String).item()
            text = f"{name} is {'empty' if cell is None else quoted(cell)}{more}; {self.fix}"
        return f"{text} ({self.setting})" if self.setting else text


def first_of_each(faults: list[Fault]) -> list[Fault]:
    """Leave each record only the fault that was found first."""
    is_first = pl.concat([one.records for one in faults]).is_first_distinct()
    kept, start = [], 0
    for fault in faults:
        own = is_first.slice(start, len(fault.records))
        start += len(own)
        if own.any():
            cells = None if fault.cells is None else fault.cells.filter(own)
            kept.append(fault._replace(records=fault.records.filter(own), cells=cells))
    return kept


def quoted(text: str) -> str:
    """A value as a message shows it: escaped, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
