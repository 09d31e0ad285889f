"""The topics of one deployment: which must exist, and their creation."""

import uuid
from dataclasses import dataclass, replace

from kafka import KafkaAdminClient

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import (
    MissingRightError,
    admin_client,
    counts_of,
    require_visible,
)
from freshrank.streams.kafka.names import KEYED_INPUTS, Topics
from freshrank.streams.topics.configs import Configs, configs_of
from freshrank.streams.topics.creation import LEADER_TIMEOUT_MS, create

# On a tombstone in `users`, this header asks for the user's whole state to be erased.
FORGET_HEADER = "freshrank-forget"
# On re-keyed feedback, the original's Kafka timestamp, so that freshness counts the router's delay.
SENT_HEADER = "freshrank-sent"

_INPUTS = *KEYED_INPUTS, "items"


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


def ensure_topics(settings: Settings, *, routed: bool = False) -> Layout:
    """Create the missing topics, and wait for their leaders. Existing ones are left as they are.

    `routed` makes the switch to re-keying even if the topics' shape does not call for it.
    """
    with admin_client(settings) as admin:
        topics, counts = _survey(admin, settings)
        configs = wanted_configs(settings, topics, routed=False)
        require_visible(admin, configs.keys() - counts)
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
            require_visible(admin, configs.keys() - counts)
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
    counts = counts_of(admin, [*configs_of(usual), *configs_of(usual.rekeyed()), *spare.values()])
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
