"""From Kafka's records, live or in a dump, to the objects that paths look into."""

from functools import partial
from itertools import chain, repeat
from typing import Any

import msgspec
import polars as pl

from freshrank.config.mapping import KEY, TOPIC, Mapping
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.topics.payloads import Payloads, Record
from freshrank.schema.decoding import BadRecordError

Object = dict[str, Any]
_NO_OBJECT = "an event must be a JSON object"


class Event(msgspec.Struct, gc=False):
    """One object of a record, and what is known of it besides its fields."""

    fields: Object
    origin: int | str  # its line, or its topic, partition and offset
    received_ms: int | None = None
    error: str | None = None
    is_tombstone: bool = False


class EventBatch(Batch):
    """Objects, each with whatever fields it has."""

    is_ragged = True

    def __init__(self, events: list[Event], is_caseless: bool) -> None:
        objects = [one.fields for one in events]

        def column(name: str) -> list[Any]:
            return list(map(dict.get, objects, repeat(name)))

        columns = ((x, partial(column, x)) for x in dict.fromkeys(chain.from_iterable(objects)))
        super().__init__(columns, pl.Series([one.origin for one in events]), is_caseless)
        self.errors = {index: one.error for index, one in enumerate(events) if one.error}
        self.is_tombstone = pl.Series([one.is_tombstone for one in events], dtype=pl.Boolean)
        self.received = pl.Series([one.received_ms for one in events], dtype=pl.Int64)


class Unpacker:
    """Decodes a record into its events, each with the record's key, headers and so on."""

    def __init__(self, mapping: Mapping, payloads: Payloads) -> None:
        self._each, self._payloads = mapping.each.split(".") if mapping.each else [], payloads
        # A key that nobody asks for may be anything.
        keyed = (one for one in mapping.sections if any(x.startswith(KEY) for x in one.paths))
        self._keyed = {topic for one in keyed for topic in one.topics or [None]}

    def unpack(self, record: Record, origin: int | str, received_ms: int | None) -> list[Event]:
        more: Object = {TOPIC: record.topic}
        try:
            if record.value is None or self._keyed & {record.topic, None}:
                more[KEY] = key = self._payloads.key(record)
                if isinstance(key, dict) and len(key) == 1:  # as Kafka Connect wraps a primary key
                    ((name, more[KEY]),) = key.items()
                    more[f"{KEY}.{name}"] = more[KEY]
            if record.value is None:
                return [Event(more, origin, received_ms, is_tombstone=True)]
            value, more["@schema"] = self._payloads.value(record)
        except BadRecordError as error:
            return [Event(more, origin, error=str(error))]
        if record.headers:
            more["@headers"] = {x: (y or b"").decode(errors="replace") for x, y in record.headers}
        events = self.events_in(value, origin)
        for event in events:
            event.fields |= more
            event.received_ms = received_ms
        return events

    def events_in(self, value: Any, origin: int | str) -> list[Event]:
        """A value is an event or a list of them. Those under `each` share its other fields."""
        if isinstance(value, dict):
            inner: Any = value
            for name in self._each:
                inner = inner.get(name) if isinstance(inner, dict) else None
            if type(inner) is not list:
                return [Event(value, origin)]
            value = [value | one if isinstance(one, dict) else one for one in inner]
        return [
            Event(one, origin) if isinstance(one, dict) else Event({}, origin, error=_NO_OBJECT)
            for one in (value if isinstance(value, list) else [value])
        ]
