"""A batch of records as columns, and the values that a path finds in them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from functools import partial
from itertools import chain, repeat
from typing import Any, Self

import msgspec
import polars as pl

from freshrank.config.mapping import WHOLE, Paths
from freshrank.config.mapping.paths import Step, parse_path

Column = pl.Series | list[Any]  # a series holds plain cells: trimmed, and null where empty

# Fields that a reader adds to a record. No JSON or CSV that people write has such names.
ERROR, TOMBSTONE, RECEIVED = "\0error", "\0tombstone", "\0received"
NO_ID = "\0no id"  # stands for a value that is no id, such as 1.5 or an object


class Batch:
    """Some records of one file or topic. A column is made only once a path asks for it.

    `origins` has each record's line, row or offset. The methods `ids`, `numbers` and `values` are
    where a file without types says how its cells are spelled.
    """

    def __init__(
        self,
        columns: Iterable[tuple[str, Callable[[], Column]]],
        origins: pl.Series,
        is_caseless: bool,
    ) -> None:
        self.origins, self.size, self.is_caseless = origins, len(origins), is_caseless
        self.headers: dict[str, str] = {}  # by name, as the source spells it
        self._makers: dict[str, list[Callable[[], Column]]] = {}
        for header, make in columns:
            name = self._fold(header)
            self.headers.setdefault(name, header)
            self._makers.setdefault(name, []).append(make)
        self._found: dict[Paths, Column | None] = {}

    @classmethod
    def of(cls, records: list[dict[str, Any]], origins: list[Any], is_caseless: bool) -> Self:
        def field(name: str) -> Column:
            return list(map(dict.get, records, repeat(name)))

        names = dict.fromkeys(chain.from_iterable(records))
        return cls(
            ((name, partial(field, name)) for name in names), pl.Series(origins), is_caseless
        )

    def put(self, name: str, column: Column) -> None:
        self.headers[name], self._makers[name] = name, [lambda: column]
        self._found.clear()

    def root(self, path: str) -> tuple[str | None, Sequence[Step]]:
        """The column in which a path begins, and its steps from there."""
        place, steps, _ = parse_path(path)
        if (name := self._fold(place)) in self.headers:
            return name, ()
        for count in range(len(steps), 0, -1):
            if (name := self._fold(".".join(map(str, steps[:count])))) in self.headers:
                return name, steps[count:]
        return None, ()

    def header(self, path: str) -> str:
        return self.headers.get(self._fold(path), path)

    def find(self, paths: Paths) -> Column | None:
        """For each record, the value at the first path that has one. None if no record can."""
        if paths not in self._found:
            self._found[paths] = _first_of([x for x in map(self._find, paths) if x is not None])
        return self._found[paths]

    def cells(self, paths: Paths, *, as_ids: bool = False) -> pl.Series:
        found = self.find(paths)
        return nulls(self.size) if found is None else as_cells(found, as_ids=as_ids)

    def filled(self, paths: Paths) -> pl.Series:
        if isinstance(found := self.find(paths), list):
            return pl.Series([one is not None and one != "" for one in found], dtype=pl.Boolean)
        return self.cells(paths).is_not_null()

    def below(self, path: str) -> Iterator[tuple[str, str]]:
        """Columns such as `context.tab`, which stand for an object's fields: each's name in it."""
        prefix = "" if path == WHOLE else f"{self._fold(path)}."
        for name in self.headers:
            if name.startswith(prefix) and not name[len(prefix) :].startswith(("@", "\0", "__")):
                yield name[len(prefix) :], name

    def ids(self, name: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        return cells

    def numbers(self, paths: Paths) -> pl.Series:
        return self.as_numbers(paths, self.cells(paths), self.origins)

    def as_numbers(self, paths: Paths, cells: pl.Series, origins: pl.Series) -> pl.Series:
        return cells

    def values(self, name: str, column: Column, origins: pl.Series) -> list[Any]:
        return as_list(column)

    def _find(self, path: str) -> Column | None:
        name, steps = self.root(path)
        if name is None or (column := _first_of([make() for make in self._makers[name]])) is None:
            return None
        if steps:
            column = [self._walk(one, steps) for one in as_list(column)]
        if pattern := parse_path(path).pattern:
            column = [text and pattern.findall(text) for text in as_cells(column).cast(pl.String)]
        return column

    def _walk(self, value: Any, steps: Sequence[Step]) -> Any:
        for done, step in enumerate(steps, 1):
            if type(value) is str and value.startswith(("{", "[")):  # JSON in a cell
                with suppress(msgspec.DecodeError, RecursionError):
                    value = msgspec.json.decode(value)
            if isinstance(value, dict) and isinstance(step, str):
                if self.is_caseless and step not in value:
                    step = next((x for x in value if self._fold(x) == step.lower()), step)
                value = value.get(step)
            elif not isinstance(value, list) or isinstance(step, str):
                return None
            elif step is None:
                return [self._walk(one, steps[done:]) for one in value]
            else:
                value = value[step] if step < len(value) else None
        return value

    def _fold(self, name: str) -> str:
        return str(name).strip().lower() if self.is_caseless else name


def nulls(size: int) -> pl.Series:
    return pl.repeat(None, size, dtype=pl.String, eager=True)


def as_list(column: Column) -> list[Any]:
    return column if isinstance(column, list) else column.to_list()


def taken(column: Column, rows: pl.Series) -> Column:
    return [column[row] for row in rows.to_list()] if isinstance(column, list) else column[rows]


def as_cells(column: Column, *, as_ids: bool = False) -> pl.Series:
    """Any values as one series. A value's text never depends on its neighbours."""
    if isinstance(column, pl.Series):
        is_exact = column.dtype == pl.String or column.dtype.is_integer()
        if is_exact or not as_ids:
            return column
        column = (column.set(bad, 0.5) if (bad := is_rounded(column)).any() else column).to_list()
    types = set(map(type, column)) - {type(None)}
    if types == {int} and (whole := pl.Series(column, dtype=pl.Int64, strict=False)).count() == (
        len(column) - column.count(None)
    ):
        return whole
    texts = column if types <= {str} else [_text(one, as_ids) for one in column]
    return trimmed(pl.Series(texts, dtype=pl.String))


def is_rounded(cells: pl.Series) -> pl.Series:
    """Where floats of under 64 bits are too narrow to hold whole numbers of their size."""
    limit = 2**24 if cells.dtype == pl.Float32 else 2**11 if cells.dtype == pl.Float16 else None
    return (cells.abs() >= limit).fill_null(False) if limit else pl.Series([False])


def trimmed(cells: pl.Series) -> pl.Series:
    cells = cells.str.strip_chars()
    # `\N` is the empty cell of MySQL, PostgreSQL and Hive exports.
    return cells.set(cells.is_in(["", r"\N"]).fill_null(False), None)


def as_json(value: Any) -> Any:
    """Avro's and Parquet's logical types, as JSON would have them. NaN is pandas' empty cell."""
    if value is None or isinstance(value, str | int | dict | list):
        return value
    if isinstance(value, float | Decimal):
        if value != value:
            return None
        is_whole = (
            abs(float(value)) < (1e15 if isinstance(value, float) else 1e28) and value % 1 == 0
        )
        return int(value) if is_whole else float(value)
    return value.hex() if isinstance(value, bytes) else str(value)


def _text(value: Any, as_id: bool) -> str | None:
    if value is None or type(value) is str:
        return value
    plain = as_json(value)
    if as_id and (isinstance(plain, bool | float | dict | list) or isinstance(value, date)):
        return NO_ID
    if plain is None or isinstance(plain, str):
        return plain
    return str(plain) if type(plain) in (int, float) else encoded(plain)


def encoded(value: Any) -> str:
    return msgspec.json.encode(value, enc_hook=str).decode()


def _first_of(columns: list[Column]) -> Column | None:
    if len(columns) < 2:
        return columns[0] if columns else None
    # Avro's fields often default to "" where JSON would leave them out.
    found = as_list(columns[0])
    for others in map(as_list, columns[1:]):
        found = [y if x is None or x == "" else x for x, y in zip(found, others, strict=True)]
    return found
