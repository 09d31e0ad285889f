"""From JSON messages to columns of events, or to the reason why a record is a dead letter."""

from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import msgspec
import numpy as np

from freshrank.kernels.columns import Array, Ragged, take
from freshrank.messages import (
    DAY_MS,
    MAX_ID_LENGTH,
    MAX_MESSAGE_BYTES,
    MAX_VALUES,
    Attributes,
    Feedback,
    Id,
    Impression,
    ItemUpdate,
    Timestamp,
    UserUpdate,
    count_values,
    looks_like_seconds,
)
from freshrank.schema.events import (
    BLOCK,
    CLICK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
    keys_of,
    tokens_of,
)
from freshrank.schema.features import NO_POSITION

UserEvent = Impression | Feedback | UserUpdate
_Message = TypeVar("_Message", bound=UserEvent | ItemUpdate)

_FEEDBACK = msgspec.json.Decoder(Feedback)
_ITEM_UPDATE = msgspec.json.Decoder(ItemUpdate)
_DECODERS: dict[int, msgspec.json.Decoder[Any]] = {
    IMPRESSION: msgspec.json.Decoder(Impression),
    CLICK: _FEEDBACK,
    DISLIKE: _FEEDBACK,
    PROFILE: msgspec.json.Decoder(UserUpdate),
}


class BadRecordError(ValueError):
    """The message is the dead letter's reason."""


class Disliked(msgspec.Struct, frozen=True):
    """As much of a dislike as it takes to block the item."""

    user: Id
    item: Id


_DISLIKED = msgspec.json.Decoder(Disliked)


class RawRecord(Protocol):
    key: bytes | None
    value: bytes | None
    offset: int
    timestamp: int


_Record = TypeVar("_Record", bound=RawRecord)


class Decoded(NamedTuple, Generic[_Record]):
    events: Events
    accepted: Sequence[_Record]
    refused: list[tuple[_Record, BadRecordError]]
    received_ms: list[int]  # of the accepted


def decode_event(kind: int, key: bytes | None, value: bytes | None) -> UserEvent:
    if kind == PROFILE and value is None:
        return UserUpdate(_tombstone_id(key))
    event: UserEvent = _decode(_DECODERS[kind], value)
    return event


def decode_item(key: bytes | None, value: bytes | None) -> ItemUpdate:
    if value is None:
        return ItemUpdate(_tombstone_id(key), removed=True)
    update: ItemUpdate = _decode(_ITEM_UPDATE, value)
    _check_size("attributes", update.attributes)
    return update


def decode_disliked(value: bytes | None) -> Disliked | None:
    """Of a dislike that is a dead letter for some other field, such as its time."""
    try:
        disliked: Disliked = _decode(_DISLIKED, value)
    except BadRecordError:
        return None
    return disliked


def blocks_of(dislikes: Iterable[RawRecord]) -> Events:
    """A row for each of these records that names a user and an item. It only blocks."""
    found = {one.offset: named for one in dislikes if (named := decode_disliked(one.value))}
    users, items = [str(x.user) for x in found.values()], [str(x.item) for x in found.values()]
    events = Events.of(BLOCK, users, items, 0)
    events.rows["offset"] = list(found)
    return events


def received_ms(stamp: int | None, now_ms: int) -> int:
    """A record's Kafka timestamp, which its producer may have left out or set ahead."""
    return min(stamp, now_ms) if stamp and stamp > 0 else now_ms


def checked(message: _Message, received_ms: int) -> _Message:
    """Refuse now what a worker would, and give an event the time that it would have there."""
    if isinstance(message, ItemUpdate | UserUpdate):
        _check_size("attributes", message.attributes)
        return message
    if isinstance(message, Impression):
        _slate(message)
        _check_size("context", message.context)
    assert isinstance(message, Impression | Feedback)
    return msgspec.structs.replace(message, ts=_event_time(message.ts, received_ms))


def decode_events(kind: int, records: Sequence[_Record], now_ms: int) -> Decoded[_Record]:
    """Nearly every batch is clean, so its records are tried one by one only once it has failed."""
    try:
        return _decode_clean(kind, records, now_ms)
    except BadRecordError:
        accepted, refused = [], []
    for record in records:
        try:
            message = decode_event(kind, record.key, record.value)
            checked(message, received_ms(record.timestamp, now_ms))
            accepted.append(record)
        except BadRecordError as reason:
            refused.append((record, reason))
    return _decode_clean(kind, accepted, now_ms)._replace(refused=refused)


def to_events(
    kind: int, messages: Sequence[Any], offsets: Sequence[int], received: Sequence[int]
) -> Events:
    """Messages of one kind, a column at a time. `received` has their Kafka timestamps."""
    if not messages:
        return NO_EVENTS
    users = [str(one.user) for one in messages]
    if kind == PROFILE:
        events = Events.of(kind, users, [""] * len(users), received)
        events.rows["offset"] = offsets
        attributes = [one.attributes for one in messages]
        return events._replace(tokens=_tokens("user", attributes))
    times = [_event_time(one.ts, stamp) for one, stamp in zip(messages, received, strict=True)]
    slates = list(map(_slate, messages)) if kind == IMPRESSION else []
    items = [shown[0] for shown, _ in slates] or [one.item for one in messages]
    events = Events.of(kind, users, list(map(str, items)), times)
    events.rows["offset"], events.rows["id"] = offsets, _keys([one.id for one in messages])
    if kind != IMPRESSION:
        events.rows["impression"] = _keys([one.impression for one in messages])
        return events
    contexts = _tokens("context", [one.context for one in messages])
    return _spread(events._replace(tokens=contexts), slates)


def _decode_clean(kind: int, records: Sequence[_Record], now_ms: int) -> Decoded[_Record]:
    messages = [decode_event(kind, record.key, record.value) for record in records]
    received = [received_ms(record.timestamp, now_ms) for record in records]
    events = to_events(kind, messages, [record.offset for record in records], received)
    return Decoded(events, records, [], received)


def _spread(first_items: Events, slates: list[tuple[list[Id], int]]) -> Events:
    """From a row for each impression to a row for each item that it shows."""
    sizes = np.array([len(shown) for shown, _ in slates])
    first_items.rows["position"] = [position for _, position in slates]
    if sizes.max() == 1:
        return first_items
    owners = np.repeat(np.arange(len(slates)), sizes)
    places = np.arange(len(owners)) - (sizes.cumsum() - sizes)[owners]
    events, items = take(first_items, owners), [str(item) for shown, _ in slates for item in shown]
    events.rows["position"] += places
    events.rows["slate"] = np.where(places == 0, sizes[owners], 0)
    events.rows["item"], events.item_names[:] = keys_of(items), items
    return events


def _tokens(side: Literal["user", "context"], objects: list[Attributes | None]) -> Ragged:
    """A feed has few distinct contexts, so each is made into tokens once."""
    name = "attributes" if side == "user" else side
    texts = list(map(msgspec.json.encode, objects))
    distinct = dict(zip(texts, objects, strict=True))
    tokens = Ragged.of([tokens_of(side, _check_size(name, one)) for one in distinct.values()])
    rows = {text: row for row, text in enumerate(distinct)}
    return take(tokens, np.array([rows[text] for text in texts]))


def _decode(decoder: msgspec.json.Decoder[Any], value: bytes | None) -> Any:
    if value is None:
        raise BadRecordError("the record has no value")
    if len(value) > MAX_MESSAGE_BYTES:
        raise BadRecordError(
            f"the message has {len(value)} bytes; the limit is {MAX_MESSAGE_BYTES}"
        )
    try:
        return decoder.decode(value)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadRecordError(str(error)) from error


def _tombstone_id(key: bytes | None) -> str:
    name = (key or b"").decode(errors="replace")
    if not 0 < len(name) <= MAX_ID_LENGTH:
        raise BadRecordError(f"a tombstone needs a key of 1 to {MAX_ID_LENGTH} characters")
    return name


def _keys(ids: list[Id | None]) -> Array:
    """0 where there is no id."""
    return np.where([one is None for one in ids], 0, keys_of(map(str, ids)))


def _slate(impression: Impression) -> tuple[list[Id], int]:
    if impression.item is not None and impression.items is None:
        position = impression.position
        return [impression.item], NO_POSITION if position is None else position
    if impression.item is not None or not impression.items:
        raise BadRecordError("an impression needs either `item` or a non-empty `items`")
    return impression.items, impression.position or 0


def _check_size(name: str, values: Attributes | None) -> Attributes | None:
    if (count := count_values(values)) > MAX_VALUES:
        raise BadRecordError(f"`{name}` has {count} values; the limit is {MAX_VALUES}")
    return values


def _event_time(ts: Timestamp | None, received_ms: int) -> int:
    if type(ts) is int and ts <= received_ms <= 1000 * ts - DAY_MS:  # no doubt below applies
        return ts
    if ts is None:
        return received_ms
    if isinstance(ts, str):
        ts = _parse_time(ts)
    if ts < 0:
        raise BadRecordError("`ts` is before 1970")
    if ts >= received_ms + DAY_MS:
        raise BadRecordError("`ts` is a day or more ahead of the record's Kafka timestamp")
    if looks_like_seconds(ts, received_ms):
        raise BadRecordError("`ts` looks like epoch seconds; send epoch milliseconds")
    return min(int(ts), received_ms)


def _parse_time(text: str) -> int:
    try:
        if text.isdecimal():
            return int(text)
        moment = datetime.fromisoformat(text)
        return round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 1000)
    except (ValueError, OverflowError) as error:
        raise BadRecordError(
            f"`ts` is neither epoch milliseconds nor ISO 8601: {text[:40]!r}"
        ) from error
