"""From a record's bytes to plain objects. The first byte tells JSON from a registry's framing."""

import re
from contextlib import suppress
from typing import Any, Protocol

import msgspec

from freshrank.config.sources import Registry
from freshrank.schema.decoding import BadRecordError

_FRAMED, _ENVELOPE = (b"\0", b"\1"), {"schema", "payload"}
_NOT_TEXT = re.compile("^[\0-\x1f]|[\0-\x08\x0e-\x1f\udc80-\udcff]")  # a control, or not UTF-8


class Record(Protocol):
    """A Kafka record, from a consumer or from a dump."""

    topic: str
    key: bytes | None
    value: bytes | None
    headers: Any  # pairs of a name and bytes; newer serializers can put the framing in one


class Payloads:
    """A decoder of keys and values, in JSON or in a schema registry's framing."""

    def __init__(self, registry: Registry) -> None:
        self._schemas = None
        if registry.url:
            from freshrank.inputs.topics.registry import Schemas  # it takes half a second to import

            self._schemas = Schemas(registry)

    def value(self, record: Record) -> tuple[dict[str, Any] | list[Any], str | None]:
        """An object or a list, and the full name of its Avro record or Protobuf message."""
        if record.value is None:
            raise BadRecordError("the record has no value")
        raw = (dict(record.headers or ()).get("__value_schema_id") or b"") + record.value
        value, name = self._decode(raw, f"{record.topic}-value")
        if not isinstance(value, dict | list):
            raise BadRecordError(f"the value is a {type(value).__name__}, not an object or a list")
        return value, name

    def key(self, record: Record) -> object:
        """What a serializer or a Kafka Connect converter was given. Other text stays as it is."""
        if record.key is None:
            return None
        raw = (dict(record.headers or ()).get("__key_schema_id") or b"") + record.key
        text, subject = raw.decode(errors="surrogateescape"), f"{record.topic}-key"
        if len(raw) == len(record.key) in (4, 8) and _NOT_TEXT.search(text):  # an Integer or a Long
            # Eight bytes may also be a zero, a schema's id (never 0), and a body of three.
            if self._schemas and len(raw) == 8 and raw[0] == 0 and any(raw[:5]):
                with suppress(BadRecordError):
                    return self._schemas.decode(raw, subject, only_own=True)[0]
            return int.from_bytes(raw, signed=True)
        if raw.startswith(_FRAMED):
            return self._decode(raw, subject)[0]
        if raw.decode(errors="replace") != text:
            raise BadRecordError("the key is neither UTF-8 text nor a Java Integer or Long")
        if struct := re.fullmatch(r"Struct\{(\w+=.*)\}", text, re.S):
            return dict(pair.split("=", 1) for pair in re.split(r",(?=\w+=)", struct[1]))
        if text.lstrip("\ufeff \t\r\n").startswith(("{", '"')):
            with suppress(BadRecordError):
                key = self._decode(raw, subject)[0]
                return key["payload"] if isinstance(key, dict) and set(key) == _ENVELOPE else key
        return text

    def _decode(self, raw: bytes, subject: str) -> tuple[Any, str | None]:
        if raw.startswith(_FRAMED):
            if self._schemas is None:
                raise BadRecordError("this is in a schema registry's framing; set registry.url")
            return self._schemas.decode(raw, subject)
        try:
            return msgspec.json.decode(raw.removeprefix(b"\xef\xbb\xbf")), None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise BadRecordError(str(error)) from error
