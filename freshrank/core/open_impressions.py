"""Impressions that have been predicted and wait for their labels, as they stood when shown."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, concat, length, take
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
        self._numbers: dict[int, int] = {}
        self._added = 0

    def __len__(self) -> int:
        return len(self._numbers)

    def add(self, rows: Shown) -> None:
        first, self._added = self._added, self._added + length(rows)
        if length(rows):
            self._chunks.append(_Chunk(first, rows, length(rows)))
            self._numbers.update(zip(rows.serial.tolist(), range(first, self._added), strict=True))

    def pop(self, serials: Array) -> list[Shown]:
        """Remove those rows, and return them in some order, in parts."""
        if unknown := set(serials.tolist()) - self._numbers.keys():
            raise RuntimeError(f"impression {min(unknown)} was closed twice, or never shown")
        parts = []
        for chunk, rows in self._locate([self._numbers.pop(s) for s in serials.tolist()]):
            parts.append(take(chunk.rows, rows))
            chunk.waiting -= len(rows)
        self._chunks = [chunk for chunk in self._chunks if chunk.waiting]
        return parts

    def all(self, none: Shown) -> Shown:
        located = self._locate(list(self._numbers.values()))
        return concat([none, *(take(chunk.rows, rows) for chunk, rows in located)])

    def _locate(self, numbers: list[int]) -> list[tuple[_Chunk, Array]]:
        remaining, located = np.sort(numbers), []
        while len(remaining):
            chunk = self._chunks[bisect_right(self._chunks, remaining[0], key=_first) - 1]
            rows = remaining[: np.searchsorted(remaining, chunk.first + length(chunk.rows))]
            located.append((chunk, rows - chunk.first))
            remaining = remaining[len(rows) :]
        return located


def _first(chunk: _Chunk) -> int:
    return chunk.first
