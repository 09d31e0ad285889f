"""A table that takes memory only for the rows that have been written."""

import numpy as np

from freshrank.kernels.columns import Array, distinct
from freshrank.kernels.tables import ArrayTable


class PackedTable:
    """Rows are hashed, so even a few stored by number would lie on every huge page. They are packed
    instead: a row's values are `packed.values[places[row]]`, and those at place 0 stay zeros.
    """

    served, trained = True, False

    def __init__(self, rows: int, like: Array) -> None:
        """Its rows have the type and shape of those in `like`."""
        self.packed = ArrayTable((rows + 1, *like.shape[1:]), like.dtype)
        self.places: Array = np.zeros(rows, np.int32)
        self.dirty: Array = np.zeros(rows, np.uint8)
        self._taken = 1

    def make_room(self, rows: Array) -> None:
        """Give each of these rows, but -1, a place of its own for good."""
        if len(new := rows[(self.places[rows] == 0) & (rows >= 0)]):
            new = distinct(new)
            self.places[new] = np.arange(self._taken, self._taken + len(new))
            self._taken += len(new)

    def read(self, rows: Array) -> Array:
        return self.packed.read(self.places[rows])

    def write(self, rows: Array, values: Array) -> None:
        self.make_room(rows)
        self.packed.write(self.places[rows], values)

    def clear(self, rows: Array) -> None:
        places = self.places[rows]
        self.packed.clear(places[places > 0])
