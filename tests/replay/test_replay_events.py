"""Event logs through `replay` and `send`."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from freshrank.cli import app
from freshrank.core.training.progress import Learned
from freshrank.inputs.files import read_log
from freshrank.replay.run import replay
from freshrank.streams.kafka.reading import read
from tests.driver import small_settings
from tests.simulated_log import as_event_log, simulated_log

EVENTS = """\
event,user,ts,item,items,id,impression,position,context.tab
tap,ann,4000,b,,c1,first,,
view,ann,3000,,b|c,second,,,home
view,ann,1000,,a|b,first,,,home
view,ann,1000,,a|b,first,,,home
tap,ann,90000,c,,,,,
dislike,bob,1900,a,,,,,
view,bob,2000,a,,,,,
tap,bob,2500,never-shown,,,,,
view,bob,91000,,b|c,,,5,
"""
FLAGS = ["--column", "type=event", "--type", "view=impression,tap=click"]


def freshrank(*arguments):
    done = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert done.exit_code == 0, done.output
    return done.stdout


def run(rows, **flags):
    rows.write_csv("log.csv")
    settings = small_settings(model="ftrl", window="10s", **flags)
    return replay(settings, read_log(Path("log.csv")), {}, {})


@pytest.mark.parametrize("delay_s", [0, 10, 30])
def test_a_shuffled_event_log_gives_what_its_flat_log_gives(delay_s):
    rows = simulated_log(500).unique("ts", maintain_order=True)
    flat = run(rows, feedback_delay=f"{delay_s}s")
    events = as_event_log(rows, 1000 * delay_s).sample(fraction=1, shuffle=True, seed=0)
    result, order = run(events), events["id"].drop_nulls().to_numpy()

    np.testing.assert_array_equal(result.labels, rows["click", "dislike"].to_numpy()[order])
    expected = np.column_stack(flat.scores)[order]
    np.testing.assert_allclose(np.column_stack(result.scores), expected, atol=1e-6)
    assert result.learned == flat.learned


def test_labels_come_from_the_join():
    events = pl.read_csv(EVENTS.replace("tap", "click").replace("view", "slate").encode())
    result = run(events.rename({"event": "type"}))
    # ann's first click names the older b; her second is late. bob's dislike outran its impression.
    assert np.argwhere(result.labels).tolist() == [[1, 0], [3, 0], [6, 1]]
    assert result.learned == Learned(impressions=7, clicks=2, dislikes=1)
    assert (result.skipped["duplicate"], result.skipped["no_impression"]) == (2, 1)
    assert result.click.rate == 2 / 7


def test_a_click_on_an_earlier_replays_impression_labels_no_row_of_this_one(tmp_path):
    rows = {"type": ["impression", "click", "impression"], "user": "u", "item": ["a", "a", "b"]}
    events = pl.DataFrame(rows | {"ts": [0, 20_000, 30_000]})
    run(events[:1], state=tmp_path / "state", learned_retrieval=False)
    result = run(events[1:], state=tmp_path / "state", learned_retrieval=False)
    assert result.learned == Learned(impressions=2, clicks=1)
    assert not result.labels.any()


def test_predictions_have_a_line_for_each_shown_item_and_a_resends_is_empty():
    Path("log.csv").write_text(EVENTS)
    outputs = "--json", "--predictions", "out.csv", "--report", "out.html"
    summary = json.loads(freshrank("replay", "log.csv", *FLAGS, "--model", "ftrl", *outputs))
    predicted = pl.read_csv("out.csv")["p_click"].is_not_null()
    assert predicted.to_list() == [True] * 4 + [False] * 2 + [True] * 3
    assert summary["rows"] == 9
    assert summary["comparison"]["click"]["groups"]["all"]["positives"] == 2


def test_send_keeps_slates_ids_and_times_and_derives_the_same_missing_ids_again(deployment):
    Path("log.csv").write_text(EVENTS)
    settings, topics = deployment.settings, deployment.topics
    for _ in range(2):
        said = freshrank(
            "send", "log.csv", *FLAGS, "--kafka", settings.kafka, "--prefix", settings.prefix
        )
    assert "Sent 9 impressions, 3 clicks and 1 dislikes" in said

    def distinct(topic):
        values = {record.value for record in read(settings, topic)}
        return sorted(map(json.loads, values), key=lambda message: message["ts"])

    first, lone, second, offset = distinct(topics.impressions)
    home = {"user": "ann", "position": 0, "context": {"tab": "home"}}
    assert first == home | {"id": "first", "items": ["a", "b"], "ts": 1000}
    assert second == home | {"id": "second", "items": ["b", "c"], "ts": 3000}
    assert lone.pop("id") != offset.pop("id")
    assert lone == {"user": "bob", "item": "a", "ts": 2000}
    assert offset == {"user": "bob", "items": ["b", "c"], "position": 5, "ts": 91000}
    _, named, unnamed = distinct(topics.clicks)
    assert named == {"user": "ann", "item": "b", "ts": 4000, "id": "c1", "impression": "first"}
    assert "impression" not in unnamed
