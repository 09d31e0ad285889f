import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from typer.testing import CliRunner

from freshrank.cli import app
from freshrank.client import Client
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import admin_client
from tests.foreign import create, events_of, produce
from tests.simulated_log import START_MS, simulated_log, totals


def validate(*arguments):
    return CliRunner().invoke(app, ["validate", *map(str, arguments)], catch_exceptions=False)


def report_of(*arguments):
    done = validate("--json", *arguments)
    report = json.loads(done.stdout)
    assert done.exit_code == bool(report["problems"])
    return report


def test_outcomes_in_a_flat_log_are_found_by_their_values_or_their_names():
    log, random = simulated_log(4000), np.random.default_rng(1)
    clicked, chance = log["click"].to_numpy(), random.random(4000)
    log = log.with_columns(
        seconds=clicked * 30 * chance + 5 * random.random(4000),
        saved=clicked * (chance < 0.2),
        dwellMs=chance,
        request=np.arange(4000).astype(str),
        load=chance,
    )
    pl.concat([log, log[:3]]).write_csv("log.csv")

    report = report_of("log.csv")
    assert (report["impressions"], report["duplicates_without_id"]) == (4003, 3)
    found = {leak["name"]: leak["evidence"] for leak in report["leaks"]}
    assert found.keys() == {"seconds", "saved", "dwellMs"}
    assert "AUC" in found["seconds"]
    assert "with a click 100% of the time" in found["saved"]
    assert (report["problems"], report["join_rate"], report["rekeying"]) == ([], None, None)

    used = validate("log.csv", "--context", "seconds", "--sample", 2000)
    assert used.exit_code == 1
    assert "problem      The context field seconds gives the label away" in used.stdout
    assert "sampled      2,0" in used.stdout


def test_an_event_log_is_joined_by_name_or_else_by_time():
    events = [
        {"type": "impression", "item": "a", "ts": 0, "id": "first"},
        {"type": "impression", "item": "a", "ts": 50_000, "id": "second"},
        {"type": "impression", "item": "b", "ts": 51_000},
        {"type": "click", "item": "a", "ts": 90_000, "id": "c", "impression": "first"},
        {"type": "click", "item": "a", "ts": 90_000, "id": "c", "impression": "first"},
        {"type": "click", "item": "a", "ts": 52_000},
        {"type": "click", "item": "b", "ts": 50_900},
        {"type": "dislike", "item": "a", "ts": 60_000, "impression": "lost"},
    ]
    lines = (json.dumps(one | {"user": "ann", "ts": START_MS + one["ts"]}) for one in events)
    Path("log.jsonl").write_text("\n".join(lines))
    report = report_of("log.jsonl")
    assert (report["join_rate"], report["resends"]) == (0.75, 1)
    assert (report["click_delay_ms"]["p50"], report["click_delay_ms"]["p99"]) == (2000, 90_000)
    assert (report["within_window"], report["suggested_window"]) == (pytest.approx(2 / 3), None)


def test_a_file_that_cannot_be_read_is_a_problem_with_its_line():
    Path("log.csv").write_text(f"user,item,ts,click\nann,a,{START_MS},1\nann,b,{START_MS},maybe\n")
    report = report_of("log.csv")
    assert "line 3" in report["bad_reasons"][0]["reason"]
    assert report["problems"] == [report["bad_reasons"][0]["reason"]]
    with pytest.raises(FreshrankError, match="line 3"):
        validate("log.csv")


def write_events(rows):
    frame = pl.DataFrame(rows, ["type", "user", "item", "ts"], orient="row")
    frame.with_columns(pl.col("ts") + START_MS).write_csv("log.csv")


def test_a_click_in_the_second_of_its_showing_joins_that_one_with_no_model_loaded():
    times = 0, 1_800_000
    clicked = [(kind, "ann", "a", ts) for ts in times for kind in ("impression", "click")]
    write_events([*clicked, ("impression", "ann", "b", 5)])
    report = report_of("log.csv")
    assert (report["clicks"], report["join_rate"], report["click_delay_ms"]["p99"]) == (2, 1, 0)

    command = sys.executable, "-X", "importtime", "-m", "freshrank", "validate", "log.csv"
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "Nothing stands in the way" in done.stdout and " torch\n" not in done.stderr


def test_feedback_that_spells_its_item_otherwise_is_shown_beside_its_impression():
    write_events([("impression", "7", "A101", 0), ("click", "7", "a101.0", 3000)])
    (problem,) = report_of("log.csv")["problems"]
    assert problem.startswith("log.csv: Only 0.0% of the feedback")
    assert "item 'a101.0', and an impression '7' and 'A101'" in problem


def test_a_log_needs_negatives_and_a_view_of_the_clicked_page_is_not_one():
    shown = [("impression", f"u{n}", "a", 1000 * n) for n in range(30)]
    clicks = [("click", user, item, ts + 4000) for _, user, item, ts in shown]
    write_events(shown + clicks)
    assert "no negatives" in report_of("log.csv")["problems"][0]
    write_events(shown + clicks + [("impression", *click[1:3], click[3] + 300) for click in clicks])
    (problem,) = report_of("log.csv")["problems"]
    assert problem.startswith("100% of the clicks are followed at once by an impression")


def test_attribute_files_are_held_against_the_log():
    rows = [(f"u{n % 5}", 100 + n, START_MS + n, n % 2) for n in range(40)]
    pl.DataFrame(rows, ["user", "item", "ts", "click"], orient="row").write_csv("log.csv")
    Path("users.csv").write_text("user,name\nu0,Kim Lee\nu1,Ann Park\n")
    files = "log.csv", "--items", "items.csv", "--users", "users.csv"

    def problems(row):
        Path("items.csv").write_text("item,tags\n" + "\n".join(map(row.format, range(100, 140))))
        return (report := report_of(*files))["problems"], report["items_with_attributes"]

    assert problems("{0},a|t{0}") == ([], 1)
    assert "100.0% of shown items and 40.0% of users" in validate(*files).stdout
    (unmatched,), share = problems("000{0},a")
    assert share == 0 and unmatched.startswith("items.csv: Only 0.0% of the shown items")
    assert "'100' has none, and '000100' has" in unmatched
    (listed,), _ = problems('{0},"a,t{0}"')
    assert listed.startswith("items.csv: ") and "`tags ~ [^,]+`" in listed
    assert "Nothing stands" not in validate(*files).stdout
    assert problems("{0},") == ([], 0)
    assert "items.csv: It lists items, but none has an attribute" in validate(*files).stdout
    Path("items.csv").write_text(
        "item,kind,removed\n" + "".join(f"{n},a,{n > 105}\n" for n in range(100, 140))
    )
    assert [report_of(*files)[key] for key in ("items_with_attributes", "problems")] == [1, []]
    Path("items.csv").write_text("item,removed\n100,true\n101,true")
    assert report_of(*files)["problems"][0].startswith("items.csv: All 2 items are removed")


def test_a_dump_that_ends_with_every_item_removed_is_a_problem():
    Path("freshrank.toml").write_text(
        '[sources]\npreset = "metarank"\ntopic = "t"\n[sources.items]\nremoved = { is = "!= Live" }'
    )
    records = [{"event": "ranking", "id": "r", "items": [{"id": "a"}, {"id": "b"}]}]
    records += [{"event": "item", "item": item, "is": "live"} for item in "ab"]
    lines = (json.dumps(one | {"timestamp": START_MS + n}) for n, one in enumerate(records))
    Path("dump").write_text("\n".join(lines))
    assert report_of("dump")["problems"][0].startswith("dump: All 2 items are removed")


def test_ids_times_and_features_that_cannot_be_meant_are_not_passed():
    def written(**columns):
        n = pl.int_range(200)
        usual = {"user": n % 9, "item": n % 4, "ts": START_MS + 1000 * n}
        pl.select(**usual | columns).write_ndjson("log.jsonl")
        assert "Nothing stands" not in validate("log.jsonl").stdout
        return report_of("log.jsonl")

    n = pl.int_range(200)
    flat = {"click": n % 5 == 0}
    (nameless,) = written(item=pl.when(n < 20).then(pl.lit("undefined")).otherwise(n), **flat)[
        "problems"
    ]
    assert nameless.startswith("log.jsonl: 10.0% of the events") and "one item" in nameless
    (quoted,) = written(features=pl.struct(score=(n / 7).cast(pl.String)), **flat)["problems"]
    assert quoted.startswith("log.jsonl: The shown items' feature 'score'")
    report = written(ts=46025 + n // 10, dislikes=0, **flat)
    assert "within a second" in report["advice"][0] and report["unused_columns"] == ["dislikes"]
    kind = pl.when(n == 36).then(pl.lit("click")).otherwise(pl.lit("impression"))
    (resent,) = written(type=kind, id=n % 9)["problems"]
    assert resent.startswith("log.jsonl: 81.5% of the events are skipped as resends")


@pytest.fixture
def settings(broker, prefix, monkeypatch):
    monkeypatch.setenv("FRESHRANK_KAFKA", broker.address)
    monkeypatch.setenv("FRESHRANK_PREFIX", prefix)
    return load_settings(partitions=3)


def test_a_mixed_topic_is_sampled_without_a_trace(settings, prefix):
    log, topic = simulated_log(3000), f"{prefix}.events"
    Path("freshrank.toml").write_text(
        f'[sources]\npreset = "metarank"\ntopic = "{topic}"\n[sources.clicks]\nid = "uuid"'
    )
    create(settings, {topic: 2})
    records = []
    for section, event in events_of(log, feedback_delay_ms=0):
        value = {"user": event["user"], "timestamp": str(event["ts"])}
        if section == "impressions":
            value |= {"event": "ranking", "items": [{"id": event["item"]}], "id": event["ts"]}
        else:
            value |= {"event": "interaction", "type": section[:-1], "item": event["item"]}
            value |= {"timestamp": event["ts"] + 20_000, "ranking": event["ts"]}
        records.append((topic, value["user"], value))
    extras = [b"{", b"{", {"event": "interaction", "type": "cart"}, {"event": "user"}]
    produce(settings.kafka, records + [(topic, "ann", value) for value in extras])

    report = report_of()
    assert (report["impressions"], report["clicks"], report["dislikes"]) == totals(log)
    assert (report["join_rate"], report["unmapped"]) == (1, 1)
    assert (report["click_delay_ms"]["p95"], report["suggested_window"]) == (20_000, "30s")
    assert [bad["count"] for bad in report["bad_reasons"]] == [2, 1]
    (problem,) = report["problems"]
    assert "sources.clicks.id" in problem

    text = validate("--sample", 1000).stdout
    assert "sampled      1,00" in text
    assert "100.0% of the feedback" in text
    assert 'suggested: window = "30s"' in text
    assert "(sources.users.user) (first: " in text
    with admin_client(settings) as admin:
        assert [name for name in admin.list_topics() if name.startswith(prefix)] == [topic]
        assert prefix not in str(admin.list_groups())


def test_native_topics_show_misplaced_records_and_feedback_that_joins_nothing(settings):
    with Client(settings) as client:
        client.impression("ann", ["a", "b"])
        client.click("ann", "a")
        for item in "ab":
            client.remove_item(item)
    text = validate().stdout
    assert "re-keying    not needed" in text and "problem      All 2 items are removed" in text

    strays = [(client.topics.clicks, None, {"user": f"u{n}", "item": "a"}) for n in range(49)]
    produce(settings.kafka, [*strays, (client.topics.items, "a", {})])
    report = report_of()
    assert "records are not in their user's partition" in report["rekeying"][0]
    assert report["bad_reasons"][0]["first"].startswith(client.topics.items)
    assert report["problems"][-1].startswith("Only 2.0% of the feedback meets an impression.")


def test_attributes_count_from_the_whole_of_their_topics_however_small_the_sample(settings):
    with Client(settings) as client:
        for n in range(1500):
            client.item(n, {"kind": "a"})
        client.user("U0", {"age": 3})
        for n in range(10):
            client.impression(f"u{n}", [n, 5000 + n % 2 * -4000], context={"seen": "a,b,c"})
            client.click(f"u{n}", n)
    report = report_of("--sample", 10)
    assert report["records"] < 1000
    assert (report["items_with_attributes"], report["users_with_attributes"]) == (0.75, 0)
    listed, unmatched = report["problems"]
    assert "context field 'seen'" in listed and "'u0' has none, and 'U0' has" in unmatched


def test_declared_kinds_are_counted_and_joined_in_files_and_on_topics(broker, prefix):
    Path("freshrank.toml").write_text(
        "[feedback.like]\n[feedback.share]\n[feedback.watch_ms]\nvalue = true"
    )
    seen = {"user": "ann", "item": "a", "id": 1}
    actions = [
        seen | {"type": "click", "ts": 1},
        seen | {"type": "like", "ts": 2},
        seen | {"type": "watch_ms", "ts": 3, "value": 70},
        seen | {"type": "like", "ts": 4, "undo": True},
        seen | {"type": "like", "ts": 5, "item": "never shown", "id": 2},
    ]
    rows = [seen | {"type": "impression", "ts": 0}, *actions]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with Client(load_settings(kafka=broker.address, prefix=prefix, partitions=1)) as client:
        client.impression("ann", "a", ts=0)
        produce(broker.address, [(client.topics.actions, "ann", one) for one in actions])
    for report in report_of("log.jsonl"), report_of("--kafka", broker.address, "--prefix", prefix):
        assert report["actions"] == {"like": 2, "share": 0, "watch_ms": 1}
        assert [report[key] for key in ("clicks", "undos", "resends")] == [1, 1, 0]
        assert report["join_rate"] == 0.75
        assert report["advice"] == ["The kind share is declared, but there is none of it."]

    Path("flat.csv").write_text(
        "user,item,ts,click,like,share,watch_ms\nann,a,0,1,1,0,70\nann,b,1,0,1,0,0"
    )
    assert "2 impressions, 1 clicks, 2 like, 1 watch_ms" in validate("flat.csv").stdout
