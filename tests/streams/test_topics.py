import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import hypothesis
import pytest
from hypothesis import strategies as st
from kafka import KafkaAdminClient, KafkaProducer, TopicPartition
from kafka.admin import ConfigResource, OffsetSpec

from freshrank.config import Settings
from freshrank.config.saving import with_changes
from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import free_port
from freshrank.streams.kafka.admin import admin_client, topic_ids, trim
from freshrank.streams.kafka.batch_partitioning import partitions_of
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.layout import ensure_topics
from tests.topics import configs_now
from tests.waiting import eventually


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix, partitions=2)


@pytest.fixture
def admin(settings):
    with admin_client(settings) as connection:
        yield connection


def partition_counts(admin, prefix):
    return {
        topic["name"].removeprefix(f"{prefix}-"): len(topic["partitions"])
        for topic in admin.describe_topics()
        if topic["name"].startswith(prefix)
    }


def create(admin, name, partitions):
    admin.create_topics({name: {"num_partitions": partitions}}, wait_for_metadata=True)


@pytest.mark.parametrize(
    ("given", "joined"), [("", ""), ("a", "a-"), ("a-", "a-"), ("a.", "a."), ("a_", "a_")]
)
def test_a_prefix_is_joined_with_one_separator(given, joined):
    topics = Topics.under(given)
    assert topics.item_stats == f"{joined}item-stats"
    assert topics.name("workers") == f"{joined}workers"


# The hashes are those of Java's org.apache.kafka.common.utils.Utils.murmur2.
@pytest.mark.parametrize(
    ("key", "java_hash"), [("21", -973932308), ("foobar", -790332482), ("abc", 479470107)]
)
def test_keys_go_where_a_java_producer_puts_them(key, java_hash):
    assert partition_of(key, 997) == (java_hash & 0x7FFFFFFF) % 997


@hypothesis.given(st.lists(st.text(max_size=20)))
def test_a_batch_of_keys_goes_where_each_would_alone(keys):
    found = partitions_of([key.encode() for key in keys], 997)
    assert found.tolist() == [partition_of(key, 997) for key in keys]


def test_every_topic_is_created_once(settings, admin, prefix):
    layout = ensure_topics(settings)
    assert layout.partitions == 2
    public = ["impressions", "clicks", "dislikes", "items", "users", "scores", "item-stats"]
    assert partition_counts(admin, prefix) == {
        **dict.fromkeys([*public, "actions", "dead-letters", "examples", "user-changelog"], 2),
        "models": 1,
        "control": 1,
        "default-scores": 1,
    }
    assert ensure_topics(settings.model_copy(update={"partitions": 5})) == layout


def test_each_published_surface_gains_a_topic_like_scores(settings, admin, prefix):
    scores = ensure_topics(settings).topics.scores
    surfaces = {"related": {}, "search": {"publish": False}}
    ensure_topics(with_changes(settings, {"surfaces": surfaces, "partitions": 5}))
    counts = partition_counts(admin, prefix)
    assert counts["scores-related"] == 2 and "scores-search" not in counts
    assert configs_now(settings, f"{scores}-related") == configs_now(settings, scores)


def test_state_is_compacted_and_examples_never_expire(settings, admin):
    topics = ensure_topics(settings).topics

    def config(name, key):
        described = admin.describe_configs([ConfigResource("topic", name)], config_filter="all")
        return described["topic"][name][key]["value"]

    for name in (topics.items, topics.users, topics.changelog, topics.control):
        assert config(name, "cleanup.policy") == "compact"
    for name in (topics.scores, topics.item_stats):
        assert config(name, "cleanup.policy") == "compact,delete"
    for name in (topics.examples, topics.models):
        assert config(name, "retention.ms") == "-1"
    for name in (topics.examples, topics.models, topics.changelog, topics.control):
        assert config(name, "max.message.bytes") == "8388608"
    assert config(topics.changelog, "delete.retention.ms") == "604800000"


def test_missing_topics_follow_the_ones_a_team_already_has(settings, admin, prefix):
    create(admin, f"{prefix}-clicks", 3)
    assert ensure_topics(settings).partitions == 3
    assert partition_counts(admin, prefix)["impressions"] == 3


def test_racing_callers_with_different_settings_agree(settings):
    rivals = [settings.model_copy(update={"partitions": count}) for count in (1, 2, 3, 4)]
    with ThreadPoolExecutor(len(rivals)) as pool:
        assert len(set(pool.map(ensure_topics, rivals))) == 1


def test_unequal_partition_counts_are_rekeyed_from_the_start(settings, admin, prefix):
    create(admin, f"{prefix}-clicks", 3)
    create(admin, f"{prefix}-users", 1)
    layout, counts = ensure_topics(settings), partition_counts(admin, prefix)
    assert (layout.has_copies, layout.partitions) == (True, 2)
    assert (counts["clicks"], counts["rekeyed-clicks"], counts["rekeyed-users"]) == (3, 2, 2)


def test_an_input_that_grows_is_rekeyed_and_the_state_stays_as_it_is(settings, admin, prefix):
    admin.create_partitions({ensure_topics(settings).topics.impressions: 3})
    eventually(lambda: partition_counts(admin, prefix)["impressions"] == 3, patience_s=20)
    layout = ensure_topics(settings)
    assert (layout.has_copies, layout.partitions) == (True, 2)


def test_an_internal_topic_that_grows_is_refused(settings, admin, prefix):
    admin.create_partitions({ensure_topics(settings).topics.examples: 3})
    eventually(lambda: partition_counts(admin, prefix)["examples"] == 3, patience_s=20)
    with pytest.raises(FreshrankError, match="examples has 3"):
        ensure_topics(settings)


def test_a_mapped_topic_is_neither_created_nor_written_even_without_the_mapping(
    settings, admin, prefix
):
    theirs = f"{prefix}-clicks"
    mapped = Settings(**dict(settings, sources={"clicks": {"topic": theirs}}))
    for given in (mapped, settings):
        assert ensure_topics(given).topics.clicks == f"{prefix}-native-clicks"
    assert "clicks" not in partition_counts(admin, prefix)

    clashing = Settings(**dict(settings, sources={"clicks": {"topic": f"{prefix}-scores"}}))
    with pytest.raises(FreshrankError, match="scores, which freshrank would write to"):
        ensure_topics(clashing)


def test_a_models_topic_with_several_partitions_is_refused(settings, admin, prefix):
    create(admin, f"{prefix}-models", 2)
    with pytest.raises(FreshrankError, match="models has 2 partitions"):
        ensure_topics(settings)


def test_a_recreated_changelog_is_a_new_deployment(settings, admin, prefix):
    first = ensure_topics(settings)
    admin.delete_topics([first.topics.changelog])
    eventually(lambda: "user-changelog" not in partition_counts(admin, prefix), patience_s=20)
    assert topic_ids(settings, [first.topics.changelog]) == {}
    second = ensure_topics(settings).deployment
    assert second != first.deployment
    assert topic_ids(settings, [first.topics.changelog]) == {first.topics.changelog: second}


def test_a_broker_without_topic_ids_still_tells_deployments_apart(settings, monkeypatch):
    old_protocol = partial(KafkaAdminClient, api_version=(2, 6))
    monkeypatch.setattr("freshrank.streams.kafka.admin.KafkaAdminClient", old_protocol)
    layout = ensure_topics(settings)
    assert topic_ids(settings, [layout.topics.clicks]) == {layout.topics.clicks: None}
    assert ensure_topics(settings) == layout
    other = settings.model_copy(update={"prefix": f"{settings.prefix}b"})
    assert ensure_topics(other).deployment != layout.deployment


def test_trim_deletes_only_what_is_below_the_offset(settings, admin):
    models = TopicPartition(ensure_topics(settings).topics.models, 0)
    with KafkaProducer(bootstrap_servers=settings.kafka) as producer:
        for _ in range(5):
            producer.send(models.topic, b"weights").get(30)
    trim(settings, {(models.topic, 0): 3})
    trim(settings, {(models.topic, 0): 1})  # already gone: a restarted trainer may ask again
    assert admin.list_partition_offsets({models: OffsetSpec.EARLIEST})[models].offset == 3


def test_an_absent_broker_is_named_with_the_remedy():
    address = f"127.0.0.1:{free_port()}"
    began = time.monotonic()
    with pytest.raises(FreshrankError, match=f"{address}.*freshrank broker"):
        ensure_topics(Settings(kafka=address))
    assert time.monotonic() - began < 20


def test_managing_topics_loads_no_heavy_library():
    code = "import sys, freshrank.streams.topics.layout; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"faust", "numba", "torch"} & set(loaded)
