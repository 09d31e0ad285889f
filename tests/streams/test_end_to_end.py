"""From events on the real broker, through the Faust agents, to learned counts and scores."""

import json
import shutil
import time
from typing import get_args

import pytest
from kafka import KafkaProducer

from freshrank.config.models import ModelName
from freshrank.streams.kafka.partitioning import partition_of
from tests.simulated_log import simulated_log, totals


def send_by_command(deployment, log, name="log.csv"):
    log.write_csv(name)
    sent = deployment.command("send", name, "--feedback-delay", "500ms")
    assert sent.returncode == 0, sent.stderr


def now_ms():
    return time.time_ns() // 1_000_000


def test_a_log_is_learned_exactly_once_through_a_kill_and_a_lost_disk(deployment):
    log = simulated_log(6000)
    first, second, third = log[:2000], log[2000:4000], log[4000:]
    deployment.start()
    send_by_command(deployment, first)
    deployment.wait_for(lambda: deployment.status().learned.impressions)
    deployment.send(second)
    deployment.kill()
    for partition in (deployment.folder / "main").glob("partition-[01]"):
        shutil.rmtree(partition)
    deployment.send(third)
    deployment.start()

    status = deployment.wait_until_learned(*totals(log))
    assert not any(status.skipped.values())
    assert (status.users, status.dead_letters) == (80, 0)

    deployment.send(log[:2000])  # the same file, so the same ids
    deployment.wait_for(lambda: sum(deployment.status().skipped.values()) == sum(totals(first)))
    deployment.wait_until_learned(*totals(log))
    assert deployment.stop() == 0


@pytest.mark.parametrize("model", get_args(ModelName))
def test_a_backlog_is_learned_and_the_workers_serve_what_was_learned(deployment, model):
    log = simulated_log(5000)
    deployment.send(log)
    deployment.start(model=model, learned_retrieval=model == "dfn", top_k=60)
    status = deployment.wait_until_learned(*totals(log))
    assert status.log_loss < 0.64

    deployment.client.impression("newcomer", ["i1"])
    ranking = deployment.wait_for_list("newcomer")
    rates = dict(log.select("item", "click").group_by("item").mean().rows())
    by_p_click = sorted(ranking.items, key=lambda scored: -scored.p_click)
    assert ranking.model_version > 1
    assert min(rates[s.item] for s in by_p_click[:5]) > max(rates[s.item] for s in by_p_click[-5:])

    stats = {one.item: one for one in deployment.client.item_stats(follow=False)}
    clicks = dict(log.select("item", "click").group_by("item").sum().rows())
    assert stats.keys() == clicks.keys()
    for item, one in stats.items():
        # A user's first 3 clicks on an item always count; more only as the others' clicks allow.
        sure = log.filter(item=item, click=1).group_by("user").len()["len"].clip(0, 3).sum()
        assert 0.98 * sure <= one.frequency <= clicks[item]
    assert stats[max(clicks, key=clicks.get)].frequency_class == "high"
    assert stats[min(clicks, key=clicks.get)].frequency_class == "low"


def test_feedback_changes_the_list_before_any_window_closes(deployment):
    client = deployment.client
    for number in range(8):
        client.item(f"story-{number}", {"topic": number % 2})
    client.flush()
    deployment.start(window="1h", settle="10m")  # neither can pass during this test

    client.impression("ann", ["story-1", "story-2"])
    assert len(deployment.wait_for_list("ann").items) == 8

    disliked_at = now_ms()
    client.dislike("ann", "story-1", ts=disliked_at)
    after = deployment.wait_for_list("ann", as_of=disliked_at)
    assert {scored.item[-1] for scored in after.items} == set("0234567")

    client.remove_item("story-3")
    client.flush()
    deployment.kill()  # the dislike is still waiting to be merged, and is in no store
    deployment.start(window="1h", settle="10m")
    clicked_at = now_ms()
    client.click("ann", "story-2", ts=clicked_at)
    after = deployment.wait_for_list("ann", as_of=clicked_at)
    assert {scored.item[-1] for scored in after.items} == set("04567")
    assert deployment.status().learned.impressions == 0


def test_bad_records_become_dead_letters_once_and_stop_nothing(deployment, broker):
    topics, home = deployment.topics, partition_of("ann", 3)
    bad = [
        (topics.impressions, home, b"{not json", "JSON is malformed"),
        (topics.impressions, home, b'{"user":"ann"}', "either `item` or"),
        (topics.clicks, home, b'{"user":"ann","item":"a","ts":99999999999999}', "a day or more"),
        (topics.dislikes, home, b"\xff\xfe", "malformed"),
        (topics.users, home, b'{"user":"ann","attributes":[]}', "attributes"),
        (topics.items, 0, b'{"attributes":{}}', "item"),
    ]
    producer, expected = KafkaProducer(bootstrap_servers=broker.address), {}
    for topic, partition, value, reason in bad:
        offset = producer.send(topic, value, b"ann", partition=partition).get().offset
        expected[topic, partition, offset] = reason
    producer.close()
    deployment.client.impression("ann", ["a"])
    deployment.start()
    deployment.wait_until_learned(1)
    assert deployment.stop() == 0
    deployment.start()
    deployment.client.impression("ann", ["b"])

    assert deployment.wait_until_learned(2).dead_letters == len(bad)
    letters = list(deployment.client.dead_letters(follow=False))
    assert sorted((one.topic, one.partition, one.offset) for one in letters) == sorted(expected)
    for one in letters:
        assert expected[one.topic, one.partition, one.offset] in one.reason


def test_the_status_and_scores_commands_print_json_and_text(deployment):
    deployment.client.item("story\x1b[2J", {})
    deployment.client.impression("ann", ["a"], id="i1")
    deployment.client.click("ann", "a", impression="i1")
    deployment.start()
    deployment.wait_until_learned(1, clicks=1)

    status = json.loads(deployment.command("status", "--json").stdout)
    counts = {"impressions": 1, "clicks": 1, "dislikes": 0}
    assert status["learned"] == counts | {"actions": {}, "undos": 0}
    assert status["model_version"] > 1
    assert "1 impressions, 1 clicks, 0 dislikes" in deployment.command("status").stdout
    lines = deployment.command("scores", "--user", "ann", "--json", "--no-follow").stdout
    assert json.loads(lines.splitlines()[-1])["items"][0]["item"] == "story\x1b[2J"
    text = deployment.command("scores", "--no-follow").stdout
    assert "story\\x1b[2J" in text
    assert "\x1b" not in text


def test_a_producers_open_transaction_stops_no_list_and_its_abort_teaches_nothing(deployment):
    client, topics = deployment.client, deployment.topics
    producer = KafkaProducer(
        bootstrap_servers=client.settings.kafka, transactional_id=topics.prefix
    )
    producer.init_transactions()
    producer.begin_transaction()
    for topic in (topics.dislikes, topics.users):
        producer.send(topic, b'{"user":"ann","item":"a"}', b"ann").get()
    client.item("a", {})
    client.impression("ann", ["a"])
    deployment.start()
    assert [scored.item for scored in deployment.wait_for_list("ann").items] == ["a"]
    producer.abort_transaction()
    producer.close()
    deployment.wait_until_learned(1, dislikes=0)
