"""On a busy feed, FTRL and the network learn from a weighted sample of the rows without feedback.

Such a row's gradient is its predicted chance, so most teach little. Each is kept in proportion to
that chance, and weighs as much as the rows that it stands for. The expected gradient is then the
same, and no prediction needs correcting.
"""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.models.base import odds_of
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation
from freshrank.schema.tokens import mix

BUSY_MS, BUSY_LABELS = 1000, 1000  # a feed is busy while it shows so many rows in that time
LEAST_KEPT = 0.1  # the chance of any row, which bounds the weights
# A row's chance to be kept, over that of its likeliest feedback. Sampling then adds about one part
# in so many to the variance of the gradient, whatever the click rate.
_KEPT_PER_CHANCE = 4.0


class LabelSample:
    """Weighs each label by the labels before it, however those were cut into calls."""

    def __init__(self, *, keeps_all: bool = False) -> None:
        self._least = 1.0 if keeps_all else LEAST_KEPT
        self._shown_ms = np.zeros(BUSY_LABELS, np.int64)  # a ring
        self._credit = np.zeros(1)
        self._labels = 0

    def weigh(self, targets: Targets, shown_ms: Array, logits: Array) -> Targets:
        """With each LEARN step's weights multiplied by how many rows it stands for, or by 0.

        `shown_ms` and `logits`, less the baseline, have a row for each of the batch's.
        """
        steps = np.flatnonzero(targets.schedule.operation == Operation.LEARN)
        rows, weights = targets.schedule.row[steps], np.ones(len(targets.weight), np.float32)
        likeliest = (logits[rows] + targets.baseline[steps]).max(1)
        has_feedback = np.asarray((targets.schedule.labels[steps] > 0).any(1))
        state = self._shown_ms, self._credit, self._labels
        _weigh(*state, self._least, shown_ms[rows], likeliest, has_feedback, steps, weights)
        self._labels += len(steps)
        return targets._replace(weight=targets.weight * weights[:, None])

    def reset(self) -> None:
        """Be as new, which a model that is restored from its tables is too."""
        self._labels = 0


@loop
def _weigh(
    ring: Array,
    credit: Array,
    before: int,
    least: float,
    shown_ms: Array,
    logits: Array,
    has_feedback: Array,
    steps: Array,
    weights: Array,
) -> None:
    """A slate's chances are added up from a random start, and a row is kept at each whole number.

    That spreads the sample evenly over the slates, unlike a draw for each row.
    """
    for i, ts in enumerate(shown_ms):
        number, size = before + i, len(ring)
        if not number or ts != ring[(number - 1) % size]:
            credit[0] = mix(ts, number) / 2.0**63
        is_busy = number >= size and abs(ts - ring[number % size]) < BUSY_MS
        ring[number % size] = ts
        chance = _KEPT_PER_CHANCE / (1 + odds_of(-logits[i]))
        if is_busy and not has_feedback[i] and chance < 1:  # NaN is kept
            chance = max(chance, least)
            is_kept = credit[0] + chance >= 1
            credit[0] += chance - is_kept
            weights[steps[i]] = is_kept / chance
