"""Fields whose values look like lists, vectors, sentences or numbers, but are not read as such."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Literal

import msgspec

from freshrank.messages import Attributes, Value
from freshrank.schema.declared import Declared, how_to_declare

Side = Literal["item", "user", "context"]
Shape = Literal["list", "vector", "sentence", "number"]

SAMPLE = 100  # records, by which a field is judged
_MOST_FIELDS, _MOST_REPORTED, _CHARACTERS = 300, 5, 200
_OWNERS = {"item": "items' attribute", "user": "users' attribute", "context": "context field"}

_NUMBER = r"[-+]?(?:\d+(?:\.\d*)?|\.\d+)(?:[eE][-+]?\d+)?"
_NUMBERS = re.compile(rf"(?:array\()?[\[({{]*\s*(?:{_NUMBER}[\s,;|]+){{2}}{_NUMBER}(?![\w.])")
# A range, a place on the map, or one number with a decimal comma or with thousands.
_BOUND = rf"(?:[$€£]?{_NUMBER}[^\s,()\[\]]{{0,3}}|[-+]?(?:inf|Inf|∞))"
_QUANTITY = re.compile(
    rf"[\[(]{_BOUND}, ?{_BOUND}[\])]|{_NUMBER}, ?{_NUMBER}|\D?\d{{1,3}}(?:,\d{{3}})+(?:\.\d+)?"
)
_PRINTED = re.compile(r"""[\[({]\s*['"]|\[[^\[\]]+,[^\[\]]+\]$|\{[^{}:]+,[^{}:]+\}$""")
_MARKS = re.compile(r"\s*[,;|]\s*")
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
        found = f"The {_OWNERS[self.side]} {self.field!r} holds what look like {self.shape}s"
        declare = how_to_declare(self.field)
        if self.shape == "vector":
            return f"{found}{example}, but they are not read as vectors; {declare}."
        remedy = declare.replace('= "vector"', '= "text"') + ", or leave it out"
        if self.shape == "number":
            remedy = "give them without quotes, so that they have an order"
        elif self.shape == "list":
            remedy = (
                "send a JSON array, separate a cell's values with |, or map it as "
                f"`{self.field} ~ [^,]+`, which finds every match of the pattern"
            )
        return f"{found}{example}, but each is read as one category; {remedy}."


def lookalikes(side: Side, records: Iterable[Attributes], declared: Declared) -> list[Lookalike]:
    """The first few among the fields of a sample of about `SAMPLE` records."""
    fields: dict[str, list[Value | list[Value]]] = defaultdict(list)
    for record in records:
        for name, value in record.items():
            if isinstance(value, str | list) and (name in fields or len(fields) < _MOST_FIELDS):
                fields[name].append(value)
    found = []
    for name, values in fields.items():
        if not declared.holds(name) and (judged := _judge(values)):
            shape, example = judged
            if shape == "number" and _VERSION.search(name):
                continue
            shortened = example if len(example) <= 50 else f"{example[:47]}..."
            found.append(Lookalike(side, name[:60], shape, shortened))
    return found[:_MOST_REPORTED]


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
    return ("sentence", sentence) if sentence else None


def _separated(texts: list[str]) -> str:
    """A name such as "Paris, France" is no list, since neither part turns up elsewhere."""
    texts = [one for one in texts if not _QUANTITY.fullmatch(one)]
    parts = [_MARKS.split(one) for one in texts]
    is_listed = (
        len(own) > 1
        and "://" not in text
        and all(part.count(" ") < 3 for part in own)
        and (moves or _UNSPACED.fullmatch(text))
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
    return len(values) >= 3 and any(type(one) is float and one % 1 for one in values[:20])


def _most(values: Iterable[object], passes: Iterable[object], share: float = 0.5) -> str:
    """The first that passes, if that share of them does."""
    judged = list(zip(values, passes, strict=True))
    passed = [value for value, passes in judged if passes]
    return str(passed[0]) if passed and len(passed) >= share * len(judged) else ""
