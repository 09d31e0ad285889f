"""Feedback of any kind on the real broker, and who may have the topic called `actions`."""

import json
from collections import Counter
from contextlib import closing

import msgspec
import pytest
from msgspec.structs import replace

from freshrank.client import Client
from freshrank.config import Settings
from freshrank.core.training.progress import Learned
from freshrank.schema.formats import CONTROL
from freshrank.streams.admin.commands import forget
from freshrank.streams.admin.status import read_status
from freshrank.streams.kafka.admin import partition_counts
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.layout import ensure_topics, is_outdated, survey
from freshrank.streams.topics.reports import PartitionReport, now_ms
from tests import foreign
from tests.topics import create, create_as_first_released, delete, produce
from tests.web.calls import call, samples

KINDS = """
[feedback.like]
[feedback.watch_ms]
value = true
"""
MAPPING = """
[sources.feedback.like]
topic = "{topic}"
when = {{ did = "like" }}
undo = {{ did = "unlike" }}

[sources.feedback.watch_ms]
topic = "{topic}"
when = {{ did = "play" }}
value = "player.ms"
"""
USERS = [f"u{number}" for number in range(30)]
AN_ACTION = b'{"type":"like","user":"ann","item":"a"}'


def test_every_action_counts_once_natively_rekeyed_and_mapped(deployment, prefix, tmp_path):
    client, topics, settings = deployment.client, deployment.topics, deployment.settings
    (tmp_path / "freshrank.toml").write_text(KINDS)
    deployment.start()

    def entries(user):
        rankings = list(client.scores(user, follow=False))
        return {entry.item: entry for entry in rankings[-1].items} if rankings else {}

    def send(*arguments, **more):
        client.action(*arguments, **more)
        client.flush()

    for item in "abcdef":
        client.item(item, {})
    for user in USERS:
        if user == USERS[10]:  # a number's head needs some values before it can be measured
            deployment.wait_until(Learned(30, 10, 0, {"like": 10, "watch_ms": 20}))
        client.impression(user, ["a", "b", "c"], id="i")
        client.action(user, "a", "click", impression="i")
        client.action(user, "b", "like", id="l")
        client.action(user, "b", "like", id="l")  # a resend
        client.action(user, "a", "watch_ms", value=3000)
        client.action(user, "a", "watch_ms", value=5100)
    client.action("u0", "a", "share")
    client.action("u0", "a", "watch_ms")
    client.action("u0", "a", "like", value=1)
    client.action("u1", "d", "dislike", value=1)  # refused too, and it still blocks
    learned = Learned(90, 30, 0, {"like": 30, "watch_ms": 60})
    status = deployment.wait_until(learned)
    assert (status.dead_letters, +Counter(status.skipped)) == (4, {"duplicate": 30})
    reasons = " ".join(letter.reason for letter in client.dead_letters(follow=False))
    assert all(cause in reasons for cause in ("'share'", "needs a `value`", "takes no `value`"))
    assert {"like", "watch_ms"} <= status.losses.keys() & status.calibration.keys()

    send("u1", "c", "dislike")
    deployment.wait_for(lambda: entries("u1").keys() == set("bef"))
    deployment.wait_until(learned := replace(learned, dislikes=1))
    send("u1", "c", "dislike", undo=True)
    send("u2", "b", "like", undo=True)
    before = deployment.wait_for(lambda: "c" in (found := entries("u1")) and found)
    assert before["c"].predicted.keys() == {"like", "watch_ms"}
    deployment.wait_until(learned := replace(learned, undos=2))

    client.remove_item("f")
    client.flush()
    mended = deployment.wait_for(lambda: "f" not in (found := entries("u1")) and found)
    assert mended["c"].predicted.keys() == {"like", "watch_ms"}

    def metrics():
        found = samples(call(deployment.url(), "/metrics").text)
        return found.get("freshrank_learned_total.undo") == 2 and found

    found = deployment.wait_for(metrics)
    assert found["freshrank_learned_total.watch_ms"] == 60
    assert found["freshrank_feedback_stopped.like"] == 0 < found["freshrank_loss.watch_ms"]
    printed = deployment.command("status").stdout
    assert "30 like, 60 watch_ms, 2 undos" in printed
    assert "\nwatch_ms        loss " in printed

    stray = json.dumps({"type": "like", "user": "u3", "item": "c"}).encode()
    produce(settings, topics.actions, [stray], (partition_of("u3", 3) + 1) % 3)
    status = deployment.wait_until(replace(learned, actions={"like": 31, "watch_ms": 60}))
    assert (status.rekeyed, status.dead_letters) == (True, 4)

    deployment.stop_cleanly()
    create(settings, theirs := f"{prefix}.player", 2)
    (tmp_path / "freshrank.toml").write_text(KINDS + MAPPING.format(topic=theirs))
    seen = {"user": "u4", "item": "b", "ts": now_ms()}
    played = seen | {"did": "play", "player": {"ms": "70"}}
    foreign.produce(
        settings.kafka, [(theirs, None, one) for one in (played, seen | {"did": "unlike"})]
    )
    client.action("u5", "a", "watch_ms", value=1)
    deployment.start("empty")
    status = deployment.wait_until(Learned(90, 30, 1, {"like": 31, "watch_ms": 62}, 3))
    assert (status.dead_letters, +Counter(status.skipped)) == (4, {"duplicate": 30})

    assert forget(settings, "u5")
    assert deployment.status().users == len(USERS) - 1


@pytest.fixture
def released(broker, prefix):
    """The settings of a deployment from before `actions`, which has one partition."""
    settings = Settings(kafka=broker.address, prefix=prefix, partitions=5)
    create_as_first_released(settings)
    return settings


def test_an_upgraded_deployment_gains_the_topic_and_keeps_it_whatever_it_holds(released):
    layout = ensure_topics(released)
    name = layout.topics.actions
    assert (partition_counts(released, [name]), layout.has_copies) == ({name: 1}, False)
    produce(released, name, [b"a producer's mistake"])
    assert ensure_topics(released) == layout


def test_a_teams_own_topic_of_that_name_is_left_alone(released, prefix):
    create(released, theirs := f"{prefix}-actions", 4)
    layout = ensure_topics(released)
    assert (layout.has_copies, layout.unread) == (False, {theirs})
    assert not is_outdated(released, layout)

    produce(released, theirs, [b'{"job":"deploy"}'])
    assert is_outdated(released, layout)
    layout = ensure_topics(released)
    assert (layout.topics.actions, layout.has_copies) == (f"{prefix}-native-actions", False)
    assert not layout.unread and not is_outdated(released, layout)
    with Client(released) as client:
        client.action("ann", "a", "dislike")
    assert read_status(released).lag == 0
    assert [record.value for record in read(released, theirs)] == [b'{"job":"deploy"}']
    delete(released, theirs)
    assert ensure_topics(released) == layout


@pytest.mark.parametrize(
    ("partitions", "values"), [(1, []), (1, [b"?", AN_ACTION]), (2, [AN_ACTION])]
)
def test_a_topic_that_an_operator_made_for_it_is_read(released, prefix, partitions, values):
    create(released, name := f"{prefix}-actions", partitions)
    produce(released, name, values)
    layout = ensure_topics(released)
    assert (layout.topics.actions, layout.unread, layout.has_copies) == (
        name,
        set(),
        partitions > 1,
    )


def test_a_topic_that_has_been_read_stays_the_deployments_own(released, prefix):
    create(released, name := f"{prefix}-actions")
    produce(released, name, [b"a producer's mistake"])
    assert survey(released).topics.actions != name
    report = PartitionReport(CONTROL.version, 0, {name: 0}, 0, {}, 0, 0)
    with closing(Sender(released)) as sender:
        sender.send(f"{prefix}-control", "partition-0", msgspec.msgpack.encode(report))
    assert survey(released).topics.actions == name
