"""Fields whose values look like lists, vectors, sentences or numbers, but are not read as such."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec

from freshrank.messages import Attributes, Value
from freshrank.rules.tree import PUBLISHED
from freshrank.schema.declared import Declared, how_to_declare
from freshrank.schema.spelling import normal_name, normal_text

Side = Literal["item", "user", "context", "feature"]
Shape = Literal["list", "vector", "sentence", "number", "object", "time", "spelling"]

SAMPLE = 100  # records, by which a field is judged
_MOST_FIELDS, _MOST_REPORTED, _CHARACTERS = 300, 5, 200
_OWNERS = {"item": "items' attribute", "user": "users' attribute", "context": "context field"}
_OWNERS["feature"] = "shown items' feature"
_FEW_CATEGORIES = 30  # with more, the field may be free text, which has every spelling

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = re.compile(rf"(?:array\()?[\[({{]*\s*(?:{_NUMBER}[\s,;|]+){{2}}{_NUMBER}(?![\w.])")
# A range, a place on the map, or one number with a decimal comma or with thousands.
_BOUND = rf"(?:[$€£]?{_NUMBER}[^\s,()\[\]]{{0,3}}|[-+]?(?:inf|Inf|∞))"
_QUANTITY = re.compile(
    rf"[\[(]{_BOUND}, ?{_BOUND}[\])]|{_NUMBER}, ?{_NUMBER}|\D?\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?"
)
_PRINTED = re.compile(r"""[\[({]\s*['"]|\[[^\[\]]+,[^\[\]]+\]$|\{[^{}:]+,[^{}:]+\}$""")
_OBJECT = re.compile(r"""\[?\{\s*['"][^'"]+['"]\s*:""")
_MARKS = re.compile(r"\s*[,;|/]\s*")
_HASHTAGS = re.compile(r"#\w+(?: ?#\w+)+")
_UNSPACED = re.compile(r"[^\s,;|]+(?:[,;|][^\s,;|]+)+")
_CODES = re.compile(r"(?=.*(?:[a-z]_?\d|_[a-z]))[a-z\d_]+(?: [a-z\d_]+)+|\d+(?: \d+){2,}")
_VERSION = re.compile(r"(?i)version|release|build|(^|_)(os|ver|sdk)$")
_WORD = re.compile(r"(?<!\S)[^\W\d_]+(?:['\u2019-][^\W\d_]+)*[.,:;!?]*(?!\S)")
_SYLLABLE = re.compile(r"[\u0e00-\u0e7f\u3040-\u30ff\u4e00-\u9fff]")  # of unspaced scripts


class Lookalike(msgspec.Struct, frozen=True):
    """A field whose values have a shape that the model does not see."""

    side: Side
    field: str
    shape: Shape
    example: str = ""

    def __str__(self) -> str:
        example = f", such as {self.example!r}" if self.example else ""
        field = f"The {_OWNERS[self.side]} {self.field!r}"
        if self.shape == "time":
            return (
                f"{field} has values that are no times{example}, so ages do not count from it; "
                "write ISO 8601, such as 2026-01-31T18:30:00Z, or an epoch time."
            )
        if self.shape == "spelling":
            return (
                f"{field} has one value in several spellings{example}, but each is a category of "
                "its own; write them alike."
            )
        found = f"{field} holds what look like {self.shape}s"
        declare = how_to_declare(self.field)
        if self.shape == "vector":
            return f"{found}{example}, but they are not read as vectors; {declare}."
        remedy = declare.replace('= "vector"', '= "text"') + ", or leave it out"
        if self.shape == "number":
            remedy = "give them without quotes, so that they have an order"
        elif self.shape == "object":
            remedy = "send JSON that is not in quotes, or give each of its fields a column"
        elif self.shape == "list":
            remedy = (
                "send a JSON array, separate a cell's values with |, or in [sources] map a "
                f"pattern that finds each one, such as `{self.field} ~ [^,]+`"
            )
        return f"{found}{example}, but each is read as one category; {remedy}."


def lookalikes(side: Side, records: Iterable[Attributes], declared: Declared) -> list[Lookalike]:
    """The first few among the fields of a sample of about `SAMPLE` records."""
    fields: dict[str, list[Value | list[Value]]] = defaultdict(list)
    for record in records:
        for name, value in record.items():
            is_judged = isinstance(value, str | list) or _is_birth(side, name)
            if is_judged and value is not None and (name in fields or len(fields) < _MOST_FIELDS):
                fields[name].append(value)
    found = []
    for name, values in fields.items():
        judge = _judge_times if _is_birth(side, name) else _judge
        if (side == "feature" or not declared.holds(name)) and (judged := judge(values)):
            shape, example = judged
            if shape == "number" and _VERSION.search(name):
                continue
            if side == "feature" and shape in ("vector", "sentence"):  # none can be declared
                continue
            shortened = example if len(example) <= 50 else f"{example[:47]}..."
            found.append(Lookalike(side, name[:60], shape, shortened))
    return found[:_MOST_REPORTED]


def _is_birth(side: Side, name: str) -> bool:
    return side == "item" and normal_name(name) == PUBLISHED


def _judge_times(values: list[Value | list[Value]]) -> tuple[Shape, str] | None:
    """A value with digits is meant as a time. A flag or a word such as "draft" is not."""
    from freshrank.rules.values import time_in

    dated = [x for x in values if isinstance(x, str | int | float) and re.search(r"\d\d", str(x))]
    # A year, or a spreadsheet's serial number, would be a second in January 1970.
    times = map(time_in, dated)
    example = _most(dated, (math.isnan(ms) or 0 < ms < 10**8 for ms in times), share=0.2)
    return ("time", example) if example else None


def _judge(values: list[Value | list[Value]]) -> tuple[Shape, str] | None:
    """The shape that they have, if any, and one that has it."""
    lists = [value for value in values if isinstance(value, list) and value]
    if len(set(map(len, lists))) == 1 and (vector := _most(lists, map(_are_fractions, lists))):
        return "vector", vector
    cells = (one for value in values for one in (value[:2] if isinstance(value, list) else [value]))
    every = [one[:_CHARACTERS].strip() for one in cells if isinstance(one, str) and one]
    if not (texts := list(dict.fromkeys(every))):
        return None
    if len(texts) > 1 and all(re.fullmatch(_NUMBER, one) for one in texts):
        fraction = _most(texts, ("." in one for one in texts))  # whole ones may be ids
        return ("number", fraction) if fraction else None
    if vector := _most(texts, (_NUMBERS.match(one) and "." in one for one in texts)):
        return "vector", vector
    if example := _most(texts, map(_OBJECT.match, texts)):
        return "object", example
    if example := _most(texts, map(_HASHTAGS.fullmatch, texts), share=0.2):
        return "list", example
    if example := _most(texts, (_PRINTED.match(t) and not _QUANTITY.fullmatch(t) for t in texts)):
        return "list", example
    if example := _separated(texts):
        return "list", example
    if example := _spaced(texts):
        return "list", example
    # The name of a category can be long too, but it recurs.
    least = 4 if len(texts) > len(every) / 2 and len(texts) >= 10 else 7
    words = (len(_WORD.findall(one)) + len(_SYLLABLE.findall(one)) // 3 for one in texts)
    sentence = _most(texts, (count >= least for count in words))
    if sentence:
        return "sentence", sentence
    twins = "" if lists else _spelled_twice(texts)
    return ("spelling", twins) if twins else None


def _spelled_twice(texts: list[str]) -> str:
    """Words that differ only in case, width or a last period. Codes such as "aB3" may well."""
    known: dict[str, str] = {}
    for text in map(normal_text, texts if len(texts) <= _FEW_CATEGORIES else ()):
        plain = unicodedata.normalize("NFKC", text).casefold().removesuffix(".")
        is_word = len(plain) > 2 and plain.replace(" ", "").isalpha()
        if is_word and known.setdefault(plain, text) != text:
            return f"{known[plain]} and {text}"
    return ""


def _separated(texts: list[str]) -> str:
    """A name such as "Paris, France" is no list, since neither part turns up elsewhere."""
    texts = [one for one in texts if not _QUANTITY.fullmatch(one)]
    parts = [_MARKS.split(one) for one in texts]
    # A slash also parts dates and paths, whose pieces are numbers or empty.
    parts = [
        [text] if "/" in text and not all(part[:1].isalpha() for part in own) else own
        for text, own in zip(texts, parts, strict=True)
    ]
    lasts = {own[-1] for own in parts if len(own) > 1}  # in "Home/Tools", each keeps its level
    is_listed = (
        len(own) > 1
        and "://" not in text
        and all(part.count(" ") < 3 for part in own)
        and (moves or _UNSPACED.fullmatch(text))
        and not ("/" in text and len({x[0] for x in parts if len(x) > 1} & lasts) < 2)
        for text, own, moves in zip(texts, parts, _moving(parts), strict=True)
    )
    return _most(texts, is_listed, share=0.2)


def _spaced(texts: list[str]) -> str:
    """Only the whole column tells "a t100" or "Drama War" from "Kim Lee" and "user u7"."""
    parts = [one.split() for one in texts]
    if len(texts) < 5 or len({own[0] for own in parts}) == 1:
        return ""
    alone = {own[0] for own in parts if len(own) == 1}
    known = (len(own) > 1 and 2 * len(alone.intersection(own)) > len(own) for own in parts)
    return _most(texts, map(_CODES.fullmatch, texts), 0.6) or _most(texts, known, 0.4)


def _moving(parts: list[list[str]]) -> list[bool]:
    """For each value, whether most of its parts also stand in another place, or alone."""
    places = {(part, at if len(own) > 1 else -1) for own in parts for at, part in enumerate(own)}
    counts = Counter(part for part, _ in places)
    return [2 * sum(counts[part] > 1 for part in own) > len(own) for own in parts]


def _are_fractions(values: list[Value]) -> bool:
    """Those of a table's cell are still text."""
    first = [str(one) for one in values[:20]]
    are_numbers = all(re.fullmatch(_NUMBER, one) for one in first)
    return len(values) >= 3 and are_numbers and any(float(one) % 1 for one in first)


def _most(values: Iterable[object], passes: Iterable[object], share: float = 0.5) -> str:
    """The first that passes, if that share of them does."""
    judged = list(zip(values, passes, strict=True))
    passed = [value for value, passes in judged if passes]
    return str(passed[0]) if passed and len(passed) >= share * len(judged) else ""
