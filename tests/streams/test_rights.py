"""The manual's table of rights, on the real broker with its authorizer on."""

import asyncio
import re
from contextlib import closing
from pathlib import Path

import pytest
from aiokafka import TopicPartition

from freshrank.client import Client
from freshrank.config import Settings, load_settings
from freshrank.core.training.progress import Learned
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.transactions import (
    KAFKA_TROUBLE,
    TransactionalProducer,
    raise_if_final,
)
from freshrank.streams.topics.checks import check_topics
from freshrank.streams.topics.layout import ensure_topics, is_outdated, prepare_default_scores
from tests.deployment import Deployment
from tests.topics import (
    codecs_on_disk,
    configs_now,
    configure,
    create,
    create_as_first_released,
    produce,
)
from tests.waiting import eventually

MANUAL = Path(__file__).parents[2] / "docs" / "security.md"
ROLES = "worker", "trainer", "operator", "client"


def constant(word):
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).upper()


def documented(role, prefix):
    rows = re.findall(r"^\| (Topic|Group|TransactionalId) (.*)\|$", MANUAL.read_text(), re.M)
    rights = set()
    for kind, rest in rows:
        names, *cells = rest.split("|")
        for operation in re.findall(r"\w+", cells[ROLES.index(role)]):
            for name in re.findall(r"`(.*?)`", names):
                rights.add((constant(operation), constant(kind), f"{prefix}-{name}"))
    return rights


def without(rights, operation):
    return {right for right in rights if right[0] != operation}


@pytest.fixture
def as_user(guarded, prefix):
    def settings(user, rights):
        guarded.allow(user, rights)
        return load_settings(
            kafka=guarded.address, prefix=prefix, partitions=1, security=guarded.security(user)
        )

    return settings


@pytest.fixture
def unguarded(guarded, prefix):
    return Settings(kafka=guarded.open_address, prefix=prefix, partitions=1)


def test_every_role_works_with_its_documented_rights(
    guarded, prefix, tmp_path, as_user, unguarded, monkeypatch
):
    """On topics with the first release's settings, in gzip, and with tokens that keep expiring."""
    create_as_first_released(unguarded, has_copies=True)
    theirs = f"theirs-{prefix}"
    create(unguarded, theirs)
    produce(unguarded, theirs, [b'{"item":"b","attributes":{"topic":"news"}}'])
    for role, operation in [("worker", "READ"), ("trainer", "DESCRIBE"), ("operator", "DESCRIBE")]:
        guarded.allow(role, {*documented(role, prefix), (operation, "TOPIC", theirs)})
    workers = {*documented("worker", prefix), ("READ", "TOPIC", theirs)}
    newer = {("READ", "TOPIC", f"{prefix}-actions"), ("WRITE", "TOPIC", f"{prefix}-default-scores")}
    guarded.allow("worker", workers - newer)  # as before those topics
    monkeypatch.setenv("FRESHRANK_SURFACES", '{"related": {}}')
    monkeypatch.setenv("FRESHRANK_COMPRESSION", "gzip")
    monkeypatch.setenv("FRESHRANK_SOURCES__ITEMS__TOPIC", theirs)
    monkeypatch.setattr(guarded.endpoint, "lifetime_s", 10)

    made = Deployment(guarded.address, prefix, tmp_path, 1, guarded.security("root"))
    with (
        closing(made) as deployment,
        Client(as_user("client", documented("client", prefix))) as app,
    ):
        topics = deployment.topics
        for role in ("worker", "trainer"):
            deployment.start(role, role=role, security__username=role)
        app.item("a", {"topic": "sport"})
        app.user("ann", {"age": 30})
        app.impression("ann", ["a", "b", "c"], ts=1000, context={"page": "home " * 30})
        app.click("ann", "b", ts=1100)
        app.dislike("ann", "c", ts=1200)
        app.flush()
        produce(unguarded, topics.clicks, [b"for the worker to refuse"])
        produce(unguarded, topics.items, [b"for the trainer to refuse"])
        deployment.wait_until_learned(3, clicks=1, dislikes=1)
        assert "are not read: this login may not read" in deployment.log("worker")
        (notice,) = deployment.wait_for(lambda: deployment.status().notices)
        assert f"{topics.default_scores}: this login may not write" in notice.text
        app.action("ann", "c", "dislike", undo=True, ts=1300)
        app.flush()
        guarded.allow("worker", workers)
        deployment.wait_until(Learned(3, 1, 1, undos=1))
        assert next(app.scores("ann", timeout=120)).user == "ann"
        assert next(app.scores("ann", surface="related", timeout=120)).user == "ann"
        assert next(app.default_scores("related", timeout=120)).items
        assert next(app.item_stats(timeout=120)).item
        deployment.wait_for(lambda: len(list(app.dead_letters(follow=False))) == 2)
        for topic in topics.impressions, topics.scores, topics.changelog:
            assert codecs_on_disk(guarded, topic) - {"none"} == {"gzip"}, topic

        def operate(*arguments):
            done = deployment.command(*arguments, security__username="operator")
            assert done.returncode == 0, done.stderr

        def stalls_after_learning():
            app.impression("bob", ["a"])
            app.click("bob", "a")
            app.flush()
            return " ".join(deployment.status().stalls)

        def is_trimmed():
            return offset_ranges(unguarded, [(topics.examples, 0)])[topics.examples, 0].start

        for command in ["status"], ["pause"], ["resume"], ["rollback"], ["forget", "ann"]:
            operate(*command)
        deployment.wait_for(lambda: "Delete" not in stalls_after_learning() and is_trimmed())
        assert "--add-config max.compaction.lag.ms=86400000" in deployment.log("worker")

        rights = {*documented("trainer", prefix), ("DESCRIBE", "TOPIC", theirs)}
        guarded.allow("trainer", without(rights, "DELETE"))
        deployment.wait_for(lambda: "needs the Delete right" in stalls_after_learning())
        guarded.allow("trainer", rights)
        deployment.wait_for(lambda: "Delete" not in stalls_after_learning())
        deployment.stop_cleanly("worker", "trainer")


def test_a_refused_group_join_or_read_is_named(guarded, prefix, tmp_path):
    with closing(
        Deployment(guarded.address, prefix, tmp_path, 1, guarded.security("root"))
    ) as made:
        refusal = made.failure(role="trainer", session_timeout="2s")
        assert f"group {prefix}-freshrank-trainers with session_timeout 2s" in refusal
        guarded.allow("ann", {one for one in documented("worker", prefix) if one[1] != "GROUP"})
        refusal = made.failure(role="worker", security__username="ann")
        assert re.search(f"group {prefix}-freshrank-workers .*docs/security.md", refusal)
        guarded.allow("ann", documented("worker", prefix) - {("READ", "TOPIC", made.topics.items)})
        refusal = made.failure(role="worker", security__username="ann")
        assert re.search(f"{prefix}-items.*docs/security.md", refusal)


def test_a_commit_of_offsets_that_may_not_be_read_is_final(prefix, as_user, unguarded):
    topics = ensure_topics(unguarded).topics
    settings = as_user("ann", documented("worker", prefix) - {("READ", "TOPIC", topics.clicks)})

    async def commit():
        writer = TransactionalProducer(settings, topics.worker_id(0), topics.workers, 30)
        try:
            await writer.fence()
            await writer.commit([], {TopicPartition(topics.clicks, 0): 0})
        except KAFKA_TROUBLE as trouble:
            raise_if_final(trouble)
        finally:
            await writer.close()

    with pytest.raises(FreshrankError, match=f"Read on {topics.clicks}.*docs/security.md"):
        asyncio.run(commit())


@pytest.mark.parametrize("has_copies", [False, True])
def test_a_login_that_may_not_create_or_see_the_newer_topics_goes_on_without(
    prefix, as_user, unguarded, has_copies
):
    create_as_first_released(unguarded, has_copies)
    rights, names = documented("worker", prefix), {f"{prefix}-actions"}
    names |= {f"{prefix}-rekeyed-actions"} if has_copies else set()
    newer = [f"{prefix}-{base}" for base in ("*", "actions", "default-scores")]
    named = {right for right in rights if right[2] not in newer}
    for granted in named, rights:
        settings = as_user("ann", granted | {("DESCRIBE", "TOPIC", f"{prefix}-item-stats")})
        layout = ensure_topics(settings)
        assert (layout.unread, layout.has_copies) == (names, has_copies)
        assert not is_outdated(settings, layout)
        assert "this login" in prepare_default_scores(settings, layout.topics)
    assert "this login may not create it" in layout.why_unread
    check_topics(settings, layout)

    ensure_topics(unguarded)
    assert is_outdated(settings, layout)
    assert not ensure_topics(settings).unread
    assert not prepare_default_scores(settings, layout.topics)


def test_a_client_needs_only_the_topics_that_it_uses(prefix, as_user, unguarded):
    settings = as_user("ann", {("WRITE", "TOPIC", f"{prefix}-clicks")})
    with Client(settings) as client, pytest.raises(FreshrankError, match="there is no topic"):
        client.click("ann", "a")
    ensure_topics(unguarded)
    with Client(settings) as client:
        client.click("ann", "a")
        with pytest.raises(FreshrankError, match=f"no rights on the topic {prefix}-dislikes"):
            client.dislike("ann", "a")
        with pytest.raises(FreshrankError, match=f"no rights on the topic {prefix}-scores"):
            client.scores()
    assert len(offset_ranges(unguarded, [(client.topics.clicks, 0)])[client.topics.clicks, 0]) == 1


def test_creating_and_correcting_topics_take_one_right_each(prefix, as_user, unguarded, caplog):
    rights, everything = documented("worker", prefix), ("TOPIC", f"{prefix}-*")
    with pytest.raises(FreshrankError, match="is missing, and this login may not create it"):
        ensure_topics(as_user("ann", rights))
    settings = as_user("ann", {*rights, ("CREATE", *everything)})
    layout = ensure_topics(settings)
    changelog = layout.topics.changelog

    configure(unguarded, changelog, {"cleanup.policy": "compact,delete"})
    with pytest.raises(FreshrankError) as caught:
        check_topics(settings, layout)
    assert f"{changelog} has cleanup.policy=compact,delete, which would lose" in str(caught.value)
    assert str(caught.value).endswith(f"--topic {changelog} --add-config cleanup.policy=compact")

    check_topics(as_user("ann", without(rights, "DESCRIBE_CONFIGS")), layout)
    assert "without the DescribeConfigs right" in caplog.text
    check_topics(as_user("ann", {*rights, ("ALTER_CONFIGS", *everything)}), layout)
    eventually(lambda: configs_now(unguarded, changelog)["cleanup.policy"] == "compact")
