"""The topics of one deployment: their names, their configuration and their creation."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError, NoError, TopicAlreadyExistsError, for_code
from kafka.partitioner import murmur2

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.connection import check_access, connection_options, protocol_hint

_MIB = 1024 * 1024
_MINUTE_MS = 60_000
_DAY_MS = 86_400_000

# A local store that is older than this may have missed deletions, and must be rebuilt.
TOMBSTONE_RETENTION_MS = 7 * _DAY_MS
# The largest record batch on `examples`, `models`, the changelog and `control`.
MAX_INTERNAL_BYTES = 8 * _MIB
CONNECT_TIMEOUT_MS = 8000
# On a tombstone in `users`, this header asks for the user's whole state to be erased.
FORGET_HEADER = "freshrank-forget"


class KafkaUnavailableError(FreshrankError):
    """A request failed. A command gives up; a running process tries again."""


@dataclass(frozen=True)
class Topics:
    """Topic names. `prefix` includes its separator."""

    prefix: str
    impressions: str
    clicks: str
    dislikes: str
    items: str
    users: str
    scores: str
    item_stats: str
    dead_letters: str
    examples: str
    models: str
    changelog: str
    control: str

    @classmethod
    def under(cls, prefix: str) -> Self:
        """The names under a prefix, which gains a "-" unless it ends in a separator."""
        if prefix and not prefix.endswith(("-", ".", "_")):
            prefix += "-"
        return cls(
            prefix=prefix,
            impressions=f"{prefix}impressions",
            clicks=f"{prefix}clicks",
            dislikes=f"{prefix}dislikes",
            items=f"{prefix}items",
            users=f"{prefix}users",
            scores=f"{prefix}scores",
            item_stats=f"{prefix}item-stats",
            dead_letters=f"{prefix}dead-letters",
            examples=f"{prefix}examples",
            models=f"{prefix}models",
            changelog=f"{prefix}user-changelog",
            control=f"{prefix}control",
        )

    def name(self, base: str) -> str:
        """Any other name in this deployment, such as a group id or a transactional id."""
        return self.prefix + base

    @property
    def workers(self) -> str:
        """The workers' consumer group."""
        return self.name("freshrank-workers")

    @property
    def trainers(self) -> str:
        """The trainers' consumer group."""
        return self.name("freshrank-trainers")

    @property
    def by_user(self) -> tuple[str, ...]:
        """The topics in which one partition number must mean one set of users."""
        inputs = self.impressions, self.clicks, self.dislikes, self.users
        return *inputs, self.examples, self.changelog


@dataclass(frozen=True)
class Layout:
    """The topics as they exist. `deployment` changes if the changelog is ever re-created."""

    topics: Topics
    partitions: int
    deployment: str


@lru_cache(maxsize=1 << 16)
def partition_of(key: str, partitions: int) -> int:
    """The partition that Java's default partitioner gives this key."""
    return int(murmur2(key.encode()) & 0x7FFFFFFF) % partitions


@contextmanager
def admin_client(settings: Settings) -> Iterator[KafkaAdminClient]:
    """A connection for administration. Kafka's errors leave it as `FreshrankError`."""
    check_access(settings)
    try:
        admin = KafkaAdminClient(
            **connection_options(settings),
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


def ensure_topics(settings: Settings) -> Layout:
    """Create the missing topics, and wait for their leaders. Existing ones are left as they are."""
    topics = Topics.under(settings.prefix)
    configs = _configs(topics)
    with admin_client(settings) as admin:
        found = _describe(admin, list(configs))
        if topics.impressions not in found:
            # One topic goes first, so that racing processes with different settings follow the
            # winner's partition count, and do not each create some of the topics.
            count = _shared_count(topics, found) or settings.partitions
            _create(admin, {topics.impressions: count}, configs)
            found = _describe(admin, list(configs))
        count = _shared_count(topics, found) or settings.partitions
        single = topics.models, topics.control
        if missing := {name: 1 if name in single else count for name in configs.keys() - found}:
            _create(admin, missing, configs)
        admin.wait_for_topics(list(configs), timeout_ms=_MINUTE_MS)
        found = _describe(admin, list(configs))
    for name in single:
        if (actual := len(found[name]["partitions"])) != 1:
            raise FreshrankError(
                f"topic {name} has {actual} partitions and freshrank needs it to have 1; "
                "if it belongs to something else, choose another --prefix"
            )
    count = _shared_count(topics, found) or count
    return Layout(topics, count, str(found[topics.changelog]["topic_id"]))


def offset_ranges(
    settings: Settings, places: Iterable[tuple[str, int]]
) -> dict[tuple[str, int], range]:
    """The offsets that each (topic, partition) holds now."""
    partitions = [TopicPartition(*place) for place in places]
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


def _configs(topics: Topics) -> dict[str, dict[str, object]]:
    # Kafka never compacts or deletes the open segment, and by default that takes 1 GiB or a week.
    segments: dict[str, object] = {"segment.bytes": 64 * _MIB, "segment.ms": 60 * _MINUTE_MS}
    compacted = segments | {"cleanup.policy": "compact"}
    # Compaction alone would keep a key for every user and item there has ever been.
    fading = segments | {"cleanup.policy": "compact,delete", "retention.ms": 30 * _DAY_MS}
    large = {"max.message.bytes": MAX_INTERNAL_BYTES}
    # The trainer trims these two, since only it knows what a restart still needs.
    kept = (
        segments | large | {"cleanup.policy": "delete", "retention.ms": -1, "retention.bytes": -1}
    )
    return {
        topics.impressions: {},
        topics.clicks: {},
        topics.dislikes: {},
        topics.dead_letters: {},
        topics.items: compacted,
        topics.users: compacted,
        topics.scores: fading,
        topics.item_stats: fading,
        topics.examples: kept,
        topics.models: kept,
        topics.changelog: compacted | large | {"delete.retention.ms": TOMBSTONE_RETENTION_MS},
        topics.control: compacted | large | {"segment.ms": 10 * _MINUTE_MS},
    }


def _describe(admin: KafkaAdminClient, names: list[str]) -> dict[str, dict[str, Any]]:
    return {topic["name"]: topic for topic in admin.describe_topics(names) if topic["partitions"]}


def _shared_count(topics: Topics, found: dict[str, dict[str, Any]]) -> int | None:
    """The partition count of those topics keyed by user that exist, if any do."""
    counts = {name: len(found[name]["partitions"]) for name in topics.by_user if name in found}
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count}" for name, count in counts.items())
        raise FreshrankError(
            f"the topics keyed by user must have the same number of partitions, but {listed}. "
            "A user's state lives in one partition, so the count cannot change: re-create the "
            "topics that differ, or start afresh under another --prefix"
        )
    return next(iter(counts.values()), None)


def _create(
    admin: KafkaAdminClient, counts: dict[str, int], configs: dict[str, dict[str, object]]
) -> None:
    brokers = [b for b in admin.describe_cluster()["brokers"] if not b.get("is_fenced")]
    wanted = {
        name: {
            "num_partitions": count,
            "replication_factor": min(3, len(brokers)),
            "configs": {key: str(value) for key, value in configs[name].items()},
        }
        for name, count in counts.items()
    }
    for topic in admin.create_topics(wanted, raise_errors=False)["topics"]:
        outcome = for_code(topic["error_code"])
        if outcome not in (NoError, TopicAlreadyExistsError):  # losing a race is fine
            reason = topic["error_message"] or outcome.__name__
            raise FreshrankError(f"Kafka refused to create the topic {topic['name']}: {reason}")
    admin.wait_for_topics(list(counts), timeout_ms=_MINUTE_MS)
