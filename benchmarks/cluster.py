"""What the benchmarks on Kafka share: a deployment with the defaults, and traffic as messages."""

import math
import os
import tempfile
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import confluent_kafka
import msgspec
import polars as pl

from benchmarks.traffic import FEEDBACK, FEEDBACK_DELAY_MS, Traffic
from freshrank.localkafka.broker import Broker, free_port
from freshrank.streams.kafka.admin import admin_client, offset_ranges
from freshrank.streams.topics.configs import configs_of
from freshrank.streams.topics.control import TRAINER_KEY, Control
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.trainer_report import TrainerReport
from tests.deployment import PROGRAM, Deployment

PARTITIONS = 8


@contextmanager
def local_broker() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch), free_port()) as broker:
        yield broker.address


@contextmanager
def deployment_on(address: str, **settings: object) -> Iterator[Deployment]:
    """Its topics exist and no process runs yet. All but `settings` are the defaults."""
    prefix = uuid.uuid4().hex[:8]
    with tempfile.TemporaryDirectory() as scratch:
        with closing(Deployment(address, prefix, Path(scratch), PARTITIONS)) as deployment:
            deployment.common = {"kafka": address, "prefix": prefix, "http_port": 0, **settings}
            ensure_topics(deployment.settings)
            yield deployment
        with admin_client(deployment.settings) as admin:
            admin.delete_topics(
                list(configs_of(deployment.topics, deployment.settings.published_surfaces))
            )


def start_roles(deployment: Deployment, roles: list[str], program: Sequence[str] = PROGRAM) -> None:
    """A process for each role, named after it. Returns once all have caught up with Kafka."""
    for role in roles:
        deployment.start(role, program, role=role)
    for ready in ("Worker ready", "Trainer ready"):
        deployment.wait_for(lambda ready=ready: any(ready in deployment.log(r) for r in roles))
    users = records_in(deployment, deployment.topics.users)
    deployment.wait_for(lambda: deployment.status().users >= users)


def producer_for(address: str, **options: object) -> confluent_kafka.Producer:
    return confluent_kafka.Producer(
        {
            "bootstrap.servers": address,
            "enable.idempotence": True,  # and with it Java's five requests in flight
            "partitioner": "murmur2_random",
            "queue.buffering.max.messages": 10_000_000,
            "log_level": 2,
            **options,
        }
    )


def consumer_for(address: str, *topics: str) -> confluent_kafka.Consumer:
    """At the end of the topics, as soon as it has found that."""
    options = {"bootstrap.servers": address, "group.id": "benchmark", "log_level": 2}
    consumer = confluent_kafka.Consumer(options | {"enable.auto.commit": False})
    consumer.assign(
        [
            confluent_kafka.TopicPartition(topic, number, confluent_kafka.OFFSET_END)
            for topic in topics
            for number in consumer.list_topics(topic, timeout=10).topics[topic].partitions
        ]
    )
    return consumer


def records_in(deployment: Deployment, topic: str) -> int:
    """Of a topic that no transaction has written to."""
    ranges = offset_ranges(deployment.settings, [(topic, n) for n in range(PARTITIONS)])
    return sum(held.stop for held in ranges.values())


def wait_for_lists(deployment: Deployment) -> None:
    """Until no more are being made than the budget for idle users allows, which may never end."""
    most, last = 2 * deployment.settings.list_refresh_rate, -math.inf
    while (made := records_in(deployment, deployment.topics.scores)) - last > most:
        last = made
        time.sleep(1)


def trainer_reports(
    consumer: confluent_kafka.Consumer, control: Control, wait_s: float
) -> Iterator[TrainerReport]:
    for record in consumer.consume(100_000, wait_s):
        control.note(record.topic(), record.key(), record.value())
        if record.key() == TRAINER_KEY:
            yield control.trainer


def messages_of(
    log: pl.DataFrame, delay_ms: int = FEEDBACK_DELAY_MS, first_id: int = 0
) -> pl.DataFrame:
    """A flat log as `topic`, `key` and `value`, in the order of `ts`."""
    rows = log.with_row_index("row", first_id).with_columns(
        pl.col("user", "item", "row").cast(pl.String)
    )
    first = pl.col("position") == 0 if "position" in log.columns else pl.lit(True)
    rows = rows.with_columns(slate=pl.when(first).then("row").forward_fill())
    slates, shown = rows, {"item": pl.col("item")}
    if "position" in log.columns:
        slates = rows.group_by("slate", maintain_order=True).agg(pl.all().first(), items="item")
        shown = {"items": pl.col("items")}
    shown |= {"id": pl.col("slate"), "context": pl.struct(tab="context.tab")}
    answer = {"item": pl.col("item"), "id": "f" + pl.col("row"), "impression": pl.col("slate")}
    later = rows.with_columns(pl.col("ts") + delay_ms)
    actions = [
        (
            "actions",
            later.filter(pl.col(name) > 0),
            answer
            | {"id": name + pl.col("row"), "type": pl.lit(name)}
            | ({"value": pl.col(name)} if kind else {}),
        )
        for name, kind in FEEDBACK.items()
        if name in log.columns
    ]
    parts = [
        own.select(
            "ts",
            "item",
            topic=pl.lit(topic),
            key="user",
            value=pl.struct("user", "ts", **fields).struct.json_encode(),
        )
        for topic, own, fields in (
            ("impressions", slates, shown),
            ("clicks", later.filter(click=1), answer),
            ("dislikes", later.filter(dislike=1), answer),
            *actions,
        )
    ]
    return pl.concat(parts).sort("ts", maintain_order=True)


def send(producer: confluent_kafka.Producer, prefix: str, messages: pl.DataFrame) -> None:
    for topic, key, value in messages.select("topic", "key", "value").iter_rows():
        producer.produce(prefix + topic, value, key)
    assert producer.flush(120) == 0, "Kafka did not take every message"


def send_attributes(deployment: Deployment, traffic: Traffic) -> None:
    producer, topics = producer_for(deployment.settings.kafka), deployment.topics
    items = traffic.items.with_columns(pl.col("tags").str.split("|"))
    for side, table in (("item", items), ("user", traffic.users)):
        for row in table.iter_rows(named=True):
            name = str(row.pop(side))
            value = msgspec.json.encode({side: name, "attributes": row})
            producer.produce(topics.name(f"{side}s"), value, name)
    assert producer.flush(120) == 0, "Kafka did not take every message"


def cpu_seconds(pid: int) -> float:
    """Of all of a running process's threads. Linux only."""
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def peak_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
