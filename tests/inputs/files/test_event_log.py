import json

import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION

CSV = """\
type,user,ts,item,items,id,impression,position,context.tab,dwell
Click,007,3000,b,,c1,i1,,,9
slate,007,1000,,a| b,i1,,,home,
impression,7,2000,a,,,,4,,
dislikes,7,2500,a,,,,4,ignored,
impression,7,4000,,c|d,i2,,10,home,
impression,7,5000,e,,,,,,
"""
HOME = {"context": {"tab": "home"}}
MESSAGES = [
    {"type": "click", "user": "007", "ts": 3000, "item": "b", "id": "c1", "impression": "i1"},
    {"type": "impression", "user": "007", "ts": 1000, "items": ["a", "b"], "id": "i1", **HOME},
    {"type": "impression", "user": "7", "ts": 2000, "item": "a", "position": 4},
    {"type": "dislike", "user": "7", "ts": 2500, "item": "a"},
    {"type": "slate", "user": "7", "ts": 4000, "items": ["c", "d"], "id": "i2", "position": 10}
    | HOME,
    {"type": "impression", "user": "7", "ts": 5000, "item": "e"},
]


def lines(messages):
    return "\n".join(map(json.dumps, messages))


def test_a_slate_becomes_a_row_for_each_item(save, any_size):
    log = read_log(save(CSV))
    assert not log.is_flat
    assert log.rows.rows() == [
        (CLICK, "007", "b", 3000, "c1", "i1", -1, 0, 1),
        (IMPRESSION, "007", "a", 1000, "i1", None, 0, 1, 2),
        (IMPRESSION, "007", "b", 1000, "i1", None, 1, 1, 0),
        (IMPRESSION, "7", "a", 2000, None, None, 4, 0, 1),
        (DISLIKE, "7", "a", 2500, None, None, -1, 0, 1),
        (IMPRESSION, "7", "c", 4000, "i2", None, 10, 1, 2),
        (IMPRESSION, "7", "d", 4000, "i2", None, 11, 1, 0),
        (IMPRESSION, "7", "e", 5000, None, None, -1, 0, 1),
    ]
    assert (log.counts, log.contexts, log.unused) == ((6, 1, 1), [{}, {"tab": "home"}], ["dwell"])


def test_messages_as_json_or_parquet_are_the_same_log(save, tmp_path):
    pl.DataFrame(MESSAGES).write_parquet(tmp_path / "log")
    digest = read_log(save(CSV)).digest
    assert read_log(save(lines(MESSAGES))).digest == read_log(tmp_path / "log").digest == digest


@pytest.mark.parametrize("items", [["a|b", "c,d"], ["[a|b]"], [7, 2**62]])
def test_ids_in_a_list_come_through_unchanged(save, tmp_path, items):
    message = {"type": "slate", "user": "u", "ts": 0, "items": items}
    pl.DataFrame([message]).write_parquet(tmp_path / "log")
    for path in (save(lines([message])), tmp_path / "log"):
        assert read_log(path).rows["item"].to_list() == list(map(str, items))


def test_a_teams_own_types_are_mapped_and_ignored_rows_are_not_checked(save, any_size):
    text = "event,user,ts,item\nView,u,0,a\nlogin,u,never,\ntap,u,1,a\nView,u,x,a\n"
    types = {"view": "impression", "Tap": "click", "login": "ignore"}
    options = load_settings(log={"columns": {"type": "event"}, "types": types})
    with pytest.raises(FreshrankError, match="line 5: ts is 'x';"):
        read_log(save(text), options)
    assert read_log(save(text.replace(",x,", ",2,")), options).counts == (2, 1, 0)


def test_a_flat_log_may_have_a_column_called_type(save):
    log = read_log(save("user,item,ts,click,type\nu,a,0,1,video\n"), context=["type"])
    assert log.is_flat
    assert log.contexts == [{"type": "video"}]


SLATE = MESSAGES[1]
REFUSED = {
    "line 2: type is 'like'; .*--type": CSV.replace("Click", "like"),
    "line 2: type is empty": CSV.replace("Click", ""),
    "line 2: item is empty; give every row an `item`": CSV.replace("3000,b", "3000,"),
    "line 2: item is empty": CSV.replace("3000,b,", "3000,,b"),
    "line 3: .*`item` or `items`, not both": CSV.replace("1000,", "1000,z"),
    "line 3: .*one of its ids is empty": CSV.replace("a| b", "a||b"),
    "line 3: items is 'a,b'; separate the items": CSV.replace("a| b", '"a,b"'),
    r"line 3: items is '\[a\]'; separate the items": CSV.replace("a| b", "[a]"),
    r"line 6: items is '1.2E\+14'; a spreadsheet": CSV.replace("c|d", "c|1.2E+14"),
    "line 7: ts is empty": CSV.replace("5000", ""),
    "line 1: .*one of its ids is empty": lines([SLATE | {"items": ["a", None, "b"]}]),
    "line 2: item is empty; .* a list of `items`": lines([SLATE, SLATE | {"items": []}]),
    "line 1: .*keep to 1000 items": lines([SLATE | {"items": list(range(1001))}]),
    "has no impressions": lines(MESSAGES[:1]),
    "has no 'item' column": "type,user,ts\nclick,u,0\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_event_is_refused_with_its_line(save, message):
    with pytest.raises(FreshrankError, match=message):
        read_log(save(REFUSED[message]))
