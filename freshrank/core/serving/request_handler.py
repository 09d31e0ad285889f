"""Answers a question about one user from how they stand now. It changes nothing."""

import msgspec
import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import explanations
from freshrank.core.serving.scorer import Scorer
from freshrank.kernels.columns import Ragged, take
from freshrank.schema.events import BEGINNING, key_of, keys_of, tokens_of
from freshrank.schema.features import Batch, UserFeatures
from freshrank.schema.queries import (
    MAX_EXPLAINED,
    Answer,
    Dropped,
    Entry,
    Inspect,
    Moment,
    Question,
    Rank,
    Ranked,
    UserState,
)
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures


class RequestHandler:
    def __init__(self, bundle: ModelBundle, catalogue: Catalogue, scorer: Scorer) -> None:
        self._bundle = bundle
        self._catalogue = catalogue
        self._scorer = scorer

    def answer(
        self, question: Question, standing: ServingFeatures, *, explain: bool = False
    ) -> Answer:
        """`standing` has one row."""
        user = str(question.user)
        views, newest = standing.views, int(standing.as_of[0])
        as_of = None if newest == BEGINNING else newest
        # The rest of the excluded items are clicks, which may be ranked.
        blocked = set(standing.excluded.row(0)[: standing.blocked[0]].tolist())
        if isinstance(question, Inspect):
            return self._describe(user, views, as_of, len(blocked))

        views = views.with_history(self._bundle.settings.history)
        dropped: list[Dropped] = []
        if isinstance(question, Rank):
            if question.context is not None:
                views = views._replace(context=Ragged.of([tokens_of("context", question.context)]))
            names, dropped = self._screen(question, blocked)
            entries = self._order(views, names)
        else:
            (ranking,) = self._scorer.rank([user], standing)
            entries = msgspec.convert(ranking.items, list[Entry], from_attributes=True)
        if explain and entries:
            entries[:MAX_EXPLAINED] = self._explained(user, views, entries[:MAX_EXPLAINED])
        return Ranked(user, entries, self._bundle.version, as_of, dropped)

    def _screen(self, question: Rank, blocked: set[int]) -> tuple[list[str], list[Dropped]]:
        names, dropped = [], []
        for name in dict.fromkeys(map(str, question.items)):
            if (key := key_of(name)) in blocked:
                dropped.append(Dropped(name, "disliked"))
            elif key in self._catalogue.removed:
                dropped.append(Dropped(name, "removed"))
            else:
                names.append(name)
        return names, dropped

    def _order(self, views: UserFeatures, names: list[str]) -> list[Entry]:
        """Ties keep the caller's order, so an untrained model changes nothing."""
        if not names:
            return []
        scores = self._bundle.model.predict(self._batch(views, names))
        figures = np.column_stack([scores.score, scores.p_click, scores.p_dislike]).tolist()
        entries = (Entry(name, *own) for name, own in zip(names, figures, strict=True))
        return sorted(entries, key=lambda entry: -entry.score)

    def _explained(self, user: str, views: UserFeatures, entries: list[Entry]) -> list[Entry]:
        names = [entry.item for entry in entries]
        history = [self._scorer.names(keys[keys != 0]) for keys in views.history[0]]
        batch = self._batch(views, names)
        found = explanations.explain(self._bundle.model, batch, user, names, history)
        return [
            msgspec.structs.replace(entry, explanation=explanation)
            for entry, explanation in zip(entries, found, strict=True)
        ]

    def _batch(self, views: UserFeatures, names: list[str]) -> Batch:
        items, zeros = keys_of(names), np.zeros(len(names), np.int64)
        return Batch(take(views, zeros), items, zeros, self._catalogue.attributes(items))

    def _describe(
        self, user: str, views: UserFeatures, as_of: int | None, blocked: int
    ) -> UserState:
        names = self._scorer.names
        # These ages count back from `as_of`, and the view's from now.
        idle_s = 0 if as_of is None else (int(views.facts["ts"][0]) - as_of) / 1000
        ages_s = (views.ages_s[0].astype(float) - idle_s).clip(0).round(3).tolist()
        clicks, dislikes, unclicks = (
            list(map(Moment, names(keys[keys != 0]), own))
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
