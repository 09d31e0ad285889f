"""Answers a question about one user from how they stand now. It changes nothing."""

import msgspec
import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import explanations
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.scorer import Scorer
from freshrank.messages import ScoredItem
from freshrank.schema.events import BEGINNING, keys_of
from freshrank.schema.features import UserFeatures
from freshrank.schema.queries import (
    MAX_EXPLAINED,
    Answer,
    Dropped,
    Inspect,
    Question,
    Rank,
    Ranked,
    SequenceEntry,
    UserState,
)
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures


class RequestHandler:
    """Answers `/rank` and the questions about a user, over HTTP or from a `Learner`."""

    def __init__(self, bundle: ModelBundle, catalogue: Catalogue, scorer: Scorer) -> None:
        self._bundle = bundle
        self._catalogue = catalogue
        self._scorer = scorer

    def answer(
        self, question: Question, serving: ServingFeatures, *, explain: bool = False
    ) -> Answer:
        """`serving` has one row."""
        user = str(question.user)
        views, newest = serving.views, int(serving.as_of[0])
        as_of = None if newest == BEGINNING else newest
        # The rest of the excluded items are clicks, which may be ranked.
        blocked = set(serving.excluded.row(0)[: serving.blocked[0]].tolist())
        if isinstance(question, Inspect):
            return self._describe(user, views, as_of, len(blocked))

        request = ListRequest(context=question.context if isinstance(question, Rank) else None)
        dropped: list[Dropped] = []
        if isinstance(question, Rank):
            names, dropped = self._screen(question, blocked)
            entries = self._scorer.order_given(serving, names, request)
        else:
            entries = self._scorer.rank([user], serving)[0].items
        if explain and entries:
            first = entries[:MAX_EXPLAINED]
            entries[:MAX_EXPLAINED] = self._explained(user, serving, request, first)
        return Ranked(user, entries, self._bundle.version, as_of, dropped)

    def _screen(self, question: Rank, blocked: set[int]) -> tuple[list[str], list[Dropped]]:
        names, dropped, asked = [], [], list(dict.fromkeys(map(str, question.items)))
        keys = keys_of(asked)
        removed = self._catalogue.removed.rows(keys) >= 0
        for name, key, is_removed in zip(asked, keys.tolist(), removed.tolist(), strict=True):
            if key in blocked:
                dropped.append(Dropped(name, "disliked"))
            elif is_removed:
                dropped.append(Dropped(name, "removed"))
            else:
                names.append(name)
        return names, dropped

    def _explained(
        self, user: str, serving: ServingFeatures, request: ListRequest, entries: list[ScoredItem]
    ) -> list[ScoredItem]:
        names, bundle = [entry.item for entry in entries], self._bundle
        batch = self._scorer.batch(serving, np.zeros(len(names), np.int64), keys_of(names), request)
        history = [self._scorer.names(keys[keys != 0]) for keys in batch.views.history[0]]
        found = explanations.explain(
            bundle.model, bundle.settings.heads, batch, user, names, history
        )
        return [
            msgspec.structs.replace(entry, explanation=explanation)
            for entry, explanation in zip(entries, found, strict=True)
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
