"""Which users click at regular intervals: those whose gap variance is low among their peers."""

import math

import numpy as np

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import kernel, prefetch, routine, summing_routine
from freshrank.schema.examples import NO_VIEW, Step

BINS_PER_DOUBLING, BINS = 4, 256
HYSTERESIS = 0.05  # a class changes only this far beyond the cut, as a share of users
EPOCH_CLICKS, DECAY = 256, 0.99  # a user who stops clicking fades from the histogram
_AHEAD = 16  # steps, whose rows are on their way from memory

# Every user with a known variance is counted once, in the bin of their latest variance.
HISTOGRAM = np.dtype([("clicks", "<i8"), ("weights", "<f8", (BINS,))])


@kernel
def classify(
    histogram: Array,
    share: float,
    steps: Array,
    facts: Array,
    clicks_ago: Array,
    heads: Array,
    owners: Array,
) -> int:
    """Reclassify each user as they click, and write the class of that time into every view.

    `owners` has each view's row in `heads`. A view that leaves out some clicks gets the class from
    before them, `clicks_ago`. Returns by how many the uniform users have grown.
    """
    gained = 0
    for index, step in enumerate(steps):
        coming = steps[min(index + _AHEAD, len(steps) - 1)].view_row
        if coming != NO_VIEW:
            prefetch(heads["classes"], owners[coming])
            prefetch(facts["uniform"], coming)
        if step.view_row == NO_VIEW:
            continue
        view, head = facts[step.view_row], heads[owners[step.view_row]]
        if step.kind != Step.CLICKED:
            view.uniform = head.classes >> clicks_ago[step.view_row] & 1
            continue
        margin = 0.0 if head.cut_bin < 0 else HYSTERESIS if head.classes & 1 else -HYSTERESIS
        view.uniform = 0
        if view.variance >= 0:
            view.uniform = _recount(histogram[0], head, view.variance) < share + margin
        gained += view.uniform - (head.classes & 1)
        head.classes = head.classes << 1 | view.uniform
    return gained


@routine
def _recount(histogram: Record, head: Record, variance: float) -> float:
    """Move the user to their new bin, and return the share of users below them."""
    weights = histogram.weights
    histogram.clicks += 1
    epoch = histogram.clicks // EPOCH_CLICKS
    if histogram.clicks % EPOCH_CLICKS == 0:
        for i in range(BINS):
            weights[i] *= DECAY
    if head.cut_bin >= 0:
        weights[head.cut_bin] = max(weights[head.cut_bin] - DECAY ** (epoch - head.cut_epoch), 0)
    head.cut_bin = min(int(BINS_PER_DOUBLING * math.log2(1 + variance)), BINS - 1)
    head.cut_epoch = epoch
    weights[head.cut_bin] += 1
    lower, upper = _sum(weights[: head.cut_bin]), _sum(weights[head.cut_bin :])
    return float((lower + weights[head.cut_bin] / 2) / (lower + upper))


@summing_routine
def _sum(weights: Array) -> float:
    total = 0.0
    for i in range(len(weights)):
        total += weights[i]
    return total
