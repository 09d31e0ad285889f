"""Comparing the settings of existing topics with what they should be, at the start of `run`."""

import logging
import math
from collections.abc import Mapping
from typing import Any

from kafka import KafkaAdminClient
from kafka.admin import ConfigResource

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import (
    TopicConfig,
    admin_client,
    counts_of,
    describe_configs,
    offset_ranges,
)
from freshrank.streams.kafka.limits import alter_command
from freshrank.streams.topics.configs import (
    Configs,
    configs_of,
    replication_configs,
    was_made_by_freshrank,
)
from freshrank.streams.topics.control import Control, read_control
from freshrank.streams.topics.creation import SAFE_REPLICAS
from freshrank.streams.topics.layout import Layout, maps_items, wanted_configs

_POLICY, _UNCLEAN = "cleanup.policy", "unclean.leader.election.enable"
_TOMBSTONES, _RETENTION = "delete.retention.ms", ("retention.ms", "retention.bytes")
_AT_LEAST = "max.message.bytes", "min.insync.replicas"
_AT_MOST = "segment.ms", "max.compaction.lag.ms", _TOMBSTONES
_ERASURE = "a forgotten user's bytes may stay for longer than stated"
_CONSEQUENCES = {
    _POLICY: "it keeps the wrong records",
    _UNCLEAN: "a broker's failure can lose committed records",
    "min.insync.replicas": "a broker's failure can lose committed records",
    "max.message.bytes": "a large commit may be refused",
    "max.compaction.lag.ms": _ERASURE,
    "retention.ms": _ERASURE,
    "segment.ms": "old records go late",
    _TOMBSTONES: "tombstones and commit markers go at the wrong time",
}
_log = logging.getLogger(__name__)


class _Topic(TopicConfig):
    @property
    def policy(self) -> set[str]:
        return _words(self.values.get(_POLICY, "delete"))

    @property
    def expires(self) -> bool:
        limited = any(int(self.values.get(key, -1)) >= 0 for key in _RETENTION)
        return limited and "delete" in self.policy

    def quote(self, keys: Mapping[str, object]) -> str:
        return ", ".join(f"{key}={self.values[key]}" for key in keys)


def check_topics(settings: Settings, layout: Layout) -> None:
    """Put freshrank's own topics right where the login may. What stays wrong is an error if it
    would lose state, and otherwise a warning. A topic that a team made is never changed."""
    topics = layout.topics
    wanted = wanted_configs(settings, topics, has_copies=layout.has_copies)
    wanted = {name: configs for name, configs in wanted.items() if name not in layout.unread}
    stateful = {topics.changelog, topics.control, topics.examples, topics.models}
    internal = stateful | (wanted.keys() - configs_of(topics, settings.published_surfaces).keys())
    with admin_client(settings) as admin:
        if not counts_of(admin, [topics.default_scores]):
            del wanted[topics.default_scores]
        found = [_Topic(*topic) for topic in describe_configs(admin, wanted)]
        replicas = _replicas(admin, list(wanted))
        for topic in found:
            should = wanted[topic.name] | replication_configs(replicas[topic.name])
            if topic.name in stateful:
                should[_UNCLEAN] = "false"
            wrong = _differences(topic, should, exact_tombstones=topic.name == topics.changelog)
            if topic.name == topics.items and not maps_items(settings):
                wrong.pop(_TOMBSTONES, None)  # another process may be the one with the mapping
            if topic.name in stateful:
                _refuse_if_foreign(settings, topic, should, layout)
            elif not (topic.name == topics.items and topic.expires):
                wrong.pop(_POLICY, None)  # an operator's choice
            if topic.name in internal or was_made_by_freshrank(topic):
                wrong = _put_right(admin, topic, wrong)
            else:
                wrong = _worth_telling(topic, wrong)
            if topic.name in stateful:
                _refuse_if_lossy(topic, should, wrong)
            if wrong:
                _warn(topic, wrong)
        brokers = len(admin.describe_cluster()["brokers"])
    if unseen := sorted(stateful - {topic.name for topic in found}):
        _log.warning(
            "Cannot check the settings of %s without the DescribeConfigs right; compare them with "
            "docs/topics.md.",
            ", ".join(unseen),
        )
    if few := sorted(name for name in wanted if replicas[name] < min(SAFE_REPLICAS, brokers)):
        _log.warning(
            "The cluster has %d brokers, but too few of them hold %s; add replicas with "
            "kafka-reassign-partitions.sh.",
            *(brokers, ", ".join(few)),
        )


def _replicas(admin: KafkaAdminClient, names: list[str]) -> dict[str, int]:
    return {
        topic["name"]: min((len(one["replica_nodes"]) for one in topic["partitions"]), default=0)
        for topic in admin.describe_topics(names)
    }


def _differences(topic: _Topic, should: Configs, *, exact_tombstones: bool) -> Configs:
    """A setting that is safer than asked for is no difference, nor is one that the broker lacks."""

    def is_right(key: str, found: str, wanted: Any) -> bool:
        if key == _POLICY:
            return _words(found) == _words(wanted)
        if key in _AT_LEAST:
            return bool(int(found) >= wanted)
        if key in _AT_MOST and not (key == _TOMBSTONES and exact_tombstones):
            return bool((math.inf if int(found) < 0 else int(found)) <= wanted)
        if key == "retention.ms" and wanted > 0 and key in topic.explicit:
            return True  # an operator's choice
        return key == "segment.bytes" or found == str(wanted)

    known = {key: value for key, value in should.items() if key in topic.values}
    return {key: one for key, one in known.items() if not is_right(key, topic.values[key], one)}


def _put_right(admin: KafkaAdminClient, topic: _Topic, wrong: Configs) -> Configs:
    """Return what stays wrong. One at a time, since a service may allow only some, and the policy
    last, so that a limit on retention never comes into force."""
    left = {}
    for key, value in sorted(wrong.items(), key=lambda setting: setting[0] == _POLICY):
        change = ConfigResource("topic", topic.name, {key: str(value)})
        if admin.alter_configs([change], raise_on_unknown=False)["topic"][topic.name] == "OK":
            _log.info("Changed %s of %s from %s to %s.", key, topic.name, topic.values[key], value)
        else:
            left[key] = value
    return left


def _worth_telling(topic: _Topic, wrong: Configs) -> Configs:
    """How long a team's topic keeps its records is their choice."""
    keys = ["min.insync.replicas", _POLICY]
    if "compact" in topic.policy:
        keys += "max.compaction.lag.ms", _TOMBSTONES
    return {key: wrong[key] for key in keys if key in wrong}


def _refuse_if_foreign(settings: Settings, topic: _Topic, should: Configs, layout: Layout) -> None:
    """Compaction would destroy another program's records, in a topic of the same name."""
    if should[_POLICY] != "compact" or "compact" in topic.policy:
        return
    partitions = layout.partitions if topic.name == layout.topics.changelog else 1
    held = offset_ranges(settings, [(topic.name, number) for number in range(partitions)])
    if any(held.values()) and read_control(settings) == Control():
        raise FreshrankError(
            f"the topic {topic.name} holds records and is not compacted. If it belongs to "
            "something else, choose another --prefix; if it is freshrank's, run "
            + alter_command(topic.name, {_POLICY: "compact"})
        )


def _refuse_if_lossy(topic: _Topic, should: Configs, wrong: Configs) -> None:
    values = {key: str(value) for key, value in should.items() if key not in wrong}
    now = _Topic(topic.name, {**topic.values, **values}, topic.explicit)
    if now.expires or ("compact" in now.policy and should[_POLICY] == "delete"):
        lossy = {key: wrong[key] for key in (_POLICY, *_RETENTION) if key in wrong}
        raise FreshrankError(
            f"the topic {topic.name} has {topic.quote(lossy)}, which would lose state, and this "
            f"login cannot change that; run {alter_command(topic.name, wrong)}"
        )


def _warn(topic: _Topic, wrong: Configs) -> None:
    consequences = dict.fromkeys(_CONSEQUENCES[key] for key in wrong if key in _CONSEQUENCES)
    _log.warning(
        "The topic %s has %s, so %s. Run %s",
        topic.name,
        topic.quote(wrong),
        ", and ".join(consequences) or _CONSEQUENCES[_POLICY],
        alter_command(topic.name, wrong),
    )


def _words(policy: str) -> set[str]:
    return {word.strip() for word in policy.split(",")}
