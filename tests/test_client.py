import json
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone

import msgspec
import pytest
from kafka import KafkaProducer

from freshrank.cli.scores import scores
from freshrank.client import Client, InvalidEventError
from freshrank.config import Settings
from freshrank.core.lineup import Lineup
from freshrank.errors import FreshrankError
from freshrank.messages import DeadLetter, ItemStats, Ranking, ScoredItem
from freshrank.schema.assignment import Assignment
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.trainer_report import TrainerReport
from tests.waiting import eventually


@pytest.fixture
def client(broker, prefix):
    with Client(Settings(kafka=broker.address, prefix=prefix, partitions=3)) as connected:
        yield connected


@pytest.fixture
def publish(broker):
    with KafkaProducer(bootstrap_servers=broker.address) as producer:

        def send(topic, key, message):
            value = msgspec.json.encode(message) if message else None
            return producer.send(topic, value, key.encode()).get(30)

        yield send


def sent(client, topic):
    client.flush()
    return [json.loads(record.value) for record in read(client.settings, topic)]


def ranking(user, version=1):
    return Ranking(user, [ScoredItem("a", 0.4, 0.5, 0.01)], version, 0)


def test_events_are_written_in_the_public_format(client):
    new_year = datetime(2026, 1, 1, 1, tzinfo=timezone(timedelta(hours=1)))
    client.impression("ann", ("a", 2), ts=new_year, id="i1", context={"tab": "home"})
    client.impression("ann", "story")
    client.impression("ann", ["c"], position=0)
    client.click("ann", "a", impression="i1", ts=5.9, id="c1")
    client.dislike(7, "a", ts=0)
    client.item("a", {"tags": ("t1", "t2"), "duration_ms": 8700})
    client.remove_item("a")
    client.user("ann", {"country": "DE"})

    first = {"items": ["a", 2], "ts": 1767225600000, "id": "i1", "context": {"tab": "home"}}
    assert sent(client, client.topics.impressions) == [
        {"user": "ann", **first},
        {"user": "ann", "items": ["story"]},
        {"user": "ann", "item": "c", "position": 0},
    ]
    assert sent(client, client.topics.clicks) == [
        {"user": "ann", "item": "a", "impression": "i1", "ts": 5, "id": "c1"}
    ]
    assert sent(client, client.topics.dislikes) == [{"user": 7, "item": "a", "ts": 0}]
    assert sent(client, client.topics.items) == [
        {"item": "a", "attributes": {"tags": ["t1", "t2"], "duration_ms": 8700}},
        {"item": "a", "removed": True},
    ]
    assert sent(client, client.topics.users) == [{"user": "ann", "attributes": {"country": "DE"}}]


def test_a_user_lands_where_other_producers_put_them_at_wall_time(client, publish):
    users = ["ann", "Zoë", "李", *range(10)]
    began_ms = int(time.time() * 1000)
    for user in users:
        client.click(user, "a", ts=0)
    client.flush()
    records = list(read(client.settings, client.topics.clicks))
    assert {record.key.decode(): record.partition for record in records} == {
        str(user): publish(client.topics.dislikes, str(user), "any").partition for user in users
    }
    assert min(record.timestamp_ms for record in records) >= began_ms


def test_invalid_events_raise_at_once_and_send_nothing(client):
    for complaint, arguments in [
        (r"\$\.user", {"user": ""}),
        (r"\$\.user", {"user": "u" * 513}),
        (r"\$\.user", {"user": None}),
        (r"\$\.user", {"user": True}),
        ("surrogate", {"user": "\ud800"}),
        (r"\$\.items", {"items": b"bytes"}),
        (r"\$\.items", {"items": None}),
        (r"\$\.items", {"items": range(1001)}),
        ("at least one item", {"items": []}),
        ("position is for one item", {"items": ["a", "b"], "position": 1}),
        (r"\$\.position", {"position": -1}),
        ("with a zone", {"ts": datetime(2026, 1, 1)}),
        ("looks like epoch seconds", {"ts": time.time()}),
        ("epoch milliseconds", {"ts": float("nan")}),
        ("`nested` is nested", {"context": {"nested": {"a": 1}}}),
        ("257 values", {"context": {"tags": list(range(256)), "tab": "home"}}),
        ("bytes, and the limit", {"context": {"text": "x" * 300_000}}),
    ]:
        with pytest.raises(InvalidEventError, match=complaint):
            client.impression(**{"user": "ann", "items": "a", **arguments})
    with pytest.raises(InvalidEventError, match="257 values"):
        client.item("a", {"tags": list(range(257))})
    assert sent(client, client.topics.impressions) == []


def test_threads_share_a_client_and_each_user_stays_in_order(client):
    def clicks_of(user):
        for number in range(10_000):  # together, more than the sender will queue
            client.click(user, number)

    users = ["ann", "bob", "cy", "di"]
    with ThreadPoolExecutor(len(users)) as pool:
        list(pool.map(clicks_of, users))
    clicks = sent(client, client.topics.clicks)
    for user in users:
        assert [click["item"] for click in clicks if click["user"] == user] == list(range(10_000))


def test_a_closed_client_refuses_events(client):
    client.close()
    with pytest.raises(FreshrankError, match="closed"):
        client.click("ann", "a")


def test_a_script_that_never_closes_loses_nothing_and_loads_no_heavy_library(client, monkeypatch):
    monkeypatch.setenv("FRESHRANK_KAFKA", client.settings.kafka)
    monkeypatch.setenv("FRESHRANK_PREFIX", client.settings.prefix)
    script = (
        "import sys; from freshrank.client import Client;"
        "Client().click('ann', 'a'); print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert sent(client, client.topics.clicks) == [{"user": "ann", "item": "a"}]
    assert not {"faust", "numba", "torch"} & set(loaded)


def test_any_users_arm_is_known_without_asking_kafka_again(client, monkeypatch):
    def report(assignment):
        value = TrainerReport(CONTROL.version, 0, {}, lineup=Lineup(assignment))
        client._sender.send(client.topics.control, "trainer", msgspec.msgpack.encode(value))
        client.flush()

    ensure_topics(client.settings)
    with pytest.raises(FreshrankError, match="no trainer has reported yet"):
        client.arm("ann")
    monkeypatch.delattr("freshrank.streams.topics.assignment_watch.read_control")
    half = Assignment(serving=["nightly"], external=["nightly"]).with_shares({"nightly": 0.5})
    report(half)
    eventually(lambda: client._assignment._assignment, patience_s=60)
    expected = [half.arm_of(str(n)) for n in range(30)]
    assert list(map(client.arm, range(30))) == expected and len(set(expected)) == 2
    report(msgspec.structs.replace(half, promoted="b"))
    eventually(lambda: {*map(client.arm, range(30))} == {"b"}, patience_s=60)
    with pytest.raises(InvalidEventError):
        client.arm("")

    script = (
        "import sys; from freshrank import Client;"
        f"print(Client({client.settings.kafka!r}, {client.settings.prefix!r}).arm(1), *sys.modules)"
    )
    arm, *loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert arm == "b" and not {"faust", "numba", "torch"} & set(loaded)
    client.close()
    assert not client._assignment._thread.is_alive()


def test_a_prefix_overrides_the_one_in_settings(client, prefix):
    with Client(client.settings, prefix=f"{prefix}.other") as other:
        assert other.topics.clicks == f"{prefix}.other-clicks"
        assert other.settings.partitions == 3


def test_scores_of_everyone_or_of_one_user(client, publish):
    rankings = [ranking(str(user), version) for version in (1, 2) for user in range(8)]
    for each in rankings:
        publish(client.topics.scores, each.user, each)
    everyone = client.scores(follow=False)
    assert sorted(everyone, key=lambda each: (each.model_version, each.user)) == rankings
    assert list(client.scores(0, follow=False)) == [ranking("0", 1), ranking("0", 2)]
    assert list(client.scores("nobody", timeout=0.3)) == []


def test_a_surfaces_lists_and_its_default_list_are_read_by_its_name(
    broker, prefix, publish, capsys
):
    settings = Settings(kafka=broker.address, prefix=prefix, partitions=1, surfaces={"rail": {}})
    with Client(settings) as client:
        for version, surface in enumerate(["default", "rail"]):
            publish(client.topics.scores_of(surface), "ann", ranking("ann", version))
            publish(client.topics.default_scores, surface, ranking("", version))
        assert list(client.default_scores(follow=False)) == [ranking("", 0)]
        for reader in client.scores, client.default_scores:
            with pytest.raises(FreshrankError, match="surface 'rial' has no topic"):
                reader(surface="rial")
    for default, start in (False, "ann (model 1)"), (True, "anyone (model 1)"):
        scores(broker.address, surface="rail", default=default, follow=False, prefix=prefix)
        (line,) = capsys.readouterr().out.splitlines()
        assert line.startswith(start)
    with pytest.raises(FreshrankError, match="for no user"):
        scores(user="ann", default=True)


def test_the_scores_command_names_each_lists_arm(client, publish, capsys):
    publish(client.topics.scores, "ann", msgspec.structs.replace(ranking("ann"), arm="b"))
    publish(client.topics.scores, "bob", Ranking("bob", [], 1, 0, "nightly", external=True))
    scores(client.settings.kafka, follow=False, prefix=client.settings.prefix)
    assert sorted(capsys.readouterr().out.splitlines()) == [
        "ann (arm b, model 1): a 0.400",
        "bob (arm nightly, model 1): served by your own system",
    ]


def test_a_subscriber_misses_nothing_published_after_it_asked(client, publish):
    publish(client.topics.scores, "ann", ranking("ann", 1))
    fresh = client.scores("ann", from_start=False, timeout=30)
    publish(client.topics.scores, "ann", ranking("ann", 2))
    assert next(fresh) == ranking("ann", 2)


def test_tombstones_and_foreign_records_are_passed_over(client, publish, caplog):
    for message in (None, {"not": "a ranking"}, ranking("ann")):
        publish(client.topics.scores, "ann", message)
    assert list(client.scores(follow=False)) == [ranking("ann")]
    assert "offset 1" in caplog.text


def test_item_stats_and_dead_letters_are_typed(client, publish):
    letter = DeadLetter("not JSON", client.topics.clicks, 0, 4, "{")
    publish(client.topics.dead_letters, "any", letter)
    publish(client.topics.item_stats, "a", {"item": "a", "frequency": 31.4, "class": "high"})
    assert list(client.dead_letters(follow=False)) == [letter]
    assert list(client.item_stats("a", follow=False)) == [ItemStats("a", 31.4, "high")]
