"""Numbers that a log holds for each shown item, such as its own score, and that are not learned."""

import math
from typing import Any, NamedTuple

import polars as pl

from freshrank.inputs.mapping.batch import as_cells, taken
from freshrank.inputs.mapping.cells import read_numbers
from freshrank.inputs.mapping.fields import Fault, Fields
from freshrank.inputs.mapping.slates import MISFIT, entries_of


class Number(NamedTuple):
    """A number to read for each shown item. Beside a slate, it is a list with one for each."""

    name: str  # by which the user asked for it, such as `--baseline`
    paths: tuple[str, ...]  # the first that has a value counts
    above: float = -math.inf
    at_most: float = math.inf
    may_be_empty: bool = False  # an empty cell is then NaN
    is_withheld: bool = False  # from the context and the features, even if it is mapped there

    @property
    def form(self) -> str:
        limits = [("above", self.above), ("at most", self.at_most)]
        wanted = " and ".join(f"{word} {x:g}" for word, x in limits if math.isfinite(x))
        return f"give each shown item a number {wanted}".strip()


def read_number(fields: Fields, number: Number, rows: pl.DataFrame) -> pl.Series:
    """`rows` has one for each shown item."""
    batch, records = fields.batch, rows["record"]

    def refuse(bad: pl.Series, cells: pl.Series, fix: str) -> None:
        if bad.any():
            header = batch.header(number.paths[0])
            fault = Fault(records.filter(bad), header, cells.filter(bad), fix, number.name)
            fields.faults.append(fault)

    if "size" in rows.columns and (found := batch.find(number.paths)) is not None:
        lists = list(found if isinstance(found, list) else found.cast(pl.String))
        owners = rows.select("record", "rank", "size").iter_rows()
        parsed = {record: entries_of(lists[record]) for record in records.unique()}
        entries = [_entry(parsed[record], rank, size) for record, rank, size in owners]
        if any(is_misfit := [entry is MISFIT for entry in entries]):
            fix = "give a list with a number for each item, as in 0.5|0.25"
            refuse(pl.Series(is_misfit), as_cells(taken(lists, records)), fix)
        cells = batch.as_numbers(number.paths, as_cells(entries), batch.origins[records])
    else:
        cells = batch.numbers(number.paths)[records]
    read = read_numbers(cells)
    values = read.values
    is_sound = values.is_finite() & values.is_between(number.above, number.at_most, "right")
    is_bad = ~is_sound.fill_null(number.may_be_empty)
    for is_unread, _ in read.faults:
        is_bad |= is_unread
    refuse(is_bad, cells, number.form)
    return values.alias(number.name)


def _entry(entries: Any, rank: int, size: int) -> Any:
    if entries is None or entries is MISFIT:
        return entries
    return entries[rank] if len(entries) == max(size, 1) else MISFIT
