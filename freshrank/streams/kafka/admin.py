"""Questions to Kafka about topics: their ids, their partitions and their offsets."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec
from kafka.errors import (
    KafkaError,
    TopicAuthorizationFailedError,
)

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka import kafka_python_patches  # noqa: F401
from freshrank.streams.kafka.connection import (
    KafkaUnavailableError,
    blocking_options,
    check_access,
    protocol_hint,
)


class MissingRightError(FreshrankError):
    """The login may not see or create a topic."""


CONNECT_TIMEOUT_MS = 8000
# A new client of kafka-python sleeps for this long, once or twice, before its first record.
BACKOFF_MS = 10


class Identity(NamedTuple):
    """A topic's id and size, which show when it has been re-created or has grown."""

    id: str | None  # some brokers give none
    partitions: int


class TopicConfig(NamedTuple):
    """A topic's settings. `explicit` holds the keys that are not the broker's defaults."""

    name: str
    values: Mapping[str, str]
    explicit: frozenset[str]


@contextmanager
def admin_client(settings: Settings) -> Iterator[KafkaAdminClient]:
    """A connection for administration. Kafka's errors leave it as `FreshrankError`."""
    check_access(settings)
    try:
        admin = KafkaAdminClient(
            **blocking_options(settings),
            bootstrap_timeout_ms=CONNECT_TIMEOUT_MS,
            reconnect_backoff_max_ms=1000,
        )
    except (KafkaError, OSError, ValueError) as error:
        check_access(settings, again=True)
        raise KafkaUnavailableError(
            f"no Kafka broker answers at {settings.kafka!r}; check the address (--kafka "
            "HOST:PORT), or start a local one with `freshrank broker`. "
            + protocol_hint(settings.security)
        ) from error
    with admin:
        try:
            yield admin
        except KafkaError as error:
            raise KafkaUnavailableError(
                f"a request to Kafka at {settings.kafka} failed: {error}"
            ) from error


def partition_counts(settings: Settings, names: Iterable[str]) -> dict[str, int]:
    """Of those topics that exist."""
    with admin_client(settings) as admin:
        return counts_of(admin, names)


def topic_ids(settings: Settings, names: Iterable[str]) -> dict[str, str | None]:
    """Of those topics that exist. A re-created topic has a new id; some brokers give none."""
    with admin_client(settings) as admin:
        return {name: one.id for name, one in identities(admin, names).items()}


def identities(admin: KafkaAdminClient, names: Iterable[str]) -> dict[str, Identity]:
    """Of those topics that exist."""
    return {
        topic["name"]: Identity(
            str(topic["topic_id"]) if topic.get("topic_id") else None, len(topic["partitions"])
        )
        for topic in admin.describe_topics(sorted(set(names)))
        if topic["partitions"]
    }


def describe_configs(admin: KafkaAdminClient, names: Iterable[str]) -> list[TopicConfig]:
    """Of those topics whose settings the login may see."""
    resources = [ConfigResource("topic", name) for name in names]
    described: dict[str, Any] = admin.describe_configs(resources, config_filter="all")["topic"]
    return [
        TopicConfig(
            name,
            {key: one["value"] for key, one in own.items() if one["value"] is not None},
            frozenset(
                k for k, one in own.items() if one["config_source"] == "DYNAMIC_TOPIC_CONFIG"
            ),
        )
        for name, own in sorted(described.items())
        if own
    ]


def require_topic(settings: Settings, admin: KafkaAdminClient, name: str) -> int:
    """The number of its partitions."""
    (topic,) = admin.describe_topics([name])
    if not topic["partitions"]:
        require_visible(admin, [name])
        raise FreshrankError(
            f"there is no topic {name} at {settings.kafka}; check --kafka and --prefix"
        )
    return len(topic["partitions"])


def offset_ranges(
    settings: Settings, wanted: Iterable[tuple[str, int]]
) -> dict[tuple[str, int], range]:
    """The offsets that each (topic, partition) holds now."""
    partitions = [TopicPartition(*tp) for tp in wanted]
    with admin_client(settings) as admin:
        first, end = (
            admin.list_partition_offsets(dict.fromkeys(partitions, which))
            for which in (OffsetSpec.EARLIEST, OffsetSpec.LATEST)
        )
    return {(tp.topic, tp.partition): range(first[tp].offset, end[tp].offset) for tp in partitions}


def trim(settings: Settings, before: Mapping[tuple[str, int], int]) -> None:
    """Delete the records below each (topic, partition)'s offset."""
    if before:
        with admin_client(settings) as admin:
            admin.delete_records({TopicPartition(*key): offset for key, offset in before.items()})


def counts_of(admin: KafkaAdminClient, names: Iterable[str]) -> dict[str, int]:
    return {name: one.partitions for name, one in identities(admin, names).items()}


def is_allowed(admin: KafkaAdminClient, name: str, *operations: str) -> bool:
    """On a topic that exists. A broker that does not list the login's rights is trusted."""
    (topic,) = admin.describe_topics([name])
    return set(operations) <= set(topic.get("authorized_operations") or operations)


def require_visible(admin: KafkaAdminClient, names: Iterable[str]) -> None:
    for topic in admin.describe_topics(sorted(names)):
        if topic["error_code"] == TopicAuthorizationFailedError.errno:
            raise MissingRightError(
                f"this login has no rights on the topic {topic['name']}; see docs/security.md"
            )
