"""How a file without types spells its ids and its values. A whole column decides that.

Each batch is read by what its column has shown so far. If the rest changes that, the file is read
once more, so that its size changes no result.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import polars as pl

from freshrank.config.mapping import Paths
from freshrank.config.mapping.paths import parse_path
from freshrank.inputs.mapping.batch import Batch, Column, as_cells, as_list
from freshrank.inputs.mapping.cells import ROUNDED, in_ascii
from freshrank.inputs.mapping.fields import quoted
from freshrank.inputs.mapping.slates import printed_list

_WHOLE, _GROUPS = r"-?(?:0|[1-9][0-9]*)", r"-?[1-9][0-9]{0,2}"
# A cell has the first of these shapes that it fits.
_OF_IDS = {
    "digits": r"^[0-9]+$",
    "float": r"^(?:0|[1-9][0-9]{0,14})\.0$",  # as pandas writes integers beside a gap
    "rounded": ROUNDED,
    "grouped": rf"^{_GROUPS}(?:[,'\u00a0\u202f][0-9]{{3}})+$",
    "dotted": rf"^{_GROUPS}(?:\.[0-9]{{3}})+$",
    "word": "",
}
_OF_AMOUNTS = {
    "whole": f"^{_WHOLE}$",
    "point or group": rf"^{_GROUPS}\.[0-9]{{3}}$",
    # An exponent needs its sign, or a hexadecimal code such as 12e45 would be a number.
    "point": rf"^{_WHOLE}(?:\.[0-9]+)?(?:[eE][+-][0-9]{{1,2}})?$",
    "comma or group": rf"^{_GROUPS},[0-9]{{3}}$",
    "comma": f"^{_WHOLE},[0-9]+$",
}
_OF_VALUES = _OF_AMOUNTS | {
    "grouped": rf"^{_GROUPS}(?:[,.' \u00a0\u202f][0-9]{{3}})+(?:[.,][0-9]+)?$",
    "accounting": r"^(?:\([0-9][0-9.,]*\)|[0-9][0-9.,]*-)$",  # negative, as (3.5) or 3.5-
    "infinite": r"(?i)^[+-]?inf(?:inity)?$",
    "gap": r"(?i)^(?:n/?a|<na>|nan|null|none|-|#n/a|#name\?|#(?:div/0|value|ref|num|null)!)$",
    "flag": r"(?i)^(?:true|false)$",
    "list": r"""(?s)^\[\s*(?:['"].*['"]|[-0-9][-+0-9.e, ]*|)\s*\]$""",
    "unit": r"^\p{Sc} ?-?[0-9][0-9.,]*$|^-?[0-9][0-9.,]*(?:\s\p{L}{1,4}|\s?[%\p{Sc}])$",
    "code": r"^[0-9]+$|[|]",
    "word": "",
}
_NUMBERS = {*_OF_AMOUNTS, "grouped", "accounting"}
_AS_TEXT = "export the column again, as text"
_UNGROUPED = "write a number as 1234.5, without grouping, and several values as 1|2"


class _Example(NamedTuple):
    origin: int
    cell: str


class Spellings:
    """The shapes that each column's cells have had, by the column's use and its header."""

    def __init__(self) -> None:
        self.is_in_use = self.has_decimal_comma = self.is_stale = False
        self.unnamed: set[str] = set()
        self._examples: dict[tuple[str, str], dict[str, _Example]] = {}
        self._counts: dict[tuple[str, str], Counter[str]] = {}
        self._readings: dict[tuple[str, str], str] = {}

    def reading(self, use: str, header: str, cells: pl.Series, origins: pl.Series) -> str:
        """Note these cells, and say how their column is to be read."""
        seen = self._examples.setdefault((use, header), {})
        counts, rest = self._counts.setdefault((use, header), Counter()), cells.drop_nulls()
        if use == "ids" and "word" in seen:  # only one shape can still matter
            rest = rest.filter(rest.str.contains("+", literal=True))
        elif use == "ids":
            rest = rest.filter(rest.cast(pl.UInt64, strict=False).is_null())
        for shape, pattern in {"ids": _OF_IDS, "amounts": _OF_AMOUNTS}.get(use, _OF_VALUES).items():
            if len(rest) and (fits := rest.str.contains(pattern)).any():
                if shape not in seen:
                    cell = rest[fits.arg_max() or 0]
                    seen[shape] = _Example(origins[cells.index_of(cell) or 0], cell)
                counts[shape] += int(fits.sum())
                rest = rest.filter(~fits)
        reading = _reading(use, set(seen))
        if cells.count():
            self.is_stale |= self._readings.get((use, header), reading) != reading
            self._readings[use, header] = reading
        return reading

    def findings(self) -> Iterator[tuple[bool, int, str]]:
        """Whether each is an error, its line, and what it is."""
        for (use, header), seen in self._examples.items():
            for shape, fix, is_error in self._doubts(use, header, set(seen)):
                if example := seen.get(shape):
                    yield is_error, example.origin, f"{header} is {quoted(example.cell)}; {fix}"

    def _doubts(self, use: str, header: str, seen: set[str]) -> Iterator[tuple[str, str, bool]]:
        if use == "ids":
            yield "rounded", f"a spreadsheet has rounded this id; {_AS_TEXT}", True
            grouped = {"grouped", *(["dotted"] if self.has_decimal_comma else [])}
            for shape in grouped if seen <= {"digits", *grouped} else ():
                yield shape, f"a spreadsheet has grouped this id's digits; {_AS_TEXT}", True
        elif header in self.unnamed:
            for shape in seen - ({"whole"} if header == "column 1" else set()):  # as pandas counts
                yield shape, "give that column a header, or remove it", True
        elif use == "amounts" or _reading(use, seen) == "numbers":
            # 1,234 alone could be either. Beside 0,5 or 12,25 its comma is a decimal one.
            if (
                not self.has_decimal_comma
                or "comma" not in seen
                or (use == "values" and "point" in seen)
            ):
                yield from ((shape, _UNGROUPED, True) for shape in ("comma", "comma or group"))
            if self.has_decimal_comma and "point" not in seen:
                fix = "that point may group thousands; leave it out, or save the file with commas"
                yield "point or group", fix, True
            yield "grouped", _UNGROUPED, True
            yield "accounting", "write a negative number as -3.5", True
            yield "infinite", "write a finite number", True
        else:
            # One odd cell makes a whole column text. That may be right, as with the sizes 38, 40
            # and XL, but it must not happen in silence.
            counts = self._counts[use, header]
            if 2 * sum(counts[shape] for shape in (*_NUMBERS, "unit")) > counts.total():
                fix = "so the whole column is read as text. If it holds numbers, write them bare."
                yield "word" if "word" in seen else "unit", fix, False


def _reading(use: str, seen: set[str]) -> str:
    if use == "ids":
        return "floats" if "float" in seen and "word" not in seen else "words"
    if seen in ({"flag"}, {"list"}, {"list", "gap"}):
        return "flags" if "flag" in seen else "lists"
    # NA is a gap among numbers, but among words it may be Namibia.
    is_numeric = seen & _NUMBERS and seen <= _NUMBERS | {"gap", "infinite"}
    return "numbers" if is_numeric or use == "amounts" else "words"


class UntypedBatch(Batch):
    """Rows of CSV, in which every cell is text."""

    def __init__(
        self,
        columns: Iterable[tuple[str, Callable[[], Column]]],
        lines: pl.Series,
        spellings: Spellings,
    ) -> None:
        super().__init__(columns, lines, is_caseless=True)
        self._spellings = spellings

    def ids(self, name: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        reading = self._spellings.reading("ids", name, cells.cast(pl.String), origins)
        return cells.cast(pl.String).str.strip_suffix(".0") if reading == "floats" else cells

    def as_numbers(self, paths: Paths, cells: pl.Series, origins: pl.Series) -> pl.Series:
        if not self._spellings.has_decimal_comma or cells.dtype != pl.String:
            return cells
        self._spellings.reading("amounts", self.header(paths[0]), cells, origins)
        return cells.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")

    def values(self, name: str, column: Column, origins: pl.Series) -> list[Any]:
        if isinstance(column, list):
            if not parse_path(name).pattern:  # JSON in a cell, which has its own types
                return column
            column = as_cells(["|".join(matches or ()) for matches in column])
        if name.lower().endswith((":token_seq", ":float_seq")):  # as RecBole says so
            return as_list(column.str.split(" "))
        reading = self._spellings.reading("values", name, plain := in_ascii(column), origins)
        if name in self._spellings.unnamed:
            return [None] * len(column)
        if reading == "numbers":
            return list(map(_number, plain.str.replace(",", ".", literal=True).to_list()))
        if reading == "flags":
            return as_list(column.str.to_lowercase() == "true")
        if reading == "lists":
            texts = (text if text and text.startswith("[") else "[]" for text in column)
            return [text if (own := printed_list(text)) is None else own for text in texts]
        return as_list(column)


def _number(text: str | None) -> Any:
    if text and text.removeprefix("-").isdigit():
        # Beyond 64 bits it is a code, not a quantity, and its digits are the same category.
        return int(text) if len(text) <= 20 and abs(int(text)) < 2**63 else text
    try:
        return float(text or "")
    except ValueError:
        return None
