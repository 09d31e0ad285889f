"""FTRL-Proximal with L1 (McMahan et al., "Ad Click Prediction", 2013).

One departure: `n` stops growing at `max_n`, so that no learning rate sinks to zero.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from freshrank.columns import Array, length
from freshrank.jit import kernel, routine
from freshrank.models.base import HEADS, Action, Batch, Reasons, Schedule, Scores
from freshrank.models.crosses import Features
from freshrank.models.encoder import Encoder
from freshrank.models.options import WideOptions
from freshrank.models.tables import CHANGED, ArrayTable, DroppedUpdates, Table

Z, N = range(2)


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
        rows = len(features.starts) - 1
        nothing = np.zeros((rows, HEADS), np.float32)
        predict_all = Schedule(np.zeros(rows, np.int8), np.arange(rows), nothing)
        return self.walk(features, predict_all, nothing)

    def parts(self, features: Features) -> Array:
        """What each feature adds to the logits: its logits as a row of its own."""
        return self.logits(features._replace(starts=np.arange(len(features.keys) + 1)))

    def walk(self, features: Features, schedule: Schedule, offsets: Array) -> Array:
        """Take the steps in order, and return the wide logits as they stood before each.

        `offsets` holds, for each row, the rest of the joint logit; it is held fixed.
        """
        logits = np.zeros((length(schedule), HEADS))
        table, widest = self.table, features.widest(schedule.row)
        scratch = np.empty(widest, np.int64), np.empty((widest, HEADS))
        if dropped := _walk(
            table.values, table.marks, self._rates, features, schedule, offsets, logits, scratch
        ):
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
        return Scores.from_logits(self._wide.logits(features), self._dislike_weight)

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        return Reasons(batch, features, self._wide.parts(features), None)

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        logits = self._wide.logits(self._encoder.shown_before(batch))
        return Scores.from_logits(logits, self._dislike_weight)

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        offsets = np.zeros((length(batch), HEADS), np.float32)
        logits = self._wide.walk(self._encoder.shown(batch), schedule, offsets)
        return Scores.from_logits(logits[schedule.action == Action.PREDICT], self._dislike_weight)

    def flush(self) -> None:
        """Nothing waits here: each label is learned as it arrives."""

    def tables(self) -> Mapping[str, Table]:
        return {**self._encoder.tables(), "wide": self._wide.table, "dropped": self._wide.dropped}


@kernel
def _walk(
    table: Array,
    marks: Array,
    rates: _Rates,
    features: Features,
    schedule: Schedule,
    offsets: Array,
    logits: Array,
    scratch: tuple[Array, Array],
) -> int:
    """Return how many updates were dropped for not being finite."""
    (slots, weights), dropped = scratch, 0
    for step, row in enumerate(schedule.row):
        first, count = features.starts[row], 0
        # A loop that only loads, so that the cache misses overlap.
        while first + count < features.starts[row + 1] and features.values[first + count]:
            slots[count] = features.keys[first + count] % len(table)
            weights[count, 0] = table[slots[count], 0, Z]
            count += 1
        for head in range(HEADS):
            logit = 0.0
            for i in range(count):
                z, n = table[slots[i], head, Z], table[slots[i], head, N]
                weights[i, head] = _weight(z, n, rates)
                logit += weights[i, head] * features.values[first + i]
            logits[step, head] = logit
        if schedule.action[step] == Action.PREDICT:
            continue
        for head in range(HEADS):
            # A correction adds the gradient of y = 1 and takes back that of y = 0: p cancels.
            error = -float(schedule.labels[step, head])
            if schedule.action[step] == Action.LEARN:
                error += 1 / (1 + math.exp(-logits[step, head] - offsets[row, head]))
            if not math.isfinite(error):
                dropped += 1
                continue
            for i in range(count):
                slot, g = slots[i], error * features.values[first + i]
                n = float(table[slot, head, N])
                grown = min(n + g * g, rates.max_n)
                sigma = (math.sqrt(grown) - math.sqrt(n)) / rates.alpha
                table[slot, head, Z] += g - sigma * weights[i, head]
                table[slot, head, N] = grown
                marks[slot] = CHANGED
    return dropped


@routine
def _weight(z: float, n: float, rates: _Rates) -> float:
    shrunk = math.copysign(max(abs(z) - rates.l1, 0.0), -z)
    return shrunk * rates.alpha / (rates.beta + math.sqrt(n) + rates.l2 * rates.alpha)
