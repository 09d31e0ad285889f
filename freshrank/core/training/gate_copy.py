"""The gate's copy of the ranker that the workers have."""

import re

import numpy as np

from freshrank.config import Settings
from freshrank.kernels.columns import Array
from freshrank.kernels.packed import PackedTable
from freshrank.kernels.slices import in_slices
from freshrank.kernels.tables import prefixed
from freshrank.models.base import Scores
from freshrank.models.protocol import served
from freshrank.models.registry import build_model
from freshrank.schema.features import Batch

_LOGGED = re.compile(r"model\.(counters|company|factors\.rows)\b")  # `rescore` reads none of these


class ServedCopy:
    """Its largest tables are read only to look into a collapse. Until then they are packed, and
    take memory for just the rows that were sent."""

    def __init__(self, settings: Settings) -> None:
        self._model = build_model(settings, "cpu")
        self.tables = prefixed("model", served(self._model.tables()))
        self._unfilled = {name: table for name, table in self.tables.items() if _LOGGED.match(name)}
        for name, table in self._unfilled.items():
            self.tables[name] = PackedTable(len(table.dirty), table.read(np.arange(0)))

    def rescore(self, batch: Batch, logged: Array) -> Scores:
        return self._model.rescore(batch, logged)

    def predict(self, batch: Batch) -> Scores:
        while self._unfilled:
            name, table = self._unfilled.popitem()
            packed, self.tables[name] = self.tables[name], table
            for rows in in_slices(packed, np.flatnonzero(packed.dirty)):
                table.write(rows, packed.read(rows))
                table.dirty[rows] = packed.dirty[rows]
        return self._model.predict(batch)
