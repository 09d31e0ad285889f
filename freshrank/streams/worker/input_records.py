"""Decodes the records of a worker's inputs, whether native or copies."""

from collections.abc import Container

import numpy as np
from aiokafka import ConsumerRecord

from freshrank.kernels.columns import concat, take
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.decoding import received_ms
from freshrank.schema.event_batches import Decoded, blocks_of, decode_events
from freshrank.schema.events import ACTION, BLOCK, DISLIKE, PROFILE
from freshrank.schema.heads import Heads
from freshrank.streams.topics.headers import BLOCK_HEADER, NUDGE_HEADER, has_header


def decode_records(
    kind: int,
    records: list[ConsumerRecord],
    heads: Heads,
    now_ms: int,
    lettered: Container[int],
    declared: Declared = UNDECLARED,
) -> Decoded[ConsumerRecord]:
    """A refused dislike that can block its item is among the accepted as well.

    The offsets in `lettered`, and the copies that only block, have had their dead letters.
    """
    if kind == PROFILE:
        records = [one for one in records if one.value or not has_header(one, NUDGE_HEADER)]
    decoded = decode_events(kind, records, now_ms, heads, declared)
    refused = [
        (record, reason)
        for record, reason in decoded.refused
        if record.offset not in lettered and not has_header(record, BLOCK_HEADER)
    ]
    if kind not in (DISLIKE, ACTION) or not decoded.refused:
        return decoded._replace(refused=refused)
    events = concat([decoded.events, blocks_of((record for record, _ in decoded.refused), kind)])
    events = take(events, np.argsort(events.rows["offset"]))
    rows, offsets = events.rows, set(events.rows["offset"].tolist())
    accepted = [record for record in records if record.offset in offsets]
    received = [received_ms(record.timestamp, now_ms) for record in accepted]
    rows["ts"] = np.where(rows["kind"] == BLOCK, received, rows["ts"])
    return Decoded(events, accepted, refused, received)
