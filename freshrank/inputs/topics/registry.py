"""Keys and values in the Schema Registry's framing: Avro, Protobuf, and JSON Schema."""

import json
import time
from base64 import b64decode
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from io import BytesIO
from typing import Any
from uuid import UUID

import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry.common.protobuf import protobuf_to_decimal
from confluent_kafka.schema_registry.common.serde import SchemaId
from fastavro import parse_schema, read, schemaless_reader
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from freshrank.config.sources import Registry
from freshrank.errors import FreshrankError
from freshrank.inputs.topics.outage import RegistryUnavailableError
from freshrank.schema.decoding import BadRecordError

_Read = Callable[[bytes, BytesIO], tuple[Any, str | None]]  # of the whole, and what follows its id
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_LOGICAL: dict[str, Any] = read.LOGICAL_READERS | {
    "long-timestamp-nanos": lambda n, *_: _EPOCH + timedelta(microseconds=n // 1000),
    "long-local-timestamp-nanos": lambda n, *_: datetime(1970, 1, 1) + timedelta(0, 0, n // 1000),
    "fixed-uuid": lambda raw, *_: UUID(bytes=raw),
}


class Schemas:
    """A cache of the schema registry's schemas, which decodes the records framed with them."""

    def __init__(self, options: Registry) -> None:
        login = options.password and f"{options.username}:{options.password.get_secret_value()}"
        config = {"url": options.url, "timeout": 5, "max.retries": 0, "basic.auth.user.info": login}
        pems = {"ssl.ca.location": options.ca_file, "ssl.certificate.location": options.cert_file}
        config |= {name: str(file) for name, file in pems.items() if file}
        try:
            self._client = SchemaRegistryClient({k: v for k, v in config.items() if v is not None})
        except OSError as error:
            raise FreshrankError(f"cannot load registry.ca_file or cert_file: {error}") from None
        self._url, self._known = options.url, dict[object, tuple[_Read | str, float]]()

    def decode(self, framed: bytes, subject: str, only_own: bool = False) -> tuple[Any, str | None]:
        """The value and its type's full name. `only_own` refuses the schemas of other topics."""
        if len(framed) < (size := 17 if framed[0] else 5):
            raise BadRecordError("the value is too short to name a schema")
        reader, until = self._known.get(key := (framed[:size], subject, only_own), ("", 0.0))
        if time.monotonic() >= until:
            self._known = self._known if len(self._known) < 10_000 else {}
            id_ = str(UUID(bytes=framed[1:17])) if framed[0] else int.from_bytes(framed[1:5])
            reader = self._load(id_, subject, only_own)
            self._known[key] = reader, time.monotonic() + (60 if isinstance(reader, str) else 1e9)
        if isinstance(reader, str):  # why there is none, which is asked again after a minute
            raise BadRecordError(reader)
        try:
            return reader(framed, BytesIO(framed[size:]))
        except Exception as error:  # the libraries raise whatever the bytes happen to lead to
            raise BadRecordError(f"the value does not fit its schema: {error!r:.200}") from error

    def _load(self, id_: Any, subject: str, only_own: bool) -> _Read | str:
        try:
            schema = self._fetch(id_, subject, None)
            if only_own:
                uses = self._client.get_schema_versions(id_, subject)
                names = [str(one.subject).split(":")[-1] for one in uses]  # without their contexts
                if all(s.endswith(("-key", "-value")) and not subject.endswith(s) for s in names):
                    return f"schema {id_} belongs to another topic"
            form = "serialized" if schema.schema_type == "PROTOBUF" else None
            files = self._files("@", self._fetch(id_, subject, form) if form else schema, form)
        except SchemaRegistryError as error:
            if error.error_code in (40401, 40402, 40403):  # a bare 404 is a wrong URL
                return f"the registry has no schema {id_}, or none that it refers to"
            code = error.http_status_code  # its words may repeat the request's headers
            cause = f"HTTP {code}" + "; check registry.username and password" * (code in (401, 403))
        except Exception as error:  # no answer, or one from something else
            cause = f"{type(error).__name__}: {error}"
        else:
            if schema.schema_type == "JSON":
                return lambda _, body: (msgspec.json.decode(body.read()), None)
            try:
                return _protobuf(files) if form else _avro(files)
            except Exception as error:
                why = "PROTOBUF, invalid or not in format=serialized" if form else "not valid Avro"
                return f"schema {id_} is {why}: {error!r:.200}"
        raise RegistryUnavailableError(f"the schema registry at {self._url} failed ({cause})")

    def _fetch(self, id_: int | str, subject: str | None, form: str | None) -> Schema:
        self._client.clear_caches()  # type: ignore[no-untyped-call]  # they ignore the form
        if isinstance(id_, str):
            return self._client.get_schema_by_guid(id_, form)
        try:  # each context numbers its own schemas, and the subject picks the context
            return self._client.get_schema(id_, subject, form)
        except SchemaRegistryError as error:
            if error.http_status_code not in (403, 404):
                raise
        return self._client.get_schema(id_, None, form)  # subjects may be named otherwise

    def _files(self, name: str, schema: Schema, form: str | None) -> dict[str, str]:
        if not schema.schema_str:
            raise ValueError("the answer holds no schema")
        files: dict[str, str] = {}
        for one in schema.references or []:
            found = self._client.get_version(str(one.subject), one.version or "latest", True, form)
            files |= self._files(str(one.name), found.schema, form)
        return files | {name: schema.schema_str}  # each after those that it refers to


def _avro(files: dict[str, str]) -> _Read:
    def convert(raw: object, schema: Any, _: object) -> object:
        with suppress(Exception):  # a value that its type cannot hold must not cost the record
            return _LOGICAL[schema["meant"]](raw, schema | {"precision": 999}, None)
        return raw

    def lenient(node: dict[str, Any]) -> object:
        node.pop("default", None)  # a writer's defaults are never used, and are often invalid
        if logical := node.get("logicalType"):
            node |= {"logicalType": "freshrank", "meant": f"{node.get('type')}-{logical}"}
        return node["type"] if node.keys() == {"type"} else node

    # A custom logical type under our own name, so nobody else's schemas are read differently.
    read.LOGICAL_READERS.update({f"{name.split('-')[0]}-freshrank": convert for name in _LOGICAL})
    named: dict[str, Any] = {}
    for text in files.values():  # in a record, a parsed type keeps the names that it refers to
        is_union = isinstance(top := json.loads(text, object_hook=lenient), list)
        fields = [[{"name": "v", "type": one}] for one in (top if is_union else [top])]
        boxes = [parse_schema({"type": "record", "name": "_", "fields": f}, named) for f in fields]

    def reader(_: bytes, body: BytesIO) -> tuple[Any, str | None]:
        box = dict[Any, Any](enumerate(boxes))[schemaless_reader(body, "long") if is_union else 0]
        value: Any = schemaless_reader(body, box, handle_unicode_errors="replace")
        if left := body.read():
            raise ValueError(f"{len(left)} bytes are left over")
        return value["v"], t.get("name") if isinstance(t := box["fields"][0]["type"], dict) else t

    return reader


def _protobuf(files: dict[str, str]) -> _Read:
    def add(name: str) -> Any:  # well-known files have no reference; Confluent's module loads them
        raw = b64decode(files[name]) if name in files else built_in(name).serialized_pb
        file = descriptor_pb2.FileDescriptorProto.FromString(raw)
        file.name = name
        for needed in file.dependency:
            add(needed)
        return [*pool.AddSerializedFile(file.SerializeToString()).message_types_by_name.values()]

    pool, built_in = descriptor_pool.DescriptorPool(), descriptor_pool.Default().FindFileByName
    outermost = add("@")

    def reader(framed: bytes, _: BytesIO) -> tuple[Any, str]:
        body, choices = (frame := SchemaId("PROTOBUF")).from_bytes(BytesIO(framed)), outermost
        for index in frame.message_indexes or []:
            choices = (kind := dict(enumerate(choices))[index]).nested_types
        return _plain(message_factory.GetMessageClass(kind).FromString(body.read())), kind.full_name

    return reader


def _plain(value: Any, field: Any = None) -> Any:
    """A Protobuf message, or one value of this field."""
    if field and not field.message_type:
        known = field.enum_type and field.enum_type.values_by_number.get(value)
        return known.name if known else value
    kind, fields = value.DESCRIPTOR, dict[str, Any]()
    with suppress(ArithmeticError):
        if kind.full_name == "google.protobuf.Timestamp":
            return _EPOCH + timedelta(seconds=value.seconds, microseconds=value.nanos // 1000)
        if kind.full_name == "confluent.type.Decimal":
            return protobuf_to_decimal(value)
    for one in kind.fields:
        own = getattr(value, one.name)
        if one.message_type and one.message_type.GetOptions().map_entry:
            fields[one.name] = {key: _plain(own[key], one.message_type.fields[1]) for key in own}
        elif one.is_repeated:
            fields[one.name] = [_plain(entry, one) for entry in own]
        elif not one.has_presence or value.HasField(one.name):  # a plain 0 or false is never sent
            fields[one.name] = _plain(own, one)
    if kind.file.name in ("google/protobuf/wrappers.proto", "google/protobuf/struct.proto"):
        return None if "null_value" in fields else next(iter(fields.values()), None)
    return fields
