"""A file's cells as text, whatever its format, and errors that point at one of them."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Literal, NoReturn

import polars as pl

from freshrank.errors import FreshrankError

SEVERAL = "|"  # separates the values in one cell


class Kind(Enum):
    """What the file says that a column holds."""

    UNDECLARED = auto()  # CSV has no types
    TEXT = auto()
    NUMBER = auto()
    BOOLEAN = auto()
    UNREADABLE = auto()  # objects, bytes and the like: an error only if the column is used


@dataclass(frozen=True)
class Column:
    """Trimmed text cells, null where empty, under the header as the file spells it."""

    header: str
    cells: pl.Series
    kind: Kind
    lists: bool = False  # whether the file has lists here, and not only text with `|` in it

    @classmethod
    def of(
        cls, header: str, cells: pl.Series, kind: Kind = Kind.UNDECLARED, lists: bool = False
    ) -> "Column":
        cells = cells.str.strip_chars()
        # `\N` is the empty cell of MySQL, PostgreSQL and Hive exports.
        empty = cells.is_in(["", r"\N"]).fill_null(False)
        return cls(header.strip(), cells.set(empty, None), kind, lists)


@dataclass(frozen=True)
class Table:
    """Columns by lower-case name, and the line (in Parquet, the row) that each row came from."""

    path: Path
    columns: dict[str, Column]
    places: pl.Series
    unit: Literal["line", "row"] = "line"
    decimal_comma: bool = False  # whether the file is of a sort that writes 1.5 as 1,5
    unnamed: frozenset[str] = frozenset()  # columns that have cells and no header

    def column(self, name: str) -> Column:
        if name not in self.columns:
            found = ", ".join(quoted(column.header) for column in self.columns.values())
            raise FreshrankError(
                f"{self.path} has no {name!r} column; add it, or rename one of these: {found}"
            )
        column = self.columns[name]
        if column.kind is Kind.UNREADABLE:
            self.refuse(name, column.cells.is_not_null(), "use text, a number or a list of them")
        return column

    def refuse(self, name: str, bad: pl.Series, fix: str) -> None:
        """Raise for the first of the `bad` cells in a column, if there is one."""
        rows = bad.arg_true()
        if len(rows):
            column = self.columns[name]
            cell = column.cells[rows[0]]
            value = "empty" if cell is None else quoted(cell)
            others = f" (and {len(rows) - 1:,} more like it)" if len(rows) > 1 else ""
            self.fail(rows[0], f"{column.header} is {value}{others}; {fix}")

    def fail(self, row: int, problem: str) -> NoReturn:
        raise FreshrankError(f"{self.path}, {self.unit} {self.places[row]}: {problem}")


def by_name(where: str, columns: Iterable[Column]) -> dict[str, Column]:
    """Key the columns so that the headers' case does not matter."""
    named: dict[str, Column] = {}
    for column in columns:
        name = column.header.lower()
        if name in named:
            raise FreshrankError(
                f"{where}: the columns {quoted(named[name].header)} and {quoted(column.header)} "
                "have the same name; rename or remove one"
            )
        named[name] = column
    return named


def quoted(text: str) -> str:
    """A value as an error message shows it: escaped, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
