"""Times that are written as text, for native messages, mapped topics and files alike."""

import re
from datetime import UTC, datetime, timedelta

_EPOCH, _MILLISECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(milliseconds=1)
_NAIVE_EPOCH = _EPOCH.replace(tzinfo=None)
# ISO 8601 as databases and spreadsheets bend it: 2026/1/5 9:30 UTC.
_LOOSE = re.compile(
    r"(\d{4})[-/](\d\d?)[-/](\d\d?)(?:[T ](\d\d?)(:[\d:.,]+) ?(?:Z|UTC|GMT|([+-][\d:]+))?)?", re.I
)


def parse_time(text: str) -> int | None:
    """ISO 8601 as epoch milliseconds, or None. A time without an offset is UTC on every machine."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        if not (found := _LOOSE.fullmatch(text)):
            return None
        year, month, day, hour, rest, offset = found.groups("")
        try:
            moment = datetime.fromisoformat(
                f"{year}-{month:0>2}-{day:0>2}T{hour:0>2}{rest}{offset}"
            )
        except ValueError:
            return None
    return (moment - (_EPOCH if moment.tzinfo else _NAIVE_EPOCH)) // _MILLISECOND
