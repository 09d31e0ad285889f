"""`replay --compare` and `--report`, as a user types them."""

import html
import json
import re
from pathlib import Path

import polars as pl
import pytest
from typer.testing import CliRunner

from freshrank import Learner
from freshrank.cli import app
from freshrank.errors import FreshrankError
from tests.simulated_log import simulated_log, simulated_slates

SMALL = """
model = "ftrl"
device = "cpu"
window = "10s"
max_items = 1024
wide.rows = 32768
deep = {embedding_rows = 1024, counter_rows = 32768}
"""


@pytest.fixture(autouse=True)
def _small_models(_no_developer_settings):
    Path("freshrank.toml").write_text(SMALL)


def replay(*arguments):
    return CliRunner().invoke(app, ["replay", *arguments], catch_exceptions=False).stdout


def test_the_terminal_the_json_and_the_page_give_the_same_figures():
    rows = simulated_slates(240, gap_ms=1_000_000)
    rows.with_columns(dislike=1 - pl.col("click")).write_csv("log.csv")
    flags = "log.csv", "--compare", "--baseline", "chance"
    printed, summary = replay(*flags), json.loads(replay(*flags, "--json", "--report", "r.html"))
    page = Path("r.html").read_text("utf-8")

    assert max(map(len, printed.splitlines())) <= 80
    assert " ".join(printed.split()).startswith(" ".join(summary["conclusion"]))
    in_words = " ".join(html.unescape(re.sub("<.*?>", "", page.partition("</h1>")[2])).split())
    assert in_words.startswith(" ".join(summary["conclusion"]))
    expected = sorted(
        (abs(round(own["value"], 4)), round(own["margin"], 4))
        for label in ("click", "dislike")
        for group in summary["comparison"][label]["groups"].values()
        for standing in group["contenders"].values()
        for own in standing.values()
        if own and own["margin"] is not None
    )
    assert len(expected) > 500
    for text in (printed.partition("ftrl on 1,200 rows")[2], page.partition("</section>")[2]):
        pairs = re.findall(r"(\d\.\d{4}) ±(\d\.\d{4})", text)
        assert sorted((float(value), float(margin)) for value, margin in pairs) == expected
        for caveat in ("Judge it on the second half", "all but baseline and popularity know the"):
            assert caveat in " ".join(text.split())


def test_a_warm_model_meets_the_baseline_of_an_event_logs_lists_and_is_kept():
    rows = simulated_slates(200, gap_ms=2_000_000)
    rows[:500].write_csv("earlier.csv")
    shown = rows[500:].group_by("user", "ts", maintain_order=True).agg("truth", items="item")
    clicks = rows[500:].filter(click=1).select("user", "item", pl.col("ts") + 1)
    events = [shown.with_columns(type=pl.lit("slate")), clicks.with_columns(type=pl.lit("click"))]
    pl.concat(events, how="diagonal").write_ndjson("later.jsonl")
    replay("earlier.csv", "--state", "state")
    summary = json.loads(replay("later.jsonl", "--state", "state", "--baseline", "truth", "--json"))

    groups = summary["comparison"]["click"]["groups"]
    assert list(groups["after_first_day"]["contenders"]) == ["ftrl", "nightly", "baseline"]
    ours, theirs = groups["all"]["contenders"].values()
    assert ours["slate_auc"]["value"] == pytest.approx(summary["click"]["slate_auc"])
    assert ours["ndcg"]["value"] == pytest.approx(summary["click"]["ndcg"])
    assert theirs["slate_auc"]["value"] > 0.6
    with Learner.load("state") as learner:
        assert learner.status().learned.impressions == 1000


def test_a_report_alone_has_only_the_chosen_model_and_keeps_names_as_text():
    simulated_log(300).with_columns(**{"context.<i>": 1, "<u>": 2}).write_csv("<b>.csv")
    assert replay("<b>.csv", "--report", "r.html") == replay("<b>.csv")
    page = Path("r.html").read_text("utf-8")
    assert page.count("<polyline") == 3
    assert "Dislikes are left out" in page
    assert "frozen" not in page
    for tag in "biu":
        assert f"&lt;{tag}&gt;" in page
        assert f"<{tag}>" not in page


@pytest.mark.parametrize(("rows", "click"), [(1, 1), (2, 0), (250, 0), (250, 1)])
def test_a_tiny_or_one_class_log_gets_dashes(rows, click):
    simulated_log(rows).with_columns(click=click).write_csv("log.csv")
    printed = replay("log.csv", "--compare", "--report", "r.html")
    assert len(re.findall(r"^popularity +- +- ", printed, re.MULTILINE)) == 7
    page = Path("r.html").read_text("utf-8")
    assert "no stretch has both labels" in page
    assert not re.search(r"\b(nan|inf|None)\b", printed + page)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--report log.csv", "would be overwritten"),
        ("--report link.html", "would be overwritten"),
        ("--report freshrank.toml", "would be overwritten"),
        ("--items items.csv --report ./items.csv", "would be overwritten"),
        ("--predictions out --report ./out", "both outputs"),
        ("--report missing/r.html", "folder that exists"),
        ("--report .", "folder that exists"),
        ("--state state --report state/replays.json", "inside --state"),
        ("--compare --state state", "head start"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_read_or_written(flags, complaint):
    for name in ("log.csv", "items.csv"):
        Path(name).write_text("unreadable")
    Path("link.html").symlink_to("log.csv")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(FreshrankError, match=complaint):
        replay("log.csv", *flags.split())
    assert {path: path.read_bytes() for path in Path().iterdir()} == before
