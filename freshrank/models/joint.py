"""A torch network and the FTRL wide part, trained through one joint logit."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from freshrank.columns import Array, concat, length, take
from freshrank.models import counters, recency
from freshrank.models.base import HEADS, Action, Batch, Schedule, Scores
from freshrank.models.encoder import Encoder
from freshrank.models.ftrl import Wide
from freshrank.models.losses import gradients
from freshrank.models.optimisers import Adam, Embeddings
from freshrank.models.options import DeepOptions, WideOptions
from freshrank.models.tables import CHANGED, ArrayTable, Table, prefixed

DENSE_WIDTH = counters.WIDTH + recency.WIDTH
_LATENESS_MEMORY = 5000  # positive labels


class Network(nn.Module, ABC):
    """The deep part of a joint model."""

    embeddings: Embeddings
    outputs = HEADS  # one more if it has a head for `score`

    @abstractmethod
    def inputs(self, batch: Batch, dense: Array) -> Any:
        """The batch of columns that `forward` takes."""

    @abstractmethod
    def forward(self, inputs: Any) -> Tensor:
        """One logit for each row and output."""

    def step(self, inputs: Any) -> None:
        """Update what Adam does not own, after a backward pass through these inputs."""
        self.embeddings.step()

    def tables(self) -> dict[str, Table]:
        return prefixed("embeddings", self.embeddings.tables())


class _Minibatch(NamedTuple):
    labels: Array
    wide_logits: Array
    inputs: Any


class Joint:
    """The wide part learns each label at once; the network steps when a minibatch is full."""

    notes_width = counters.WIDTH

    def __init__(
        self, network: Network, wide: WideOptions, deep: DeepOptions, dislike_weight: float
    ) -> None:
        self._network = network
        self._adam = Adam(network, deep.learning_rate)
        self._encoder = Encoder(wide)
        self._wide = Wide(wide)
        self._counters = counters.Counters(deep.counter_rows)
        self._positives = ArrayTable((2, HEADS), np.float64, served=False)  # on time, and late
        self._minibatch_size = deep.minibatch
        self._dislike_weight = dislike_weight
        self._waiting: list[_Minibatch] = []

    def predict(self, batch: Batch) -> Scores:
        batch, features = self._encoder.candidates(batch)
        deep = self._infer(self._inputs(batch, self._counters.describe(features)))
        return Scores.from_logits(_joint(self._wide.logits(features), deep), self._dislike_weight)

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        wide = self._wide.logits(self._encoder.shown_before(batch))
        deep = self._infer(self._inputs(batch, notes))
        return Scores.from_logits(_joint(wide, deep), self._dislike_weight)

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        features = self._encoder.shown(batch)
        self._counters.walk(features, schedule, notes)
        inputs = self._inputs(batch, notes)
        deep = np.zeros((length(batch), self._network.outputs), np.float32)
        predictions = [deep[:0]]
        for part in self._between_steps(schedule):
            rows = np.unique(part.row[part.action != Action.CORRECT])
            deep[rows] = self._infer(take(inputs, rows))
            wide = self._wide.walk(features, part, deep)
            predictions.append(_joint(wide, deep[part.row])[part.action == Action.PREDICT])
            self._queue(part, wide, inputs)
        return Scores.from_logits(np.concatenate(predictions), self._dislike_weight)

    def flush(self) -> None:
        if not self._waiting:
            return
        minibatch, self._waiting = concat(self._waiting), []
        deep = self._network(minibatch.inputs)
        logits = _joint(minibatch.wide_logits, deep.detach().cpu().numpy())
        slopes = gradients(logits, minibatch.labels, self._share_on_time(), self._dislike_weight)
        deep.backward(torch.from_numpy(slopes).to(deep))
        self._adam.step()
        self._network.step(minibatch.inputs)

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            "wide": self._wide.table,
            "dropped": self._wide.dropped,
            "counters": self._counters.table,
            "positives": self._positives,
            **prefixed("network", self._adam.tables()),
            **self._network.tables(),
        }

    def _inputs(self, batch: Batch, counted: Array) -> Any:
        return self._network.inputs(batch, np.hstack([counted, recency.describe(batch.views)]))

    def _infer(self, inputs: Any) -> Array:
        if not length(inputs):
            return np.zeros((0, self._network.outputs), np.float32)
        with torch.inference_mode():
            logits: Tensor = self._network(inputs)
        return logits.cpu().numpy()

    def _between_steps(self, schedule: Schedule) -> Iterator[Schedule]:
        """Cut the schedule after each label that fills a minibatch."""
        room = self._minibatch_size - sum(map(length, self._waiting))
        labelled = np.flatnonzero(schedule.action == Action.LEARN)
        start = 0
        for stop in [*labelled[room - 1 :: self._minibatch_size] + 1, length(schedule)]:
            if stop > start:
                yield Schedule(*(column[start:stop] for column in schedule))
            start = stop

    def _queue(self, part: Schedule, wide_logits: Array, inputs: Any) -> None:
        learned = part.action == Action.LEARN
        positives = self._positives.values
        positives[0] += part.labels[learned].sum(0)
        positives[1] += part.labels[part.action == Action.CORRECT].sum(0)
        self._positives.marks[:] = CHANGED
        if learned.any():
            labelled = take(inputs, part.row[learned])
            self._waiting.append(_Minibatch(part.labels[learned], wide_logits[learned], labelled))
        if sum(map(length, self._waiting)) == self._minibatch_size:
            self.flush()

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
