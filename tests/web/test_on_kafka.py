import re
from contextlib import closing
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote

from kafka import KafkaProducer

from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.control import partition_key, read_control
from freshrank.streams.topics.layout import ensure_topics
from tests.simulated_log import simulated_log, totals
from tests.web.calls import MARKUP, call, samples

TOKEN = "a-token-for-this-test"
MANUAL = Path(__file__).parents[2] / "docs" / "http.md"
SERVING = MANUAL.with_name("serving.md").read_text()


def test_two_workers_give_the_same_answers_and_figures_until_one_dies(deployment, monkeypatch):
    """One story, since every process costs seconds."""
    deployment.common["http_token"] = TOKEN
    Path("freshrank.toml").write_text(*re.findall(r"```toml\n(.*?)```", SERVING, re.DOTALL))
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
    exported.add("freshrank_served_calibration")  # the log did not show freshrank's lists
    assert {name for name in exported if not name.endswith("_created")} == documented
    assert call(first, "/metrics").status == 401
    assert call(first, "/demo/click", {"user": "u", "item": "a"}, token=TOKEN).status == 404

    def letters():
        return call(second, "/overview", token=TOKEN).json["overview"]["latest_dead_letters"]

    assert [letter["topic"] for letter in deployment.wait_for(letters)] == [
        deployment.topics.clicks
    ]

    for name in "kafka", "prefix", "http_token":
        monkeypatch.setenv(f"FRESHRANK_{name.upper()}", deployment.common[name])
    manual = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", SERVING, re.DOTALL)), manual)
    manual |= {"URL": first, "TIMEOUT_S": 60}
    with manual["client"], closing(manual["consumer"]):
        users = users_by_owner(deployment, log)
        assert users.keys() == {first, second}
        check_the_manual(deployment, SimpleNamespace(**manual), users)
        check_answers(deployment, log, users, first, second)
        assert deployment.stop("first") == 0
        for user in users[first], "stranger":  # now from the cache
            assert manual["page"](user) == manual["cached"](user)[:10] != []
    logs = deployment.log("first") + deployment.log("second")
    assert TOKEN not in logs
    assert "Traceback" not in logs


def users_by_owner(deployment, log):
    reports = read_control(deployment.settings).partitions
    return {
        reports[partition_key(partition_of(user, 3))].address: user
        for user in [*map(str, log["user"].unique().sort()), *(f"{MARKUP}{n}" for n in range(20))]
    }


def check_the_manual(deployment, manual, users):
    """Each user is asked about at the first worker, so one user's requests are forwarded."""
    for number in range(24):
        stock = {"stock": int(number < 22), "shelf": f"s{number % 2}", "author": f"a{number // 3}"}
        deployment.client.item(f"sku/{number}", stock)
    deployment.client.flush()
    for url in users:  # each answers by itself, or it would refuse a forwarded request
        headers = {"Freshrank-Forwarded": ensure_topics(deployment.settings).deployment}
        similar = partial(call, url, "/items/sku%2F23/similar", token=TOKEN, headers=headers)
        deployment.wait_for(lambda similar=similar: similar().json["items"])
    same_shelf = {f"sku/{number}" for number in range(0, 22, 2)}
    assert len(set(manual.like_this("sku/0")) & same_shelf) >= 4

    for user in users.values():
        related = manual.like_this_for(user, "sku/0")
        assert len(related) == 6 and set(related) <= {f"sku/{n}" for n in range(1, 22)}
        pages = list(manual.pages(user))
        served = [item for page in pages for item in page]
        assert len(served) == len(set(served)) > 50 and list(map(len, pages[:4])) == [10] * 4
        for url in users:
            refused = call(url, "/recommend", {"user": user, "surface": "rail"}, token=TOKEN)
            assert (refused.status, "shop, related" in refused.json["error"]) == (400, True)

        manual.client.click(user, pages[0][0], impression=manual.show(user, pages[0]))
        manual.client.flush()
        key = deployment.topics.scores, user
        deployment.wait_for(
            lambda key=key, clicked=pages[0][0]: (
                manual.follow() or clicked not in manual.cache.get(key, [clicked])
            )
        )
    deployment.wait_for(lambda: manual.follow() or manual.cached("stranger"))


def check_answers(deployment, log, users, first, second):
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
