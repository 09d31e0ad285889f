"""From a batch to features, the same way in training and in serving."""

import numpy as np

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, Ragged, length
from freshrank.kernels.tables import CHANGED, ArrayTable, Table
from freshrank.models.content.crosses import with_content
from freshrank.models.content.encoding import ContentEncoder
from freshrank.models.features.crosses import (
    PROFILE_ATTRIBUTE,
    PROFILE_ITEM,
    VALUES,
    Features,
    crosses,
)
from freshrank.models.features.quantiles import Quantiles
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.features import NO_POSITION, OWN_ONLY, Batch, Schedule


class Encoder:
    """Makes a batch's hashed features: it buckets numbers, encodes vectors and crosses tokens.

    It also learns which position is the top of this feed.
    """

    def __init__(
        self, options: WideOptions, declared: Declared = UNDECLARED, *, has_priors: bool = True
    ) -> None:
        """A model that learns no priors cannot quiet a profile's crosses where they mean nothing.
        For it, a crowd of them shares out their speed twice over."""
        self._has_priors = has_priors
        self._content = ContentEncoder(declared) if declared != UNDECLARED else None
        self._crossed_clicks = options.crossed_clicks
        self._quantiles = Quantiles()
        # Feeds count from 0, from 1, or not at all. Held as an offset from NO_POSITION.
        self._top = ArrayTable(1, np.int64)

    def shown(self, batch: Batch, schedule: Schedule) -> Features:
        """Encode rows that users saw, and learn from those that the schedule shares.

        Their numbers are bucketed and their vectors encoded in place, for good.
        """
        is_sampled = np.zeros(length(batch), np.bool_)
        is_sampled[schedule.row[schedule.operation < OWN_ONLY]] = True
        for tokens in (batch.attributes, batch.views.context, batch.views.profile):
            self._quantiles.observe(tokens, is_sampled)
        known = np.append(batch.position[is_sampled] - NO_POSITION, self._top.values)
        if known.any():
            self._top.values[0], self._top.dirty[0] = known[known > 0].min(), CHANGED
        return self._encode(batch, is_sampled)

    def shown_before(self, batch: Batch) -> Features:
        """Encode again rows that have been through `shown`."""
        features = crosses(batch, self._crossed_clicks)
        if not self._has_priors and len(batch.views.profile.values):
            for group in PROFILE_ATTRIBUTE, PROFILE_ITEM:
                crossed = np.flatnonzero(features.groups == group)
                features.values[crossed] *= features.values[crossed] / VALUES[group]
        return with_content(batch, features) if self._content else features

    def candidates(self, batch: Batch) -> tuple[Batch, Features]:
        """Encode rows as if each stood at the top, so that position bias cannot order them."""
        bucket, views = self.bucket, batch.views
        batch = batch._replace(
            views=views._replace(context=bucket(views.context), profile=bucket(views.profile)),
            position=np.full(length(batch), self._top.values[0] + NO_POSITION),
            attributes=bucket(batch.attributes),
        )
        return batch, self._encode(batch, np.zeros(length(batch), np.bool_))

    def bucket(self, tokens: Ragged) -> Ragged:
        """A copy in which each number is replaced by its quantile."""
        return self._quantiles.bucket(tokens)

    def tables(self) -> dict[str, Table]:
        content = self._content.tables() if self._content else {}
        return {"quantiles": self._quantiles.table, "top_position": self._top, **content}

    def _encode(self, batch: Batch, is_sampled: Array) -> Features:
        if self._content:
            self._content.encode(batch, is_sampled)
        return self.shown_before(batch)
