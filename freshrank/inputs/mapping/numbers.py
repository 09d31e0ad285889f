"""Numbers that a log holds for each shown item, such as its own score, and that are not learned."""

import math
from typing import NamedTuple

import polars as pl

from freshrank.inputs.mapping.cells import read_numbers
from freshrank.inputs.mapping.columns import as_cells, as_list
from freshrank.inputs.mapping.fields import Fields
from freshrank.inputs.mapping.slates import MISFIT, entries_of, entry_of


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
    batch, paths, records = fields.batch, number.paths, rows["record"]
    if "size" in rows.columns and (found := batch.find(paths)) is not None:
        lists = list(map(entries_of, as_list(found)))
        owners = rows.select("record", "rank", pl.col("size").clip(1)).iter_rows()
        entries = [entry_of(lists[record], rank, size) for record, rank, size in owners]
        fix = "give a list with a number for each item, as in 0.5|0.25"
        fields.refuse(records.filter([one is MISFIT for one in entries]), paths, fix, number.name)
        cells = batch.numbers(batch.header(paths[0]), as_cells(entries), batch.origins[records])
    else:
        cells = fields.number_cells(paths)[records]
    values, faults = read_numbers(cells)
    is_sound = values.is_finite() & values.is_between(number.above, number.at_most, "right")
    for bad in (*(bad for bad, _ in faults), ~is_sound.fill_null(number.may_be_empty)):
        fields.refuse(records.filter(bad), paths, number.form, number.name, cells.filter(bad))
    return values
