"""Live statistics of every feature: the deep part's dense inputs."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Record, as_bytes
from freshrank.kernels.jit import inlined, loop, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.features.crosses import GROUPS, IS_OWN, LASTING, Features
from freshrank.models.features.slots import AHEAD, Slots, locate
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.pairs import Pair, is_finite, load, pair, store
from freshrank.schema.features import HEADS, OWN_ONLY, Operation, Schedule

# For each group of features: how often it was seen and, for each head, its pooled log-odds
# relative to the stream's overall rate.
PER_GROUP = 1 + HEADS
COUNTED = LASTING * PER_GROUP
WIDTH = COUNTED + bayesian_lr.WIDTH
NOTES = COUNTED + bayesian_lr.NOTES

_COUNTER = np.dtype(
    [("check", "<i4"), ("seen", "<f4"), ("hits", "<f4", (HEADS,)), *bayesian_lr.FIELDS]
)
_WAYS = 4  # counters in a bucket; a new feature evicts the least seen of them
_BUCKET_BYTES, _CACHE_LINE = _WAYS * _COUNTER.itemsize, 64
_AGEING = 0.1  # what an eviction takes from the others, so that no dead feature stays for ever
_MEMORY = np.float32(20_000)  # labels, beyond which a counter becomes a moving average
_PRIOR = 4.0  # imagined labels at the overall rate


class _Tables(NamedTuple):
    counters: Array
    as_bytes: Array  # the same memory
    dirty: Array
    priors: Array


class _Row(NamedTuple):
    keys: Array
    groups: Array
    buckets: Array  # and after them those of the next rows
    now_s: int


class Counters:
    """A feature's label counts and the belief about its weight share a row, and one look-up."""

    def __init__(self, rows: int) -> None:
        self._buckets = max(rows // _WAYS, 1)
        self.table = ArrayTable(self._buckets * _WAYS, _COUNTER, trained=True)
        self._priors = bayesian_lr.new_priors()

    def describe(self, features: Features, ts: Array) -> Array:
        notes = np.empty((len(ts), NOTES), np.float32)
        self.walk(features, ts, Schedule.predicting(len(ts)), notes)
        return notes

    def walk(self, features: Features, ts: Array, schedule: Schedule, notes: Array) -> int:
        """Count the labels in order, and describe each row as it is shown, into `notes`.

        Return how many updates of the beliefs were dropped for not being finite.
        """
        values, priors = self.table.values, self._priors
        tables = _Tables(values, as_bytes(values), self.table.dirty, priors.values)
        buckets = locate(features, schedule.row, self._buckets, GROUPS)
        most = buckets.widest
        scratch = np.empty(most, np.int64), np.empty((most, 3, HEADS), np.float32)
        if schedule.operation.any():
            priors.dirty[:] = CHANGED
        seconds = (ts // 1000).astype(np.uint32)
        return _walk(tables, features, buckets, seconds, schedule, notes, scratch)

    def tables(self) -> dict[str, Table]:
        return {"counters": self.table, "priors": self._priors}


@loop
def _walk(
    tables: _Tables,
    features: Features,
    buckets: Slots,
    seconds: Array,
    schedule: Schedule,
    notes: Array,
    scratch: tuple[Array, Array],
) -> int:
    dropped = 0
    for step, at in enumerate(schedule.row):
        first, last = features.starts[at], features.starts[at + 1]
        own = buckets.values[buckets.starts[step] :]
        row = _Row(features.keys[first:last], features.groups[first:last], own, seconds[at])
        operation, is_shared = (
            schedule.operation[step] & ~OWN_ONLY,
            schedule.operation[step] < OWN_ONLY,
        )
        if operation == Operation.PREDICT:
            _describe(tables, row, notes[at])
            continue
        labels, is_new = load(schedule.labels, step * HEADS), operation == Operation.LEARN
        dropped += not _learn(tables, row, labels, is_new, is_shared, scratch)
        if is_new and is_shared:
            dropped += not bayesian_lr.tune(tables.priors, notes[at, COUNTED:], labels)
    return dropped


@inlined
def _describe(tables: _Tables, row: _Row, notes: Array) -> None:
    for at in range(NOTES):
        notes[at] = 0
    believed = notes[COUNTED:]
    means = doubt = pair(np.float32(0), 0)
    for i in range(len(row.keys)):
        slot, group = _find(tables, row, i), row.groups[i]
        belief = bayesian_lr.recall(tables.counters, slot, tables.priors, group, row.now_s)
        bayesian_lr.note(belief, tables.priors, group, believed)
        means, doubt = means + belief.pull * belief.variance, doubt + belief.variance
        if slot >= 0 and group < LASTING:
            counter, at = tables.counters[slot], group * PER_GROUP
            notes[at] += counter.seen
            store(notes, at + 1, load(notes, at + 1) + load(counter.hits, 0))
    store(believed, bayesian_lr.LOGIT, bayesian_lr.logit(means, doubt))
    store(believed, bayesian_lr.DOUBT, math.sqrt(doubt))
    _to_log_odds(notes)


@inlined
def _to_log_odds(counts: Array) -> None:
    rate = (load(counts, 1) + 1) / (counts[0] + 2)  # the bias is first, and has seen every label
    for at in range(0, COUNTED, PER_GROUP):
        seen, hits = counts[at], load(counts, at + 1)
        if seen:
            odds = (hits / rate + _PRIOR) / ((seen - hits) / (1 - rate) + _PRIOR)
            store(counts, at + 1, pair(math.log(odds[0]), math.log(odds[1])))
            counts[at] = math.log(np.float32(1 + seen)) / 4


@inlined
def _learn(
    tables: _Tables,
    row: _Row,
    labels: Pair,
    is_new: bool,
    is_shared: bool,
    scratch: tuple[Array, Array],
) -> bool:
    """Count the label, and move the beliefs. Return false if their step was not finite."""
    table, (slots, held) = tables.counters, scratch
    means = doubt = pair(np.float32(0), 0)
    for i in range(len(row.keys)):
        slot, group = _find(tables, row, i), row.groups[i]
        is_taught = is_shared or IS_OWN[group]
        if slot < 0 and is_new and is_taught:
            slot = _admit(table, tables.dirty, row.buckets[i] * _WAYS, row.keys[i])
        belief = bayesian_lr.recall(table, slot, tables.priors, group, row.now_s)
        means, doubt = means + belief.pull * belief.variance, doubt + belief.variance
        slots[i] = slot if is_taught else -1
        for part in range(len(belief)):
            store(held[i], part * HEADS, belief[part])

    verdict = bayesian_lr.judge(bayesian_lr.logit(means, doubt), doubt, labels, is_new)
    sound = is_finite(means + doubt + labels)
    for i in range(len(row.keys)):
        prefetch(tables.dirty, row.buckets[i + AHEAD] * _WAYS)
        if slots[i] >= 0:
            own = held[i]
            belief = bayesian_lr.Belief(load(own, 0), load(own, HEADS), load(own, 2 * HEADS))
            if sound:
                bayesian_lr.update(table[slots[i]], belief, verdict, row.now_s)
            _count(table[slots[i]], labels, is_new)
            tables.dirty[slots[i]] = CHANGED
    return sound


@inlined
def _find(tables: _Tables, row: _Row, i: int) -> int:
    """The slot of a row's feature, or -1."""
    for offset in range(0, _BUCKET_BYTES, _CACHE_LINE):
        prefetch(tables.as_bytes, row.buckets[i + AHEAD] * _BUCKET_BYTES + offset)
    first, found = row.buckets[i] * _WAYS, -1
    for way in range(_WAYS - 1, -1, -1):  # no early exit, which would be mispredicted
        if tables.counters[first + way].check == row.keys[i] >> 32:
            found = first + way
    return found


@inlined
def _admit(table: Array, dirty: Array, first: int, key: int) -> int:
    victim = first
    for slot in range(first, first + _WAYS):
        if table[slot].seen < table[victim].seen:
            victim = slot
    if table[victim].seen > 0:
        for slot in range(first, first + _WAYS):
            _forget(table[slot], 1.0 if slot == victim else _AGEING)
            dirty[slot] = CHANGED
    table[victim].check = key >> 32
    return victim


@inlined
def _forget(counter: Record, share: float) -> None:
    """It subtracts, because float32 would round a factor just below 1 too coarsely."""
    hits, precision, pull = load(counter.hits, 0), load(counter.precision, 0), load(counter.pull, 0)
    counter.seen -= counter.seen * np.float32(share)
    store(counter.hits, 0, hits - hits * share)
    store(counter.precision, 0, precision - precision * share)
    store(counter.pull, 0, pull - pull * share)


@inlined
def _count(counter: Record, labels: Pair, is_new: bool) -> None:
    counter.seen += np.float32(is_new)
    store(counter.hits, 0, min(load(counter.hits, 0) + labels, counter.seen))
    if counter.seen > _MEMORY:
        _forget(counter, (counter.seen - _MEMORY) / counter.seen)
