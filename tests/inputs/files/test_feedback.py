"""Declared kinds of feedback in flat logs and in event logs."""

import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log
from freshrank.inputs.files.batches import batches
from freshrank.schema.events import IMPRESSION, kind_and_key
from tests.simulated_log import KINDS

pytestmark = pytest.mark.usefixtures("any_size")

FLAT = "user,item,ts,click,like,watch_ms\nann,a,0,1,1,8100\nann,b,1,0,,0.5\nbob,a,2,0,0,\n"
EVENTS = """\
type,user,ts,item,items,value,undo
impression,ann,0,,a|b,7,
Like,ann,1,a,,,
watch_ms,ann,2,a,,8100,false
watch_ms,ann,3,a,,5,true
click,ann,4,b,,9.99,
dislike,ann,5,b,,,1
"""


def read(path, **log):
    settings = load_settings(feedback=KINDS, log=log)
    return read_log(path, settings)


def feedback_of(log):
    """Each piece as its time, item, kind, value and whether it is an undo."""
    names = {kind_and_key(head): head.name for head in log.heads}
    return [
        (row["ts"], item, names[row["kind"], row["head"]], row["value"], row["undo"])
        for events, _ in batches(log, 10, 0)
        for row, item in zip(events.rows, events.item_names, strict=True)
        if row["kind"] != IMPRESSION
    ]


def test_in_a_flat_log_each_kind_is_a_column_and_a_blank_or_zero_is_none(save):
    log = read(save(FLAT))
    assert feedback_of(log) == [
        (10, "a", "like", 0, False),
        (10, "a", "watch_ms", 8100, False),
        (10, "a", "click", 0, False),
        (11, "b", "watch_ms", 0.5, False),
    ]
    assert (log.actions, log.size, log.unused) == ({"like": 1, "watch_ms": 2}, 7, [])


def test_a_kinds_column_can_be_mapped_and_does_not_change_the_ids_of_the_rows(save):
    path = save(FLAT.replace("like", "Fav"))
    mapped, plain = read(path, columns={"like": "fav"}), read_log(path)
    assert (mapped.actions["like"], plain.unused) == (1, ["Fav", "watch_ms"])
    assert mapped.digest == plain.digest


def test_kuairands_own_columns_are_found_for_the_kinds_that_are_declared(save):
    header = "user_id,video_id,time_ms,is_click,is_hate,tab,is_like,is_follow,play_time_ms"
    log = read(save(f"{header}\n1,2,0,1,0,1,1,1,8100\n"), format="kuairand")
    assert (log.actions, log.unused) == ({"like": 1, "watch_ms": 1}, ["is_follow"])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["NA", "1e3", "８１００.0"], [0, 1000, 8100]),
        (["0,5", "8,100", "7"], [0.5, 8.1, 7]),
        (["0.5", "8.100", ""], [0.5, 8.1, 0]),
    ],
)
def test_amounts_are_read_as_their_column_shows_that_they_are_written(save, cells, values):
    rows = "".join(f"ann;a;{n};0;NA;{cell}\n" for n, cell in enumerate(cells))
    log = read(save(f"user;item;ts;click;like;watch_ms\n{rows}"))
    assert log.rows["feedback.watch_ms"].to_list() == values


def test_an_event_log_has_types_values_and_undos(save):
    log = read(save(EVENTS))
    assert feedback_of(log) == [
        (1, "a", "like", 0, False),
        (2, "a", "watch_ms", 8100, False),
        (3, "a", "watch_ms", 0, True),
        (4, "b", "click", 0, False),
        (5, "b", "dislike", 0, True),
    ]
    assert (log.counts, log.actions) == ((2, 1, 0), {"like": 1, "watch_ms": 1, "undo": 2})
    own = save(EVENTS.replace("Like", "fav").replace("value", "ms"))
    assert read(own, types={"fav": "like"}, columns={"value": "ms"}).digest == log.digest
    pl.read_csv(save(EVENTS), infer_schema=False).write_ndjson(path := save("", "data.jsonl"))
    assert read(path).digest == log.digest


def test_with_no_declared_kind_a_value_column_is_unused(save):
    log = read_log(save("type,user,ts,item,value\nimpression,ann,0,a,x\nclick,ann,1,a,y\n"))
    assert (log.unused, log.actions) == (["value"], {})


REFUSED = {
    r"no 'like' column; \[feedback.like\] is declared.*--column like=": FLAT.replace("like", "x"),
    "line 2: like is '3'; write 1 or 0": FLAT.replace("1,8100", "3,8100"),
    "line 2: watch_ms is '-1'; write a number, 0 or more": FLAT.replace("8100", "-1"),
    "watch_ms is 'inf'": FLAT.replace("8100", "inf"),
    "watch_ms is '8 s'": FLAT.replace("8100", "8 s"),
    "watch_ms is '8,100'": FLAT.replace("8100", '"8,100"'),
    "may group thousands": FLAT.replace(",", ";").replace("8100", "8.100").replace("0.5", "0,5"),
    "type is 'share'; write impression, click, dislike, like or": EVENTS.replace("Like", "share"),
    "line 3: value is '1'; this row's kind is no number": EVENTS.replace("1,a,,,", "1,a,,1,"),
    "line 4: value is empty; this row's kind is a number": EVENTS.replace("8100", ""),
    "line 4: value is empty.*--column value=": EVENTS.replace("value", "ms"),
    "line 2: undo is 'true'; only feedback": EVENTS.replace("7,", "7,true"),
    "undo is 'maybe'": EVENTS.replace("false", "maybe"),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_cell_is_refused_with_its_line(save, message):
    with pytest.raises(FreshrankError, match=message):
        read(save(REFUSED[message]))


def test_a_kinds_column_cannot_be_context(save):
    with pytest.raises(FreshrankError, match="cannot be context"):
        read_log(save(FLAT), load_settings(feedback=KINDS), ["like"])
