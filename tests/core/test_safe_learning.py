"""The guards that keep a model from learning something wrong. Most logs here are simulated."""

import copy
from typing import get_args

import numpy as np
import polars as pl
import pytest

from freshrank.core.drift import Drift
from freshrank.core.gate import Gate
from freshrank.core.merge import in_order
from freshrank.core.outage import OutageGuard
from freshrank.core.partition import Partition
from freshrank.embedded import Embedded
from freshrank.events import NEVER
from freshrank.logs import read_log
from freshrank.models import recency, tables
from freshrank.models.options import ModelName
from freshrank.state.store import Store
from tests.delayed import learn, sources
from tests.driver import small_settings
from tests.fuzzing import all_finite
from tests.simulated_log import simulated_log

WINDOW_MS = 10_000
every_model = pytest.mark.parametrize("model", get_args(ModelName))


@pytest.fixture
def new_engine(tmp_path):
    def start(**settings):
        quiet = {"window": "10s", "learned_retrieval": False, "model": "ftrl"}
        return Embedded(small_settings(**quiet | settings), tmp_path / "users")

    return start


@every_model
def test_late_clicks_leave_the_probabilities_calibrated(new_engine, model):
    log = simulated_log(12_000, users=300)
    late = np.random.default_rng(0).random(log.height) < 0.3
    with new_engine(model=model) as engine:
        p_click = learn(engine, log, np.where(late, 60_000, 2000))
    assert engine.trainer.tally.learned.clicks == log["click"].sum()
    assert p_click[6000:].mean() == pytest.approx(log["click"][6000:].mean(), rel=0.03)


@every_model
def test_a_click_outage_is_not_learned(new_engine, model):
    log = simulated_log(13_000, users=300)
    out = pl.int_range(log.height).is_between(6000, 11_000)
    heard = log.with_columns(click=pl.when(out).then(0).otherwise("click"))
    with new_engine(model=model) as engine:
        p_click = learn(engine, heard)
    tally = engine.trainer.tally
    assert p_click[11_000:].mean() == pytest.approx(log["click"][11_000:].mean(), rel=0.05)
    assert 4900 < log.height - tally.learned.impressions < 5200
    assert tally.learned.events + tally.skipped["click_outage"] == log.height + heard["click"].sum()


def test_clicks_that_turn_up_after_an_outage_correct_nothing_that_was_skipped(new_engine):
    log = simulated_log(9000, users=300)
    ts, back_at = log["ts"].to_numpy(), log["ts"][6000]
    held_up = (ts > log["ts"][3000]) & (ts < back_at)
    with new_engine() as engine:
        p_click = learn(engine, log, np.where(held_up, back_at - ts, 2000))
    tally = engine.trainer.tally
    assert p_click[6000:7000].mean() == pytest.approx(log["click"][6000:7000].mean(), rel=0.07)
    assert tally.learned.events + tally.skipped["click_outage"] == log.height + log["click"].sum()


def doubted_steps(folder, log, delay_ms, window="10s"):
    events = sources(log, delay_ms)
    for source in events:
        source.rows["at"] = source.rows["ts"]
    settings, store = small_settings(window=window), Store(folder)
    examples = Partition(store, settings).apply(in_order(events), NEVER >> 1)
    store.close()
    return np.count_nonzero(OutageGuard(settings.window).doubted(examples))


def test_one_user_who_never_clicks_is_no_outage(tmp_path):
    log = simulated_log(8000)
    alone = pl.int_range(log.height).is_between(2000, 7000)
    log = log.with_columns(
        user=pl.when(alone).then(pl.lit("grumpy")).otherwise("user"),
        click=pl.when(alone).then(0).otherwise("click"),
    )
    assert doubted_steps(tmp_path, log, 2000) == 0


def test_bursts_whose_clicks_take_a_while_are_no_outage(tmp_path):
    log = simulated_log(10_000, users=1000).with_columns(ts=pl.int_range(10_000) // 500 * 9000 + 1)
    assert doubted_steps(tmp_path, log, 5000) == 0


@pytest.mark.parametrize("name", ["kuairand", "movielens", "beauty"])
def test_the_guard_fires_on_no_real_log(real_logs, tmp_path, name):
    log = read_log(real_logs / name / "log.csv").rows.cast({"click": pl.Int8})
    assert doubted_steps(tmp_path / "short", log, WINDOW_MS) == 0
    assert doubted_steps(tmp_path / "long", log, WINDOW_MS, window="60s") == 0


@pytest.mark.parametrize("model", ["wide-deep", "dfn"])
def test_updates_that_are_not_finite_are_dropped_and_counted(new_engine, model, monkeypatch):
    log, describe = simulated_log(1500), recency.describe
    with new_engine(model=model) as engine:
        learn(engine, log[:500])
        assert engine.trainer.knowledge.dropped_updates() == 0
        with monkeypatch.context() as patch:
            patch.setattr(recency, "describe", lambda *views: describe(*views) * np.nan)
            learn(engine, log[500:1000])
        assert engine.trainer.knowledge.dropped_updates() > 500
        assert all_finite(engine.trainer)
        assert np.isfinite(learn(engine, log[1000:])).all()


@every_model
def test_the_gate_passes_a_model_that_learns_and_holds_one_that_has_diverged(new_engine, model):
    log = simulated_log(4000)
    with new_engine(model=model) as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        for start in range(0, 4000, 250):
            learn(engine, log[start : start + 250])
            gate.judge(trainer.knowledge.model, trainer.recent)
            assert not gate.holding
            gate.serve(tables.snapshot(trainer.knowledge.served_tables()), whole=True)

        healthy = trainer.snapshot()
        trainer.knowledge.model.tables()["wide"].values[:, :, 0] += 20
        gate.judge(trainer.knowledge.model, trainer.recent)
        assert gate.holding
        trainer.restore(healthy, trainer.tally)
        gate.judge(trainer.knowledge.model, trainer.recent)
        assert not gate.holding


def test_a_rollback_returns_the_weights_and_keeps_the_item_counts(new_engine):
    log = simulated_log(2000)
    with new_engine(model="dfn", learned_retrieval=True) as engine:
        trainer = engine.trainer
        learn(engine, log[:1000])
        then, learned = trainer.snapshot(), copy.copy(trainer.tally.learned)
        learn(engine, log[1000:])
        now = trainer.snapshot()
        trainer.roll_back(then, learned)
        after = trainer.snapshot()
    ranker = ("model.wide", "model.counters", "model.network.moments", "model.embeddings.sums")
    for table in (*ranker, "unirec.vectors"):
        assert np.array_equal(after[f"{table}.values"], then[f"{table}.values"])
    for table in ("items.items", "items.neighbours"):
        assert np.array_equal(after[f"{table}.values"], now[f"{table}.values"])
    assert trainer.tally.skipped == {"rolled_back": 1000 + log["click"][1000:].sum()}


def test_drift_is_reported_when_the_loss_rises_and_not_when_it_holds_or_falls():
    rng, drift = np.random.default_rng(0), Drift()
    assert drift.rises(rng.exponential(0.7, 20_000)) == []
    assert drift.rises(rng.exponential(0.5, 20_000)) == []
    (before, after), *_ = drift.rises(rng.exponential(0.7, 5000))
    assert before == pytest.approx(0.5, abs=0.05)
    assert after > before


def test_the_gate_holds_a_model_whose_counters_have_diverged(new_engine):
    with new_engine(model="wide-deep") as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        learn(engine, simulated_log(2000))
        gate.serve(tables.snapshot(trainer.knowledge.served_tables()), whole=True)
        trainer.knowledge.model.tables()["counters"].values["pull"] *= -20
        gate.judge(trainer.knowledge.model, trainer.recent)
    assert gate.holding


def test_a_rollback_gives_no_item_the_vector_of_the_one_it_evicted(new_engine):
    log = simulated_log(2000)
    with new_engine(learned_retrieval=True, max_items=64) as engine:
        knowledge, slots = engine.trainer.knowledge, np.arange(64)
        learn(engine, log[:1000])
        then, owners = engine.trainer.snapshot(), knowledge.items.keys(slots)
        learn(engine, log[1000:].with_columns(item="new-" + pl.col("item")))
        engine.trainer.roll_back(then, engine.trainer.tally.learned)
    taken = knowledge.items.keys(slots) != owners
    has_vector = knowledge.unirec.vectors[slots].any(1).numpy()
    assert taken.sum() > 10
    assert not has_vector[taken].any()
    assert has_vector[~taken].any()
