"""Users' records as format 1 stored them, made today's.

A changelog may hold them for ever, and a later delta builds on the converted record. So each must
always convert to the same bytes. The offsets and the progress have kept their layout.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from freshrank.schema.formats import USERS
from freshrank.state.store import FORMAT_KEY, Store
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.record import BLOCKED, HEAD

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
_FIELDS_1 = list(_HEAD_1.names or ())
_USERS_AT_ONCE = 1000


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
    head[_FIELDS_1], head["format"] = old, -2
    blocked, attributes = old["sizes"][0, BLOCKED:].tolist()
    stop = len(record) - 8 * attributes
    start = stop - 8 * blocked
    blocks = np.zeros((blocked, 2), np.int64)
    blocks[:, 0] = np.frombuffer(record[start:stop], np.int64)
    return b"".join([head.data, record[_HEAD_1.itemsize : start], blocks.tobytes(), record[stop:]])
