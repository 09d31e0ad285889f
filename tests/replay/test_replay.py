"""Flat logs through the whole core."""

from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pytest

from freshrank.config import load_settings
from freshrank.config.models import ModelName
from freshrank.errors import FreshrankError
from freshrank.inputs.files import read_attributes, read_log
from freshrank.replay.run import replay
from freshrank.state.users.record import MAX_JOURNAL
from tests.driver import small_settings

START = 1_767_225_600_000
ITEMS = {f"item-{n}": {"tag": f"tag-{n % 3}", "length": n + 0.5} for n in range(12)}
USERS = {f"user-{n}": {"country": f"c{n % 2}"} for n in range(6)}

every_model = pytest.mark.parametrize("model", get_args(ModelName))


def random_rows(count=400, gaps_s=(0, 1, 2, 7), start=START):
    random = np.random.default_rng(0)
    item = random.integers(len(ITEMS), size=count)
    return pl.DataFrame(
        {
            "user": random.choice(list(USERS), count),
            "item": np.array(list(ITEMS))[item],
            "ts": start + 1000 * random.choice(gaps_s, count).cumsum(),
            "click": random.random(count) < np.where(item % 2, 0.8, 0.2),
            "dislike": random.random(count) < 0.15,
            "context.tab": random.choice(["home", "news"], count),
        }
    )


def run(rows, model="ftrl", on_rows=lambda count: None, **flags):
    rows.write_csv("log.csv")
    settings = small_settings(**{"model": model, "window": "10s"} | flags)
    return replay(settings, read_log(Path("log.csv")), ITEMS, USERS, on_rows)


def scores(rows, model="ftrl", **flags):
    return np.column_stack(run(rows, model, **flags).scores)


def flipped(rows, which):
    return rows.with_columns(pl.col("click", "dislike") ^ pl.Series(which))


@pytest.mark.parametrize("delay", ["0", "10s", "30s"])
def test_every_row_and_label_is_learned_once_whether_early_on_time_or_late(delay):
    rows, progress = random_rows(), []
    rows = pl.concat([rows, rows.head(20)])  # repeated rows are separate impressions
    result = run(rows, on_rows=progress.append, feedback_delay=delay)
    learned = result.learned
    assert learned.impressions == sum(progress) == rows.height
    assert (learned.clicks, learned.dislikes) == (rows["click"].sum(), rows["dislike"].sum())
    assert not any(result.skipped.values())
    assert result.click.auc > 0.65


def test_scores_come_in_the_order_of_the_input_not_of_time():
    rows = random_rows(gaps_s=(1, 2))
    np.testing.assert_array_equal(scores(rows.reverse()), scores(rows)[::-1])


@every_model
@pytest.mark.parametrize("delay_s", [0, 10, 25])
def test_flipping_later_labels_changes_no_earlier_prediction(model, delay_s):
    rows = random_rows()
    ts = rows["ts"].to_numpy()
    honest = scores(rows, model, feedback_delay=f"{delay_s}s")
    other = scores(flipped(rows, ts >= ts[250]), model, feedback_delay=f"{delay_s}s")

    # Feedback is known from its own instant on; a missing click, when the window closes.
    before = ts < ts[250] + 1000 * delay_s
    np.testing.assert_allclose(other[before], honest[before], rtol=0, atol=1e-6)
    assert np.abs(other[~before] - honest[~before]).max() > 0.01


@every_model
@pytest.mark.parametrize("delay", ["0", "10s"])
def test_a_rows_own_labels_never_change_its_prediction(model, delay):
    rows = random_rows(300)
    rows = pl.concat([rows, rows.tail(1), rows.tail(1)])  # twins share user, item and instant
    honest = scores(rows, model, feedback_delay=delay)
    for row in (150, 151, 299, 300, 301):
        other = scores(flipped(rows, np.arange(rows.height) == row), model, feedback_delay=delay)
        np.testing.assert_allclose(other[row], honest[row], rtol=0, atol=1e-6)


@every_model
@pytest.mark.parametrize("delay", ["0", "10s", "30s"])
def test_predictions_do_not_depend_on_the_size_of_the_batches(model, delay, monkeypatch):
    whole = scores(random_rows(), model, feedback_delay=delay)
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 23)
    np.testing.assert_allclose(scores(random_rows(), model, feedback_delay=delay), whole, atol=1e-4)


def test_a_user_with_more_rows_at_one_instant_than_a_journal_holds_has_them_all_predicted():
    rows = random_rows(MAX_JOURNAL + 100, gaps_s=(0,)).with_columns(user=pl.lit("bot"))
    assert (run(rows).scores.p_click > 0).all()


@every_model
def test_with_state_a_later_log_continues_where_the_last_one_ended(model, tmp_path):
    first, later = random_rows(), random_rows(200, start=START + 86_400_000)
    run(first, model, state=tmp_path / "state")
    continued = run(later, model, state=tmp_path / "state")
    assert continued.learned.impressions == 600
    assert continued.click.log_loss < run(later, model).click.log_loss - 0.02
    if model == "ftrl":  # a deep model also steps on its last, partial minibatch
        in_one_go = scores(pl.concat([first, later]))[first.height :]
        np.testing.assert_array_equal(np.column_stack(continued.scores), in_one_go)


@pytest.mark.parametrize("rows", [random_rows(), random_rows(50, start=START + 60_000)])
def test_with_state_the_same_or_an_older_log_is_refused(rows, tmp_path):
    run(random_rows(), state=tmp_path / "state")
    with pytest.raises(FreshrankError, match="already learned this log or later events"):
        run(rows, state=tmp_path / "state")


def test_a_replay_that_is_interrupted_leaves_the_state_as_it_was(tmp_path):
    def interrupt(count):
        raise KeyboardInterrupt

    later = random_rows(200, start=START + 86_400_000)
    for name in ("interrupted", "untouched"):
        run(random_rows(), state=tmp_path / name)
    with pytest.raises(KeyboardInterrupt):
        run(later, state=tmp_path / "interrupted", on_rows=interrupt)
    np.testing.assert_array_equal(
        scores(later, state=tmp_path / "interrupted"), scores(later, state=tmp_path / "untouched")
    )


def test_wide_deep_beats_tuned_vowpal_wabbit_on_movielens(real_logs):
    folder = real_logs / "movielens"
    settings = load_settings(model="wide-deep", window="10s", feedback_delay="10s", device="cpu")
    items = read_attributes(folder / "items.csv", "item")
    result = replay(settings, read_log(folder / "log.csv"), items, {})
    assert result.learned.impressions == 100_836
    assert result.click.log_loss < 0.5565
    assert result.dislike.log_loss < 0.3165
    assert result.click.mean_p == pytest.approx(result.click.rate, rel=0.03)
