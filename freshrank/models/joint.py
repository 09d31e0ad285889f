"""A torch network and the FTRL wide part, trained through one joint logit."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from freshrank.columns import Array, concat, length, take
from freshrank.models import dense
from freshrank.models.base import HEADS, Action, Batch, Reasons, Schedule, Scores
from freshrank.models.crosses import Features
from freshrank.models.encoder import Encoder
from freshrank.models.ftrl import Wide
from freshrank.models.losses import gradients
from freshrank.models.network import Network
from freshrank.models.optimisers import Adam
from freshrank.models.options import DeepOptions, WideOptions
from freshrank.models.tables import CHANGED, ArrayTable, Table, prefixed

_LATENESS_MEMORY = 5000  # positive labels
_RIDE_ALONG = 1.4  # rows for each label, up to which the training pass takes them all
# The two linear models share the work: each errs in its own way, and their sum errs less.
_BELIEF_SHARE, _WIDE_PACE = 0.7, 0.6


class _Minibatch(NamedTuple):
    labels: Array
    wide_logits: Array
    inputs: Any


class Joint:
    """The wide part learns each label at once; the network steps when a minibatch is full."""

    notes_width = dense.NOTES

    def __init__(
        self, network: Network, wide: WideOptions, deep: DeepOptions, dislike_weight: float
    ) -> None:
        self._network = network
        self._adam = Adam(network, deep.learning_rate)
        self._encoder = Encoder(wide)
        self._wide = Wide(replace(wide, alpha=_WIDE_PACE * wide.alpha))
        self._dense = dense.Dense(deep.counter_rows)
        self._positives = ArrayTable((2, HEADS), np.float64, served=False)  # on time, and late
        self._minibatch_size = deep.minibatch
        self._dislike_weight = dislike_weight
        self._waiting: list[_Minibatch] = []

    def predict(self, batch: Batch) -> Scores:
        batch, features = self._encoder.candidates(batch)
        deep = self._infer(self._network.inputs(batch, self._dense.describe(batch, features)))
        return Scores.from_logits(_joint(self._wide.logits(features), deep), self._dislike_weight)

    def explain(self, batch: Batch) -> Reasons:
        batch, features = self._encoder.candidates(batch)
        with torch.inference_mode():
            attention = self._network.attention(batch)
        return Reasons(batch, features, self._wide.parts(features), attention)

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        wide = self._wide.logits(self._encoder.shown_before(batch))
        deep = self._infer(self._network.inputs(batch, dense.as_noted(batch, notes)))
        return Scores.from_logits(_joint(wide, deep), self._dislike_weight)

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        features = self._encoder.shown(batch)
        inputs = self._network.inputs(batch, self._dense.walk(batch, features, schedule, notes))
        deep = np.zeros((length(batch), self._network.outputs), np.float32)
        predictions = [deep[:0]]
        for part in self._between_steps(schedule):
            wide = self._learn_part(part, features, inputs, deep)
            predictions.append(_joint(wide, deep[part.row])[part.action == Action.PREDICT])
        return Scores.from_logits(np.concatenate(predictions), self._dislike_weight)

    def flush(self) -> None:
        if self._waiting:
            minibatch, self._waiting = concat(self._waiting), []
            self._step(minibatch, self._forward(minibatch.inputs))

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            "wide": self._wide.table,
            "dropped": self._wide.dropped,
            **self._dense.tables(),
            "positives": self._positives,
            **prefixed("network", self._adam.tables()),
            **self._network.tables(),
        }

    def _learn_part(self, part: Schedule, features: Features, inputs: Any, deep: Array) -> Array:
        """Take steps that share the network's weights. Fill in `deep`; return the wide logits."""
        learned = part.action == Action.LEARN
        labelled, shown = part.row[learned], part.row[part.action == Action.PREDICT]
        rows = np.concatenate([labelled, np.setdiff1d(shown, labelled, assume_unique=True)])
        # For a whole minibatch, the pass that trains also predicts. A few rows without a label
        # ride along, which is cheaper than a pass of their own.
        tracked, outputs = 0, None
        if len(labelled) == self._minibatch_size:
            tracked = len(rows) if len(rows) <= _RIDE_ALONG * len(labelled) else len(labelled)
        ready = take(inputs, rows[: tracked or len(labelled)])
        if tracked:
            outputs = self._forward(ready)
            deep[rows[:tracked]] = outputs.detach().cpu().numpy()
        if tracked < len(rows):
            deep[rows[tracked:]] = self._infer(take(inputs, rows[tracked:]))
        wide = self._wide.walk(features, part, deep)

        self._count_positives(part)
        minibatch = _Minibatch(part.labels[learned], wide[learned], ready)
        if outputs is not None:
            self._step(minibatch, outputs)
        elif len(labelled):
            self._waiting.append(minibatch)
            if sum(map(length, self._waiting)) == self._minibatch_size:
                self.flush()
        return wide

    def _step(self, minibatch: _Minibatch, outputs: Tensor) -> None:
        """Train on the first rows of `outputs`, which are those with labels."""
        count, slopes = length(minibatch), np.zeros(outputs.shape, np.float32)
        logits = _joint(minibatch.wide_logits, outputs.detach().cpu().numpy()[:count])
        slopes[:count] = gradients(
            logits, minibatch.labels, self._share_on_time(), self._dislike_weight
        )
        torch.autograd.backward(outputs, self._network.tensor(slopes))
        self._adam.step()
        self._network.step(minibatch.inputs, count)

    def _forward(self, inputs: Any) -> Tensor:
        """The network's logits, on top of a share of the Bayesian model's."""
        head_start = np.zeros((length(inputs), self._network.outputs), np.float32)
        head_start[:, :HEADS] = _BELIEF_SHARE * inputs.dense[:, dense.BELIEF_LOGITS]
        logits: Tensor = self._network(inputs) + self._network.tensor(head_start)
        return logits

    def _infer(self, inputs: Any) -> Array:
        if not length(inputs):
            return np.zeros((0, self._network.outputs), np.float32)
        with torch.inference_mode():
            return self._forward(inputs).cpu().numpy()

    def _between_steps(self, schedule: Schedule) -> Iterator[Schedule]:
        """Cut the schedule after each label that fills a minibatch."""
        room = self._minibatch_size - sum(map(length, self._waiting))
        labelled = np.flatnonzero(schedule.action == Action.LEARN)
        start = 0
        for stop in [*labelled[room - 1 :: self._minibatch_size] + 1, length(schedule)]:
            if stop > start:
                yield Schedule(*(column[start:stop] for column in schedule))
            start = stop

    def _count_positives(self, part: Schedule) -> None:
        for counts, action in zip(
            self._positives.values, (Action.LEARN, Action.CORRECT), strict=True
        ):
            counts += part.labels[part.action == action].sum(0)
        self._positives.marks[:] = CHANGED

    def _share_on_time(self) -> Array:
        """For each head, the recent share of feedback that arrived within its window."""
        positives = self._positives.values
        positives *= _LATENESS_MEMORY / np.maximum(positives.sum(0), _LATENESS_MEMORY)
        share: Array = (positives[0] + 1) / (positives.sum(0) + 1)
        return share


def _joint(wide: Array, deep: Array) -> Array:
    logits = deep.astype(np.float64)
    logits[:, :HEADS] += wide
    return logits
