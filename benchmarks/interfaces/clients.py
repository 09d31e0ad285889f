"""Sends events and reads lists, through the Client or through a bare Kafka library.

It runs in a process of its own, on today's freshrank or the release's, and prints its figures.
The bare libraries check nothing and know no tombstones: they are the least that a program can do.
"""

import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing

import confluent_kafka
import kafka

from benchmarks.interfaces.timing import Figures, cpu_us_each, median_ms
from freshrank.client import Client

EVENTS, LISTS, USERS = 30_000, 20_000, 100_000
_SLATE = [f"item-{number}" for number in range(10)]


class Bare:
    """The Client's calls, on JSON and a producer that subclasses supply."""

    def __init__(self, address: str, prefix: str) -> None:
        self.address, self.prefix = address, prefix

    def impression(self, user: str, items: list[str], id: str) -> None:
        self.send("impressions", user, json.dumps({"user": user, "items": items, "id": id}))

    def click(self, user: str, item: str, id: str) -> None:
        self.send("clicks", user, json.dumps({"user": user, "item": item, "id": id}))

    def scores(self, user: str | None = None, *, follow: bool) -> Iterator[object]:
        wanted = user and user.encode()
        return (json.loads(value) for key, value in self.records() if wanted in (None, key))


class KafkaPython(Bare):
    producer = None

    def send(self, topic: str, key: str, value: str) -> None:
        self.producer = self.producer or kafka.KafkaProducer(
            bootstrap_servers=self.address, linger_ms=20, batch_size=256 * 1024
        )
        self.producer.send(self.prefix + topic, value.encode(), key.encode())

    def flush(self) -> None:
        self.producer.flush()

    def close(self) -> None:
        if self.producer:
            self.producer.close()

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        options = {"auto_offset_reset": "earliest", "max_poll_records": 5000}
        topic = self.prefix + "scores"
        with closing(kafka.KafkaConsumer(topic, bootstrap_servers=self.address, **options)) as own:
            for _, record in zip(range(LISTS), own, strict=False):
                yield record.key, record.value


class Confluent(Bare):
    producer = None

    def send(self, topic: str, key: str, value: str) -> None:
        if self.producer is None:
            options = {"bootstrap.servers": self.address, "partitioner": "murmur2_random"}
            self.producer = confluent_kafka.Producer(options | {"enable.idempotence": True})
        self.producer.produce(self.prefix + topic, value, key)

    def flush(self) -> None:
        self.producer.flush()

    def close(self) -> None:
        self.producer = None

    def records(self) -> Iterator[tuple[bytes, bytes]]:
        options = {"bootstrap.servers": self.address, "group.id": "bare", "fetch.wait.max.ms": 10}
        topic, left = self.prefix + "scores", LISTS
        with closing(confluent_kafka.Consumer(options | {"enable.auto.commit": False})) as own:
            numbers = own.list_topics(topic).topics[topic].partitions
            own.assign([confluent_kafka.TopicPartition(topic, number, 0) for number in numbers])
            while left:
                records = own.consume(min(left, 5000))
                left -= len(records)
                yield from ((record.key(), record.value()) for record in records)


KINDS = {"Client": Client, "kafka-python": KafkaPython, "confluent-kafka": Confluent}


def figures(kind: str, address: str, prefix: str) -> Figures:
    def click(sender: Client, number: int) -> None:
        sender.click(f"user-{number * 7919 % USERS}", "item-1", id=f"{number}")

    def show(sender: Client, number: int) -> None:
        sender.impression(f"user-{number * 7919 % USERS}", _SLATE, id=f"{number}")

    def send(sender: Client, event: object, numbers: range) -> None:
        for number in numbers:
            event(sender, number)
        sender.flush()

    def connect_and_send(number: int) -> None:
        with closing(KINDS[kind](address, prefix)) as own:
            send(own, click, range(number, number + 1))

    def read(user: str | None, expected: int) -> None:
        assert sum(1 for _ in client.scores(user, follow=False)) == expected

    yield "Connect, send one event and close, ms", median_ms(connect_and_send)
    with closing(KINDS[kind](address, prefix)) as client:
        yield "Send and flush one, ms", median_ms(lambda n: send(client, click, range(n, n + 1)))
        for name, event in (("click", click), ("slate of ten", show)):
            spent_us = cpu_us_each(EVENTS, lambda event=event: send(client, event, range(EVENTS)))
            yield f"Send many: CPU µs for a {name}", spent_us
        yield "Read all: CPU µs for a list of 50", cpu_us_each(LISTS, lambda: read(None, LISTS))
        started = time.perf_counter()
        for number in range(3):
            read(f"user-{number}", 1)
        yield f"Find one user's list among {LISTS:,}, ms", (time.perf_counter() - started) * 1e3 / 3


def main() -> None:
    print(json.dumps(dict(figures(*sys.argv[1:]))))
