"""Decodes the records of a worker's inputs, with what the router's headers say of them."""

from collections.abc import Sequence

import numpy as np
from aiokafka import ConsumerRecord

from freshrank.kernels.columns import concat, take
from freshrank.schema.decoding import Decoded, blocks_of, decode_events, received_ms
from freshrank.schema.events import (
    ACTION,
    DISLIKE,
    PROFILE,
)
from freshrank.schema.heads import Heads
from freshrank.streams.topics.headers import NUDGE_HEADER, has_header
from freshrank.streams.topics.layout import SENT_HEADER


def decode_records(
    kind: int, records: list[ConsumerRecord], heads: Heads, now_ms: int
) -> Decoded[ConsumerRecord]:
    """A refused dislike that can block its item is among the accepted as well."""
    if kind == PROFILE:
        records = [one for one in records if one.value or not has_header(one, NUDGE_HEADER)]
    decoded = decode_events(kind, records, now_ms, heads)
    if kind not in (DISLIKE, ACTION) or not decoded.refused:
        return decoded
    events = concat([decoded.events, blocks_of((record for record, _ in decoded.refused), kind)])
    events = take(events, np.argsort(events.rows["offset"]))
    offsets = set(events.rows["offset"].tolist())
    accepted = [record for record in records if record.offset in offsets]
    received = [received_ms(record.timestamp, now_ms) for record in accepted]
    return Decoded(events, accepted, decoded.refused, received)


def times_sent_ms(records: Sequence[ConsumerRecord], stamps: list[int]) -> list[int]:
    """When each entered Kafka, which for the router's copies is in a header."""
    return [
        int.from_bytes(first[:8])
        if record.headers and (first := dict(record.headers).get(SENT_HEADER))
        else received
        for record, received in zip(records, stamps, strict=True)
    ]
