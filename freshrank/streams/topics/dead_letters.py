"""A bad record's notice on `dead-letters`."""

import msgspec
from aiokafka import ConsumerRecord

from freshrank.messages import DeadLetter
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.transactions import Outgoing

_EXCERPT_BYTES = 1000


def dead_letter(topics: Topics, record: ConsumerRecord, reason: Exception) -> Outgoing:
    excerpt = (record.value or b"")[:_EXCERPT_BYTES].decode(errors="replace")
    letter = DeadLetter(str(reason), record.topic, record.partition, record.offset, excerpt)
    key = f"{record.topic}-{record.partition}".encode()
    return Outgoing(topics.dead_letters, key, msgspec.json.encode(letter))
