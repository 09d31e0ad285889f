"""Turns the labels of any kind of feedback into targets that a logistic model can learn.

A numeric value is divided by a cap near the top of that kind's recent values, and clipped to 1.
Log-loss on such a target is least at its mean, so every part of a ranker treats all heads alike,
and no value can pull harder than a click does. A prediction is scaled back by the cap, and by the
share of the total that clipping cuts off. A declared kind's logit also starts from its overall
mean, so it is calibrated before any weight has moved. `docs/ranking.md` has the formulas.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import loop, routine
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.schema.features import OWN_ONLY, Operation, Schedule
from freshrank.schema.heads import BUILT_IN, Head, Heads

_BINS, _LOWEST_POWER = 280, -150  # bin b has the values up to 2^(b - 150): all of float32
_LARGEST = float(np.finfo(np.float32).max)
_MEMORY = 20_000  # values above 0, beyond which the statistics become moving averages
_REFRESH = 64  # of those between two refreshes, after the first few
_CLIPPED_SHARE = 0.002  # of them may lie above the cap
_HEADROOM = 4.0  # the cap is at least so many times the mean, however small a value's parts are
# A value over 2^8 times the 95th percentile is taken for an error, and counts as the cap.
_USUAL_SHARE, _ABSURD_BINS = 0.05, 8
_MOST_WEIGHT = 8.0
_PRIOR_SUM, _PRIOR_LABELS = 0.1, 2.0
# A kind may be declared long before it is first sent. Those zeros say nothing of its rate.
_ZEROS_BEFORE_FIRST = 1000.0
_RECENT_VALUES = 200
MOST_CORRECTED = (
    0.05  # of a kind's total, for the labels of closed windows to pass as the true ones
)


class RecentLabels(NamedTuple):
    """Moving sums over about a kind's last 200 values above 0."""

    total: float  # in the kind's own unit, with the corrections
    values: float
    labels: float  # zeros too
    late: float  # the part of the total that corrections brought
    corrected: float  # the same, with what was taken back as positive


_TOTAL, _VALUES, _LABELS, _LATE, _CORRECTED = range(len(RecentLabels._fields))

_STATISTICS = np.dtype(
    [
        ("labels", "<f8"),  # how many were learned, zeros too
        ("total", "<f8"),  # of their targets
        ("cap", "<f8"),  # 0 before the first value
        ("unit", "<f8"),
        ("weight", "<f8"),
        ("wait", "<f8"),  # values until the next refresh
        ("recent", "<f8", (len(RecentLabels._fields),)),
        ("counts", "<f8", (_BINS,)),
        ("sums", "<f8", (_BINS,)),
    ]
)


class Targets(NamedTuple):
    """A schedule as the models learn it. The arrays are [steps, heads], each as of its step."""

    schedule: Schedule  # with labels from 0 to 1; a correction's from -1 to 1; NaN if unknown
    baseline: Array  # float32: the logit of a row about which nothing is known
    weight: Array  # float32: how many coin tosses a label is worth; 0 if it is unknown
    unit: Array  # float64: the prediction that a sigmoid of 1 stands for
    on_time: Array  # float32: a declared kind's share within its window; 0 if much is corrected

    @staticmethod
    def plain(schedule: Schedule) -> "Targets":
        """For labels that are learned as they are."""
        shape = schedule.labels.shape
        baseline, weight = np.zeros(shape, np.float32), np.ones(shape, np.float32)
        return Targets(schedule, baseline, weight, np.ones(shape), weight.copy())

    def between(self, start: int, stop: int) -> "Targets":
        schedule = Schedule(*(column[start:stop] for column in self.schedule))
        return Targets(schedule, *(column[start:stop] for column in self[1:]))


class TargetScaler:
    """Keeps a histogram of each declared kind's values, and scales its labels by that."""

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._statistics = {
            column: ArrayTable(1, _STATISTICS, trained=True)
            for column in range(len(BUILT_IN), len(heads))
        }

    def walk(self, schedule: Schedule) -> Targets:
        """Count the labels in order. A step's targets depend on no later step."""
        if self._statistics:
            schedule = schedule._replace(labels=schedule.labels.copy())
        targets = Targets.plain(schedule)
        for column, table in self._statistics.items():
            if _walk(table.values, self._heads[column].numeric, column, targets):
                table.dirty[:] = CHANGED
        return targets

    def predicting(self, rows: int) -> Targets:
        """For a schedule that only predicts so many rows. It changes nothing."""
        labels = np.zeros((rows, len(self._heads)), np.float32)
        return self.walk(Schedule(np.zeros(rows, np.int8), np.arange(rows), labels))

    def tables(self) -> dict[str, Table]:
        tables = self._statistics.items()
        return {_table_name(self._heads[column]): table for column, table in tables}


def recent_labels(tables: Mapping[str, Table], head: Head) -> RecentLabels:
    """Of a declared kind, given a ranker's tables."""
    return RecentLabels(*tables[_table_name(head)].read(np.arange(1))["recent"][0].tolist())


def _table_name(head: Head) -> str:
    return f"targets.{head.column}"


@loop
def _walk(table: Array, numeric: bool, column: int, targets: Targets) -> bool:
    """Fill in one column of `targets`, and return whether the statistics changed."""
    own, schedule, changed = table[0], targets.schedule, False
    for step, operation in enumerate(schedule.operation):
        label = 0.0 if operation & ~OWN_ONLY == Operation.PREDICT else schedule.labels[step, column]
        if math.isnan(label):
            targets.weight[step, column] = 0
        else:
            value = min(max(label, -_LARGEST), _LARGEST)
            if operation == Operation.LEARN:
                own.labels, own.recent[_LABELS] = own.labels + 1, own.recent[_LABELS] + 1
            if operation == Operation.LEARN or operation == Operation.CORRECT:
                changed = True
                if value:
                    _count(own, value, numeric)
                    _count_recent(own, value, operation == Operation.CORRECT)
            cap = own.cap if numeric else 1.0
            schedule.labels[step, column] = min(max(value / cap, -1), 1) if cap else 0
            targets.weight[step, column] = max(own.weight, 1) if numeric else 1
        mean = (min(max(own.total, 0), own.labels) + _PRIOR_SUM) / (own.labels + _PRIOR_LABELS)
        targets.baseline[step, column] = math.log(mean / (1 - mean))
        targets.unit[step, column] = own.unit if numeric else 1
        total = own.recent[_TOTAL]
        is_prompt = own.recent[_CORRECTED] < MOST_CORRECTED * total
        targets.on_time[step, column] = 1 - own.recent[_LATE] / total if is_prompt else 0
    return changed


@routine
def _count(own: Record, value: float, numeric: bool) -> None:
    """A negative value takes one back."""
    if not own.cap:
        own.labels = own.recent[_LABELS] = min(own.labels, _ZEROS_BEFORE_FIRST)
    at = math.ceil(math.log2(abs(value))) - _LOWEST_POWER
    own.counts[at] += math.copysign(1, value)
    own.sums[at] += value
    own.wait -= 1
    if own.wait > 0 and abs(value) <= own.cap:
        own.total += value / own.cap
    else:
        _refresh(own, numeric)


@routine
def _count_recent(own: Record, value: float, is_correction: bool) -> None:
    if own.cap:
        for at in range(len(own.recent)):
            own.recent[at] *= 1 - 1 / _RECENT_VALUES
        amount = min(max(value / own.cap, -1), 1) * own.unit
        own.recent[_TOTAL] += amount
        own.recent[_VALUES] += 1
        own.recent[_LATE] += amount * is_correction
        own.recent[_CORRECTED] += abs(amount) * is_correction


@routine
def _refresh(own: Record, numeric: bool) -> None:
    values = 0.0
    for count in own.counts:
        values += max(count, 0)
    kept = _MEMORY / max(values, _MEMORY)
    own.labels, values = own.labels * kept, values * kept
    own.wait = min(values / 16, _REFRESH)
    for at in range(_BINS):
        own.counts[at] *= kept
        own.sums[at] *= kept
    # With so few values that a share is none of them, the largest is still not trusted alone.
    least = min(values, 2)
    sane = _bin_of_rank(own, max(_USUAL_SHARE * values, least), _BINS) + 1 + _ABSURD_BINS
    sane, labels = min(sane, _BINS), max(own.labels, 1)
    sane_sum = sane_values = 0.0
    for at in range(sane):
        sane_sum, sane_values = sane_sum + own.sums[at], sane_values + max(own.counts[at], 0)

    if not numeric:
        own.cap = 1.0
    elif values:
        top = _bin_of_rank(own, max(_CLIPPED_SHARE * values, min(sane_values, 2)), sane)
        cap = 2.0 ** (top + _LOWEST_POWER)
        while cap < _HEADROOM * sane_sum / labels:
            cap *= 2
        if not cap <= own.cap <= 2 * cap:  # so that it does not flap between two bins
            own.cap = cap
    if own.cap:
        _summarise(own, sane, labels)
    if values < 2:  # nothing tells whether a lone value is absurd, so it scales no prediction
        own.unit = 0.0 if numeric else 1.0


@routine
def _bin_of_rank(own: Record, rank: float, below: int) -> int:
    """The bin of the `rank`th largest value, of those under the bin `below`."""
    for at in range(below - 1, 0, -1):
        rank -= max(own.counts[at], 0)
        if rank < 1e-6:
            return at
    return 0


@routine
def _summarise(own: Record, sane: int, labels: float) -> None:
    """The cap is the edge of a bin, so the sums with and without clipping are exact."""
    whole = clipped = squares = 0.0
    for at in range(_BINS):
        count, total = own.counts[at], own.sums[at] / own.cap
        if count or total:
            is_clipped = 2.0 ** (at + _LOWEST_POWER) > own.cap
            own_clipped = count if is_clipped else total
            whole, clipped = whole + (total if at < sane else own_clipped), clipped + own_clipped
            squares += min(own_clipped**2 / count, count) if count > 0 else 0
    own.total, own.unit = clipped, own.cap * (max(whole / clipped, 1) if clipped > 0 else 1)
    # A coin with this mean varies more than the targets do, and so would teach less.
    mean = min(max(clipped / labels, 0), 1)
    variance = max(squares / labels - mean * mean, mean * (1 - mean) / _MOST_WEIGHT)
    own.weight = mean * (1 - mean) / variance if variance else 1
