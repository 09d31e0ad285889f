"""From a user's present state to their list: gather candidates, rank them, keep the best."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import exploration
from freshrank.core.serving.candidates import Candidates
from freshrank.kernels.columns import Array, take
from freshrank.messages import Ranking, ScoredItem
from freshrank.schema.features import Batch, UserFeatures
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures


class CandidateSet(NamedTuple):
    views: UserFeatures
    keys: Array  # for each user the candidates, then what exploration drew for each place
    propensities: Array  # of those draws
    as_of: Array  # each user's newest event


class Scorer:
    def __init__(self, settings: Settings, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._settings = settings
        self._bundle = bundle
        self._catalogue = catalogue
        self._candidates = Candidates(bundle, catalogue)

    @property
    def knows_items(self) -> bool:
        return len(self._candidates.offer) > 0

    def catch_up(self) -> None:
        """Do now what the first list after a change to the model would have to."""
        self._candidates.catch_up()

    def rank(self, users: Sequence[str], present: ServingFeatures) -> list[Ranking]:
        return self.order(users, self.shortlist(present))

    def shortlist(self, present: ServingFeatures) -> CandidateSet:
        """The first half of `rank`. Nothing may be learned or loaded before the second."""
        present = present._replace(views=present.views.with_history(self._settings.history))
        count = self._settings.candidates
        sources = self._candidates.sources(present, count)
        candidates = sources.blend(count)
        draws = exploration.draw(
            candidates,
            sources.new,
            self._candidates.offer,
            present.excluded,
            self._seeds(present),
            self._settings.top_k,
            self._settings.explore_share,
        )
        keys = np.hstack([candidates, draws.keys])
        return CandidateSet(present.views, keys, draws.propensities, present.as_of)

    def order(self, users: Sequence[str], shortlist: CandidateSet) -> list[Ranking]:
        (views, keys, chances, newest), version = shortlist, self._bundle.version
        count, places = self._settings.candidates, self._settings.top_k
        figures = self._predict(views, keys)
        best = np.argsort(-figures[0, :, :count], kind="stable")[:, :places].copy()
        columns = exploration.interleave(best, keys, count)

        filled = columns >= 0
        rows, columns = filled.nonzero()[0], columns[filled]
        explored = columns >= count
        propensities = np.full(len(columns), None)
        propensities[explored] = chances[filled][explored]
        entries = map(
            ScoredItem,
            self.names(keys[rows, columns]),
            *figures[:, rows, columns].tolist(),
            explored.tolist(),
            propensities.tolist(),
        )
        return [
            Ranking(user, list(islice(entries, size)), version, as_of)
            for user, size, as_of in zip(
                users, filled.sum(1).tolist(), newest.tolist(), strict=True
            )
        ]

    def names(self, keys: Array) -> list[str | None]:
        """Every item on offer has one."""
        names = self._bundle.items.names(keys)
        if all(names):
            return names
        pairs = zip(keys.tolist(), names, strict=True)
        return [name or self._catalogue.name(key) for key, name in pairs]

    def _seeds(self, present: ServingFeatures) -> Array:
        """The state and not the time, so that asking again rolls the same dice."""
        seeds = np.empty((len(present.as_of), 4), np.int64)
        seeds[:, :2] = self._settings.seed, self._bundle.version
        seeds[:, 2], seeds[:, 3] = present.views.facts["user"], present.as_of
        return seeds

    def _predict(self, views: UserFeatures, keys: Array) -> Array:
        """`score`, `p_click` and `p_dislike` for each key. Padding gets NaN, which sorts last."""
        figures, (rows, columns) = np.full((3, *keys.shape), np.nan), keys.nonzero()
        if len(items := keys[rows, columns]):
            attributes = self._catalogue.attributes(items)
            batch = Batch(take(views, rows), items, np.zeros_like(items), attributes)
            scores = self._bundle.model.predict(batch)
            figures[:, rows, columns] = scores.score, scores.p_click, scores.p_dislike
        return figures
