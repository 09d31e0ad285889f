import io
import json
import ssl
import subprocess
import sys
from contextlib import closing
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import fastavro
import pytest
import trustme
from confluent_kafka.schema_registry import (
    Schema,
    SchemaReference,
    SchemaRegistryClient,
    header_schema_id_serializer,
)
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import IntegerSerializer, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from freshrank.config.sources import Registry
from freshrank.errors import FreshrankError
from freshrank.inputs.topics.outage import RegistryUnavailableError
from freshrank.inputs.topics.payloads import Payloads
from freshrank.localkafka.broker import free_port
from freshrank.schema.decoding import BadRecordError
from tests.foreign import LocalRegistry, record

NOON = datetime(2026, 12, 6, 12, 0, 0, 123456, UTC)
NOON_US = 1_796_558_400_123_456
FRAMINGS = pytest.mark.parametrize("in_header", [False, True])


@pytest.fixture
def registry():
    with closing(LocalRegistry("ann:hush")) as running:
        yield running


@pytest.fixture
def client(registry):
    return SchemaRegistryClient({"url": registry.url, "basic.auth.user.info": "ann:hush"})


@pytest.fixture
def payloads(registry):
    return reader_of(registry.url)


def reader_of(url, password="hush"):
    login = {"username": "ann", "password": password, "allow_plaintext_password": True}
    return Payloads(Registry(url=url, **login))


@pytest.fixture
def written(client):
    """Makes a record with one of Confluent's serializers, which registers the schema."""

    def write(serializer, schema, value, in_header=False, part="value", topic="events"):
        config = {"subject.name.strategy.type": "TOPIC"}
        config |= {"schema.id.serializer": header_schema_id_serializer} if in_header else {}
        arguments = (client, schema) if serializer is AvroSerializer else (schema, client)
        context = SerializationContext(topic, part, [])
        raw = serializer(*arguments, conf=config)(value, context)
        return record(**{"value": None, part: raw}, topic=topic, headers=context.headers)

    return write


def avro(name, **fields):
    fields = [{"name": field, "type": kind} for field, kind in fields.items()]
    return {"type": "record", "name": name, "namespace": "shop", "fields": fields}


def encoded(schema, value):
    fastavro.schemaless_writer(body := io.BytesIO(), schema, value)
    return body.getvalue()


def test_json_is_an_object_or_a_list_with_or_without_a_byte_order_mark():
    payloads = Payloads(Registry())
    assert payloads.value(record(b'\xef\xbb\xbf{"a": 1}')) == ({"a": 1}, None)
    assert payloads.value(record([{"a": 1}, {"a": 2}])) == ([{"a": 1}, {"a": 2}], None)
    reasons = {b"{oops": "malformed", None: "no value", b"7": "not an object or a list"}
    for value, reason in (reasons | {b"\0\0\0\0\1x": "set registry.url"}).items():
        with pytest.raises(BadRecordError, match=reason):
            payloads.value(record(value))


def test_the_registrys_libraries_are_imported_only_if_one_is_set():
    code = """import sys, freshrank.inputs.topics.payloads as p
p.Payloads(p.Registry())
assert not {"fastavro", "google.protobuf"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True)


@FRAMINGS
def test_a_union_of_references_names_the_branch_that_was_written(
    registry, client, payloads, written, in_header
):
    def refer(*names):
        return [SchemaReference(f"shop.{name}", name, 1) for name in names]

    client.register_schema("Viewer", Schema(json.dumps(avro("Viewer", id="string"))))
    for name in ("Tap", "Hide"):
        text = json.dumps(avro(name, viewer="Viewer", item="long"))
        client.register_schema(name, Schema(text, references=refer("Viewer")))
    union = Schema('["shop.Tap", "shop.Hide"]', references=refer("Tap", "Hide"))
    value = {"viewer": {"id": "ann"}, "item": 12}
    for name in ("shop.Hide", "shop.Tap"):
        one = written(AvroSerializer, union, (name, value), in_header)
        assert payloads.value(one) == (value, name)
    registry.failure = 503  # each schema is fetched once
    assert payloads.value(one) == (value, name)


def test_a_union_may_define_its_branches_itself(registry, payloads):
    union = ["null", avro("Tap", item="long"), avro("Hide", of={"type": "Tap"})]
    frame = registry.register(union)
    assert payloads.value(record(frame + b"\4\2")) == ({"of": {"item": 1}}, "shop.Hide")
    for body in (b"\6\2", b"\1\2"):  # branches 3 and -1
        with pytest.raises(BadRecordError, match="does not fit"):
            payloads.value(record(frame + body))


def test_defaults_that_do_not_fit_their_types_are_harmless(registry, payloads):
    tab = {"type": "enum", "name": "Tab", "symbols": ["HOME"], "default": "GONE"}
    schema = avro(
        "Tap", default="string", n="long", tags={"type": "array", "items": "int"}, tab=tab
    )
    for field, default in zip(schema["fields"], [None, "0", "[]", 0], strict=True):
        field["default"] = default
    value = {"default": "a", "n": 1, "tags": [], "tab": "HOME"}
    assert payloads.value(record(registry.register(schema) + b"\2a\2\0\0")) == (value, "shop.Tap")


def test_a_logical_type_gives_its_value_or_else_what_was_written(registry, payloads):
    fixed, local = {"type": "fixed", "name": "Id", "size": 16}, NOON.replace(tzinfo=None)
    cases = [
        ("long", "timestamp-millis", NOON_US // 1000, NOON.replace(microsecond=123000)),
        ("long", "timestamp-micros", NOON_US, NOON),
        ("long", "timestamp-nanos", NOON_US * 1000 + 789, NOON),
        ("long", "local-timestamp-millis", NOON_US // 1000, local.replace(microsecond=123000)),
        ("long", "local-timestamp-micros", NOON_US, local),
        ("long", "local-timestamp-nanos", NOON_US * 1000, local),
        ("int", "date", 1, date(1970, 1, 2)),
        ("string", "uuid", str(UUID(int=7)), UUID(int=7)),
        (fixed, "uuid", UUID(int=7).bytes, UUID(int=7)),
        ({"type": "bytes", "precision": 2, "scale": 2}, "decimal", b"09", Decimal("123.45")),
        ({"type": "bytes", "precision": 0}, "decimal", b"\7", Decimal(7)),
        ({"type": "bytes", "scale": "two"}, "decimal", b"\7", b"\7"),
        ("long", "timestamp-millis", 2**63 - 1, 2**63 - 1),
        ("long", "local-timestamp-micros", -(2**63), -(2**63)),
        ("int", "date", 2**31 - 1, 2**31 - 1),
        ("int", "time-millis", -1 - 10**8, -1 - 10**8),
        ("string", "uuid", "", ""),
        ("string", "timestamp-millis", "noon", "noon"),
    ]
    for kind, logical, raw, expected in cases:
        kind = kind if isinstance(kind, dict) else {"type": kind}
        nested = {"type": "array", "items": ["null", kind | {"logicalType": logical}]}
        frame = registry.register(avro("Tap", v=nested))
        body = encoded({"type": "array", "items": ["null", kind]}, [None, raw])
        assert payloads.value(record(frame + body))[0] == {"v": [None, expected]}

    strict = {"type": "long", "logicalType": "timestamp-millis"}
    with pytest.raises(OverflowError):  # the rest of the process reads Avro as ever
        fastavro.schemaless_reader(io.BytesIO(encoded("long", 2**62)), strict)


def test_an_id_is_looked_up_in_its_topics_context(registry, payloads):
    frame = registry.register(avro("Local", n="long"))
    linked = {"schema": json.dumps(avro("Linked", m="long"))}
    registry.answers["/schemas/ids/1", "linked-value"] = linked
    registry.answers["/schemas/ids/1", "by-record-name-value"] = None  # not under this subject
    assert payloads.value(record(frame + b"\2", "linked")) == ({"m": 1}, "shop.Linked")
    for topic in ("events", "by-record-name"):
        assert payloads.value(record(frame + b"\2", topic)) == ({"n": 1}, "shop.Local")


@FRAMINGS
def test_json_schema_is_read_as_json(payloads, written, in_header):
    one = written(JSONSerializer, '{"title": "Tap", "type": "object"}', {"item": 1}, in_header)
    assert payloads.value(one) == ({"item": 1}, None)


VIEWER = """name: "shop/viewer.proto" package: "shop" syntax: "proto3"
message_type { name: "Viewer" field { name: "user_id" number: 1 type: TYPE_INT64 } }"""
EVENTS = """name: "shop/events.proto" package: "shop" syntax: "proto3"
dependency: ["shop/viewer.proto", "google/protobuf/timestamp.proto", "google/protobuf/struct.proto",
             "google/protobuf/wrappers.proto", "confluent/type/decimal.proto"]
enum_type { name: "Tab" value { name: "HOME" number: 0 } value { name: "SEARCH" number: 1 } }
message_type { name: "Key" field { name: "id" number: 1 type: TYPE_INT64 } }
message_type {
  name: "Feed"
  nested_type { name: "Other" }
  nested_type {
    name: "Tap"
    field { name: "viewer" number: 1 type_name: ".shop.Viewer" }
    field { name: "position" number: 2 type: TYPE_INT32 }
    field { name: "is_ad" number: 3 type: TYPE_BOOL }
    field { name: "tab" number: 4 type_name: ".shop.Tab" }
    field { name: "at" number: 5 type_name: ".google.protobuf.Timestamp" }
    field { name: "score" number: 6 type_name: ".google.protobuf.DoubleValue" }
    field { name: "extra" number: 7 type_name: ".google.protobuf.Struct" }
    field { name: "price" number: 8 type_name: ".confluent.type.Decimal" }
    field { name: "friends" number: 9 type_name: ".shop.Viewer" label: LABEL_REPEATED }
    field { name: "tabs" number: 10 type_name: "TabsEntry" label: LABEL_REPEATED }
    field { name: "rank" number: 11 type: TYPE_INT32 proto3_optional: true oneof_index: 0 }
    oneof_decl { name: "_rank" }
    nested_type {
      name: "TabsEntry" options { map_entry: true }
      field { name: "key" number: 1 type: TYPE_STRING }
      field { name: "value" number: 2 type_name: ".shop.Tab" }
    }
  }
}
message_type { name: "Another" field { name: "why" number: 1 type: TYPE_STRING } }"""
INDEXES = {"shop.Key": b"\0", "shop.Feed.Tap": b"\4\2\2", "shop.Another": b"\2\4"}  # as declared


@pytest.fixture(scope="module")
def generated():
    """The producer's classes, in a pool that the reader cannot see."""
    pool = descriptor_pool.DescriptorPool()
    files = [
        text_format.Parse(one, descriptor_pb2.FileDescriptorProto()) for one in (VIEWER, EVENTS)
    ]
    for name in files[1].dependency[1:]:
        pool.AddSerializedFile(descriptor_pool.Default().FindFileByName(name).serialized_pb)
    for file in files:
        pool.AddSerializedFile(file.SerializeToString())
    return lambda name: message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


@FRAMINGS
def test_protobuf_is_read_without_its_classes(payloads, written, generated, in_header):
    def read(name, **fields):
        kind = generated(name)
        one = written(ProtobufSerializer, kind, kind(**fields), in_header)
        indexes = one.headers[0][1][17:] if in_header else one.value[5:]
        assert indexes.startswith(INDEXES[name])
        value, found = payloads.value(one)
        assert found == name
        return value

    assert read("shop.Key") == {"id": 0}
    assert read("shop.Another", why="") == {"why": ""}
    unset = {"position": 0, "is_ad": False, "tab": "HOME", "friends": [], "tabs": {}}
    assert read("shop.Feed.Tap") == unset
    fields = {
        "viewer": {"user_id": 2**62 + 1},
        "position": 3,
        "is_ad": True,
        "tab": "SEARCH",
        "at": NOON,
        "extra": {"os": {"name": "ios"}, "seen": [1.5, False, None, []]},
        "friends": [{"user_id": 0}],
        "tabs": {"last": "SEARCH"},
        "rank": 0,
    }
    wrapped = {"score": {"value": 0}, "price": {"value": b"09", "scale": 2}}
    plain = {"score": 0, "price": Decimal("123.45")}
    assert read("shop.Feed.Tap", **fields, **wrapped) == fields | plain
    odd = {"tab": 7, "at": {"seconds": 2**60, "nanos": 0}}  # a newer enum, and no possible time
    assert read("shop.Feed.Tap", **odd) == unset | odd


def test_what_no_schema_explains_is_a_bad_record(registry, payloads, written, generated):
    tap = written(AvroSerializer, json.dumps(avro("Tap", item="string")), {"item": "story"}).value
    key = written(ProtobufSerializer, generated("shop.Key"), generated("shop.Key")(id=300)).value
    lost = [{"name": "shop.Lost", "subject": "lost", "version": 1}]
    reasons = {
        tap[:3]: "too short",
        tap[:-4]: "does not fit its schema",
        tap + b"xy": "2 bytes are left over",
        key[:-1]: "does not fit its schema",
        key[:5] + b"\2\1": "does not fit its schema",  # message -1
        key[:5] + b"\2\6": "does not fit its schema",  # message 3
        b"\0\0\0\1\0body": "no schema 256",
        registry.register("shop.Lost", references=lost): "none that it refers to",
        registry.register({"type": "nonsense"}): "not valid Avro",
    }
    for registry.failure in (None, 503):  # the refusals are remembered too
        for value, reason in reasons.items():
            with pytest.raises(BadRecordError, match=reason):
                payloads.value(record(value))

    registry.failure, registry.serializes = None, False
    with pytest.raises(BadRecordError, match="not in format=serialized"):
        reader_of(registry.url).value(record(key))


def test_a_failing_registry_condemns_no_record_and_reveals_no_password(registry, payloads):
    tap = record(registry.register(avro("Tap", item="long")) + b"\2")
    with pytest.raises(RegistryUnavailableError, match="ConnectError"):
        reader_of(f"http://127.0.0.1:{free_port()}").value(tap)
    with pytest.raises(RegistryUnavailableError, match=r"401; check registry.username and \w+\)$"):
        reader_of(registry.url, "wrong").value(tap)
    for registry.failure in (404, 503):
        with pytest.raises(RegistryUnavailableError, match=rf"\(HTTP {registry.failure}\)$"):
            payloads.value(tap)
    registry.failure = None
    assert payloads.value(tap) == ({"item": 1}, "shop.Tap")


def test_a_private_ca_is_trusted_only_if_named(tmp_path):
    ca, tls, pem = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), tmp_path / "ca.pem"
    ca.issue_cert("127.0.0.1").configure_cert(tls)
    ca.cert_pem.write_to_path(pem)
    with closing(LocalRegistry(tls=tls)) as registry:
        tap = record(registry.register(avro("Tap")))
        assert Payloads(Registry(url=registry.url, ca_file=pem)).value(tap) == ({}, "shop.Tap")
        with pytest.raises(RegistryUnavailableError, match="ConnectError"):
            Payloads(Registry(url=registry.url)).value(tap)
    pem.write_text("no certificate")
    with pytest.raises(FreshrankError, match=r"cannot load registry\.ca_file"):
        Payloads(Registry(url=registry.url, ca_file=pem))


def test_connects_and_javas_keys_are_read_with_or_without_a_registry(payloads):
    keys = {
        None: None,
        b'{"id":102}': {"id": 102},
        b'{"schema":{"type":"struct"},"payload":{"id":102}}': {"id": 102},
        b'{"schema":null,"payload":102}': 102,
        b'{"payload":102}': {"payload": 102},
        b'"102"': "102",
        b'"ab"': "ab",
        b"Struct{id=007}": {"id": "007"},
        b"Struct{shop=a,b,id=c=d}": {"shop": "a,b", "id": "c=d"},
    }
    texts = ["007", "1234", "12345678", "1e3", "true", "", "éé", "{draft}", '"a" b', "Struct{"]
    keys |= {text.encode(): text for text in texts}
    keys |= {IntegerSerializer()(n): n for n in (0, 102, -1, 2**24, 2**31 - 1)}
    longs = 0, 102, -5, 2**24 + 2, NOON_US // 1000, 2**56, 1_541_815_603_606_036_480
    keys |= {n.to_bytes(8, signed=True): n for n in longs}
    for reader in (payloads, Payloads(Registry())):
        assert {raw: reader.key(record(None, key=raw)) for raw in keys} == keys
        with pytest.raises(BadRecordError, match="neither UTF-8 text nor"):
            reader.key(record(None, key=b"caf\xe9s"))


@FRAMINGS
def test_a_framed_key_is_what_its_serializer_was_given(payloads, written, generated, in_header):
    key = generated("shop.Key")
    for serializer, schema, given, expected in [
        (AvroSerializer, json.dumps(avro("Key", id="long")), {"id": 102}, {"id": 102}),
        (AvroSerializer, '"string"', "007", "007"),
        (AvroSerializer, '"string"', "7 bytes", "7 bytes"),  # eight, after a header
        (JSONSerializer, '{"title": "Key", "type": "integer"}', 102, 102),
        (ProtobufSerializer, key, key(id=102), {"id": 102}),
    ]:
        assert payloads.key(written(serializer, schema, given, in_header, "key")) == expected


def test_eight_bytes_are_a_frame_only_if_the_schema_is_the_topics_own(registry, payloads, written):
    raw = written(AvroSerializer, '"long"', 100_000, part="key", topic="products").key
    assert len(raw) == 8
    for topic in ("products", "mirrored.products"):
        assert payloads.key(record(None, topic, raw)) == 100_000
    assert payloads.key(record(None, "users", raw)) == int.from_bytes(raw)

    registry.failure = 503  # guessing could remove another item
    with pytest.raises(RegistryUnavailableError):
        reader_of(registry.url).key(record(None, "products", raw))
    assert reader_of(registry.url).key(record(None, "products", (102).to_bytes(8))) == 102
