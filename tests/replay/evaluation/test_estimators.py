import numpy as np
import pytest
from pytest import approx

from freshrank.replay.evaluation.estimators import Figure, Sample, Weighting

CLICKS = np.array([1.0, 1, 0, 1])


@pytest.fixture
def sample():
    return Sample(np.arange(4), np.zeros(4, int), np.ones(4, bool))


@pytest.fixture
def weighting(sample):
    """The weights are 2, 0, 4 and 1."""
    return Weighting(sample, np.array([0, -1, 0, 0]), np.array([0.5, 0.5, 0.25, 1]))


@pytest.fixture
def estimates(weighting):
    predicted, of_choice = np.array([[0.5, 0.2, 0.25, 0.75], [0.5, 0.6, 0.25, 0.75]])
    return weighting.estimates(CLICKS, predicted, of_choice)


def test_each_estimator_by_hand(weighting, estimates):
    assert estimates.ips.draws[0] == approx((2 + 1) / 4)
    assert estimates.snips.draws[0] == approx((2 + 1) / 7)
    direct, corrections = 0.5 + 0.6 + 0.25 + 0.75, 2 * 0.5 - 4 * 0.25 + 0.25
    assert estimates.doubly_robust.draws[0] == approx((direct + corrections) / 4)
    assert weighting.mean.draws[0] == approx(7 / 4)
    assert weighting.effective_rows == approx(7**2 / (4 + 16 + 1))


def test_the_errors_by_hand(sample, estimates):
    logged = sample.logged(CLICKS)
    assert (logged.draws[0], logged.error) == approx((0.75, 0.25))
    # The users' differences are 1, -1, 0 and 0, whose variance is 2 / 3.
    assert estimates.ips.minus(logged).error == approx(np.sqrt(2 / 3 / 4))
    # The heaviest row has no click, so the weights say more than the jackknife's 0.479 does.
    assert estimates.ips.error == approx(np.sqrt(2 / 9 * (4 + 16 + 1) / 16))


def test_more_of_the_same_from_each_user_does_not_narrow_an_interval():
    repeated = Sample(np.arange(4).repeat(50), np.zeros(200, int), np.ones(200, bool))
    assert repeated.logged(CLICKS.repeat(50)).error == approx(0.25)


def test_an_interval_has_students_width_and_stays_in_range():
    figure = Figure(np.full(31, 0.1), np.ones(1), 0.1**2)
    assert figure.interval().high == approx(0.1 + 2.045 * 0.1, abs=5e-4)  # 29 degrees of freedom
    assert figure.interval(0, 1).low == 0


def test_feedback_from_another_place_is_scaled_by_the_attention_of_both():
    # Seven lists of two. With one click added, 4 of 8 are clicked on top, and 2 of 8 below.
    place, clicks = np.tile([0, 1], 7), np.zeros(14)
    clicks[[0, 2, 4, 7]] = 1
    sample = Sample(np.arange(7).repeat(2), place, place == 0)
    sample.measure_attention(np.arange(14), clicks)
    assert sample.attention[0] == approx([1, 0.5])
    chosen = np.full(14, -1)
    chosen[[0, 7, 9]] = 0
    weighting = Weighting(sample, chosen, np.full(14, 0.5))
    assert weighting.weights[[0, 7, 9]] == approx([2, 4, 4])
    ips, snips, robust = weighting.estimates(clicks, np.full(14, 0.6), np.full(14, 0.6))
    assert (ips.draws[0], snips.draws[0]) == approx((6 / 7, 6 / 6))
    assert robust.draws[0] == approx((7 * 0.6 + 2 * (1 - 0.6) + 4 * (1 - 0.3) - 4 * 0.3) / 7)
