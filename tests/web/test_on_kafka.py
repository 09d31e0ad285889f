import re
from functools import partial
from pathlib import Path
from urllib.parse import quote

from kafka import KafkaProducer

from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.control import partition_key, read_control
from freshrank.streams.topics.layout import ensure_topics
from tests.simulated_log import simulated_log, totals
from tests.web.calls import MARKUP, call, samples

TOKEN = "a-token-for-this-test"
MANUAL = Path(__file__).parents[2] / "docs" / "http.md"


def test_two_workers_give_the_same_answers_and_figures_until_one_dies(deployment):
    """One story, since every process costs seconds."""
    deployment.common["http_token"] = TOKEN
    deployment.start("first")
    first = deployment.url("first")
    assert call(first, "/health/live").status == 200
    assert call(first, "/health/ready").status == 503
    deployment.wait_for(lambda: call(first, "/health/ready").status == 200)
    deployment.start("second")
    second = deployment.url("second")
    deployment.wait_for(lambda: call(second, "/health/ready").status == 200)
    assert "standing by" in deployment.log("second")

    log = simulated_log(1500)
    deployment.send(log)
    producer = KafkaProducer(bootstrap_servers=deployment.settings.kafka)
    producer.send(deployment.topics.clicks, b"not JSON").get()
    producer.close()
    status = deployment.wait_until_learned(*totals(log))

    def settled(url):
        found = samples(call(url, "/metrics", token=TOKEN).text)
        done = found.get("freshrank_learned_total.impression") == len(log)
        current = found["freshrank_served_model_version"] >= status.model_version
        return done and current and not found["freshrank_lag_records"] and found

    for url in (first, second):
        found = deployment.wait_for(lambda url=url: settled(url))
        assert found["freshrank_learned_total.click"] == status.learned.clicks
        assert found["freshrank_dead_letters_total"] == 1
        assert found["freshrank_log_loss"] == status.log_loss
        assert 0.7 < found["freshrank_calibration.click"] < 1.4
        assert (
            found["freshrank_users.uniform"] + found["freshrank_users.non_uniform"] == status.users
        )
        assert (
            found["freshrank_items.high"] + found["freshrank_items.low"] == log["item"].n_unique()
        )
        assert found["freshrank_live_partitions"] == 3
        assert found["freshrank_state_bytes"] > 0
        for clock in ("feedback_to_list", "window_to_weights"):
            name = f"freshrank_{clock}_seconds"
            assert 0 < found[f"{name}_sum"] / found[f"{name}_count"] < 60

    exported = set(re.findall(r"TYPE (freshrank_\w+)", call(first, "/metrics", token=TOKEN).text))
    documented = set(re.findall(r"^\| `(freshrank_\w+)", MANUAL.read_text(), re.MULTILINE))
    assert {name for name in exported if not name.endswith("_created")} == documented
    assert call(first, "/metrics").status == 401
    assert call(first, "/demo/click", {"user": "u", "item": "a"}, token=TOKEN).status == 404

    def letters():
        return call(second, "/overview", token=TOKEN).json["overview"]["latest_dead_letters"]

    assert [letter["topic"] for letter in deployment.wait_for(letters)] == [
        deployment.topics.clicks
    ]

    check_answers(deployment, log, first, second)
    assert deployment.stop("first") == 0
    logs = deployment.log("first") + deployment.log("second")
    assert TOKEN not in logs
    assert "Traceback" not in logs


def check_answers(deployment, log, first, second):
    reports = read_control(deployment.settings).partitions
    users = {
        reports[partition_key(partition_of(user, 3))].address: user
        for user in [*map(str, log["user"].unique().sort()), *(f"{MARKUP}{n}" for n in range(20))]
    }
    assert users.keys() == {first, second}
    items = [str(item) for item in log["item"].unique().sort()]

    def rank(url, user):
        question = {"user": user, "items": items, "context": {"tab": "home"}}
        return call(url, "/rank?explain=true", question, token=TOKEN)

    for user in users.values():
        deployment.client.dislike(user, items[0])
        deployment.client.flush()
        deployment.wait_for(lambda user=user: "dropped" in rank(first, user).json)

    def agreed(ask):
        """The trainer may publish a version between the two calls."""
        one, other = ask(first), ask(second)
        assert (one.status, other.status) == (200, 200)
        if one.json.get("model_version") == other.json.get("model_version"):
            assert one.json == other.json
            return one.json
        return None

    for user in users.values():
        ranked = deployment.wait_for(partial(agreed, partial(rank, user=user)))
        assert ranked["dropped"] == [{"item": items[0], "reason": "disliked"}]
        assert len({entry["score"] for entry in ranked["items"]}) > len(items) / 2
        scores = partial(call, path=f"/users/{quote(user, safe='')}/scores", token=TOKEN)
        assert deployment.wait_for(partial(agreed, scores))["user"] == user

    # A request that has been forwarded once, or by another deployment, goes no further.
    own = ensure_topics(deployment.settings).deployment
    for sender, cause in ((own, "moving"), ("other", "another deployment")):
        question, headers = {"user": users[second], "items": []}, {"Freshrank-Forwarded": sender}
        assert cause in call(first, "/rank", question, token=TOKEN, headers=headers).json["error"]

    deployment.kill("second")
    refused = rank(first, users[second])
    assert (refused.status, refused.headers["Retry-After"]) == (503, "1")
    assert f"does not answer at {second}" in refused.json["error"]
    recovered = deployment.wait_for(lambda: rank(first, users[second]).json.get("items"))
    assert {entry["item"] for entry in recovered} == set(items[1:])
