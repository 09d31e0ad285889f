"""Ranking within a slate: the figures, and that no logged order reaches them."""

from math import log2

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from freshrank import Learner
from freshrank.embedded import slate_quality, slate_scoring
from freshrank.embedded.slate_quality import slate_figures
from tests.driver import small_settings
from tests.simulated_log import START_MS, simulated_slates

LOG = simulated_slates(300).drop("truth", "chance")


def learn(rows, items=None, **flags):
    settings = small_settings(**{"window": "10s", "learned_retrieval": False} | flags)
    with Learner(settings) as learner:
        return learner.learn(rows, items=items)


def test_figures_match_hand_worked_values():
    slates = np.array([0, 1, 0, 0, 1, 1, 2, 2, 3, 0])
    labels = np.array([1, 0, 0, 1, 1, 0, 1, 1, 0, 0], bool)
    scores = np.array([9, -1, 7, 5, -1, -2, 3, 4, 8, 1], float)
    found = slate_figures(labels, scores, slates)
    assert slates[found.row].tolist() == [0, 1]  # the others have one label
    assert found.auc.tolist() == [3 / 4, 1.5 / 2]
    second = 1 / log2(3)
    assert found.ndcg == pytest.approx([(1 + 1 / 2) / (1 + second), (1 + second) / 2])


@pytest.mark.parametrize("levels", [1, 3, 1000])
def test_figures_match_scikit_learn_whatever_the_ties(levels):
    random = np.random.default_rng(levels)
    slates, scores = random.integers(30, size=200), random.integers(levels, size=200)
    labels = random.random(200) < 0.3
    found = slate_figures(labels, scores, slates)
    assert len(found.row) == sum(len(set(labels[slates == one])) == 2 for one in range(30))
    for row, auc, ndcg in zip(*found, strict=True):
        own = slates == slates[row]
        assert auc == pytest.approx(roc_auc_score(labels[own], scores[own]))
        assert ndcg == pytest.approx(ndcg_score([labels[own]], [scores[own]]))


@pytest.mark.parametrize("model", ["ftrl", "dfn"])
@pytest.mark.parametrize("with_positions", [True, False])
def test_a_log_that_lists_its_clicks_first_gives_the_order_away_to_no_slate_figure(
    model, with_positions
):
    rows = LOG.with_columns(
        item=np.random.default_rng(0).permutation(LOG["item"]),  # so nothing else tells
        click=pl.col("position") < 2,
    )
    figures = learn(rows if with_positions else rows.drop("position"), model=model).click
    assert figures.slates == 300
    assert figures.slate_auc == pytest.approx(0.5, abs=0.05)
    assert figures.auc > 0.8 or not with_positions


def test_the_questions_change_nothing_that_is_learned(monkeypatch):
    rows = LOG.with_columns(**{"context.n": pl.col("ts") % 7, "features.n": pl.col("click") + 0.5})
    items = pl.DataFrame({"item": [f"i{n}" for n in range(30)], "price": range(30)})
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 400)
    asked = learn(rows, items, model="dfn")
    monkeypatch.setattr(slate_scoring, "in_slates", lambda firsts: firsts[:0])
    plain = learn(rows, items, model="dfn")
    np.testing.assert_allclose(asked.scores.predicted, plain.scores.predicted, atol=1e-5)
    assert asked.click.slate_auc > 0.9  # a row's own features do count


def test_the_figures_depend_neither_on_the_logs_order_nor_on_its_blocks(monkeypatch):
    whole = learn(LOG, model="ftrl").click
    monkeypatch.setattr("freshrank.inputs.files.batches.BATCH_EVENTS", 100)
    monkeypatch.setattr(slate_quality, "_BLOCK_ROWS", 150)
    cut = learn(LOG.sort("user", maintain_order=True), model="ftrl").click
    assert (cut.slate_auc, cut.ndcg) == pytest.approx((whole.slate_auc, whole.ndcg))
    assert whole.slate_auc > 0.55


def test_a_promoted_arms_slates_are_the_ones_measured():
    wide = {"rows": 1 << 15, "crossed_clicks": 0}
    arms = {"b": {"wide": wide, "share": 0.5, "warm_up": 0}}
    with Learner(small_settings(model="ftrl", window="10s", arms=arms)) as learner:
        learner.promote("b")
        promoted = learner.learn(LOG).click
    assert promoted == learn(LOG, model="ftrl", wide=wide).click != learn(LOG, model="ftrl").click


def test_a_log_without_slates_has_no_such_figures():
    rows = LOG.with_columns(ts=START_MS + pl.int_range(pl.len()) * 100)
    figures = learn(rows, model="ftrl").click
    assert (figures.slate_auc, figures.ndcg, figures.slates) == (None, None, 0)
