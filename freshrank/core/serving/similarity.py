"""Which items are alike: by UniRec's vectors, or else by being clicked together."""

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array
from freshrank.schema.events import keys_of
from freshrank.state.items.catalogue import Catalogue


class Similarity:
    """Answers questions about items from a model as it stands. Each costs a pass over the items."""

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._items = bundle.items
        self._unirec = bundle.unirec
        self._catalogue = catalogue

    def similar(self, item: str, k: int = 10) -> list[tuple[str, float]]:
        """Up to `k` other items that are not removed, the nearest first, each with its nearness.

        That is a cosine if the item has a vector, and else a share of the item's co-clicks.
        """
        (own,) = self._items.slots(keys_of([item]))
        if own < 0 or not self._items.table.clicked[own]:
            return []
        if self._unirec and (vector := self._unirec.vectors.on_host()[own]).any():
            slots, vectors = self._learned(self._unirec.vectors.on_host())
            scores = vectors @ vector / (np.linalg.norm(vectors, axis=1) * np.linalg.norm(vector))
        else:
            links = self._items.links(np.array([own]))
            slots, weights = links.slots[0], links.weight[0]
            kept = self._are_live(slots)
            slots, scores = slots[kept], weights[kept] / weights.sum()
        order = np.argsort(-scores, kind="stable")
        best = order[slots[order] != own][:k]
        return list(zip(self._names(slots[best]), scores[best].clip(-1, 1).tolist(), strict=True))

    def item_vectors(self) -> tuple[list[str], Array]:
        """The items that have been clicked and are not removed, and [items, size] float32."""
        if not self._unirec:
            raise FreshrankError(
                "items have no vectors, since learned_retrieval is off; turn it on"
            )
        slots, vectors = self._learned(self._unirec.vectors.on_host())
        return self._names(slots), vectors

    def _learned(self, table: Array) -> tuple[Array, Array]:
        """The vector of an item that was only ever a negative says nothing of what it is like."""
        slots = np.flatnonzero(self._items.table.clicked)
        slots = slots[self._are_live(slots)]
        vectors = table[slots]
        begun = vectors.any(1)
        return slots[begun], vectors[begun]

    def _are_live(self, slots: Array) -> Array:
        live: Array = (slots >= 0) & (self._catalogue.removed.rows(self._items.keys(slots)) < 0)
        return live

    def _names(self, slots: Array) -> list[str]:
        return [str(name) for name in self._items.names(self._items.keys(slots))]
