"""Tables like `when`: the values that a record must have, or the comparisons that it must pass."""

import re
from typing import Any, NamedTuple

from freshrank.config.mapping.paths import several

EMPTY, FILLED = "", '!= ""'
_COMPARISON = re.compile(r"(!=|[<>]=?(?=\s*[-+.\d]))\s*(.*)")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")

Operand = str | bool | int | float


class Term(NamedTuple):
    """What one path must hold: one of `values`, if there are any, and every comparison."""

    path: str
    values: tuple[Operand, ...]
    comparisons: tuple[tuple[str, str | float], ...]


Condition = tuple[tuple[Term, ...], ...]  # it holds if all the terms of any one table do
ALWAYS: Condition = ((),)


def condition_of(*tables: dict[str, Any]) -> Condition:
    return tuple(tuple(_term(path, table[path]) for path in table) for table in tables)


def terms_of(*tables: dict[str, Any]) -> tuple[Term, ...]:
    """Each value and each comparison by itself."""
    pairs = ((path, one) for table in tables for path in table for one in several(table[path]))
    return tuple(_term(path, one) for path, one in pairs)


def _term(path: str, wanted: Any) -> Term:
    values, comparisons = [], list[tuple[str, str | float]]()
    for one in several(wanted):
        if not isinstance(one, str | bool | int | float):
            raise ValueError(
                f'give "{path}" a text, a number, true, false, a comparison such as ">= 4", or a '
                'list of them; put a dotted path in quotes, as { "meta.type" = "click" }'
            )
        if not (found := isinstance(one, str) and _COMPARISON.fullmatch(one)):
            values.append(one)
        elif _NUMBER.fullmatch(found[2]):
            comparisons.append((found[1], float(found[2])))
        elif found[1] == "!=":
            comparisons.append(("!=", found[2].strip("\"'")))
        else:
            raise ValueError(f'{one!r} must compare {path} with a bare number, as in ">= 4"')
    if not values and not comparisons:
        raise ValueError(f"{path} has an empty list, which nothing matches")
    return Term(path, tuple(values), tuple(comparisons))
