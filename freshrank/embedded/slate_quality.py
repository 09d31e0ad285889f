"""How well the rows of each slate were ordered. A slate is the rows of one user and time."""

from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from freshrank.embedded.slate_scoring import first_alike, in_slates
from freshrank.inputs.files.spill import zeros
from freshrank.kernels.columns import Array
from freshrank.kernels.quality import Quality

_BLOCK_ROWS = 1 << 16


class SlateFigures(NamedTuple):
    """The figures of each slate that has both labels. Rows that tie count in every order alike."""

    row: Array  # [slates] one of its rows
    auc: Array  # [slates]
    ndcg: Array  # [slates]: a positive is worth 1 / log2(1 + its rank), over the best order's sum


def slate_figures(labels: Array, scores: Array, slates: Array) -> SlateFigures:
    """`slates` numbers each row's slate, from 0 up. A higher score stands for a positive."""
    sizes, hits = np.bincount(slates), np.bincount(slates, labels)
    rows = np.flatnonzero(((hits > 0) & (hits < sizes))[slates])
    if not len(rows):
        return SlateFigures(rows, np.zeros(0), np.zeros(0))
    rows = rows[np.lexsort((-scores[rows], slates[rows]))]
    y, begins = labels[rows].astype(np.float64), np.diff(slates[rows], prepend=-1) != 0
    starts, ordered = np.flatnonzero(begins), scores[rows]
    sizes, hits = np.diff(starts, append=len(rows)), np.add.reduceat(y, starts)
    above = np.arange(len(rows)) - np.repeat(starts, sizes)
    # Each row of a tie gets the tie's mean label, which averages over all of its orders.
    ties = np.flatnonzero(begins | np.append(True, ordered[1:] != ordered[:-1]))
    tied = np.diff(ties, append=len(rows))
    y = np.repeat(np.add.reduceat(y, ties) / tied, tied)

    lost = np.add.reduceat(y * above, starts) - hits * (hits - 1) / 2
    worth = 1 / np.log2(2 + np.arange(sizes.max()))
    ndcg = np.add.reduceat(y * worth[above], starts) / worth.cumsum()[hits.astype(np.int64) - 1]
    return SlateFigures(rows[starts], 1 - lost / (hits * (sizes - hits)), ndcg)


class Slates:
    """The rows of a log that share a slate, with the predictions that rank them, slate by slate."""

    def __init__(self, rows: int, heads: int) -> None:
        self._room, self._size = rows, 0
        self._blocks = [0]  # no slate lies across one of these
        self._row = self._slate = np.zeros(0, np.int64)
        self._ranked = np.zeros((0, heads))

    def add(self, rows: Array, users: Array, times: Array, ranked: Array) -> None:
        """Whole slates. `rows` are the log's."""
        firsts = first_alike(users, times)
        if not len(own := in_slates(firsts)):
            return
        if not self._size:
            self._row, self._slate = zeros(self._room, np.int64), zeros(self._room, np.int64)
            self._ranked = zeros(self._room * ranked.shape[1], np.float64).reshape(self._room, -1)
        new = slice(self._size, self._size + len(own))
        self._row[new], self._ranked[new] = rows[own], ranked[own]
        self._slate[new] = self._size + own.searchsorted(firsts[own])
        self._size = new.stop
        if self._size - self._blocks[-1] >= _BLOCK_ROWS:
            self._blocks.append(self._size)

    def complete(self, quality: Quality, head: int, labels: Array) -> Quality:
        """With the figures of the slates filled in. `labels` has each row of the log."""
        slates, auc, ndcg = 0, 0.0, 0.0
        for start, stop in pairwise([*self._blocks, self._size]):
            y, numbers = labels[self._row[start:stop]] > 0, self._slate[start:stop] - start
            own = slate_figures(y, self._ranked[start:stop, head], numbers)
            slates, auc, ndcg = slates + len(own.row), auc + own.auc.sum(), ndcg + own.ndcg.sum()
        if not slates:
            return quality
        return replace(
            quality, slate_auc=float(auc / slates), ndcg=float(ndcg / slates), slates=slates
        )
