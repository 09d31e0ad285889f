"""Rows of 64-bit words, of any length, which can be replaced one at a time."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged, length
from freshrank.kernels.jit import kernel


class WordRows:
    """A row that is replaced goes at the end of one array, which is packed anew when it is full.

    It has `room` rows, the first of them given. The others are empty, and so is row -1.
    """

    def __init__(self, first: Ragged, room: int) -> None:
        self._spans: Array = np.zeros((room + 1, 2), np.int64)
        self._used = 0  # of the words
        self._fill(first, 0)

    def put(self, row: int, words: list[int]) -> None:
        if self._used + len(words) > len(self._words):
            self._fill(self.take(np.arange(len(self._spans))), len(words))
        start, self._used = self._used, self._used + len(words)
        self._words[start : self._used] = words
        self._spans[row, 0], self._spans[row, 1] = start, self._used

    def row(self, row: int) -> list[int]:
        words: list[int] = self._words[self._spans[row, 0] : self._spans[row, 1]].tolist()
        return words

    def take(self, rows: Array) -> Ragged:
        return Ragged(*_gather(self._spans, self._words, rows))

    def _fill(self, rows: Ragged, spare: int) -> None:
        count, self._used = length(rows), len(rows.values)
        self._spans[:count, 0], self._spans[:count, 1] = rows.starts[:-1], rows.starts[1:]
        self._words: Array = np.empty(2 * self._used + len(self._spans) + spare, np.int64)
        self._words[: self._used] = rows.values


@kernel
def _gather(spans: Array, words: Array, rows: Array) -> tuple[Array, Array]:
    starts, sources = np.zeros(len(rows) + 1, np.int64), np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        sources[i] = spans[rows[i], 0]
        starts[i + 1] = starts[i] + spans[rows[i], 1] - sources[i]
    values = np.empty(starts[-1], np.int64)
    for i in range(len(rows)):
        for j in range(starts[i + 1] - starts[i]):
            values[starts[i] + j] = words[sources[i] + j]
    return starts, values
