"""The records on the `rekeyed-*` topics: native messages, with two times in a header."""

import struct

import msgspec
from aiokafka import ConsumerRecord

from freshrank.messages import Feedback
from freshrank.streams.kafka.transactions import Outgoing
from freshrank.streams.topics.headers import BLOCK_HEADER, TIMES_HEADER

_TIMES = struct.Struct(">qq")


def copy_of(
    topic: str, number: int, user: str, value: bytes | None, sent_ms: int, due_ms: int, *flags: str
) -> Outgoing:
    """`sent_ms` is the original's Kafka timestamp, and `due_ms` the event time of its turn."""
    headers = [(TIMES_HEADER, _TIMES.pack(sent_ms, due_ms)), *((flag, b"") for flag in flags)]
    return Outgoing(topic, user.encode(), value, number, headers)


def block_of(topic: str, number: int, user: str, item: str, sent_ms: int) -> Outgoing:
    """For a dislike that is a dead letter. Its owner refuses this one too, and blocks the item."""
    value = msgspec.json.encode(Feedback(user, item, ts=-1))
    return copy_of(topic, number, user, value, sent_ms, 0, BLOCK_HEADER)


def unpack(record: ConsumerRecord) -> int | None:
    """Give a copy its original's timestamp, and return when it is due.

    The copies of format 1 do not say when. They had one writer, and stand in order.
    """
    times = dict(record.headers).get(TIMES_HEADER) or b""
    if len(times) == _TIMES.size:
        record.timestamp, due_ms = _TIMES.unpack(times)
        return int(due_ms)
    record.timestamp = int.from_bytes(times[:8]) or record.timestamp
    return None
