"""From the records of any source to the native messages that they stand for."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, Self

import msgspec
from aiokafka import ConsumerRecord

from freshrank.config import Settings
from freshrank.messages import MAX_MESSAGE_BYTES
from freshrank.schema.calls import Message
from freshrank.schema.decoding import (
    BadRecordError,
    Disliked,
    checked,
    decode_disliked,
    decode_event,
    decode_item,
    received_ms,
)
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE
from freshrank.streams.kafka.names import Topics

if TYPE_CHECKING:
    from freshrank.inputs.mapping.reader import Reader

_KINDS = {"impressions": IMPRESSION, "clicks": CLICK, "dislikes": DISLIKE}
_KINDS |= {"actions": ACTION, "users": PROFILE}


class Translated(NamedTuple):
    """A native message, and the topic that it is for. An event's `ts` is in epoch milliseconds,
    and settled against its Kafka timestamp."""

    section: str
    message: Message
    encoded: bytes

    @classmethod
    def of(cls, section: str, message: Message) -> Self:
        encoded = msgspec.json.encode(message)
        if len(encoded) > MAX_MESSAGE_BYTES:
            raise BadRecordError(
                f"the mapped message has {len(encoded)} bytes; the limit is {MAX_MESSAGE_BYTES}"
            )
        return cls(section, message, encoded)


@dataclass(slots=True)
class Outcome:
    """What becomes of one record. Of a list of events, the sound ones are kept."""

    messages: list[Translated] = field(default_factory=list)  # none if no section takes it
    error: BadRecordError | None = None  # the reason for its dead letter
    disliked: list[Disliked] = field(default_factory=list)  # what it must block all the same


class Translator:
    """Turns the records of the mapped topics, and of the deployment's own, into native messages."""

    def __init__(self, settings: Settings, own: Topics, unread: Collection[str] = ()) -> None:
        native = {getattr(own, section): section for section in _KINDS}
        self._native = {topic: section for topic, section in native.items() if topic not in unread}
        self._heads, self._declared, mapping = settings.heads, settings.declared, settings.mapping
        self._readers: dict[str, Reader] = {}
        if mapping.sections:  # only then is polars worth its memory
            from freshrank.inputs.mapping import reader, records
            from freshrank.inputs.topics.payloads import Payloads

            self._unpacker = records.Unpacker(mapping, Payloads(settings.registry))
            for topic in mapping.topics:
                own_sections = mapping.of_topic(topic)._replace(is_flat=False)  # which needs ids
                self._readers[topic] = reader.Reader(own_sections, settings)

    @property
    def topics(self) -> list[str]:
        """Those to route. Every process reads the native `items` for itself."""
        return [*self._native, *self._readers]

    def translate(self, records: Sequence[ConsumerRecord], now_ms: int) -> list[Outcome]:
        """The outcome of each of one topic's records."""
        if records and (reader := self._readers.get(records[0].topic)):
            return self._mapped(reader, records, now_ms)
        return [self._own(record, now_ms) for record in records]

    def misfits(self, least: int = 1, *, with_values: bool = False) -> list[str]:
        """What the mapping has not found in `least` records or more, each as a sentence.

        A record's values may be personal, so they are not for a report that is stored or logged.
        """
        return [
            f"{topic}: {text}"
            for topic, reader in self._readers.items()
            for text in reader.tally.sentences(least, with_values=with_values)
        ]

    def _own(self, record: ConsumerRecord, now_ms: int) -> Outcome:
        section = self._native.get(record.topic, "items")
        message: Message
        try:
            if section == "items":
                message = decode_item(record.key, record.value, self._declared)
            else:
                event = decode_event(_KINDS[section], record.key, record.value)
                received = received_ms(record.timestamp, now_ms)
                message = checked(event, received, self._heads, self._declared)
            return Outcome([Translated.of(section, message)])
        except BadRecordError as error:
            named = section in ("dislikes", "actions") and decode_disliked(
                record.value, _KINDS[section]
            )
            return Outcome([], error, [named] if named else [])

    def _mapped(
        self, reader: "Reader", records: Sequence[ConsumerRecord], now_ms: int
    ) -> list[Outcome]:
        from freshrank.inputs.mapping.records import EventBatch
        from freshrank.inputs.mapping.rows import messages_of

        outcomes = [Outcome() for _ in records]
        events, owners = [], []
        for outcome, record in zip(outcomes, records, strict=True):
            origin = f"{record.topic}.{record.partition}.{record.offset}"
            found = self._unpacker.unpack(record, origin, received_ms(record.timestamp, now_ms))
            events += found
            owners += [outcome] * len(found)
        if not events:
            return outcomes
        mapped = reader.read(EventBatch(events, reader.mapping.is_tabular))
        for fault in mapped.faults:
            for index, event in enumerate(fault.records):
                owners[event].error = owners[event].error or BadRecordError(fault.reason(index))
        for event, user, item in mapped.blocked():
            owners[event].disliked.append(Disliked(user, item))
        for event, section, message in messages_of(mapped.spelled_out(), self._heads):
            try:
                owners[event].messages.append(Translated.of(section, message))
            except BadRecordError as error:
                owners[event].error = error
        return outcomes
