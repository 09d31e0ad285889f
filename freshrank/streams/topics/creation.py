"""Creating topics, with as many replicas as the whole cluster is meant to hold."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from kafka import KafkaAdminClient, errors
from kafka.admin import ConfigResource

from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import MissingRightError
from freshrank.streams.topics.configs import ESSENTIAL, Configs, replication_configs

LEADER_TIMEOUT_MS = 60_000
SAFE_REPLICAS = 3
_TRANSACTION_REPLICAS = "transaction.state.log.replication.factor"
_REFUSED_SETTINGS = errors.InvalidConfigurationError, errors.PolicyViolationError


def create(
    admin: KafkaAdminClient, counts: Mapping[str, int], configs: Mapping[str, Configs]
) -> None:
    """`counts` holds the partitions of each topic to create. Losing a race is no error."""
    brokers = admin.describe_cluster()["brokers"]
    running = [broker for broker in brokers if not broker.get("is_fenced")]
    replicas = _replicas(admin, len(brokers), running[0]["broker_id"], min(counts))
    too_few = FreshrankError(
        f"the topics need {replicas} replicas, and {len(running)} of the brokers can be reached; "
        f"start the others, or lower the {_TRANSACTION_REPLICAS} of a smaller cluster"
    )
    if len(running) <= replicas // 2:
        raise too_few

    def attempt(chosen: Mapping[str, Configs]) -> dict[str, Any]:
        wanted = {
            name: {
                "num_partitions": counts[name],
                "replication_factor": replicas,
                "configs": {key: str(value) for key, value in own.items()},
            }
            for name, own in chosen.items()
        }
        topics = admin.create_topics(wanted, raise_errors=False)["topics"] if wanted else []
        return {topic["name"]: topic for topic in topics}

    outcomes = attempt({name: configs[name] | replication_configs(replicas) for name in counts})
    # The check at the start of `run` then names the settings that had to be left out.
    outcomes |= attempt(
        {
            name: {key: value for key, value in configs[name].items() if key in ESSENTIAL}
            for name, topic in outcomes.items()
            if errors.for_code(topic["error_code"]) in _REFUSED_SETTINGS
        }
    )
    for name, topic in outcomes.items():
        outcome = errors.for_code(topic["error_code"])
        if outcome is errors.TopicAuthorizationFailedError:
            raise MissingRightError(
                f"the topic {name} is missing, and this login may not create it; grant the right, "
                "or create it as docs/topics.md says"
            )
        if outcome is errors.InvalidReplicationFactorError:
            raise too_few
        if outcome not in (errors.NoError, errors.TopicAlreadyExistsError):
            reason = topic["error_message"] or outcome.__name__
            raise FreshrankError(f"Kafka refused to create the topic {name}: {reason}")
    admin.wait_for_topics(list(counts), timeout_ms=LEADER_TIMEOUT_MS)


def _replicas(admin: KafkaAdminClient, listed: int, broker: int, name: str) -> int:
    """Kafka before 4.0 lists only the brokers that are up, and none lists one that has yet to
    start, so the cluster's settings and other topics are evidence of its size too."""
    (trial,) = admin.create_topics({name: {}}, validate_only=True, raise_errors=False)["topics"]
    default, sizes = int(trial.get("replication_factor", 1)), [listed]
    if max(listed, default) < SAFE_REPLICAS:
        partitions = (one for topic in admin.describe_topics() for one in topic["partitions"])
        sizes += (len(partition["replica_nodes"]) for partition in partitions)
        asked = ConfigResource("broker", str(broker), [_TRANSACTION_REPLICAS])
        with suppress(KeyError):  # it takes a right on the cluster
            found = admin.describe_configs([asked], config_filter="all")["broker"][str(broker)]
            sizes.append(int(found[_TRANSACTION_REPLICAS]["value"]))
    return max(default, min(SAFE_REPLICAS, max(sizes)))
