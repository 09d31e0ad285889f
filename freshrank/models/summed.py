"""FTRL and the network, which learn from the gradient of their summed logits."""

from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, concat, distinct, length, take
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.engines.engine import Engine
from freshrank.models.engines.pipeline import Pipeline
from freshrank.models.engines.reader import Minibatch
from freshrank.models.features import dense
from freshrank.models.features.crosses import Features
from freshrank.models.lateness import Lateness
from freshrank.models.linear.ftrl import Wide
from freshrank.models.linear.targets import Targets
from freshrank.models.nn.losses import outcomes_of
from freshrank.schema.features import OWN_ONLY, Batch, Operation
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Heads

# The two linear models share the work: each errs in its own way, and their sum errs less.
_BAYESIAN_SHARE, _WIDE_PACE = 0.7, 0.6
_GROWING_MS = 1000


class Rows(NamedTuple):
    """What the network reads of some rows, and the logits that it adds to."""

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
    rows: Rows
    chosen: Array


class _Walk(NamedTuple):
    """What the parts of one schedule share."""

    features: Features
    rows: Rows
    deep: Array  # room for each row's logits
    offsets: Array  # room for those that the wide part shares
    predictions: list[Array]  # each part's logits, of the steps that predict


class Summed:
    """The wide part learns each label at once; the network steps when a minibatch is full."""

    def __init__(self, engine: Engine, wide: WideOptions, minibatch: int, heads: Heads) -> None:
        self.wide = Wide(wide, heads, _WIDE_PACE)
        self._engine = engine
        self._heads = len(heads)
        self._lateness = Lateness(heads)
        # True, and false.
        self._label_counts = ArrayTable((1, 2, len(BUILT_IN)), np.float64, trained=True)
        self._minibatch_size = minibatch
        self._waiting_rows: list[Rows] = []
        self._waiting_labels: list[_Learned] = []

    def predict(self, rows: Rows, features: Features, predicting: Targets) -> Array:
        """[rows, outputs] logits."""
        chosen = np.arange(len(rows.dense))
        launched = [self._engine.launch(one) for one in self._gather(rows, chosen)]
        deep = self._from_bayesian(rows, chosen) + self._engine.collect(launched)
        return _joint(self.wide.walk(features, predicting), deep)

    def learn(self, rows: Rows, features: Features, targets: Targets) -> Array:
        """Take the steps whose click has a weight, and return the logits of those that predict."""
        deep = np.zeros((len(rows.dense), self._engine.outputs), np.float32)
        offsets = np.zeros((len(deep), self._heads), np.float32)
        walk, pipeline = _Walk(features, rows, deep, offsets, [deep[:0]]), Pipeline(self._engine)
        for part, fills in self._between_steps(targets, rows.batch.views.facts["ts"]):
            self._launch_part(part, fills, walk, pipeline)
        pipeline.finish()
        return np.concatenate(walk.predictions, dtype=np.float64)

    def flush(self) -> None:
        if self._waiting_rows:
            self._train(self._gather_waiting())
        self._engine.reader.remember()

    def tables(self) -> dict[str, Table]:
        own = {"label_counts": self._label_counts, **self._lateness.tables()}
        return self.wide.tables() | own | self._engine.tables()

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
        wide = self.wide.walk(walk.features, targets, walk.offsets)
        if len(learning):
            weights = targets.weight[learning, CLICK_HEAD]
            self._waiting_labels.append(_Learned(part.labels[learning], weights, wide[learning]))
        if step:
            self._train(step)
        walk.predictions.append(_joint(wide[predicting], walk.deep[part.row[predicting]]))

    def _gather(self, rows: Rows, chosen: Array) -> Iterator[Minibatch]:
        most = self._engine.rows_at_once
        for at in range(0, len(chosen), most):
            yield self._engine.gather(rows.batch, rows.dense, chosen[at : at + most])

    def _from_bayesian(self, rows: Rows, chosen: Array) -> Array:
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
