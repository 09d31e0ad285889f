"""From a user's present state to their list: gather candidates, rank them, keep the best."""

from collections.abc import Mapping, Sequence
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.config.candidates import FEW_CANDIDATES, MANY_CANDIDATES
from freshrank.config.lists import Surface
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import exploration
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.list_request import DEFAULT, ListRequest
from freshrank.core.serving.objective import entries, score_of
from freshrank.core.serving.optimism import order_hopefully
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.ruled_view import ItemViews
from freshrank.core.serving.surface_rules import SurfaceRules
from freshrank.core.serving.surfaces import Surfaces
from freshrank.core.serving.varied_lists import narrow, widen
from freshrank.kernels.columns import Array, Ragged, length, take
from freshrank.messages import Ranking, ScoredItem
from freshrank.models.base import Scores
from freshrank.schema.declared import UNDECLARED
from freshrank.schema.features import Batch
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.exposure import exposure_of
from freshrank.state.users.sequences import ServingFeatures, serving_features

_FORESEEN = "wide-deep", "dfn"  # the rankers that stay close to their first pass


class CandidateSet(NamedTuple):
    """The items that are to be scored for some users' lists."""

    serving: ServingFeatures  # as on this surface, with all that is excluded for each
    keys: Array  # [users, candidates + k]: then what exploration drew for each position
    propensities: Array  # [users, k] of those draws


class Scorer:
    """Makes lists: it gathers each user's candidates, scores them and keeps the best.

    A request with a bad `where` or an unknown surface raises a `RuleError`.
    """

    is_external = False

    def __init__(
        self,
        settings: Settings,
        bundle: ModelBundle,
        catalogue: Catalogue,
        control: "Scorer | None" = None,
    ) -> None:
        """An arm's scorer shares all with the `control`'s that depends on no ranker."""
        self.arm: str | None = None  # what its lists name
        self._settings = settings
        self._heads = settings.heads
        self._bundle = bundle
        self._catalogue = catalogue
        self._candidates: Candidates
        self._item_views: ItemViews
        if control:
            self._candidates = control._candidates.with_ranker(bundle)
            self._item_views = control._item_views
        else:
            self._candidates = Candidates(bundle, catalogue, custom=settings.candidate_sources)
            self._item_views = ItemViews(bundle.items, catalogue, self._candidates.eligible)
        self._surfaces = Surfaces(settings, bundle, catalogue, self._item_views)

    @property
    def surfaces(self) -> Mapping[str, Surface]:
        return self._surfaces.by_name

    @property
    def knows_items(self) -> bool:
        return len(self._candidates.eligible) > 0

    @property
    def stalls(self) -> list[str]:
        """A sentence for each source of candidates that is failing, and each rule that is."""
        return self._candidates.troubles + self._surfaces.troubles

    def catch_up(self) -> None:
        """Do now what the first list after a change to the model would have to."""
        eligible = self._candidates.eligible
        self._surfaces.catch_up()
        self._candidates.catch_up(eligible)

    def drop_pools(self) -> None:
        """Of every arm's first pass, since arms share the item views that keep them."""
        self._item_views.drop_rough()

    def check(self, request: ListRequest) -> None:
        self._surfaces.rules(request)

    def nobody(self, now_ms: int) -> ServingFeatures:
        """One user with no id, no attributes and no past."""
        nobody = np.zeros(1, np.int64)
        return serving_features(Ragged.blank(1), nobody, self._settings.history, now_ms)

    def default_list(self, now_ms: int, request: ListRequest = DEFAULT) -> Ranking:
        """The list for anyone who has none. It explores nothing, since everyone would see that."""
        (made,) = self.rank([""], self.nobody(now_ms), request)
        return Ranking("", made.items, made.model_version, 0, self.arm)

    def rank(
        self, users: Sequence[str], serving: ServingFeatures, request: ListRequest = DEFAULT
    ) -> list[Ranking]:
        return self.order(users, self.gather(serving, users, request), request) if users else []

    def gather(
        self, serving: ServingFeatures, users: Sequence[str], request: ListRequest = DEFAULT
    ) -> CandidateSet:
        """The first half of `rank`. Nothing may be learned or loaded before the second."""
        rules, eligible = self._surfaces.rules(request), self._candidates.eligible
        serving = serving._replace(
            views=rules.features(serving.views), excluded=rules.excluded(serving)
        )
        groups = rules.groups(serving.views, eligible)
        query = Query(users, serving, eligible, groups, rules.is_personal)
        self._surfaces.note(request, query)
        count = self._count(rules)
        found = self._candidates.find(query, count)
        candidates = self._candidates.blend(found, count)
        if rules.variety:
            spare = cache(partial(self._candidates.blend, found, count * 2 * len(found)))
            widen(candidates, spare, query, rules)
        draws = exploration.draw(
            candidates,
            found["new"],
            query,
            self._seeds(serving),
            rules.k,
            self._settings.explore_share * self._explores(users, rules),
            rules.variety,
        )
        return CandidateSet(serving, np.hstack([candidates, draws.keys]), draws.propensities)

    def order(
        self, users: Sequence[str], gathered: CandidateSet, request: ListRequest = DEFAULT
    ) -> list[Ranking]:
        """The second half of `rank`."""
        (serving, keys, chances), rules = gathered, self._surfaces.rules(request)
        count, scored = keys.shape[1] - rules.k, keys.nonzero()
        batch, score_row = self._rows(serving, scored[0], keys[scored]), np.full(keys.shape, -1)
        scores, score_row[scored] = self.predict(batch, request), np.arange(len(batch.item))
        optimism = self._settings.optimism * self._explores(users, rules)
        ranked = self._ranked(score_row[:, :count].copy(), batch, scores, optimism, rules.k)
        if rules.variety:
            keys = keys.copy()
            if narrow(ranked, keys, serving, rules, self._candidates.eligible):
                return self.order(users, gathered._replace(keys=keys), request)
        columns = exploration.interleave(ranked[:, : rules.k].copy(), keys, count)

        filled = columns >= 0
        rows, columns = filled.nonzero()[0], columns[filled]
        listed = entries(
            self.names(keys[rows, columns]),
            take(scores, score_row[rows, columns]),
            self._heads,
            np.where(columns >= count, chances[filled], np.nan),
        )
        sizes = zip(users, filled.sum(1).tolist(), serving.as_of.tolist(), strict=True)
        return [
            Ranking(user, list(islice(listed, size)), self._bundle.version, as_of, self.arm)
            for user, size, as_of in sizes
        ]

    def order_given(
        self,
        serving: ServingFeatures,
        names: Sequence[str],
        request: ListRequest = DEFAULT,
        features: Ragged | None = None,
    ) -> list[ScoredItem]:
        """For one user. Ties keep the caller's order, so an untrained model changes nothing."""
        rows = np.zeros(len(names), np.int64)
        scores = self.predict(self.batch(serving, rows, keys_of(names), request, features), request)
        listed = entries(names, scores, self._heads, np.full(len(names), np.nan))
        return sorted(listed, key=lambda entry: -entry.score)

    def breaches(
        self,
        serving: ServingFeatures,
        lists: Ragged,
        request: ListRequest = DEFAULT,
        *,
        given: bool = False,
    ) -> Array:
        """The `Breach` of each key, as int8, in lists that have a row for each user.

        Lists are `given` if the caller chose their items. Those keep clicked items, unless the
        surface sets `clicked_for`.
        """
        return self._surfaces.rules(request).breaches(serving, lists, given=given)

    def expiries(self, keys: Array, request: ListRequest = DEFAULT) -> Array:
        """The epoch millisecond from which each item is past `max_age`, or NEVER."""
        return self._surfaces.rules(request).expiries(keys)

    def view(self, serving: ServingFeatures, request: ListRequest = DEFAULT) -> ItemView:
        """The items that pass `where` and `max_age` for one user, until anything next changes."""
        return self._surfaces.rules(request).groups(serving.views, self._candidates.eligible)[0][0]

    def batch(
        self,
        serving: ServingFeatures,
        users: Array,
        items: Array,
        request: ListRequest = DEFAULT,
        features: Ragged | None = None,
    ) -> Batch:
        """A row for each of `items`, for that row of `serving` which `users` names."""
        serving = serving._replace(views=self._surfaces.rules(request).features(serving.views))
        batch = self._rows(serving, users, items)
        return batch if features is None else batch._replace(features=features)

    def predict(self, batch: Batch, request: ListRequest = DEFAULT) -> Scores:
        """The model's predictions, with the score of the surface's objective."""
        if not length(batch):
            return Scores(np.zeros((0, len(self._heads))), np.zeros(0))
        scores = self._bundle.model.predict(batch)
        objective = self._surfaces.named(request.surface).objective
        return scores._replace(score=score_of(scores, objective, self._heads))

    def names(self, keys: Array) -> list[str | None]:
        """Every eligible item has one."""
        return self._candidates.eligible.names(keys)

    def _count(self, rules: SurfaceRules) -> int:
        """Of candidates. Few will do if the sources aim at the very score that orders the list."""
        settings, k = self._settings, rules.k
        count = settings.candidates or max(MANY_CANDIDATES, settings.top_k)
        count = count if k <= settings.top_k else max(count, 2 * k)
        is_foreseen = (
            self._bundle.settings.model in _FORESEEN
            and self._catalogue.declared == UNDECLARED
            and not (rules.surface.objective or rules.variety or settings.candidate_sources)
        )
        if is_foreseen and not settings.candidates:
            return min(count, max(FEW_CANDIDATES, k + k // 2))
        return count

    def _rows(self, serving: ServingFeatures, users: Array, items: Array) -> Batch:
        views, attributes = take(serving.views, users), self._catalogue.tokens(items)
        exposure, no_features = exposure_of(serving.seen, users, items), Ragged.blank(len(items))
        return Batch(views, items, np.zeros_like(items), attributes, exposure, no_features)

    def _ranked(self, rows: Array, batch: Batch, scores: Scores, optimism: float, k: int) -> Array:
        """The order of each user's candidates, whose `rows` are -1 for none."""
        if not optimism or not (prescorer := self._bundle.model.prescorer):
            return np.argsort(
                -np.append(scores.score, np.nan)[rows], kind="stable"
            )  # NaN goes last
        hopes, of_liking = prescorer.deviations(batch.item), prescorer.liking_deviation
        hopes *= optimism
        return order_hopefully(rows, scores, hopes, batch.attributes, optimism * of_liking, k)

    def _explores(self, users: Sequence[str], rules: SurfaceRules) -> bool:
        return self._settings.explore_share > 0 and all(users) and not len(rules.earlier)

    def _seeds(self, serving: ServingFeatures) -> Array:
        """The state and not the time, so that asking again rolls the same dice."""
        seeds = np.empty((len(serving.as_of), 4), np.int64)
        seeds[:, :2] = self._settings.seed, self._bundle.version
        seeds[:, 2], seeds[:, 3] = serving.views.facts["user"], serving.as_of
        return seeds
