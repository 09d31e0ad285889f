"""Live statistics of every feature: its label counts, and its weight in the Bayesian model."""

import math
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Record, as_bytes
from freshrank.kernels.jit import inlined, loop, prefetch, routine
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.features.crosses import IS_OUTLINED, IS_OWN, LASTING, Features, amount
from freshrank.models.features.slots import AHEAD, Slots, locate
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.bayesian_lr import Label, Posterior
from freshrank.models.linear.blocks import Block
from freshrank.models.linear.targets import Targets
from freshrank.models.linear.vectors import (
    Lanes,
    count_not_finite,
    lanes_for,
    load,
    log,
    store,
    width,
)
from freshrank.schema.features import OWN_ONLY, Operation
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

GROUP_MASK = 31  # the bits of a counter's `check` that hold its group; the rest are its key's
WAYS = 4  # counters in a bucket; a new feature evicts the least seen of them
_CACHE_LINE = 64
_AGEING = 0.1  # what an eviction takes from the others, so that no dead feature stays for ever
_MEMORY = np.float32(20_000)  # labels, beyond which a counter becomes a moving average
_PRIOR = 4.0  # imagined labels at the overall rate


class LoggedLayout(NamedTuple):
    """Where things are in what a block of so many heads logs about a row.

    First, for each lasting group of features: how often it was seen and, for each head, its pooled
    log-odds relative to the stream's overall rate. Then come the lines of `bayesian_lr`.
    """

    heads: int

    def seen(self, group: int) -> int:
        return group * (1 + self.heads)

    def line(self, line: int) -> int:
        return self.seen(LASTING) + line * self.heads

    @property
    def width(self) -> int:
        return self.line(bayesian_lr.LINES)


class _Tables(NamedTuple):
    counters: Array
    as_bytes: Array  # the same memory
    dirty: Array
    priors: Array


class Weights(NamedTuple):
    """The built-in heads' Bayesian weights, for `click_weight`."""

    counters: Array
    priors: Array


class Sample(NamedTuple):
    """What a busy feed's samples make of each step."""

    stands_for: Array  # [steps] float32: so many labels
    # [steps] bool. Otherwise a label does not judge the priors, and a row is only outlined.
    in_full: Array

    @staticmethod
    def of(in_full: Array) -> "Sample":
        """With every label as one."""
        return Sample(np.ones(len(in_full), np.float32), in_full)


class _Row(NamedTuple):
    keys: Array
    groups: Array
    values: Array
    buckets: Array  # and after them those of the next rows
    now_s: int


class Counters:
    """The statistics for one block of heads. A feature's counts and weight share one look-up."""

    def __init__(self, rows: int, block: Block, first_column: int = 0) -> None:
        """Its logged features begin at the column `first_column`."""
        heads = len(block.columns)
        counts = [("check", "<i4"), ("seen", "<f4"), ("hits", "<f4", (heads,))]
        counter = np.dtype([*counts, *bayesian_lr.fields(heads)])
        self.block, self.layout, self.first_column = block, LoggedLayout(heads), first_column
        self._buckets = max(rows // WAYS, 1)
        self.table = ArrayTable(self._buckets * WAYS, counter, trained=True)
        self._priors = bayesian_lr.Priors(heads)

    def walk(
        self,
        features: Features,
        ts: Array,
        targets: Targets,
        logged: Array,
        sample: Sample | None = None,
    ) -> int:
        """Count the labels in order, and describe each row as it is shown, into `logged`.

        Return how many updates of the weights were dropped for not being finite.
        """
        sample = sample or Sample.of(np.ones(len(targets.weight), np.bool_))
        values, priors, columns = self.table.values, self._priors, self.block.columns
        tables = _Tables(values, as_bytes(values), self.table.dirty, priors.values)
        is_located = sample.in_full | (targets.schedule.operation & ~OWN_ONLY != Operation.PREDICT)
        buckets = locate(features, targets.schedule.row[is_located], self._buckets, True)
        most = buckets.widest
        scratch = np.empty(most, np.int64), np.empty((most, 3, len(columns)), np.float32)
        if targets.schedule.operation.any():
            priors.dirty[:] = CHANGED
        rows = features, buckets, (ts // 1000).astype(np.uint32)
        return _walk(tables, columns, *rows, targets, sample, logged, self.first_column, scratch)

    @property
    def weights(self) -> "Weights":
        return Weights(self.table.values, self._priors.values)

    def tables(self) -> dict[str, Table]:
        return {self.block.table("counters"): self.table, self.block.table("priors"): self._priors}


@loop
def _walk(
    tables: _Tables,
    columns: tuple[int, ...],
    features: Features,
    buckets: Slots,
    seconds: Array,
    targets: Targets,
    sample: Sample,
    logged: Array,
    first_column: int,
    scratch: tuple[Array, Array],
) -> int:
    dropped, zero, schedule = 0, lanes_for(columns, np.float32(0)), targets.schedule
    located = 0
    for step, at in enumerate(schedule.row):
        first, last = features.starts[at], features.starts[at + 1]
        own, own_logged = buckets.values[buckets.starts[located] :], logged[at][first_column:]
        keys, groups = features.keys[first:last], features.groups[first:last]
        row = _Row(keys, groups, features.values[first:last], own, seconds[at])
        operation = schedule.operation[step] & ~OWN_ONLY
        located += sample.in_full[step] or operation != Operation.PREDICT
        if operation == Operation.PREDICT:
            _describe(tables, row, sample.in_full[step], own_logged, zero)
            continue
        if not targets.weight[step, columns[0]]:
            continue
        is_new, is_shared = operation == Operation.LEARN, schedule.operation[step] < OWN_ONLY
        cell = step * schedule.labels.shape[1] + columns[0]
        label = Label(
            load(schedule.labels, cell, zero),
            load(targets.baseline, cell, zero),
            load(targets.weight, cell, zero) * sample.stands_for[step],
        )
        added = sample.stands_for[step] * np.float32(is_new)
        dropped += not _learn(tables, row, label, added, is_shared, scratch, zero)
        if is_new and is_shared and sample.in_full[step]:
            dropped += not bayesian_lr.tune(tables.priors, own_logged[_counted(zero) :], label)
    return dropped


@routine
def click_weight(weights: Weights, key: int, group: int, now_s: int) -> tuple[float, float]:
    """The mean and the variance of one feature's weight for clicks."""
    slot = _slot(weights.counters, key % (len(weights.counters) // WAYS), key)
    zero = lanes_for((CLICK_HEAD, DISLIKE_HEAD), np.float32(0))
    own = bayesian_lr.recall(weights.counters, slot, weights.priors, group, now_s, zero)
    return (own.weighted_mean * own.variance)[CLICK_HEAD], own.variance[CLICK_HEAD]


@inlined
def prefetch_weight(weights: Weights, key: int) -> None:
    """Start to load what `click_weight` will read."""
    first = key % (len(weights.counters) // WAYS) * WAYS
    for way in range(WAYS):
        prefetch(weights.counters, first + way)


@inlined
def _counted(like: Lanes) -> int:
    """How many of the logged features are counts."""
    return LASTING * (1 + int(width(like)))


@inlined
def _describe(tables: _Tables, row: _Row, in_full: bool, logged: Array, zero: Lanes) -> None:
    heads = width(zero)
    for at in range(_counted(zero) + bayesian_lr.LINES * heads):
        logged[at] = 0
    lines = logged[_counted(zero) :]
    means = variance = zero
    for i in range(len(row.keys)):
        key, group = row.keys[i], row.groups[i]
        if in_full:
            slot = _find(tables, row, i)
        elif IS_OUTLINED[group]:
            slot = _slot(tables.counters, key % (len(tables.counters) // WAYS), key)
        else:
            continue
        own = bayesian_lr.recall(tables.counters, slot, tables.priors, group, row.now_s, zero)
        size = amount(group, row.values[i])
        bayesian_lr.add_to_group(own, size, tables.priors, group, lines)
        means += own.weighted_mean * own.variance * size
        variance += own.variance * (size * size)
        if slot >= 0 and group < LASTING:
            counter, at = tables.counters[slot], group * (1 + heads)
            logged[at] += counter.seen
            store(logged, at + 1, load(logged, at + 1, zero) + load(counter.hits, 0, zero))
    store(lines, bayesian_lr.LOGIT * heads, bayesian_lr.logit(means, variance))
    store(lines, bayesian_lr.DEVIATION * heads, math.sqrt(variance))
    _to_log_odds(logged, zero)


@inlined
def _to_log_odds(counts: Array, like: Lanes) -> None:
    rate = (load(counts, 1, like) + 1) / (counts[0] + 2)  # the bias has seen every label
    for at in range(0, _counted(like), 1 + width(like)):
        seen, hits = counts[at], load(counts, at + 1, like)
        if seen:
            odds = (hits / rate + _PRIOR) / ((seen - hits) / (1 - rate) + _PRIOR)
            store(counts, at + 1, log(odds))
            counts[at] = math.log(np.float32(1 + seen)) / 4


@inlined
def _learn(
    tables: _Tables,
    row: _Row,
    label: Label,
    added: float,
    is_shared: bool,
    scratch: tuple[Array, Array],
    zero: Lanes,
) -> bool:
    """Count the label as `added` new ones, and move the weights. Return false if their step was
    not finite."""
    table, (slots, held), heads, is_new = tables.counters, scratch, width(zero), added > 0
    means = variance = zero
    for i in range(len(row.keys)):
        slot, group = _find(tables, row, i), row.groups[i]
        is_taught = is_shared or IS_OWN[group]
        if slot < 0 and is_new and is_taught:
            slot = _admit(table, tables.dirty, row.buckets[i] * WAYS, row.keys[i], zero)
        own = bayesian_lr.recall(table, slot, tables.priors, group, row.now_s, zero)
        size = amount(group, row.values[i])
        means += own.weighted_mean * own.variance * size
        variance += own.variance * (size * size)
        slots[i] = slot if is_taught else -1
        for part in range(len(own)):
            store(held[i], part * heads, own[part])

    evidence = bayesian_lr.evidence(bayesian_lr.logit(means, variance), variance, label, is_new)
    sound = not count_not_finite(means + variance + label.value)
    for i in range(len(row.keys)):
        prefetch(tables.dirty, row.buckets[i + AHEAD] * WAYS)
        if slots[i] >= 0:
            kept = held[i]
            own = Posterior(
                load(kept, 0, zero), load(kept, heads, zero), load(kept, 2 * heads, zero)
            )
            if sound:
                size = amount(row.groups[i], row.values[i])
                # Only a weight that drifts is dated, so trainers can tell which ones add up.
                at_s = row.now_s * (bayesian_lr.DRIFT_S[row.groups[i]] < math.inf)
                bayesian_lr.update(table[slots[i]], own, size, evidence, at_s)
            _count(table[slots[i]], label.value, added)
            tables.dirty[slots[i]] = CHANGED
            table[slots[i]].check = row.keys[i] >> 32 & ~GROUP_MASK | row.groups[i]
    return sound


@inlined
def _find(tables: _Tables, row: _Row, i: int) -> int:
    """The slot of a row's feature, or -1."""
    size = WAYS * tables.counters.itemsize
    for line in range(3):  # as many as a bucket of the built-in heads can span
        prefetch(tables.as_bytes, row.buckets[i + AHEAD] * size + min(line * _CACHE_LINE, size - 1))
    return _slot(tables.counters, row.buckets[i], row.keys[i])


@inlined
def _slot(counters: Array, bucket: int, key: int) -> int:
    first, found = bucket * WAYS, -1
    for way in range(WAYS - 1, -1, -1):  # no early exit, which would be mispredicted
        if counters[first + way].check | GROUP_MASK == key >> 32 | GROUP_MASK:
            found = first + way
    return found


@inlined
def _admit(table: Array, dirty: Array, first: int, key: int, like: Lanes) -> int:
    victim = first
    for slot in range(first, first + WAYS):
        if table[slot].seen < table[victim].seen:
            victim = slot
    if table[victim].seen > 0:
        for slot in range(first, first + WAYS):
            _forget(table[slot], 1.0 if slot == victim else _AGEING, like)
            dirty[slot] = CHANGED
    table[victim].check = key >> 32
    return victim


@inlined
def _forget(counter: Record, share: float, like: Lanes) -> None:
    """It subtracts, because float32 would round a factor just below 1 too coarsely."""
    counter.seen -= counter.seen * np.float32(share)
    for sums in (counter.hits, counter.precision, counter.weighted_mean):
        before = load(sums, 0, like)
        store(sums, 0, before - before * share)


@inlined
def _count(counter: Record, labels: Lanes, added: float) -> None:
    counter.seen += added
    store(counter.hits, 0, min(max(load(counter.hits, 0, labels) + labels, 0), counter.seen))
    if counter.seen > _MEMORY:
        _forget(counter, (counter.seen - _MEMORY) / counter.seen, labels)
