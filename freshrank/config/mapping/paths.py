"""Paths into a record: `viewer.id`, `cards[0].id`, `cards[].id`, `tags ~ [^,]+`."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

MATCHING = " ~ "
_PATH = re.compile(r"[^.\[\]]+(\[\d*\])*(\.[^.\[\]]+(\[\d*\])*)*")
_STEP = re.compile(r"([^.\[\]]+)|\[(\d*)\]")
Step = str | int | None  # a field, an index in a list, or every index


class Path(NamedTuple):
    """A parsed path. With a `pattern`, it stands for every match in the text that it leads to."""

    place: str
    steps: tuple[Step, ...]  # none if `place` can only be a column's whole name
    pattern: re.Pattern[str] | None


@lru_cache(maxsize=1024)
def parse_path(text: str) -> Path:
    place, _, pattern = text.partition(MATCHING)
    found = _STEP.findall(place) if _PATH.fullmatch(place) else []
    try:
        compiled = re.compile(pattern) if pattern else None
    except re.error as error:
        raise ValueError(f"{pattern!r} is not a regular expression: {error}") from None
    if compiled and compiled.groups > 1:
        raise ValueError(f"{pattern!r} has several groups; write all but one as (?:...)")
    return Path(place, tuple(name or (int(at) if at else None) for name, at in found), compiled)


def check_path(text: str) -> None:
    if not parse_path(text).steps:
        raise ValueError(
            f"{text!r} is not a path; write it like viewer.id, cards[0].id or cards[].id"
        )


def several(value: Any) -> tuple[Any, ...]:
    """A setting that is one thing or a list of them."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)
