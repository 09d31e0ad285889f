"""The calls that report events, which `Client` and `Learner` share."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from functools import cached_property
from typing import Any, Literal, SupportsFloat, TypeVar

import msgspec
import numpy as np

from freshrank import messages
from freshrank.errors import InvalidEventError
from freshrank.messages import (
    MAX_MESSAGE_BYTES,
    MAX_VALUES,
    Action,
    Candidate,
    Feedback,
    Impression,
    ItemUpdate,
    ScoredItem,
    UserUpdate,
    Value,
    count_values,
    looks_like_seconds,
)
from freshrank.schema.declared import Declared, vector_of
from freshrank.schema.spelling import normal_name

Id = str | int | np.integer[Any]
Time = int | float | np.number[Any] | datetime | np.datetime64
Attributes = Mapping[str, Value | Sequence[Value]]
Entry = Id | Candidate | ScoredItem | Mapping[str, Any]
Message = Impression | Feedback | Action | ItemUpdate | UserUpdate
Topic = Literal["impressions", "clicks", "dislikes", "actions", "items", "users"]

_MESSAGES = {"impressions": Impression, "clicks": Feedback, "dislikes": Feedback}
_MESSAGES |= {"actions": Action, "items": ItemUpdate, "users": UserUpdate}
_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_EPOCH = datetime.fromtimestamp(0, UTC)
_LATEST_MS = 10**14  # the year 5138; a modern time in microseconds is beyond it


class EventCalls(ABC):
    """A method for each kind of event. Each checks its event, and raises `InvalidEventError`.

    `ts` is epoch milliseconds or an aware datetime, by default now. Give events an `id` if you may
    ever send one twice: that is how a resend is recognised.
    """

    def impression(
        self,
        user: Id,
        items: Entry | Iterable[Entry],
        *,
        ts: Time | None = None,
        id: Id | None = None,
        context: Attributes | None = None,
        position: int | None = None,
    ) -> None:
        """`user` was shown `items` in this order, or one item at a `position` counted from 0.

        An item may be `{"item": "a", "features": {"retrieval_score": 0.9}}`. An entry of one
        of freshrank's lists can be given as it is, and then keeps its `propensity`.
        """
        shown = as_list(items)
        if not shown:
            raise InvalidEventError("an impression needs at least one item")
        if position is not None and len(shown) > 1:
            raise InvalidEventError("position is for one item; in a list, the order gives it")
        shown = [_as_sent(one) if isinstance(one, ScoredItem) else one for one in shown]
        is_one_id = position is not None and not isinstance(shown[0], Candidate | Mapping)
        slate = {"position": position} | ({"item": shown[0]} if is_one_id else {"items": shown})
        self._send("impressions", Impression, ts, user=user, id=id, context=context, **slate)

    def send(self, topic: Topic, message: Message) -> None:
        """Send one of `freshrank.messages` exactly as it is given, as an event of that topic."""
        if type(message) is not _MESSAGES.get(topic):
            raise InvalidEventError(f"a {type(message).__name__} is no event for {topic}")
        self._check_and_accept(topic, type(message), msgspec.structs.asdict(message))

    def click(
        self,
        user: Id,
        item: Id,
        *,
        impression: Id | None = None,
        ts: Time | None = None,
        id: Id | None = None,
    ) -> None:
        """`user` clicked `item`, in the `impression` of that id, or else in their latest of it."""
        self._send("clicks", Feedback, ts, user=user, item=item, impression=impression, id=id)

    def dislike(
        self,
        user: Id,
        item: Id,
        *,
        impression: Id | None = None,
        ts: Time | None = None,
        id: Id | None = None,
    ) -> None:
        """`user` disliked `item`, which leaves their lists. The arguments are those of `click`."""
        self._send("dislikes", Feedback, ts, user=user, item=item, impression=impression, id=id)

    def action(
        self,
        user: Id,
        item: Id,
        type: str,
        *,
        value: SupportsFloat | None = None,
        undo: bool = False,
        impression: Id | None = None,
        ts: Time | None = None,
        id: Id | None = None,
    ) -> None:
        """`user` gave `item` feedback of a kind that is declared as `[feedback.NAME]`.

        A numeric kind needs a `value`. `undo` takes back all of that kind on the impression, and
        also works for "click" and "dislike". The other arguments are those of `click`.
        """
        what = {"type": type, "value": value, "undo": undo}
        self._send(
            "actions", Action, ts, user=user, item=item, impression=impression, id=id, **what
        )

    def item(self, item: Id, attributes: Attributes | None = None) -> None:
        """List an item, or replace all of its attributes."""
        self._check_and_accept("items", ItemUpdate, {"item": item, "attributes": attributes})

    def remove_item(self, item: Id) -> None:
        """Keep an item out of every later list."""
        self._check_and_accept("items", ItemUpdate, {"item": item, "removed": True})

    def user(self, user: Id, attributes: Attributes) -> None:
        """Replace all of a user's attributes."""
        self._check_and_accept("users", UserUpdate, {"user": user, "attributes": attributes})

    @abstractmethod
    def _accept(self, topic: Topic, message: Message, encoded: bytes) -> None:
        """Take a well-formed message of that topic. `encoded` is its JSON."""

    @abstractmethod
    def _declared(self, values: messages.Attributes) -> Declared:
        """Which of these attributes to take for text and for vectors."""

    def _check_values(self, side: str, values: messages.Attributes | None) -> None:
        """Refuse too many values, a bad vector, and one of another length than those before it."""
        if not values:
            return
        declared = self._declared(values)
        if fault := declared.fault("the event", values):
            raise InvalidEventError(fault)
        vectors = (name for name in values if normal_name(name) in declared.vectors)
        lengths = {f"{side}.{normal_name(name)}": len(vector_of(values[name])) for name in vectors}
        for name, length in lengths.items():
            if length and length != (before := self._lengths.get(name, length)):
                raise InvalidEventError(
                    f"{name} has {length} numbers, but those before it had {before}; give all one "
                    "length, and give another embedding a name of its own"
                )
        self._lengths |= {name: length for name, length in lengths.items() if length}

    @cached_property
    def _lengths(self) -> dict[str, int]:
        return {}

    def _send(self, topic: Topic, kind: type[Message], ts: Time | None, **fields: object) -> None:
        fields["ts"] = None if ts is None else epoch_ms(ts)
        self._check_and_accept(topic, kind, fields)

    def _check_and_accept(
        self, topic: Topic, kind: type[Message], fields: dict[str, object]
    ) -> None:
        message, encoded = well_formed(kind, fields, f"event for {topic}")
        if len(encoded) > MAX_MESSAGE_BYTES:
            raise InvalidEventError(
                f"the event takes {len(encoded):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}"
            )
        if isinstance(message, Action):
            if message.value is not None and not 0 <= message.value < math.inf:
                raise InvalidEventError(f"value must be finite and 0 or more, not {message.value}")
        elif isinstance(message, Impression):
            self._check_values("context", message.context)
            check_features(message.items or ())
            _check_propensities(message)
        elif not isinstance(message, Feedback):
            self._check_values(topic.removesuffix("s"), message.attributes)
        self._accept(topic, message, encoded)


def well_formed(
    kind: type[_Struct], fields: Mapping[str, object], name: str
) -> tuple[_Struct, bytes]:
    """These fields as a message that shares nothing with them, and its JSON."""
    plain = {}
    try:
        plain = msgspec.to_builtins(fields, builtin_types=(bytes,), enc_hook=to_plain)
        message = msgspec.convert(plain, kind)
        return message, msgspec.json.encode(message)
    except (msgspec.MsgspecError, TypeError, ValueError) as error:
        raise InvalidEventError(f"not a valid {name}: {_nesting(plain) or error}") from error


def _nesting(fields: Mapping[str, object]) -> str | None:
    """msgspec's own error does not say which attribute is at fault."""
    tables = (fields.get("attributes"), fields.get("context"))
    for name, value in (pair for one in tables if isinstance(one, dict) for pair in one.items()):
        inner = value if isinstance(value, list | tuple) else [value]
        if any(isinstance(one, dict | list | tuple) for one in inner):
            return f"`{name}` is nested; give one value or one flat list for each name"
    return None


def check_features(entries: Iterable[object]) -> None:
    """Refuse a candidate with too many values."""
    for entry in entries:
        if isinstance(entry, Candidate) and (count := count_values(entry.features)) > MAX_VALUES:
            raise InvalidEventError(
                f"the features of {entry.item!r} have {count} values, and the limit is {MAX_VALUES}"
            )


def _as_sent(entry: ScoredItem) -> str | Candidate:
    chance = entry.propensity
    return entry.item if chance is None else Candidate(entry.item, propensity=chance)


def _check_propensities(impression: Impression) -> None:
    if impression.items and impression.propensity is not None:
        raise InvalidEventError("propensity is for one item; in a list, give each entry its own")
    entries: list[Impression | Candidate] = [impression]
    entries += (entry for entry in impression.items or () if isinstance(entry, Candidate))
    for one in entries:
        if one.propensity is not None and not 0 < one.propensity <= 1:
            raise InvalidEventError(
                f"the propensity of {one.item!r} must be above 0 and at most 1, "
                f"not {one.propensity}"
            )


def as_list(items: Entry | Iterable[object]) -> list[object]:
    """One item stands for a list of it."""
    if hasattr(items, "columns"):  # whose iteration gives its columns, not its rows
        raise InvalidEventError(
            'items must be ids, not a data frame; give a column, as frame["item"]'
        )
    is_many = isinstance(items, Iterable) and not isinstance(items, str | bytes | Mapping)
    return list(items) if is_many else [items]  # type: ignore[arg-type]


def epoch_ms(ts: Time) -> int:
    """numpy's datetimes have no zone, and are read as UTC."""
    if isinstance(ts, datetime) and ts.tzinfo is not None:
        return (ts - _EPOCH) // timedelta(milliseconds=1)
    if isinstance(ts, np.datetime64) and not np.isnat(ts):
        return int(ts.astype("datetime64[ms]").astype(np.int64))
    number = ts.item() if isinstance(ts, np.integer | np.floating) else ts
    if isinstance(number, bool) or not isinstance(number, int | float) or number != number:
        raise InvalidEventError(
            f"ts must be epoch milliseconds or a datetime with a zone, not {ts!r}"
        )
    if not 0 <= number < _LATEST_MS:
        raise InvalidEventError(f"ts {ts} is no time in epoch milliseconds; check its unit")
    if looks_like_seconds(number, time.time_ns() // 10**6):
        raise InvalidEventError(
            f"ts {ts} looks like epoch seconds; give milliseconds or a datetime"
        )
    return math.floor(number)


def to_plain(value: Any) -> object:
    """What msgspec does not know: numpy's and pandas' values, and mappings that are no dict."""
    if type(value).__name__ in ("NAType", "NaTType"):  # pandas' empty cells
        return None
    if isinstance(value, np.datetime64):
        return value.astype("datetime64[ms]").item()
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"expected text, a number or a list, got `{type(value).__name__}`")
