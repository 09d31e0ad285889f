"""Values in the Schema Registry's framing: Avro, and JSON that names a JSON Schema."""

import io
import json
import time
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import fastavro
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from fastavro.read import LOGICAL_READERS

from freshrank.config.sources import Registry
from freshrank.errors import FreshrankError
from freshrank.inputs.topics.outage import RegistryUnavailableError
from freshrank.schema.decoding import BadRecordError

_TIMEOUT_S = 5
_NO_SUCH_SCHEMA = 40403  # the registry's own code; a bare 404 is a wrong URL
_ID_BYTES = {b"\0": 4, b"\1": 16}  # by the first byte, a number or a GUID
_MAX_REMEMBERED = 10_000
_REFUSAL_LASTS_S = 60


def _or_the_number(read: Callable[..., object]) -> Callable[..., object]:
    """A time beyond Python's years must not cost the rest of its record, which may be a dislike."""

    def lenient(number: int, *schemas: object) -> object:
        try:
            return read(number, *schemas)
        except (OverflowError, ValueError):
            return number

    return lenient


LOGICAL_READERS.update(
    {name: _or_the_number(read) for name, read in LOGICAL_READERS.items() if "timestamp" in name}
)


class _Reader(NamedTuple):
    name: str | None
    read: Callable[[bytes], object]


class _Refusal(NamedTuple):
    reason: str
    until: float


class Schemas:
    """A cache of the schema registry's schemas, which decodes the records framed with them."""

    def __init__(self, options: Registry) -> None:
        login = options.password and f"{options.username}:{options.password.get_secret_value()}"
        config = {
            "url": options.url,
            "timeout": _TIMEOUT_S,
            "max.retries": 0,  # the caller retries, and meanwhile stays responsive
            "basic.auth.user.info": login,
            "ssl.ca.location": options.ca_file and str(options.ca_file),
            "ssl.certificate.location": options.cert_file and str(options.cert_file),
        }
        try:
            self._client = SchemaRegistryClient({k: v for k, v in config.items() if v is not None})
        except OSError as error:
            raise FreshrankError(
                f"cannot load registry.ca_file or registry.cert_file as PEM: {error.strerror}"
            ) from None
        self._url = options.url
        self._known: dict[bytes, _Reader | _Refusal] = {}

    def decode(self, framed: bytes) -> tuple[object, str | None]:
        """The value, and its schema's full name."""
        start = 1 + _ID_BYTES.get(framed[:1], len(framed))
        if len(framed) < start:
            raise BadRecordError("the value is too short to name a schema")
        reader = self._reader(framed[:start])
        try:
            return reader.read(framed[start:]), reader.name
        except Exception as error:  # fastavro raises whatever the bytes happen to lead to
            cause = str(error)[:200] or type(error).__name__
            raise BadRecordError(f"the value does not fit its schema: {cause}") from error

    def _reader(self, frame: bytes) -> _Reader:
        known = self._known.get(frame)
        if known is None or (isinstance(known, _Refusal) and time.monotonic() > known.until):
            if len(self._known) >= _MAX_REMEMBERED:
                self._known.clear()
            try:
                known = self._load(frame[1:])
            except BadRecordError as reason:
                known = _Refusal(str(reason), time.monotonic() + _REFUSAL_LASTS_S)
            self._known[frame] = known
        if isinstance(known, _Refusal):
            raise BadRecordError(known.reason)
        return known

    def _load(self, name: bytes) -> _Reader:
        client = self._client
        shown = int.from_bytes(name, signed=True) if len(name) == 4 else str(uuid.UUID(bytes=name))
        try:
            schemas = self._with_references(
                client.get_schema(shown)
                if isinstance(shown, int)
                else client.get_schema_by_guid(shown)
            )
        except SchemaRegistryError as error:
            if error.error_code == _NO_SUCH_SCHEMA:
                raise BadRecordError(f"the registry has no schema {shown}") from None
            hint = "; check registry.username and registry.password"
            hint = hint if error.http_status_code in (401, 403) else ""
            # Its own words are left out: a proxy's error page may repeat the request's headers.
            raise self._unavailable(f"HTTP {error.http_status_code}{hint}") from None
        except Exception as error:  # no answer, or one from something else
            raise self._unavailable(f"{type(error).__name__}: {error}") from None
        return _reader_for(schemas, shown)

    def _with_references(self, schema: Schema) -> list[Schema]:
        """The schemas that this one needs, and then itself."""
        if not schema.schema_str:
            raise ValueError("the answer holds no schema")
        found = []
        for one in schema.references or []:
            version = self._client.get_version(one.subject or "", one.version or "latest", True)
            found += self._with_references(version.schema)
        return [*found, schema]

    def _unavailable(self, cause: str) -> RegistryUnavailableError:
        return RegistryUnavailableError(f"the schema registry at {self._url} failed ({cause})")


def _reader_for(schemas: list[Schema], shown: object) -> _Reader:
    kind = schemas[-1].schema_type or "AVRO"
    if kind == "JSON":
        return _Reader(None, msgspec.json.decode)
    if kind != "AVRO":
        raise BadRecordError(f"schema {shown} is {kind}; freshrank reads Avro and JSON")
    named: dict[str, Any] = {}
    try:
        for text in dict.fromkeys(schema.schema_str for schema in schemas):
            parsed = fastavro.parse_schema(json.loads(text or ""), named)
    except Exception as error:
        raise BadRecordError(f"schema {shown} is not valid Avro: {error}") from error

    def read(body: bytes) -> object:
        stream = io.BytesIO(body)
        value = fastavro.schemaless_reader(stream, parsed, None)
        if left := len(body) - stream.tell():
            raise ValueError(f"{left} bytes are left over")
        return value

    return _Reader(parsed.get("name") if isinstance(parsed, dict) else None, read)
