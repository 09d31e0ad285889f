"""From the SQL of a `where` to its tree. Only what is named here gets through."""

import math
import re
from contextlib import suppress
from functools import lru_cache
from typing import Any, cast, get_args

from sqlglot import Dialect, Token, TokenType, exp
from sqlglot.errors import ParseError, TokenError

from freshrank.errors import RuleError
from freshrank.rules.tree import (
    Arithmetic,
    Condition,
    Field,
    Logic,
    Operand,
    Predicate,
    Side,
    Written,
)
from freshrank.rules.values import number_in
from freshrank.schema.spelling import normal_name

MAX_LENGTH = 4000
MAX_DEPTH = 16
MAX_FIELDS = 64  # each mention counts, since each costs a pass over the items

_ARITHMETIC: dict[type, Any] = {
    exp.Add: "add",
    exp.Sub: "subtract",
    exp.Mul: "multiply",
    exp.Div: "divide",
}
_NESTING = {TokenType.L_PAREN: 1, TokenType.R_PAREN: -1}
_WORDS = "AND OR NOT IN IS BETWEEN NULL TRUE FALSE STRING NUMBER"
_SIGNS = "EQ NEQ LT LTE GT GTE PLUS DASH STAR SLASH COMMA DOT L_PAREN R_PAREN"
_ALLOWED = {TokenType[name] for name in f"{_WORDS} {_SIGNS}".split()}
_NO_ATTRIBUTE = (
    "is no attribute; write item.NAME, user.NAME or context.NAME, and put text in single quotes"
)
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep; write it flatter"
_SUPPORTED = "use =, <>, <, <=, >, >=, IN, BETWEEN, IS NULL, AND, OR, NOT, +, -, * and /"
_INSTEAD = {
    "NOW|CURRENT_(DATE|TIMESTAMP)": "a rule has no clock, so use max_age, or write out the time",
    "COALESCE|IFNULL": "allow for a missing value as in user.age IS NULL OR user.age >= 18",
    "ANY|CONTAINS|ARRAY_CONTAINS": "look in a list as in 'sale' IN item.tags",
}
_UNQUOTED_DATE = re.compile(r"\d{4} - \d\d - \d\d")


@lru_cache(maxsize=1024)
def parse(text: str) -> Condition:
    """Raise a `RuleError` that names the offending part, if there is one."""
    if len(text) > MAX_LENGTH:
        raise RuleError(f"it has {len(text):,} characters, and the limit is {MAX_LENGTH:,}")
    try:
        root = _read(text)
        if (count := len(list(root.find_all(exp.Column)))) > MAX_FIELDS:
            raise RuleError(f"it names attributes {count} times, and the limit is {MAX_FIELDS}")
        return _condition(root, 0)
    except RecursionError:
        raise RuleError(_TOO_DEEP) from None


def _read(text: str) -> Any:
    sql = Dialect()
    try:
        _screen(tokens := sql.tokenize(text))
        # Parsed as a condition, the text cannot be taken for a statement.
        found = sql.parser().parse_into(exp.Condition, tokens, text)
    except TokenError:
        raise RuleError("a quote or a comment is never closed") from None
    except ParseError as error:
        if isinstance(error.__cause__, RecursionError):
            raise RuleError(_TOO_DEEP) from None
        near = "".join(one["highlight"] or "" for one in error.errors[:1]) or text
        raise RuleError(f"it is not valid SQL at `{_short(near)}`; {_SUPPORTED}") from None
    if len(found) != 1 or found[0] is None:
        raise RuleError("it must be one condition, such as item.lang = user.lang")
    return found[0]


def _screen(tokens: list[Token]) -> None:
    """The parser must see nothing else: over some SQL, such as nested casts, it takes hours."""
    kinds, depth = [None, *(token.token_type for token in tokens), None], 0
    for at, (before, token, after) in enumerate(zip(kinds, tokens, kinds[2:], strict=False)):
        kind, shown = token.token_type, f"`{_short(token.text)}`"
        run = [one.text for one in tokens[at : at + 5]]
        if kind == TokenType.NUMBER and _UNQUOTED_DATE.fullmatch(" ".join(run)):
            raise RuleError(f"`{''.join(run)}` is a subtraction; put a date in single quotes")
        if (depth := depth + _NESTING.get(kind, 0)) > MAX_DEPTH:
            raise RuleError(_TOO_DEEP)
        is_name = before == TokenType.DOT and after != TokenType.L_PAREN
        is_side = after == TokenType.DOT and token.text.lower() in get_args(Side)
        if is_name or is_side or kind in _ALLOWED:
            continue
        for words, advice in _INSTEAD.items():
            if kind != TokenType.IDENTIFIER and re.fullmatch(words, token.text.upper()):
                raise RuleError(f"{shown} is not supported; {advice}")
        if kind in (TokenType.VAR, TokenType.IDENTIFIER) and after != TokenType.L_PAREN:
            raise RuleError(f"{shown} {_NO_ATTRIBUTE}")
        raise RuleError(f"{shown} is not supported; {_SUPPORTED}")


def _condition(node: Any, depth: int) -> Condition:
    if (depth := depth + 1) > MAX_DEPTH:
        raise RuleError(_TOO_DEEP)
    node = _bare(node)
    match node:
        case exp.And() | exp.Or():
            parts = tuple(_condition(part, depth) for part in node.flatten(unnest=False))
            return Logic("and" if isinstance(node, exp.And) else "or", parts)
        case exp.Not():
            return Logic("not", (_condition(node.this, depth),))
        case exp.Boolean():
            return bool(node.this)
        case exp.Column():
            return Predicate("true", (_field(node),))
        case exp.EQ() | exp.NEQ():
            equal = _equal(_operand(node.this, depth), _operand(node.expression, depth))
            return equal if isinstance(node, exp.EQ) else Logic("not", (equal,))
        case exp.LT() | exp.LTE() | exp.GT() | exp.GTE():
            sides = _number(node.this, depth), _number(node.expression, depth)
            sides = sides if isinstance(node, exp.LT | exp.LTE) else sides[::-1]
            return Predicate("less" if isinstance(node, exp.LT | exp.GT) else "less_equal", sides)
        case exp.Between() if _only(node, "this", "low", "high"):
            low, value, high = (_number(node.args[one], depth) for one in ("low", "this", "high"))
            ends = Predicate("less_equal", (low, value)), Predicate("less_equal", (value, high))
            return Logic("and", ends)
        case exp.In() if _only(node, "this", "field", "expressions"):
            return _among(node, depth)
        case exp.Is() if _only(node, "this", "expression"):
            return _is(node, depth)
        case exp.Literal() | exp.Neg() | exp.Add() | exp.Sub() | exp.Mul() | exp.Div():
            raise _refusal(
                node, "is a value, where a condition must stand; compare it with something"
            )
    raise _refusal(node, f"is not supported; {_SUPPORTED}")


def _among(node: Any, depth: int) -> Condition:
    given = [node.args["field"]] if node.args.get("field") else node.expressions
    if not given:
        raise _refusal(node, "has an empty list; give it a value, or leave the condition out")
    value, choices = _operand(node.this, depth), [_operand(one, depth) for one in given]
    if isinstance(value, Arithmetic):
        raise _refusal(node, "is not supported; compare arithmetic by =, or by BETWEEN")
    written = tuple(v for one in choices if isinstance(one, Written) for v in one.values)
    sets: list[Operand] = [one for one in choices if not isinstance(one, Written)]
    sets += [Written(written)] if written else []
    return Logic("or", tuple(_equal(value, one) for one in sets))


def _equal(left: Operand, right: Operand) -> Condition:
    if not (isinstance(left, Arithmetic) or isinstance(right, Arithmetic)):
        return Predicate("in", (left, right))
    both_ways = Predicate("less_equal", (left, right)), Predicate("less_equal", (right, left))
    return Logic("and", both_ways)


def _is(node: Any, depth: int) -> Condition:
    value = _operand(node.this, depth)
    missing, true = Predicate("null", (value,)), Predicate("true", (value,))
    if isinstance(node.expression, exp.Null):
        return missing
    if not isinstance(node.expression, exp.Boolean):
        raise _refusal(node, "is not supported; IS takes NULL, TRUE or FALSE")
    wanted = true if node.expression.this else Logic("not", (true,))
    return Logic("and", (Logic("not", (missing,)), wanted))


def _operand(node: Any, depth: int) -> Operand:
    if (depth := depth + 1) > MAX_DEPTH:
        raise RuleError(_TOO_DEEP)
    node = _bare(node)
    match node:
        case exp.Column():
            return _field(node)
        case exp.Boolean():
            return Written((int(node.this),))
        case exp.Literal():
            return Written((node.this if node.is_string else _numeral(node, 1),))
        case exp.Neg() if isinstance(node.this, exp.Literal) and not node.this.is_string:
            return Written((_numeral(node.this, -1),))
        case exp.Neg():
            return Arithmetic("subtract", (Written((0,)), _number(node.this, depth)))
        case exp.Null():
            raise _refusal(node, "equals nothing; write IS NULL or IS NOT NULL")
    if type(node) not in _ARITHMETIC:
        raise _refusal(node, f"is not supported as a value; {_SUPPORTED}")
    sides = _number(node.this, depth), _number(node.expression, depth)
    return Arithmetic(_ARITHMETIC[type(node)], sides)


def _number(node: Any, depth: int) -> Operand:
    operand = _operand(node, depth)
    if isinstance(operand, Written) and math.isnan(number_in(operand.values[0])):
        raise _refusal(node, "is no number and no ISO 8601 time, so it has no order; use = or IN")
    return operand


def _numeral(node: Any, sign: int) -> int | float:
    with suppress(ValueError):
        if math.isfinite(number := float(node.this)):
            return sign * (int(node.this) if node.this.isdecimal() else number)
    raise _refusal(node, "is no number that can be used")


def _field(node: Any) -> Field:
    side = node.table.lower()
    if side not in get_args(Side) or node.db or not isinstance(node.this, exp.Identifier):
        raise _refusal(node, _NO_ATTRIBUTE)
    return Field(cast(Side, side), normal_name(node.name))


def _bare(node: Any) -> Any:
    while isinstance(node, exp.Paren):
        node = node.this
    return node


def _only(node: Any, *names: str) -> bool:
    """Whether it has no clause that would be passed over, such as a subquery."""
    return all(name in names for name, given in node.args.items() if given)


def _refusal(node: Any, reason: str) -> RuleError:
    return RuleError(f"`{_short(node.sql())}` {reason}")


def _short(text: str) -> str:
    return text if len(text) <= 80 else f"{text[:79]}…"
