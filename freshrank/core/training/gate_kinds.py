"""The gate's checks on the head of one declared kind of feedback.

A hold stops every head from reaching the workers, and a small sample says little about a kind that
is rare, heavy-tailed or mostly late. So these look for gross faults alone.
"""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.gate_sample import STANDARD_ERRORS, is_clearly_worse
from freshrank.kernels.columns import Array
from freshrank.models.linear.targets import MOST_CORRECTED, RecentLabels

OFF_BY = 2.0  # times the kind's mean
MIN_VALUES = 16  # above 0 in the sample, to judge how a head tells rows apart
_CLIPPED = 2  # of the sample's largest values


class KindSample(NamedTuple):
    """The rows whose label for one kind is known."""

    rows: Array  # of the gate's sample
    values: Array  # [rows] with the largest few clipped
    weights: Array  # [rows]
    recent: RecentLabels  # of the stream, with its corrections

    @staticmethod
    def of(labels: Array, weights: Array, recent: RecentLabels) -> "KindSample":
        rows = np.flatnonzero(~np.isnan(labels))
        values = labels[rows].astype(np.float64)
        ceiling = np.sort(values)[-_CLIPPED - 1] if len(values) > _CLIPPED else 0
        return KindSample(rows, values.clip(max=ceiling), weights[rows], recent)

    @property
    def can_order(self) -> bool:
        """Whether it can show that one prediction tells its rows apart better than another."""
        is_prompt = self.recent.corrected < MOST_CORRECTED * self.recent.total
        return is_prompt and int(np.count_nonzero(self.values)) >= MIN_VALUES

    def mean(self, values: Array) -> float:
        return float(np.average(values, weights=self.weights))

    def miss(self, predicted: Array) -> float:
        """By what factor the mean prediction lies outside of all that the labels allow."""
        total, values, labels, *_ = self.recent
        usual = total / values if total > 0 else 1
        noise = STANDARD_ERRORS * (np.sqrt(values) + 1) * usual / max(labels, 1)
        means = self.mean(self.values), max(total, 0) / max(labels, 1)
        low, high = (min(means) - noise) / OFF_BY, (max(means) + noise) * OFF_BY
        level = max(self.mean(predicted[self.rows]), 1e-300)
        return float(max(level / high, min(low, 1e300 * level) / level))

    def deviances(self, predicted: Array) -> Array:
        """Poisson's, of predictions scaled to the sample's mean: their level is judged apart."""
        own, values = predicted[self.rows], self.values / self.mean(self.values)
        own = (own / self.mean(own)).clip(1e-9) if own.any() else np.ones(len(own))
        deviances: Array = own - values + values * np.log(np.where(values, values, 1) / own)
        return deviances

    def is_worse(self, own: Array, served: Array) -> bool:
        """Whether the predictions `own` are faulty, and those of the `served` model less so."""
        if self.miss(own) > max(1, self.miss(served)):
            return True
        if not self.can_order:
            return False
        losses, of_served = self.deviances(own), self.deviances(served)
        others = of_served, self.deviances(np.ones(len(own)))
        is_behind = self.mean(losses) > self.mean(of_served)
        return is_behind and any(is_clearly_worse(losses, one, self.weights) for one in others)
