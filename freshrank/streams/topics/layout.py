"""The topics of one deployment: which must exist, and their creation."""

import uuid
from dataclasses import dataclass, replace
from typing import NamedTuple

from kafka import KafkaAdminClient

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import (
    MissingRightError,
    admin_client,
    counts_of,
    is_allowed,
    require_visible,
)
from freshrank.streams.kafka.names import KEYED_INPUTS, Topics
from freshrank.streams.topics import actions
from freshrank.streams.topics.configs import Configs, configs_of
from freshrank.streams.topics.creation import LEADER_TIMEOUT_MS, create

# On a tombstone in `users`, this header asks for the user's whole state to be erased.
FORGET_HEADER = "freshrank-forget"

_INPUTS = *KEYED_INPUTS, "items"


@dataclass(frozen=True)
class Layout:
    """The topics as they exist. `deployment` changes if the changelog is ever re-created.

    It `has_copies` once the `rekeyed-*` topics exist, which are read beside the native ones. Those
    that are `reshaped` have another number of partitions, and are only read to be copied. It runs
    without the topics of actions that are `unread`, and `why_unread` is a sentence on the cause.
    """

    topics: Topics
    partitions: int
    deployment: str
    has_copies: bool = False
    unread: frozenset[str] = frozenset()
    why_unread: str = ""
    reshaped: frozenset[str] = frozenset()


class Survey(NamedTuple):
    """The deployment's names, and the partitions of each topic that exists and can be used."""

    topics: Topics
    counts: dict[str, int]
    obstacle: str = ""  # why `topics.actions` cannot be used, if it exists


def ensure_topics(settings: Settings, *, has_copies: bool = False) -> Layout:
    """Create the missing topics, and wait for their leaders. Existing ones are left as they are.

    `has_copies` creates the `rekeyed-*` topics even if the others' shape does not call for them.
    """
    with admin_client(settings) as admin:
        topics, counts, obstacle = _survey(admin, settings)
        configs = wanted_configs(settings, topics, has_copies=False)
        require_visible(admin, configs.keys() - counts - {topics.actions, topics.default_scores})
        if topics.changelog not in counts:
            # One topic goes first, so that racing processes with different settings follow the
            # winner's partition count, and do not each create some of the topics.
            theirs = {counts[name] for name in topics.keyed_inputs if name in counts}
            count = theirs.pop() if len(theirs) == 1 else settings.partitions
            create(admin, {topics.changelog: counts.get(topics.examples, count)}, configs)
            topics, counts, obstacle = _survey(admin, settings)
        _check_counts(topics, counts)
        has_copies = has_copies or _needs_copies(settings, topics, counts)
        configs = wanted_configs(settings, topics, has_copies=has_copies)
        if topics.default_scores not in counts:
            _create_optional(admin, topics.default_scores, 1, configs, "WRITE")
        del configs[topics.default_scores]  # the worker that writes it says if it cannot
        optional = {topics.actions}
        if not settings.mapping.yields_actions:
            optional.add(topics.rekeyed().actions)
        count, single = counts[topics.changelog], (topics.models, topics.control)
        missing = {name: 1 if name in single else count for name in configs.keys() - counts}
        if required := {name: missing[name] for name in missing.keys() - optional}:
            require_visible(admin, required)
            create(admin, required, configs)
        unread = {topics.actions: obstacle} if obstacle else {}
        for name in sorted(missing.keys() & optional - unread.keys()):
            if refusal := _create_optional(admin, name, count, configs, "READ"):
                unread |= dict.fromkeys([topics.actions, name], refusal)
        admin.wait_for_topics(list(configs.keys() - unread), timeout_ms=LEADER_TIMEOUT_MS)
        deployment = _identity(admin, topics.changelog)
    why = f"Actions on {topics.actions} are not read: {unread[topics.actions]}." if unread else ""
    reshaped = _reshaped(topics, counts).difference(unread)
    return Layout(topics, count, deployment, has_copies, frozenset(unread), why, reshaped)


def wanted_configs(settings: Settings, topics: Topics, *, has_copies: bool) -> dict[str, Configs]:
    """Every topic that the deployment needs, with its settings."""
    copies = configs_of(topics.rekeyed()) if has_copies else {}
    return copies | configs_of(topics, settings.published_surfaces, maps_items=maps_items(settings))


def maps_items(settings: Settings) -> bool:
    return settings.mapping.has("items")


def topics_for_client(settings: Settings) -> Topics:
    """The names. A login that may create the deployment does; any other needs rights only on the
    topics that it goes on to use."""
    try:
        return ensure_topics(settings).topics
    except MissingRightError:
        return survey(settings).topics


def survey(settings: Settings) -> Survey:
    """Look at the deployment's topics, and create nothing."""
    with admin_client(settings) as admin:
        return _survey(admin, settings)


def is_outdated(settings: Settings, layout: Layout) -> bool:
    """Whether copies must now be read, an input has another shape, or actions have moved."""
    topics, counts, _ = survey(settings)
    if topics.actions != layout.topics.actions or (layout.unread and layout.unread <= set(counts)):
        return True
    if _reshaped(topics, counts) - layout.unread != layout.reshaped & counts.keys():
        return True
    if layout.has_copies:
        return topics.rekeyed().actions in layout.unread & set(counts)
    return _needs_copies(settings, topics, counts)


def prepare_default_scores(settings: Settings, topics: Topics) -> str:
    """Create that topic if it is missing. Return why it cannot be written, if it cannot."""
    name = topics.default_scores
    with admin_client(settings) as admin:
        if counts_of(admin, [name]):
            return _refusal(admin, name, "WRITE")
        return _create_optional(admin, name, 1, configs_of(topics), "WRITE")


def can_mend(settings: Settings, name: str) -> bool:
    """Whether this topic of lists exists, and this login may read and write it."""
    with admin_client(settings) as admin:
        return bool(counts_of(admin, [name])) and is_allowed(admin, name, "READ", "WRITE")


def _create_optional(
    admin: KafkaAdminClient, name: str, count: int, configs: dict[str, Configs], operation: str
) -> str:
    """Return what stands in the way of that operation on it, if anything does."""
    try:
        require_visible(admin, [name])
        create(admin, {name: count}, configs)
    except FreshrankError as refusal:
        return str(refusal)
    return _refusal(admin, name, operation)


def _refusal(admin: KafkaAdminClient, name: str, operation: str) -> str:
    if is_allowed(admin, name, operation):
        return ""
    return f"this login may not {operation.lower()} that topic; see docs/security.md"


def _identity(admin: KafkaAdminClient, changelog: str) -> str:
    """The changelog's id or, on a broker without topic ids, one made of its cluster and name."""
    (topic,) = admin.describe_topics([changelog])
    if "topic_id" in topic:
        return str(topic["topic_id"])
    cluster = admin.describe_cluster().get("cluster_id")
    return str(uuid.uuid5(uuid.NAMESPACE_URL, f"kafka://{cluster}/{changelog}"))


def _survey(admin: KafkaAdminClient, settings: Settings) -> Survey:
    """An input whose usual name is a team's topic takes another, and keeps it from then on, so
    that not even a process without the mapping writes to the team's topic."""
    usual, mapped = Topics.under(settings.prefix), set(settings.mapping.topics)
    spare = {role: usual.name(f"native-{role}") for role in _INPUTS}
    counts = counts_of(admin, [*wanted_configs(settings, usual, has_copies=True), *spare.values()])
    taken = [role for role in _INPUTS if getattr(usual, role) in mapped or spare[role] in counts]
    topics = replace(usual, **{role: spare[role] for role in taken})
    if clashes := sorted(mapped & wanted_configs(settings, topics, has_copies=True).keys()):
        raise FreshrankError(
            f"[sources] names {clashes[0]}, which freshrank would write to; choose another --prefix"
        )
    if topics.actions not in counts:
        return Survey(topics, counts)
    without = {name: count for name, count in counts.items() if name != topics.actions}
    if refusal := _refusal(admin, topics.actions, "READ"):
        return Survey(topics, without, refusal)
    is_ours = "actions" in taken or actions.is_ours(settings, admin, topics.actions)
    if is_ours is False:
        return Survey(replace(topics, actions=spare["actions"]), without)
    # No topics are created for the copies of what may be another program's.
    would_copy = _needs_copies(settings, topics, counts)
    if not is_ours and would_copy and not _needs_copies(settings, topics, without):
        return Survey(topics, without, "it is empty, and has another number of partitions")
    return Survey(topics, counts)


def _needs_copies(settings: Settings, topics: Topics, counts: dict[str, int]) -> bool:
    sizes = {counts[name] for name in (*topics.keyed_inputs, topics.changelog) if name in counts}
    has_some = any(name in counts for name in topics.rekeyed().keyed_inputs)
    return has_some or len(sizes) > 1 or bool(settings.mapping.topics)


def _reshaped(topics: Topics, counts: dict[str, int]) -> frozenset[str]:
    count = counts.get(topics.changelog)
    return frozenset(name for name in topics.keyed_inputs if counts.get(name, count) != count)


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
