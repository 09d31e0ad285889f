"""The ranker's own source: the best, by its first pass, of a few thousand items."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.retrieval import Query
from freshrank.kernels.columns import Array, take
from freshrank.kernels.key_index import numbered
from freshrank.models.pool import Pool
from freshrank.models.prescoring import Prescorer
from freshrank.state.items.catalogue import Catalogue

POOL = 4096  # items. A larger view gives its trending ones, its newest, and a sample of the rest.
# A view that may serve only one list cannot pay for such a pool. It takes its part of the pool of
# all items if that part is no smaller than this, and otherwise makes a pool of this size.
SMALL_POOL = 256
_BOLDER = 4 / 3  # than the `optimism` that orders a list, so as to offer all that it may favour


@dataclass
class _Kept:
    """A pool, with the model's version that made it, and the view's revision that it fits."""

    version: int = -1
    revision: int = -1
    pool: Pool | None = None


class Prescored:
    """Offers the items that the ranker is likely to put first, and those that it might."""

    def __init__(self, prescorer: Prescorer, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._prescorer = prescorer
        self._bundle = bundle
        self._catalogue = catalogue
        settings = bundle.settings
        self._optimism = _BOLDER * settings.optimism if settings.explore_share else 0.0

    def keys(self, query: Query, count: int) -> Array:
        def find(view: ItemView, rows: Array) -> Array:
            own = query.serving if len(query.groups) == 1 else take(query.serving, rows)
            is_personal = query.is_personal and view is not query.eligible
            pool = self._cheap(view, query.eligible) if is_personal else self.catch_up(view)
            # The worse part of a small pool is no better than the rest of its view.
            depth = (
                count
                if len(pool.keys) >= min(len(view), SMALL_POOL + 1)
                else min(count, SMALL_POOL // 4)
            )
            return self._prescorer.best(pool, own.views, own.seen, own.excluded, depth)

        return query.by_view(count, find)

    def catch_up(self, view: ItemView) -> Pool:
        return self._kept(view, POOL, lambda: self._pool(view, POOL))

    def _cheap(self, view: ItemView, eligible: ItemView) -> Pool:
        def make() -> Pool:
            shared = self.catch_up(eligible)
            if np.count_nonzero(held := view.holds(shared.keys)) < min(len(view), SMALL_POOL):
                return self._pool(view, SMALL_POOL)
            return shared.only(held)

        return self._kept(view, SMALL_POOL, make)

    def _kept(self, view: ItemView, size: int, make: Callable[[], Pool]) -> Pool:
        """An item that is listed meanwhile comes from the source of new items."""
        kept = view.rough((self._prescorer, self._optimism, size), _Kept)  # arms may share it
        if kept.pool is None or kept.version != self._bundle.version:
            kept.version, kept.pool = self._bundle.version, make()
        elif kept.revision != view.revision:
            kept.pool = kept.pool.only(view.holds(kept.pool.keys))
        kept.revision = view.revision
        return kept.pool

    def _pool(self, view: ItemView, size: int) -> Pool:
        keys = view.keys if len(view) <= size else self._some(view, size)
        return self._prescorer.pool(keys, self._catalogue.attributes(keys), self._optimism)

    def _some(self, view: ItemView, size: int) -> Array:
        """The sample changes with each version, so that every item has its turn."""
        slots = np.append(view.trending(size // 2), view.arrivals(size // 8))
        keys = np.append(self._bundle.items.keys(slots), view.newest(size // 8))
        dice = np.random.default_rng(self._bundle.version).integers(2**63, size=size - len(keys))
        keys = np.append(keys, view.draw(dice))
        distinct: Array = keys[numbered(keys).firsts]
        return distinct
