"""Headers on the records that freshrank writes to its own input topics."""

from aiokafka import ConsumerRecord

from freshrank.streams.topics.layout import FORGET_HEADER

# On a copy: its original's Kafka timestamp, and when it is due.
TIMES_HEADER = "freshrank-sent"
# On the copy of a dislike that is a dead letter already, and only blocks its item.
BLOCK_HEADER = "freshrank-block"
# On a tombstone that is only there for compaction. See `erasure.py`.
NUDGE_HEADER = "freshrank-nudge"


def has_header(record: ConsumerRecord, name: str) -> bool:
    return bool(record.headers) and name in dict(record.headers)


def is_erasure(record: ConsumerRecord) -> bool:
    """Of a record on a topic of users."""
    return record.value is None and has_header(record, FORGET_HEADER)
