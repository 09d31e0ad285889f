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
from freshrank.models.optimisers import Adam, Embeddings
from freshrank.models.options import DeepOptions, WideOptions
from freshrank.models.tables import CHANGED, ArrayTable, Table, prefixed

DENSE_WIDTH = counters.WIDTH + recency.WIDTH
_LATENESS_MEMORY = 5000  # positive labels


class Network(nn.Module, ABC):
    """The deep part of a joint model."""

    embeddings: Embeddings

    @abstractmethod
    def inputs(self, batch: Batch, dense: Array) -> Any:
        """The batch of columns that `forward` takes."""

    @abstractmethod
    def forward(self, inputs: Any) -> Tensor:
        """One logit for each row and head."""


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
        return Scores.from_logits(self._wide.logits(features) + deep, self._dislike_weight)

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        features = self._encoder.shown(batch)
        self._counters.walk(features, schedule, notes)
        inputs = self._inputs(batch, notes)
        deep = np.zeros((length(batch), HEADS), np.float32)
        predictions = [deep[:0]]
        for part in self._between_steps(schedule):
            rows = np.unique(part.row[part.action != Action.CORRECT])
            deep[rows] = self._infer(take(inputs, rows))
            wide = self._wide.walk(features, part, deep)
            predictions.append((wide + deep[part.row])[part.action == Action.PREDICT])
            self._queue(part, wide, inputs)
        return Scores.from_logits(np.concatenate(predictions), self._dislike_weight)

    def flush(self) -> None:
        if not self._waiting:
            return
        minibatch, self._waiting = concat(self._waiting), []
        deep = self._network(minibatch.inputs)
        labels, wide, on_time = (
            torch.from_numpy(column).to(deep)
            for column in (minibatch.labels, minibatch.wide_logits, self._share_on_time())
        )
        with torch.no_grad():
            p = torch.sigmoid(deep + wide)
            # The network gets no corrections. It reads a false label as the chance that the
            # feedback is still to come, which is nil on a stream where nothing is ever late.
            still_to_come = p * (1 - on_time) / (1 - p * on_time).clamp(min=1e-6)
        deep.backward(p - torch.maximum(labels, still_to_come))  # the log-loss's gradient
        self._adam.step()
        self._network.embeddings.step()

    def tables(self) -> Mapping[str, Table]:
        return {
            **self._encoder.tables(),
            "wide": self._wide.table,
            "counters": self._counters.table,
            "positives": self._positives,
            **prefixed("network", self._adam.tables()),
            **prefixed("embeddings", self._network.embeddings.tables()),
        }

    def _inputs(self, batch: Batch, counted: Array) -> Any:
        return self._network.inputs(batch, np.hstack([counted, recency.describe(batch.views)]))

    def _infer(self, inputs: Any) -> Array:
        if not length(inputs):
            return np.zeros((0, HEADS), np.float32)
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
