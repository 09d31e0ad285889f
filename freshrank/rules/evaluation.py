"""Which items pass a rule. As in SQL, a condition on a missing value is neither true nor false."""

import math
from collections.abc import Callable
from functools import cache, lru_cache, partial, reduce
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.rules.columns import MISSING, Column, identities_of
from freshrank.rules.tree import (
    Arithmetic,
    Condition,
    Field,
    Known,
    Logic,
    Operand,
    Predicate,
    Written,
    fields_of,
)
from freshrank.rules.values import number_in

Columns = Callable[[Field], Column]

_EXACT = 1 << 53  # beyond it, two whole numbers may be one float


def passing(rule: Condition, columns: Columns, rows: int) -> Array:
    """[rows] bool, for a rule that `bound` has left with only items' fields."""
    found = np.empty(rows, bool)
    with np.errstate(all="ignore"):
        found[:] = _is(True, rule, columns)
    return found


@lru_cache(maxsize=1024)
def bound(rule: Condition, words: tuple[int, ...]) -> Condition:
    """What is left of a rule, given the words of a user and of their context.

    What does not depend on the item is decided, so `user.age >= 18` leaves two rules and not 80.
    """
    with np.errstate(all="ignore"):
        return _bound(rule, cache(partial(Column.of, Ragged.of([words]))))


def _bound(node: Condition, columns: Columns) -> Condition:
    if isinstance(node, Logic):
        return _folded(node.operator, [_bound(part, columns) for part in node.parts])
    if not isinstance(node, Predicate):
        return node
    if not _reads_items(node):
        return next((one for one in (True, False) if np.all(_is(one, node, columns))), None)
    by_text = node.operator == "in"
    return Predicate(node.operator, tuple(_known(part, columns, by_text) for part in node.parts))


def _folded(operator: Any, parts: list[Condition]) -> Condition:
    if operator == "not":
        if isinstance(parts[0], Logic | Predicate):
            return Logic(operator, tuple(parts))
        return None if parts[0] is None else not parts[0]
    decisive = bool(operator == "or")
    if decisive in parts:
        return decisive
    if len(parts := [part for part in parts if part is not (not decisive)]) > 1:
        return Logic(operator, tuple(parts))
    return parts[0] if parts else not decisive


def _known(operand: Operand, columns: Columns, by_text: bool) -> Operand:
    if isinstance(operand, Arithmetic) and _reads_items(operand):
        left, right = (_known(part, columns, by_text) for part in operand.parts)
        return Arithmetic(operand.operator, (left, right))
    if _reads_items(operand) or isinstance(operand, Known):
        return operand
    if isinstance(operand, Written):
        return _written(operand, by_text)
    if by_text and isinstance(operand, Field):
        column = columns(operand)
        identities = {*column.identities.tolist(), *column.several.identities.tolist()}
        return Known(tuple(sorted(identities - {MISSING})))
    number = float(np.ravel(_numbers(operand, columns))[0])
    return Known() if math.isnan(number) else Known(numbers=(number,))


def _written(written: Written, by_text: bool) -> Known:
    """A number also equals a text that holds it, such as "20.00"; a text equals only itself."""
    if not by_text:
        numbers = map(number_in, written.values)
        return Known(numbers=tuple(one for one in numbers if not math.isnan(one)))
    exact = (one for one in written.values if not isinstance(one, str) and abs(one) < _EXACT)
    identities = (one for value in written.values for one in identities_of(value))
    return Known(tuple(identities), tuple(float(one) + 0 for one in exact))


def _is(wanted: bool, node: Condition, columns: Columns) -> Any:
    """Where the condition is known to be true, or known to be false: one bool, or one a row."""
    if isinstance(node, Logic):
        if node.operator == "not":
            return _is(not wanted, node.parts[0], columns)
        join = np.logical_and if wanted == (node.operator == "and") else np.logical_or
        return reduce(join, (_is(wanted, part, columns) for part in node.parts))
    if not isinstance(node, Predicate):
        return node is wanted
    if node.operator == "null":
        return _is_there(node.parts[0], columns) != wanted
    if node.operator == "in":
        one, other = node.parts
        met = _meet(one, other, columns)
        return met if wanted else ~met & _is_there(one, columns) & _is_there(other, columns)
    left = _numbers(node.parts[0], columns)
    if node.operator == "true":
        return abs(left) > 0 if wanted else left == 0
    right = _numbers(node.parts[1], columns)
    if node.operator == "less":
        return left < right if wanted else left >= right
    return left <= right if wanted else left > right


def _meet(left: Operand, right: Operand, columns: Columns) -> Any:
    """Whether the two sides share a value."""
    if isinstance(left, Field) and isinstance(right, Field):
        return columns(left).meets(columns(right))
    left, right = (right, left) if isinstance(right, Field) else (left, right)
    wanted = _values(right, True)
    if isinstance(left, Field):
        return columns(left).has(wanted.identities, wanted.numbers)
    return np.bool_(not set(_values(left, True).identities).isdisjoint(wanted.identities))


def _numbers(operand: Operand, columns: Columns) -> Any:
    if isinstance(operand, Field):
        return columns(operand).numbers
    if isinstance(operand, Arithmetic):
        result = getattr(np, operand.operator)(*(_numbers(one, columns) for one in operand.parts))
        return np.where(np.isfinite(result), result, np.nan)
    numbers = _values(operand, False).numbers
    return np.float64(numbers[0] if numbers else np.nan)


def _is_there(operand: Operand, columns: Columns) -> Any:
    if isinstance(operand, Field):
        return columns(operand).identities != MISSING
    if isinstance(operand, Arithmetic):
        return ~np.isnan(_numbers(operand, columns))
    return operand != Known()


def _values(operand: Operand, by_text: bool) -> Known:
    assert isinstance(operand, Known | Written)
    return operand if isinstance(operand, Known) else _written(operand, by_text)


def _reads_items(node: Condition | Operand) -> bool:
    return any(field.side == "item" for field in fields_of(node))
