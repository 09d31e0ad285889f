"""Dumps as they come: in any order, of some topics only, and with records that say nothing."""

import json
from pathlib import Path

import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes, read_files, read_log
from freshrank.messages import ItemUpdate

T = 1_767_225_600_000
SOURCES = {
    "user": "viewer.id",
    "ts": "meta.time",
    "impressions": {"topic": "views", "items": "cards[].id"},
    "clicks": {"topic": "taps", "when": {"action": "open"}, "item": "story"},
    "items": {"topic": "stock", "item": "@key", "attributes": {"price": "price"}},
}
SOURCES["items"]["removed"] = {"status": "!= live"}
VIEW = {"viewer": {"id": 1}, "meta": {"time": T}, "cards": [{"id": "a"}]}


def save(*lines, name="dump"):
    Path(name).write_text("\n".join(x if isinstance(x, str) else json.dumps(x) for x in lines))
    return name


def kcat(topic, value, key=None, ts=T + 100):
    return {"topic": topic, "partition": 0, "offset": 0, "ts": ts, "key": key, "payload": value}


def stock(price, ts, status="live"):
    return kcat("stock", {"price": price, "status": status}, "a", ts)


def read(*lines, items=None):
    return read_files(save(*lines), items, None, load_settings(sources=SOURCES))


def test_attributes_change_at_their_kafka_time_wherever_they_stand_in_the_dump():
    lines = [stock(2, T + 50), stock(1, T - 50), stock(3, T + 70), kcat("views", VIEW)]
    for order in (lines, lines[::-1]):
        log, items, _ = read(*order)
        assert items == {"a": {"price": 1}}
        assert [(ts - T, x.attributes["price"]) for ts, x in log.listing.later] == [
            (50, 2),
            (70, 3),
        ]
        assert not log.misfits


def test_an_item_that_is_listed_after_its_removal_comes_back():
    log, _, _ = read(kcat("views", VIEW), stock(1, T + 1, "sold"), stock(2, T + 2))
    assert [x for _, x in log.listing.later] == [
        ItemUpdate("a", removed=True),
        ItemUpdate("a", {"price": 2}),
    ]


def test_an_attribute_file_wins_over_the_dump_for_removals_too():
    lines = kcat("stock", None, "a", None), kcat("stock", {"price": 1}, "b", None)
    file = save("item,price,removed", "a,5,", "b,,true", name="items")
    _, items, _ = read(*lines, kcat("views", VIEW), items=file)
    assert (items, items.removed) == ({"a": {"price": 5}}, {"b"})


def test_a_topic_that_is_not_dumped_is_no_misfit_and_one_that_is_not_mapped_is():
    assert not read(kcat("views", VIEW)).log.misfits
    assert read(kcat("views", VIEW), kcat("old.taps", VIEW)).log.misfits == [
        "dump: No section reads the topic 'old.taps'; they read stock, taps, views."
    ]


def test_values_beside_whole_records_find_their_topic_and_need_their_own_time():
    assert read(kcat("views", VIEW), VIEW).log.counts.shown == 2
    with pytest.raises(FreshrankError, match=r"line 2: meta\.time is empty"):
        read(kcat("views", VIEW), VIEW | {"meta": {}})


def test_a_slate_of_nothing_is_passed_over_and_a_missing_one_is_bad():
    log = read(kcat("views", VIEW), kcat("views", VIEW | {"cards": []})).log
    assert (log.counts.shown, log.unmapped, log.bad) == (1, 1, {})
    with pytest.raises(FreshrankError, match=r"line 2: cards\[\]\.id is empty"):
        read(kcat("views", VIEW), kcat("views", VIEW | {"cards": None}))


@pytest.mark.parametrize("delete", [{"op": "d", "source": {"db": "x"}}, {"__op": "d"}])
def test_debezium_may_send_its_row_as_text_and_a_delete_without_one(delete):
    changes = [("1", {"op": "c", "after": '{"kind": "a"}'}), ("2", {"kind": "b"}), ("2", delete)]
    path = save(*(kcat("p", value, key) for key, value in changes))
    items = read_attributes(path, "item", load_settings(log={"format": "debezium"}))
    assert (items, items.removed, items.warnings) == ({"1": {"kind": "a"}}, {"2"}, [])


@pytest.mark.parametrize(
    ("types", "counts"),
    [
        ({}, (6, 3, 0)),
        ({"watch": "ignore", "hide": "ignore"}, (2, 1, 0)),
        ({"hide": "dislike"}, (6, 2, 1)),
    ],
)
def test_a_word_with_another_meaning_is_no_click(types, counts):
    rows = (f"1,a,{word},{T},a|b" for word in ("click", "hide", "watch"))
    path = save("USER_ID,ITEM_ID,EVENT_TYPE,TIMESTAMP,IMPRESSION", *rows)
    settings = load_settings(log={"format": "personalize", "types": types})
    assert read_log(path, settings).counts == counts


def test_a_log_without_impressions_names_the_words_that_it_has():
    event = {"type": "track", "event": "Seen", "userId": "u", "timestamp": T}
    with pytest.raises(FreshrankError, match=r"Its event is 'Seen'.* --type WORD=impression\."):
        read_log(save(event), load_settings(log={"format": "segment"}))


def test_an_index_that_pandas_has_saved_twice_is_no_attribute():
    path = save(",Unnamed: 0,item,kind", "0,200,a,x")
    assert read_attributes(path, "item") == {"a": {"kind": "x"}}


@pytest.mark.parametrize("undo", ["undon", {"action": "unopne"}])
def test_an_undo_that_matches_nothing_is_named(undo):
    settings = load_settings(sources=SOURCES | {"clicks": SOURCES["clicks"] | {"undo": undo}})
    tap = VIEW | {"action": "open", "story": "a", "undone": True}
    (misfit,) = read_log(save(kcat("views", VIEW), kcat("taps", tap)), settings).misfits
    assert "(sources.clicks) does not hold for any record" in misfit


@pytest.mark.parametrize(
    ("mapped", "fix"),
    [
        ({"items": "cards"}, "a path to the id within"),
        ({"item": "cards[].id"}, "goes under `items`"),
    ],
)
def test_what_stands_in_place_of_an_id_decides_the_remedy(mapped, fix):
    settings = load_settings(sources=SOURCES | {"impressions": {"topic": "views", **mapped}})
    with pytest.raises(FreshrankError, match=fix):
        read_log(save(kcat("views", VIEW)), settings)
