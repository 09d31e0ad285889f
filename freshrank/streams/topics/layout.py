"""The topics of one deployment: their names and their creation."""

import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple, Self

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import (
    KafkaError,
    TopicAuthorizationFailedError,
)
from kafka.partitioner import murmur2

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka import kafka_python_patches  # noqa: F401
from freshrank.streams.kafka.connection import KafkaUnavailableError as KafkaUnavailableError
from freshrank.streams.kafka.connection import blocking_options, check_access, protocol_hint
from freshrank.streams.topics.configs import Configs, configs_of
from freshrank.streams.topics.creation import LEADER_TIMEOUT_MS, MissingRightError, create

CONNECT_TIMEOUT_MS = 8000
# On a tombstone in `users`, this header asks for the user's whole state to be erased.
FORGET_HEADER = "freshrank-forget"
# On re-keyed feedback, the original's Kafka timestamp, so that freshness counts the router's delay.
SENT_HEADER = "freshrank-sent"

_KEYED_INPUTS = "impressions", "clicks", "dislikes", "users"
_INPUTS = *_KEYED_INPUTS, "items"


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

    def worker_id(self, number: int) -> str:
        """The transactional id of a partition's owner."""
        return self.name(f"worker-{number}")

    @property
    def trainer_id(self) -> str:
        return self.name("trainer")

    @property
    def workers(self) -> str:
        """The workers' consumer group."""
        return self.name("freshrank-workers")

    @property
    def trainers(self) -> str:
        """The trainers' consumer group."""
        return self.name("freshrank-trainers")

    @property
    def router(self) -> str:
        """The group under which the router's progress shows."""
        return self.name("freshrank-router")

    @property
    def keyed_inputs(self) -> tuple[str, ...]:
        """The inputs in which one partition number must mean one set of users."""
        return tuple(getattr(self, role) for role in _KEYED_INPUTS)

    def rekeyed(self) -> Self:
        """With the router's copies in place of the keyed inputs."""
        return replace(self, **{role: self.name(f"rekeyed-{role}") for role in _KEYED_INPUTS})


class Identity(NamedTuple):
    id: str | None  # some brokers give none
    partitions: int


@dataclass(frozen=True)
class Layout:
    """The topics as they exist. `deployment` changes if the changelog is ever re-created.

    A deployment is `routed`, for good, from the moment that a `rekeyed-*` topic exists.
    """

    topics: Topics
    partitions: int
    deployment: str
    routed: bool = False

    @property
    def inputs(self) -> Topics:
        """The names that the workers read."""
        return self.topics.rekeyed() if self.routed else self.topics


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


def ensure_topics(settings: Settings, *, routed: bool = False) -> Layout:
    """Create the missing topics, and wait for their leaders. Existing ones are left as they are.

    `routed` makes the switch to re-keying even if the topics' shape does not call for it.
    """
    with admin_client(settings) as admin:
        topics, counts = _survey(admin, settings)
        configs = wanted_configs(settings, topics, routed=False)
        _require_visible(admin, configs.keys() - counts)
        if topics.changelog not in counts:
            # One topic goes first, so that racing processes with different settings follow the
            # winner's partition count, and do not each create some of the topics.
            theirs = {counts[name] for name in topics.keyed_inputs if name in counts}
            count = theirs.pop() if len(theirs) == 1 else settings.partitions
            create(admin, {topics.changelog: counts.get(topics.examples, count)}, configs)
            topics, counts = _survey(admin, settings)
        _check_counts(topics, counts)
        if routed := routed or _must_route(settings, topics, counts):
            configs = wanted_configs(settings, topics, routed=True)
            _require_visible(admin, configs.keys() - counts)
        count, single = counts[topics.changelog], (topics.models, topics.control)
        if missing := {name: 1 if name in single else count for name in configs.keys() - counts}:
            create(admin, missing, configs)
        admin.wait_for_topics(list(configs), timeout_ms=LEADER_TIMEOUT_MS)
        deployment = _identity(admin, topics.changelog)
    return Layout(topics, count, deployment, routed)


def wanted_configs(settings: Settings, topics: Topics, *, routed: bool) -> dict[str, Configs]:
    """Every topic that the deployment needs, with its settings."""
    copies = configs_of(topics.rekeyed()) if routed else {}
    return copies | configs_of(topics, maps_items=maps_items(settings))


def maps_items(settings: Settings) -> bool:
    return any(mapping.section == "items" for mapping in settings.sources.mappings())


def topics_for_client(settings: Settings) -> Topics:
    """The names. A login that may create the deployment does; any other needs rights only on the
    topics that it goes on to use."""
    try:
        return ensure_topics(settings).topics
    except MissingRightError:
        return survey(settings)[0]


def survey(settings: Settings) -> tuple[Topics, dict[str, int]]:
    """The deployment's names, and the partitions of each topic that exists. Creates nothing."""
    with admin_client(settings) as admin:
        return _survey(admin, settings)


def must_route(settings: Settings) -> bool:
    """Whether the switch has been made, or the topics' shape calls for it."""
    return _must_route(settings, *survey(settings))


def partition_counts(settings: Settings, names: Iterable[str]) -> dict[str, int]:
    """Of those topics that exist."""
    with admin_client(settings) as admin:
        return _counts(admin, names)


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


def require_topic(settings: Settings, admin: KafkaAdminClient, name: str) -> int:
    """The number of its partitions."""
    (topic,) = admin.describe_topics([name])
    if not topic["partitions"]:
        _require_visible(admin, [name])
        raise FreshrankError(
            f"there is no topic {name} at {settings.kafka}; check --kafka and --prefix"
        )
    return len(topic["partitions"])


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


def _counts(admin: KafkaAdminClient, names: Iterable[str]) -> dict[str, int]:
    return {name: one.partitions for name, one in identities(admin, names).items()}


def _require_visible(admin: KafkaAdminClient, names: Iterable[str]) -> None:
    for topic in admin.describe_topics(sorted(names)):
        if topic["error_code"] == TopicAuthorizationFailedError.errno:
            raise MissingRightError(
                f"this login has no rights on the topic {topic['name']}; see docs/security.md"
            )


def _identity(admin: KafkaAdminClient, changelog: str) -> str:
    """The changelog's id or, on a broker from before topic ids, one made of its place."""
    (topic,) = admin.describe_topics([changelog])
    if "topic_id" in topic:
        return str(topic["topic_id"])
    cluster = admin.describe_cluster().get("cluster_id")
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"kafka://{cluster}/{changelog}"))


def _survey(admin: KafkaAdminClient, settings: Settings) -> tuple[Topics, dict[str, int]]:
    """An input whose usual name is a mapped topic's takes another, and keeps it from then on, so
    that not even a process without the mapping writes to the team's topic."""
    usual, mapped = Topics.under(settings.prefix), set(settings.sources.topics())
    spare = {role: usual.name(f"native-{role}") for role in _INPUTS}
    counts = _counts(admin, [*configs_of(usual), *configs_of(usual.rekeyed()), *spare.values()])
    taken = [role for role in _INPUTS if getattr(usual, role) in mapped or spare[role] in counts]
    topics = replace(usual, **{role: spare[role] for role in taken})
    if clashes := sorted(mapped & {*configs_of(topics), *configs_of(topics.rekeyed())}):
        raise FreshrankError(
            f"[sources] names {clashes[0]}, which freshrank would write to; choose another --prefix"
        )
    return topics, counts


def _must_route(settings: Settings, topics: Topics, counts: dict[str, int]) -> bool:
    sizes = {counts[name] for name in (*topics.keyed_inputs, topics.changelog) if name in counts}
    has_switched = any(name in counts for name in topics.rekeyed().keyed_inputs)
    return has_switched or len(sizes) > 1 or bool(settings.sources.topics())


def _check_counts(topics: Topics, counts: dict[str, int]) -> None:
    for name in (topics.models, topics.control):
        if counts.get(name, 1) != 1:
            raise FreshrankError(
                f"topic {name} has {counts[name]} partitions and freshrank needs it to have 1; "
                "if it belongs to something else, choose another --prefix"
            )
    count = counts[topics.changelog]
    for name in (topics.examples, *topics.rekeyed().keyed_inputs):
        if counts.get(name, count) != count:
            raise FreshrankError(
                f"{name} has {counts[name]} partitions, but {topics.changelog} has {count}. A "
                "user's state lives in one partition, so the count cannot change: start afresh "
                "under another --prefix"
            )
