"""From Kafka's records, live or in a dump, to the objects that paths look into."""

from typing import Any

from freshrank.config.mapping import KEY, TOPIC, Mapping
from freshrank.inputs.mapping.batch import ERROR, RECEIVED, TOMBSTONE
from freshrank.inputs.topics.payloads import Payloads, Record
from freshrank.schema.decoding import BadRecordError

Object = dict[str, Any]


def events_in(value: Any, each: str | None) -> list[Object]:
    """A value is one event or a list of them. Those under `each` share their record's fields."""
    if isinstance(value, dict):
        inner: Any = value if each else None
        for name in (each or "").split("."):
            inner = inner.get(name) if isinstance(inner, dict) else None
        if not isinstance(inner, list):
            return [value]
        value = [value | one if isinstance(one, dict) else one for one in inner]
    return [
        one if isinstance(one, dict) else {ERROR: "an event must be a JSON object"}
        for one in (value if isinstance(value, list) else [value])
    ]


class Unpacker:
    """Decodes a record into its events, each with the record's key, headers and so on."""

    def __init__(self, mapping: Mapping, payloads: Payloads) -> None:
        self._each, self._payloads = mapping.each, payloads
        # A key that nobody asks for may be anything.
        self._keyed = {
            t for one in mapping.sections if KEY in repr(one) for t in one.topics or [""]
        }

    def unpack(self, record: Record, received_ms: int | None) -> list[Object]:
        more: Object = {TOPIC: record.topic, RECEIVED: received_ms}
        try:
            if record.value is None or self._keyed & {record.topic, ""}:
                more[KEY] = key = self._payloads.key(record)
                if isinstance(key, dict) and len(key) == 1:  # as Kafka Connect wraps a primary key
                    ((name, more[KEY]),) = key.items()
                    more[f"{KEY}.{name}"] = more[KEY]
            if record.value is None:
                return [more | {TOMBSTONE: True}]
            value, more["@schema"] = self._payloads.value(record)
        except BadRecordError as error:
            return [more | {ERROR: str(error)}]
        if record.headers:
            more["@headers"] = {x: (y or b"").decode(errors="replace") for x, y in record.headers}
        return [event | more for event in events_in(value, self._each)]
