"""FTRL-Proximal with L1 (McMahan et al., "Ad Click Prediction", 2013).

One departure: `n` stops growing at `max_n`, so that no learning rate sinks to zero.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, length
from freshrank.kernels.jit import inlined, loop, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates, Table
from freshrank.models.base import Reasons, Scores
from freshrank.models.features.crosses import IS_OWN, LASTING, Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.features.slots import AHEAD, Slots, locate
from freshrank.models.linear.pairs import (
    Pair,
    finite,
    load,
    load_columns,
    pair,
    sigmoid,
    store,
    store_columns,
)
from freshrank.schema.features import HEADS, OWN_ONLY, Batch, Operation, Schedule

Z, N = range(2)  # the columns of a row, which has a line for each head


class _Rates(NamedTuple):
    alpha: float
    beta: float
    l1: float
    l2: float
    max_n: float


class Wide:
    """A linear model for each head over hashed features, learning row by row."""

    def __init__(self, options: WideOptions, dtype: DTypeLike = np.float32) -> None:
        self.table = ArrayTable((options.rows, HEADS, 2), dtype, trained=True)
        self.dropped = DroppedUpdates()
        self._rates = _Rates(*(float(getattr(options, name)) for name in _Rates._fields))

    def logits(self, features: Features) -> Array:
        schedule = Schedule.predicting(len(features.starts) - 1)
        return self.walk(features, schedule, offsets=schedule.labels)

    def parts(self, features: Features) -> Array:
        """What each feature adds to the logits: its logits as a row of its own."""
        return self.logits(features._replace(starts=np.arange(len(features.keys) + 1)))

    def walk(self, features: Features, schedule: Schedule, offsets: Array) -> Array:
        """Take the steps in order, and return the wide logits as they stood before each.

        `offsets` holds, for each row, the rest of the joint logit; it is held fixed.
        """
        table, logits = self.table, np.empty((length(schedule), HEADS))
        slots = locate(features, schedule.row, len(table.values), LASTING)
        weights = np.empty((slots.widest, HEADS), table.values.dtype)  # of one row at a time
        state = table.values, table.dirty, self._rates
        scratch = weights, np.empty(slots.widest, features.values.dtype)
        if dropped := _walk(*state, features, slots, schedule, offsets, logits, scratch):
            self.dropped.add(dropped)
        return logits


class Ftrl:
    """The wide part alone: `--model ftrl`."""

    notes_width = 0

    def __init__(self, options: WideOptions, dislike_weight: float) -> None:
        self._encoder = Encoder(options)
        self._wide = Wide(options)
        self._dislike_weight = dislike_weight

    def predict(self, batch: Batch) -> Scores:
        _, features = self._encoder.candidates(batch)
        return self._scores(self._wide.logits(features))

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        return Reasons(batch, features, self._wide.parts(features), None)

    def note(self, batch: Batch, notes: Array) -> Scores:
        logits = self._wide.logits(self._encoder.shown(batch, Schedule.predicting(0)))
        return self._scores(logits)

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        logits = self._wide.logits(self._encoder.shown_before(batch))
        return self._scores(logits)

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        offsets = np.zeros((length(batch), HEADS), np.float32)
        logits = self._wide.walk(self._encoder.shown(batch, schedule), schedule, offsets)
        return self._scores(logits[schedule.taking(Operation.PREDICT)])

    def _scores(self, logits: Array) -> Scores:
        return Scores.from_logits(logits, np.ones((len(logits), HEADS)), self._dislike_weight)

    def flush(self) -> None:
        """Nothing waits here: each label is learned as it arrives."""

    def tables(self) -> Mapping[str, Table]:
        return {**self._encoder.tables(), "wide": self._wide.table, "dropped": self._wide.dropped}


@loop
def _walk(
    table: Array,
    dirty: Array,
    rates: _Rates,
    features: Features,
    slots: Slots,
    schedule: Schedule,
    offsets: Array,
    logits: Array,
    scratch: tuple[Array, Array],
) -> int:
    """Return how many updates were dropped for not being finite."""
    dropped, zero = 0, pair(table.dtype.type(0), 0)
    weights, own_values = scratch
    for step, row in enumerate(schedule.row):
        own = slots.values[slots.starts[step] :]
        values = features.values[features.starts[row] :]
        count = slots.starts[step + 1] - slots.starts[step]
        operation = schedule.operation[step] & ~OWN_ONLY
        logit = _weigh(table, rates, own, values, count, weights)
        store(logits, step * HEADS, logit)
        if operation == Operation.PREDICT:
            continue
        # A correction adds the gradient of y = 1 and takes back that of y = 0: p cancels.
        error = zero - load(schedule.labels, step * HEADS)
        if operation == Operation.LEARN:
            error += sigmoid(logit + pair(offsets[row, 0], offsets[row, 1]))
        error, lost = finite(error)
        dropped += lost
        if schedule.operation[step] & OWN_ONLY:
            for i in range(count):
                own_values[i] = values[i] * IS_OWN[features.groups[features.starts[row] + i]]
            values = own_values[:]
        if lost < HEADS:
            _update(table, dirty, rates, own, values, count, weights, error)
    return dropped


@inlined
def _weigh(
    table: Array, rates: _Rates, slots: Array, values: Array, count: int, weights: Array
) -> Pair:
    """Fill in a row's weights, and return its logit."""
    logit = pair(table.dtype.type(0), 0)
    for i in range(count):
        prefetch(table, slots[i + AHEAD])
        z, n = load_columns(table, slots[i])
        shrunk = min(max(z, -rates.l1), rates.l1) - z
        weight = shrunk * rates.alpha / (math.sqrt(n) + (rates.beta + rates.l2 * rates.alpha))
        store(weights, i * HEADS, weight)
        logit += weight * values[i]
    return logit


@inlined
def _update(
    table: Array,
    dirty: Array,
    rates: _Rates,
    slots: Array,
    values: Array,
    count: int,
    weights: Array,
    error: Pair,
) -> None:
    for i in range(count):
        prefetch(dirty, slots[i + AHEAD])
        slot, g = slots[i], error * values[i]
        z, n = load_columns(table, slot)
        grown = min(n + g * g, rates.max_n)
        sigma = (math.sqrt(grown) - math.sqrt(n)) * (1 / rates.alpha)
        store_columns(table, slot, z + (g - sigma * load(weights, i * HEADS)), grown)
        dirty[slot] = CHANGED
