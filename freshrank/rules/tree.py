"""A rule as a tree. Its nodes are frozen, so equal rules are equal keys of a cache."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

Side = Literal["item", "user", "context"]

PUBLISHED = "published"  # the attribute that an item's age counts from


class Field(NamedTuple):
    """An attribute, such as `item.price`. Its name is in small letters."""

    side: Side
    name: str

    def __str__(self) -> str:
        return f"{self.side}.{self.name}"


@dataclass(frozen=True)
class Written:
    """Values that stand in the rule's own text."""

    values: tuple[str | int | float, ...]  # TRUE and FALSE are 1 and 0


@dataclass(frozen=True)
class Known:
    """Values that are the same for every item. With none, the value is missing."""

    identities: tuple[int, ...] = ()
    numbers: tuple[float, ...] = ()


@dataclass(frozen=True)
class Arithmetic:
    """A sum, difference, product or quotient."""

    operator: Literal["add", "subtract", "multiply", "divide"]
    parts: tuple["Operand", "Operand"]


@dataclass(frozen=True)
class Predicate:
    """A condition on values. `in` is also equality: it asks whether two sides share a value."""

    operator: Literal["in", "less", "less_equal", "true", "null"]
    parts: tuple["Operand", ...]


@dataclass(frozen=True)
class Logic:
    """A condition on other conditions."""

    operator: Literal["and", "or", "not"]
    parts: tuple["Condition", ...]


Operand = Field | Written | Known | Arithmetic
Condition = Predicate | Logic | bool | None  # None is SQL's unknown


def fields_of(node: Condition | Operand) -> frozenset[Field]:
    if isinstance(node, Arithmetic | Predicate | Logic):
        return frozenset[Field]().union(*map(fields_of, node.parts))
    return frozenset([node] if isinstance(node, Field) else [])


def ordered_fields(node: Condition | Operand) -> frozenset[Field]:
    """Those whose size matters, and not only what they equal."""
    if isinstance(node, Logic) or (isinstance(node, Predicate) and node.operator in ("in", "null")):
        inner = (part for part in node.parts if not isinstance(part, Field))
        return frozenset[Field]().union(*map(ordered_fields, inner))
    return fields_of(node)
