import gzip
import io
import lzma
from datetime import UTC, datetime

import polars as pl
import pytest

from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_log

pytestmark = pytest.mark.usefixtures("any_size")

CLEAN = """\
user,item,ts,click,context.tab
007,12,1640995200000,1,home
zoë,13,1640995201000,0,my feed
"""
JSON_LINES = """\
{"user":"007","item":12,"ts":1640995200000,"click":true,"context":{"tab":"home"}}

{"user":"zoë","item":"13","ts":"2022-01-01T00:00:01Z","click":0,"context":{"tab":"my feed"}}
"""


def parquet(**changes):
    columns = {
        "user": pl.Series(["007", "zoë"], dtype=pl.Categorical),
        "item": [12, 13],
        "ts": [1640995200000, 1640995201000],
        "click": [True, False],
        "context": [{"tab": "home"}, {"tab": "my feed"}],
    }
    buffer = io.BytesIO()
    pl.DataFrame(columns | changes).write_parquet(buffer)
    return buffer.getvalue()


MOMENTS = pl.Series([datetime(2022, 1, 1, 0, 0, second, tzinfo=UTC) for second in (0, 1)])
SAME_LOG = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last newline": CLEAN.rstrip(),
    "other header case": CLEAN.replace("user,item", " User ,ITEM").replace("tab", "Tab"),
    "padded cells": CLEAN.replace(",", " , "),
    "all quoted": '"' + CLEAN.rstrip().replace(",", '","').replace("\n", '"\n"') + '"',
    "space before a quote": CLEAN.replace("my feed", ' "my feed"'),
    "blank rows": "\n" + CLEAN.replace("\n", "\n\n,,,,\n  \n"),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "trailing separator on one row": CLEAN.replace("home", "home,"),
    "title": "Clicks by user,,,,\n# exported by Ann, in May\n\n" + CLEAN,
    "separator hint": "sep=;\n" + CLEAN.replace(",", ";"),
    "two files joined": CLEAN.replace("zoë", CLEAN.splitlines()[0] + "\nzoë"),
    "ids as floats": CLEAN.replace(",12,", ",12.0,").replace(",13,", ",13.0,"),
    "gzip": gzip.compress(CLEAN.encode()),
    "json lines": JSON_LINES,
    "json lines from windows": "\ufeff" + JSON_LINES.replace("\n", "\r\n"),
    "json lines, gzip": gzip.compress(JSON_LINES.encode()),
    "parquet": parquet(),
    "parquet, gzip": gzip.compress(parquet()),
    "parquet, floats": parquet(item=[12.0, 13.0], click=[1.0, 0.0]),
    "parquet, datetimes": parquet(ts=MOMENTS.dt.replace_time_zone(None).dt.cast_time_unit("ns")),
    "parquet, time zone": parquet(ts=MOMENTS.dt.convert_time_zone("Asia/Kolkata")),
}


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    path = tmp_path_factory.mktemp("clean") / "log.csv"
    path.write_text(CLEAN, encoding="utf-8")
    return read_log(path)


@pytest.mark.parametrize("variant", SAME_LOG)
def test_a_log_reads_the_same_however_it_was_saved(save, clean, variant):
    log = read_log(save(SAME_LOG[variant]))
    assert log.rows.rows() == clean.rows.rows()
    assert (log.contexts, log.unused, log.digest) == (clean.contexts, [], clean.digest)


REFUSED = {
    "is empty": " \n",
    "line 3: byte 0xeb is not UTF-8": CLEAN.encode("cp1252"),
    "line 1: byte 0xff is not UTF-8": CLEAN.encode("utf-16"),
    "line 1: a NUL byte": "user,item".encode("utf-16-le"),
    "is a workbook": b"PK\x03\x04",
    "is compressed with xz": lzma.compress(CLEAN.encode()),
    "damaged gzip": gzip.compress(CLEAN.encode())[:-9],
    "not valid Parquet": parquet()[:-20],
    "is a JSON array": '[\n{"user": "u"}]',
    "the columns 'item' and 'Item' have the same name": CLEAN.replace("ts", "Item"),
    "has no header: line 1 holds data": CLEAN.partition("\n")[2],
    "line 3: 'zoë,13,1640995201000,0' has 4 cells": CLEAN.replace(",my feed", ""),
    "line 3: .* has 6 cells and the header has 5": CLEAN.replace("my feed", "my,feed"),
    "line 2: cannot read .*end each quoted cell": CLEAN.replace("home", '"home'),
    "line 4: click is 'x'": CLEAN.replace("home", '"two\nlines"').replace(",0,", ",x,"),
    "line 5: click is 'x'": "Title\n\n" + CLEAN.replace(",0,", ",x,"),
    "line 3: cannot read .*one whole JSON object": JSON_LINES[:-5],
    "line 1: cannot read '# May'.*JSON": "# May\n" + JSON_LINES,
    "line 4: an event must be a JSON object": JSON_LINES + "7",
    "line 3: click is empty": JSON_LINES.replace('"click":0,', ""),
    r"line 1: item is '\[12,13\]'; write one id": JSON_LINES.replace(":12", ":[12,13]"),
    "line 1: item is '1.5'; write one id": JSON_LINES.replace(":12", ":1.5").replace('"13"', "13"),
    "row 2: item is '13.5'; write one id": parquet(item=[12.0, 13.5]),
    "row 2: item is .*; write one id": parquet(item=[12.0, 2.0**53]),
    "line 2: .* has 6 cells": CLEAN.replace("home", "a,b").replace(",my feed", ""),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_broken_file_is_refused_with_the_cause(save, message):
    with pytest.raises(FreshrankError, match=rf"(?s)data\.csv.*{message}"):
        read_log(save(REFUSED[message]))


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FreshrankError, match=r"cannot read .*none\.csv: No such file"):
        read_log(tmp_path / "none.csv")


def test_columns_that_are_not_mapped_are_never_refused(save):
    log = read_log(
        save(CLEAN.replace("tab\n", "tab,x,X\n").replace("e\n", "e,1,\n").replace("d\n", "d,,2\n"))
    )
    assert (log.counts, log.unused) == ((2, 1, 0), ["x"])
    log = read_log(save(JSON_LINES.replace('"home"', '"home","app":{"os":"ios"},"ads":[{"id":1}]')))
    assert log.contexts[0] == {"app.os": "ios", "tab": "home"}


def test_a_quote_inside_a_bare_cell_is_text(save):
    log = read_log(save(CLEAN.replace("home", '12" vinyl').replace("my feed", '7" vinyl')))
    assert log.contexts == [{"tab": '12" vinyl'}, {"tab": '7" vinyl'}]


def test_json_ids_keep_their_digits_whatever_else_the_column_holds(save):
    ids = [2**64 + 1, 7.0, '"7.0"', '"007"']
    lines = (f'{{"user":{id},"item":{2**64 + 1},"ts":0,"click":1,"x":{{"y":[]}}}}' for id in ids)
    log = read_log(save("\n".join(lines)))
    assert log.rows["user"].to_list() == [str(2**64 + 1), "7", "7.0", "007"]
    assert log.rows["item"][0] == str(2**64 + 1)
    assert log.unused == ["x"]
