"""On a busy feed, the costly parts of a ranker study a sample of the slates, and skim the rest.

A slate is drawn as it is shown, before any label, so the sample is like the whole feed and needs no
weights. Its rows stay together, since most of the network's work is on the history that they share.
"""

import math

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import loop
from freshrank.kernels.tables import CHANGED, ArrayTable
from freshrank.schema.features import OWN_ONLY, Operation, Schedule
from freshrank.schema.heads import CLICK_HEAD
from freshrank.schema.tokens import mix

# What a row is logged as. The last two are of a busy feed.
QUIET, STUDIED, SKIMMED = range(3)

BUSY_FACTOR = 5  # times the sample's rate. A slower feed costs too little to be worth any loss.
LEAST_SHARE = 0.1
# A new ranker studies all of its first rows, and then ever fewer. The more that clicks vary, the
# more it has to gain, so those are this many times their variance: 24,000 if 5% are clicked.
YOUNG_ROWS = 500_000
_PRIOR_LABELS, _PRIOR_CLICKS = 1000, 50
_MEMORY_MS = 10_000  # of the feed's rate, so that a short burst is not sampled
_MOST_LATE_ROWS = 500  # in a run. Any more, and the clock has gone back, as to an older log.

_FEED = np.dtype(
    [("now_ms", "<i8"), ("late_rows", "<i8")]
    + [(name, "<f8") for name in ("recent_rows", "rows", "labels", "clicks")]
)


class SlateSample:
    """Draws about `rows_per_s` rows in a second of event time, however calls cut them."""

    def __init__(self, rows_per_s: float) -> None:
        self.share_of_feed = 1.0  # less where several trainers divide the users
        self.table = ArrayTable(1, _FEED, served=False, trained=True)
        self._most_recent = float(rows_per_s) * _MEMORY_MS / 1000

    def mark(self, facts: Array, schedule: Schedule, marks: Array) -> None:
        """Fill in the `marks` of the rows that are shown or corrected. Both are by row.

        Corrections are drawn at the same rate as labels, or late clicks would count too much.
        """
        limits = BUSY_FACTOR * self._most_recent, self._most_recent, float(YOUNG_ROWS), LEAST_SHARE
        _mark(self.table.values, limits, 1 / self.share_of_feed, facts, schedule, marks)
        if (schedule.operation < OWN_ONLY).any():
            self.table.dirty[:] = CHANGED


@loop
def _mark(
    table: Array,
    limits: tuple[float, float, float, float],
    stands_for: float,
    facts: Array,
    schedule: Schedule,
    marks: Array,
) -> None:
    feed, (most_if_quiet, most_recent, young_rows, least) = table[0], limits
    for step, operation in enumerate(schedule.operation):
        label = schedule.labels[step, CLICK_HEAD]
        if operation == Operation.LEARN:
            feed.labels, feed.clicks = feed.labels + 1, feed.clicks + (label > 0)
        if operation & ~OWN_ONLY == Operation.LEARN:
            continue
        row = schedule.row[step]
        fact, marks[row] = facts[row], QUIET
        if math.isnan(label):
            continue  # only asked about
        if operation == Operation.PREDICT:  # one user's flood must not thin the others' sample
            elapsed_ms = fact.ts - feed.now_ms
            feed.late_rows = feed.late_rows + 1 if elapsed_ms < 0 else 0
            if elapsed_ms > 0 or feed.late_rows > _MOST_LATE_ROWS:
                feed.recent_rows *= math.exp(-abs(elapsed_ms) / _MEMORY_MS)
                feed.now_ms = fact.ts
            feed.recent_rows, feed.rows = feed.recent_rows + stands_for, feed.rows + stands_for
        if feed.recent_rows > most_if_quiet:
            rate = (feed.clicks + _PRIOR_CLICKS) / (feed.labels + _PRIOR_LABELS)
            while_young = young_rows * rate * (1 - rate) / feed.rows
            share = max(most_recent / feed.recent_rows, while_young, least)
            marks[row] = STUDIED if mix(fact.user, fact.ts) < share * 2.0**63 else SKIMMED
