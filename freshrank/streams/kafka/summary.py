"""A summary of the `control` topic, so that a reader needs only the topic's last records.

Every commit leaves a record and a marker there, which stay until Kafka's cleaner gets to them.
"""

from collections.abc import Iterator

import msgspec

SUMMARY_KEY = b"summary"
_FIRST_WINDOW = 1024


class Summary(msgspec.Struct):
    """A snapshot of `control`: the latest value of every other key before `offset`."""

    format: int
    offset: int
    values: dict[bytes, bytes]


def windows_backwards(held: range) -> Iterator[range]:
    """Growing runs of these offsets, the last first."""
    stop, size = held.stop, _FIRST_WINDOW
    while stop > held.start:
        yield range(max(stop - size, held.start), stop)
        stop, size = stop - size, 4 * size
