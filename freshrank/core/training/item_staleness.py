"""Which of the items' changed vectors and co-click lists are worth sending to the workers.

The trainer keeps no copy of those. It keeps a sketch of each row as it was last sent: a few sums
with random signs, which lie about as far apart as the rows do.
"""

from collections.abc import Mapping

import numpy as np

from freshrank.core.training.staleness import Detail
from freshrank.kernels.columns import Array
from freshrank.kernels.slices import in_slices
from freshrank.kernels.tables import CHANGED, SHIPPED, Snapshot, Table

# By how much of its squared length a row may move.
_MOVED = {"unirec.vectors": 0.04, "items.neighbours": 0.1}
_SIZE, _BITS = 8, 5


class ItemSketches:
    """Copies rows for the workers, and remembers what they have of the tables with long rows."""

    def __init__(self) -> None:
        self._sent: dict[str, Array] = {}

    def take(self, tables: Mapping[str, Table], detail: Detail, *, whole: bool) -> Snapshot:
        """Copy the rows that the workers need. A long one goes only if it has moved, or if its
        slot has changed hands: a new item must not wait with the last one's."""
        at_least, taken = SHIPPED if whole else CHANGED, Snapshot()
        is_new = tables["items.names"].dirty >= at_least
        for name, table in tables.items():
            if detail.leaves_out(name) and name not in _MOVED:
                continue
            rows = np.flatnonzero(table.dirty >= at_least)
            if detail.leaves_out(name):
                rows = rows[is_new.take(rows, mode="clip")]
            table.dirty[rows] = SHIPPED
            if name in _MOVED:
                rows = self._stale(name, table, rows, is_new, exact=whole or detail == Detail.EXACT)
            bits = _BITS if name in _MOVED else None
            taken[f"{name}.rows"] = rows.astype(np.int32)
            taken[f"{name}.values"] = detail.values_of(name, table, rows, bits)
        return taken

    def _stale(self, name: str, table: Table, rows: Array, is_new: Array, *, exact: bool) -> Array:
        if name not in self._sent:
            self._sent[name] = np.zeros((len(table.dirty), _SIZE), np.float32)
        sent, found = self._sent[name], [rows[:0]]
        for part in in_slices(table, rows):
            now, then = _sketch(table.read(part)), sent[part]
            is_close = ((now - then) ** 2).sum(1) < _MOVED[name] * (now**2).sum(1)
            is_stale = ~is_close | is_new.take(part, mode="clip") | exact
            sent[part[is_stale]] = now[is_stale]
            found.append(part[is_stale])
        return np.concatenate(found)


def _sketch(values: Array) -> Array:
    """[rows, _SIZE]. A vector's numbers are told apart by their places, a list's by their keys."""
    if values.dtype.names:
        keys, weights = values["key"], values["weight"]
    else:
        keys, weights = np.arange(values.shape[1]), values
    cells = _SIZE * np.arange(len(values))[:, None] + (keys & _SIZE - 1)
    signed = weights * (1 - 2 * (keys // _SIZE & 1))
    return np.bincount(cells.ravel(), signed.ravel(), _SIZE * len(values)).reshape(-1, _SIZE)
