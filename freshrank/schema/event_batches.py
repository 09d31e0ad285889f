"""From a batch of records or messages to columns of events."""

from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from freshrank.kernels.columns import Array, Ragged, take
from freshrank.messages import Attributes, Candidate, Entry, Id
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.decoding import (
    BadRecordError,
    check_size,
    checked,
    decode_disliked,
    decode_event,
    event_time,
    head_of,
    received_ms,
    slate_of,
)
from freshrank.schema.events import (
    ACTION,
    BLOCK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
    kind_and_key,
    tokens_of,
)
from freshrank.schema.heads import BUILT_IN, Heads
from freshrank.schema.keys import keys_of


class RawRecord(Protocol):
    """A Kafka record, as far as decoding needs it."""

    key: bytes | None
    value: bytes | None
    offset: int
    timestamp: int


_Record = TypeVar("_Record", bound=RawRecord)


class Decoded(NamedTuple, Generic[_Record]):
    """A batch of records, sorted into events and dead letters."""

    events: Events
    accepted: Sequence[_Record]
    refused: list[tuple[_Record, BadRecordError]]
    received_ms: list[int]  # of the accepted


def blocks_of(records: Iterable[RawRecord], kind: int = DISLIKE) -> Events:
    """A row for each of these records that is a dislike with a user and an item. It only blocks."""
    found = {one.offset: named for one in records if (named := decode_disliked(one.value, kind))}
    users, items = [str(x.user) for x in found.values()], [str(x.item) for x in found.values()]
    events = Events.of(BLOCK, users, items, 0)
    events.rows["offset"] = list(found)
    return events


def decode_events(
    kind: int,
    records: Sequence[_Record],
    now_ms: int,
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Decoded[_Record]:
    """Nearly every batch is clean, so its records are tried one by one only once it has failed."""
    try:
        return _decode_clean(kind, records, now_ms, heads, declared)
    except BadRecordError:
        accepted, refused = [], []
    for record in records:
        try:
            message = decode_event(kind, record.key, record.value)
            checked(message, received_ms(record.timestamp, now_ms), heads, declared)
            accepted.append(record)
        except BadRecordError as reason:
            refused.append((record, reason))
    return _decode_clean(kind, accepted, now_ms, heads, declared)._replace(refused=refused)


def to_events(
    kind: int,
    messages: Sequence[Any],
    offsets: Sequence[int],
    received: Sequence[int],
    heads: Heads = BUILT_IN,
    declared: Declared = UNDECLARED,
) -> Events:
    """Messages of one kind, a column at a time. `received` has their Kafka timestamps.

    An ACTION of the type click or dislike becomes a CLICK or a DISLIKE.
    """
    if not messages:
        return NO_EVENTS
    users = [str(one.user) for one in messages]
    if kind == PROFILE:
        events = Events.of(kind, users, [""] * len(users), received)
        events.rows["offset"] = offsets
        attributes = [one.attributes for one in messages]
        return events._replace(tokens=_tokens("user", attributes, declared))
    times = [event_time(one.ts, stamp) for one, stamp in zip(messages, received, strict=True)]
    slates = list(map(slate_of, messages)) if kind == IMPRESSION else []
    items = [shown[0] for shown, _ in slates] or [one.item for one in messages]
    events = Events.of(kind, users, list(map(str, items)), times)
    events.rows["offset"], events.rows["id"] = offsets, _keys([one.id for one in messages])
    if kind == ACTION:
        kinds = [head_of(one, heads) for one in messages]
        columns = {head: kind_and_key(head) for head in heads}
        events.rows["kind"], events.rows["head"] = np.transpose([columns[one] for one in kinds])
        events.rows["undo"] = [one.undo for one in messages]
        events.rows["value"] = [0 if one.undo else one.value or 0 for one in messages]
    if kind != IMPRESSION:
        events.rows["impression"] = _keys([one.impression for one in messages])
        return events
    contexts = _tokens("context", [one.context for one in messages], declared)
    return _spread(events._replace(tokens=contexts), slates)


def features_of(entries: Sequence[Entry]) -> Ragged:
    """The tokens of each entry's own features."""
    if Candidate not in set(map(type, entries)):
        return Ragged.blank(len(entries))
    features = (one.features if isinstance(one, Candidate) else None for one in entries)
    return Ragged.of([tokens_of("candidate", check_size("features", one)) for one in features])


def _decode_clean(
    kind: int, records: Sequence[_Record], now_ms: int, heads: Heads, declared: Declared
) -> Decoded[_Record]:
    messages = [decode_event(kind, record.key, record.value) for record in records]
    received = [received_ms(record.timestamp, now_ms) for record in records]
    events = to_events(
        kind, messages, [record.offset for record in records], received, heads, declared
    )
    return Decoded(events, records, [], received)


def _spread(first_items: Events, slates: list[tuple[list[Entry], int]]) -> Events:
    """From a row for each impression to a row for each item that it shows."""
    sizes = np.array([len(shown) for shown, _ in slates])
    first_items.rows["position"] = [position for _, position in slates]
    entries = list(chain.from_iterable(shown for shown, _ in slates))
    if sizes.max() == 1:
        return first_items._replace(features=features_of(entries))
    owners = np.repeat(np.arange(len(slates)), sizes)
    ranks = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
    events, items = take(first_items, owners), list(map(str, entries))
    events.rows["position"] += ranks
    events.rows["slate"] = np.where(ranks == 0, sizes[owners], 0)
    events.rows["item"], events.item_names[:] = keys_of(items), items
    return events._replace(features=features_of(entries))


def _tokens(
    side: Literal["user", "context"], objects: list[Attributes | None], declared: Declared
) -> Ragged:
    """A feed has few distinct contexts, so each is made into tokens once."""
    name = "attributes" if side == "user" else side
    texts = list(map(msgspec.json.encode, objects))
    distinct = dict(zip(texts, objects, strict=True))
    tokens = Ragged.of(
        [tokens_of(side, check_size(name, one, declared), declared) for one in distinct.values()]
    )
    rows = {text: row for row, text in enumerate(distinct)}
    return take(tokens, np.array([rows[text] for text in texts]))


def _keys(ids: list[Id | None]) -> Array:
    """0 where there is no id."""
    return np.where([one is None for one in ids], 0, keys_of(map(str, ids)))
