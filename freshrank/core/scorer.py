"""From a user's present state to their list: gather candidates, rank them, keep the best."""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Record, take
from freshrank.config import Settings
from freshrank.core import exploration
from freshrank.core.candidates import Candidates, Sources
from freshrank.core.knowledge import Knowledge
from freshrank.messages import Ranking, ScoredItem
from freshrank.models.base import Batch
from freshrank.state.catalogue import Catalogue
from freshrank.state.history import Present


class _Shortlist(NamedTuple):
    """What the ranker scores for one user: the candidates, then any draws from outside them."""

    keys: list[int]
    candidates: int
    draws: list[exploration.Draw]


class Scorer:
    def __init__(self, settings: Settings, knowledge: Knowledge, catalogue: Catalogue) -> None:
        self._settings = settings
        self._knowledge = knowledge
        self._catalogue = catalogue
        self._candidates = Candidates(knowledge, catalogue)

    @property
    def knows_items(self) -> bool:
        return self._candidates.exist

    def rank(self, users: Sequence[str], present: Present) -> list[Ranking]:
        facts = present.views.facts
        shortlists = [
            self._shortlist(sources, facts[row], present.excluded.row(row))
            for row, sources in enumerate(
                self._candidates.sources(present, self._settings.candidates)
            )
        ]
        sizes = [len(shortlist.keys) for shortlist in shortlists]
        items = np.fromiter(chain.from_iterable(one.keys for one in shortlists), np.int64)
        figures = np.zeros((0, 3))
        if len(items):
            batch = Batch(
                take(present.views, np.repeat(np.arange(len(users)), sizes)),
                items,
                np.zeros(len(items), np.int64),
                self._catalogue.attributes(items),
            )
            scores = self._knowledge.model.predict(batch)
            figures = np.column_stack([scores.score, scores.p_click, scores.p_dislike])
        return [
            Ranking(user, self._list(shortlist, own), self._knowledge.version, as_of)
            for user, shortlist, own, as_of in zip(
                users,
                shortlists,
                np.split(figures, np.cumsum(sizes, dtype=np.int64))[:-1],
                facts["ts"].tolist(),
                strict=True,
            )
        ]

    def _shortlist(self, sources: Sources, facts: Record, excluded: Array) -> _Shortlist:
        settings = self._settings
        keys = sources.blend(settings.candidates)
        if not settings.explore_share:
            return _Shortlist(keys, len(keys), [])
        # Seeded by the state, so that any worker makes the same list from it.
        seed = settings.seed, int(facts["user"]), int(facts["ts"]) % 2**64, self._knowledge.version
        draws = exploration.draw(
            [np.sort(keys), np.sort(sources.new), self._candidates.everything],
            min(settings.top_k, len(keys)),
            settings.explore_share,
            np.random.default_rng(seed),
        )
        removed = self._catalogue.removed
        draws = [draw for draw in draws if draw.key not in excluded and draw.key not in removed]
        outside = [draw.key for draw in draws if draw.key not in keys]
        return _Shortlist(keys + outside, len(keys), draws)

    def _list(self, shortlist: _Shortlist, figures: Array) -> list[ScoredItem]:
        order = np.argsort(-figures[: shortlist.candidates, 0], kind="stable")
        best: list[int] = order[: self._settings.top_k].tolist()
        rows = best.copy()
        propensities: dict[int, float] = {}
        for draw in shortlist.draws:
            # An item that the ranker chose has another way into the list, so its draw is void.
            if (row := shortlist.keys.index(draw.key)) not in best:
                rows.insert(draw.place, row)
                propensities[row] = draw.propensity
        del rows[len(best) :]

        keys = [shortlist.keys[row] for row in rows]
        names = self._knowledge.items.names(np.array(keys, np.int64))
        return [
            ScoredItem(
                name or self._catalogue.name(key) or "",
                score,
                p_click,
                p_dislike,
                explored=row in propensities,
                propensity=propensities.get(row),
            )
            for row, key, name, (score, p_click, p_dislike) in zip(
                rows, keys, names, figures[rows].tolist(), strict=True
            )
        ]
