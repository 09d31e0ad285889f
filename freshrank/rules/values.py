"""One attribute value as rules see it: a text that decides equality, and a number for order."""

import math
import re
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import numpy as np

from freshrank.schema.spelling import normal_text

_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_MAIL_DATE = re.compile(r"([A-Z]{3}, )?\d\d? [A-Z]{3} \d{4} ", re.ASCII | re.IGNORECASE)
_TRUTHS = {"true": 1.0, "false": 0.0}
_MAX_ORDERED = 400  # characters, so that a long text costs nothing
# As milliseconds, the first is in 1973 and the second in 5138.
_SECONDS_BELOW, _MILLISECONDS_BELOW = 1e11, 1e14


def as_meant(value: float) -> float:
    """A column of float32 gives 19.989999771118164 for 19.99."""
    if value.is_integer() or len(repr(value)) <= 12:
        return value
    short = float(f"{value:.7g}")
    return short if float(np.float32(short)) == value else value


def text_of(value: str | float) -> str:
    """The same for 7, 7.0 and "7", and for true and "true"."""
    if isinstance(value, str):
        return normal_text(value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if value == int(value) else repr(float(value))


def number_in(value: str | float) -> float:
    """A text may hold a numeral, a truth or a time, as epoch ms. NaN if it has none."""
    try:
        if not isinstance(value, str):
            return float(value)
        if len(text := normal_text(value).strip()) <= _MAX_ORDERED:
            if _NUMERAL.fullmatch(text):
                return float(text)
            return _TRUTHS[text.lower()] if text.lower() in _TRUTHS else _written_time(text)
    except (ValueError, OverflowError):  # `suppress` would take most of a number's time
        pass
    return math.nan


def time_in(value: str | float) -> float:
    """Epoch ms, from a written time or an epoch time in any unit. NaN if it is neither."""
    number, text = number_in(value), text_of(value).strip()
    if not math.isfinite(number) or text.lower() in _TRUTHS:
        return math.nan
    if isinstance(value, str) and not _NUMERAL.fullmatch(text):
        return number
    number *= 1000 if abs(number) < _SECONDS_BELOW else 1
    for _ in ("microseconds", "nanoseconds"):
        number /= 1000 if abs(number) >= _MILLISECONDS_BELOW else 1
    return float(round(min(max(number, -_MILLISECONDS_BELOW), _MILLISECONDS_BELOW)))


def _written_time(text: str) -> float:
    """ISO 8601, also as databases print it, or RFC 2822, as RSS has it."""
    if _DATE.match(text):
        moment = datetime.fromisoformat(text.upper().removesuffix("UTC").rstrip())
    elif _MAIL_DATE.match(text):
        moment = parsedate_to_datetime(text)
    else:
        return math.nan
    return float(round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000))
