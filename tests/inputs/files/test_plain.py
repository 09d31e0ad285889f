"""The fast way through a block reads what the slow ways read."""

import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.errors import FreshrankError
from freshrank.inputs.files import delimited, read_log
from freshrank.inputs.files.plain import parse_plain

CELLS = ["0", "7", "12", "007", "9" * 18, "9" * 19, "-1", "1.0", "", " 3", "a b", "é\u3000", r"\N"]


@given(st.lists(st.tuples(*[st.sampled_from(CELLS)] * 2), min_size=1, max_size=4), st.booleans())
def test_each_cell_is_its_trimmed_text(rows, ends_its_line):
    block = "\n".join(f"{left};5;{right}" for left, right in rows) + "\n" * ends_its_line
    left, middle, right = parse_plain(block, ";", 3)
    assert middle.cells.to_list() == [5] * len(rows)
    for piece, cells in zip((left, right), zip(*rows, strict=True), strict=True):
        expected = [None if cell in ("", r"\N") else cell.strip() for cell in cells]
        assert piece.cells.cast(pl.String).to_list() == expected
        assert piece.cells.dtype.is_integer() == (set(cells) <= {"0", "7", "12", "9" * 18})


@pytest.mark.parametrize("block", ["1,2\n3\n", "1,2,3\n", "1,2\n\n3,4\n", '1,"2"\n', "a,b\n"])
def test_other_blocks_are_left_to_the_slow_ways(block):
    assert parse_plain(block, ",", 2) is None


@pytest.mark.parametrize(
    "row",
    [
        "7,8,1700000000,1,3,4",
        "7,8,1700000000,2,3,4",
        "7,8,1700000000000,1,3,4",
        "7,8,17,1,3,4",
        "7,8,1700000000,1,99999999999,4",
        "07,x,1700000000.5,yes,,a",
    ],
)
def test_a_log_of_numbers_gives_the_same_rows_or_the_same_error(save, any_size, monkeypatch, row):
    path = save(f"user,item,ts,click,position,context.tab\n1,2,1600000000,0,0,1\n{row}\n")

    def outcome():
        try:
            log = read_log(path)
        except FreshrankError as error:
            return str(error)
        return log.rows.schema, log.rows.rows(), log.contexts, log.digest

    fast = outcome()
    monkeypatch.setattr(delimited, "parse_plain", lambda *_: None)
    assert fast == outcome()
