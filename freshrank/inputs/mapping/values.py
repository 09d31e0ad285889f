"""Attributes, contexts and features, as JSON objects of plain values."""

import math
import re
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from freshrank.config.mapping import WHOLE, Values
from freshrank.config.mapping.paths import MATCHING
from freshrank.inputs.mapping.batch import Batch, Column, as_json, as_list, taken
from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import numbered
from freshrank.messages import MAX_MESSAGE_BYTES, Attributes
from freshrank.schema.declared import Declared, vector_of
from freshrank.schema.spelling import normal_name

SEVERAL = "|"  # separates the values in one cell of a table
MAX_BYTES = MAX_MESSAGE_BYTES - 16 * 1024  # leaves room in a message for its ids and names
NESTED = "holds objects or lists within a list; map a path into it, such as tags[].name"
_MAX_DEPTH = 8
_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")
_PLAIN = {str, int, bool}
_encode = msgspec.json.Encoder(enc_hook=str).encode


class Named(NamedTuple):
    """A column that holds one value of each record, or an object of them."""

    name: str  # "" if only the names within its objects count
    header: str
    column: Column


def columns_of(batch: Batch, values: Values, used: Collection[str]) -> Iterator[Named]:
    """A column in `used` is mapped to something else, and so is no part of any object."""
    for name, paths in values:
        if (found := batch.find(paths)) is not None:
            yield Named(name, batch.header(paths[0]), found)
        for path in paths:
            if path == WHOLE and any(batch.root(x)[0] or any(batch.below(x)) for x in paths[:-1]):
                break
            for inner, own in batch.below(path):
                is_apart = path == WHOLE and own.partition(".")[0] == "attributes"
                if own not in used and not is_apart and (column := batch.find((own,))) is not None:
                    inner = _RECBOLE_TYPE.sub("", inner)
                    yield Named(f"{name}.{inner}" if name else inner, batch.header(own), column)


def without(columns: list[Named], paths: Collection[str]) -> tuple[list[Named], set[str]]:
    """The columns that are not at these paths, and the names, in lower case, of the values in
    their objects that are."""
    places, kept, names = [path.partition(MATCHING)[0].lower() for path in paths], [], set()
    for one in columns:
        header = one.header.partition(MATCHING)[0].lower()
        if not any(f"{place}[".startswith(f"{header}[") for place in places):
            kept.append(one)
            for inner in filter(None, (f".{x}".partition(f".{header}.")[2] for x in places)):
                names.add(f"{one.name.lower()}.{inner}" if one.name else inner)
    return kept, names


class ValueReader:
    """Makes each distinct set of values once, and leaves out whatever a message could not hold."""

    def __init__(self, declared: Declared, is_tabular: bool, lengths: dict[str, int]) -> None:
        """`lengths` remembers that of each vector."""
        self._declared, self._is_tabular, self._lengths = declared, is_tabular, lengths

    def read(
        self,
        batch: Batch,
        columns: list[Named],
        records: pl.Series,
        left_out: Callable[[int, str, str], None],
    ) -> tuple[list[Attributes], Array]:
        """The distinct objects, and which of them each row has. Row i is of `records[i]`.

        `left_out` is told a record, a value's name, and why.
        """
        if all(isinstance(one.column, pl.Series) for one in columns):
            frame = pl.DataFrame({str(n): one.column for n, one in enumerate(columns)})
            keys = frame.hash_rows().to_numpy().view(np.int64)
        else:
            rows = zip(*(as_list(one.column) for one in columns), strict=True)
            keys = np.fromiter(map(hash, map(_encode, rows)), np.int64)
        codes, firsts = numbered(keys)
        owners = records[firsts]
        objects: list[Attributes] = [{} for _ in firsts]
        for name, header, column in columns:
            cells = taken(column, pl.Series(firsts))
            is_content = self._declared.holds(name)
            found = (
                as_list(cells) if is_content else batch.values(header, cells, batch.origins[owners])
            )
            for at, (value, own) in enumerate(zip(found, objects, strict=True)):
                if name and type(value) in _PLAIN and not self._needs_tidying(value, is_content):
                    own[name] = value
                elif value is not None:
                    for inner, why in self._add(own, name, value, _MAX_DEPTH):
                        left_out(owners[at], inner or header, why)
        for at, own in enumerate(objects):
            for name, why in self._trim(own):
                left_out(owners[at], name, why)
        return objects, codes

    def _is_vector(self, name: str) -> bool:
        return normal_name(name) in self._declared.vectors

    def _needs_tidying(self, value: Any, is_content: bool) -> bool:
        if not self._is_tabular or type(value) is not str:
            return False
        return (SEVERAL in value and not is_content) or value != value.strip() or len(value) < 3

    def _add(self, own: Attributes, name: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
        if isinstance(value, list) and value and all(map(_is_pair, value)):
            value = {str(one["name"]): one.get("value") for one in value}
        if isinstance(value, dict) and depth:
            for key, inner in value.items():
                key = str(key).strip().lower() if self._is_tabular else str(key)
                yield from self._add(own, f"{name}.{key}" if name else key, inner, depth - 1)
            return
        parts = list(map(as_json, value)) if isinstance(value, list) else [as_json(value)]
        types = set(map(type, parts))
        if types & {dict, list} or (not name and any(parts)):
            yield name, NESTED if name else "is no object; give it a name, as in { tab = PATH }"
        elif float in types and not all(math.isfinite(x) for x in parts if type(x) is float):
            yield name, "is infinite; write a finite number"
        elif self._is_tabular and not self._declared.holds(name):
            pieces = (y for x in parts for y in (x.split(SEVERAL) if type(x) is str else [x]))
            parts = [x.strip() if type(x) is str else x for x in pieces]
            if parts := [x for x in parts if x not in (None, "", r"\N")]:
                own[name] = parts if len(parts) > 1 else parts[0]
        elif name and parts and parts != [None]:
            own[name] = parts if isinstance(value, list) else parts[0]

    def _trim(self, own: Attributes) -> Iterator[tuple[str, str]]:
        """Drop a bad vector, and then the largest values until the rest fit."""
        while fault := self._declared.fault("the row", own) or _too_large(own):
            alone = (name for name in own if self._declared.fault("", {name: own[name]}))
            name = next(alone, None) or max(own, key=lambda name: len(_encode(own[name])))
            del own[name]
            yield name, f"cannot be kept: {fault}"
        for name in (
            filter(self._is_vector, own) if self._is_tabular and self._declared.vectors else ()
        ):
            size = len(vector_of(own[name]))
            if size and size != (usual := self._lengths.setdefault(name, size)):
                yield (
                    name,
                    f"has {size} numbers, but the rows before it have {usual}; give all one length",
                )


def _is_pair(value: Any) -> bool:
    return isinstance(value, dict) and "name" in value and "value" in value


def _too_large(own: Attributes) -> str | None:
    size = len(_encode(own))
    return (
        f"the row's values take {size:,} bytes; keep to {MAX_BYTES:,}" if size > MAX_BYTES else None
    )
