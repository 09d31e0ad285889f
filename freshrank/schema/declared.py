"""Which attributes are declared as text or as vectors, and what makes a value of theirs bad."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshrank.messages import MAX_VALUES, Attributes, Value
from freshrank.schema.spelling import normal_name

AttributeType = Literal["text", "vector"]

MAX_VECTORS = 4  # declared
MAX_LENGTH = 4096  # numbers in a vector
_LARGEST = 1e30


class Declared(NamedTuple):
    """The normal names of the attributes that hold text, and of those that hold vectors."""

    texts: frozenset[str] = frozenset()
    vectors: frozenset[str] = frozenset()

    @staticmethod
    def of(types: Mapping[str, AttributeType]) -> "Declared":
        texts = frozenset(name for name in types if types[name] == "text")
        return Declared(texts, frozenset(types) - texts)

    def holds(self, name: str) -> bool:
        if not (self.texts or self.vectors):
            return False
        return (own := normal_name(name)) in self.texts or own in self.vectors

    def fault(self, what: str, values: Attributes | None) -> str | None:
        """Why these attributes or this context, which are called `what`, cannot be used."""
        count = 0
        for name, value in (values or {}).items():
            if not self.holds(name):
                count += len(value) if isinstance(value, list) else 1
            elif normal_name(name) in self.vectors:
                try:
                    vector_of(value)
                except ValueError as error:
                    return f"`{name}` is declared as a vector, but {error}"
        if not values or count <= MAX_VALUES:
            return None
        plain = {name: value for name, value in values.items() if not self.holds(name)}
        return f"{what} has {count} values; the limit is {MAX_VALUES}{embedding_advice(plain)}"


UNDECLARED = Declared()


def embedding_advice(values: Attributes) -> str:
    """What to add to a refusal of too many values, if the longest list of them may be a vector."""
    lengths = {}
    for name, value in values.items():
        with suppress(ValueError):
            lengths[name] = len(vector_of(" ".join(map(str, value)))) if type(value) is list else 0
    if max(lengths.values(), default=0) < 2:
        return ""
    return f". If it is an embedding, {how_to_declare(max(lengths, key=lengths.__getitem__))}"


def how_to_declare(name: str) -> str:
    key = name[:60] if re.fullmatch(r"[A-Za-z0-9_-]+", name) else f'"{name[:60]}"'
    return f'declare {key} = "vector" under [attributes]'


def vector_of(value: Value | list[Value]) -> NDArray[np.float64]:
    """A list of numbers, or text that lists them. It is empty for none. Raises `ValueError`."""
    parts: Sequence[Value]
    if isinstance(value, str):
        text = value.strip().strip("[](){}").strip()
        parts = text.split(next((mark for mark in "|;," if mark in text), None))
    else:
        parts = value if isinstance(value, list) else [] if value is None else [value]
        if not set(map(type, parts)) <= {int, float}:
            odd = next(one for one in parts if type(one) not in (int, float))
            raise ValueError(
                f"it holds {'a null or NaN' if odd is None else repr(odd)[:40]}; give only numbers"
            )
    if len(parts) > MAX_LENGTH:
        raise ValueError(f"it has {len(parts):,} numbers; the limit is {MAX_LENGTH:,}")
    try:
        numbers = np.array(parts, np.float64)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"it is no list of numbers ({str(error)[:80]})") from None
    if not np.abs(numbers).max(initial=0) <= _LARGEST:
        odd = numbers[~(np.abs(numbers) <= _LARGEST)][0]
        raise ValueError(f"it holds {odd}; give finite numbers, up to {_LARGEST:g}")
    return numbers
