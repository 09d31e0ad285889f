"""The settings of topics that exist already, and the replicas of new ones."""

import logging
import re
from pathlib import Path

import pytest
from kafka import KafkaAdminClient

from freshrank.config import Duration, Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics import configs as topic_configs
from freshrank.streams.topics import creation as topic_creation
from freshrank.streams.topics.checks import check_topics
from freshrank.streams.topics.layout import ensure_topics, wanted_configs
from tests.cluster import Cluster
from tests.topics import (
    configs_now,
    configure,
    create,
    create_as_first_released,
    produce,
)
from tests.waiting import eventually

HOUR, DAY, WEEK = "3600000", "86400000", "604800000"


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix, partitions=1)


@pytest.fixture
def checked(caplog):
    """Run the check, and return what it logged."""

    def check(settings, has_copies=False):
        layout = ensure_topics(settings, has_copies=has_copies)
        caplog.clear()
        with caplog.at_level(logging.INFO, "freshrank"):
            check_topics(settings, layout)
        return [one.getMessage() for one in caplog.records if one.name.startswith("freshrank")]

    return check


def has(settings, base, configs):
    return configs.items() <= configs_now(settings, f"{settings.prefix}-{base}").items()


def test_new_topics_need_no_change(settings, checked):
    assert checked(settings, has_copies=True) == []


def test_the_first_releases_topics_gain_the_settings_that_erase(settings, prefix, checked):
    create_as_first_released(settings, has_copies=True)
    mapped = Settings(**dict(settings, sources={"items": {"topic": f"{prefix}-theirs"}}))
    assert all(line.startswith("Changed ") for line in checked(mapped))
    eventually(lambda: checked(mapped) == [])
    tombstones = {"users": WEEK, "rekeyed-users": WEEK, "user-changelog": WEEK, "scores": DAY}
    for base, kept in (tombstones | {"control": HOUR}).items():
        assert has(settings, base, {"max.compaction.lag.ms": DAY, "delete.retention.ms": kept})
    assert has(settings, "rekeyed-clicks", {"retention.ms": WEEK, "segment.ms": HOUR})
    assert has(settings, "items", {"delete.retention.ms": HOUR})
    assert checked(settings) == []  # a process without the mapping leaves `items` as it is


def test_internal_topics_that_would_lose_state_are_put_right(settings, prefix, checked):
    create(settings, f"{prefix}-user-changelog")
    create(settings, f"{prefix}-examples", configs={"cleanup.policy": "compact"})
    create(settings, f"{prefix}-models", configs={"unclean.leader.election.enable": "true"})
    assert f"Changed cleanup.policy of {prefix}-examples from compact to delete." in checked(
        settings
    )
    eventually(lambda: checked(settings) == [])
    assert has(settings, "user-changelog", {"cleanup.policy": "compact"})
    assert has(
        settings, "models", {"retention.ms": "-1", "unclean.leader.election.enable": "false"}
    )


def test_a_teams_topic_is_never_changed_and_is_named_only_if_it_matters(settings, prefix, checked):
    create(settings, f"{prefix}-items")
    create(settings, f"{prefix}-scores")
    create(settings, f"{prefix}-users", configs={"cleanup.policy": "compact"})
    items, users = checked(settings)
    assert items.endswith(f"--topic {prefix}-items --add-config cleanup.policy=compact")
    assert "a forgotten user's bytes may stay" in users
    assert users.endswith(f"--topic {prefix}-users --add-config max.compaction.lag.ms={DAY}")
    assert has(settings, "items", {"cleanup.policy": "delete"})


def test_another_programs_topic_of_an_internal_name_is_not_compacted(settings, prefix, checked):
    create(settings, f"{prefix}-control")
    produce(settings, f"{prefix}-control", [b"theirs"])
    with pytest.raises(FreshrankError, match=r"control holds records .* another --prefix"):
        checked(settings)
    assert has(settings, "control", {"cleanup.policy": "delete"})


def test_stricter_settings_and_an_operators_choices_are_kept(settings, checked):
    topics = ensure_topics(settings).topics
    configure(settings, topics.scores, {"max.compaction.lag.ms": HOUR, "retention.ms": -1})
    configure(settings, topics.item_stats, {"cleanup.policy": "compact"})
    configure(settings, topics.models, {"max.message.bytes": 1 << 24})
    assert checked(settings) == []


def test_where_a_setting_is_refused_topics_get_the_essential_ones(settings, checked, monkeypatch):
    monkeypatch.setattr(topic_configs, "COMPACTION_LAG_MS", 0)  # which Kafka does not allow
    warnings = [line for line in checked(settings) if not line.startswith("Changed ")]
    assert any("user-changelog --add-config max.compaction.lag.ms=0" in one for one in warnings)
    assert has(settings, "user-changelog", {"cleanup.policy": "compact"})


@pytest.mark.usefixtures("kafka_tools")
def test_topics_made_while_a_broker_is_down_still_get_three_replicas(
    tmp_path, checked, monkeypatch
):
    with Cluster(tmp_path) as cluster:
        settings = Settings(kafka=cluster.address, prefix="a", partitions=1)
        with admin_client(settings) as admin:
            before = {"a-models": {"replication_factor": 3}, "a-clicks": {"replication_factor": 1}}
            admin.create_topics(before, wait_for_metadata=True)
            clicks_on = admin.describe_topics(["a-clicks"])[0]["partitions"][0]["leader_id"]
        down = next(number for number in cluster.nodes if number != clicks_on)
        cluster.nodes[down].stop()

        logged = checked(settings)
        assert "Changed min.insync.replicas of a-models from 1 to 2." in logged
        assert "too few of them hold a-clicks;" in logged[-1]
        assert has(settings, "user-changelog", {"min.insync.replicas": "2"})
        with admin_client(settings) as admin:
            (changelog,) = admin.describe_topics(["a-user-changelog"])
        assert sorted(changelog["partitions"][0]["replica_nodes"]) == [1, 2, 3]

        # Kafka before 4.0 does not list a broker that is down, and so fewer must not be taken.
        listing = KafkaAdminClient.describe_cluster

        def running_only(admin):
            return {"brokers": [one for one in listing(admin)["brokers"] if not one["is_fenced"]]}

        monkeypatch.setattr(KafkaAdminClient, "describe_cluster", running_only)
        other = settings.model_copy(update={"prefix": "b"})
        ensure_topics(other)
        assert has(other, "user-changelog", {"min.insync.replicas": "2"})


def test_a_cluster_whose_other_brokers_have_yet_to_start_is_waited_for(settings, monkeypatch):
    # The shared broker stands in for the first of three, through a setting that is 3 or more on it.
    monkeypatch.setattr(topic_creation, "_TRANSACTION_REPLICAS", "num.io.threads")
    with pytest.raises(FreshrankError, match="need 3 replicas, and 1 of the brokers"):
        ensure_topics(settings)


def test_the_manuals_table_is_what_topics_get():
    manual = (Path(__file__).parents[2] / "docs" / "topics.md").read_text()
    header, _, *rows = re.search(r"^\| Topic .*?\n\n", manual, re.M | re.S)[0].strip().splitlines()
    keys, documented = re.findall(r"`(.*?)`", header), {}
    for row in rows:
        names, *cells = (cell.strip() for cell in row.strip("|").split("|"))
        values = [int(Duration.parse(c)) if re.fullmatch(r"\d+[mhd]", c) else c for c in cells]
        documented |= dict.fromkeys(re.findall(r"`(.*?)`", names.lower()), tuple(map(str, values)))
    wanted = wanted_configs(Settings(surfaces={"name": {}}), Topics.under(""), has_copies=True)
    assert documented == {
        name: tuple(str(own.get(k, "")) for k in keys) for name, own in wanted.items()
    }
