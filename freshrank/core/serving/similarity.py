"""Which items are alike: by who clicks them, and by their content."""

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.content_index import ContentIndex
from freshrank.core.serving.eligibility import ItemView
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, distinct
from freshrank.state.items.catalogue import Catalogue

_SCANNED = 8192  # vectors; among more items, the most trending and those within two co-clicks
_SPARE = 256  # more items that are near by clicks, which their content may lift
_SECOND_STEP = 3  # an item's own co-clicks are few, so those of its neighbours say more
_EVEN_AT = (
    8.0  # the weight of an item's co-clicks, about 3 a click, that counts as its content does
)
_MOST_BY_CLICKS = 0.7  # the rest lets a new item stand beside an old one


class Similarity:
    """Finds an item's nearest neighbours in a model as it stands."""

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._items = bundle.items
        self._unirec = bundle.unirec
        self._catalogue = catalogue

    def nearest(self, key: int, view: ItemView, count: int) -> tuple[Array, Array]:
        """Other keys of the view, the nearest first, and their similarities, which are 1 at most.

        There are `count` or more, if so many can be compared with this item.
        """
        by_clicks, closeness, evidence = self._by_clicks(key, view)
        content = ContentIndex.of(self._catalogue)
        by_content = content.like(key, view, count)
        shortlist = by_clicks[np.argsort(-closeness)[: count + _SPARE]]
        keys = distinct(np.append(shortlist, by_content))
        scores, is_kept = np.zeros(len(keys)), np.isin(by_clicks, keys)
        scores[keys.searchsorted(by_clicks[is_kept])] = closeness[is_kept]
        if len(by_content):
            share = min(evidence / (evidence + _EVEN_AT), _MOST_BY_CLICKS)
            scores = share * scores + (1 - share) * content.likeness(key, keys)
        order = np.argsort(-scores, kind="stable")
        order = order[(keys[order] != key) & (scores[order] != 0)]
        return keys[order], scores[order].clip(-1, 1)

    def _by_clicks(self, key: int, view: ItemView) -> tuple[Array, Array, float]:
        """Keys of the view, how alike clicks make each, and the weight of the item's co-clicks."""
        items, own = self._items, self._items.slots(np.array([key]))
        if own[0] < 0 or not items.table.clicked[own[0]]:
            return np.zeros(0, np.int64), np.zeros(0), 0
        slots, scores = self._walk(own)
        slots, scores = slots[view.live[slots]], scores[view.live[slots]]
        if self._unirec and (vector := (table := self._unirec.vectors.on_host())[own[0]]).any():
            scanned = view.derived("similarity", lambda: _to_scan(view))
            # The vector of an item that was only ever a negative says nothing of what it is like.
            slots = distinct(np.append(slots, scanned[items.table.clicked[scanned]]))
            vectors = table[slots]
            squares = np.einsum("ij,ij->i", vectors, vectors) * (vector @ vector)
            scores = vectors @ vector / np.sqrt(squares).clip(min=1e-12)
        return items.keys(slots), scores, float(items.links(own).weight.sum())

    def _walk(self, own: Array) -> tuple[Array, Array]:
        """The other slots within two co-clicks of this one, and scores of which the best is 1.

        A score is the chance that a random walk gets there, over the root of the item's clicks:
        a popular item is clicked near everything.
        """
        near, first = self._steps(own, np.ones(1))
        far, second = self._steps(near, _SECOND_STEP * first)
        slots, places = np.unique(np.append(near, far), return_inverse=True)
        chances = np.bincount(places, np.append(first, second)) * (slots != own)
        scores = chances / np.sqrt(1 + self._items.frequencies(slots))
        return slots, scores / scores.max(initial=1e-12)

    def _steps(self, slots: Array, chances: Array) -> tuple[Array, Array]:
        """Where one step leads from these slots, and how much of their chances goes each way."""
        links = self._items.links(slots)
        shares = links.weight / links.weight.sum(1, keepdims=True).clip(min=1e-12)
        return links.slots[links.slots >= 0], (chances[:, None] * shares)[links.slots >= 0]


def item_vectors(bundle: ModelBundle, catalogue: Catalogue) -> tuple[list[str], Array]:
    """The items that have been clicked and are not removed, and [items, size] float32."""
    if not bundle.unirec:
        raise FreshrankError("items have no vectors, since learned_retrieval is off; turn it on")
    items, table = bundle.items, bundle.unirec.vectors.on_host()
    slots = np.flatnonzero(items.table.clicked)
    slots = slots[(catalogue.removed.rows(items.keys(slots)) < 0) & table[slots].any(1)]
    return [str(name) for name in items.names(items.keys(slots))], table[slots]


def _to_scan(view: ItemView) -> Array:
    return view.slots if len(view) <= _SCANNED else view.trending(_SCANNED // 2)
