"""One description reads a topic and a dump of it, to the same events."""

import json
from pathlib import Path

import hypothesis
import msgspec
import polars as pl
import pytest
from hypothesis import strategies as st

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import passes, read_files, read_log
from freshrank.inputs.send import send_log
from freshrank.inputs.topics.translation import Translator
from freshrank.messages import Action, Candidate, Feedback, Impression, ItemUpdate
from freshrank.streams.kafka.names import Topics
from tests.foreign import record

T = 1_767_225_600_000
KINDS = {"like": {}, "watch_ms": {"value": True}}


def live(settings, values, **more):
    records = [record(value, **more) for value in values]
    return Translator(settings, Topics.under("")).translate(records, T + 10**9)


class Sent(list):
    """Stands in for the client, and keeps what `send` gives it."""

    def __init__(self, settings, path):
        self.settings = settings.model_copy(update={"feedback_delay": 0})
        send_log(self, *read_files(path, None, None, settings))

    def send(self, topic, message):
        self.append(message)

    def item(self, item, attributes):
        self.append(ItemUpdate(item, attributes or None))

    def remove_item(self, item):
        self.append(ItemUpdate(item, removed=True))

    def flush(self):
        pass


def comparable(messages):
    """In one order, and with what an impression shows in place of any id that was made up."""
    shown = {one.id: f"{one.user} at {one.ts}" for one in messages if isinstance(one, Impression)}
    rows = [msgspec.to_builtins(one) | {"is": type(one).__name__} for one in messages]
    for row in rows:
        if not row.get("id", "").startswith("own"):
            row.pop("id", None)
        if "impression" in row:
            row["impression"] = shown.get(row["impression"], row["impression"])
    return sorted(json.dumps(row, sort_keys=True) for row in rows)


def put(target, path, value):
    *above, last = path.split(".")
    for name in above:
        target = target.setdefault(name, {})
    target[last] = value


TIMES = {
    "ms": lambda ts: ts,
    "s": lambda ts: ts / 1000,
    "us": lambda ts: str(ts * 1000),
    "iso": lambda ts: f"2026-01-01T01:00:{(ts - T) / 1000:06.3f}+01:00",
}
IDS = st.sampled_from([7, "7", "007", "zoë", "a b", 2**70])


@st.composite
def feeds(draw):
    """A mapping, records in its shape, and the messages that they mean."""
    paths = {
        name: draw(st.sampled_from([f"the_{name}", f"meta.{name}", f"a.b.{name}"]))
        for name in ("verb", "who", "at", "story", "cards", "stars", "page", "state", "uid")
    }
    unit, has_ids, is_said = (
        draw(st.sampled_from([*TIMES])),
        draw(st.booleans()),
        draw(st.booleans()),
    )
    least, verb = draw(st.integers(2, 5)), paths["verb"]
    feedback = {"item": paths["story"]}
    sources = {
        "topic": "events",
        "user": [paths["who"], "guest"],
        "ts": paths["at"],
        "ts_unit": unit if is_said and unit != "iso" else None,
        "id": paths["uid"],
        "impressions": {
            "when": {verb: ["view", "pick"]},
            "items": paths["cards"] + "[].id",
            "features": {"score": paths["cards"] + "[].score"},
            "context": {"page": paths["page"]},
        },
        "clicks": feedback
        | {"when": [{verb: "pick"}, {verb: "rate", paths["stars"]: f">= {least}"}]},
        "dislikes": feedback | {"when": {verb: "hide"}, "undo": {verb: "unhide"}},
        "feedback": {"watch_ms": feedback | {"when": {verb: "play"}, "value": paths["stars"]}},
        "items": feedback | {"when": {verb: "list"}, "attributes": paths["page"]},
    }
    sources["items"]["removed"] = {paths["state"]: "!= live"}
    verbs = st.sampled_from(
        ["view", "pick", "rate", "hide", "unhide", "play", "list", "login", "bad"]
    )
    records, meant = [], []
    for n, did in enumerate(["view", *draw(st.lists(verbs, max_size=12))]):
        user, item, stars, ts = draw(IDS), draw(IDS), draw(st.integers(1, 10)) / 2, T + 250 * n
        page, state = (
            draw(st.sampled_from(["a|b", 3, 0.5, ["x", "y"]])),
            draw(st.sampled_from(["live", "sold"])),
        )
        item, own_id = f"new{n}" if did == "list" else item, f"own{n}" if has_ids else None
        values = {"verb": did, "who": user, "at": TIMES[unit](ts), "story": item, "uid": own_id}
        values |= {"stars": draw(st.sampled_from([stars, str(stars)])), "state": state}
        values |= {"cards": [{"id": "top", "score": n}, {"id": item}], "page": page}
        values |= {"page": {"kind": page}} if did == "list" else {}
        values |= {"verb": "view", "at": "never"} if did == "bad" else {}
        records.append({"position": {"x": 1}, "junk": [{"deep": [None]}]})
        for name, value in values.items():
            put(records[-1], "guest" if name == "who" and n % 3 == 2 else paths[name], value)
        user, item, name = str(user), str(item), own_id or f"made{n}"
        slate = [Candidate("top", {"score": n}), item]
        shown = Impression(user, slate, position=0, ts=ts, id=name, context={"page": page})
        meant += {
            "view": [shown],
            "pick": [shown, Feedback(user, item, ts, own_id, name)],
            "rate": [Feedback(user, item, ts, own_id)] * (stars >= least),
            "hide": [Feedback(user, item, ts, own_id)],
            "unhide": [Action("dislike", user, item, undo=True, ts=ts, id=own_id)],
            "play": [Action("watch_ms", user, item, stars, ts=ts, id=own_id)],
            "list": [
                ItemUpdate(item, {"kind": page})
                if state == "live"
                else ItemUpdate(item, removed=True)
            ],
        }.get(did, [])
    return sources, records, meant, draw(st.sampled_from(["values", "kcat", "rpk"]))


def dumped(value, form, offset=0, topic="events", key=None):
    place = {"topic": topic, "partition": 0, "offset": offset, "key": key}
    text = value and json.dumps(value)
    forms = {
        "kcat": {"ts": T + 10**8, "payload": text},
        "rpk": {"timestamp": T + 10**8, "value": text},
    }
    return json.dumps(place | forms[form] if form in forms else value) + "\n"


def test_generated_records_give_the_same_events_from_a_file_and_from_a_topic(monkeypatch):
    monkeypatch.setattr(passes, "_MOST_BAD", 1)

    @hypothesis.settings(max_examples=40, deadline=None, derandomize=True)
    @hypothesis.given(feeds())
    def check(feed):
        sources, records, meant, form = feed
        settings = load_settings(sources=sources, feedback=KINDS)
        outcomes = live(settings, records)
        Path("dump").write_text("".join(dumped(one, form, n) for n, one in enumerate(records)))
        from_topic = [one.message for outcome in outcomes for one in outcome.messages]
        assert comparable(from_topic) == comparable(Sent(settings, "dump")) == comparable(meant)
        log, letters = read_log("dump", settings), [str(x.error) for x in outcomes if x.error]
        assert [x.fault.reason() for x in log.bad.values() for _ in range(x.count)] == letters
        assert log.unmapped == sum(not (one.messages or one.error) for one in outcomes)

    check()


def test_a_description_under_log_reads_a_topic_too():
    log = {"columns": {"user": "who.id", "click": "stars>=4", "context.tab": "page"}}
    settings = load_settings(log=log, sources={"topic": "events"})
    rows = [
        {"who": {"id": 1}, "item": "a", "ts": T + n, "stars": n, "page": "home"} for n in (3, 4)
    ]
    pl.json_normalize(rows).write_csv("log.csv")
    from_topic = [one.message for outcome in live(settings, rows) for one in outcome.messages]
    assert [type(one) for one in from_topic] == [Impression, Impression, Feedback]
    assert comparable(from_topic) == comparable(Sent(settings, "log.csv"))


SEVERAL = {
    "impressions": {"topic": "views", "items": "cards[].id"},
    "clicks": {"topic": "taps", "item": "story", "when": {"did": "open"}},
    "items": {"topic": "stock", "item": "@key", "attributes": {"kind": "kind"}},
}
VIEW = {"user": "ann", "ts": T, "cards": [{"id": "a"}]}
TAP = {"user": "ann", "ts": T + 1, "story": "a", "did": "open"}


def test_a_dump_of_several_topics_is_told_apart_or_refused():
    Path("values").write_text("".join(dumped(x, "values") for x in (VIEW, TAP, TAP | {"did": "x"})))
    log = read_log("values", load_settings(sources=SEVERAL))
    assert (log.counts, log.unmapped) == ((1, 1, 0), 1)
    assert "is read as [sources] describes" in log.notes[0]

    alike = load_settings(
        sources=SEVERAL | {x: {"topic": x, "item": "story"} for x in ("clicks", "dislikes")}
    )
    with pytest.raises(
        FreshrankError, match=r"line 2: this could be a record of clicks or dis.*kcat"
    ):
        read_log("values", alike)
    records = [(VIEW, "views", None), (TAP, "dislikes", None), ({"kind": "x"}, "stock", '{"id":7}')]
    Path("whole").write_text("".join(dumped(x, "kcat", 0, topic, key) for x, topic, key in records))
    log, items, _ = read_files("whole", None, None, alike)
    assert (log.counts, items) == ((1, 0, 1), {"7": {"kind": "x"}})


def test_a_plain_log_is_still_read_beside_sources_and_a_dump_skips_its_few_bad_records():
    settings = load_settings(sources=SEVERAL)
    Path("plain").write_text(f"user,item,ts,click\nann,a,{T},1\n")
    assert read_log("plain", settings).counts == (1, 1, 0)
    Path("dump").write_text(dumped(VIEW, "values") * 200 + "{oops\n")
    log = read_log("dump", settings)
    assert (log.counts.shown, [one.origin for one in log.bad.values()]) == (200, [201])
    Path("dump").write_text(dumped(VIEW, "values") * 20 + "{oops\n")
    with pytest.raises(FreshrankError, match="dump, line 21: cannot read"):
        read_log("dump", settings)


def updates(section, *values, key=None):
    settings = load_settings(sources={"items": {"topic": "events", **section}})
    return [
        x.error or x.messages[0].message
        for x in live(settings, values, key=key)
        if x.error or x.messages
    ]


GONE = ItemUpdate("102", removed=True)


@pytest.mark.parametrize(
    "key",
    [b'{"id":102}', b'{"schema":{},"payload":{"id":102}}', b'"102"', b"102", (102).to_bytes(8)],
)
def test_a_delete_through_kafka_connect_removes_its_item(key):
    row = {"id": 102, "kind": "book"}
    changes = {"after": row, "op": "c"}, {"before": row, "after": None, "op": "d"}, None
    own = {"item": ["after.id", "before.id"], "attributes": "after"}
    for section in (own, {"preset": "debezium"}):
        assert updates(section, *changes, key=key) == [ItemUpdate("102", row), GONE, GONE]


@pytest.mark.parametrize(("no", "yes"), [("false", "true"), (0, 1), (None, True), ("N", "Y")])
def test_a_flag_removes_an_item_however_it_is_spelled(no, yes):
    rows = ({"item": 102, "gone": flag} for flag in (no, yes, "perhaps"))
    kept, removed, letter = updates({"removed": "gone"}, *rows)
    assert (kept, removed) == (ItemUpdate("102"), GONE)
    assert "gone is 'perhaps'" in str(letter)


@pytest.mark.parametrize(
    "section",
    [{"when": {"status": "live"}}, {"removed": {"status": "!= live"}}, {"when": {"stock": "> 0"}}],
)
def test_an_item_goes_when_its_status_changes_or_its_tombstone_comes(section):
    rows = {"item": 102, "status": "live", "stock": 3}, {"item": 102, "status": "sold", "stock": 0}
    assert updates(section, *rows, None, key=b"102") == [ItemUpdate("102"), GONE, GONE]
    assert updates({"when": {"type": "listed"}}, {"item": 102, "type": "viewed"}) == []


def test_what_a_mapping_never_finds_is_named_until_it_is_found():
    impressions = {"when": {"did": ["view", "veiw"]}, "items": "cards[].id"}
    impressions["context"] = {"tab": "pgae", "scores": "cards[].score", "tags": "tags"}
    settings = load_settings(sources={"topic": "events", "impressions": impressions})
    translator = Translator(settings, Topics.under(""))
    view = {"did": "view", "user": 1, "cards": [{"id": 1, "score": 1}, {"id": 2}], "tags": ["a"]}
    translator.translate([record(view)] * 3, T)
    assert translator.misfits(least=4) == []
    assert translator.misfits(with_values=True) == [
        "events: The path pgae (sources.impressions.context.tab) finds nothing in any record.",
        "events: did = 'veiw' (sources.impressions) does not hold for any record. It has 'view'.",
        "events: The context 'scores' has a value for each card; map it under features.",
    ]
    translator.translate([record(view | {"pgae": "home", "did": "veiw"})], T)
    assert len(translator.misfits()) == 1


def test_the_sound_events_of_a_list_are_kept_beside_its_dead_letter():
    settings = load_settings(sources={"topic": "events", "clicks": {}})
    (outcome,) = live(settings, [[{"user": 1, "item": 2}, {"user": 1}, {"user": 1, "item": 3}]])
    assert [one.message.item for one in outcome.messages] == ["2", "3"]
    assert "item is empty" in str(outcome.error)
