"""Joins the trainers' new labels in the factorisation's ring, so that each fits an item to all.

In a round each has numbered its labels from the same start. They are laid end to end instead, and
a row's first label in each stretch is linked to its last in the stretches before.
"""

import numpy as np

from freshrank.core.sharing.rows import Change, SharedRows
from freshrank.kernels.columns import Array, take
from freshrank.models.factors.vectors import SIDES

Changes = dict[SharedRows, list[Change | None]]  # of each trainer, in the order of the merge


class Ring:
    """One ranker's ring of labels, with the tables that point into it."""

    def __init__(self, labels: SharedRows, rows: SharedRows, totals: SharedRows) -> None:
        self._labels, self._rows, self._totals = labels, rows, totals
        self._size, size = len(labels.tables[0].dirty), len(rows.tables[0].dirty)
        # By row: its last label so far, which counts if it is of this round, and its key.
        self._latest, self._keys = np.zeros(size, np.int64), np.zeros(size, np.int64)

    def renumber(self, changes: Changes) -> None:
        """Rewrite the changes, before they are merged."""
        start, shift = int(self._totals.bases[0].values["labels"][0]), 0
        ends = [int(one.values[0]["labels"][0]) if one else start for one in changes[self._totals]]
        total = sum(end - start for end in ends)
        for turn, (end, rows) in enumerate(zip(ends, changes[self._rows], strict=True)):
            if labels := changes[self._labels][turn]:
                place = (labels.rows - start - 1) % self._size
                # An older one that late feedback has changed goes if a new one takes its place.
                kept = np.flatnonzero((place < end - start) | (place >= total))
                place, own = place[kept], take(labels.values[0], kept)
                is_new = place < end - start
                if shift:
                    self._link(own, is_new, start + 1 + place, start, shift)
                at = (labels.rows[kept] + shift * is_new) % self._size
                changes[self._labels][turn] = Change(at, [own])
            if rows:
                vectors, chains = rows.values
                moved = np.flatnonzero(chains["latest"] > start)
                chains["latest"][moved] += shift
                self._latest[rows.rows[moved]] = chains["latest"][moved]
                self._keys[rows.rows[moved]] = vectors["key"][moved]
            shift += end - start

    def _link(self, labels: Array, is_new: Array, numbers: Array, start: int, shift: int) -> None:
        for side in SIDES:
            back, row = labels["back"][:, side], labels["rows"][:, side]
            is_first = is_new & ((back == 0) | (numbers - back <= start))
            back[is_first & (back > 0)] += shift
            latest, checks = self._latest[row], self._keys[row] >> 32 & 0x7FFF
            follows = is_first & (latest > start) & (checks == labels["checks"][:, side])
            back[follows] = (numbers + shift - latest)[follows]
