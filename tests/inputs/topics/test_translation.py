import io
from contextlib import closing
from pathlib import Path

import fastavro
import hypothesis
import pytest
from hypothesis import strategies as st

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.topics.translation import Translator
from freshrank.messages import Action, Candidate, Feedback, Impression, ItemUpdate, UserUpdate
from freshrank.schema.decoding import BadRecordError, Disliked, decode_event
from freshrank.schema.event_batches import to_events
from freshrank.schema.events import IMPRESSION
from freshrank.streams.kafka.names import Topics
from tests.foreign import NOW_MS, LocalRegistry, record

AT = NOW_MS - 86_400_000 * 40


def translator(registry=None, **sources):
    settings = load_settings(sources={"topic": "events", **sources}, registry=registry)
    return Translator(settings, Topics.under(""))


def messages(reader, value, **more):
    (outcome,) = reader.translate([record(value, **more)], NOW_MS)
    if outcome.error:
        raise outcome.error
    return [one[:2] for one in outcome.messages]


def test_nested_paths_lists_headers_and_the_key_are_mapped():
    section = {
        "when": {"@headers.type": ["view", "page"], "version": 2},
        "user": "@key",
        "items": "page.cards[].id",
        "id": "trace.id",
        "context": {"tab": "page.tabs[0]", "on": "device", "absent": "page.tabs[3]"},
    }
    value = {
        "version": 2,
        "page": {"cards": [{"id": 7}, {"id": "007"}], "tabs": ["home"]},
        "trace.id": "t1",
        "device": {"os": {"name": "ios"}},
    }
    reader, context = translator(impressions=section), {"tab": "home", "on.os.name": "ios"}
    assert messages(reader, value, key=b"ann", headers=[("type", b"page")], stamp=AT) == [
        ("impressions", Impression("ann", ["7", "007"], None, 0, ts=AT, id="t1", context=context))
    ]
    assert messages(reader, value, key=b"ann", headers=[("type", b"share")]) == []


@pytest.mark.parametrize(
    ("unit", "at"),
    [
        ("s", AT / 1000),
        ("s", f"{AT // 1000}.000"),
        ("ms", str(AT)),
        ("us", AT * 1000 + 999),
        ("ns", AT * 10**6),
        (None, AT // 1000),
        (None, AT * 1000),
        ("s", "2026-12-06T09:00:00+01:00"),
    ],
)
def test_every_unit_gives_milliseconds(unit, at):
    reader = translator(clicks={"ts": "at", "ts_unit": unit})
    assert messages(reader, {"user": "ann", "item": "a", "at": at})[0][1].ts == AT


def test_a_row_with_its_label_is_an_impression_and_a_click_and_its_item_is_no_event_id():
    reader = translator(
        impressions={"item": "id", "position": "rank", "first_position": 1},
        clicks={"item": "id", "when": {"opened": True}},
    )
    derived = f"{NOW_MS}@events.0.0.0"
    assert messages(reader, {"user": "ann", "id": "a", "rank": "1", "opened": True}) == [
        ("impressions", Impression("ann", item="a", position=0, ts=NOW_MS, id=derived)),
        ("clicks", Feedback("ann", "a", NOW_MS, impression=derived)),
    ]


def test_the_metarank_preset_reads_each_of_its_events_and_can_be_amended():
    Path("freshrank.toml").write_text('[sources.clicks]\nwhen = { type = ["click", "cart"] }')
    reader = translator(preset="metarank")
    fields = [{"name": "colour", "value": ["red", "blue"]}, {"name": "new", "value": True}]
    named = {"colour": ["red", "blue"], "new": True}

    def read(event, **own):
        base = {"event": event, "id": "e1", "timestamp": str(AT), "fields": fields}
        return messages(reader, base | own)

    assert read("item", item="a") == [("items", ItemUpdate("a", named))]
    assert read("user", user="ann") == [("users", UserUpdate("ann", named))]
    assert read("ranking", session="s1", items=[{"id": "a", "relevancy": 1.0}, {"id": "b"}]) == [
        ("impressions", Impression("s1", ["a", "b"], None, 0, ts=AT, id="e1", context=named))
    ]
    reaction = {"user": "ann", "session": "s1", "item": "a", "ranking": "r1"}
    for kind, section in (("cart", "clicks"), ("dislike", "dislikes")):
        expected = section, Feedback("ann", "a", AT, "e1", "r1")
        assert read("interaction", type=kind, **reaction) == [expected]
    assert read("interaction", type="purchase", **reaction) == []


def test_a_tombstone_removes_an_item():
    assert messages(translator(items={}), None, key=b"a") == [
        ("items", ItemUpdate("a", removed=True))
    ]


GOOD = {"type": "view", "who": {"id": "ann"}, "story": "a", "at": AT}


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        (b"{oops", "malformed"),
        (None, "no value"),
        ([1], "must be a JSON object"),
        (b"\0\0\0\0\1x", "set registry.url"),
        ({"kind": "view"}, "no type to tell its kind by"),
        (GOOD | {"who": "ann"}, r"who.id is empty.*\(sources.impressions.user\)"),
        (GOOD | {"story": ""}, r"story is empty.*\(sources.impressions.item\)"),
        (GOOD | {"story": 1.5}, "story is '1.5'; write one id"),
        (GOOD | {"at": NOW_MS // 1000}, "epoch seconds; check ts_unit"),
        (GOOD | {"at": AT * 1000}, r"a day or more in the future.*ts_unit \(ms\)"),
        (GOOD | {"at": 1e300}, "at is '1e"),
        (GOOD | {"at": "²"}, "write epoch milliseconds, or ISO"),
    ],
)
def test_a_bad_record_is_refused_in_the_teams_own_names(value, reason):
    section = {
        "when": {"type": "view"},
        "user": "who.id",
        "item": "story",
        "ts": "at",
        "ts_unit": "ms",
    }
    with pytest.raises(BadRecordError, match=reason):
        messages(translator(impressions=section), value)


ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text("0.9-:T"),
    lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from(["name", "value"]), inner),
    max_leaves=5,
)


def test_whatever_a_field_holds_the_worker_accepts_what_was_not_refused():
    reader = translator(impressions={"ts_unit": "s", "first_position": 1})

    @hypothesis.settings(max_examples=300)
    @hypothesis.given(st.sampled_from(Impression.__struct_fields__), ANY_JSON)
    def check(field, value):
        (outcome,) = reader.translate([record({"user": 1, "item": 2, field: value})], NOW_MS)
        found.extend(outcome.messages)

    found = []
    check()
    messages = [decode_event(IMPRESSION, None, one.encoded) for one in found]
    events = to_events(IMPRESSION, messages, range(len(found)), [NOW_MS] * len(found))
    assert (events.rows["slate"] > 0).sum() == len(found) > 20


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"sources": {"topic": "a"}}, "add a section"),
        ({"sources": {"preset": "metarank"}}, "impressions needs a topic"),
        ({"sources": {"clicks": {"topic": "a,b"}}}, "not a topic's name"),
        ({"sources": {"clicks": {"topic": "a", "user": "a..b"}}}, "not a path"),
        ({"sources": {"topic": "a", "clicks": {}, "dislikes": {}}}, "tell them apart"),
        ({"sources": {"clicks": {"topic": "a", "when": {"ms": "> 10s"}}}}, "with a bare number"),
        ({"sources": {"clicks": {"topic": "a", "when": {"a": {"b": 1}}}}}, "dotted path in quotes"),
        ({"sources": {"clicks": {"topic": "a", "when": 4}}}, "clicks.when: give a table"),
        ({"sources": {"clicks": {"topic": "a", "user": "a ~ ("}}}, "not a regular expression"),
        ({"registry": {"url": "registry:8081"}}, "must begin with https"),
        ({"registry": {"url": "https://ann:hush@registry"}}, "must hold no login"),
        ({"registry": {"url": "http://r", "username": "a", "password": "hush"}}, "in the clear"),
        ({"registry": {"url": "https://r,http://s", "username": "a", "password": "hush"}}, "clear"),
    ],
)
def test_a_mapping_that_cannot_work_is_refused(settings, message):
    with pytest.raises(FreshrankError, match=message) as refusal:
        load_settings(**settings)
    assert "hush" not in str(refusal.value)


@pytest.fixture
def registry():
    with closing(LocalRegistry("ann:hush")) as running:
        yield running


@pytest.mark.parametrize("at", [10 * AT, -(2**63), AT // 1000])
def test_an_avro_dislike_with_an_impossible_time_is_refused_and_still_blocks(registry, at):
    time = {"type": "long", "logicalType": "timestamp-millis"}
    fields = {"user": "string", "item": "string", "ts": time}
    schema = {"type": "record", "name": "Hide"}
    schema["fields"] = [{"name": name, "type": kind} for name, kind in fields.items()]
    body = io.BytesIO()
    fastavro.schemaless_writer(body, schema, {"user": "ann", "item": "a", "ts": at})
    hide = record(registry.register(schema) + body.getvalue())
    login = {"username": "ann", "password": "hush", "allow_plaintext_password": True}
    reader = translator({"url": registry.url, **login}, dislikes={})
    (outcome,) = reader.translate([hide], NOW_MS)
    assert (str(outcome.error)[:5], outcome.disliked) == ("ts is", [Disliked("ann", "a")])


KINDS = {"like": {}, "watch_ms": {"value": True}}
SEEN = {"user": "ann", "item": "a", "ts": AT}


def with_kinds(**sources):
    settings = load_settings(sources={"topic": "events", **sources}, feedback=KINDS)
    return Translator(settings, Topics.under(""))


def action(kind, **more):
    return "actions", Action(kind, "ann", "a", ts=AT, **more)


def test_each_kind_is_mapped_like_clicks_with_its_value_and_its_undo():
    reader = with_kinds(
        clicks={"when": {"did": "play"}},
        dislikes={"when": {"did": "hide"}, "undo": "reverted"},
        feedback={
            "like": {"when": {"did": "like"}, "undo": {"did": "unlike"}},
            "watch_ms": {"when": {"did": "play"}, "value": "player.ms"},
        },
    )
    feedback = Feedback("ann", "a", AT)
    for fields, expected in [
        ({"did": "like", "value": "not a like's"}, [action("like")]),
        ({"did": "unlike"}, [action("like", undo=True)]),
        ({"did": "hide", "reverted": 0}, [("dislikes", feedback)]),
        ({"did": "hide", "reverted": True}, [action("dislike", undo=True)]),
        ({"did": "play", "undo": True}, [("clicks", feedback), action("watch_ms", undo=True)]),
        ({"did": "play"}, [("clicks", feedback)]),
        (
            {"did": "play", "player": {"ms": "8100.5"}},
            [("clicks", feedback), action("watch_ms", value=8100.5)],
        ),
    ]:
        assert messages(reader, SEEN | fields) == expected
    with pytest.raises(BadRecordError, match=r"sources.dislikes.undo"):
        messages(reader, SEEN | {"did": "hide", "reverted": "perhaps"})


def test_records_may_name_their_own_kind():
    reader = with_kinds(actions={"type": "verb", "value": "n"})
    assert messages(reader, SEEN | {"verb": "like", "n": 0}) == [action("like")]
    assert messages(reader, SEEN | {"verb": "watch_ms", "n": 0}) == [action("watch_ms", value=0)]
    for fields, cause in [
        ({"verb": "poke"}, "'poke'; the kinds of feedback are"),
        ({"verb": "like", "n": 3}, "this row's kind is no number"),
        ({"verb": "watch_ms"}, r"n is empty.*\(sources.actions.value\)"),
        ({"verb": "watch_ms", "n": -1}, "0 or more"),
        ({"verb": ["like"], "n": 0}, "the kinds of feedback are"),
    ]:
        with pytest.raises(BadRecordError, match=cause):
            messages(reader, SEEN | fields)


@pytest.mark.parametrize(("topic", "key"), [("events", "verb"), ("actions", "type")])
def test_of_refused_actions_only_a_dislike_blocks(topic, key):
    reader, untimely = with_kinds(actions={"type": "verb"}), SEEN | {"ts": "never"}
    cases = {key: "dislike"}, {key: "dislike", "undo": True}, {key: "like"}
    found = [
        x.disliked for x in reader.translate([record(untimely | x, topic) for x in cases], NOW_MS)
    ]
    assert found == [[Disliked("ann", "a")], [], []]


def test_metaranks_interactions_are_the_binary_kinds_of_their_names():
    value = {"event": "interaction", "type": "like", "user": "ann", "item": "a", "timestamp": AT}
    assert messages(with_kinds(preset="metarank"), value) == [action("like")]


@pytest.mark.parametrize(
    ("feedback", "cause"),
    [
        ({"share": {}}, r"needs the table \[feedback.share\]"),
        ({"dislike": {}}, r"belongs in \[sources.dislikes\]"),
        ({"like": {"value": "n"}}, "set value = true"),
        ({"like": {"undo": {"a..b": 1}}}, "is not a path"),
        ({"like": {}, "watch_ms": {}}, "would take the same records"),
    ],
)
def test_a_kind_that_is_mapped_wrongly_is_refused_with_the_remedy(feedback, cause):
    with pytest.raises(FreshrankError, match=cause):
        with_kinds(feedback=feedback)


@pytest.mark.parametrize("features", [{"s": "cards[].own.s"}, "cards[].own"])
def test_each_shown_item_gets_its_own_features(features):
    reader = translator(impressions={"items": "cards[].id", "features": features})
    cards = [{"id": "a", "own": {"s": 0.5}}, {"id": "b"}]
    ((_, shown),) = messages(reader, {"user": "ann", "cards": cards})
    assert shown.items == [Candidate("a", {"s": 0.5}), "b"]


def test_features_may_belong_to_a_lone_item_and_must_fit_a_slate():
    section = {"features": {"s": "score"}}
    reader = translator(impressions=section)
    ((_, shown),) = messages(reader, {"user": "ann", "item": "a", "score": 1})
    assert shown.items == [Candidate("a", {"s": 1})]
    with pytest.raises(BadRecordError, match="an entry for each item"):
        messages(reader, {"user": "ann", "items": ["a", "b"], "score": [1]})


def test_metaranks_fields_give_features_and_declared_vectors():
    sources = {"topic": "events", "preset": "metarank"}
    reader = Translator(
        load_settings(sources=sources, attributes={"e": "vector"}), Topics.under("")
    )
    items = [{"id": "a", "fields": [{"name": "relevancy", "value": 2}]}, {"id": "b", "fields": []}]
    ((_, shown),) = messages(reader, {"event": "ranking", "user": "ann", "items": items})
    assert shown.items == [Candidate("a", {"relevancy": 2}), "b"]
    listed = {"event": "item", "item": "a", "fields": [{"name": "e", "value": [0.5] * 384}]}
    assert messages(reader, listed) == [("items", ItemUpdate("a", {"e": [0.5] * 384}))]
    undeclared = translator(preset="metarank")
    listed["fields"].append({"name": "genre", "value": "jazz"})
    assert messages(undeclared, listed) == [("items", ItemUpdate("a", {"genre": "jazz"}))]
    assert 'declare e = "vector"' in undeclared.misfits()[0]
