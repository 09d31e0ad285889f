"""The gate and the drift detector on declared kinds of feedback. The logs are simulated."""

import numpy as np
import polars as pl
import pytest

from freshrank import Learner
from freshrank.core.training.drift import Drift
from freshrank.core.training.gate import Gate
from freshrank.kernels import tables
from freshrank.schema.heads import heads_with
from tests.driver import small_settings
from tests.simulated_log import START_MS

KINDS = {"buy": {}, "like": {}, "watch_ms": {"value": True}}
PART = 500  # rows between two versions


def feed(rows, spread=1.0, seed=0):
    """A row a second. One in 500 is a purchase; most are watched, for a log-normal time."""
    random = np.random.default_rng(seed)
    item = random.integers(30, size=rows)
    watched = random.lognormal(7 + item % 3, spread, rows) * (random.random(rows) < 0.8)
    return pl.DataFrame(
        {
            "user": random.integers(300, size=rows),
            "item": item,
            "ts": START_MS + 1000 * np.arange(rows) + 60_000 * (np.arange(rows) // PART),
            "click": random.random(rows) < 0.02 + 0.04 * (item % 2),
            "buy": random.random(rows) < 0.002,
            "like": random.random(rows) < 0.02 + 0.1 * (item % 3),
            "watch_ms": watched,
        }
    )


def new_learner(model="ftrl", feedback=KINDS):
    quiet = {"window": "10s", "learned_retrieval": False}
    return Learner(small_settings(model=model, feedback=feedback, **quiet))


def published(gate, learner):
    trainer = learner.shell.trainer
    gate.judge(trainer.bundle.model, trainer.recent)
    if not gate.holding:
        gate.serve(tables.snapshot(trainer.bundle.served_tables()), whole=True)
    return not gate.holding


def all_published(gate, learner, log):
    return all(learner.learn(part) and published(gate, learner) for part in log.iter_slices(PART))


def shift_bias(learner, column, logits):
    """Through the weight that every row has."""
    wide = learner.shell.trainer.bundle.model.tables()[f"wide.{column}"].values
    row = wide[wide[:, 0, 1].argmax(), 0]
    row[0] -= logits * (1 + np.sqrt(row[1])) / 0.1


@pytest.mark.parametrize(("model", "seed"), [("wide-deep", 0), ("ftrl", 1), ("ftrl", 2)])
def test_a_heavy_tail_and_an_absurd_value_hold_nothing(model, seed):
    log = feed(10_000, spread=2.2, seed=seed)
    log[3000 * seed + 700, "watch_ms"] = 1e12
    with new_learner(model) as learner:
        assert all_published(Gate(learner.settings), learner, log)


@pytest.mark.parametrize("model", ["ftrl", "wide-deep"])
def test_kinds_that_the_served_model_lacks_hold_nothing(model, tmp_path):
    log = feed(8000)
    with new_learner(model, feedback={}) as old:
        old.learn(log[:4000])
        served = tables.snapshot(old.shell.trainer.bundle.served_tables())
        old.save(tmp_path / "state")
    with Learner.load(tmp_path / "state", feedback=KINDS) as learner:
        gate = Gate(learner.settings)
        gate.serve(served, whole=True)
        assert all_published(gate, learner, log[4000:])


def test_feedback_that_comes_after_its_window_holds_nothing():
    """Only the short watches are on time, so the sample's labels point the wrong way."""
    with new_learner() as learner:
        gate = Gate(learner.settings)
        for part in feed(6000).iter_slices(PART):
            for user, item, ts, click, _, like, watched in part.iter_rows():
                learner.impression(user, [item], ts=ts, id=ts)
                if click:
                    learner.click(user, item, ts=ts + 1, impression=ts)
                if like:
                    learner.action(user, item, "like", ts=ts + 50_000, impression=ts)
                if watched:
                    at = ts + (1000 if watched < 2000 else 50_000)
                    learner.action(user, item, "watch_ms", value=watched, ts=at, impression=ts)
            learner.advance()
            assert published(gate, learner)


@pytest.mark.parametrize(
    ("column", "step"),
    [
        ("p_like", 0.05),
        ("p_like", -0.05),
        ("p_buy", 5),
        ("mean_watch_ms", 0.05),
        ("mean_watch_ms", -5),
    ],
)
def test_one_head_that_slides_or_leaps_is_held_and_let_go_when_it_recovers(column, step):
    with new_learner() as learner:
        gate, slid = Gate(learner.settings), 0
        learner.learn(feed(5000))
        while published(gate, learner) and abs(slid) < 10:
            shift_bias(learner, column, step)
            slid += step
        assert slid
        assert abs(slid - step) < 1.6  # of what is served
        shift_bias(learner, column, -slid)
        assert published(gate, learner)


@pytest.mark.parametrize(
    ("model", "table"), [("ftrl", "wide.mean_watch_ms"), ("wide-deep", "counters.mean_watch_ms")]
)
def test_one_head_whose_weights_have_diverged_is_held(model, table):
    with new_learner(model) as learner:
        gate = Gate(learner.settings)
        learner.learn(feed(5000))
        assert published(gate, learner)
        values = learner.shell.trainer.bundle.model.tables()[table].values
        if model == "ftrl":
            values[:, :, 0] *= -1
        else:
            values["weighted_mean"] *= -5
        assert not published(gate, learner)


def test_the_sample_keeps_rare_feedback_beside_a_kind_that_most_rows_have():
    with new_learner() as learner:
        for part in feed(10_000).iter_slices(PART):
            learner.learn(part)
        _, labels, weights = learner.shell.trainer.recent
    clicks, _, buys, likes, _ = np.count_nonzero(labels, axis=0)
    assert clicks > 60 and buys > 2 and likes > 20
    rates = np.average(labels > 0, axis=0, weights=weights)
    assert rates == pytest.approx([0.04, 0, 0.002, 0.12, 0.8], rel=0.6)


@pytest.mark.parametrize("kind", ["click", "dislike", "like", "watch_ms"])
def test_drift_names_the_kind_whose_loss_has_risen_and_no_other(kind):
    heads, random = heads_with({"like": False, "watch_ms": True}), np.random.default_rng(0)
    drift, column = Drift(heads), [head.name for head in heads].index(kind)

    def rises(rows, truth):
        predicted = np.tile([0.1, 0.01, 0.03, 5000], (rows, 1))
        factors = np.where(np.arange(4) == column, truth, 1)
        labels = (random.random((rows, 4)) < predicted * factors).astype(np.float32)
        labels[:, 3] = random.lognormal(np.log(5000 * factors[3]) - 2, 2, rows)
        labels[::1000, 3], labels[1::10, 2:] = 1e12, np.nan
        return drift.rises(predicted, labels)

    assert rises(100_000, 1) == []
    assert rises(50_000, 0.5) == []
    found = rises(20_000, 3)
    assert {rise.kind for rise in found} == {kind}
    assert found[0].after > found[0].before
