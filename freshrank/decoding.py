"""From JSON messages to columns of events, or to the reason why a record is a dead letter."""

from datetime import UTC, datetime
from typing import Any, TypeVar

import msgspec
import numpy as np

from freshrank.columns import Ragged
from freshrank.events import (
    CLICK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
    key_of,
    tokens_of,
)
from freshrank.messages import (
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
from freshrank.models.base import NO_POSITION

UserEvent = Impression | Feedback | UserUpdate
_Message = TypeVar("_Message", bound=UserEvent | ItemUpdate)

_DAY_MS = 86_400_000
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


class EventBuilder:
    """Collects messages of one kind. A message that is refused leaves no trace."""

    def __init__(self, kind: int) -> None:
        self._kind = kind
        self._users: list[str] = []
        self._items: list[str] = []
        self._numbers: list[tuple[int, int, int, int, int, int]] = []
        self._tokens: list[list[int]] = []

    def add(self, event: UserEvent, offset: int, received_ms: int) -> None:
        """`received_ms` is the record's Kafka timestamp."""
        ts, own_id, named, position, tokens = received_ms, 0, 0, NO_POSITION, []
        if isinstance(event, Feedback):
            items, named = [event.item], _key(event.impression)
        elif isinstance(event, Impression):
            items, position = _slate(event)
            tokens = tokens_of("context", _check_size("context", event.context))
        else:
            items, tokens = [""], tokens_of("user", _check_size("attributes", event.attributes))
        if not isinstance(event, UserUpdate):
            ts, own_id = _event_time(event.ts, received_ms), _key(event.id)

        user = str(event.user)
        for row, item in enumerate(items):
            self._users.append(user)
            self._items.append(str(item))
            self._tokens.append(tokens)
            slate = 0 if row else len(items)
            self._numbers.append((ts, offset, own_id, named, position + row, slate))

    def build(self) -> Events:
        if not self._numbers:
            return NO_EVENTS
        ts, *others = np.array(self._numbers, np.int64).T
        events = Events.of(self._kind, self._users, self._items, ts)
        for name, column in zip(
            ("offset", "id", "impression", "position", "slate"), others, strict=True
        ):
            events.rows[name] = column
        return events._replace(tokens=Ragged.of(self._tokens))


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


def _key(name: Id | None) -> int:
    return 0 if name is None else key_of(str(name))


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
    if ts is None:
        return received_ms
    if isinstance(ts, str):
        ts = _parse_time(ts)
    if ts < 0:
        raise BadRecordError("`ts` is before 1970")
    if ts >= received_ms + _DAY_MS:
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
