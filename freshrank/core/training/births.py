"""When each item was first listed or shown, noted in the model, which outlasts `items` records."""

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.kernels.columns import Array, distinct
from freshrank.schema.events import NEVER
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader


class Births:
    """Dates the items that get a slot. Workers then agree on an item's age, and keep it."""

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._bundle = bundle
        self._catalogue = catalogue
        self.admitted = np.zeros(0, np.int64)  # the last unshown items that it gave slots
        self._relisted = Reader(catalogue.relisted)
        by_arm = (arm.settings.all_surfaces for arm in (bundle, *bundle.arms.values()))
        self._ages_matter = any(one.max_age for surfaces in by_arm for one in surfaces.values())

    def note(self, steps: Array) -> None:
        """After the items of these steps have been counted."""
        self._date(steps["item"], steps["at"])
        # Compaction will leave only the later record's time, so even an unshown item needs a slot.
        if self._ages_matter and self._relisted.is_behind:
            keys, items = self._relisted.pop(), self._bundle.items
            keys = self._catalogue.listed.used if keys is None else keys
            keys = distinct(keys[self._catalogue.listed.rows(keys) >= 0])
            names = {key: str(self._catalogue.name(key)) for key in keys.tolist()}
            taken = items.observe(keys, np.zeros(len(keys), bool), names)
            self.admitted = keys
            if self._bundle.unirec:
                self._bundle.unirec.admit(taken)
            self._date(keys, np.full(len(keys), NEVER))

    def _date(self, keys: Array, seen_ms: Array) -> None:
        items = self._bundle.items
        slots = items.slots(keys)
        rows = np.flatnonzero((slots >= 0) & (items.births(slots) == NEVER))
        if len(rows):
            rows = rows[np.unique(slots[rows], return_index=True)[1]]
            listed_ms = self._catalogue.listed_ms(keys[rows])
            items.note_births(slots[rows], np.minimum(seen_ms[rows], listed_ms))
