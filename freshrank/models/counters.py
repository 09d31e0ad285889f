"""Live statistics of every feature: the deep part's dense inputs."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Record
from freshrank.jit import kernel, routine
from freshrank.models import beliefs
from freshrank.models.base import HEADS, Action, Schedule
from freshrank.models.crosses import LASTING, Features
from freshrank.models.tables import CHANGED, ArrayTable, Table

# For each group of features: how often it was seen and, for each head, its pooled log-odds
# relative to the stream's overall rate.
PER_GROUP = 1 + HEADS
COUNTED = LASTING * PER_GROUP
WIDTH = COUNTED + beliefs.WIDTH
NOTES = COUNTED + beliefs.NOTES

_COUNTER = np.dtype([("check", "<i4"), ("seen", "<f4"), ("hits", "<f4", (HEADS,)), *beliefs.FIELDS])
_WAYS = 4  # counters in a bucket; a new feature evicts the least seen of them
_AGEING = 0.9  # what an eviction leaves of the others, so that no dead feature stays for ever
_MEMORY = 20_000.0  # labels, beyond which a counter becomes a moving average
_PRIOR = 4.0  # imagined labels at the overall rate


class _Tables(NamedTuple):
    counters: Array
    marks: Array
    priors: Array


class Counters:
    """A feature's label counts and the belief about its weight share a row, and one look-up."""

    def __init__(self, rows: int) -> None:
        self.table = ArrayTable(max(rows // _WAYS, 1) * _WAYS, _COUNTER, trained=True)
        self._priors = beliefs.new_priors()

    def describe(self, features: Features, ts: Array) -> Array:
        notes, labels = np.empty((len(ts), NOTES), np.float32), np.zeros((len(ts), HEADS), "f4")
        predict_all = Schedule(np.zeros(len(ts), np.int8), np.arange(len(ts)), labels)
        self.walk(features, ts, predict_all, notes)
        return notes

    def walk(self, features: Features, ts: Array, schedule: Schedule, notes: Array) -> None:
        """Count the labels in order, and describe each row as it is shown, into `notes`."""
        widest = features.widest(schedule.row)
        tables = _Tables(self.table.values, self.table.marks, self._priors.values[0])
        seconds = (ts // 1000).astype(np.uint32)
        _walk(tables, features, seconds, schedule, notes, beliefs.Row.scratch(widest))
        if schedule.action.any():
            self._priors.marks[:] = CHANGED

    def tables(self) -> dict[str, Table]:
        return {"counters": self.table, "priors": self._priors}


@kernel
def _walk(
    tables: _Tables,
    features: Features,
    seconds: Array,
    schedule: Schedule,
    notes: Array,
    scratch: beliefs.Row,
) -> None:
    table, marks, priors = tables
    for step, row in enumerate(schedule.row):
        action, labels, first = schedule.action[step], schedule.labels[step], features.starts[row]
        groups, is_new = features.groups[first : features.starts[row + 1]], action == Action.LEARN
        slots, noted = scratch.slots, notes[row]
        for i in range(len(groups)):  # a loop that only loads, so that the cache misses overlap
            slots[i] = _bucket(table, features.keys[first + i])
            scratch.mean[i, 0] = table[slots[i]].seen + table[slots[i] + _WAYS - 1].seen
        for i in range(len(groups)):
            bucket, key = slots[i], features.keys[first + i]
            slots[i] = _find(table, bucket, key)
            if slots[i] < 0 and is_new:
                slots[i] = _admit(table, marks, bucket, key)
        beliefs.read(table, priors, groups, seconds[row], scratch)
        if action == Action.PREDICT:
            _describe(table, slots, groups, noted)
            beliefs.describe(priors, groups, scratch, noted[COUNTED:])
            continue
        beliefs.update(table, groups, seconds[row], scratch, labels, is_new)
        if is_new:
            beliefs.tune(priors, noted[COUNTED:], labels)
        for i in range(len(groups)):
            if slots[i] >= 0:
                _count(table[slots[i]], labels, is_new)
                marks[slots[i]] = CHANGED


@routine
def _bucket(table: Array, key: int) -> int:
    return key % (len(table) // _WAYS) * _WAYS


@routine
def _find(table: Array, first: int, key: int) -> int:
    for slot in range(first, first + _WAYS):
        if table[slot].check == key >> 32:
            return slot
    return -1


@routine
def _admit(table: Array, marks: Array, first: int, key: int) -> int:
    victim = first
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
        counter.precision[head] *= factor
        counter.pull[head] *= factor


@routine
def _count(counter: Record, labels: Array, is_new: bool) -> None:
    counter.seen += is_new
    for head in range(HEADS):
        counter.hits[head] = min(counter.hits[head] + labels[head], counter.seen)
    if counter.seen > _MEMORY:
        _scale(counter, _MEMORY / counter.seen)


@routine
def _describe(table: Array, slots: Array, groups: Array, out: Array) -> None:
    for at in range(COUNTED):
        out[at] = 0
    for i in range(len(groups)):
        if slots[i] >= 0 and groups[i] < LASTING:
            at = groups[i] * PER_GROUP
            out[at] += table[slots[i]].seen
            for head in range(HEADS):
                out[at + 1 + head] += table[slots[i]].hits[head]

    for at in range(COUNTED - PER_GROUP, -1, -PER_GROUP):  # the bias is first: all need its counts
        seen = out[at]
        if seen:
            for head in range(HEADS):
                hits, rate = out[at + 1 + head], (out[1 + head] + 1) / (out[0] + 2)
                odds = (hits / rate + _PRIOR) / ((seen - hits) / (1 - rate) + _PRIOR)
                out[at + 1 + head] = math.log(odds)
            out[at] = math.log(1 + seen) / 4
