"""Declared kinds of feedback through `replay` and `send`, as a user types them."""

import json
import re
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics
from typer.testing import CliRunner

from freshrank.cli import app
from freshrank.streams.kafka.reading import read
from tests.simulated_log import simulated_log, with_actions

SETTINGS = """
model = "ftrl"
device = "cpu"
window = "10s"
max_items = 1024
wide.rows = 32768
deep = {embedding_rows = 1024, counter_rows = 32768}

[feedback.like]
[feedback.watch_ms]
value = true

[objective]
like = 4
watch_ms = 0.001
"""
LOG = with_actions(simulated_log(1500, items=12))
EVENTS = """\
type,user,ts,item,value,undo
impression,ann,0,a,,
impression,ann,0,b,,
like,ann,1000,a,,
watch_ms,ann,2000,a,100.5,
watch_ms,ann,60000,a,200,
like,ann,3000,b,,
like,ann,61000,b,,true
dislike,ann,4000,b,,
dislike,ann,5000,b,,true
click,ann,6000,a,,
"""


@pytest.fixture(autouse=True)
def _kinds(_no_developer_settings):
    Path("freshrank.toml").write_text(SETTINGS)
    LOG.write_csv("log.csv")
    Path("events.csv").write_text(EVENTS)


def freshrank(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_each_heads_figures_are_those_of_its_predictions():
    summary = json.loads(freshrank("replay", "log.csv", "--json", "--predictions", "out.csv"))
    out, (like, watch) = pl.read_csv("out.csv"), summary["feedback"].values()
    assert out.columns == ["p_click", "p_dislike", "score", "p_like", "mean_watch_ms"]
    np.testing.assert_allclose(out["score"], 4 * out["p_like"] + 0.001 * out["mean_watch_ms"])

    likes, watched = (LOG["like"], out["p_like"]), (LOG["watch_ms"], out["mean_watch_ms"])
    assert like["auc"] == pytest.approx(metrics.roc_auc_score(*likes))
    assert like["log_loss"] == pytest.approx(metrics.log_loss(*likes))
    assert watch == pytest.approx(
        {
            "mean": LOG["watch_ms"].mean(),
            "mean_predicted": out["mean_watch_ms"].mean(),
            "rmse": metrics.root_mean_squared_error(*watched),
            "mae": metrics.mean_absolute_error(*watched),
            "r2": metrics.r2_score(*watched),
        }
    )
    assert like["auc"] > 0.7 and watch["r2"] > 0.05

    printed = freshrank("replay", "log.csv")
    assert re.search(rf"like .* {like['auc']:.4f} ", printed)
    assert re.search(rf"watch_ms +{watch['mean']:.6g} +{watch['mean_predicted']:.6g} ", printed)


def test_an_event_logs_labels_add_up_and_lose_what_was_undone():
    summary = json.loads(freshrank("replay", "events.csv", "--json"))
    rates = [summary["click"], summary["dislike"], summary["feedback"]["like"]]
    assert [figures["rate"] for figures in rates] == [0.5, 0, 0.5]
    assert summary["feedback"]["watch_ms"]["mean"] == 300.5 / 2
    assert summary["learned"]["undos"] == 2


@pytest.mark.parametrize("delay", ["5s", "15s"])
def test_every_contender_is_compared_on_every_declared_kind(delay):
    flags = "--feedback-delay", delay, "--compare", "--report", "r.html"
    summary = json.loads(freshrank("replay", "log.csv", *flags, "--json"))
    like, watch = (own["groups"] for own in summary["comparison"]["feedback"].values())
    assert like["all"]["positives"] == LOG["like"].sum()
    assert watch["all"]["mean"] == pytest.approx(LOG["watch_ms"].mean())
    chosen = watch["all"]["contenders"]["ftrl"]
    assert chosen["rmse"]["value"] == pytest.approx(summary["feedback"]["watch_ms"]["rmse"])
    assert 0 < chosen["rmse"]["margin"] < 0.2 * chosen["rmse"]["value"]

    later = watch["second_half"]
    assert len(later["contenders"]) == 6
    for name, standing in later["contenders"].items():
        assert like["second_half"]["contenders"][name]["auc"]["value"] > 0.7, name
        assert standing["mean_predicted"]["value"] == pytest.approx(later["mean"], rel=0.25), name
        assert standing["rmse"]["value"] < LOG["watch_ms"][750:].std(), name

    page = Path("r.html").read_text("utf-8")
    assert re.findall("<h2>(.*)</h2>", page)[2:-1] == ["Clicks", "like", "watch_ms"]
    assert f"{chosen['rmse']['value']:.0f} ±{chosen['rmse']['margin']:.0f}" in page
    assert page.count("<polyline") == 3 * 3 * 6


def test_send_puts_declared_kinds_and_undos_on_the_actions_topic(deployment):
    settings, topics = deployment.settings, deployment.topics
    LOG[:50].write_csv("log.csv")
    for log in ("log.csv", "events.csv"):
        said = freshrank("send", log, "--kafka", settings.kafka, "--prefix", settings.prefix)
    assert "2 like, 2 watch_ms, 2 undo" in said

    def sent(topic):
        return [json.loads(record.value) for record in read(settings, topic)]

    actions, shown = sent(topics.actions), {one["id"]: one for one in sent(topics.impressions)}
    assert len({one["id"] for one in actions}) == len(actions)
    own = [one for one in actions if one["user"] == "ann"]
    assert [(one["type"], one.get("value"), one.get("undo", False)) for one in own] == [
        ("like", None, False),
        ("watch_ms", 100.5, False),
        ("like", None, False),
        ("dislike", None, True),
        ("watch_ms", 200, False),
        ("like", None, True),
    ]
    flat = [one for one in actions if one not in own]
    assert sum(one.get("value", 0) for one in flat) == LOG["watch_ms"][:50].sum()
    assert sum(one["type"] == "like" for one in flat) == LOG["like"][:50].sum()
    assert all(shown[one["impression"]]["item"] == one["item"] for one in flat)
