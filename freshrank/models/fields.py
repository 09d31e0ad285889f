"""A row's categorical fields, as bags of embedding rows."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from freshrank.columns import Array, Ragged, concat, length, take
from freshrank.models.base import Batch
from freshrank.models.optimisers import Embeddings

FIELDS = 5  # user, item, the item's attributes, context and profile


class Bags(NamedTuple):
    rows: Ragged  # each example's embedding rows, bag after bag
    sizes: Array  # [examples, bags]

    @staticmethod
    def of(batch: Batch, embeddings: Embeddings, more: Sequence[Ragged] = ()) -> "Bags":
        """The FIELDS, followed by `more` bags of keys."""
        views, examples, count = batch.views, length(batch), FIELDS + len(more)
        one_each = np.arange(examples + 1)
        user = Ragged(one_each, ~views.facts["user"])  # user "7" and item "7" must not share a row
        fields = [user, Ragged(one_each, batch.item), batch.attributes, views.context]
        by_field = concat([*fields, views.profile, *more])
        bags = take(by_field, np.arange(count * examples).reshape(count, examples).T.ravel())
        rows = Ragged(bags.starts[::count].copy(), embeddings.rows(bags.values))
        return Bags(rows, bags.sizes.reshape(examples, count))

    def means(self, embeddings: Embeddings) -> Tensor:
        """[examples, bags, size]"""
        means = embeddings.means(Ragged.sized(self.sizes.ravel(), self.rows.values))
        return means.view(*self.sizes.shape, -1)
