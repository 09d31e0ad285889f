import json
import re
import subprocess
import sys

import polars as pl
import pytest

from freshrank.core.training.progress import Learned
from freshrank.kernels.quality import measure
from freshrank.streams.kafka.admin import admin_client
from tests.simulated_log import simulated_log, totals


def freshrank(*arguments):
    command = [sys.executable, "-m", "freshrank", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def test_replay_writes_predictions_in_the_order_of_a_shuffled_log():
    log = simulated_log(3000).sample(fraction=1, shuffle=True, seed=1).with_columns(dwell=1)
    log.write_csv("log.csv")
    done = freshrank("replay", "log.csv", "--model", "ftrl", "--json", "--predictions", "out.csv")

    summary, predictions = json.loads(done.stdout), pl.read_csv("out.csv")
    assert Learned(**summary["learned"]) == Learned(*totals(log))
    assert predictions.columns == ["p_click", "p_dislike", "score"]
    again = measure(log["click"].to_numpy(), predictions["p_click"].to_numpy())
    assert summary["click"]["auc"] == pytest.approx(again.auc)
    assert again.auc > 0.7
    assert "Unused columns: dwell" in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["replay", "missing.csv"], "missing.csv"),
        (["replay", "log.csv", "--window", "10"], "not a duration"),
        (["replay", "log.csv", "--model", "gbdt"], "'ftrl'"),
        (["replay", "log.csv", "--predictions", "log.csv"], "would be overwritten"),
        (["replay", "log.csv", "--predictions", "no/out.csv"], "folder that exists"),
        (["send", "log.csv", "--speed", "0"], "--speed must be above 0"),
        (["run"], "--state"),
    ],
)
def test_a_mistake_gets_a_message_and_no_traceback(arguments, complaint):
    simulated_log(10).write_csv("log.csv")
    done = freshrank(*arguments)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert "Traceback" not in done.stderr


def demo_rates(done):
    assert done.returncode == 0, done.stderr
    assert "simulated" in done.stdout
    item = re.search(r"dislikes (\S+):", done.stdout)[1]
    assert done.stdout.count(item) == 2  # in that sentence, and in the list before
    return [tuple(map(float, pair)) for pair in re.findall(r"([\d.]+)% #* +([\d.]+)%", done.stdout)]


def test_in_the_demo_clicks_rise_and_dislikes_fall():
    (first_clicks, first_dislikes), *_, (clicks, dislikes) = demo_rates(freshrank("demo"))
    assert clicks > 1.4 * first_clicks
    assert dislikes < first_dislikes / 2


def test_the_demo_on_kafka_leaves_real_topics_alone_and_tidies_up(deployment):
    deployment.client.impression("real-user", ["a"])
    deployment.start()
    deployment.wait_until_learned(1)
    done = deployment.command("demo", "--kafka", deployment.settings.kafka, "--rounds", 3)

    assert len(demo_rates(done)) == 3
    deployment.wait_until_learned(1)
    with admin_client(deployment.settings) as admin:
        deployment.wait_for(lambda: not any(t.startswith("demo-") for t in admin.list_topics()))
