"""Intervals against values worked by hand, and a short benchmarks/experiments.py (simulated)."""

import numpy as np
import pytest

from benchmarks import experiments
from freshrank.core.experiments.intervals import Sample, paired, sequential


def units(count, *labels):
    return Sample(np.full(count, 10.0), np.resize(labels, count).astype(float))


def test_a_confidence_sequence_worked_by_hand():
    """Rates .3 and .2. Around the shared .25 the squares sum to 50, so each variance is
    50 / 400 / 200; the information is .025² / .00125 = .5, and k² = 3 ln(1.5 / .05²) = 19.19.
    The roots of (.3 - .2r)² = 19.19 * .000625 (1 + r²) are .7991 and 3.4858."""
    found = sequential(units(20, 2, 4), units(20, 1, 3), 0.05)
    assert found == pytest.approx((0.5, -0.2009, 2.4858), abs=1e-4)
    assert found.sign == 0


def test_a_paired_interval_worked_by_hand():
    """Rates .5 and .3, with variances 4 / 900 and 1 / 900 and covariance 2 / 900, and t² = 23.16.
    The roots of (.5 - .3r)² = 23.16 (2 - r)² / 900 are 1.2836 and 1.7828."""
    found = paired(units(10, 3, 7), units(10, 2, 4))
    assert found == pytest.approx((2 / 3, 0.2836, 0.7828), abs=1e-4)


def test_it_is_too_early_with_few_users_or_little_feedback():
    assert sequential(units(19, 9), units(1000, 1), 0.05) is None
    assert sequential(units(900, 1, *[0] * 99), units(900, 0), 0.05) is None
    assert sequential(units(50, 0), units(50, 0), 0.05) is None


def test_a_side_with_no_feedback_at_all_is_judged():
    lower = sequential(units(500, 0), units(500, 0, 1), 0.05)
    assert (lower.change, lower.low, lower.sign) == (-1, -1, -1)
    higher = sequential(units(500, 0, 1), units(500, 0), 0.05)
    assert (higher.change, higher.high, higher.sign) == (None, None, 1)


def test_rounding_is_no_difference():
    assert sequential(units(70, 0.1), units(3000, 0.1), 0.05).sign == 0


def test_equal_arms_that_are_watched_rarely_differ_and_a_better_one_is_found():
    same = experiments.run(experiments.World(users=1000, robots=1), 0, 40, growth=1.5)
    assert (same.judged, same.mismatch) == (40, 0)
    assert same.difference <= 2
    better = experiments.run(experiments.World(users=2000), 0.4, 10, growth=1.5)
    assert better.found >= 9 and better.missed <= 1
