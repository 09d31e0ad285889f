"""Models that the released commit trained, of every kind and of odd sizes, go on learning."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.inputs.files import read_attributes, read_log
from freshrank.replay.run import replay
from tests import released
from tests.simulated_log import simulated_log

SMALL = {"embedding_rows": 1 << 12, "counter_rows": 1 << 18, "minibatch": 32}
ODD = {"size": 6, "heads": 3, "attention_units": 5}
CASES = {
    "ftrl": {"model": "ftrl"},
    "wide-deep": {"model": "wide-deep", "deep": SMALL | {"layers": [9, 7, 5], "embedding_size": 3}},
    "dfn": {"model": "dfn", "history": 7, "deep": SMALL | {"layers": [11, 6]}, "dfn": ODD},
    "dfn without layers": {"model": "dfn", "deep": SMALL | {"layers": []}, "dfn": ODD},
    "profiles": {"model": "wide-deep", "deep": SMALL},
}
USERS, ITEMS, TRIBES, AT_ONCE = 300, 200, 4, 200

# Run by the release in each folder. `state` stays as the first log left it.
REPLAYS = """
import json, os, shutil
from unittest.mock import patch
from freshrank.cli import app

def replay(*arguments):
    users = ["--users", "users.csv"] * os.path.exists("users.csv")
    app(["replay", "--items", "../items.csv", *users, *arguments], standalone_mode=False)

for folder, settings in json.loads(sys.argv[1]).items():
    os.chdir(folder)
    variables = {f"FRESHRANK_{k.upper()}": json.dumps(v).strip('"') for k, v in settings.items()}
    with patch.dict(os.environ, variables):
        replay("../first.csv", "--state", "state")
        shutil.copytree("state", "continued")
        replay("../second.csv", "--state", "continued", "--predictions", "theirs.csv")
"""


def settings_of(case):
    return CASES[case] | {"window": "10s", "learned_retrieval": False}


def tribes(kind, count):
    numbers = np.arange(count)
    return pl.DataFrame(
        {
            kind: [f"{kind[0]}{n}" for n in numbers],
            "tribe": [f"{kind}{n % TRIBES}" for n in numbers],
        }
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The second log begins with first showings at one moment, so before any of its labels."""
    folder, log = tmp_path_factory.mktemp("released"), simulated_log(6000, 0, USERS, ITEMS)
    first, second = log[:4000], log[4000:].with_columns(pl.col("ts") + 120_000)
    second = second.filter(pl.struct("user", "item").is_first_distinct())
    second = second.join(first, ["user", "item"], "anti", maintain_order="left")
    first.write_csv(folder / "first.csv")
    second.with_columns(pl.col("ts").clip(second["ts"][AT_ONCE])).write_csv(folder / "second.csv")
    tribes("item", ITEMS).write_csv(folder / "items.csv")
    for case in CASES:
        (folder / case).mkdir()
    tribes("user", 20 * USERS).write_csv(folder / "profiles" / "users.csv")
    cases = {str(folder / case): settings_of(case) for case in CASES}
    released.run(released.check_out(), json.dumps(cases), code=REPLAYS)
    return folder


def replayed(folder, case, log):
    settings, users = load_settings(**settings_of(case)), folder / case / "users.csv"
    state = Path(shutil.copytree(folder / case / "state", log.stem))
    return replay(
        settings.model_copy(update={"state": state}),
        read_log(log),
        read_attributes(folder / "items.csv", "item"),
        read_attributes(users, "user") if users.exists() else {},
    )


def log_loss(labels, chances):
    return -np.log(np.where(labels, chances, 1 - chances)).mean()


@pytest.mark.parametrize("case", CASES)
def test_a_model_predicts_what_it_did_and_then_learns_as_well(folder, case):
    theirs = pl.read_csv(folder / case / "theirs.csv").select("p_click", "p_dislike", "score")
    theirs, ours = theirs.to_numpy(), replayed(folder, case, folder / "second.csv")
    errors = np.abs(np.column_stack(ours.scores) - theirs)[:AT_ONCE]
    assert theirs[:AT_ONCE, 0].std() > 0.1
    if case == "profiles":
        # A profile is now crossed with the item. Those crosses bring a little variance, and a few
        # share a hashed FTRL weight with an older feature.
        assert np.quantile(errors, 0.9) < 5e-4 and errors.max() < 0.03
    else:
        assert errors.max() < 1e-5
    assert ours.click.log_loss < log_loss(ours.labels[:, 0], theirs[:, 0]) + 0.002


def test_an_upgraded_model_learns_the_crosses_that_it_never_had(folder):
    """Users who are new click the items of their own tribe."""
    log = simulated_log(4000, 1, 20 * USERS, ITEMS).with_columns(pl.col("ts") + 10**7)
    user, item = (log[name].str.slice(1).cast(int).to_numpy() for name in ("user", "item"))
    chances = np.where(user % TRIBES == item % TRIBES, 0.8, 0.2)
    clicks = np.random.default_rng(0).random(log.height) < chances
    log.with_columns(click=clicks.astype(int)).write_csv("tribes.csv")
    found = replayed(folder, "profiles", Path("tribes.csv")).scores.p_click
    late = slice(log.height // 2, None)
    assert (
        log_loss(clicks[late], found[late]) < log_loss(clicks[late], chances[late]) + 0.08
    )  # 0.19 without them
