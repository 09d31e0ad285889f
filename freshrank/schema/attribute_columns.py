"""The attributes of many items or users, column by column: each distinct cell is read once."""

from array import array
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from types import NoneType
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, concat, length, take
from freshrank.messages import Attributes, Value
from freshrank.schema import tokens
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import Side, tokens_of
from freshrank.schema.keys import key_of, keys_of
from freshrank.schema.spelling import normal_name, normal_text
from freshrank.schema.vocabulary import MAX_VALUES_OF_A_FIELD, VOCABULARY


class Field(NamedTuple):
    """One attribute's column: its distinct cells, and which of them each row has."""

    values: list[Value | list[Value]]  # None is an empty cell
    codes: Array  # [rows] indices into them


class AttributeColumns(Mapping[str, Attributes]):
    """Each id's attributes. Dicts are made only for a reader who asks for them."""

    def __init__(self, ids: list[str], fields: dict[str, Field]) -> None:
        self.ids, self.fields = ids, fields

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[str]:
        return iter(self.ids)

    def __getitem__(self, name: str) -> Attributes:
        return self._by_id[name]

    @cached_property
    def _by_id(self) -> dict[str, Attributes]:
        return dict(zip(self.ids, as_dicts(self.fields, np.arange(len(self))), strict=True))


def as_dicts(fields: Mapping[str, Field], rows: Array) -> list[Attributes]:
    records: list[Attributes] = [{} for _ in range(len(rows))]
    for name, (values, codes) in fields.items():
        for record, code in zip(records, codes[rows].tolist(), strict=True):
            if (value := values[code]) is not None:
                record[name] = value.copy() if isinstance(value, list) else value
    return records


def tokens_of_each(
    side: Side, records: Mapping[str, Attributes], declared: Declared = UNDECLARED
) -> Ragged:
    """A row of `tokens_of` for each id."""
    if not isinstance(records, AttributeColumns) or not records.fields:
        return _of_records(side, records.values(), declared)
    fields = sorted(records.fields.items())
    plain = {name: field for name, field in fields if not declared.holds(name)}
    distinct = [_tokens_of_values(side, name, field.values) for name, field in plain.items()]
    codes = [field.codes for field in plain.values()]
    if content := {name: field for name, field in fields if name not in plain}:
        codes.append(np.arange(len(records)))
        distinct.append(_of_records(side, as_dicts(content, codes[-1]), declared))
    offsets = np.cumsum([0, *map(length, distinct[:-1])])
    cells = take(concat(distinct), (np.column_stack(codes) + offsets).ravel())
    return Ragged(cells.starts[:: len(codes)].copy(), cells.values)


def _of_records(side: Side, records: Iterable[Attributes], declared: Declared) -> Ragged:
    """As bytes meanwhile, which take a fifth of the room of Python's integers."""
    return Ragged.from_words(
        [array("q", tokens_of(side, one, declared)).tobytes() for one in records]
    )


def _tokens_of_values(side: Side, field: str, values: list[Value | list[Value]]) -> Ragged:
    """Columns of ids and of durations have a value of their own in almost every row."""
    types = set(map(type, values))
    if types - {NoneType} not in ({str}, {int}):
        return Ragged.of([tokens_of(side, {field: value}) for value in values])
    filled, is_filled = values, np.ones(len(values), bool)
    if NoneType in types:
        filled = [value for value in values if value is not None]
        is_filled = np.array([value is not None for value in values])
    name = f"{side}.{normal_name(field)}"
    field_key, texts = key_of(name), list(map(str, filled))
    if not all(map(str.isascii, texts)):
        texts = list(map(normal_text, texts))
    each = [field_key & tokens.FIELD_MASK | keys_of(texts) & tokens.VALUE_MASK]
    for token, text in zip(each[0][:MAX_VALUES_OF_A_FIELD].tolist(), texts, strict=False):
        VOCABULARY.note(token, name, text)
    if int in types:
        bits = np.array(filled, np.float64).astype(np.float32).view(np.int32).astype(np.int64)
        each.append(tokens.number(field_key, 0) + np.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    return Ragged.sized(len(each) * is_filled, np.column_stack(each).ravel())
