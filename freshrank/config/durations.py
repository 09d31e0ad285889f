"""Lengths of time, as settings give them."""

import re
from datetime import timedelta
from typing import Annotated

from pydantic import BeforeValidator, PlainSerializer

_UNIT_MS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
_LONGEST_MS = 3650 * _UNIT_MS["d"]


class Duration(int):
    """Milliseconds, written by people as `250ms`, `10s`, `5m`, `1h` or `2d`."""

    @classmethod
    def parse(cls, text: object) -> "Duration":
        if isinstance(text, Duration):
            return text
        if isinstance(text, timedelta):
            text = f"{text // timedelta(milliseconds=1)}ms"
        if text in (0, "0"):
            return cls(0)
        match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|s|m|h|d)", str(text).strip())
        if not match:
            raise ValueError(f"{text!r} is not a duration; write it like 250ms, 10s, 5m, 1h or 2d")
        ms = float(match[1]) * _UNIT_MS[match[2]]
        if ms > _LONGEST_MS:
            raise ValueError(f"{text!r} is longer than ten years")
        return cls(round(ms))

    @property
    def seconds(self) -> float:
        return self / 1000

    def __str__(self) -> str:
        unit = next(unit for unit, ms in reversed(_UNIT_MS.items()) if self % ms == 0)
        return f"{self // _UNIT_MS[unit]}{unit}" if self else "0s"


Span = Annotated[Duration, BeforeValidator(Duration.parse), PlainSerializer(str, when_used="json")]
