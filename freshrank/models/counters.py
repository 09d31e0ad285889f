"""Live label counts for every feature: the deep part's dense inputs."""

import math

import numpy as np

from freshrank.columns import Array, Record
from freshrank.jit import kernel, routine
from freshrank.models.base import HEADS, Action, Schedule
from freshrank.models.crosses import GROUPS, Features
from freshrank.models.tables import CHANGED, ArrayTable

# For each group of features: how often it was seen and, for each head, its pooled log-odds
# and the sum of its features' own lifts. All are relative to the stream's overall rate.
_PER_GROUP = 1 + 2 * HEADS
WIDTH = GROUPS * _PER_GROUP

_COUNTER = np.dtype([("check", "<i4"), ("seen", "<f4"), ("hits", "<f4", (HEADS,))])
_WAYS = 4  # counters in a cache line; a new feature evicts the least seen of them
_AGEING = 0.9  # what an eviction leaves of the others, so that no dead feature stays for ever
_MEMORY = 20_000.0  # labels, beyond which a counter becomes a moving average
_PRIOR = 4.0  # imagined labels at the overall rate


class Counters:
    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(max(rows // _WAYS, 1) * _WAYS, _COUNTER)

    def describe(self, features: Features) -> Array:
        rows = len(features.starts) - 1
        dense = np.empty((rows, WIDTH), np.float32)
        labels = np.zeros((rows, HEADS), np.float32)
        self.walk(features, Schedule(np.zeros(rows, np.int8), np.arange(rows), labels), dense)
        return dense

    def walk(self, features: Features, schedule: Schedule, dense: Array) -> None:
        """Count the labels in order, and describe each row as it is shown, into `dense`."""
        _walk(self.table.values, self.table.marks, features, schedule, dense)


@kernel
def _walk(table: Array, marks: Array, features: Features, schedule: Schedule, dense: Array) -> None:
    sums = np.empty((GROUPS, _PER_GROUP))
    prior = np.empty(HEADS)
    for step, row in enumerate(schedule.row):
        action = schedule.action[step]
        if action == Action.PREDICT:
            _describe(table, features, row, sums, prior, dense[row])
            continue
        for i in range(features.starts[row], features.starts[row + 1]):
            slot = _find(table, features.keys[i])
            if slot < 0 and action == Action.LEARN:
                slot = _admit(table, marks, features.keys[i])
            if slot >= 0:
                _count(table[slot], schedule.labels[step], action == Action.LEARN)
                marks[slot] = CHANGED


@routine
def _bucket(table: Array, key: int) -> int:
    return key % (len(table) // _WAYS) * _WAYS


@routine
def _find(table: Array, key: int) -> int:
    first = _bucket(table, key)
    for slot in range(first, first + _WAYS):
        if table[slot].check == key >> 32:
            return slot
    return -1


@routine
def _admit(table: Array, marks: Array, key: int) -> int:
    first = victim = _bucket(table, key)
    for slot in range(first, first + _WAYS):
        if table[slot].seen < table[victim].seen:
            victim = slot
    if table[victim].seen > 0:
        for slot in range(first, first + _WAYS):
            _scale(table[slot], 0.0 if slot == victim else _AGEING)
            marks[slot] = CHANGED
    table[victim].check = key >> 32
    return victim


@routine
def _scale(counter: Record, factor: float) -> None:
    counter.seen *= factor
    for head in range(HEADS):
        counter.hits[head] *= factor


@routine
def _count(counter: Record, labels: Array, is_new: bool) -> None:
    counter.seen += is_new
    for head in range(HEADS):
        counter.hits[head] = min(counter.hits[head] + labels[head], counter.seen)
    if counter.seen > _MEMORY:
        _scale(counter, _MEMORY / counter.seen)


@routine
def _describe(
    table: Array, features: Features, row: int, sums: Array, prior: Array, out: Array
) -> None:
    first = features.starts[row]
    overall = _find(table, features.keys[first])  # every row begins with the bias feature
    for head in range(HEADS):
        prior[head] = 0.5
        if overall >= 0:
            prior[head] = (table[overall].hits[head] + 1) / (table[overall].seen + 2)

    sums[:] = 0
    for i in range(first, features.starts[row + 1]):
        slot = _find(table, features.keys[i])
        if slot >= 0:
            counter, group = table[slot], features.groups[i]
            sums[group, 0] += counter.seen
            for head in range(HEADS):
                surplus = counter.hits[head] - counter.seen * prior[head]
                sums[group, 1 + head] += counter.hits[head]
                sums[group, 1 + HEADS + head] += surplus / (counter.seen + 2 * _PRIOR)

    for group in range(GROUPS):
        at, seen = group * _PER_GROUP, sums[group, 0]
        out[at] = math.log1p(seen) / 4
        for head in range(HEADS):
            hits, rate = sums[group, 1 + head], prior[head]
            odds = (hits / rate + _PRIOR) / ((seen - hits) / (1 - rate) + _PRIOR)
            lift = sums[group, 1 + HEADS + head]
            out[at + 1 + head] = math.log(odds)
            out[at + 1 + HEADS + head] = 3 * lift / math.sqrt(1 + abs(lift))
