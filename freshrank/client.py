"""The Python client: send events to freshrank, and read what it publishes.

with Client("127.0.0.1:9092") as client:
    client.impression("ann", ["story-1", "story-2"], id="i1")
    client.click("ann", "story-2", impression="i1")
    for ranking in client.scores("ann", timeout=5):
        print([scored.item for scored in ranking.items])
"""

import logging
from collections.abc import Generator, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import Self, TypeVar

import msgspec

from freshrank.config import Settings, load_settings
from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.errors import FreshrankError, InvalidEventError
from freshrank.messages import MAX_VALUES, Attributes, DeadLetter, ItemStats, ItemUpdate, Ranking
from freshrank.schema.calls import EventCalls, Id, Message, Topic, well_formed
from freshrank.schema.declared import Declared
from freshrank.schema.queries import Inspect
from freshrank.schema.spelling import normal_name
from freshrank.streams.kafka.admin import partition_counts
from freshrank.streams.kafka.reading import Record, read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.assignment_watch import AssignmentWatch
from freshrank.streams.topics.layout import topics_for_client

__all__ = ["Client", "InvalidEventError"]

_Message = TypeVar("_Message")
_log = logging.getLogger(__name__)


class Client(EventCalls):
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
        self._assignment = AssignmentWatch(self.settings)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def flush(self) -> None:
        """Wait until Kafka has every event sent so far."""
        self._sender.flush()

    def close(self) -> None:
        """Flush and disconnect."""
        self._assignment.close()
        self._sender.close()

    def arm(self, user: Id) -> str:
        """The name of any user's arm, known or not. Without arms it is `control`.

        Only the first call waits for Kafka. From then on, a thread follows changes to the split.
        """
        question, _ = well_formed(Inspect, {"user": user}, "request")
        return self._assignment.get().arm_of(str(question.user))

    def scores(
        self,
        user: Id | None = None,
        *,
        surface: str = DEFAULT_SURFACE,
        follow: bool = True,
        from_start: bool = True,
        timeout: float | None = None,
    ) -> Generator[Ranking, None, None]:
        """A surface's rankings of one user or of all, each user's oldest first.

        Without `from_start`, only those published after this call; without `follow`, only those
        published before it. `timeout` ends the iteration after that many seconds without one.
        """
        return self._read(self._topic_of(surface), Ranking, user, follow, from_start, timeout)

    def default_scores(
        self,
        surface: str = DEFAULT_SURFACE,
        *,
        follow: bool = True,
        from_start: bool = True,
        timeout: float | None = None,
    ) -> Generator[Ranking, None, None]:
        """A surface's rankings for users who have none. The options are those of `scores`."""
        self._topic_of(surface)  # a mistyped name must not pass for a surface with no list yet
        return self._read(self.topics.default_scores, Ranking, surface, follow, from_start, timeout)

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

    def _declared(self, values: Attributes) -> Declared:
        """A producer need not have the deployment's settings, so it lets embeddings through."""
        declared = self.settings.declared
        unknown = {
            normal_name(name)
            for name, value in values.items()
            if isinstance(value, list) and len(value) > MAX_VALUES and float in map(type, value)
        }
        return declared._replace(vectors=declared.vectors | unknown)

    def _accept(self, topic: Topic, message: Message, encoded: bytes) -> None:
        key = message.item if isinstance(message, ItemUpdate) else message.user
        self._sender.send(getattr(self.topics, topic), str(key), encoded)

    def _topic_of(self, surface: str) -> str:
        topic = self.topics.scores_of(surface)
        if surface != DEFAULT_SURFACE and not partition_counts(self.settings, [topic]):
            raise FreshrankError(
                f"the surface {surface!r} has no topic {topic} that this login can see; check its "
                "name, and that the workers publish it"
            )
        return topic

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
        stored: Iterable[Record] = ()
        if kind is Ranking and from_start and (key is None or follow):
            stored = reader()
        elif kind is Ranking and from_start:  # one user's are few, so one pass serves both needs
            stored = list(records)
            records = (record for record in stored)
        erased = {record.key: record.offset for record in stored if record.value is None}
        return _decode(records, topic, kind, erased)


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
                where = f"{topic}, partition {record.partition}, offset {record.offset}"
                _log.warning("skipped a record that is not freshrank's (%s): %s", where, error)
            else:
                yield message
