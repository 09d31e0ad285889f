"""Attribute files: a row for each item or user."""

from pathlib import Path
from typing import Literal

import polars as pl

from freshrank.errors import FreshrankError
from freshrank.logs.fields import read_ids
from freshrank.logs.files import read_table
from freshrank.logs.table import Table
from freshrank.logs.values import read_values
from freshrank.messages import Attributes


def read_attributes(path: Path, key: Literal["item", "user"]) -> dict[str, Attributes]:
    """Each id's attributes, without its empty cells. The last row for an id wins."""
    table = read_table(path, key)
    ids = read_ids(table, key)
    # A spreadsheet's sums would otherwise become an item that can be ranked.
    totals = ids.str.contains(r"^(?:Grand [Tt]otal|Totals?|TOTALS?):?$")
    last = pl.int_range(len(ids), eager=True) == len(ids) - 1
    table.refuse(key, totals & last, "remove the row of totals")
    names: dict[str, str] = {}
    for name, column in table.columns.items():
        if name == key or _is_row_counter(table, name):
            continue
        if name in table.unnamed:
            table.refuse(
                name, column.cells.is_not_null(), "give that column a header, or remove it"
            )
        if name == "removed":
            # On the items topic this takes an item out of every list; as an attribute it would not.
            table.refuse(
                name,
                column.cells.str.to_lowercase().is_in(["true", "1", "yes"]),
                "a file cannot remove anything; leave such rows out, or rename the column",
            )
        attribute = name.removeprefix("attributes.")
        if names.setdefault(attribute, name) != name:
            raise FreshrankError(
                f"{path}: {names[attribute]!r} and {name!r} are the same attribute; remove one"
            )
    rows = ids.is_last_distinct().arg_true()
    return dict(zip(ids.gather(rows).to_list(), read_values(table, names, rows), strict=True))


def _is_row_counter(table: Table, name: str) -> bool:
    """Whether this is the nameless column in which pandas and R number the rows."""
    if name not in table.unnamed:
        return False
    numbers = table.columns[name].cells.cast(pl.Int64, strict=False)
    return numbers[0] in (0, 1) and not numbers.has_nulls() and (numbers.diff() == 1).all()
