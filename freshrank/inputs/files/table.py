"""A file's cells as text, whatever its format, and errors that point at one of them."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from pathlib import Path
from typing import Literal, NamedTuple, NoReturn

import polars as pl

from freshrank.errors import FreshrankError
from freshrank.inputs.files.spill import Cells, Spill

SEVERAL = "|"  # separates the values in one cell
OWN_BAR = "\0"  # stands for a `|` that is part of an id in a list
FEATURES = "features."  # begins the name of a column of the shown items' own features
OF_ENTRIES = "[].features"  # ends that of the column that a reader makes of a slate's entries
MAX_DIGITS = 18  # of a whole number that is kept as one
_log = logging.getLogger(__name__)


class Kind(Enum):
    """What the file says that a column holds."""

    UNDECLARED = auto()  # CSV has no types
    TEXT = auto()
    NUMBER = auto()
    BOOLEAN = auto()
    UNREADABLE = auto()  # objects, bytes and the like: an error only if the column is used


class Wanted(NamedTuple):
    """What a reader is looking for, by lower-case name."""

    keys: frozenset[str]  # the header has one of these, which tells it from a title above it
    needs: Callable[[str], bool] = lambda name: True  # of other columns, only the header is kept
    nested: frozenset[str] = frozenset()  # objects whose fields become columns, as `object.field`
    slate: str | None = None  # a column whose lists hold ids, and must come through unchanged


class Piece(NamedTuple):
    """One chunk of one column: trimmed text, null where empty.

    If every cell is digits alone, with no leading zero, they may be integers instead.
    """

    cells: pl.Series
    kinds: frozenset[Kind] = frozenset()
    lists: bool = False
    rounded: bool = False  # see `Column`

    @staticmethod
    def of(cells: pl.Series, kinds: Iterable[Kind] = (), lists: bool = False) -> "Piece":
        cells = cells.str.strip_chars()
        # `\N` is the empty cell of MySQL, PostgreSQL and Hive exports.
        empty = cells.is_in(["", r"\N"]).fill_null(False)
        return Piece(cells.set(empty, None), frozenset(kinds), lists)


@dataclass(frozen=True)
class Column:
    """One column of a table, with what the file says of its type."""

    header: str  # as the file spells it
    cells: Cells
    kind: Kind
    lists: bool = False  # whether the file has lists here, and not only text with `|` in it
    integers: Cells | None = None  # the same cells as Int64, if every piece had them so
    rounded: bool = False  # whether it has floats too narrow to hold whole numbers of their size

    @property
    def compact(self) -> Cells:
        """Cells that are equal where the text is, and faster to work on if that can be."""
        return self.integers or self.cells


@dataclass(frozen=True)
class Table:
    """Columns by lower-case name, and the line (in Parquet, the row) that each row came from."""

    path: Path | str  # or what stands for a data frame
    columns: dict[str, Column]
    row_numbers: Cells
    spill: Spill
    unit: Literal["line", "row"] = "line"
    decimal_comma: bool = False  # whether the file is of a sort that writes 1.5 as 1,5
    unnamed: frozenset[str] = frozenset()  # columns that have cells and no header

    @property
    def height(self) -> int:
        return sum(map(len, self.row_numbers))

    def column(self, name: str, fix: str = "add it, or rename one of these") -> Column:
        if name not in self.columns:
            found = ", ".join(quoted(column.header) for column in self.columns.values())
            raise FreshrankError(f"{self.path} has no {name!r} column; {fix}: {found}")
        column = self.columns[name]
        if column.kind is Kind.UNREADABLE:
            self.refuse(name, column.cells.filled(), "use text, a number or a list of them")
        return column

    def with_cells(self, name: str, cells: Cells, kind: Kind | None = None) -> "Table":
        column = self.columns[name]
        column = replace(column, cells=cells, kind=kind or column.kind, integers=None)
        return replace(self, columns=self.columns | {name: column})

    def filter(self, keep: Cells) -> "Table":
        def kept(column: Column) -> Column:
            integers = column.integers and column.integers.map(pl.Series.filter, keep)
            cells = column.cells.map(pl.Series.filter, keep)
            return replace(column, cells=cells, integers=integers)

        columns = {name: kept(column) for name, column in self.columns.items()}
        return replace(
            self, columns=columns, row_numbers=self.row_numbers.map(pl.Series.filter, keep)
        )

    def refuse(self, name: str, bad: Cells, fix: str) -> None:
        """Raise for the first of the `bad` cells in a column, if there is one."""
        if finding := self._finding(name, bad):
            raise FreshrankError(f"{finding}; {fix}")

    def refuse_rounded(self, name: str) -> None:
        """For ids and times, which must be exact."""
        if (column := self.column(name)).rounded:
            raise FreshrankError(
                f"{self.path}: {column.header} holds floats of under 64 bits, which have rounded "
                "its values; make the column again from its source, as integers"
            )

    def warn(self, name: str, doubtful: Cells, consequence: str) -> None:
        if finding := self._finding(name, doubtful):
            _log.warning("%s; %s.", finding, consequence)

    def fail(self, row: int, problem: str) -> NoReturn:
        raise FreshrankError(f"{self._location(row)}: {problem}")

    def _finding(self, name: str, marked: Cells) -> str | None:
        count, row = marked.sum(), 0
        if not count:
            return None
        for chunk in marked:
            if chunk.any():
                row += chunk.arg_true()[0]
                break
            row += len(chunk)
        column = self.columns[name]
        cell = column.cells.gather(pl.Series([row])).item()
        value = "empty" if cell is None else quoted(cell.replace(OWN_BAR, SEVERAL))
        others = f" (and {count - 1:,} more like it)" if count > 1 else ""
        header = column.header if column.header.isprintable() else quoted(column.header)
        return f"{self._location(row)}: {header} is {value}{others}"

    def _location(self, row: int) -> str:
        return f"{self.path}, {self.unit} {self.row_numbers.gather(pl.Series([row])).item()}"


class _Stored(NamedTuple):
    cells: Callable[[], pl.Series]
    kinds: frozenset[Kind]
    lists: bool
    integers: bool
    rounded: bool


class TableBuilder:
    """A table that is being read chunk by chunk. All of a column's chunks decide what it holds."""

    def __init__(self, path: Path | str, wanted: Wanted) -> None:
        self._path, self._wanted, self._spill = path, wanted, Spill()
        self._row_numbers: list[Callable[[], pl.Series]] = []
        self._heights: list[int] = []
        self._stored: dict[str, dict[int, _Stored]] = {}

    def add(self, pieces: Iterable[tuple[str, Piece]], row_numbers: pl.Series, where: str) -> None:
        seen: dict[str, str] = {}
        for header, piece in pieces:
            header = header.strip()
            _note_header(where, seen, header)
            stored = self._stored.setdefault(header, {})
            if self._wanted.needs(header.lower()):
                cells = self._spill.put_series(piece.cells)
                integers = piece.cells.dtype.is_integer()
                stored[len(self._row_numbers)] = _Stored(
                    cells, piece.kinds, piece.lists, integers, piece.rounded
                )
        self._row_numbers.append(self._spill.put_series(row_numbers.cast(pl.Int64)))
        self._heights.append(len(row_numbers))

    def build(self) -> Table:
        if not self._row_numbers:
            self.add([], pl.Series([], dtype=pl.Int64), "")
        seen: dict[str, str] = {}
        for header in self._stored:
            _note_header(str(self._path), seen, header)
        columns = {name: self._column(header) for name, header in seen.items()}
        return Table(self._path, columns, Cells(self._row_numbers), self._spill)

    def _column(self, header: str) -> Column:
        stored = self._stored[header]
        kinds = {kind for one in stored.values() for kind in one.kinds}
        if Kind.UNREADABLE in kinds:  # only the cells at fault are shown
            stored = {index: one for index, one in stored.items() if Kind.UNREADABLE in one.kinds}
            kinds = {Kind.UNREADABLE}
        chunks = [
            stored[index].cells if index in stored else _nulls(height)
            for index, height in enumerate(self._heights)
        ]
        kind = kinds.pop() if len(kinds) == 1 else Kind.UNDECLARED
        lists, cells = any(one.lists for one in stored.values()), Cells(chunks)
        filled = [stored.get(index) for index, height in enumerate(self._heights) if height]
        integers = cells.cast(pl.Int64()) if all(one and one.integers for one in filled) else None
        rounded = any(one.rounded for one in stored.values())
        return Column(header, cells.cast(pl.String()), kind, lists, integers, rounded)


def _nulls(height: int) -> Callable[[], pl.Series]:
    return lambda: pl.repeat(None, height, dtype=pl.String, eager=True)


def _note_header(where: str, seen: dict[str, str], header: str) -> None:
    """The headers' case does not matter."""
    if header.lower() in seen:
        raise FreshrankError(
            f"{where}: the columns {quoted(seen[header.lower()])} and {quoted(header)} "
            "have the same name; rename or remove one"
        )
    seen[header.lower()] = header


def quoted(text: str) -> str:
    """A value as an error message shows it: escaped, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")
