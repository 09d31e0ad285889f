"""Intervals for the ratio of two rates. Their units are groups of users, never impressions.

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


class Sample(NamedTuple):
    """For each unit, its impressions and the sum of their labels."""

    rows: Array
    labels: Array

    @property
    def rate(self) -> float:
        return float(max(self.labels.sum(), 0) / self.rows.sum())

    def squares(self, rate: float) -> float:
        return float(np.square(self.labels - rate * self.rows).sum())


class Interval(NamedTuple):
    """One rate over another, less 1. Where there is no finite number, there is None."""

    change: float | None
    low: float
    high: float | None

    @property
    def sign(self) -> int:
        """0 if the rates may be equal."""
        return (self.low > 0) - (self.high is not None and self.high < 0)


def sequential(one: Sample, other: Sample, alpha: float) -> Interval | None:
    """For independent samples. The chance that it ever misses is `alpha`; None is too early.

    A side's variance is the larger of its own and the one that both would share if the rates were
    equal. Its own is too small when it has yet to meet its share of the rare, keen users.
    """
    if not _is_enough(one, other, LEAST_UNITS):
        return None
    rows = one.rows.sum() + other.rows.sum()
    rate = (one.labels.sum() + other.labels.sum()) / rows
    shared, variances = (one.squares(rate) + other.squares(rate)) / rows, []
    for side in one, other:
        own = side.squares(side.rate) / side.rows.sum()
        variances.append(max(own, shared) / side.rows.sum() + (_ROUNDING * rate) ** 2)
    information = (_LIKELY_CHANGE * rate) ** 2 / sum(variances)
    errors = math.sqrt((1 + 1 / information) * math.log((1 + information) / alpha**2))
    return _fieller(one.rate, other.rate, errors**2 * np.diag(variances))


def paired(one: Sample, other: Sample) -> Interval | None:
    """For the same units at two times, by the jackknife, so that no one unit can decide it."""
    if not _is_enough(one, other, LEAST_RESPONSES):
        return None
    sides = np.array([one, other])[..., one.rows + other.rows > 0]
    without, free = sides.sum(2, keepdims=True) - sides, sides.shape[2] - 1
    covariance = free * np.cov(without[:, 1] / without[:, 0], bias=True)
    covariance += np.eye(2) * (_ROUNDING * max(one.rate, other.rate)) ** 2
    squared_t = free * math.expm1(_TREND_Z**2 / (free - 0.5))  # within 1% of Student's
    return _fieller(one.rate, other.rate, squared_t * covariance)


def _is_enough(one: Sample, other: Sample, units: int) -> bool:
    """Responses that were expected count too, since a side with none must still be judged."""
    if min(np.count_nonzero(one.rows), np.count_nonzero(other.rows)) < units:
        return False
    seen = [np.count_nonzero(side.labels > 0) for side in (one, other)]
    rows = [side.rows.sum() for side in (one, other)]
    return bool(max(min(seen), sum(seen) * min(rows) / sum(rows)) >= LEAST_RESPONSES)


def _fieller(one: float, other: float, allowed: Array) -> Interval:
    """The ratios r for which (one - r other)² is within its allowance; that is [2, 2]."""
    (of_one, of_both), (_, of_other) = allowed.tolist()
    a, b, c = other**2 - of_other, one * other - of_both, one**2 - of_one
    far = b + math.sqrt(max(b * b - a * c, 0))
    low, high = c / far if c > 0 else 0.0, far / a - 1 if a > 0 else None
    return Interval(one / other - 1 if other else None, low - 1, high)
