"""Another team's producers: confluent-kafka with its defaults, and a small schema registry."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote
from uuid import UUID

from aiokafka import ConsumerRecord
from confluent_kafka import Producer

from freshrank.streams.kafka.admin import admin_client
from tests.topics import delete

NOW_MS = 1_800_000_000_000


def record(value, topic="events", key=None, headers=(), stamp=NOW_MS):
    raw = value if isinstance(value, bytes | None) else json.dumps(value).encode()
    return ConsumerRecord(topic, 0, 0, stamp, 0, key, raw, None, 0, 0, headers)


def create(settings, counts):
    with admin_client(settings) as admin:
        wanted = {name: {"num_partitions": count} for name, count in counts.items()}
        admin.create_topics(wanted, wait_for_metadata=True)


def produce(address, records, **config):
    """Each record is a topic, a key and a value."""
    producer, failures = Producer({"bootstrap.servers": address, **config}), []
    for topic, key, value in records:
        raw = value if isinstance(value, bytes | None) else json.dumps(value).encode()
        producer.produce(topic, raw, key, on_delivery=lambda error, _: failures.append(error))
    assert producer.flush(60) == 0
    assert not any(failures)


def events_of(log, feedback_delay_ms=500):
    """A flat log as sections and native messages, in the order of time."""
    events = []
    for user, item, ts, click, dislike, tab in log.iter_rows():
        shown = {"user": user, "item": item, "ts": ts, "context": {"tab": tab}}
        reaction = {"user": user, "item": item, "ts": ts + feedback_delay_ms}
        events += [("impressions", shown)]
        events += [("clicks", reaction)] * click + [("dislikes", reaction)] * dislike
    return sorted(events, key=lambda event: event[1]["ts"])


class LocalRegistry(ThreadingHTTPServer):
    """The part of the REST API that serializers use. Set `failure` to a status to fail with.

    An answer under a path and a subject, as in another context, goes before one under the path.
    """

    def __init__(self, login=None, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.authorization = login and "Basic " + base64.b64encode(login.encode()).decode()
        self.answers, self.requests, self.failure = {}, 0, None
        self.subjects, self.ids, self.serializes = {}, {}, True
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def register(self, schema, **more):
        """Return the bytes that begin a value in this schema."""
        number = len(self.answers) + 1
        self.answers[f"/schemas/ids/{number}"] = {"schema": json.dumps(schema), **more}
        return b"\0" + number.to_bytes(4)

    def store(self, subject, schema):
        """As a serializer registers or looks up a schema."""
        versions = self.subjects.setdefault(subject, [])
        if schema not in versions:
            versions.append(schema)
        number = self.ids.setdefault(json.dumps(schema), len(self.answers) + 1)
        use = {"subject": subject, "version": versions.index(schema) + 1}
        answer = schema | use | {"id": number, "guid": str(UUID(int=number))}
        self.answers[f"/schemas/ids/{number}"] = answer
        self.answers[f"/schemas/guids/{answer['guid']}"] = answer
        self.answers[f"/subjects/{subject}/versions/{use['version']}"] = answer
        self.answers.setdefault(f"/schemas/ids/{number}/versions", []).append(use)
        return answer

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        registry, given = self.server, self.headers["Authorization"]
        registry.requests += 1
        path, _, query = self.path.partition("?")
        path, query = unquote(path), dict(parse_qsl(query))
        if registry.failure or given != registry.authorization:
            self._answer(registry.failure or 401, {"error_code": 1, "message": f"you sent {given}"})
        elif found := registry.answers.get(
            (path, query.get("subject")), registry.answers.get(path)
        ):
            is_binary = registry.serializes and query.get("format") == "serialized"
            if "schemaType" in found and found["schemaType"] == "PROTOBUF" and not is_binary:
                found = found | {"schema": 'syntax = "proto3";'}  # it would be the .proto text
            self._answer(200, found)
        else:
            self._answer(404, {"error_code": 40403, "message": "Schema not found"})

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        subject = unquote(self.path.partition("?")[0].split("/")[2])
        self._answer(200, self.server.store(subject, schema))

    def _answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


def recreate(settings, topic, partitions):
    delete(settings, topic)
    create(settings, {topic: partitions})
