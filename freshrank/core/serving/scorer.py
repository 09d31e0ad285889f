"""From a user's present state to their list: gather candidates, rank them, keep the best."""

from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import exploration
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.objective import entries, score_of
from freshrank.kernels.columns import Array, length, take
from freshrank.messages import Ranking, ScoredItem
from freshrank.models.base import Scores
from freshrank.schema.events import keys_of
from freshrank.schema.features import Batch, UserFeatures
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures


class CandidateSet(NamedTuple):
    """The items that are to be scored for some users' lists."""

    views: UserFeatures
    keys: Array  # [users, candidates + top_k]: then what exploration drew for each position
    propensities: Array  # [users, top_k] of those draws
    as_of: Array  # [users] the time of each one's newest event


class Scorer:
    """Makes lists: it gathers each user's candidates, scores them and keeps the best."""

    def __init__(self, settings: Settings, bundle: ModelBundle, catalogue: Catalogue) -> None:
        self._settings = settings
        self._heads = settings.heads
        self._bundle = bundle
        self._catalogue = catalogue
        self._candidates = Candidates(bundle, catalogue, custom=settings.candidate_sources)

    @property
    def knows_items(self) -> bool:
        return len(self._candidates.eligible) > 0

    @property
    def stalls(self) -> list[str]:
        """A sentence for each source of candidates that is failing."""
        return self._candidates.troubles

    def catch_up(self) -> None:
        """Do now what the first list after a change to the model would have to."""
        self._candidates.catch_up()

    def rank(self, users: Sequence[str], serving: ServingFeatures) -> list[Ranking]:
        return self.order(users, self.gather(serving, users))

    def gather(self, serving: ServingFeatures, users: Sequence[str]) -> CandidateSet:
        """The first half of `rank`. Nothing may be learned or loaded before the second."""
        serving = serving._replace(views=serving.views.with_history(self._settings.history))
        count = self._settings.candidates
        sources = self._candidates.sources(serving, count, users)
        candidates = sources.blend(count)
        draws = exploration.draw(
            candidates,
            sources.new,
            self._candidates.eligible,
            serving.excluded,
            self._seeds(serving),
            self._settings.top_k,
            self._settings.explore_share,
        )
        keys = np.hstack([candidates, draws.keys])
        return CandidateSet(serving.views, keys, draws.propensities, serving.as_of)

    def order(self, users: Sequence[str], gathered: CandidateSet) -> list[Ranking]:
        """The second half of `rank`."""
        (views, keys, chances, newest), version = gathered, self._bundle.version
        count, positions = self._settings.candidates, self._settings.top_k
        scored = keys.nonzero()
        scores = self.predict(self.batch(views, scored[0], keys[scored]))
        # Padding gets NaN, which sorts last.
        score, score_row = np.full(keys.shape, np.nan), np.zeros(keys.shape, np.int64)
        score[scored], score_row[scored] = scores.score, np.arange(len(scores.score))
        best = np.argsort(-score[:, :count], kind="stable")[:, :positions].copy()
        columns = exploration.interleave(best, keys, count)

        filled = columns >= 0
        rows, columns = filled.nonzero()[0], columns[filled]
        listed = entries(
            self.names(keys[rows, columns]),
            take(scores, score_row[rows, columns]),
            self._heads,
            np.where(columns >= count, chances[filled], np.nan),
        )
        return [
            Ranking(user, list(islice(listed, size)), version, as_of)
            for user, size, as_of in zip(
                users, filled.sum(1).tolist(), newest.tolist(), strict=True
            )
        ]

    def order_given(self, views: UserFeatures, names: Sequence[str]) -> list[ScoredItem]:
        """For one user. Ties keep the caller's order, so an untrained model changes nothing."""
        scores = self.predict(self.batch(views, np.zeros(len(names), np.int64), keys_of(names)))
        listed = entries(names, scores, self._heads, np.full(len(names), np.nan))
        return sorted(listed, key=lambda entry: -entry.score)

    def batch(self, views: UserFeatures, users: Array, items: Array) -> Batch:
        """A row for each of `items`, with that row of `views` which `users` names."""
        attributes = self._catalogue.tokens(items)
        return Batch.of(take(views, users), items, np.zeros_like(items), attributes)

    def predict(self, batch: Batch) -> Scores:
        """The model's predictions, with the score of this process's objective."""
        if not length(batch):
            return Scores(np.zeros((0, len(self._heads))), np.zeros(0))
        scores = self._bundle.model.predict(batch)
        return scores._replace(score=score_of(scores, self._settings.objective, self._heads))

    def names(self, keys: Array) -> list[str | None]:
        """Every eligible item has one."""
        return self._candidates.eligible.names(keys)

    def _seeds(self, serving: ServingFeatures) -> Array:
        """The state and not the time, so that asking again rolls the same dice."""
        seeds = np.empty((len(serving.as_of), 4), np.int64)
        seeds[:, :2] = self._settings.seed, self._bundle.version
        seeds[:, 2], seeds[:, 3] = serving.views.facts["user"], serving.as_of
        return seeds
