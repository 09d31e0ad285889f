"""Answers a question about one user from their record. It changes nothing."""

import msgspec
import numpy as np

from freshrank.columns import Ragged, take
from freshrank.config import Settings
from freshrank.core import explanations
from freshrank.core.knowledge import Knowledge
from freshrank.core.scorer import Scorer
from freshrank.events import BEGINNING, key_of, keys_of, tokens_of
from freshrank.models.base import Batch, Views
from freshrank.questions import (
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
from freshrank.state.catalogue import Catalogue
from freshrank.state.history import present
from freshrank.state.record import BLOCKED, heads_of


class Answers:
    def __init__(
        self, settings: Settings, knowledge: Knowledge, catalogue: Catalogue, scorer: Scorer
    ) -> None:
        self._history = settings.history
        self._knowledge = knowledge
        self._catalogue = catalogue
        self._scorer = scorer

    def answer(self, question: Question, record: Ragged, *, explain: bool = False) -> Answer:
        """`record` has one row, which is empty for a user who has never been seen."""
        user = str(question.user)
        standing = present(record, keys_of([user]), self._history)
        views, ts = standing.views, int(standing.views.facts["ts"][0])
        as_of = None if ts == BEGINNING else ts
        # The blocked items lead the excluded ones. The rest are clicks, which may be ranked.
        count = heads_of(record)["sizes"][0, BLOCKED] if len(record.values) else 0
        blocked = set(standing.excluded.row(0)[:count].tolist())
        if isinstance(question, Inspect):
            return self._describe(user, views, as_of, len(blocked))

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
        return Ranked(user, entries, self._knowledge.version, as_of, dropped)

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

    def _order(self, views: Views, names: list[str]) -> list[Entry]:
        """Ties keep the caller's order, so an untrained model changes nothing."""
        if not names:
            return []
        scores = self._knowledge.model.predict(self._batch(views, names))
        figures = np.column_stack([scores.score, scores.p_click, scores.p_dislike]).tolist()
        entries = (Entry(name, *own) for name, own in zip(names, figures, strict=True))
        return sorted(entries, key=lambda entry: -entry.score)

    def _explained(self, user: str, views: Views, entries: list[Entry]) -> list[Entry]:
        names = [entry.item for entry in entries]
        history = [self._scorer.names(keys[keys != 0]) for keys in views.history[0]]
        batch = self._batch(views, names)
        found = explanations.explain(self._knowledge.model, batch, user, names, history)
        return [
            msgspec.structs.replace(entry, explanation=explanation)
            for entry, explanation in zip(entries, found, strict=True)
        ]

    def _batch(self, views: Views, names: list[str]) -> Batch:
        items, zeros = keys_of(names), np.zeros(len(names), np.int64)
        return Batch(take(views, zeros), items, zeros, self._catalogue.attributes(items))

    def _describe(self, user: str, views: Views, as_of: int | None, blocked: int) -> UserState:
        names = self._scorer.names
        clicks, dislikes, unclicks = (
            list(map(Moment, names(keys[keys != 0]), ages_s.astype(float).round(3).tolist()))
            for keys, ages_s in zip(views.history[0], views.ages_s[0], strict=True)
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
