"""Topics that were not made for freshrank, through re-keying, on the real broker."""

import json
import signal
import ssl
from contextlib import closing
from datetime import UTC, datetime

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from freshrank.errors import FreshrankError
from freshrank.streams.admin.commands import forget
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.intake import held_offsets, require_mapped
from tests.deployment import Deployment
from tests.foreign import LocalRegistry, create, events_of, produce
from tests.simulated_log import START_MS, simulated_log, totals
from tests.web.calls import call

MAPPING = """
[sources]
user = "viewer.id"
ts = "at"
[sources.impressions]
topic = "{prefix}.views"
item = "story"
context = {{ tab = "screen", os = "device.os" }}
[sources.clicks]
topic = "{prefix}.reactions"
when = {{ action = "OPEN" }}
item = "story"
[sources.dislikes]
topic = "{prefix}.reactions"
when = {{ action = "HIDE" }}
item = "story"
[sources.items]
topic = "{prefix}.stories"
item = ["story", "after.id", "before.id"]
"""


def avro(name, **fields):
    return {
        "type": "record",
        "name": name,
        "fields": [{"name": n, "type": t} for n, t in fields.items()],
    }


SHARED = {
    "viewer": avro("Viewer", id="string"),
    "story": "string",
    "at": {"type": "long", "logicalType": "timestamp-micros"},
}
ACTION = {"type": "enum", "name": "Action", "symbols": ["OPEN", "HIDE", "SHARE"]}
SCHEMAS = {
    "views": avro("View", **SHARED, screen=["null", "string"]),
    "reactions": avro("Reaction", **SHARED, action=ACTION),
    "stories": avro("Story", story="string"),
}


def in_avro(events, prefix):
    """Confluent's own serializer writes them, and numbers the schemas in the order of SCHEMAS."""
    client = SchemaRegistryClient.new_client({"url": "mock://"})
    config = {"subject.name.strategy.type": "TOPIC"}
    writers = {
        name: AvroSerializer(client, json.dumps(SCHEMAS[name]), conf=config) for name in SCHEMAS
    }
    for section, event in events:
        name = {"impressions": "views", "items": "stories"}.get(section, "reactions")
        value = {
            "viewer": {"id": event.get("user")},
            "story": event["item"],
            "at": datetime.fromtimestamp(event.get("ts", 0) / 1000, UTC),
            "screen": event.get("context", {}).get("tab"),
            "action": {"clicks": "OPEN", "dislikes": "HIDE"}.get(section, "SHARE"),
        }
        framed = writers[name](value, SerializationContext(name, MessageField.VALUE))
        number = 1 + list(SCHEMAS).index(name)
        yield f"{prefix}.{name}", None, b"\0" + number.to_bytes(4) + framed[5:]


def debeziums_deletes(topic, changed, tombstoned, flattened):
    return [
        (topic, json.dumps({"id": changed}), {"before": {"id": changed}, "after": None, "op": "d"}),
        (topic, json.dumps({"schema": {}, "payload": {"id": tombstoned}}), None),
        (topic, None, {"story": flattened, "__deleted": "true"}),
    ]


@pytest.fixture
def registry(secure_broker):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    secure_broker.ca.issue_cert("127.0.0.1").configure_cert(tls)
    with closing(LocalRegistry("ann:registry-secret", tls)) as running:
        for schema in SCHEMAS.values():
            running.register(schema)
        yield running


def test_unkeyed_avro_with_other_names_and_counts_is_learned_as_the_native_form_is(
    deployment, secure_broker, registry, prefix, tmp_path, monkeypatch
):
    log = simulated_log(3000)
    log = log.with_columns(ts=START_MS + 300 * (log["ts"] - START_MS))  # 50 horizons long
    deployment.send(log)
    deployment.start()
    native = deployment.wait_until_learned(*totals(log))
    deployment.kill()
    assert not native.rekeyed

    folder, prefix = tmp_path / "foreign", f"{prefix}f"
    folder.mkdir()
    (folder / "freshrank.toml").write_text(MAPPING.format(prefix=prefix))
    monkeypatch.chdir(folder)
    made = Deployment(secure_broker.address, prefix, folder, 3, secure_broker.security())
    with closing(made) as foreign:
        theirs = {f"{prefix}.views": 5, f"{prefix}.reactions": 2, f"{prefix}.stories": 1}
        with pytest.raises(FreshrankError, match=f"{prefix}.views, but Kafka"):
            require_mapped(foreign.settings)
        create(foreign.settings, theirs)
        others = [("items", {"item": "unseen"}), ("shares", {"user": "u1", "item": "i1"})]
        records = [
            *in_avro(others + events_of(log), prefix),
            (f"{prefix}.stories", None, b"\0oops!"),
        ]
        produce(deployment.settings.kafka, records, **{"sticky.partitioning.linger.ms": 0})
        assert foreign.status().lag == len(records)
        written = held_offsets(foreign.settings, theirs)

        registry.failure = 503
        foreign.start(
            registry__url=registry.url,
            registry__ca_file=secure_broker.ca_file,
            registry__username="ann",
            registry__password="registry-secret",
            top_k=100,
        )
        assert "HTTP 503" in foreign.wait_for(lambda: foreign.status().rekeying_waits)
        assert (foreign.status().lag, foreign.status().dead_letters) == (len(records), 0)
        registry.failure = None

        status = foreign.wait_until_learned(*totals(log))
        assert (status.learned, status.users) == (native.learned, native.users)
        assert status.skipped == native.skipped | {"unmapped": 1}
        assert status.copied == {"mapped": len(records) - 2, "misplaced": 0}
        assert status.log_loss == pytest.approx(native.log_loss, abs=0.01)
        (letter,) = foreign.client.dead_letters(follow=False)
        assert (letter.topic, letter.offset, status.dead_letters) == (f"{prefix}.stories", 1, 1)

        assert (
            f"Does not fit: {prefix}.views: The path device.os" in foreign.command("status").stdout
        )

        foreign.client.impression("newcomer", ["i1"])
        listed = [scored.item for scored in foreign.wait_for_list("newcomer").items]
        assert "unseen" in listed and held_offsets(foreign.settings, theirs) == written
        produce(deployment.settings.kafka, debeziums_deletes(f"{prefix}.stories", *listed[:3]))
        written = held_offsets(foreign.settings, theirs)

        def current_list():
            *_, last = foreign.client.scores("newcomer", follow=False)
            return {scored.item for scored in last.items}

        foreign.wait_for(lambda: current_list().isdisjoint(listed[:3]))
        assert current_list() >= set(listed[3:10])
        assert forget(foreign.settings, "u1")
        assert foreign.status().users == native.users
        assert held_offsets(foreign.settings, theirs) == written
        assert foreign.stop() == 0
        assert "registry-secret" not in foreign.log()
        assert registry.authorization not in foreign.log()


def test_strays_and_a_grown_topic_count_once_through_a_kill_and_a_freeze(deployment):
    log, topics, address = simulated_log(4000), deployment.topics, deployment.settings.kafka
    events = [(getattr(topics, to), event["user"], event) for to, event in events_of(log[1000:])]
    deployment.common["settle"] = "1s"  # the producer's lead in one partition must fit in it
    deployment.common["arms"] = json.dumps({"b": {"share": 0.5, "objective": {"click": 2}}})
    deployment.start()
    deployment.start("second", role="worker")
    produce(address, [(topics.clicks, "ann", b"before")])
    deployment.send(log[:1000])
    deployment.wait_for(lambda: "Worker ready" in deployment.log("second"))
    assert not deployment.wait_until_learned(*totals(log[:1000])).rekeyed

    # These have no ids, so one that was copied twice would be learned twice.
    produce(address, [*events[:1500], (topics.clicks, "ann", b"during")])
    deployment.wait_for(lambda: deployment.status().learned.impressions > 1000)
    produce(address, events[1500:3000])
    deployment.kill("second")
    produce(address, events[3000:4000])
    deployment.start("second", role="worker")
    deployment.wait_for(lambda: not deployment.status().lag)
    with admin_client(deployment.settings) as admin:
        admin.create_partitions({topics.impressions: 5})
    grown = topics.impressions, 4
    deployment.wait_for(lambda: grown in read_control(deployment.settings).progress())
    deployment.wait_for(lambda: call(deployment.url("second"), "/health/ready").status == 200)
    produce(address, events[4000:4200])
    deployment.processes["second"].send_signal(signal.SIGSTOP)
    produce(address, events[4200:])
    deployment.wait_until_learned(*totals(log))
    readied = deployment.log("second").count("Worker ready")
    deployment.processes["second"].send_signal(signal.SIGCONT)
    deployment.wait_for(lambda: deployment.log("second").count("Worker ready") > readied)

    status = deployment.wait_until_learned(*totals(log))
    assert status.rekeyed and len(events) / 2 < status.copied["misplaced"] < len(events)
    assert not any(status.skipped.values())
    letters = [(one.topic, one.excerpt) for one in deployment.client.dead_letters(follow=False)]
    assert letters == [(topics.clicks, "before"), (topics.clicks, "during")]
    assert (status.users, status.dead_letters) == (80, 2)
    assert [arm.impressions > 1000 for arm in status.arms] == [True, True]
    assert {one.arm for one in deployment.client.scores(follow=False)} >= {"control", "b"}
