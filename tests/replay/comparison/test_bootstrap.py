"""The intervals, against a naive bootstrap and against known cases."""

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from freshrank.replay.comparison.bootstrap import MIN_USERS, Estimate, draws, estimate, resample


def predictions(rows, users):
    random = np.random.default_rng(0)
    p = random.integers(1, 20, rows) / 20  # with many ties
    return random.random(rows) < p, p, random.integers(users, size=rows)


def test_each_resample_equals_scikit_learn_on_the_rows_of_the_users_drawn():
    y, p, user = predictions(300, 25)
    weights = resample(25, seed=3, resamples=20)
    drawn = draws(y, p, user, weights)
    assert (weights[:, 0] == 1).all()
    assert (weights.sum(0) == 25).all()
    for number, counts in enumerate(weights.T):
        rows = np.repeat(np.arange(300), counts[user])
        assert drawn.auc[number] == pytest.approx(roc_auc_score(y[rows], p[rows]))
        assert drawn.log_loss[number] == pytest.approx(log_loss(y[rows], p[rows]))


def test_with_a_row_for_each_user_the_margins_are_the_textbook_ones():
    rows, random = 2000, np.random.default_rng(1)
    y, p = random.random(rows) < 0.3, random.uniform(0.1, 0.9, rows)
    drawn = draws(y, p, np.arange(rows), resample(rows, seed=0))
    of_a_mean = np.log(np.where(y, p, 1 - p)).std() / np.sqrt(rows)
    of_mann_whitney = np.sqrt((rows + 1) / (12 * y.sum() * (~y).sum()))
    assert estimate(drawn.log_loss, rows).margin == pytest.approx(1.96 * of_a_mean, rel=0.1)
    assert estimate(drawn.auc, rows).margin == pytest.approx(1.96 * of_mann_whitney, rel=0.1)


def test_repeating_each_users_rows_narrows_no_interval():
    columns, weights = predictions(200, 40), resample(40, seed=0)
    repeated = draws(*(np.tile(column, 9) for column in columns), weights)
    np.testing.assert_allclose(repeated, draws(*columns, weights))


def test_the_seed_decides_the_resamples():
    assert (resample(50, seed=1) == resample(50, seed=1)).all()
    assert (resample(50, seed=1) != resample(50, seed=2)).any()


def test_what_the_rows_cannot_tell_is_none():
    y, p, user = predictions(200, 40)
    weights = resample(40, seed=0)
    empty = draws(y[:0], p[:0], user[:0], weights)
    assert estimate(empty.auc, 0) == estimate(empty.log_loss, 0) == Estimate(None, None)

    one_class = draws(np.ones(200, bool), p, user, weights)
    assert estimate(one_class.auc, 40) == Estimate(None, None)
    assert estimate(one_class.log_loss, 40).margin > 0

    one_positive = estimate(draws(np.arange(200) == 0, p, user, weights).auc, 40)
    few_users = estimate(draws(y, p, user, weights).auc, MIN_USERS - 1)
    for found in (one_positive, few_users):
        assert found.value is not None
        assert found.margin is None
