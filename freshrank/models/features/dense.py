"""A network's dense inputs, from the counters, the exposure, the factors and the recent past.

They describe clicks and dislikes alone, so that a network's shape does not depend on the declared
kinds. Those reach a joint logit through the Bayesian model and `stacking`.
"""

from collections import ChainMap

import numpy as np

from freshrank.kernels.columns import Array, length, take
from freshrank.kernels.tables import DroppedUpdates, Table, prefixed
from freshrank.models.factors import model as factors
from freshrank.models.features import exposure, recency
from freshrank.models.features.counters import Counters, LoggedLayout, Sample
from freshrank.models.features.crosses import Features
from freshrank.models.linear import bayesian_lr, stacking
from freshrank.models.linear.blocks import blocks_of
from freshrank.models.linear.targets import Targets
from freshrank.models.slate_sample import QUIET
from freshrank.schema.features import OWN_ONLY, Batch, Operation
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Heads

# A row's logged features: the built-in heads' counters, the exposure, the factors' signals, the
# click's logit before its last stage, its mark from the `SlateSample`, and each declared kind's.
_BUILT_IN = LoggedLayout(len(BUILT_IN))
_COUNTED = slice(0, _BUILT_IN.line(bayesian_lr.INPUT_LINES))
_EXPOSURE = slice(_BUILT_IN.width, _BUILT_IN.width + exposure.WIDTH)
FACTORS = slice(_EXPOSURE.stop, _EXPOSURE.stop + factors.WIDTH)
TASTE, CLICK_LOGIT, MARK = FACTORS.start + factors.TASTE, FACTORS.stop, FACTORS.stop + 1

WIDTH = _COUNTED.stop + exposure.WIDTH + recency.WIDTH + factors.WIDTH + recency.REPEATS
LABELS_SEEN = 0  # by the bias, which every row has
_COUNTERS_PER_ID = 4  # a user or an item has at least this many features
_COUNTERS_PER_VECTOR, _COUNTERS_PER_LABEL = 8, 3


class Dense:
    """The statistics behind the dense inputs. It logs what they say of each row as it is shown."""

    def __init__(self, counter_rows: int, heads: Heads, dropped: DroppedUpdates) -> None:
        self._dropped = dropped
        self._exposure = exposure.ExposureStats(max(counter_rows // _COUNTERS_PER_ID, 1))
        self.factors = factors.Factors(
            counter_rows // _COUNTERS_PER_VECTOR, counter_rows // _COUNTERS_PER_LABEL, dropped
        )
        built_in, *declared = blocks_of(heads)
        self._counters = [Counters(counter_rows, built_in)]
        self._stackers: list[stacking.Stacker] = []
        self.weights = self._counters[0].weights
        self.logged_width = MARK + 1
        for block in declared:
            first, self.logged_width = self.logged_width, self.logged_width + stacking.WIDTH
            self._counters.append(Counters(counter_rows, block, first))
            self._stackers.append(stacking.Stacker(block, first, dropped))
        self._logits = [
            own.first_column + own.layout.line(bayesian_lr.LOGIT) + lane
            for own in self._counters
            for lane in range(own.layout.heads)
        ]

    def log_features(
        self, batch: Batch, features: Features, predicting: Targets, logged: Array
    ) -> None:
        """Fill in all the rows' logged features without changing any state."""
        logged[:, MARK], in_full = QUIET, np.ones(length(batch), np.bool_)
        self._walk(batch, features, predicting, logged, in_full, np.zeros(len(logged), np.int64))
        self.walk_declared(batch, features, predicting, logged, Sample.of(in_full))

    def walk(
        self, batch: Batch, features: Features, targets: Targets, logged: Array, in_full: Array
    ) -> None:
        """Learn clicks and dislikes, and log what they say of each row as it is shown.

        Every label is learned. A step that is not taken `in_full` does no more than that needs.
        """
        schedule = targets.schedule
        shown = schedule.taking(Operation.PREDICT)
        sides = np.where(schedule.operation[shown] & OWN_ONLY, 1, 2)
        sides[np.isnan(schedule.labels[shown, CLICK_HEAD])] = 0  # only asked about
        self._walk(batch, features, targets, logged, in_full, sides)

    def walk_declared(
        self, batch: Batch, features: Features, targets: Targets, logged: Array, sample: Sample
    ) -> None:
        """The same for the declared kinds. A step that stands for no labels is left out."""
        if declared := self._counters[1:]:
            if not sample.stands_for.all():
                kept = np.flatnonzero(sample.stands_for)
                targets, sample = take(targets, kept), take(sample, kept)
            for counters in declared:
                self._count(counters, batch, features, targets, logged, sample)

    def bayesian_logits(self, logged: Array) -> Array:
        """[rows, heads], without the baseline."""
        return logged.take(self._logits, axis=1)

    def stack(self, targets: Targets, logits: Array, logged: Array) -> None:
        """Finish the declared kinds' `logits`, [PREDICT steps, outputs], in place."""
        for stacker in self._stackers:
            stacker.walk(targets, logits, logged)

    def tables(self) -> dict[str, Table]:
        parts = [own.tables() for own in self._counters] + [own.tables() for own in self._stackers]
        parts.append(prefixed("factors", self.factors.tables()))
        return {"company": self._exposure.table, **ChainMap(*parts)}

    def _walk(
        self,
        batch: Batch,
        features: Features,
        targets: Targets,
        logged: Array,
        in_full: Array,
        sides: Array,
    ) -> None:
        self.factors.walk(batch, targets.schedule, logged, FACTORS.start, in_full)
        # On top of taste, or an item would get the credit for being shown to those whom it suits.
        targets = targets._replace(baseline=targets.baseline.copy())
        targets.baseline[:, CLICK_HEAD] += logged[targets.schedule.row, TASTE]
        self._count(self._counters[0], batch, features, targets, logged, Sample.of(in_full))
        shown = targets.schedule.row[targets.schedule.taking(Operation.PREDICT)]
        logged[shown, _EXPOSURE] = self._exposure.walk(batch, shown, logged, sides)

    def _count(
        self,
        counters: Counters,
        batch: Batch,
        features: Features,
        targets: Targets,
        logged: Array,
        sample: Sample,
    ) -> None:
        if dropped := counters.walk(features, batch.views.facts["ts"], targets, logged, sample):
            self._dropped.add(dropped)


def inputs(batch: Batch, logged: Array) -> Array:
    """[rows, WIDTH] float32, as of when the rows were shown."""
    past, repeats = recency.describe(batch.views), recency.repeats(batch.exposure)
    return np.hstack([logged[:, _COUNTED], logged[:, _EXPOSURE], past, logged[:, FACTORS], repeats])


def click_column(line: int) -> int:
    """Where a line of the Bayesian model is logged for clicks."""
    return _BUILT_IN.line(line) + CLICK_HEAD


def seen_column(group: int) -> int:
    """Where it is logged how often a lasting group's features were seen."""
    return _BUILT_IN.seen(group)
