"""Inverse propensity scoring, its self-normalised form, and the doubly robust estimator.

With w = 1 / chance on the rows where a contender agrees with the log, and 0 elsewhere, y the
feedback, q the reward model, and N the number of top places:

    IPS = Σ w y / N        SNIPS = Σ w y / Σ w        DR = (Σ q(its choice) + Σ w (y - q)) / N

In freshrank's own lists a contender agrees wherever the item was shown, and each term is then
scaled by how much more its place is looked at than the logged one. Intervals come from a jackknife
that leaves out whole users, and estimates that attention anew each time.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array

GROUPS = 100  # of users, for the jackknife
NOT_CHOSEN = -1
_Z_95 = 1.959964


@dataclass(frozen=True)
class Interval:
    """An estimate, with its 95% interval."""

    value: float
    low: float
    high: float


class Figure(NamedTuple):
    """An estimate, with all that it takes to give its interval, or that of a difference."""

    draws: Array  # [1 + groups]: on the whole log, and then without each group of users
    weights: Array  # [rows]: what each row's feedback counts for in it
    noise: float  # the variance of one row's feedback

    def minus(self, other: "Figure") -> "Figure":
        return Figure(self.draws - other.draws, self.weights - other.weights, self.noise)

    @property
    def error(self) -> float:
        """The standard error. A few heavy rows that happen to have no feedback would hide their
        variance from the jackknife, so it is never less than their weights imply."""
        left_out = self.draws[1:]
        jackknife = (len(left_out) - 1) * left_out.var()
        return float(np.sqrt(max(jackknife, self.noise * np.square(self.weights).sum())))

    def interval(self, least: float = -np.inf, most: float = np.inf) -> Interval:
        freedom = len(self.draws) - 2
        t = _Z_95 + (_Z_95**3 + _Z_95) / (4 * freedom)  # Student's quantile, to first order
        ends = self.draws[0] + np.array([0, -t, t]) * self.error
        return Interval(*ends.clip(least, most).tolist())


class Estimates(NamedTuple):
    """One kind's rate in a contender's top places, by each estimator."""

    ips: Figure
    snips: Figure
    doubly_robust: Figure


class Sample:
    """The logged rows. `is_top` marks those in the top places of the slates that are judged."""

    def __init__(self, user: Array, place: Array, is_top: Array) -> None:
        users, self.user = np.unique(user, return_inverse=True)
        self._groups = min(len(users), GROUPS)
        self._group, self.place, self.is_top = self.user % self._groups, place, is_top
        self.places = self.totals(np.flatnonzero(is_top), 1.0)[:, 0]
        self.attention = np.ones((1 + self._groups, place.max() + 1))  # by place; 1 at the top

    def totals(self, rows: Array, values: Array | float, columns: Array | None = None) -> Array:
        """[1 + groups, columns]: the sums of those rows' values, as `Figure.draws` has them."""
        width = 1 if columns is None else int(columns.max(initial=0)) + 1
        cells = self._group[rows] * width + (0 if columns is None else columns)
        sums = np.bincount(cells, np.broadcast_to(values, len(rows)), self._groups * width)
        by_group = sums.reshape(self._groups, width)
        return np.vstack([by_group.sum(0), by_group.sum(0) - by_group])

    def measure_attention(self, rows: Array, clicks: Array) -> None:
        """From rows whose items were drawn alike at every place, so that only the place differs."""
        cells, shape = self.place[rows], ((0, 0), (0, self.place.max() - self.place[rows].max()))
        clicked, shown = (np.pad(self.totals(rows, x, cells), shape) for x in (clicks[rows], 1.0))
        # We divide by this rate, and with one click added its inverse has next to no bias.
        rates = (clicked + 1) / (shown + 1)
        self.attention = rates / rates[:, :1]

    def logged(self, feedback: Array) -> Figure:
        rows = np.flatnonzero(self.is_top)
        draws = self.totals(rows, feedback[rows])[:, 0] / self.places
        return Figure(draws, self.is_top / self.places[0], float(feedback[rows].var()))


class Weighting:
    """A contender's weights. `chosen` has the place at which each row stands in for its choice."""

    def __init__(self, sample: Sample, chosen: Array, chance: Array) -> None:
        self._sample, self.rows = sample, np.flatnonzero(chosen != NOT_CHOSEN)
        self._to, self._from = chosen[self.rows], sample.place[self.rows]
        self._inverse = 1 / chance[self.rows]
        self._total = sample.totals(self.rows, self._inverse)[:, 0]
        self.weights, attention = np.zeros(len(chosen)), sample.attention[0]
        self.weights[self.rows] = self._inverse * attention[self._to] / attention[self._from]

    @property
    def mean(self) -> Figure:
        """Of the weights. It is 1 if the chances are right, and every choice had one."""
        return Figure(self._total / self._sample.places, np.zeros(0), 0.0)

    @property
    def effective_rows(self) -> float:
        return _effective(self.weights)

    @property
    def effective_users(self) -> float:
        return _effective(np.bincount(self._sample.user, self.weights))

    def estimates(self, feedback: Array, predicted: Array, of_choice: Array) -> Estimates:
        """`predicted` is q of each row's item, and `of_choice` that of the contender's item for
        each top row's place. Both are as if the item stood first."""
        sample, top = self._sample, np.flatnonzero(self._sample.is_top)
        y, q = feedback[self.rows], predicted[self.rows]
        weighted = self._scaled(self.rows, self._inverse * y, self._to, self._from)
        direct = self._scaled(top, of_choice[top], sample.place[top], 0)
        explained = self._scaled(self.rows, self._inverse * q, self._to, 0)
        residuals, shares = y - q * sample.attention[0, self._from], self.weights / sample.places[0]
        return Estimates(
            Figure(weighted / sample.places, shares, float(y.var())),
            Figure(weighted / self._total, self.weights / self._total[0], float(y.var())),
            Figure((direct + weighted - explained) / sample.places, shares, float(residuals.var())),
        )

    def _scaled(self, rows: Array, values: Array, to: Array, source: Array | int) -> Array:
        """The draws of a sum, with each value moved from its `source` place `to` another."""
        attention = self._sample.attention
        moves, columns = np.unique(to * attention.shape[1] + source, return_inverse=True)
        to, source = np.divmod(moves, attention.shape[1])
        sums = self._sample.totals(rows, values, columns)
        found: Array = (sums * attention[:, to] / attention[:, source]).sum(1)
        return found


def _effective(weights: Array) -> float:
    """Kish's effective sample size: as many equal weights would give as much precision."""
    return float(weights.sum() ** 2 / np.square(weights).sum()) if weights.any() else 0.0
