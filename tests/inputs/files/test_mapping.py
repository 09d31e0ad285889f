"""Columns under other names, and the publishers' own files."""

from pathlib import Path

import polars as pl
import pytest

from freshrank.cli.options import log_flags
from freshrank.config import load_settings
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes, read_log

CLEAN = "user,item,ts,click,context.tab\nann,a,1000,1,home\nbob,b,2000,0,news\n"
THEIRS = "UID,sku,item,when,tapped,page\nann,a,Shoe,1000,1,home\nbob,b,Hat,2000,0,news\n"
MAPPED = "user=UID,item=sku,ts=when,click=tapped,context.tab=page"


def mapped(*columns, file_format=None):
    return load_settings(log=log_flags(file_format, list(columns), None))


def test_mapped_columns_give_the_clean_log_and_a_shadowed_one_is_unused(save):
    log = read_log(save("Export of May\n" + THEIRS), mapped(MAPPED))
    assert log.digest == read_log(save(CLEAN)).digest
    assert log.unused == ["item"]


def test_flags_add_to_the_settings_file_and_win_over_it(save):
    Path("freshrank.toml").write_text(
        '[log.columns]\nuser = "uid"\nitem = "sku"\nts = "wrong"\ncontext.tab = "page"\n'
    )
    log = read_log(save(THEIRS), mapped("ts=when", "click=tapped"))
    assert log.digest == read_log(save(CLEAN)).digest


def test_a_mapped_column_may_be_nested(save, tmp_path):
    frame = pl.DataFrame([{"by": {"who": {"id": 7}, "age": 3}, "item": "a", "ts": 0, "click": 1}])
    frame.write_parquet(tmp_path / "log")
    for path in (tmp_path / "log", save(frame.write_ndjson())):
        log = read_log(path, mapped("user=by.who.id"))
        assert log.rows["user"].to_list() == ["7"]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("usr=uid", "'usr' is not a field"),
        ("user", "has no '='"),
        ("user=", "needs the name of a column"),
        ("user=uid,user=sku", "given as both 'uid' and 'sku'"),
        ("user=uid", "no 'ts' column.*--column ts=NAME: 'UID', 'sku'"),
        (MAPPED + ",dislike=hid", "no 'hid' column"),
        (MAPPED + ",dislike=tapped", "click and dislike would both be read from .*'tapped'"),
        (MAPPED + ",context.x=tapped", "'tapped' is one of the log's own fields"),
        (MAPPED + ",position=item", "line 2: item is 'Shoe'"),
    ],
)
def test_a_mapping_that_does_not_fit_is_refused(save, columns, message):
    with pytest.raises(FreshrankError, match=message):
        read_log(save(THEIRS), mapped(columns))


@pytest.mark.parametrize(
    ("header", "columns"), [("sku", "item=sku"), ("item", "item=sku"), ("id", "item_key=id")]
)
def test_an_attribute_file_has_the_logs_name_for_its_ids_or_ours_or_its_own(save, header, columns):
    assert read_attributes(save(f"{header},x\na,1\n"), "item", mapped(columns)) == {"a": {"x": 1}}


def test_movielens_ratings_become_labels_and_titles_years(save):
    rows = "".join(f"1,2,{stars},964982703\n" for stars in ("0.5", "2.0", "2.5", "3.5", "4.0"))
    path = save("userId,movieId,rating,timestamp\n" + rows)
    log = read_log(path, mapped(file_format="movielens")).rows
    assert log["click"].to_list() == [False, False, False, False, True]
    assert log["dislike"].to_list() == [True, True, False, False, False]
    assert log["ts"][0] == 964_982_703_000
    with pytest.raises(FreshrankError, match="add --format movielens"):
        read_log(path)
    with pytest.raises(FreshrankError, match="line 6: rating is '8'"):
        read_log(save(path.read_text().replace("4.0", "8")), mapped(file_format="movielens"))

    movies = save('movieId,title,genres\n1,"Tide, The (2001) (1995)",Comedy|War\n2,Nine,Drama\n')
    assert read_attributes(movies, "item", mapped(file_format="movielens")) == {
        "1": {"year": 1995, "genres": ["Comedy", "War"]},
        "2": {"genres": "Drama"},
    }


def test_kuairands_user_features_are_read_and_its_video_statistics_refused(save):
    header = "user_id,user_active_degree,follow_user_num_range,fans_user_num_range,onehot_feat0"
    users = save(header + ',register_days_range\n7,full_active,500+,"[1,10)",1,730+\n')
    assert read_attributes(users, "user", mapped(file_format="kuairand")) == {
        "7": {"activity": "full_active", "follows": "500+", "fans": "[1,10)", "registered": "730+"}
    }
    with pytest.raises(FreshrankError, match="holds outcomes, such as 'play_cnt'"):
        read_attributes(
            save("video_id,counts,play_cnt\n1,2,3\n"), "item", mapped(file_format="kuairand")
        )


@pytest.mark.parametrize(
    ("name", "context", "columns"),
    [
        ("kuairand", ["Play_Time_ms"], []),
        ("kuairand", ["is_like"], []),
        ("kuairand", ["is_click"], ["click=long_view"]),
        ("kuairand", [], ["context.stay=comment_stay_time"]),
        ("movielens", ["rating"], ["click=seen"]),
    ],
)
def test_an_outcome_is_refused_as_context(save, name, context, columns):
    with pytest.raises(FreshrankError, match=r"is an outcome .* would leak the label"):
        read_log(save(CLEAN), mapped(*columns, file_format=name), context)


@pytest.mark.parametrize(
    ("name", "file"),
    [("kuairand", "log_standard_excerpt.csv"), ("movielens", "ratings_excerpt.csv")],
)
def test_the_publishers_rows_are_rows_of_the_converted_log(real_logs, name, file):
    def spelled_out(log):
        tabs = pl.Series([repr(context) for context in log.contexts])
        return log.rows.with_columns(context=tabs.gather(log.rows["context"]))

    folder = real_logs / name
    published = read_log(folder / "as-published" / file, mapped(file_format=name))
    converted = spelled_out(read_log(folder / "log.csv"))
    assert published.counts.shown > 4000
    assert spelled_out(published).join(converted, converted.columns, "anti").is_empty()


def test_kuairands_video_features_are_the_converted_ones(real_logs):
    folder = real_logs / "kuairand"
    path = folder / "as-published" / "video_features_basic_excerpt.csv"
    published = read_attributes(path, "item", mapped(file_format="kuairand"))
    converted = read_attributes(folder / "items.csv", "item", mapped(file_format="kuairand"))
    assert len(published) == 1897
    assert published == {item: converted[item] for item in published}


def test_kuairand_has_its_known_counts(real_logs):
    log = read_log(real_logs / "kuairand" / "log.csv")
    assert log.rows.height == 228_329
    assert log.rows.select(pl.col("click", "dislike").sum()).row(0) == (100_900, 190)
    assert read_attributes(real_logs / "kuairand" / "users.csv", "user")["0"]["fans"] == "[100,1k)"
