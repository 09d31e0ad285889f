import json

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from freshrank.kernels.columns import concat, flatten
from freshrank.messages import MAX_MESSAGE_BYTES, MAX_SLATE, MAX_VALUES, ItemUpdate, UserUpdate
from freshrank.schema.decoding import BadRecordError, decode_event, decode_item
from freshrank.schema.event_batches import blocks_of, decode_events, to_events
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE, tokens_of
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import heads_with
from freshrank.schema.keys import key_of
from freshrank.state.items.catalogue import Catalogue
from tests.fuzzing import Raw

NOW, DAY = 1_767_225_600_000, 86_400_000  # 2026-01-01


def events_of(kind, *messages):
    decoded = [decode_event(kind, None, json.dumps(message).encode()) for message in messages]
    return to_events(kind, decoded, range(len(decoded)), [NOW] * len(decoded))


def test_a_batch_is_its_good_records_one_after_another():
    messages = [
        {"user": "ann", "items": ["a", 2, "c"], "position": 4, "context": {"n": 1}, "id": 7},
        {"user": "bob", "item": "a", "ts": NOW + DAY},
        {"user": 3, "item": "b", "context": {"n": True}, "ts": NOW - 1},
        {"user": "cy"},
        {"user": "cy", "items": ["d", "e"], "context": {"n": 1}, "ts": "2025-12-31T00:00"},
        {"user": "cy", "item": "a", "context": {"n": list(range(MAX_VALUES + 1))}},
    ]
    records = [Raw(None, json.dumps(one).encode(), n, NOW) for n, one in enumerate(messages)]
    events, accepted, refused, _ = decode_events(IMPRESSION, records, NOW)

    assert (accepted, [record for record, _ in refused]) == (records[::2], records[1::2])
    assert events.rows["position"].tolist() == [4, 5, 6, NO_POSITION, 0, 1]
    assert events.rows["slate"].tolist() == [3, 0, 0, 1, 2, 0]
    assert events.rows["id"].tolist() == [key_of("7")] * 3 + [0] * 3
    assert events.item_names.tolist() == list("a2cbde")
    alone = concat([decode_events(IMPRESSION, [record], NOW).events for record in accepted])
    assert events.rows.tolist() == alone.rows.tolist()
    for name, raw in flatten(events.tokens, "tokens").items():
        assert raw.tolist() == flatten(alone.tokens, "tokens")[name].tolist()


def test_a_slate_becomes_a_row_for_each_item():
    slate = {"id": "i1", "user": "ann", "items": ["a", "b"], "context": {"tab": "home"}}
    events = events_of(
        IMPRESSION,
        slate,
        {"user": "bob", "item": "c"},
        {"user": "bob", "item": "d", "position": 4},
        {"user": "bob", "items": ["e", "f"], "position": 10},
    )
    assert events.item_names.tolist() == list("abcdef")
    assert events.rows["position"].tolist() == [0, 1, NO_POSITION, 4, 10, 11]
    assert events.rows["slate"].tolist() == [2, 0, 1, 1, 2, 0]
    assert events.rows["offset"].tolist() == [0, 0, 1, 2, 3, 3]
    assert events.rows["id"].tolist() == [key_of("i1")] * 2 + [0] * 4
    assert events.tokens.row(1).tolist() == tokens_of("context", {"tab": "home"})


def test_an_integer_id_means_its_digits_and_unknown_fields_are_ignored():
    message = {"user": 1, "item": 0, "id": 0, "impression": 2**70}
    as_text = {name: str(value) for name, value in message.items()} | {"dwell_ms": 5}
    assert events_of(CLICK, message).rows == events_of(CLICK, as_text).rows


@pytest.mark.parametrize(
    ("ts", "expected"),
    [
        (None, NOW),
        (NOW - 5, NOW - 5),
        (NOW - 4.5, NOW - 5),
        (str(NOW - 5), NOW - 5),
        ("2025-12-31T23:59:59.250Z", NOW - 750),
        ("2026-01-01T00:59:59+01:00", NOW - 1000),
        ("2025-12-31 23:59:59", NOW - 1000),
        (NOW + DAY - 1, NOW),
        (0, 0),
    ],
)
def test_ts_is_milliseconds_or_iso_and_never_after_the_kafka_timestamp(ts, expected):
    assert events_of(CLICK, {"user": "ann", "item": "a", "ts": ts}).rows["ts"] == [expected]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"ts": NOW + DAY}, "a day or more ahead"),
        ({"ts": NOW // 1000}, "looks like epoch seconds"),
        ({"ts": (NOW - 400 * DAY) // 1000}, "looks like epoch seconds"),
        ({"ts": -1}, "before 1970"),
        ({"ts": "yesterday"}, "neither epoch milliseconds nor ISO 8601: 'yesterday'"),
        ({"user": ""}, r"\$\.user"),
        ({"user": None}, r"\$\.user"),
        ({"user": True}, r"\$\.user"),
        ({"item": None}, "either `item` or a non-empty `items`"),
        ({"items": ["b"]}, "either `item` or a non-empty `items`"),
        ({"item": None, "items": []}, "either `item` or a non-empty `items`"),
        ({"item": None, "items": ["a"] * (MAX_SLATE + 1)}, r"\$\.items"),
        ({"position": -1}, r"\$\.position"),
        ({"context": {"geo": {"lat": 1}}}, r"\$\.context"),
        ({"context": {"seen": [1] * (MAX_VALUES + 1)}}, "`context` has 257 values"),
        ({"padding": "x" * MAX_MESSAGE_BYTES}, "bytes; the limit is"),
    ],
)
def test_a_bad_impression_is_refused_with_its_reason(fields, reason):
    with pytest.raises(BadRecordError, match=reason):
        events_of(IMPRESSION, {"user": "ann", "item": "a"} | fields)


def test_a_tombstone_removes_an_item_and_clears_a_user_but_is_no_event():
    assert decode_item(b"a", None) == ItemUpdate("a", removed=True)
    assert decode_event(PROFILE, b"ann", None) == UserUpdate("ann")
    with pytest.raises(BadRecordError, match="no value"):
        decode_event(CLICK, b"ann", None)
    with pytest.raises(BadRecordError, match="needs a key"):
        decode_item(None, None)


def test_tokens_ignore_how_the_same_attributes_were_written():
    written = tokens_of("item", {"b": 3.0, "a": ["x"], "c": None, "d": True})
    assert written == tokens_of("item", {"a": "x", "b": 3, "d": "true"})
    assert not set(written) & set(tokens_of("user", {"a": "x", "b": 3, "d": "true"}))


def test_no_attributes_make_more_tokens_than_the_kernels_have_room_for():
    assert len(tokens_of("user", {"seen": list(range(1000))})) == 2 * MAX_VALUES


texts = st.text(st.characters(), max_size=6) | st.sampled_from(["\ud800", "\0", "²", "٣", "7"])
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts
scalars |= st.sampled_from([10**400, -(10**400), 2**63, 1e308, NOW])
values = scalars | st.lists(scalars, max_size=3)
ids = texts | st.integers()
stamps = st.builds(
    "{}{}".format,
    st.datetimes().map(lambda moment: moment.isoformat()),
    st.sampled_from(["", "Z", "+23:59", "-23:59"]),
)
attributes = st.dictionaries(texts, values, max_size=3)
plausible = st.fixed_dictionaries(
    {"user": ids, "item": ids},
    optional={"ts": scalars | stamps, "id": ids, "context": attributes, "attributes": attributes},
)
fields = st.sampled_from(["user", "item", "items", "position", "impression", "removed", "context"])
spoiled = st.builds(dict.__or__, plausible, st.dictionaries(fields, values, max_size=2))
encoded = (plausible | spoiled).map(lambda message: json.dumps(message).encode())
damaged = st.builds(
    lambda raw, at, noise: raw[:at] + noise + raw[at + 1 :],
    encoded,
    st.integers(0, 60),
    st.binary(max_size=2),
)
records = st.one_of(encoded, damaged, st.binary(max_size=20), st.none())


@settings(max_examples=600)
@given(key=st.none() | st.binary(max_size=4), value=records)
@example(None, b'{"user":"u","item":"a","extra":' + b"[" * 100_000)
@example(None, b'{"user":' + b"9" * 5000 + b',"item":"a"}')
@example(None, b'{"user":"u","item":"a","ts":"' + b"9" * 5000 + b'"}')
@example(None, b'{"user":"u","item":"a","ts":1e999}')
def test_any_record_is_an_event_or_a_dead_letter_that_leaves_no_trace(key, value):
    for kind in (IMPRESSION, CLICK, DISLIKE, PROFILE):
        (rows, *_), accepted, refused, _ = decode_events(kind, [Raw(key, value, 0, NOW)], NOW)
        assert bool(len(rows)) == bool(accepted) != bool(refused)
        assert all(str(reason).encode() for _, reason in refused)
        assert ((rows["ts"] >= 0) & (rows["ts"] <= NOW)).all()

    catalogue = Catalogue(1000)
    try:
        update = decode_item(key, value)
    except BadRecordError:
        return
    catalogue.update(update)
    assert [*catalogue.removed.used, *catalogue.newest(1)] == [key_of(str(update.item))]


HEADS = heads_with({"like": False, "watch_ms": True})


def actions(*fields):
    raw = [json.dumps({"user": "ann", "item": "a"} | one).encode() for one in fields]
    return [Raw(None, value, offset, NOW) for offset, value in enumerate(raw)]


def test_actions_become_columns_and_a_click_among_them_equals_that_topics_message():
    named = {"id": "c1", "impression": "i1", "ts": NOW - 5}
    records = actions(
        {"type": "like"},
        {"type": "watch_ms", "value": 8100},
        {"type": "watch_ms", "undo": True},
        {"type": "dislike", "undo": True},
        {"type": "click"} | named,
    )
    rows, (like, watch) = decode_events(ACTION, records, NOW, HEADS).events.rows, HEADS[2:]
    assert rows[["kind", "head", "value", "undo"]][:4].tolist() == [
        (ACTION, like.key, 0, False),
        (ACTION, watch.key, 8100, False),
        (ACTION, watch.key, 0, True),
        (DISLIKE, 0, 0, True),
    ]
    assert rows[4] == decode_events(CLICK, records, NOW).events.rows[4]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"type": "share"}, "'share', but the kinds of feedback are click, dislike, like, watch"),
        ({}, "missing required field `type`"),
        ({"type": "watch_ms"}, "needs a `value`"),
        ({"type": "watch_ms", "value": -1}, "must be from 0"),
        ({"type": "watch_ms", "value": 1e39}, "must be from 0"),
        ({"type": "like", "value": 1}, "set value = true under [feedback.like]"),
        ({"type": "click", "value": 1}, "click takes no `value`"),
    ],
)
def test_a_bad_action_is_refused_with_its_cause_and_spoils_no_other(fields, reason):
    decoded = decode_events(ACTION, actions(fields, {"type": "like"}), NOW, HEADS)
    assert reason in str(decoded.refused[0][1])
    assert decoded.events.rows["offset"].tolist() == [1]


def test_an_actions_optional_fields_may_be_null():
    nulls = dict.fromkeys(["value", "undo", "ts", "id", "impression"])
    plain, padded = actions({"type": "like"}), actions({"type": "like"} | nulls)
    rows = [decode_events(ACTION, one, NOW, HEADS).events.rows.tolist() for one in (plain, padded)]
    assert rows[0] == rows[1] != []


def test_of_refused_actions_only_a_dislike_blocks():
    sent = {"type": "like"}, {"type": "dislike", "undo": "yes"}, {"type": "dislike", "ts": -1}, {}
    assert blocks_of(actions(*sent), ACTION).rows["offset"].tolist() == [2]
