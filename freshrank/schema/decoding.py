"""From JSON to one checked message, or to the reason why a record is a dead letter."""

from typing import Any, TypeVar

import msgspec

from freshrank.messages import (
    DAY_MS,
    MAX_ID_LENGTH,
    MAX_MESSAGE_BYTES,
    Action,
    Attributes,
    Candidate,
    Entry,
    Feedback,
    Id,
    Impression,
    ItemUpdate,
    Timestamp,
    UserUpdate,
    looks_like_seconds,
)
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import (
    ACTION,
    CLICK,
    DISLIKE,
    IMPRESSION,
    PROFILE,
)
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import BUILT_IN, Head, Heads
from freshrank.schema.times import parse_time

MAX_VALUE = 1e30  # so that the sum of an impression's values fits a 32-bit float

UserEvent = Impression | Feedback | Action | UserUpdate
_Message = TypeVar("_Message", bound=UserEvent | ItemUpdate)

_FEEDBACK = msgspec.json.Decoder(Feedback)
_ITEM_UPDATE = msgspec.json.Decoder(ItemUpdate)
_DECODERS: dict[int, msgspec.json.Decoder[Any]] = {
    IMPRESSION: msgspec.json.Decoder(Impression),
    CLICK: _FEEDBACK,
    DISLIKE: _FEEDBACK,
    ACTION: msgspec.json.Decoder(Action),
    PROFILE: msgspec.json.Decoder(UserUpdate),
}


class BadRecordError(ValueError):
    """A record that cannot be used. The message is its dead letter's reason."""


class Disliked(msgspec.Struct, frozen=True):
    """As much of a dislike as it takes to block the item."""

    user: Id
    item: Id


class _Intent(msgspec.Struct, frozen=True):
    type: str
    undo: Any = False


_DISLIKED, _INTENT = msgspec.json.Decoder(Disliked), msgspec.json.Decoder(_Intent)


def decode_event(kind: int, key: bytes | None, value: bytes | None) -> UserEvent:
    if kind == PROFILE and value is None:
        return UserUpdate(_tombstone_id(key))
    event: UserEvent = _decode(_DECODERS[kind], value)
    return event


def decode_item(
    key: bytes | None, value: bytes | None, declared: Declared = UNDECLARED
) -> ItemUpdate:
    if value is None:
        return ItemUpdate(_tombstone_id(key), removed=True)
    update: ItemUpdate = _decode(_ITEM_UPDATE, value)
    check_size("attributes", update.attributes, declared)
    return update


def decode_disliked(value: bytes | None, kind: int = DISLIKE) -> Disliked | None:
    """Of a dislike that is a dead letter for some other field, such as its time.

    An ACTION is one only if its type says so, and it is no undo.
    """
    try:
        if kind == ACTION and ((sent := _decode(_INTENT, value)).type != "dislike" or sent.undo):
            return None
        disliked: Disliked = _decode(_DISLIKED, value)
    except BadRecordError:
        return None
    return disliked


def received_ms(stamp: int | None, now_ms: int) -> int:
    """A record's Kafka timestamp, which its producer may have left out or set ahead."""
    return min(stamp, now_ms) if stamp and stamp > 0 else now_ms


def checked(
    message: _Message, received_ms: int, heads: Heads = BUILT_IN, declared: Declared = UNDECLARED
) -> _Message:
    """Refuse now what a worker would, and give an event the time that it would have there."""
    if isinstance(message, ItemUpdate | UserUpdate):
        check_size("attributes", message.attributes, declared)
        return message
    if isinstance(message, Impression):
        for entry in slate_of(message)[0]:
            if isinstance(entry, Candidate):
                check_size("features", entry.features)
        check_size("context", message.context, declared)
    if isinstance(message, Action):
        head_of(message, heads)
    assert isinstance(message, Impression | Feedback | Action)
    return msgspec.structs.replace(message, ts=event_time(message.ts, received_ms))


def head_of(action: Action, heads: Heads) -> Head:
    """The kind of feedback that an action is. Raises if there is none, or its value is unfit."""
    head = next((head for head in heads if head.name == action.type), None)
    if head is None:
        raise BadRecordError(
            f"`type` is {action.type[:40]!r}, but the kinds of feedback are "
            f"{', '.join(head.name for head in heads)}; declare others under [feedback.NAME]"
        )
    if action.value is None:
        if head.numeric and not action.undo:
            raise BadRecordError(f"{head.name} is a number, so it needs a `value`")
    elif not head.numeric:
        remedy = "" if head in BUILT_IN else f", or set value = true under [feedback.{head.name}]"
        raise BadRecordError(f"{head.name} takes no `value`; leave it out{remedy}")
    elif not 0 <= action.value <= MAX_VALUE:
        raise BadRecordError(f"`value` is {action.value}; it must be from 0 to {MAX_VALUE}")
    return head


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


def slate_of(impression: Impression) -> tuple[list[Entry], int]:
    if impression.item is not None and impression.items is None:
        position = impression.position
        return [impression.item], NO_POSITION if position is None else position
    if impression.item is not None or not impression.items:
        raise BadRecordError("an impression needs either `item` or a non-empty `items`")
    return impression.items, impression.position or 0


def check_size(
    name: str, values: Attributes | None, declared: Declared = UNDECLARED
) -> Attributes | None:
    if values and (fault := declared.fault(f"`{name}`", values)):
        raise BadRecordError(fault)
    return values


def event_time(ts: Timestamp | None, received_ms: int) -> int:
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
    found = int(text) if text.isdecimal() and len(text) < 40 else parse_time(text)
    if found is None:
        raise BadRecordError(f"`ts` is neither epoch milliseconds nor ISO 8601: {text[:40]!r}")
    return found
