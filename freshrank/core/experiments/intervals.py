"""Intervals for the ratio of two rates. Their units are groups of users, never impressions.

A sample is [units, 2]: each unit's impressions, and the sum of their labels.

The confidence sequence is the two-sided normal mixture of Howard, Ramdas, McAuliffe and Sekhon
(2021, arXiv 1810.08240), with an estimated variance. Fieller's method makes it one for a ratio.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array

LEAST_UNITS = 20  # with impressions, on each side of a test
LEAST_RESPONSES = 10  # units with feedback, on each side, seen or expected
_LIKELY_CHANGE = 0.1  # the mixture's spread: differences of about this size are found soonest
_TREND_Z = 3.29  # one look in 1,000
_ROUNDING = 1e-6  # of a rate; equal rates can differ by this


class Interval(NamedTuple):
    """One rate over another, less 1. Where there is no finite number, there is None."""

    change: float | None
    low: float
    high: float | None

    @property
    def sign(self) -> int:
        """0 if the rates may be equal."""
        return (self.low > 0) - (self.high is not None and self.high < 0)


def sequential(one: Array, other: Array, alpha: float) -> Interval | None:
    """For independent samples. The chance that it ever misses is `alpha`; None is too early.

    A side's variance is the larger of its own and the one that both would share if the rates were
    equal. Its own is too small when it has yet to meet its share of the rare, keen users.
    """
    one, other = one[one[:, 0] > 0], other[other[:, 0] > 0]
    if min(len(one), len(other)) < LEAST_UNITS or not _has_responses(one, other):
        return None
    both = np.concatenate([one, other])
    rate, shared = rate_of(both), _squares(both) / both[:, 0].sum()
    variances = []
    for side in one, other:
        rows = side[:, 0].sum()
        variances.append(max(_squares(side) / rows**2, shared / rows, (_ROUNDING * rate) ** 2))
    information = (_LIKELY_CHANGE * rate) ** 2 / sum(variances)
    errors = math.sqrt((1 + 1 / information) * math.log((1 + information) / alpha**2))
    return _fieller(rate_of(one), rate_of(other), errors**2 * np.diag(variances))


def paired(one: Array, other: Array) -> Interval | None:
    """For the same units at two times, by the jackknife, so that no one unit can decide it."""
    is_active = one[:, 0] + other[:, 0] > 0
    sides = np.stack([one[is_active], other[is_active]])
    if np.count_nonzero(sides[..., 0], axis=1).min() < LEAST_RESPONSES:
        return None
    if not _has_responses(one, other):
        return None
    without, free = sides.sum(1, keepdims=True) - sides, sides.shape[1] - 1
    covariance = free * np.cov(without[..., 1] / without[..., 0], bias=True)
    covariance += np.eye(2) * (_ROUNDING * rate_of(one + other)) ** 2
    squared_t = free * math.expm1(_TREND_Z**2 / (free - 0.5))  # within 1% of Student's
    return _fieller(rate_of(one), rate_of(other), squared_t * covariance)


def rate_of(sample: Array) -> float:
    rows, labels = sample.sum(0).tolist()
    return float(max(labels, 0) / rows)


def _squares(sample: Array) -> float:
    return float(np.square(sample[:, 1] - rate_of(sample) * sample[:, 0]).sum())


def _has_responses(one: Array, other: Array) -> bool:
    """Those expected count too, since a side with no feedback at all must still be judged."""
    seen = [np.count_nonzero(side[:, 1] > 0) for side in (one, other)]
    rows = [side[:, 0].sum() for side in (one, other)]
    return bool(max(min(seen), sum(seen) * min(rows) / sum(rows)) >= LEAST_RESPONSES)


def _fieller(one: float, other: float, allowed: Array) -> Interval:
    """The ratios r for which (one - r other)² is within its allowance; that is [2, 2]."""
    (of_one, of_both), (_, of_other) = allowed.tolist()
    a, b, c = other**2 - of_other, one * other - of_both, one**2 - of_one
    far = b + math.sqrt(max(b * b - a * c, 0))
    low, high = c / far if c > 0 else 0.0, far / a - 1 if a > 0 else None
    return Interval(one / other - 1 if other else None, low - 1, high)
