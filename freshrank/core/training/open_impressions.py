"""Impressions that have been predicted and wait for their labels, as they stood when shown."""

from bisect import bisect_right
from collections import namedtuple
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from freshrank.core.training.influence import PRIVATE, SHARED
from freshrank.kernels.columns import Array, Ragged, gather, length, order_by, take
from freshrank.kernels.key_index import MISSING, KeyIndex
from freshrank.schema.features import Batch
from freshrank.schema.heads import BUILT_IN

# For each field of `Own`, where a `Shown` has the control's.
OWN_PATHS = {
    "logged": "logged",
    "predicted": "predicted",
    "attributes": "batch.attributes",
    "features": "batch.features",
    "context": "batch.views.context",
    "profile": "batch.views.profile",
}


class Own(NamedTuple):
    """What a further ranker has of some impressions. It encodes their tokens in place, so it needs
    its own; the users' sequences, which are most of the bytes, are shared."""

    logged: Array
    predicted: Array
    attributes: Ragged
    features: Ragged
    context: Ragged
    profile: Ragged

    @staticmethod
    def of(batch: Batch, logged_width: int, heads: int, rows: int) -> "Own":
        """For the first `rows` of the batch."""
        tokens = batch.attributes, batch.features, batch.views.context, batch.views.profile
        copies = (take(one, np.arange(rows)) for one in tokens)
        return Own(np.zeros((rows, logged_width), np.float32), np.zeros((rows, heads)), *copies)

    def within(self, batch: Batch) -> Batch:
        views = batch.views._replace(context=self.context, profile=self.profile)
        return batch._replace(views=views, attributes=self.attributes, features=self.features)


def by_ranker(others: Mapping[str, Own]) -> tuple[Own, ...]:
    """With the rankers' keys as its fields, so that it is a batch of columns like any other."""
    named: tuple[Own, ...] = _tuple_of(*others)(*others.values())
    return named


@cache
def _tuple_of(*keys: str) -> Any:
    return namedtuple("Others", keys)


class Shown(NamedTuple):
    """Impressions, with what the model saw and predicted when they were shown."""

    serial: Array  # [rows]
    batch: Batch
    logged: Array  # [rows, logged_width] float32: the features that the model logged
    predicted: Array  # [rows, heads]
    say: Array  # [rows] int8: how far its user may influence what is shared
    others: tuple[Own, ...] = by_ranker({})  # of the rankers beside the control's

    @staticmethod
    def of(serial: Array, batch: Batch, logged_width: int, heads: int = len(BUILT_IN)) -> "Shown":
        logged = np.zeros((len(serial), logged_width), np.float32)
        says = np.full(len(serial), SHARED, np.int8)
        return Shown(serial, batch, logged, np.zeros((len(serial), heads)), says)

    def seen_by(self, key: str) -> "Shown":
        """With that ranker's columns, not copied. A key that `others` lacks is the control's."""
        if (own := getattr(self.others, key, None)) is None:
            return self
        return Shown(self.serial, own.within(self.batch), own.logged, own.predicted, self.say)


class Closed(NamedTuple):
    """Impressions that are no longer open, as rows of the chunks in which they lay."""

    parts: list[tuple[Shown, Array]]  # for `gather`
    order: Array  # for each row of the parts, which of the serials asked for it is


@dataclass
class _Chunk:
    first: int  # rows are numbered in the order in which they were added
    rows: Shown
    waiting: int


class OpenImpressions:
    """The impressions that wait for their labels, by serial.

    Rows stay in the chunk they came in, which goes when its last label arrives.
    Every impression closes within a window of being shown, and the label guard bounds the rest.
    """

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._numbers = KeyIndex()

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, rows: Shown) -> None:
        """A serial that is open already keeps its first row."""
        numbers, firsts = self._numbers.add(rows.serial)
        if len(firsts):
            new = rows if len(firsts) == length(rows) else take(rows, firsts)
            self._chunks.append(_Chunk(int(numbers[firsts[0]]), new, len(firsts)))

    def says(self, serials: Array) -> Array:
        says, numbers = np.full(len(serials), PRIVATE, np.int8), self._numbers.find(serials)
        if len(order := _open_in_order(numbers)):
            parts = self._locate(numbers[order])
            says[order] = np.concatenate([chunk.rows.say[rows] for chunk, rows in parts])
        return says

    def has(self, serials: Array) -> Array:
        is_open: Array = self._numbers.find(serials) != MISSING
        return is_open

    def serials(self) -> Array:
        return self._numbers.keys()

    def pop(self, serials: Array) -> Closed:
        """A serial that is not open is left out."""
        numbers = self._numbers.pop(serials)
        order, parts = _open_in_order(numbers), []
        for chunk, rows in self._locate(numbers[order]):
            parts.append((chunk.rows, rows))
            chunk.waiting -= len(rows)
        self._chunks = [chunk for chunk in self._chunks if chunk.waiting]
        return Closed(parts, order)

    def all(self, none: Shown) -> Shown:
        return gather(self.parts(none))

    def parts(self, none: Shown) -> list[tuple[Shown, Array]]:
        """All of them, for `gather`."""
        located = self._locate(np.sort(self._numbers.numbers()))
        return [(chunk.rows, rows) for chunk, rows in located] or [(none, np.arange(0))]

    def _locate(self, sorted_numbers: Array) -> list[tuple[_Chunk, Array]]:
        remaining, located = sorted_numbers, []
        while len(remaining):
            chunk = self._chunks[bisect_right(self._chunks, remaining[0], key=_first) - 1]
            rows = remaining[: np.searchsorted(remaining, chunk.first + length(chunk.rows))]
            located.append((chunk, rows - chunk.first))
            remaining = remaining[len(rows) :]
        return located


def _open_in_order(numbers: Array) -> Array:
    return order_by(numbers)[np.count_nonzero(numbers == MISSING) :]


def _first(chunk: _Chunk) -> int:
    return chunk.first
