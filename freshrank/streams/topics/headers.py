"""Headers on the records that freshrank writes to its own input topics."""

from aiokafka import ConsumerRecord

# On the router's copy of a dislike that is a dead letter already, and only blocks its item.
BLOCK_HEADER = "freshrank-block"
# On a tombstone that stands for nobody. See `erasure.py`.
NUDGE_HEADER = "freshrank-nudge"


def has_header(record: ConsumerRecord, name: str) -> bool:
    return bool(record.headers) and name in dict(record.headers)
