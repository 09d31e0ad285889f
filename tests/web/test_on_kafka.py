import re
from pathlib import Path

from kafka import KafkaProducer

from tests.simulated_log import simulated_log, totals
from tests.web.calls import call, samples

TOKEN = "a-token-for-this-test"
MANUAL = Path(__file__).parents[2] / "docs" / "http.md"


def test_two_processes_are_ready_and_report_the_same_deployment(deployment):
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
    assert deployment.stop("second") == 0
    assert TOKEN not in deployment.log("first") + deployment.log("second")
    assert "Traceback" not in deployment.log("second")
