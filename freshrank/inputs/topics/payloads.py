"""From a record's bytes to plain objects. The first byte tells JSON from a registry's framing."""

import msgspec
from aiokafka import ConsumerRecord

from freshrank.config.sources import Registry
from freshrank.schema.decoding import BadRecordError

_FRAMED = (b"\0", b"\1")


class Payloads:
    """A decoder of keys and values, in JSON or in a schema registry's framing."""

    def __init__(self, registry: Registry) -> None:
        self._schemas = None
        if registry.url:
            from freshrank.inputs.topics.registry import Schemas  # it takes half a second to import

            self._schemas = Schemas(registry)

    def value(self, record: ConsumerRecord) -> tuple[dict[str, object], str | None]:
        """Its fields, and the name of its Avro schema."""
        if record.value is None:
            raise BadRecordError("the record has no value")
        raw, name = _header(record, "__value_schema_id") + record.value, None
        if raw.startswith(_FRAMED):
            value, name = self._unframe(raw)
        else:
            try:
                value = msgspec.json.decode(raw)
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
                raise BadRecordError(str(error)) from error
        if not isinstance(value, dict):
            raise BadRecordError(f"the value is a {type(value).__name__}, not an object")
        return value, name

    def key(self, record: ConsumerRecord) -> object:
        if record.key is None:
            return None
        raw = _header(record, "__key_schema_id") + record.key
        if raw.startswith(_FRAMED):
            return self._unframe(raw)[0]
        try:
            return raw.decode()
        except UnicodeDecodeError:
            raise BadRecordError("the key is not UTF-8 text") from None

    def _unframe(self, raw: bytes) -> tuple[object, str | None]:
        if self._schemas is None:
            raise BadRecordError("this looks like Avro from a schema registry; set registry.url")
        return self._schemas.decode(raw)


def _header(record: ConsumerRecord, name: str) -> bytes:
    """Newer serializers can put the framing in a header instead."""
    return (dict(record.headers).get(name) or b"") if record.headers else b""
