"""A torch network and the FTRL wide part, trained through one joint logit."""

import math
from collections.abc import Mapping

import numpy as np

from freshrank.config.models import DeepOptions, WideOptions
from freshrank.kernels.columns import Array, length, take
from freshrank.kernels.tables import Table, prefixed
from freshrank.models.base import Reasons, Scores
from freshrank.models.calibration import Calibration
from freshrank.models.engines.engine import Engine
from freshrank.models.features import dense
from freshrank.models.features.counters import Sample
from freshrank.models.features.crosses import Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.label_sample import LabelSample
from freshrank.models.linear.lift import Lift
from freshrank.models.linear.targets import Targets, TargetScaler
from freshrank.models.prescoring import Prescorer
from freshrank.models.slate_sample import SKIMMED, SlateSample
from freshrank.models.summed import Rows, Summed
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Heads


class Joint:
    """A model whose logits are the sum of the linear models' and a `Ranker`'s.

    The statistics behind the dense inputs learn from every slate. On a busy feed FTRL, the network
    and the last stages study only a `SlateSample`.
    """

    def __init__(
        self,
        engine: Engine,
        wide: WideOptions,
        deep: DeepOptions,
        heads: Heads,
        dislike_weight: float,
        declared: Declared = UNDECLARED,
    ) -> None:
        self._engine = engine
        self._encoder = Encoder(wide, declared)
        self._heads = len(heads)
        self._scaler = TargetScaler(heads)
        self._summed = Summed(engine, wide, deep.minibatch, heads)
        self._wide = self._summed.wide
        self._dense = dense.Dense(deep.counter_rows, heads, self._wide.dropped)
        self._calibration = Calibration(self._wide.dropped)
        self.prescorer = Prescorer(self._dense, self._encoder.bucket, self._wide.dropped)
        self._lift = Lift(heads)
        self.logged_width = self._dense.logged_width + self._lift.logged_width
        may_sample = deep.max_minibatch > deep.minibatch
        self._slates = SlateSample(deep.rows_per_second if may_sample else math.inf)
        self._labels = LabelSample()
        self._predicts_all = True
        self._dislike_weight = dislike_weight

    def predict(self, batch: Batch) -> Scores:
        batch, features = self._encoder.candidates(batch)
        return self._score(
            batch, features, np.empty((length(batch), self.logged_width), np.float32)
        )

    def log_features(self, batch: Batch, logged: Array) -> Scores:
        return self._score(batch, self._encoder.shown(batch, Schedule.predicting(0)), logged)

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        parts, attention = self._wide.parts(features), self._engine.attention(batch)
        return Reasons(batch, features, parts, attention, self._lift.parts(batch))

    def rescore(self, batch: Batch, logged: Array) -> Scores:
        predicting = self._scaler.predicting(length(batch))
        return self._as_logged(batch, self._encoder.shown_before(batch), predicting, logged.copy())

    def learn(self, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
        features, targets = self._encoder.shown(batch, schedule), self._scaler.walk(schedule)
        marks = logged[:, dense.MARK].copy()
        self._slates.mark(batch.views.facts, schedule, marks)
        logged[:, dense.MARK] = marks
        is_shown = schedule.operation & ~OWN_ONLY == Operation.PREDICT
        is_skimmed = self.is_skimmed(logged)[schedule.row]
        in_full = ~is_skimmed | (is_shown & self._predicts_all)
        self._dense.walk(batch, features, targets, logged, in_full)
        sample = Sample(self._weigh(batch, targets, logged, marks) * (in_full | ~is_shown), in_full)
        self._dense.walk_declared(batch, features, targets, logged, sample)

        # A skimmed row's prediction must leave no trace, as it may as well be left out.
        operation = schedule.operation | np.int8(OWN_ONLY) * (is_skimmed & is_shown)
        marked = targets._replace(schedule=targets.schedule._replace(operation=operation))
        logits = np.full((np.count_nonzero(is_shown), self._engine.outputs), np.nan)
        logits[in_full[is_shown]] = self._study(batch, features, marked, logged, sample)
        return Scores.from_logits(logits, targets.unit[is_shown], self._dislike_weight)

    def is_skimmed(self, logged: Array) -> Array:
        return np.equal(logged[:, dense.MARK], SKIMMED)

    def spare_predictions(self) -> None:
        self._predicts_all = False

    def see_share(self, share: float) -> None:
        self._slates.share_of_feed = share

    def flush(self) -> None:
        self._summed.flush()

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            **self._scaler.tables(),
            **self._dense.tables(),
            **prefixed("calibration", self._calibration.tables()),
            **prefixed("prescorer", self.prescorer.tables()),
            **self._lift.tables(),
            "slate_sample": self._slates.table,
            **self._summed.tables(),
        }

    def _weigh(self, batch: Batch, targets: Targets, logged: Array, marks: Array) -> Array:
        """By the `LabelSample`. Only the declared kinds read that of a skimmed row, and their
        means stand in for their logits, which are not always logged."""
        logits = np.zeros((len(logged), self._heads), np.float32)
        logits[:, : len(BUILT_IN)] = self._dense.bayesian_logits(logged)[:, : len(BUILT_IN)]
        logits[:, CLICK_HEAD] += logged[:, dense.TASTE]
        logits[marks == SKIMMED, : len(BUILT_IN)] = -np.inf
        return self._labels.weigh(targets, batch.views.facts, marks, logits)

    def _study(
        self, batch: Batch, features: Features, targets: Targets, logged: Array, sample: Sample
    ) -> Array:
        """Walk with all that reads the network, and return the logits of the PREDICT steps that
        are taken in full."""
        weights = targets.weight * (sample.stands_for * sample.in_full)[:, None]
        sampled = targets._replace(weight=weights)
        logits = self._summed.learn(self._rows(batch, logged), features, sampled)
        if not sample.in_full.all():
            targets = take(targets, np.flatnonzero(sample.in_full))
        self._dense.stack(targets, logits, logged)
        self._calibration.learn(batch, targets, logits, logged)
        self.prescorer.learn(targets, logged)
        self._lift.learn(batch, targets, logits, logged)
        return logits

    def _score(self, batch: Batch, features: Features, logged: Array) -> Scores:
        predicting = self._scaler.predicting(length(batch))
        self._dense.log_features(batch, features, predicting, logged)
        return self._as_logged(batch, features, predicting, logged)

    def _as_logged(
        self, batch: Batch, features: Features, predicting: Targets, logged: Array
    ) -> Scores:
        logits = self._summed.predict(self._rows(batch, logged), features, predicting)
        self._dense.stack(predicting, logits, logged)
        self._calibration.predict(batch, predicting, logits, logged)
        self._lift.predict(batch, predicting, logits, logged)
        return Scores.from_logits(logits, predicting.unit, self._dislike_weight)

    def _rows(self, batch: Batch, logged: Array) -> Rows:
        inputs, taste = dense.inputs(batch, logged), logged[:, dense.TASTE].copy()
        return Rows(batch, inputs, self._dense.bayesian_logits(logged), taste)
