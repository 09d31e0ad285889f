"""Answers a question about one user or item from how things stand now. It changes nothing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import cast

import msgspec
import numpy as np

from freshrank.config.lists import DEFAULT_SURFACE
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import attribution, explanations
from freshrank.core.serving.input_parts import stages_of
from freshrank.core.serving.list_request import Breach, ListRequest
from freshrank.core.serving.scorer import Scorer
from freshrank.core.serving.similarity import Similarity
from freshrank.kernels.columns import Array, Ragged, concat, take
from freshrank.messages import Entry, Explanation, Id, ScoredItem
from freshrank.schema.event_batches import features_of
from freshrank.schema.events import BEGINNING
from freshrank.schema.features import UserFeatures
from freshrank.schema.keys import key_of, keys_of
from freshrank.schema.queries import (
    MAX_EXPLAINED,
    AboutUser,
    Answer,
    Dropped,
    FindSimilar,
    Inspect,
    Rank,
    Ranked,
    Reason,
    Recommend,
    SequenceEntry,
    SimilarItem,
    SimilarItems,
    UserState,
)
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_CHOICE = 2  # the ranker picks from at most this many related items for each place
_CLOSE = 0.5  # of the nearest item's similarity; one below that is taken only to fill a place
_DEPTHS = 2, 32  # times the related items wanted: first as if the rules barred few, then many


class RequestHandler:
    """Answers the questions that come over HTTP or from a `Learner`."""

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue, scorer: Scorer) -> None:
        self._bundle = bundle
        self._scorer = scorer
        self._similarity = Similarity(bundle, catalogue)

    def answer(
        self, question: AboutUser, serving: ServingFeatures, *, explain: bool = False
    ) -> Answer:
        """`serving` has one row."""
        user, newest = str(question.user), int(serving.as_of[0])
        as_of = None if newest == BEGINNING else newest
        if isinstance(question, Inspect):
            return self._describe(user, serving.views, as_of, len(serving.excluded.row(0)))

        request = ListRequest(_surface_of(question), context=question.context)
        if isinstance(question, Recommend):
            exclude = list(map(str, question.exclude or ()))
            request = replace(request, k=question.k, where=question.where, exclude=exclude)
        if self._scorer.is_external:
            self._scorer.check(request)  # a bad request is refused in every arm
            return Ranked(user, [], self._bundle.version, as_of, external=True)

        given: dict[str, Entry] = {}
        dropped: list[Dropped] = []
        if isinstance(question, Rank):
            for entry in question.items:
                given.setdefault(str(entry), entry)
            entries, dropped = self._rank(given, serving, request)
        else:
            entries = self._recommend(question, serving, request)
        if explain and (first := entries[:MAX_EXPLAINED]):
            request = ListRequest(request.surface, context=request.context)
            features = features_of([given.get(one.item, one.item) for one in first])
            entries[:MAX_EXPLAINED] = self._explained(user, serving, request, first, features)
        return Ranked(user, entries, self._bundle.version, as_of, dropped)

    def similar(self, question: FindSimilar, now_ms: int) -> SimilarItems:
        request = ListRequest(_surface_of(question), where=question.where)
        keys, scores = self._related(
            question.item, self._scorer.nobody(now_ms), request, question.k
        )
        found = list(map(SimilarItem, self._names(keys), scores.tolist()))
        return SimilarItems(str(question.item), found, self._bundle.version)

    def _rank(
        self, given: dict[str, Entry], serving: ServingFeatures, request: ListRequest
    ) -> tuple[list[ScoredItem], list[Dropped]]:
        """The rules come after the order, so that `max_per` keeps the best."""
        features = features_of(list(given.values()))
        entries = self._scorer.order_given(serving, list(given), request, features)
        names = [entry.item for entry in entries]
        breaches = self._scorer.breaches(serving, _one_list(keys_of(names)), request, given=True)
        broken = dict(zip(names, breaches.tolist(), strict=True))
        dropped = [
            Dropped(name, cast(Reason, Breach(broken[name]).name.lower()))
            for name in given
            if broken[name]
        ]
        return list(compress(entries, breaches == Breach.NONE)), dropped

    def _recommend(
        self, question: Recommend, serving: ServingFeatures, request: ListRequest
    ) -> list[ScoredItem]:
        user = str(question.user)
        if question.anchor is None:
            return self._scorer.rank([user], serving, request)[0].items

        # Likeness chooses the candidates, since the ranker knows nothing of the anchor.
        self._scorer.check(request)
        k = question.k or self._scorer.surfaces[request.surface].top_k
        keys, scores = self._related(question.anchor, serving, request, _CHOICE * k)
        close = int(np.count_nonzero(scores >= _CLOSE * scores.max(initial=0)))
        names = self._names(keys[scores > 0][: max(k, close)])
        entries = self._scorer.order_given(serving, names, request)[:k]
        if len(entries) < k:
            exclude = [*request.exclude, str(question.anchor)]
            rest = replace(request, k=k - len(entries), exclude=exclude, earlier=names)
            entries += self._scorer.rank([user], serving, rest)[0].items
        return entries

    def _related(
        self, item: Id, serving: ServingFeatures, request: ListRequest, count: int
    ) -> tuple[Array, Array]:
        """Up to `count` keys that keep the rules together, the nearest first, and how near."""
        key, view = key_of(str(item)), self._scorer.view(serving, request)
        for depth in _DEPTHS:
            reach = min(depth * count + len(request.exclude), len(view))
            keys, scores = self._similarity.nearest(key, view, reach)
            breaches = self._scorer.breaches(serving, _one_list(keys[:reach]), request)
            kept = np.flatnonzero(breaches == Breach.NONE)[:count]
            if len(kept) == count or len(keys) < reach:
                break
        return keys[kept], scores[kept]

    def _names(self, keys: Array) -> list[str]:
        return list(map(str, self._scorer.names(keys)))

    def _explained(
        self,
        user: str,
        serving: ServingFeatures,
        request: ListRequest,
        entries: Sequence[ScoredItem],
        features: Ragged,
    ) -> list[ScoredItem]:
        scorer, settings, count = self._scorer, self._bundle.settings, len(entries)
        names = [entry.item for entry in entries]
        typical = attribution.typical_items(scorer.view(serving, request))
        keys = np.append(keys_of(names), typical if len(typical) else keys_of(names))
        features = concat([features, Ragged.blank(len(keys) - count)])
        batch = scorer.batch(serving, np.zeros_like(keys), keys, request, features)

        predict = partial(scorer.predict, request=request)
        objective = scorer.surfaces[request.surface].objective
        scoring = attribution.Scoring(predict, settings.heads, objective, settings.dislike_weight)
        stranger = scorer.nobody(int(serving.views.facts["ts"][0])).views.facts
        level, reasons = attribution.attribute(scoring, batch, count, stages_of(batch, stranger))

        history = [scorer.names(keys[keys != 0]) for keys in batch.views.history[0]]
        own = take(batch, np.arange(count))
        found = explanations.details(self._bundle.model, settings.heads, own, user, names, history)
        return [
            msgspec.structs.replace(entry, explanation=Explanation(level, parts, *details))
            for entry, parts, details in zip(entries, reasons, found, strict=True)
        ]

    def _describe(
        self, user: str, views: UserFeatures, as_of: int | None, blocked: int
    ) -> UserState:
        names = self._scorer.names
        # These ages count back from `as_of`, and the view's from now.
        idle_s = 0 if as_of is None else (int(views.facts["ts"][0]) - as_of) / 1000
        ages_s = (views.ages_s[0].astype(float) - idle_s).clip(0).round(3).tolist()
        clicks, dislikes, unclicks = (
            list(map(SequenceEntry, names(keys[keys != 0]), own))
            for keys, own in zip(views.history[0], ages_s, strict=True)
        )
        variance = float(views.facts["variance"][0])
        return UserState(
            user,
            as_of,
            clicks,
            dislikes,
            unclicks,
            variance if variance >= 0 else None,
            "uniform" if views.facts["uniform"][0] else "non_uniform",
            blocked,
        )


def _surface_of(question: Rank | Recommend | FindSimilar) -> str:
    return DEFAULT_SURFACE if question.surface is None else question.surface


def _one_list(keys: Array) -> Ragged:
    return Ragged(np.array([0, len(keys)]), keys)
