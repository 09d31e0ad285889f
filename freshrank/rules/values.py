"""One attribute value as rules see it: a text that decides equality, and a number for order."""

import math
import re
from contextlib import suppress
from datetime import UTC, datetime

_NUMERAL = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?", re.ASCII)
_DATE = re.compile(r"\d{4}-\d\d-\d\d", re.ASCII)
_TRUTHS = {"true": 1.0, "false": 0.0}


def text_of(value: str | float) -> str:
    """The same for 7, 7.0 and "7", and for true and "true"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    return str(int(value)) if value == int(value) else repr(float(value))


def number_in(value: str | float) -> float:
    """A text may hold a numeral, a truth or an ISO 8601 time, as epoch ms. NaN if it has none."""
    with suppress(ValueError, OverflowError):
        if not isinstance(value, str) or _NUMERAL.fullmatch(value):
            return float(value)
        if _DATE.match(value):
            moment = datetime.fromisoformat(value)
            return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
        return _TRUTHS.get(value[:6].lower(), math.nan)
    return math.nan
