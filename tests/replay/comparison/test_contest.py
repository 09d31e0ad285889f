"""Every contender meets the same terms, and none sees the future."""

from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl
import pytest
from river import linear_model, optim

from freshrank.config.models import ModelName
from freshrank.inputs.files import read_log
from freshrank.replay import run as replay_module
from freshrank.replay.comparison import contest
from freshrank.replay.comparison.baselines import PRIOR_ROWS, RIVER_ALPHA
from freshrank.replay.comparison.classes import UserClass
from freshrank.replay.comparison.contenders import FROZEN, NIGHTLY, POPULARITY, RIVER
from freshrank.replay.comparison.results import judge
from freshrank.schema.keys import keys_of
from freshrank.state.items.stats import Items
from freshrank.state.users.sequences import MIN_GAPS
from tests.driver import small_settings
from tests.simulated_log import START_MS, simulated_log

ITEMS = {f"i{n}": {"tag": f"tag-{n % 3}"} for n in range(20)}
USERS = {f"u{n}": {"country": f"c{n % 2}"} for n in range(15)}
# In whole seconds, so that rows, feedback and closing windows often share an instant.
LOG = simulated_log(400, users=15, items=20).with_columns(
    ts=START_MS + (pl.col("ts") - START_MS) // 500 * 1000
)
TS, CLICK = LOG["ts"].to_numpy(), LOG["click"].to_numpy()


@pytest.fixture(autouse=True)
def _few_dislikes_suffice_and_batches_are_small(monkeypatch):
    monkeypatch.setattr(contest, "MIN_DISLIKES", 1)
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 150)


def arguments(rows, **flags):
    rows.write_csv("log.csv")
    settings = small_settings(**{"model": "ftrl", "window": "10s"} | flags)
    return settings, read_log(Path("log.csv")), ITEMS, USERS


def run(rows=LOG, only=contest.RIVALS, **flags):
    return contest.run_contest(*arguments(rows, **flags), only=only)[1]


def flipped(which):
    return LOG.with_columns(pl.col("click", "dislike") ^ pl.Series(which.astype(int)))


def test_each_model_predicts_as_it_does_in_a_replay_of_its_own():
    outcome = run()
    assert set(outcome.predicted) == {*get_args(ModelName), RIVER, POPULARITY, FROZEN, NIGHTLY}
    for model in get_args(ModelName):
        alone = replay_module.replay(*arguments(LOG, model=model))
        np.testing.assert_allclose(outcome.predicted[model], alone.scores.predicted, atol=1e-6)


@pytest.mark.parametrize("delay_s", [0, 10, 25])
def test_a_rows_own_and_later_labels_change_neither_its_predictions_nor_its_classes(delay_s):
    honest = run(feedback_delay=f"{delay_s}s")
    row = next(row for row in range(100, 200) if TS[row - 1] < TS[row] < TS[row + 1])
    since_s = (TS - TS[row]) / 1000
    other = run(flipped(since_s >= 0), feedback_delay=f"{delay_s}s")
    before_the_window_closes = since_s < 10
    before_the_feedback = (since_s < delay_s) | (since_s == 0)
    del honest.predicted[NIGHTLY]  # which has nothing to say on the first day
    for name, predicted in honest.predicted.items():
        # Ours also read the user's history, where a click shows at once.
        same = before_the_window_closes if name in (RIVER, POPULARITY) else before_the_feedback
        np.testing.assert_allclose(other.predicted[name][same], predicted[same], atol=1e-6)
        np.testing.assert_allclose(other.ranked[name][same], honest.ranked[name][same], atol=1e-6)
        assert np.abs(other.predicted[name] - predicted).max() > 0.01
    for classes in ("user_class", "frequent_item"):
        changed = getattr(honest, classes) != getattr(other, classes)
        assert changed.any()
        assert not changed[before_the_feedback].any()


@pytest.mark.parametrize("delay_s", [0, 25])
def test_popularity_is_the_smoothed_rate_of_the_closed_windows_and_their_corrections(delay_s):
    item, expected = LOG["item"].to_numpy(), []
    for row, now in enumerate(TS):
        closed = now >= TS + 10_000
        clicks, own = CLICK * (closed & (TS + 1000 * delay_s <= now)), item == item[row]
        prior = PRIOR_ROWS * (clicks.sum() + 1) / (closed.sum() + 2)
        expected.append((clicks[own].sum() + prior) / (closed[own].sum() + PRIOR_ROWS))
    predicted = run(feedback_delay=f"{delay_s}s").predicted[POPULARITY]
    np.testing.assert_allclose(predicted[:, 0], expected)


def test_river_predicts_as_it_does_when_driven_by_hand():
    rows = LOG.with_columns(position=pl.int_range(pl.len()) % 3)
    x = [
        dict.fromkeys([user, item, tab, position, *ITEMS[item].values(), *USERS[user].values()], 1)
        for user, item, tab, position in rows.select(
            "user", "item", "context.tab", "position"
        ).rows()
    ]
    predicted = run(rows).predicted[RIVER]
    for head, label in enumerate(("click", "dislike")):
        model = linear_model.LogisticRegression(optim.FTRLProximal(RIVER_ALPHA, l1=0, l2=1))
        known, expected = 0, []
        for row, now in enumerate(TS):
            while TS[known] + 10_000 <= now:
                model.learn_one(x[known], bool(rows[label][known]))
                known += 1
            expected.append(model.predict_proba_one(x[row])[True])
        np.testing.assert_allclose(predicted[:, head], expected)


def test_river_stays_calibrated_when_all_feedback_is_late():
    late = run(window="1s", feedback_delay="2s").predicted[RIVER][200:, 0]
    assert late.mean() == pytest.approx(CLICK[200:].mean(), abs=0.05)


def test_the_frozen_copy_is_the_live_model_until_the_middle_row_and_then_learns_nothing():
    honest = run(model="wide-deep")
    frozen, live = honest.predicted[FROZEN], honest.predicted["wide-deep"]
    assert honest.second_half.tolist() == [False] * 200 + [True] * 200
    np.testing.assert_allclose(frozen[:200], live[:200], atol=1e-6)
    assert np.abs(frozen[200:] - live[200:]).max() > 0.05

    # One user's later labels reach that user's history, and nobody else's predictions.
    theirs = LOG["user"].to_numpy() == "u0"
    other = run(flipped(theirs & honest.second_half), model="wide-deep").predicted
    np.testing.assert_allclose(other[FROZEN][~theirs], frozen[~theirs], atol=1e-6)
    assert np.abs(other[FROZEN] - frozen)[theirs].max() > 1e-4
    assert np.abs(other["wide-deep"] - live)[~theirs].max() > 0.01


@pytest.mark.parametrize("delay_s", [0, 10])
def test_an_items_class_comes_from_the_clicks_before_that_instant(delay_s):
    items, keys, expected = Items(small_settings()), keys_of(LOG["item"]), []
    names, waiting = dict(zip(keys.tolist(), LOG["item"], strict=True)), list(np.flatnonzero(CLICK))
    for row, now in enumerate(TS):
        while waiting and TS[waiting[0]] + 1000 * delay_s < now:
            items.observe(keys[[waiting.pop(0)]], np.ones(1, bool), names)
        expected.append(items.are_frequent(items.slots(keys[[row]]))[0])
    outcome = run(only=(), feedback_delay=f"{delay_s}s")
    assert outcome.frequent_item.tolist() == expected
    assert 0 < sum(expected) < len(expected)


@pytest.mark.parametrize("delay", ["0", "10s"])
def test_a_user_is_unknown_until_enough_clicks_then_uniform_if_they_are_regular(delay):
    gaps_s = {"steady": [60] * 12, "erratic": [20, 500] * 6, "wild": [20, 90_000] * 6}
    rows = pl.concat(
        pl.DataFrame({"user": user, "item": "i0", "ts": TS[0] + 1000 * np.cumsum(gaps), "click": 1})
        for user, gaps in gaps_s.items()
    )
    classes = run(rows, only=(), feedback_delay=delay).user_class
    user = rows.sort("ts", maintain_order=True)["user"]
    for name, expected in (("steady", UserClass.UNIFORM), ("wild", UserClass.NON_UNIFORM)):
        unknown = [UserClass.UNKNOWN] * (MIN_GAPS + 1)
        assert classes[user.to_numpy() == name].tolist() == unknown + [expected] * (11 - MIN_GAPS)


def test_with_state_the_classes_go_on_from_the_earlier_log(tmp_path):
    later = LOG.with_columns(pl.col("ts") + 86_400_000)
    in_one_go = run(pl.concat([LOG, later]), only=())
    run(LOG, only=(), state=tmp_path / "state")
    continued = run(later, only=(), state=tmp_path / "state")
    np.testing.assert_array_equal(continued.frequent_item, in_one_go.frequent_item[400:])
    np.testing.assert_array_equal(continued.user_class, in_one_go.user_class[400:])


def test_the_figures_agree_with_the_replays_own_on_a_log_that_is_out_of_order():
    rows = LOG.sample(fraction=1, shuffle=True, seed=0)
    replayed, outcome = contest.run_contest(*arguments(rows), only=())
    for label, results in judge(outcome, seed=0).by_label().items():
        everyone, own = results.groups["all"], getattr(replayed, label)
        assert everyone.rows == LOG.height
        assert everyone.contenders["ftrl"].auc.value == pytest.approx(own.auc)
        assert everyone.contenders["ftrl"].log_loss.value == pytest.approx(own.log_loss)
        for side in ("_users", "_items"):
            parts = [group for name, group in results.groups.items() if name.endswith(side)]
            assert sum(group.rows for group in parts) == everyone.rows
