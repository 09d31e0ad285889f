"""Attention's passes over a history: in torch for any encoder, and fused for the usual one."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import kernel, routine
from freshrank.models.nn.tensors import rows_of
from freshrank.models.unirec.arithmetic import add, dot


class Lookup(NamedTuple):
    """Rows of a table that have not been copied out yet."""

    table: Tensor
    rows: Tensor

    def gather(self) -> Tensor:
        return rows_of(self.table, self.rows)


class History(Protocol):
    @property
    def length(self) -> int: ...

    def first(self, count: int) -> Tensor:
        """The vectors of the newest places, which ask."""

    def pool(self, probes: Tensor, biases: Tensor) -> Tensor:
        """Σ softmax(probe·x + bias)·x for each of [rows, asking places, heads].

        A place sees itself and older clicks. An empty history is thus one blank click.
        """


class DenseHistory:
    def __init__(self, x: Tensor, present: Tensor) -> None:
        self.length = x.shape[1]
        self._x = x
        self._present = present

    def first(self, count: int) -> Tensor:
        return self._x[:, :count]

    def pool(self, probes: Tensor, biases: Tensor) -> Tensor:
        rows, queries, heads, _ = probes.shape
        places = torch.arange(self.length, device=probes.device)
        asking = places[:queries, None]
        visible = (self._present[:, None] & (places > asking)) | (places == asking)
        scores = (probes.flatten(1, 2) @ self._x.mT).view(rows, queries, heads, -1) + biases
        weights = scores.masked_fill(~visible[:, :, None], -torch.inf).softmax(3)
        return (weights.flatten(1, 2) @ self._x).view_as(probes)


class FusedHistory:
    """For one asking place, on a CPU. A click's vector and its gradient never leave the cache."""

    def __init__(self, items: Lookup, times: Lookup, positions: Tensor, present: Tensor) -> None:
        self.length = present.shape[1]
        self._items = items
        self._times = times
        self._positions = positions
        lengths = present.numpy().sum(1).clip(min=1)
        self._places = _Places(items.rows.numpy(), times.rows.numpy(), lengths)

    def first(self, count: int) -> Tensor:
        halves = [Lookup(table, rows[:, :count]) for table, rows in (self._items, self._times)]
        return torch.cat([half.gather() for half in halves], 2) + self._positions[:count]

    def pool(self, probes: Tensor, biases: Tensor) -> Tensor:
        tables = self._items.table, self._times.table, self._positions
        biases = biases.expand(*probes.shape[:3], self.length)
        pooled: Tensor = _Pool.apply(self._places, probes, biases, *tables)
        return pooled


class _Places(NamedTuple):
    item_rows: Array
    time_rows: Array
    lengths: Array


class _Parts(NamedTuple):
    """What pooling reads, or the gradient of each."""

    probes: Array
    biases: Array
    items: Array
    times: Array
    positions: Array


class _Pool(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, places: _Places, *tensors: Tensor) -> Tensor:
        parts = _Parts(*(tensor.detach().contiguous().numpy() for tensor in tensors))
        weights, pooled = np.empty_like(parts.biases), np.zeros_like(parts.probes)
        _forward(places, parts, weights, pooled)
        context.kept = places, parts, weights
        return torch.from_numpy(pooled)

    @staticmethod
    def backward(context: Any, *from_pooled: Tensor) -> tuple[Tensor | None, ...]:
        places, parts, weights = context.kept
        gradients = _Parts(*map(np.zeros_like, parts))
        _backward(places, parts, weights, from_pooled[0].contiguous().numpy(), gradients)
        return None, *map(torch.from_numpy, gradients)


@kernel
def _forward(places: _Places, parts: _Parts, all_weights: Array, pooled: Array) -> None:
    x = np.empty_like(parts.positions)
    for row, length in enumerate(places.lengths):
        _assemble(places, parts, row, x)
        for head in range(pooled.shape[2]):
            weights, greatest, total = all_weights[row, 0, head], np.float32(-np.inf), np.float32(0)
            for place in range(length):
                weights[place] = dot(parts.probes[row, 0, head], x[place])
                weights[place] += parts.biases[row, 0, head, place]
                greatest = max(greatest, weights[place])
            for place in range(length):
                weights[place] = math.exp(weights[place] - greatest)
                total += weights[place]
            for place in range(length):
                weights[place] /= total
                add(pooled[row, 0, head], weights[place], x[place])


@kernel
def _backward(
    places: _Places, parts: _Parts, all_weights: Array, from_pooled: Array, to: _Parts
) -> None:
    x, to_x, one = np.empty_like(parts.positions), np.empty_like(parts.positions), np.float32(1)
    for row, length in enumerate(places.lengths):
        _assemble(places, parts, row, x)
        to_x.fill(0)
        for head in range(from_pooled.shape[2]):
            weights, given = all_weights[row, 0, head], from_pooled[row, 0, head]
            to_scores, mean = to.biases[row, 0, head], np.float32(0)
            for place in range(length):
                to_scores[place] = dot(given, x[place])
                mean += weights[place] * to_scores[place]
            for place in range(length):
                to_scores[place] = weights[place] * (to_scores[place] - mean)
                add(to.probes[row, 0, head], to_scores[place], x[place])
                add(to_x[place], to_scores[place], parts.probes[row, 0, head])
                add(to_x[place], weights[place], given)
        for place in range(length):
            add(to.items[places.item_rows[row, place]], one, to_x[place])
            add(to.times[places.time_rows[row, place]], one, to_x[place, to.items.shape[1] :])
            add(to.positions[place], one, to_x[place])


@routine
def _assemble(places: _Places, parts: _Parts, row: int, x: Array) -> None:
    size = parts.items.shape[1]
    for place in range(places.lengths[row]):
        item, time = places.item_rows[row, place], places.time_rows[row, place]
        _sum(x[place], parts.items[item], parts.positions[place])
        _sum(x[place, size:], parts.times[time], parts.positions[place, size:])


@routine
def _sum(target: Array, vector: Array, other: Array) -> None:
    for i in range(len(vector)):
        target[i] = vector[i] + other[i]
