"""Attributes as rules read them: exactly, where a token holds a number to only seven digits.

A value is two words. The first is a category's token, which hashes its field and its text, and the
second has the bits of its number as a float64.
"""

import math
import struct
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import chain
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, concat, length, take
from freshrank.messages import Attributes, Value
from freshrank.rules.tree import PUBLISHED, Field, Side
from freshrank.rules.values import as_meant, number_in, text_of, time_in
from freshrank.schema.attribute_columns import AttributeColumns
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.keys import key_of
from freshrank.schema.spelling import normal_name
from freshrank.schema.tokens import FIELD_MASK, VALUE_MASK

MISSING = -1
ID = "id"  # of an item or a user who has no attribute of that name, their own id
BIRTH = Field("item", PUBLISHED.upper())  # `published` as epoch ms; no rule can name it

_FEW = 3  # wanted values, up to which a pass for each is quickest
_SIEVE = 1 << 16


class Several(NamedTuple):
    """Every value of the rows that have more than one. Each array is [values]."""

    rows: Array
    identities: Array
    numbers: Array


class Column(NamedTuple):
    """One attribute of some items, or of one user."""

    identities: Array  # [rows] the hash of the first value's text, or MISSING
    numbers: Array  # [rows] NaN unless there is one value, and it has a number
    several: Several

    @staticmethod
    def of(values: Ragged, field: Field) -> "Column":
        """From each row's words."""
        words, bits = values.values[::2], values.values[1::2]
        own = np.flatnonzero(words & FIELD_MASK == field_bits(field))
        rows = np.searchsorted(values.starts, 2 * own, "right") - 1
        identities, numbers = words[own] & VALUE_MASK, bits[own].view(np.float64)
        several = np.bincount(rows)[rows] > 1
        column = Column(
            np.full(length(values), MISSING),
            np.full(length(values), np.nan),
            Several(rows[several], identities[several], numbers[several]),
        )
        column.identities[rows] = identities
        column.numbers[rows] = np.where(several, np.nan, numbers)
        return column

    def with_rows(self, rows: Array, fresh: "Column") -> "Column":
        """These distinct rows take the values of `fresh`, partly in place."""
        self.identities[rows], self.numbers[rows] = fresh.identities, fresh.numbers
        kept = ~_among(self.several.rows, rows)
        added = fresh.several._replace(rows=rows[fresh.several.rows])
        pairs = zip(self.several, added, strict=True)
        return self._replace(several=Several(*(np.append(old[kept], new) for old, new in pairs)))

    def has(self, identities: Sequence[int], numbers: Sequence[float] = ()) -> Array:
        """[rows]: whether a row has any of these values."""
        found, more = _among(self.identities, identities), self.several
        found[more.rows[_among(more.identities, identities)]] = True
        if numbers:
            found |= _among(self.numbers, numbers)
            found[more.rows[_among(more.numbers, numbers)]] = True
        return found

    def meets(self, other: "Column") -> Array:
        """[rows]: whether a row has a value in both columns."""
        found: Array = (self.identities == other.identities) & (self.identities != MISSING)
        for one, another in ((self.several, other), (other.several, self)):
            found[one.rows[one.identities == another.identities[one.rows]]] = True
        # A hash has 40 bits, which leaves 23 for its row and wraps harmlessly beyond them.
        ours, theirs = (one.rows << 40 ^ one.identities for one in (self.several, other.several))
        found[self.several.rows[_among(ours, theirs)]] = True
        return found


@lru_cache(maxsize=4096)
def field_bits(field: Field) -> int:
    return key_of(str(field)) & FIELD_MASK


def identity_of(value: str | float) -> int:
    return key_of(text_of(value)) & VALUE_MASK


def identities_of(value: str | float) -> tuple[int, ...]:
    """Of a value that may name an item, whose id keeps its spelling: also as it is written."""
    if isinstance(value, str) and value != text_of(value):
        return identity_of(value), key_of(value) & VALUE_MASK
    return (identity_of(value),)


def bits_of(number: float) -> int:
    bits: int = struct.unpack("<q", struct.pack("<d", number + 0.0))[0]  # which is never -0
    return bits


def words_of(
    side: Side, attributes: Attributes | None, declared: Declared = UNDECLARED
) -> list[int]:
    """The words of all the distinct values, but for those of text and vectors."""
    plain = (cell for cell in (attributes or {}).items() if not declared.holds(cell[0]))
    return [word for name, value in plain for word in _words_of_cell(side, name, value)]


def words_of_each(items: Mapping[str, Attributes], declared: Declared) -> Ragged:
    """A row of `words_of` for each item. A file's distinct cells are read once each."""
    fields = items.fields if isinstance(items, AttributeColumns) else {}
    if not (plain := {name: one for name, one in fields.items() if not declared.holds(name)}):
        return Ragged.of([words_of("item", record, declared) for record in items.values()])
    cells = [
        take(Ragged.of([_words_of_cell("item", name, one) for one in values]), codes)
        for name, (values, codes) in plain.items()
    ]
    joined = take(
        concat(cells), np.arange(len(cells) * len(items)).reshape(len(cells), -1).T.ravel()
    )
    return Ragged(joined.starts[:: len(cells)].copy(), joined.values)


def _words_of_cell(side: Side, name: str, cell: Value | list[Value]) -> tuple[int, ...]:
    if not isinstance(cell, list):
        return _words_of_value(side, name, cell)
    distinct = dict.fromkeys(_words_of_value(side, name, one) for one in cell)
    return tuple(chain.from_iterable(distinct))


@lru_cache(maxsize=1 << 14, typed=True)
def _words_of_value(side: Side, name: str, value: Value) -> tuple[int, ...]:
    if value is None or (isinstance(value, float) and not math.isfinite(value)):
        return ()
    bits, is_birth = _named(side, name)
    meant = as_meant(value) if isinstance(value, float) else value
    number = number_in(meant)
    if side == "context" and math.isnan(number):
        return tuple(word for one in identities_of(meant) for word in (bits | one, bits_of(number)))
    words = bits | identity_of(meant), bits_of(number)
    return (*words, field_bits(BIRTH), bits_of(time_in(value))) if is_birth else words


@lru_cache(maxsize=4096)
def _named(side: Side, name: str) -> tuple[int, bool]:
    """That field's bits, and whether it gives an item's birth."""
    field = Field(side, normal_name(name))
    return field_bits(field), field == ("item", PUBLISHED)


def _among(values: Array, wanted: Sequence[float] | Array) -> Array:
    """As `np.isin`, which would sort the values. A sieve leaves it only a few to sort."""
    found = np.zeros(len(values), bool)
    if len(wanted) <= _FEW or not len(values):
        for one in wanted[:_FEW]:
            found |= values == one
        return found
    wanted, sieve = np.asarray(wanted, values.dtype), np.zeros(_SIEVE, bool)
    sieve[_cells(wanted)] = True
    likely = np.flatnonzero(sieve.take(_cells(values)))
    wanted = np.sort(wanted)
    found[likely] = wanted.take(wanted.searchsorted(values[likely]), mode="clip") == values[likely]
    return found


def _cells(values: Array) -> Array:
    """A hash varies in its low bits, and a round number only in its high ones."""
    return (values.view(np.int64) >> 40 if values.dtype == np.float64 else values) & (_SIEVE - 1)
