"""Finds the header of a CSV file, and its separator."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from freshrank.config.mapping import Mapping
from freshrank.config.mapping.paths import parse_path
from freshrank.errors import FreshrankError
from freshrank.inputs.files.text import Text

_SEPARATORS = (",", ";", "\t", "|", "::")
_STAND_IN = "\x01"  # parsers take a separator of one character


class Dialect(NamedTuple):
    """How the cells of a line are set apart."""

    separator: str
    quote: str | None

    @property
    def mark(self) -> str:
        """The separator that a parser is told of, and that `marked` puts in."""
        return self.separator if len(self.separator) == 1 else _STAND_IN

    def marked(self, lines: str) -> str:
        return lines.replace(self.separator, self.mark)

    def rows(
        self, name: str, first: int, lines: Iterator[str], within: int = 1
    ) -> Iterator[tuple[int, list[str]]]:
        """The rows that begin `within` so many lines, each with the number of its first line."""
        reader = csv.reader(
            map(self.marked, lines),
            delimiter=self.mark,
            quotechar=self.quote,
            skipinitialspace=True,
            strict=True,
        )
        while reader.line_num < within:
            number = first + reader.line_num
            try:
                yield number, next(reader)
            except csv.Error as error:
                raise FreshrankError(
                    f"{name}, line {number}: cannot read the row ({error}); end each quoted cell "
                    'with " just before the separator, and write a " inside it as ""'
                ) from error


def read_header(text: Text, opening: list[str], mapping: Mapping) -> tuple[list[str], Dialect]:
    """Take the text up to its first row. `opening` has its first lines."""
    keys = _id_columns(mapping)
    start, separator = _find_header(opening, keys, len(mapping.header))
    list(islice(text.lines(), start))
    dialect, cells = (
        Dialect(separator, '"' if mapping.has_quotes else None),
        _split(opening[start], separator),
    )
    has_key = bool(keys.intersection(cells))
    is_data = any(re.fullmatch(r"[-\d.]+", cell) for cell in cells)
    if mapping.header and not has_key and (is_data or len(cells) == len(mapping.header)):
        return list(mapping.header), dialect
    names = [name.strip() for name in next(dialect.rows(text.name, text.line, text.lines()))[1]]
    if keys.intersection(map(str.lower, names)):
        return names, dialect
    for number, line in enumerate(opening[start + 1 : start + 3], start + 2):
        if found := keys.intersection(_split(line, separator)):
            raise FreshrankError(
                f"{text.name}, line {start + 1} has no {min(found)!r} column, but line {number} "
                "has that word; if the header is there, remove the rows above it"
            )
    if is_data:
        raise FreshrankError(
            f"{text.name} has no header: line {start + 1} holds data. Add a line of column "
            "names, or give a log's with --header, or use --format mind or --format movielens"
        )
    return names, dialect


def _id_columns(mapping: Mapping) -> set[str]:
    """The names by which a header is known."""
    fields = (one.fields.get("user", one.fields.get("item", ())) for one in mapping.sections)
    paths = (parse_path(path) for paths in fields for path in paths)
    return {str(name).lower() for path in paths for name in (path.place, *path.steps[:1])}


def _find_header(opening: list[str], keys: set[str], width: int) -> tuple[int, str]:
    """The first line that is no comment and no title of one cell, and its separator."""
    for index, line in enumerate(opening):
        splits = {mark: _split(line, mark) for mark in _SEPARATORS}
        fits = [mark for mark, cells in splits.items() if keys.intersection(cells)]
        fits = fits or [mark for mark, cells in splits.items() if len(cells) == width > 0]
        widest = max(fits or splits, key=lambda mark: len(splits[mark]))
        is_comment = line.startswith("#") and not line.startswith(f"#{widest}")
        if not is_comment and (fits or sum(map(bool, splits[widest])) > 1):
            return index, widest
    return next(index for index, line in enumerate(opening) if line.strip()), ","


def _split(line: str, separator: str) -> list[str]:
    short = line[: csv.field_size_limit()].replace(separator, _STAND_IN)
    return [x.strip(' \t\n"').lower() for x in next(csv.reader([short], delimiter=_STAND_IN), [])]
