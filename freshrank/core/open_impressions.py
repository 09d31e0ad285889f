"""Impressions that have been predicted and wait for their labels, as they stood when shown."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, gather, length, order_by
from freshrank.key_index import MISSING, KeyIndex
from freshrank.models.base import HEADS, Batch


class Shown(NamedTuple):
    serial: Array
    batch: Batch
    notes: Array  # the model's
    predicted: Array  # [rows, HEADS] probabilities

    @staticmethod
    def of(serial: Array, batch: Batch, notes_width: int) -> "Shown":
        notes = np.zeros((len(serial), notes_width), np.float32)
        return Shown(serial, batch, notes, np.zeros((len(serial), HEADS)))


class Closed(NamedTuple):
    """Impressions that are no longer open, still where they lay."""

    parts: list[tuple[Shown, Array]]  # for `gather`
    order: Array  # for each row of the parts, which of the serials asked for it is


@dataclass
class _Chunk:
    first: int  # rows are numbered in the order in which they were added
    rows: Shown
    waiting: int


class OpenImpressions:
    """Rows stay in the chunk they came in, which goes when its last label arrives.

    The workers bound it: every impression closes within a window of being shown.
    """

    def __init__(self) -> None:
        self._chunks: list[_Chunk] = []
        self._numbers = KeyIndex()

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, rows: Shown) -> None:
        if length(rows):
            numbers, firsts = self._numbers.add(rows.serial)
            if len(firsts) < length(rows):
                repeated = np.delete(rows.serial, firsts)
                raise RuntimeError(f"impression {repeated.min()} was shown twice")
            self._chunks.append(_Chunk(int(numbers[0]), rows, length(rows)))

    def pop(self, serials: Array) -> Closed:
        numbers = self._numbers.pop(serials)
        if len(unknown := serials[numbers == MISSING]):
            raise RuntimeError(f"impression {unknown.min()} was closed twice, or never shown")
        order, parts = order_by(numbers), []
        for chunk, rows in self._locate(numbers[order]):
            parts.append((chunk.rows, rows))
            chunk.waiting -= len(rows)
        self._chunks = [chunk for chunk in self._chunks if chunk.waiting]
        return Closed(parts, order)

    def all(self, none: Shown) -> Shown:
        located = self._locate(np.sort(self._numbers.numbers()))
        return gather([(chunk.rows, rows) for chunk, rows in located]) if located else none

    def _locate(self, sorted_numbers: Array) -> list[tuple[_Chunk, Array]]:
        remaining, located = sorted_numbers, []
        while len(remaining):
            chunk = self._chunks[bisect_right(self._chunks, remaining[0], key=_first) - 1]
            rows = remaining[: np.searchsorted(remaining, chunk.first + length(chunk.rows))]
            located.append((chunk, rows - chunk.first))
            remaining = remaining[len(rows) :]
        return located


def _first(chunk: _Chunk) -> int:
    return chunk.first
