"""The ranker's own source: the best, by its first pass, of a few thousand items."""

from dataclasses import dataclass

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.eligibility import View
from freshrank.core.serving.retrieval import Query
from freshrank.kernels.columns import Array, take
from freshrank.kernels.key_index import numbered
from freshrank.models.prescoring import Pool, Prescorer
from freshrank.state.items.catalogue import Catalogue

POOL = 4096  # items. A larger view gives its trending ones, its newest, and a sample of the rest.
OPTIMISM = 1.0


@dataclass
class _Kept:
    version: int = -1
    pool: Pool | None = None


class Prescored:
    """Offers the items that the ranker is likely to put first, and those that it might."""

    def __init__(self, prescorer: Prescorer, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._prescorer = prescorer
        self._bundle = bundle
        self._catalogue = catalogue

    def keys(self, query: Query, count: int) -> Array:
        def find(view: View, rows: Array) -> Array:
            own = query.serving if len(query.groups) == 1 else take(query.serving, rows)
            return self._prescorer.best(
                self.catch_up(view), own.views, own.seen, own.excluded, count
            )

        return query.by_view(count, find)

    def catch_up(self, view: View) -> Pool:
        kept = view.derived(self, _Kept)
        if kept.pool is None or kept.version != self._bundle.version:
            keys = view.keys if len(view) <= POOL else self._some(view)
            kept.version = self._bundle.version
            kept.pool = self._prescorer.pool(keys, self._catalogue.attributes(keys), OPTIMISM)
        return kept.pool

    def _some(self, view: View) -> Array:
        """The sample changes with each version, so that every item has its turn."""
        slots = np.append(view.trending(POOL // 2), view.arrivals(POOL // 8))
        keys = np.append(self._bundle.items.keys(slots), view.newest(POOL // 8))
        dice = np.random.default_rng(self._bundle.version).integers(2**63, size=POOL - len(keys))
        keys = np.append(keys, view.draw(dice))
        distinct: Array = keys[numbered(keys).firsts]
        return distinct
