import polars as pl
import pytest

from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log

LOG = """\
user,item,ts,click,dislike,position,context.tab,Dwell
007,a,2000,1,0,0,home,12
7,b,1000,0,1,,,3
7,a,3000,0,,2,home,9
"""


def test_rows_keep_the_order_of_the_file(save):
    log = read_log(save(LOG))
    assert log.rows.schema == {
        "user": pl.String,
        "item": pl.String,
        "ts": pl.Int64,
        "click": pl.Boolean,
        "dislike": pl.Boolean,
        "position": pl.Int32,
        "context": pl.UInt32,
    }
    assert log.rows.rows() == [
        ("007", "a", 2000, True, False, 0, 0),
        ("7", "b", 1000, False, True, -1, 1),
        ("7", "a", 3000, False, False, 2, 0),
    ]
    assert log.contexts == [{"tab": "home"}, {}]
    assert log.unused == ["Dwell"]


def test_optional_columns_have_defaults_and_repeated_rows_stay(save):
    log = read_log(save("user,item,ts,click\nu,a,0,1\nu,a,0,1\n"))
    assert log.rows.rows() == [("u", "a", 0, True, False, -1, 0)] * 2
    assert log.rows.schema == read_log(save(LOG)).rows.schema
    assert log.contexts == [{}]


def test_other_columns_are_context_only_when_named(save):
    log = read_log(save(LOG), context=["dwell", "tab", "context.tab"])
    assert log.contexts[:2] == [{"tab": "home", "dwell": 12}, {"dwell": 3}]
    assert log.unused == []


def test_two_spellings_of_a_number_are_one_context(save, any_size):
    log = read_log(save("user,item,ts,click,context.n\nu,a,0,1,1\nu,a,0,1,2\nu,a,0,1,1.0\n"))
    assert log.contexts == [{"n": 1}, {"n": 2}]
    assert log.rows["context"].to_list() == [0, 1, 0]


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        (LOG, "Click", "'Click' is one of the log's own fields"),
        (LOG, "page", "has no 'page' column"),
        (LOG.replace("Dwell", "tab"), "tab", "'tab' and 'context.tab' are the same context"),
    ],
)
def test_a_bad_context_name_is_refused(save, text, name, message):
    with pytest.raises(FreshrankError, match=message):
        read_log(save(text), context=[name])


def test_the_digest_is_fixed_because_event_ids_derive_from_it(save, any_size):
    assert read_log(save(LOG)).digest == "e1861f0b7f97a2a3"
    assert read_log(save(LOG.replace(",12", ",13"))).digest == "e1861f0b7f97a2a3"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("007,a", "00,7a"),
        ("7,b", "7,c"),
        ("2000", "2001"),
        ("2000,1,0", "2000,0,0"),
        ("2000,1,0", "2000,1,1"),
        (",2,home", ",3,home"),
        ("home", "feed"),
        ("context.tab", "context.page"),
    ],
)
def test_any_change_to_the_rows_changes_the_digest(save, old, new):
    assert read_log(save(LOG.replace(old, new))).digest != read_log(save(LOG)).digest


@pytest.mark.parametrize(
    ("yes", "no"), [("TRUE", "False"), ("yes", "No"), ("1.0", "0.0"), ("t", "f"), ("Y", "N")]
)
def test_labels_have_many_spellings(save, yes, no):
    log = read_log(save(f"user,item,ts,click\nu,a,0,{yes}\nu,a,0,{no}\n"))
    assert log.rows["click"].to_list() == [True, False]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (",a,0,1,0,0", "user is empty; give every row an id"),
        ("u, ,0,1,0,0", "item is empty"),
        ("Total,,,1,0,0", "user is 'Total'; remove the row of totals"),
        ("u,a,,1,0,0", "ts is empty"),
        ("u,a,0,,0,0", "click is empty; write 1 or 0"),
        ("u,a,0,2,0,0", "click is '2'; write 1 or 0"),
        ("u,a,0,1,0.5,0", "dislike is '0.5'"),
        ("u,a,0,1,0,-1", "position is '-1'; write a whole number from 0 to 1000000"),
        ("u,a,0,1,0,1.5", "position is '1.5'"),
        ("u,a,0,1,0,1.000", "position is '1.000'"),
        ("u,a,0,1,0,1000001", "position is '1000001'"),
        ("1.23457E+14,a,0,1,0,0", "user is '1.23457E\\+14'; a spreadsheet has rounded this id"),
        ("u" * 513 + ",a,0,1,0,0", r"user is 'u+\.\.\.'; keep to 512 characters"),
    ],
)
def test_a_bad_cell_is_named_with_its_file_and_line(save, row, message):
    with pytest.raises(FreshrankError, match=rf"data\.csv, line 4: {message}"):
        read_log(save(f"user,item,ts,click,dislike,position\nu,a,0,1,0,0\n\n{row}\n"))


def test_a_missing_column_is_named_beside_those_found(save):
    with pytest.raises(FreshrankError, match=r"no 'user' column.*'userId', 'item', 'ts', 'click'"):
        read_log(save("userId;item;ts;click\nu;a;0;1\n"))


def test_a_log_without_rows_is_refused(save):
    with pytest.raises(FreshrankError, match="has no rows"):
        read_log(save("user,item,ts,click\n"))
