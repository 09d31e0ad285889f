"""The labels that are measured, and the tables in which they are summed."""

import copy
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import ArrayTable, Table
from freshrank.schema.heads import Heads


class Labels(NamedTuple):
    """Impressions whose labels are in, and later corrections to such."""

    users: Array  # [rows] keys
    shown_ms: Array  # [rows]
    is_correction: Array  # [rows]
    values: Array  # [rows, heads] float32: a label, NaN if it is unknown, or a correction's change


class Counts:
    """Sums in cells, with a table for each kind of feedback, so that kinds can come and go."""

    def __init__(self, heads: Heads, cells: int, width: int) -> None:
        self.values = np.zeros((len(heads), cells, width))
        self.dirty = np.zeros((len(heads), cells), np.uint8)
        self._heads = heads

    def tables(self) -> dict[str, Table]:
        empty, tables = ArrayTable(0, np.float64, served=False), dict[str, Table]()
        for head, values, dirty in zip(self._heads, self.values, self.dirty, strict=True):
            tables[head.column] = view = copy.copy(empty)
            view.values, view.dirty = values, dirty
        return tables
