"""Making, filling and waiting on topics of the real broker."""

import time

from kafka import KafkaProducer
from kafka.admin import ConfigResource

from freshrank.streams.topics import admin_client, partition_counts

# The cleaner then works within seconds.
EAGER_CLEANER = {
    "cleanup.policy": "compact",
    "segment.ms": "100",
    "min.cleanable.dirty.ratio": "0",
    "delete.retention.ms": "100",
}


def eventually(condition, patience_s=120):
    deadline = time.monotonic() + patience_s
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    return result


def create(settings, name, partitions=1, configs=None):
    wanted = {name: {"num_partitions": partitions, "configs": configs or {}}}
    with admin_client(settings) as admin:
        admin.create_topics(wanted, wait_for_metadata=True)


def delete(settings, name):
    with admin_client(settings) as admin:
        admin.delete_topics([name])
    eventually(lambda: not partition_counts(settings, [name]))


def configs_now(settings, name):
    with admin_client(settings) as admin:
        found = admin.describe_configs([ConfigResource("topic", name)], config_filter="all")
    return {key: config["value"] for key, config in found["topic"][name].items()}


def configure(settings, name, configs):
    configs = {key: str(value) for key, value in configs.items()}
    with admin_client(settings) as admin:
        admin.alter_configs([ConfigResource("topic", name, configs)])
    eventually(lambda: configs.items() <= configs_now(settings, name).items())


def produce(settings, name, values, partition=0):
    with KafkaProducer(bootstrap_servers=settings.kafka) as producer:
        for sent in [producer.send(name, one, one, partition=partition) for one in values]:
            sent.get(60)
