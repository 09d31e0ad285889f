"""On a busy feed, some parts of a ranker learn from a weighted sample of the rows without feedback.

Such a row's gradient is its predicted chance, so most teach little. Each is kept in proportion to
that chance, and weighs as much as the rows that it stands for. The expected gradient is then the
same, and no prediction needs correcting.
"""

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.models.base import odds_of
from freshrank.models.linear.targets import Targets
from freshrank.models.slate_sample import QUIET
from freshrank.schema.features import Operation
from freshrank.schema.tokens import mix

LEAST_KEPT = 0.1  # the chance of any row, which bounds the weights
# A row's chance to be kept, over that of its likeliest feedback. Sampling then adds about one part
# in so many to the variance of the gradient, whatever the click rate.
_KEPT_PER_CHANCE = 4.0

_SLATE = np.dtype([("key", "<i8"), ("credit", "<f8")])


class LabelSample:
    """Weighs each label by those of its slate before it, however they were cut into calls."""

    def __init__(self) -> None:
        self._slate = np.zeros(1, _SLATE)

    def weigh(self, targets: Targets, facts: Array, marks: Array, logits: Array) -> Array:
        """[steps] how many rows each step stands for, or 0. Only a LEARN step's is not 1.

        The others are by row: the `SlateSample`'s marks, and the logits less the baseline.
        """
        stands_for = np.ones(len(targets.weight), np.float32)
        _weigh(self._slate, LEAST_KEPT, targets, facts, marks, logits, stands_for)
        return stands_for


@loop
def _weigh(
    state: Array,
    least: float,
    targets: Targets,
    facts: Array,
    marks: Array,
    logits: Array,
    stands_for: Array,
) -> None:
    """A slate's chances are added up from a random start, and a row is kept at each whole number.

    That spreads the sample evenly over the slates, unlike a draw for each row.
    """
    slate, schedule = state[0], targets.schedule
    for step, row in enumerate(schedule.row):
        if schedule.operation[step] != Operation.LEARN or marks[row] == QUIET:
            continue
        key = mix(mix(facts[row].user, facts[row].ts), 1)
        if key != slate.key:
            slate.key, slate.credit = key, key / 2.0**63
        likeliest, has_feedback = logits[row, 0] + targets.baseline[step, 0], False
        for head in range(logits.shape[1]):
            likeliest = max(likeliest, logits[row, head] + targets.baseline[step, head])
            has_feedback |= schedule.labels[step, head] > 0
        chance = _KEPT_PER_CHANCE / (1 + odds_of(-likeliest))
        if not has_feedback and chance < 1:  # NaN is kept
            chance = max(chance, least)
            is_kept = slate.credit + chance >= 1
            slate.credit += chance - is_kept
            stands_for[step] = is_kept / chance
