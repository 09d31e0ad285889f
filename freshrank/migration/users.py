"""Users' records as format 1 stored them, made today's.

A changelog may hold them for ever, and a later delta builds on the converted record. So each must
always convert to the same bytes. The offsets and the progress have kept their layout.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.schema.events import CLICK, IMPRESSION
from freshrank.schema.formats import USERS
from freshrank.state.store import FORMAT_KEY, Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.record import (
    BLOCKED,
    COUNT_BITS,
    ENTRY,
    HEAD,
    JOURNAL,
    REMEMBERED_CLICKS,
    REMEMBERED_ITEMS,
    SEQUENCE_ENTRY,
    SHOWN,
    SIGHTING,
)

_HEAD_1 = np.dtype(
    [
        *((name, "<i8") for name in ("user", "as_of", "last_shown", "forgotten", "due")),
        ("outcomes", "<i8", (2,)),
        *((name, "<i8") for name in ("closed", "open")),
        ("variance", "<f8"),
        *((name, "<i8") for name in ("classes", "cut_bin", "cut_epoch", "latest_context")),
        ("sizes", "<i8", (7,)),
    ]
)
_FIELDS_1 = list(_HEAD_1.names or ())[:-1]
_UNIT_BYTES_1 = np.array([16, 16, 16, 64, 8, 8, 8])
_USERS_AT_ONCE = 1000
_Times = list[tuple[int, int]]  # of items


def upgraded(
    records: Iterable[tuple[bytes, bytes | None]], source: str
) -> Iterator[tuple[bytes, bytes | None]]:
    """A changelog's keys and values, in today's format. Those of a later one are refused."""
    for key, value in records:
        if value and key.startswith(USER_PREFIX) and USERS.is_older(_format_of(value), source):
            value = _from_format_1(value)
        yield key, value


def upgrade_store(store: Store) -> None:
    """Convert its records in place, once. Each says its format, so this may be cut short."""
    source = f"the store in {store.folder}"
    if USERS.is_older(int(store.get(FORMAT_KEY) or 1), source):
        store.flush()
        start = USER_PREFIX
        while page := store.page(USER_PREFIX, start, _USERS_AT_ONCE):
            store.write(dict(upgraded(page, source)))
            start = page[-1][0] + b"\0"
        store.write({FORMAT_KEY: b"%d" % USERS.version})


def _format_of(record: bytes) -> int:
    """Format 1 began with the user's key, which is never negative."""
    return max(-int.from_bytes(record[:8], "little", signed=True), 1)


def _from_format_1(record: bytes) -> bytes:
    """The head gains fields, and each blocked item the time 0, which any undo is later than."""
    old, head = np.frombuffer(record, _HEAD_1, 1), np.zeros(1, HEAD)
    sizes = old["sizes"][0]
    ends = (_HEAD_1.itemsize + np.cumsum([0, *sizes * _UNIT_BYTES_1])).tolist()
    *kept, blocked, attributes = (record[start:stop] for start, stop in pairwise(ends))
    blocks = np.zeros((sizes[BLOCKED], 2), np.int64)
    blocks[:, 0] = np.frombuffer(blocked, np.int64)
    sequences = (np.frombuffer(raw, SEQUENCE_ENTRY).tolist() for raw in kept[:JOURNAL])
    shown, clicked = _sightings(np.frombuffer(kept[JOURNAL], ENTRY), *sequences)

    head[_FIELDS_1], head["format"] = old[_FIELDS_1], -2
    head["sizes"] = [*sizes[:SHOWN], len(shown), len(clicked), 0, 0, sizes[-1]]
    added = blocks.tobytes(), shown.tobytes(), clicked.tobytes()
    return b"".join([head.data, *kept, *added, attributes])


def _sightings(
    journal: Array, clicks: _Times, dislikes: _Times, unclicks: _Times
) -> tuple[Array, Array]:
    """The logs of showings and of clicks, as far back as the journal and the sequences go."""

    def times(chosen: Array) -> _Times:
        return list(zip(*(journal[name][chosen].tolist() for name in ("item", "ts")), strict=True))

    showings = {*times(journal["kind"] == IMPRESSION), *unclicks}
    # Feedback stands for its impression, unless it still waits for one.
    known = {item for item, _ in (*showings, *times(journal["pending"] > 0))}
    showings |= {(item, ts) for item, ts in clicks + dislikes if item not in known}
    counts, latest = Counter(item for item, _ in showings), dict(sorted(showings))
    shown = [(ts << COUNT_BITS | counts[item], item) for item, ts in latest.items()]
    every_click = Counter(clicks) | Counter(times(journal["kind"] == CLICK))
    clicked = [(ts << COUNT_BITS | 1, item) for item, ts in every_click.elements()]
    return _log(shown, REMEMBERED_ITEMS), _log(clicked, REMEMBERED_CLICKS)


def _log(stamped: list[tuple[int, int]], most: int) -> Array:
    return np.array(sorted((item, stamp) for stamp, item in sorted(stamped)[-most:]), SIGHTING)
