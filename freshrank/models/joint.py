"""A torch network and the FTRL wide part, trained through one joint logit."""

import math
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from freshrank.config.models import DeepOptions, WideOptions
from freshrank.kernels.columns import Array, concat, distinct, length, take
from freshrank.kernels.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.base import Reasons, Scores
from freshrank.models.calibration import Calibration
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.pipeline import Pipeline
from freshrank.models.engines.reader import Minibatch
from freshrank.models.features import dense
from freshrank.models.features.counters import Sample
from freshrank.models.features.crosses import Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.label_sample import LabelSample
from freshrank.models.lateness import Lateness
from freshrank.models.linear.ftrl import Wide
from freshrank.models.linear.lift import Lift
from freshrank.models.linear.targets import Targets, TargetScaler
from freshrank.models.nn.losses import outcomes_of
from freshrank.models.prescoring import Prescorer
from freshrank.models.slate_sample import SKIMMED, SlateSample
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Heads

# The two linear models share the work: each errs in its own way, and their sum errs less.
_BAYESIAN_SHARE, _WIDE_PACE = 0.7, 0.6
_GROWING_MS = 1000


class _Rows(NamedTuple):
    batch: Batch
    dense: Array  # [rows, dense.WIDTH]
    bayesian: Array  # [rows, heads] logits
    taste: Array  # [rows] the factorisation's part of the click's logit


class _Learned(NamedTuple):
    """Labels that the wide part has learned, and the network has not."""

    labels: Array  # [rows, heads] from 0 to 1, or NaN
    weights: Array  # [rows] how many each stands for
    wide_logits: Array  # [rows, heads]


class _Step(NamedTuple):
    """A step of the network, on the `chosen` rows."""

    minibatch: Minibatch
    rows: _Rows
    chosen: Array


class _Walk(NamedTuple):
    """What the parts of one schedule share."""

    features: Features
    rows: _Rows
    deep: Array  # room for each row's logits
    offsets: Array  # room for those that the wide part shares
    predictions: list[Array]  # each part's logits, of the steps that predict


class Joint:
    """A model whose logits are the sum of the linear models' and a `Ranker`'s.

    The wide part learns each label at once; the network steps when a minibatch is full. On a busy
    feed those two and the last stages study a `SlateSample`, and the dense inputs every slate.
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
        self._wide = Wide(wide, heads, _WIDE_PACE)
        self._dense = dense.Dense(deep.counter_rows, heads, self._wide.dropped)
        self._calibration = Calibration(self._wide.dropped)
        self.prescorer = Prescorer(self._dense, self._encoder.bucket, self._wide.dropped)
        self._lift = Lift(heads)
        self.logged_width = self._dense.logged_width + self._lift.logged_width
        self._lateness = Lateness(heads)
        may_sample = deep.max_minibatch > deep.minibatch
        self._slates = SlateSample(deep.rows_per_second if may_sample else math.inf)
        self._labels = LabelSample()
        self._predicts_all = True
        # True, and false.
        self._label_counts = ArrayTable((1, 2, len(BUILT_IN)), np.float64, trained=True)
        self._minibatch_size = deep.minibatch
        self._dislike_weight = dislike_weight
        self._waiting_rows: list[_Rows] = []
        self._waiting_labels: list[_Learned] = []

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
        self._slates.mark(batch.views.facts, schedule, logged[:, dense.MARK])
        is_shown = schedule.operation & ~OWN_ONLY == Operation.PREDICT
        is_skimmed = self.is_skimmed(logged)[schedule.row]
        in_full = ~is_skimmed | (is_shown & self._predicts_all)
        self._dense.walk(batch, features, targets, logged, in_full)
        stands_for = self._weigh(batch, targets, logged) * (in_full | ~is_shown)
        self._dense.walk_declared(batch, features, targets, logged, Sample(stands_for, in_full))

        # A skimmed row's prediction must leave no trace, as it may as well be left out.
        operation = schedule.operation | np.int8(OWN_ONLY) * (is_skimmed & is_shown)
        marked = targets._replace(schedule=targets.schedule._replace(operation=operation))
        logits = np.full((np.count_nonzero(is_shown), self._engine.outputs), np.nan)
        logits[in_full[is_shown]] = self._study(
            batch, features, marked, logged, Sample(stands_for, in_full)
        )
        return Scores.from_logits(logits, targets.unit[is_shown], self._dislike_weight)

    def is_skimmed(self, logged: Array) -> Array:
        return np.equal(logged[:, dense.MARK], SKIMMED)

    def spare_predictions(self) -> None:
        self._predicts_all = False

    def see_share(self, share: float) -> None:
        self._slates.share_of_feed = share

    def flush(self) -> None:
        if self._waiting_rows:
            self._train(self._gather_waiting())
        self._engine.reader.remember()

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            **self._scaler.tables(),
            **self._wide.tables(),
            **self._dense.tables(),
            **prefixed("calibration", self._calibration.tables()),
            **prefixed("prescorer", self.prescorer.tables()),
            **self._lift.tables(),
            "slate_sample": self._slates.table,
            "label_counts": self._label_counts,
            **self._lateness.tables(),
            **self._engine.tables(),
        }

    def _weigh(self, batch: Batch, targets: Targets, logged: Array) -> Array:
        """By the `LabelSample`. Only the declared kinds read that of a skimmed row, and their
        means stand in for their logits, which are not always logged."""
        logits = np.zeros((len(logged), self._heads), np.float32)
        logits[:, : len(BUILT_IN)] = self._dense.bayesian_logits(logged)[:, : len(BUILT_IN)]
        logits[:, CLICK_HEAD] += logged[:, dense.TASTE]
        logits[self.is_skimmed(logged), : len(BUILT_IN)] = -np.inf
        return self._labels.weigh(targets, batch.views.facts, logged[:, dense.MARK], logits)

    def _study(
        self, batch: Batch, features: Features, targets: Targets, logged: Array, sample: Sample
    ) -> Array:
        """Walk with all that reads the network, and return the logits of the PREDICT steps that
        are taken in full."""
        weights = targets.weight * (sample.stands_for * sample.in_full)[:, None]
        sampled = targets._replace(weight=weights)
        deep = np.zeros((length(batch), self._engine.outputs), np.float32)
        offsets = np.zeros((len(deep), self._heads), np.float32)
        walk = _Walk(features, self._rows(batch, logged), deep, offsets, [deep[:0]])
        pipeline = Pipeline(self._engine)
        for part, fills in self._between_steps(sampled, batch.views.facts["ts"]):
            self._launch_part(part, fills, walk, pipeline)
        pipeline.finish()
        logits: Array = np.concatenate(walk.predictions, dtype=np.float64)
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
        deep = self._infer(self._rows(batch, logged), np.arange(length(batch)))
        logits = _joint(self._wide.walk(features, predicting), deep)
        self._dense.stack(predicting, logits, logged)
        self._calibration.predict(batch, predicting, logits, logged)
        self._lift.predict(batch, predicting, logits, logged)
        return Scores.from_logits(logits, predicting.unit, self._dislike_weight)

    def _rows(self, batch: Batch, logged: Array) -> _Rows:
        inputs, taste = dense.inputs(batch, logged), logged[:, dense.TASTE].copy()
        return _Rows(batch, inputs, self._dense.bayesian_logits(logged), taste)

    def _launch_part(self, targets: Targets, fills: bool, walk: _Walk, pipeline: Pipeline) -> None:
        """Begin steps that share the network's weights. The part before may not have been learned
        yet, so nothing here reads what `_learn_part` writes."""
        engine, rows, part = self._engine, walk.rows, targets.schedule
        labelled = part.row[_sampled_steps(targets)]
        # The network is everyone's, so an OWN_ONLY label trains only the wide part, on its logits.
        is_read = (part.operation & ~OWN_ONLY == Operation.PREDICT) | (
            part.operation == Operation.LEARN + OWN_ONLY
        )
        shown = distinct(part.row[is_read & (targets.weight[:, CLICK_HEAD] > 0)])
        # A row that is both shown and learned here takes one pass for the two.
        is_labelled = np.zeros(len(walk.deep), np.bool_)
        is_labelled[labelled] = True
        others = shown[~is_labelled[shown]]
        needed, is_whole = np.concatenate([others, labelled]), fills and not self._waiting_rows
        for minibatch in self._gather(rows, others if is_whole else needed):
            pipeline.launch(minibatch)
        step = None
        if is_whole:
            step = _Step(engine.gather(rows.batch, rows.dense, labelled), rows, labelled)
            pipeline.launch(step.minibatch, to_learn=True)
        elif len(labelled):
            self._waiting_rows.append(take(rows, labelled))
            step = self._gather_waiting() if fills else None
        engine.reader.note(rows.batch, part.row[part.operation == Operation.LEARN.value])
        if step:
            engine.reader.remember()
        pipeline.then(partial(self._learn_part, targets, walk, needed, step))

    def _learn_part(
        self, targets: Targets, walk: _Walk, needed: Array, step: _Step | None, own: Array
    ) -> None:
        """Take those steps, given the network's `own` logits of the rows that are `needed`."""
        self._lateness.count(targets.schedule)
        if not targets.weight[:, CLICK_HEAD].all():
            targets = take(targets, np.flatnonzero(targets.weight[:, CLICK_HEAD]))
        part, found = targets.schedule, own + self._from_bayesian(walk.rows, needed)
        learning, predicting = _sampled_steps(targets), part.taking(Operation.PREDICT)
        walk.deep[needed], walk.offsets[needed] = found, found[:, : self._heads]
        wide = self._wide.walk(walk.features, targets, walk.offsets)
        if len(learning):
            weights = targets.weight[learning, CLICK_HEAD]
            self._waiting_labels.append(_Learned(part.labels[learning], weights, wide[learning]))
        if step:
            self._train(step)
        walk.predictions.append(_joint(wide[predicting], walk.deep[part.row[predicting]]))

    def _gather(self, rows: _Rows, chosen: Array) -> Iterator[Minibatch]:
        most = self._engine.rows_at_once
        for at in range(0, len(chosen), most):
            yield self._engine.gather(rows.batch, rows.dense, chosen[at : at + most])

    def _infer(self, rows: _Rows, chosen: Array) -> Array:
        """The network's logits for those rows, on top of a share of the Bayesian model's."""
        launched = [self._engine.launch(one) for one in self._gather(rows, chosen)]
        logits: Array = self._from_bayesian(rows, chosen) + self._engine.collect(launched)
        return logits

    def _from_bayesian(self, rows: _Rows, chosen: Array) -> Array:
        """The Bayesian model's share of those rows' logits, and taste: [rows, outputs].

        A row that was shown before any label gets the overall odds. The other parts would learn
        those in its place, and they would count twice once the Bayesian model has them.
        A declared kind has them in its baseline.
        """
        logits = rows.bayesian.take(chosen, axis=0)
        if (is_blank := rows.dense[chosen, dense.LABELS_SEEN] == 0).any():
            true, false = self._label_counts.values[0] + 1
            logits[is_blank, : len(BUILT_IN)] = np.log(true / false)
        shares = np.zeros((len(chosen), self._engine.outputs), np.float32)
        shares[:, : self._heads] = _BAYESIAN_SHARE * logits
        shares[:, CLICK_HEAD] += rows.taste[chosen]
        return shares

    def _gather_waiting(self) -> _Step:
        rows, self._waiting_rows = concat(self._waiting_rows), []
        chosen = np.arange(len(rows.dense))
        return _Step(self._engine.gather(rows.batch, rows.dense, chosen), rows, chosen)

    def _train(self, step: _Step) -> None:
        (labels, weights, wide_logits), self._waiting_labels = concat(self._waiting_labels), []
        (minibatch, rows, chosen), on_time = step, self._lateness.share_on_time()
        linear = _joint(wide_logits, self._from_bayesian(rows, chosen))
        self._engine.learn(minibatch, outcomes_of(linear, labels, on_time, weights[:, None]))
        if not minibatch.dense[:, dense.LABELS_SEEN].all():
            built_in = labels[:, : len(BUILT_IN)]
            self._label_counts.values[0] += weights @ built_in, weights @ (1 - built_in)
            self._label_counts.dirty[:] = CHANGED

    def _between_steps(self, targets: Targets, shown_ms: Array) -> Iterator[tuple[Targets, bool]]:
        """Cut the schedule after each label that fills a minibatch, and say which parts do.

        A minibatch grows by `minibatch` at a time while its rows were all shown within a second.
        Weights are published no faster than that, and much of a step's cost is fixed.
        """
        schedule, size, start = targets.schedule, self._minibatch_size, 0
        labelled = _sampled_steps(targets)
        waiting = [one.batch.views.facts["ts"] for one in self._waiting_rows]
        times = np.concatenate([*waiting, shown_ms[schedule.row[labelled]]])
        weights = [one.weights for one in self._waiting_labels]
        stands_for = np.concatenate([*weights, targets.weight[labelled, CLICK_HEAD]])
        first, earlier, steps = 0, len(times) - len(labelled), self._engine.steps
        for last in range(size * (earlier // size + 1), len(times) + 1, size):
            weight = float(stands_for[first:last].sum())
            may_grow = self._engine.may_grow(last - first, weight, steps)
            if not may_grow or np.ptp(times[first:last]) >= _GROWING_MS:
                stop = labelled[last - 1 - earlier] + 1
                yield targets.between(start, stop), True
                first, start, steps = last, stop, steps + 1
        if start < length(targets):
            yield targets.between(start, length(targets)), False


def _sampled_steps(targets: Targets) -> Array:
    """The labels that the samples keep. A click's own weight is 1, so what it has is theirs."""
    is_label = targets.schedule.operation == Operation.LEARN.value
    return np.flatnonzero(is_label & (targets.weight[:, CLICK_HEAD] > 0))


def _joint(wide: Array, deep: Array) -> Array:
    logits = deep.astype(np.float64)
    logits[:, : wide.shape[1]] += wide
    return logits
