"""The source of candidates that goes by content, and so finds items that nobody has seen."""

import numpy as np

from freshrank.core.serving.content_index import ContentIndex
from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.retrieval import Query
from freshrank.kernels.columns import Array, take
from freshrank.schema.declared import UNDECLARED
from freshrank.state.items.catalogue import Catalogue

_FEW_ITEMS = 4096  # with only plain attributes, the other sources reach all of so many
_COMPARED = 4  # items are compared with a user's clicks, for each that is asked for


class ByContent:
    """The listed items that are most like a user's latest clicks, their profile and their query."""

    def __init__(self, catalogue: Catalogue) -> None:
        self._catalogue = catalogue
        self._index = ContentIndex.of(catalogue)

    def catch_up(self, view: ItemView) -> None:
        if self._is_needed():
            self._index.catch_up()

    def keys(self, query: Query, count: int) -> Array:
        if not self._is_needed():
            return np.zeros((1, 0), np.int64)
        reach, wanted = query.reach(count), self._index.wanted(query.views)

        def find(view: ItemView, rows: Array) -> Array:
            own = query.views if len(query.groups) == 1 else take(query.views, rows)
            return self._index.suited(
                own, view, reach, wanted[rows], query.reach(_COMPARED * count)
            )

        return query.by_view(reach, find)

    def _is_needed(self) -> bool:
        return self._catalogue.declared != UNDECLARED or len(self._catalogue.listed) > _FEW_ITEMS
