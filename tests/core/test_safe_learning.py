"""The guards that keep a model from learning something wrong. Most logs here are simulated."""

import copy
from typing import get_args

import numpy as np
import polars as pl
import pytest

from freshrank.config.models import ModelName
from freshrank.core.training.gate import Gate
from freshrank.embedded.shell import Embedded
from freshrank.kernels import tables
from freshrank.models.features import recency
from tests.delayed import learn, live_feed
from tests.driver import small_settings
from tests.fuzzing import all_finite
from tests.simulated_log import simulated_log

every_model = pytest.mark.parametrize("model", get_args(ModelName))


@pytest.fixture
def new_engine(tmp_path):
    def start(**settings):
        quiet = {"window": "10s", "learned_retrieval": False, "model": "ftrl"}
        return Embedded(small_settings(**quiet | settings), tmp_path / "users")

    return start


@pytest.mark.parametrize("model", ["wide-deep", "dfn"])
def test_updates_that_are_not_finite_are_dropped_and_counted(new_engine, model, monkeypatch):
    log, describe = simulated_log(1500), recency.describe
    with new_engine(model=model) as engine:
        learn(engine, log[:500])
        assert engine.trainer.bundle.dropped_updates() == 0
        with monkeypatch.context() as patch:
            patch.setattr(recency, "describe", lambda *views: describe(*views) * np.nan)
            learn(engine, log[500:1000])
        assert engine.trainer.bundle.dropped_updates() > 500
        assert all_finite(engine.trainer)
        assert np.isfinite(learn(engine, log[1000:])).all()


@every_model
def test_the_gate_passes_a_model_that_learns_and_holds_one_that_has_diverged(new_engine, model):
    log = simulated_log(4000)
    with new_engine(model=model) as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        for start in range(0, 4000, 250):
            learn(engine, log[start : start + 250])
            gate.judge(trainer.bundle.model, trainer.recent)
            assert not gate.holding
            gate.serve(tables.snapshot(trainer.bundle.served_tables()), whole=True)

        healthy = trainer.snapshot()
        trainer.bundle.model.tables()["wide"].values[:, :, 0] += 20
        gate.judge(trainer.bundle.model, trainer.recent)
        assert gate.holding
        trainer.restore(healthy, trainer.tally)
        gate.judge(trainer.bundle.model, trainer.recent)
        assert not gate.holding


def published(gate, trainer):
    gate.judge(trainer.bundle.model, trainer.recent)
    if not gate.holding:
        gate.serve(tables.snapshot(trainer.bundle.served_tables()), whole=True)
    return not gate.holding


def shift_bias(trainer, logits):
    """Of the click head alone, through the weight that every row has."""
    wide = trainer.bundle.model.tables()["wide"].values
    row = wide[wide[:, 0, 1].argmax(), 0]
    row[0] -= logits * (1 + np.sqrt(row[1])) / 0.1


@pytest.mark.parametrize("rate", [0.005, 0.1])
@pytest.mark.parametrize("step", [-0.02, 0.02, -5])
def test_the_gate_holds_a_slide_in_small_steps_or_one_and_then_lets_go(new_engine, rate, step):
    log = live_feed(minutes=20, per_s=50, rate=rate)
    with new_engine() as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        learn(engine, log[:50_000])
        assert published(gate, trainer)
        slid = 0
        while published(gate, trainer):
            shift_bias(trainer, step)
            slid += step
        assert abs(slid - step) < 0.8  # of what is served
        shift_bias(trainer, -slid)
        learn(engine, log[50_000:])
        assert published(gate, trainer)


def test_the_gate_does_not_stay_with_a_version_that_predicts_half_the_rate(new_engine):
    log = live_feed(minutes=30, per_s=30)
    with new_engine(window="60s") as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        learn(engine, log[:20_000])
        shift_bias(trainer, -0.8)
        gate.serve(tables.snapshot(trainer.bundle.served_tables()), whole=True)
        gate.holding = True
        learn(engine, log[20_000:], 300_000)
        assert published(gate, trainer)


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
    for table in (*ranker, "model.company", "model.positives", "unirec.vectors"):
        assert np.array_equal(after[f"{table}.values"], then[f"{table}.values"])
    for table in ("items.items", "items.neighbours"):
        assert np.array_equal(after[f"{table}.values"], now[f"{table}.values"])
    assert trainer.tally.skipped == {"rolled_back": 1000 + log["click"][1000:].sum()}


def test_the_gate_holds_a_model_whose_counters_have_diverged(new_engine):
    with new_engine(model="wide-deep") as engine:
        trainer, gate = engine.trainer, Gate(engine.settings)
        learn(engine, simulated_log(2000))
        gate.serve(tables.snapshot(trainer.bundle.served_tables()), whole=True)
        trainer.bundle.model.tables()["counters"].values["weighted_mean"] *= -20
        gate.judge(trainer.bundle.model, trainer.recent)
    assert gate.holding


def test_a_rollback_gives_no_item_the_vector_of_the_one_it_evicted(new_engine):
    log = simulated_log(2000)
    with new_engine(learned_retrieval=True, max_items=64) as engine:
        bundle, slots = engine.trainer.bundle, np.arange(64)
        learn(engine, log[:1000])
        then, owners = engine.trainer.snapshot(), bundle.items.keys(slots)
        learn(engine, log[1000:].with_columns(item="new-" + pl.col("item")))
        engine.trainer.roll_back(then, engine.trainer.tally.learned)
    taken = bundle.items.keys(slots) != owners
    has_vector = bundle.unirec.vectors[slots].any(1).numpy()
    assert taken.sum() > 10
    assert not has_vector[taken].any()
    assert has_vector[~taken].any()
