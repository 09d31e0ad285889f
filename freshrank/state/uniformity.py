"""Which users click at regular intervals: those whose gap variance is low among their peers."""

import math

import numpy as np

from freshrank.columns import Array, Record
from freshrank.examples import NO_VIEW, Step
from freshrank.jit import kernel, routine

BINS_PER_DOUBLING, BINS = 4, 256
HYSTERESIS = 0.05  # a class changes only this far beyond the cut, as a share of users
EPOCH_CLICKS, DECAY = 256, 0.99  # a user who stops clicking fades from the histogram

# Every user with a known variance is counted once, in the bin of their latest variance.
HISTOGRAM = np.dtype([("clicks", "<i8"), ("weights", "<f8", (BINS,))])


def classify(
    histogram: Array, share: float, steps: Array, facts: Array, clicks_ago: Array, heads: Array
) -> None:
    """Reclassify each user as they click, and write the class of the moment into every view.

    A view that leaves out some clicks gets the class from before them, `clicks_ago`.
    """
    owners = np.searchsorted(heads["user"], facts["user"])
    _classify(histogram, share, steps, facts, clicks_ago, heads, owners)


@kernel
def _classify(
    histogram: Array,
    share: float,
    steps: Array,
    facts: Array,
    clicks_ago: Array,
    heads: Array,
    owners: Array,
) -> None:
    for step in steps:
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
        head.classes = head.classes << 1 | view.uniform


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
    below, total = weights[head.cut_bin] / 2, 0.0
    for i in range(BINS):
        below += weights[i] * (i < head.cut_bin)
        total += weights[i]
    return float(below / total)
