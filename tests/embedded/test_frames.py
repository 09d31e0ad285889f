"""`Learner.learn` on paths and on pandas and polars frames."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from freshrank import FreshrankError
from freshrank.inputs.files import frames, read_attributes, read_log
from tests.simulated_log import as_event_log, simulated_log

LOG = simulated_log(300)
ITEMS = pl.DataFrame({"item": [f"i{n}" for n in range(60)], "tag": np.arange(60) % 3})
USERS = pl.DataFrame({"user": ["u0", "u1"], "country": ["DE", None]})


def in_pandas(frame):
    return pd.DataFrame(frame.to_dict(as_series=False))


def in_file(frame):
    frame.write_csv(name := f"{len(frame)}.csv")
    return name


def test_a_path_and_every_kind_of_frame_give_the_same_figures(new_learner, monkeypatch):
    monkeypatch.setattr(frames, "FRAME_ROWS", 64)
    forms = in_file, lambda frame: Path(in_file(frame)), pl.DataFrame, pl.LazyFrame, in_pandas
    first, *others = (
        new_learner().learn(form(LOG), items=form(ITEMS), users=form(USERS)) for form in forms
    )
    assert first.rows == first.learned.impressions == LOG.height
    assert first != new_learner().learn(LOG)
    for figures in others:
        assert replace(figures, misfits=first.misfits) == first  # those name their file
        assert figures.predictions().equals(first.predictions())


LOGS = {
    "nullable": lambda log: log.convert_dtypes(),
    "objects": lambda log: log.astype(object),
    "categories": lambda log: log.astype({"user": "category", "context.tab": "category"}),
    "booleans": lambda log: log.astype({"click": bool, "dislike": "boolean"}),
    "gaps": lambda log: log.assign(dislike=log["dislike"].replace(0, np.nan)),
    "naive times": lambda log: log.assign(ts=pd.to_datetime(log["ts"], unit="ms")),
    "zoned times": lambda log: log.assign(
        ts=pd.to_datetime(log["ts"], unit="ms", utc=True).dt.tz_convert("Asia/Tokyo")
    ),
    "timestamp objects": lambda log: log.assign(
        ts=pd.to_datetime(log["ts"], unit="ms", utc=True).astype(object)
    ),
    "named index": lambda log: log.set_index(["user", "ts"]),
    "filtered index": lambda log: log.set_axis(range(900, 0, -3)),
    "nested context": lambda log: log.assign(context=[{"tab": t} for t in log.pop("context.tab")]),
    "unused objects": lambda log: log.assign(other=object(), span=pd.Timedelta(1)),
}


@pytest.mark.parametrize("form", LOGS)
def test_pandas_types_mean_what_the_plain_ones_do(form):
    assert read_log(LOGS[form](in_pandas(LOG))).digest == read_log(LOG).digest


def test_pandas_lists_arrays_and_gaps_are_attributes_and_slates():
    items = pd.DataFrame(
        {
            "tags": [["a", "b"], np.array(["c"]), ("d", "e"), None],
            "size": pd.array([1, None, 3, 4], "Int64"),
            "mixed": [np.int64(1), "x", np.nan, pd.NA],
        },
        index=pd.Index([1, 2, 3, 4], name="item"),
    )
    assert dict(read_attributes(items, "item")) == {
        "1": {"tags": ["a", "b"], "size": 1, "mixed": 1},
        "2": {"tags": "c", "mixed": "x"},
        "3": {"tags": ["d", "e"], "size": 3},
        "4": {"size": 4},
    }
    events = as_event_log(LOG)
    assert read_log(in_pandas(events)).digest == read_log(events).digest
    slates = pd.DataFrame({"type": "impression", "user": 1, "ts": [0], "items": [np.arange(3)]})
    assert read_log(slates).rows["item"].to_list() == ["0", "1", "2"]


def test_a_bad_frame_is_refused_whole_and_its_cell_is_named(learner):
    learner.impression("ann", ["a"], ts=0)
    bad = in_pandas(LOG)
    bad.loc[7, "click"] = 2
    for complaint, log, items in [
        ("the log, row 7: click is '2'", bad, None),
        ("the log has no 'ts' column", LOG.drop("ts"), None),
        ("the log has no rows", in_pandas(LOG)[:0], None),
        ("a pandas or polars frame, not list", LOG.to_dicts(), None),
        ("cannot read missing.csv", "missing.csv", None),
        ("the table of items has no 'item' column", LOG, USERS),
        ("the table of items, row 0: item is", LOG, in_pandas(ITEMS).assign(item=object())),
    ]:
        with pytest.raises(FreshrankError, match=complaint):
            learner.learn(log, items=items)
    assert (learner.status().lag, learner.clock) == (1, None)


def test_learn_goes_on_from_calls_and_earlier_logs_but_never_back(learner):
    learner.impression("ann", ["a"], ts=0)
    for part in (LOG[:100], LOG[100:]):
        figures = learner.learn(part, context="context.tab")
    assert (figures.rows, figures.learned.impressions) == (200, 301)
    assert not any(figures.skipped.values())

    instant = LOG[:3].with_columns(ts=learner.clock)
    learner.learn(instant)
    learner.learn(instant.with_columns(user=pl.lit("bob")))
    for log in (LOG, instant):
        with pytest.raises(FreshrankError, match="already learned this log or later events"):
            learner.learn(log)


def test_pandas_is_not_imported_and_needs_no_pyarrow():
    script = """
import sys
sys.modules["pyarrow"] = None
from freshrank.inputs.files import read_log
import freshrank.learner
assert "pandas" not in sys.modules
import pandas as pd
frame = pd.DataFrame({"user": ["a"], "item": "b", "ts": pd.Timestamp("2026-01-01"), "click": 1})
assert read_log(frame).counts == (1, 1, 0)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
