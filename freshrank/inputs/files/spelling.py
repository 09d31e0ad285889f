"""How a file without types spells its ids and its values. A whole column decides that.

Each batch is read by what its column has shown so far. If the rest changes that, the file is read
once more, so that its size changes no result.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import polars as pl

from freshrank.config.mapping.paths import parse_path
from freshrank.inputs.mapping.batch import Batch, LazyColumns
from freshrank.inputs.mapping.cells import ROUNDED, in_ascii
from freshrank.inputs.mapping.columns import Column, as_cells, as_list
from freshrank.inputs.mapping.faults import quoted
from freshrank.inputs.mapping.flattening import SEVERAL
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
_POINT = "that point may group thousands; leave it out, or save the file with commas"
_NAMELESS = "give that column a header, or remove it"
_NOW_TEXT = "so the whole column is read as text. If it holds numbers, write them bare."


class Finding(NamedTuple):
    """A cell that shows its column to be misread, or possibly so."""

    origin: int
    text: str
    is_error: bool


class _Shapes:
    """The shapes that one column's cells have had."""

    def __init__(self, patterns: dict[str, str]) -> None:
        self._patterns = patterns
        self.counts = Counter[str]()
        self.examples: dict[str, tuple[int, str]] = {}  # the line and the cell of each's first
        self.reading: str | None = None  # of the last batch

    def note(self, cells: pl.Series, origins: pl.Series) -> set[str]:
        """Return all the shapes so far."""
        rest = pl.DataFrame({"origin": origins, "cell": cells}).drop_nulls()
        for shape, pattern in self._patterns.items():
            if rest.height and (fits := rest["cell"].str.contains(pattern)).any():
                self.examples.setdefault(shape, rest.row(fits.arg_true()[0]))
                self.counts[shape] += int(fits.sum())
                rest = rest.filter(~fits)
        return set(self.counts)

    def findings(self, header: str, fixes: dict[str, str], is_error: bool = True) -> list[Finding]:
        """`fixes` are by shape."""
        seen = ((*self.examples[shape], fixes[shape]) for shape in fixes.keys() & self.counts)
        return [Finding(n, f"{header} is {quoted(cell)}; {fix}", is_error) for n, cell, fix in seen]


class Spellings:
    """The shapes of a file's columns, by their use and then by their header."""

    def __init__(self) -> None:
        self.has_decimal_comma = False
        self.unnamed: set[str] = set()
        self.is_stale = False  # whether a batch was read otherwise than a later one
        self.ids = defaultdict[str, _Shapes](lambda: _Shapes(_OF_IDS))
        self.amounts = defaultdict[str, _Shapes](lambda: _Shapes(_OF_AMOUNTS))
        self.values = defaultdict[str, _Shapes](lambda: _Shapes(_OF_VALUES))

    def decide(self, column: _Shapes, reading: str) -> None:
        self.is_stale |= column.reading not in (None, reading)
        column.reading = reading

    def findings(self) -> Iterator[Finding]:
        for header, column in self.ids.items():
            yield from column.findings(header, self._bad_ids(set(column.counts)))
        for header, column in self.amounts.items():
            fixes = self._bad_numbers(set(column.counts), may_mix=True)
            yield from column.findings(header, fixes)
        for header, column in self.values.items():
            counts = column.counts
            if header in self.unnamed:
                is_index = header == "column 1" or header.startswith("Unnamed")  # as pandas counts
                odd = counts.keys() - ({"whole"} if is_index else set())
                yield from column.findings(header, dict.fromkeys(odd, _NAMELESS))
            elif column.reading == "numbers":
                yield from column.findings(header, self._bad_numbers(set(counts), may_mix=False))
            elif 2 * sum(counts[shape] for shape in (*_NUMBERS, "unit")) > counts.total():
                # One odd cell makes a whole column text. That may be right, as with the sizes 38,
                # 40 and XL, but it must not happen in silence.
                odd_one = "word" if "word" in counts else "unit"
                yield from column.findings(header, {odd_one: _NOW_TEXT}, is_error=False)

    def _bad_ids(self, seen: set[str]) -> dict[str, str]:
        grouped = {"grouped", "dotted"} if self.has_decimal_comma else {"grouped"}
        fixes = {"rounded": f"a spreadsheet has rounded this id; {_AS_TEXT}"}
        if seen <= {"digits", *grouped}:
            fixes |= dict.fromkeys(
                grouped, f"a spreadsheet has grouped this id's digits; {_AS_TEXT}"
            )
        return fixes

    def _bad_numbers(self, seen: set[str], may_mix: bool) -> dict[str, str]:
        fixes = {
            "grouped": _UNGROUPED,
            "accounting": "write a negative number as -3.5",
            "infinite": "write a finite number",
        }
        # 1,234 alone could be either. Beside 0,5 or 12,25 its comma is a decimal one.
        if not self.has_decimal_comma or "comma" not in seen or ("point" in seen and not may_mix):
            fixes |= {"comma": _UNGROUPED, "comma or group": _UNGROUPED}
        if self.has_decimal_comma and "point" not in seen:
            fixes["point or group"] = _POINT
        return fixes


class UntypedBatch(Batch):
    """Rows of CSV, in which every cell is text."""

    def __init__(self, columns: LazyColumns, lines: pl.Series, spellings: Spellings) -> None:
        super().__init__(columns, lines, is_caseless=True)
        self._spellings = spellings

    def ids(self, header: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        column, cells = self._spellings.ids[header], cells.cast(pl.String)
        if "word" in column.counts:  # only a rounded one can still matter
            is_odd = cells.str.contains("+", literal=True)
        else:
            is_odd = cells.cast(pl.UInt64, strict=False).is_null()
        seen = column.note(cells.filter(is_odd), origins.filter(is_odd))
        is_floats = "float" in seen and "word" not in seen
        if "float" in seen:  # no other cell depends on it
            self._spellings.decide(column, "floats" if is_floats else "words")
        return cells.str.strip_suffix(".0") if is_floats else cells

    def numbers(self, header: str, cells: pl.Series, origins: pl.Series) -> pl.Series:
        if not self._spellings.has_decimal_comma or cells.dtype != pl.String:
            return cells
        self._spellings.amounts[header].note(cells, origins)
        return cells.str.replace(r"^(-?\d+),(\d+)$", "$1.$2")

    def values(self, header: str, column: Column, origins: pl.Series) -> list[Any]:
        if isinstance(column, list):
            if not parse_path(header).pattern:  # JSON in a cell, which has its own types
                return column
            column = as_cells([SEVERAL.join(matches or ()) for matches in column])
        if header.lower().endswith((":token_seq", ":float_seq")):  # as RecBole says so
            return as_list(column.str.split(" "))
        shapes, plain = self._spellings.values[header], in_ascii(column)
        reading = _reading(shapes.note(plain, origins))
        if not column.count() or header in self._spellings.unnamed:
            return [None] * len(column)
        self._spellings.decide(shapes, reading)
        if reading == "numbers":
            return list(map(_number, plain.str.replace(",", ".", literal=True).to_list()))
        if reading == "flags":
            return as_list(column.str.to_lowercase() == "true")
        if reading == "lists":
            texts = (text if text and text.startswith("[") else "[]" for text in column)
            return [text if (own := printed_list(text)) is None else own for text in texts]
        return as_list(column)


def _reading(seen: set[str]) -> str:
    if seen in ({"flag"}, {"list"}, {"list", "gap"}):
        return "flags" if "flag" in seen else "lists"
    # NA is a gap among numbers, but among words it may be Namibia.
    return "numbers" if seen & _NUMBERS and seen <= _NUMBERS | {"gap", "infinite"} else "words"


def _number(text: str | None) -> Any:
    if text and text.removeprefix("-").isdigit():
        # Beyond 64 bits it is a code, not a quantity, and its digits are the same category.
        return int(text) if len(text) <= 20 and abs(int(text)) < 2**63 else text
    try:
        return float(text or "")
    except ValueError:
        return None
