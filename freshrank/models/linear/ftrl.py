"""FTRL-Proximal with L1 (McMahan et al., "Ad Click Prediction", 2013).

One departure: `n` stops growing at `max_n`, so that no learning rate sinks to zero.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, length
from freshrank.kernels.jit import inlined, loop, prefetch
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates, Table
from freshrank.models.features.crosses import IS_OWN, Features
from freshrank.models.features.slots import AHEAD, Slots, locate
from freshrank.models.linear.blocks import blocks_of
from freshrank.models.linear.targets import Targets
from freshrank.models.linear.vectors import (
    Lanes,
    count_not_finite,
    finite_or_zero,
    lanes_for,
    load,
    load_columns,
    sigmoid,
    store,
    store_columns,
    width,
)
from freshrank.schema.features import OWN_ONLY, Operation, Schedule
from freshrank.schema.heads import Heads

Z, N = range(2)  # the columns of a row, which has a line for each head of its block


class _Rates(NamedTuple):
    alpha: float
    beta: float
    l1: float
    l2: float
    max_n: float

    def divisor(self, n: Array) -> Array:
        return (self.beta + np.sqrt(n)) / self.alpha + self.l2


class Wide:
    """A linear model for each head over hashed features, learning row by row.

    Its tables hold sums, from which the weights follow by the rates. So the rates are stored with
    them: a reader uses those, and a learner with other settings first converts the sums.
    """

    def __init__(
        self, options: WideOptions, heads: Heads, pace: float = 1.0, dtype: DTypeLike = np.float32
    ) -> None:
        """It learns at `pace` times `alpha`."""
        self.sums = {
            block: ArrayTable((options.rows, len(block.columns), 2), dtype, trained=True)
            for block in blocks_of(heads)
        }
        self.dropped = DroppedUpdates()
        self._options, self._heads, self._pace = options, len(heads), pace
        self._wanted = [options.alpha, options.beta, options.l1, options.l2]
        self._stored_rates = ArrayTable((1, len(self._wanted)), np.float64, trained=True)

    def parts(self, features: Features) -> Array:
        """[features, heads]: what each feature adds to the logits."""
        count = len(features.keys)
        labels = np.zeros((count, self._heads), np.float32)
        targets = Targets.plain(Schedule(np.zeros(count, np.int8), np.arange(count), labels))
        return self.walk(features._replace(starts=np.arange(count + 1)), targets)

    def walk(self, features: Features, targets: Targets, offsets: Array | None = None) -> Array:
        """Take the steps in order, and return the logits as they stood before each, [steps, heads].

        They include the baseline. `offsets`, [rows, heads] float32, is the rest of a joint logit.
        """
        schedule = targets.schedule
        if self._stored_rates.values[0].tolist() != self._wanted and schedule.operation.any():
            self._convert()
        if offsets is None:
            offsets = np.zeros((len(features.starts) - 1, self._heads), np.float32)
        logits, rates = np.empty((length(schedule), self._heads)), self._rates()
        slots = locate(features, schedule.row, self._options.rows, False)
        for block, table in self.sums.items():
            weights = np.empty((slots.widest, len(block.columns)), table.values.dtype)  # one row's
            state = table.values, table.dirty, block.columns, rates
            scratch = weights, np.empty(slots.widest, features.values.dtype)
            if dropped := _walk(*state, features, slots, targets, offsets, logits, scratch):
                self.dropped.add(dropped)
        return logits

    def tables(self) -> dict[str, Table]:
        sums = {block.table("wide"): table for block, table in self.sums.items()}
        return {**sums, "wide_rates": self._stored_rates, "dropped": self.dropped}

    def _rates(self) -> _Rates:
        """Those of the sums. Until something has been learned, none are stored."""
        stored = self._stored_rates.values[0].tolist()
        alpha, *others = map(float, stored if stored[0] else self._wanted)
        return _Rates._make([self._pace * alpha, *others, float(self._options.max_n)])

    def _convert(self) -> None:
        """Take on the rates of the settings, with the sums that give the same weights."""
        old = self._rates()
        self._stored_rates.values[0], self._stored_rates.dirty[0] = self._wanted, CHANGED
        if (new := self._rates()) == old:
            return
        for table in self.sums.values():
            rows = np.flatnonzero(table.dirty)
            z, n = table.values[rows, :, Z], table.values[rows, :, N]
            within = z.clip(-old.l1, old.l1)
            threshold = within / old.l1 if old.l1 else np.sign(z)
            beyond = (z - within) * new.divisor(n) / old.divisor(n)
            table.values[rows, :, Z], table.dirty[rows] = beyond + threshold * new.l1, CHANGED


@loop
def _walk(
    table: Array,
    dirty: Array,
    columns: tuple[int, ...],
    rates: _Rates,
    features: Features,
    slots: Slots,
    targets: Targets,
    offsets: Array,
    logits: Array,
    scratch: tuple[Array, Array],
) -> int:
    """Return how many updates were dropped for not being finite."""
    dropped, zero = 0, lanes_for(columns, table.dtype.type(0))
    schedule, heads = targets.schedule, logits.shape[1]
    weights, own_values = scratch
    for step, row in enumerate(schedule.row):
        own = slots.values[slots.starts[step] :]
        values = features.values[features.starts[row] :]
        count = slots.starts[step + 1] - slots.starts[step]
        operation, at = schedule.operation[step] & ~OWN_ONLY, step * heads + columns[0]
        logit = _weigh(table, rates, own, values, count, weights, zero)
        logit += load(targets.baseline, at, zero)
        store(logits, at, logit)
        if operation == Operation.PREDICT or not targets.weight[step, columns[0]]:
            continue
        # A correction adds the gradient of the new label and takes back the old one's: p cancels.
        error = zero - load(schedule.labels, at, zero)
        if operation == Operation.LEARN:
            error += sigmoid(logit + load(offsets, row * heads + columns[0], zero))
        lost = count_not_finite(error)
        dropped += lost
        if schedule.operation[step] & OWN_ONLY:
            for i in range(count):
                own_values[i] = values[i] * IS_OWN[features.groups[features.starts[row] + i]]
            values = own_values[:]
        if lost < len(columns):
            error = finite_or_zero(error) * load(targets.weight, at, zero)
            _update(table, dirty, rates, own, values, count, weights, error)
    return dropped


@inlined
def _weigh(
    table: Array,
    rates: _Rates,
    slots: Array,
    values: Array,
    count: int,
    weights: Array,
    zero: Lanes,
) -> Lanes:
    """Fill in a row's weights, and return its logit."""
    logit = zero
    for i in range(count):
        prefetch(table, slots[i + AHEAD])
        z, n = load_columns(table, slots[i], zero)
        shrunk = min(max(z, -rates.l1), rates.l1) - z
        weight = shrunk * rates.alpha / (math.sqrt(n) + (rates.beta + rates.l2 * rates.alpha))
        store(weights, i * width(zero), weight)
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
    error: Lanes,
) -> None:
    for i in range(count):
        prefetch(dirty, slots[i + AHEAD])
        slot, g = slots[i], error * values[i]
        z, n = load_columns(table, slot, error)
        grown = min(n + g * g, rates.max_n)
        sigma = (math.sqrt(grown) - math.sqrt(n)) * (1 / rates.alpha)
        weight = load(weights, i * width(error), error)
        store_columns(table, slot, z + (g - sigma * weight), grown)
        dirty[slot] = CHANGED
