"""A batch of records as columns, and the values that a path finds in them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import polars as pl

from freshrank.config.mapping import TOPIC, WHOLE, Paths
from freshrank.config.mapping.paths import Step, parse_path
from freshrank.inputs.mapping.columns import Column, as_cells, as_list, first_of, opened

LazyColumns = Iterable[tuple[str, Callable[[], Column]]]  # by header


class Batch:
    """Some records of one file or topic. A column is made only once a path asks for it.

    `origins` has each record's line, row or offset. The methods `ids`, `numbers` and `values` are
    where a file without types says how its cells are spelled.
    """

    is_ragged = False  # whether its records may differ in their fields

    def __init__(self, columns: LazyColumns, origins: pl.Series, is_caseless: bool) -> None:
        self.origins, self.size, self.is_caseless = origins, len(origins), is_caseless
        self.everywhere = pl.repeat(True, self.size, eager=True)
        self.errors: dict[int, str] = {}  # why a record could not be decoded
        self.is_tombstone = ~self.everywhere
        self.received: pl.Series | None = None  # Kafka's timestamps
        self.headers: dict[str, str] = {}  # by name, as the source spells it
        self._makers: dict[str, list[Callable[[], Column]]] = {}
        self._found: dict[Paths, Column | None] = {}
        for header, make in columns:
            self.headers.setdefault(self._fold(header), header)
            self._makers.setdefault(self._fold(header), []).append(make)

    def fill(self, name: str, column: Column) -> None:
        """Give this field to the records that lack it."""
        self.headers[name] = name
        self._makers.setdefault(name, []).append(lambda: column)
        self._found.clear()

    def roots(self, path: str) -> dict[str, Sequence[Step]]:
        """The columns in which a path may begin, longest name first, and its steps from each."""
        place, steps, _ = parse_path(path)
        cuts = ((".".join(map(str, steps[:n])), steps[n:]) for n in range(len(steps), 0, -1))
        found = [
            (self._fold(x), y) for x, y in [(place, ()), *cuts] if self._fold(x) in self.headers
        ]
        return dict(found if self.is_ragged else found[:1])

    def below(self, path: str) -> dict[str, str]:
        """Columns such as `context.tab`, which stand for an object's fields: each's name in it."""
        prefix = "" if path == WHOLE else f"{self._fold(path)}."
        inner = {
            name: name.removeprefix(prefix) for name in self.headers if name.startswith(prefix)
        }
        return {name: own for name, own in inner.items() if not own.startswith(("@", "__"))}

    def header(self, path: str) -> str:
        return self.headers.get(self._fold(path), path)

    def find(self, paths: Paths) -> Column | None:
        """For each record, the value at the first path that has one. None if no record can."""
        if paths not in self._found:
            self._found[paths] = first_of([x for x in map(self._find, paths) if x is not None])
        return self._found[paths]

    def cells(self, paths: Paths) -> pl.Series:
        if (found := self.find(paths)) is None:
            return pl.repeat(None, self.size, dtype=pl.String, eager=True)
        return as_cells(found)

    def filled(self, paths: Paths) -> pl.Series:
        if isinstance(found := self.find(paths), list):
            return pl.Series([one is not None and one != "" for one in found], dtype=pl.Boolean)
        return ~self.everywhere if found is None else found.is_not_null()

    def readable(self, topics: Sequence[str]) -> pl.Series:
        """The records that could be decoded, and are of these topics if that can be told."""
        among = self.everywhere.clone().scatter([*self.errors], False)
        if topics and TOPIC in self.headers:
            among &= self.cells((TOPIC,)).cast(pl.String).is_in(topics).fill_null(False)
        return among

    def ids(self, header: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        return cells

    def numbers(self, header: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        return cells

    def values(self, header: str, column: Column, origins: pl.Series) -> list[Any]:
        return as_list(column)

    def _find(self, path: str) -> Column | None:
        columns = [
            [self._walk(one, steps) for one in as_list(make())] if steps else make()
            for name, steps in self.roots(path).items()
            for make in self._makers[name]
        ]
        column, pattern = first_of(columns), parse_path(path).pattern
        if column is None or not pattern:
            return column
        return [text and pattern.findall(text) for text in as_cells(column).cast(pl.String)]

    def _walk(self, value: Any, steps: Sequence[Step]) -> Any:
        for done, step in enumerate(steps, 1):
            value = opened(value) if type(value) is str else value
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
