"""Large values of a numeric kind, through the bound on each user and then the model's own scaling.

The logs are simulated.
"""

from statistics import NormalDist

import numpy as np
import polars as pl
import pytest

WATCHED = {"watch_ms": {"value": True}}


def log_of(values):
    random, rows = np.random.default_rng(0), len(values)
    return pl.DataFrame(
        {
            "user": random.integers(300, size=rows),
            "item": random.integers(30, size=rows),
            "ts": 1_767_225_600_000 + 1000 * np.arange(rows),
            "click": random.random(rows) < 0.1,
            "watch_ms": values,
        }
    )


def log_normal(rows, spread):
    """Its exact quantiles, shuffled, so that the tail is as heavy as it should be."""
    normal = np.array([NormalDist().inv_cdf((n + 0.5) / rows) for n in range(rows)])
    return np.exp(8 + spread * np.random.default_rng(0).permutation(normal))


def predicted_means(new_learner, values):
    return new_learner(feedback=WATCHED).learn(log_of(values)).scores.predicted[:, 2]


def test_the_bound_on_each_user_leaves_a_very_long_tail_its_mean(new_learner):
    values = np.tile(log_normal(20_000, 2.2), 3)
    predicted = predicted_means(new_learner, values)
    assert predicted[20_000:].mean() == pytest.approx(values.mean(), rel=0.04)


@pytest.mark.parametrize("spread", [0.3, 1.0])
def test_an_absurd_value_is_not_cut_down_to_one_that_the_model_believes(new_learner, spread):
    values = log_normal(1000, spread)
    clean = predicted_means(new_learner, values)
    values[300] = 1e12
    upset = predicted_means(new_learner, values)
    assert upset[320:600].mean() == pytest.approx(clean[320:600].mean(), rel=0.1)


def test_an_absurd_first_value_reaches_no_prediction(new_learner):
    values = log_normal(1000, 1.0)
    values[0], values[1:100] = 1e12, 0
    predicted = predicted_means(new_learner, values)
    assert predicted.max() < values[1:].max()
    assert predicted[500:].mean() == pytest.approx(values[500:].mean(), rel=0.25)
