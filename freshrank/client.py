"""The Python client: send events to freshrank, and read what it publishes.

with Client("127.0.0.1:9092") as client:
    client.impression("ann", ["story-1", "story-2"], id="i1")
    client.click("ann", "story-2", impression="i1")
    for ranking in client.scores("ann", timeout=5):
        print([scored.item for scored in ranking.items])
"""

import logging
import math
import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Self, TypeVar

import msgspec

from freshrank.config import Settings, load_settings
from freshrank.errors import FreshrankError
from freshrank.messages import (
    MAX_MESSAGE_BYTES,
    MAX_VALUES,
    DeadLetter,
    Feedback,
    Impression,
    ItemStats,
    ItemUpdate,
    Ranking,
    UserUpdate,
    Value,
    count_values,
    looks_like_seconds,
)
from freshrank.streams.kafka.reading import Record, read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.layout import topics_for_client

Id = str | int
Time = int | float | datetime
Attributes = Mapping[str, Value | Sequence[Value]]

_Event = Impression | Feedback | ItemUpdate | UserUpdate
_Message = TypeVar("_Message")
_EPOCH = datetime.fromtimestamp(0, UTC)
_log = logging.getLogger(__name__)


class InvalidEventError(FreshrankError, ValueError):
    """An event that breaks the message format. Nothing was sent, and the client still works."""


class Client:
    """A connection to one deployment, whose missing topics it creates if it may.

    `kafka` is an address or a whole `Settings`; what is not given comes from `FRESHRANK_*` and
    `freshrank.toml`. Threads may share a client. Events are sent in the background, so a failed
    delivery raises `FreshrankError` from the next event, `flush` or `close`.

    `ts` is epoch milliseconds or an aware datetime, by default now. Give events an `id` if you may
    ever send one twice: that is how a resend is recognised.
    """

    def __init__(self, kafka: str | Settings | None = None, prefix: str | None = None) -> None:
        if not isinstance(kafka, Settings):
            self.settings = load_settings(kafka=kafka, prefix=prefix)
        elif prefix is None:
            self.settings = kafka
        else:
            self.settings = load_settings(**dict(kafka, prefix=prefix))
        self.topics = topics_for_client(self.settings)
        self._sender = Sender(self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def impression(
        self,
        user: Id,
        items: Id | Iterable[Id],
        *,
        ts: Time | None = None,
        id: Id | None = None,
        context: Attributes | None = None,
        position: int | None = None,
    ) -> None:
        """`user` was shown `items` in this order, or one item at a `position` counted from 0."""
        shown: list[object] = [items]
        if isinstance(items, Iterable) and not isinstance(items, str | bytes):
            shown = list(items)
        if not shown:
            raise InvalidEventError("an impression needs at least one item")
        if position is not None and len(shown) > 1:
            raise InvalidEventError("position is for one item; in a list, the order gives it")
        slate = {"items": shown} if position is None else {"item": shown[0], "position": position}
        fields = {"user": user, "ts": _epoch_ms(ts), "id": id, "context": context, **slate}
        self._send(self.topics.impressions, Impression, fields)

    def show(self, impression: Impression) -> None:
        """Send an impression exactly as it is given."""
        self._send(self.topics.impressions, Impression, msgspec.structs.asdict(impression))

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
        fields = {"user": user, "item": item, "impression": impression, "id": id}
        self._send(self.topics.clicks, Feedback, {**fields, "ts": _epoch_ms(ts)})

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
        fields = {"user": user, "item": item, "impression": impression, "id": id}
        self._send(self.topics.dislikes, Feedback, {**fields, "ts": _epoch_ms(ts)})

    def item(self, item: Id, attributes: Attributes) -> None:
        """Replace all of an item's attributes."""
        self._send(self.topics.items, ItemUpdate, {"item": item, "attributes": attributes})

    def remove_item(self, item: Id) -> None:
        """Keep an item out of every later list."""
        self._send(self.topics.items, ItemUpdate, {"item": item, "removed": True})

    def user(self, user: Id, attributes: Attributes) -> None:
        """Replace all of a user's attributes."""
        self._send(self.topics.users, UserUpdate, {"user": user, "attributes": attributes})

    def flush(self) -> None:
        """Wait until Kafka has every event sent so far."""
        self._sender.flush()

    def close(self) -> None:
        """Flush and disconnect."""
        self._sender.close()

    def scores(
        self,
        user: Id | None = None,
        *,
        follow: bool = True,
        from_start: bool = True,
        timeout: float | None = None,
    ) -> Generator[Ranking, None, None]:
        """The rankings of one user or of all, each user's oldest first.

        Without `from_start`, only those published after this call; without `follow`, only those
        published before it. `timeout` ends the iteration after that many seconds without one.
        """
        return self._read(self.topics.scores, Ranking, user, follow, from_start, timeout)

    def item_stats(
        self,
        item: Id | None = None,
        *,
        follow: bool = True,
        from_start: bool = True,
        timeout: float | None = None,
    ) -> Generator[ItemStats, None, None]:
        """The frequency and class of one item or of all. The options are those of `scores`."""
        return self._read(self.topics.item_stats, ItemStats, item, follow, from_start, timeout)

    def dead_letters(
        self, *, follow: bool = True, from_start: bool = True, timeout: float | None = None
    ) -> Generator[DeadLetter, None, None]:
        """The records that freshrank could not use. The options are those of `scores`."""
        return self._read(self.topics.dead_letters, DeadLetter, None, follow, from_start, timeout)

    def _send(self, topic: str, kind: type[_Event], fields: Mapping[str, object]) -> None:
        try:
            event: _Event = msgspec.convert(fields, kind)
            value = msgspec.json.encode(event)
        except (msgspec.MsgspecError, TypeError, ValueError) as error:
            raise InvalidEventError(f"not a valid event for {topic}: {error}") from error
        if len(value) > MAX_MESSAGE_BYTES:
            raise InvalidEventError(
                f"the event takes {len(value):,} bytes, and the limit is {MAX_MESSAGE_BYTES:,}"
            )
        if not isinstance(event, Feedback):
            values = event.context if isinstance(event, Impression) else event.attributes
            if (count := count_values(values)) > MAX_VALUES:
                raise InvalidEventError(
                    f"the event has {count} values, and the limit is {MAX_VALUES}"
                )
        key = event.item if isinstance(event, ItemUpdate) else event.user
        self._sender.send(topic, str(key), value)

    def _read(
        self,
        topic: str,
        kind: type[_Message],
        key: Id | None,
        follow: bool,
        from_start: bool,
        timeout: float | None,
    ) -> Generator[_Message, None, None]:
        reader = partial(read, self.settings, topic, key=None if key is None else str(key))
        records = reader(follow=follow, from_start=from_start, timeout=timeout)
        # Kafka keeps a forgotten user's lists until it next compacts.
        stored = reader() if kind is Ranking and from_start else ()
        erased = {record.key: record.offset for record in stored if record.value is None}
        return _decode(records, topic, kind, erased)


def _epoch_ms(ts: Time | None) -> int | None:
    if isinstance(ts, int | float) and looks_like_seconds(ts, int(1000 * time.time())):
        raise InvalidEventError(
            f"ts {ts} looks like epoch seconds; give milliseconds or a datetime"
        )
    if ts is None or type(ts) is int:
        return ts
    if isinstance(ts, datetime) and ts.utcoffset() is not None:
        return (ts - _EPOCH) // timedelta(milliseconds=1)
    if isinstance(ts, float) and math.isfinite(ts):
        return math.floor(ts)
    raise InvalidEventError(f"ts must be epoch milliseconds or a datetime with a zone, not {ts!r}")


def _decode(
    records: Generator[Record, None, None],
    topic: str,
    kind: type[_Message],
    erased: Mapping[bytes | None, int],
) -> Generator[_Message, None, None]:
    decoder = msgspec.json.Decoder(kind)
    with closing(records):
        for record in records:
            if record.value is None or record.offset < erased.get(record.key, 0):
                continue
            try:
                message = decoder.decode(record.value)
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                place = f"{topic}, partition {record.partition}, offset {record.offset}"
                _log.warning("skipped a record that is not freshrank's (%s): %s", place, error)
            else:
                yield message
