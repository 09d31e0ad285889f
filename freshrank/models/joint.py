"""A torch network and the FTRL wide part, trained through one joint logit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from freshrank.config.models import DeepOptions, WideOptions
from freshrank.kernels.columns import Array, concat, length, take
from freshrank.kernels.jit import kernel
from freshrank.kernels.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.base import Reasons, Scores
from freshrank.models.features import dense
from freshrank.models.features.crosses import Features
from freshrank.models.features.encoder import Encoder
from freshrank.models.linear.ftrl import Wide
from freshrank.models.nn.losses import gradients
from freshrank.models.rankers.network import Engine, Minibatch, Step
from freshrank.schema.features import HEADS, OWN_ONLY, Batch, Operation, Schedule

_LATENESS_MEMORY = 200  # positive labels
# The two linear models share the work: each errs in its own way, and their sum errs less.
_BELIEF_SHARE, _WIDE_PACE = 0.7, 0.6


class _Rows(NamedTuple):
    batch: Batch
    dense: Array


class _Waiting(NamedTuple):
    """Labels that the wide part has learned, and the network has not."""

    labels: Array
    wide_logits: Array
    rows: _Rows


class Joint:
    """The wide part learns each label at once; the network steps when a minibatch is full."""

    notes_width = dense.NOTES

    def __init__(
        self, engine: Engine, wide: WideOptions, deep: DeepOptions, dislike_weight: float
    ) -> None:
        self._engine = engine
        self._network = engine.network
        self._encoder = Encoder(wide)
        self._wide = Wide(replace(wide, alpha=_WIDE_PACE * wide.alpha))
        self._dense = dense.Dense(deep.counter_rows, self._wide.dropped)
        # On time, and late.
        self._positives = ArrayTable((2, HEADS), np.float64, served=False, trained=True)
        self._label_counts = ArrayTable((1, 2, HEADS), np.float64, trained=True)  # true, and false
        self._minibatch_size = deep.minibatch
        self._dislike_weight = dislike_weight
        self._waiting: list[_Waiting] = []

    def predict(self, batch: Batch) -> Scores:
        batch, features = self._encoder.candidates(batch)
        return self._score(batch, features, np.empty((length(batch), dense.NOTES), np.float32))

    def note(self, batch: Batch, notes: Array) -> Scores:
        return self._score(batch, self._encoder.shown(batch, Schedule.predicting(0)), notes)

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        with torch.inference_mode():
            attention = self._network.attention(batch)
        return Reasons(batch, features, self._wide.parts(features), attention)

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        wide = self._wide.logits(self._encoder.shown_before(batch))
        deep = self._infer(_Rows(batch, dense.as_noted(batch, notes)))
        return self._scores(_joint(wide, deep))

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        features = self._encoder.shown(batch, schedule)
        rows = _Rows(batch, self._dense.walk(batch, features, schedule, notes))
        deep = np.zeros((length(batch), self._network.outputs), np.float32)
        offsets, predictions = np.zeros((len(deep), HEADS), np.float32), [deep[:0]]
        for part in self._between_steps(schedule):
            predictions.append(self._learn_part(part, features, rows, deep, offsets))
        return self._scores(np.concatenate(predictions))

    def flush(self) -> None:
        if self._waiting:
            (labels, wide_logits, rows), self._waiting = concat(self._waiting), []
            labelled = np.arange(len(labels))
            deep, minibatch, step = self._forward(rows, labelled, labelled[:0])
            self._train(step, minibatch, _joint(wide_logits, deep), labels)
            self._network.remember(rows.batch, labelled)

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            "wide": self._wide.table,
            "dropped": self._wide.dropped,
            **self._dense.tables(),
            "label_counts": self._label_counts,
            "positives": self._positives,
            **prefixed("network", self._engine.adam.tables()),
            **self._network.tables(),
        }

    def _scores(self, logits: Array) -> Scores:
        return Scores.from_logits(logits, np.ones((len(logits), HEADS)), self._dislike_weight)

    def _score(self, batch: Batch, features: Features, notes: Array) -> Scores:
        deep = self._infer(_Rows(batch, self._dense.note(batch, features, notes)))
        return self._scores(_joint(self._wide.logits(features), deep))

    def _learn_part(
        self, part: Schedule, features: Features, rows: _Rows, deep: Array, offsets: Array
    ) -> Array:
        """Take steps that share the network's weights, and return the logits of those that predict.

        `deep` has room for each row's logits, and `offsets` for those that the wide part shares.
        """
        learning = np.flatnonzero(part.operation == Operation.LEARN.value)
        predicting = part.taking(Operation.PREDICT)
        labelled, shown = part.row[learning], part.row[predicting]
        # The network is everyone's, so these train only the wide part, on top of its logits.
        if len(own_only := part.row[part.operation == Operation.LEARN + OWN_ONLY]):
            shown = np.union1d(shown, own_only)
        # A row that is both shown and learned here takes one pass for the two.
        is_labelled = np.zeros(len(deep), np.bool_)
        is_labelled[labelled] = True
        others = shown[~is_labelled[shown]]
        if len(needed := np.concatenate([labelled, others])):
            found, minibatch, step = self._forward(rows, labelled, others)
            deep[needed], offsets[needed] = found, found[:, :HEADS]
        wide = self._wide.walk(features, part, offsets)
        logits, labels = _joint(wide, deep.take(part.row, axis=0)), part.labels[learning]

        _count_positives(self._positives.values, part.operation, part.labels)
        self._positives.dirty[:] = CHANGED
        if len(labelled) == self._minibatch_size:
            self._train(step, minibatch, logits[learning], labels)
            self._network.remember(rows.batch, labelled)
        elif len(labelled):
            self._waiting.append(_Waiting(labels, wide[learning], take(rows, labelled)))
            if sum(map(length, self._waiting)) == self._minibatch_size:
                self.flush()
        predictions: Array = logits[predicting]
        return predictions

    def _forward(self, rows: _Rows, first: Array, others: Array) -> tuple[Array, Minibatch, Step]:
        """The network's logits, on top of a share of the Bayesian model's, and how to train on
        the `first` rows."""
        most = self._engine.rows_at_once
        pieces = [first, *(others[at : at + most] for at in range(0, len(others), most))]
        minibatches = [self._network.gather(*rows, piece) for piece in pieces if len(piece)]
        logits, step = self._engine.forward(minibatches)
        beliefs = [self._beliefs(minibatch.dense) for minibatch in minibatches]
        logits[:, :HEADS] += _BELIEF_SHARE * np.concatenate(beliefs)
        return logits, minibatches[0], step

    def _beliefs(self, inputs: Array) -> Array:
        """A row that was shown before any label gets the overall odds. The other parts would learn
        those in its place, and they would count twice once the beliefs have them."""
        logits, is_blank = inputs[:, dense.BELIEF_LOGITS], inputs[:, dense.LABELS_SEEN] == 0
        if not is_blank.any():
            return logits
        true, false = self._label_counts.values[0] + 1
        return np.where(is_blank[:, None], np.log(true / false), logits)

    def _infer(self, rows: _Rows) -> Array:
        everything = np.arange(length(rows))
        if not len(everything):
            return np.zeros((0, self._network.outputs), np.float32)
        return self._forward(rows, everything[:0], everything)[0]

    def _train(self, step: Step, minibatch: Minibatch, logits: Array, labels: Array) -> None:
        on_time = _share_on_time(self._positives.values)
        step(gradients(logits, labels, on_time, float(self._dislike_weight)))
        # A device is now at work on the step, and the host need not wait for it.
        self._engine.adam.mark()
        if not minibatch.dense[:, dense.LABELS_SEEN].all():
            self._label_counts.values[0] += labels.sum(0), (1 - labels).sum(0)
            self._label_counts.dirty[:] = CHANGED
        self._network.embeddings.mark(minibatch.bags)
        self._network.whitening.step(minibatch.dense)

    def _between_steps(self, schedule: Schedule) -> Iterator[Schedule]:
        """Cut the schedule after each label that fills a minibatch."""
        room = self._minibatch_size - sum(map(length, self._waiting))
        labelled = np.flatnonzero(schedule.operation == Operation.LEARN)
        start = 0
        for stop in [*labelled[room - 1 :: self._minibatch_size] + 1, length(schedule)]:
            if stop > start:
                yield Schedule(*(column[start:stop] for column in schedule))
            start = stop


@kernel
def _count_positives(positives: Array, operation: Array, labels: Array) -> None:
    for step in range(len(operation)):
        if operation[step] == Operation.LEARN or operation[step] == Operation.CORRECT:
            for head in range(HEADS):
                positives[int(operation[step] == Operation.CORRECT), head] += labels[step, head]


@kernel
def _share_on_time(positives: Array) -> Array:
    """For each head, the recent share of feedback that arrived within its window."""
    shares = np.empty(HEADS)
    for head in range(HEADS):
        kept = _LATENESS_MEMORY / max(positives[0, head] + positives[1, head], _LATENESS_MEMORY)
        on_time, late = kept * positives[0, head], kept * positives[1, head]
        positives[0, head], positives[1, head] = on_time, late
        shares[head] = (on_time + 1) / (on_time + late + 1)
    return shares


def _joint(wide: Array, deep: Array) -> Array:
    logits = deep.astype(np.float64)
    logits[:, :HEADS] += wide
    return logits
