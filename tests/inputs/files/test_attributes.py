import polars as pl
import pytest

from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes


def test_the_last_row_wins_and_empty_cells_are_left_out(save, any_size):
    path = save("item,author,tags\n007,old,x\n7,,a| b |\n007,new,\n8,,\n")
    assert read_attributes(path, "item") == {
        "007": {"author": "new"},
        "7": {"tags": ["a", "b"]},
        "8": {},
    }


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", "-2.5", "3.0", "", "1e-05"], [1, -2.5, 3, None, 1e-05]),
        (["1.234", "1.5"], [1.234, 1.5]),
        (["1", "007"], ["1", "007"]),
        (["1", "x"], ["1", "x"]),
        (["1", "12e45"], ["1", "12e45"]),
        (["1", "2|3"], ["1", ["2", "3"]]),
        (["9007199254740993", "9" * 30], [9007199254740993, "9" * 30]),
        (["1", "NA", "NaN", "#DIV/0!", r"\N"], [1, None, None, None, None]),
        (["１２．５", "−3"], [12.5, -3]),
        (["１２", "x"], ["１２", "x"]),
        (["DE", "NA"], ["DE", "NA"]),
        (["TRUE", "false"], [True, False]),
        (["0,5", "1,234", "2"], [0.5, 1.234, 2]),
    ],
)
def test_the_whole_column_decides_what_its_cells_are(save, any_size, cells, values):
    rows = "".join(f"{number};{cell}\n" for number, cell in enumerate(cells))
    found = [row.get("x") for row in read_attributes(save("user;x\n" + rows), "user").values()]
    assert repr(found) == repr(values)  # unlike ==, this tells 3 from 3.0 and 1 from True


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("item,x\na,1\nb,2\nc,about 3\n", "line 4: x is 'about 3'; so the whole column is read as"),
        ("item,x\na,12 kg\nb,3 kg\n", "line 2: x is '12 kg'; so the whole"),
        ("item,tag\na,x\na,y\nb,x\nb,x\n", "1 rows are replaced by later ones for the same item"),
        ("item,x\n", "has no rows"),
        ("item,x,y,z\na,1,1,a\nb,2,2,b\nc,007,3|4,1\n", ""),
    ],
)
def test_numbers_do_not_become_text_nor_rows_get_lost_in_silence(save, text, warning):
    said = " ".join(read_attributes(save(text), "item").warnings)
    assert warning in said
    assert bool(warning) == bool(said) == ("data.csv" in said)


def test_parquet_and_json_keep_their_types(save, any_size, tmp_path):
    frame = pl.DataFrame(
        {
            "item": [1, 2],
            "code": ["10", "a|b"],
            "ms": [8700.0, None],
            "ad": [True, False],
            "tags": [["x", "y"], []],
            "sizes": [[1.5, 2.0], [3.0]],
        }
    )
    frame.with_columns(pl.col("ms").fill_null(float("nan"))).write_parquet(tmp_path / "items")
    expected = {
        "1": {"ad": True, "code": "10", "ms": 8700, "sizes": [1.5, 2], "tags": ["x", "y"]},
        "2": {"ad": False, "code": ["a", "b"], "sizes": 3},
    }
    assert repr(dict(read_attributes(tmp_path / "items", "item"))) == repr(expected)
    assert repr(dict(read_attributes(save(frame.write_ndjson()), "item"))) == repr(expected)


def test_json_may_nest_its_attributes_as_the_items_topic_does(save):
    path = save('{"item":"a","attributes":{"author":"x"}}\n{"item":"b","attributes":null}')
    assert read_attributes(path, "item") == {"a": {"author": "x"}, "b": {}}


@pytest.mark.parametrize(
    "text",
    [
        """item,tags\na,"['x', ""it's""]"\nb,[]\nc,['z']\n""",
        """item,tags\na,"['x' ""it's""]"\nb,\nc,['z']\n""",
        """item,tags\na,"[""x"",""it's""]"\nb,NaN\nc,"[""z""]"\n""",
        "item\ttags:token_seq\na\tx it's\nb\t\nc\tz\n",
    ],
    ids=["pandas", "numpy", "json", "recbole"],
)
def test_a_list_that_is_printed_in_a_cell_is_a_list(save, any_size, text):
    expected = {"a": {"tags": ["x", "it's"]}, "b": {}, "c": {"tags": "z"}}
    assert read_attributes(save(text), "item") == expected


def test_a_row_may_remove_its_item(save):
    items = read_attributes(save("item,x,removed\na,1,\nb,2,no\nb,2,TRUE\nc,3,false\n"), "item")
    assert (items, items.removed) == ({"a": {"x": 1}, "c": {"x": 3}}, {"b"})


@pytest.mark.parametrize("numbers", [(0, 1), (7, 2)])
def test_a_data_frames_row_numbers_are_not_an_attribute(save, numbers):
    assert read_attributes(save(",item,x\n{},a,1\n{},b,2\n".format(*numbers)), "item") == {
        "a": {"x": 1},
        "b": {"x": 2},
    }


def test_a_file_may_have_no_attributes_or_no_rows(save):
    assert read_attributes(save("item\na\n"), "item") == {"a": {}}
    assert read_attributes(save("item,x\n"), "item") == {}


def test_a_row_may_have_as_many_values_as_a_message(save):
    path = save("item,x\na," + "|".join("x" * 256))
    assert read_attributes(path, "item") == {"a": {"x": ["x"] * 256}}


REFUSED = {
    "has no 'item' column": "user,x\nu,1\n",
    "line 3: item is empty": "item,x\na,1\n,2\n",
    "line 2: x is '1,234'; write a number as 1234.5": "item;x\na;1,234\nb;5\n",
    "line 3: x is '62,7'; .*several values as": 'item,x\na,1\nb,"62,7"\n',
    "line 2: x is '1.234.567'": "item,x\na,1.234.567\n",
    "line 2: column 3 is 'y'; give that column a header": "item,x,\na,1,y\n",
    "line 3: x is 'inf'; write a finite number": "item,x\na,1\nb,inf\n",
    "line 2: x is '87.433'; .*may group thousands": "item;x\na;87.433\nb;900\n",
    "line 3: item is 'Total'; remove the row of totals": "item,x\na,1\nTotal,1\n",
    r"line 3: x is '\(3.5\)'; write a negative number": "item,x\na,1\nb,(3.5)\n",
    "line 3: x is '1.234,5'; .*without grouping": "item;x\na;0,5\nb;1.234,5\n",
    "line 3: item is '1.202'; a spreadsheet has grouped": "item;x\n7;1\n1.202;1\n",
    "line 1 has no 'item' column, but line 2": "Ids,Values\nitem,x\na,1\n",
    "line 1: .*JSON has no NaN": '{"item": "a", "x": NaN}',
    "a row for each property; pivot it": "item,property,value\na,kind,x\na,size,1\n",
    "line 2: x cannot be kept: the row has 257 values": "item,x\na," + "|".join("x" * 257),
    "line 2: x .*the row's values take 300,008 bytes": "item,x\na," + "x" * 300_000,
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_wrong_or_ambiguous_file_is_refused(save, message):
    with pytest.raises(FreshrankError, match=message):
        read_attributes(save(REFUSED[message]), "item")
