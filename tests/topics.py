"""Making, filling and waiting on topics of the real broker."""

import struct
from typing import NamedTuple

from kafka import KafkaProducer
from kafka.admin import ConfigResource

from freshrank.streams.kafka.admin import admin_client, partition_counts
from tests.waiting import eventually

# The cleaner then works within seconds.
EAGER_CLEANER = {
    "cleanup.policy": "compact",
    "segment.ms": "100",
    "min.cleanable.dirty.ratio": "0.0",
    "delete.retention.ms": "100",
}
CODECS = "none", "gzip", "snappy", "lz4", "zstd"


class Batch(NamedTuple):
    is_marker: bool
    codec: str
    records: int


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


def batches_on_disk(broker, topic):
    """The batches in the first partition's files."""
    found = []
    for segment in (broker.data / "topics" / f"{topic}-0").glob("*.log"):
        try:
            data, at = segment.read_bytes(), 0
        except FileNotFoundError:  # the cleaner has just replaced it
            return batches_on_disk(broker, topic)
        while at + 61 <= len(data):
            length, attributes, records = struct.unpack_from(">8xi9xh34xi", data, at)
            found.append(Batch(bool(attributes & 0x20), CODECS[attributes & 7], records))
            at += 12 + length
    return found


def codecs_on_disk(broker, topic):
    return {batch.codec for batch in batches_on_disk(broker, topic) if not batch.is_marker}


def create_as_first_released(settings, has_copies=False):
    """A deployment's topics with the settings that freshrank 0.1.0 first gave them."""
    segments = {"segment.bytes": "67108864", "segment.ms": "3600000"}
    compacted, large = segments | {"cleanup.policy": "compact"}, {"max.message.bytes": "8388608"}
    lasting = compacted | {"delete.retention.ms": "31536000000"}
    fading = segments | {"cleanup.policy": "compact,delete", "retention.ms": "2592000000"}
    kept = segments | large | {"retention.ms": "-1", "retention.bytes": "-1"}
    inputs = {"impressions": {}, "clicks": {}, "dislikes": {}, "users": lasting}
    configs = {
        **inputs,
        **{f"rekeyed-{base}": own for base, own in inputs.items() if has_copies},
        **{"items": lasting, "dead-letters": {}, "scores": fading, "item-stats": fading},
        **dict.fromkeys(["examples", "models"], kept | {"cleanup.policy": "delete"}),
        "user-changelog": compacted | large | {"delete.retention.ms": "604800000"},
        "control": compacted | large | {"segment.ms": "600000"},
    }
    wanted = {
        f"{settings.prefix}-{base}": {"num_partitions": 1, "configs": own}
        for base, own in configs.items()
    }
    with admin_client(settings) as admin:
        admin.create_topics(wanted, wait_for_metadata=True)
