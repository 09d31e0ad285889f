"""From a user's present state to their list: gather candidates, rank them, keep the best."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import islice, zip_longest

import numpy as np

from freshrank.columns import take
from freshrank.config import Settings
from freshrank.core.knowledge import Knowledge
from freshrank.messages import Ranking, ScoredItem
from freshrank.models.base import CLICKS, Batch
from freshrank.state.catalogue import Catalogue
from freshrank.state.history import Present

_POOL = 2000  # trending and new items held ready, so that exclusions rarely shorten a list
_RANK_OFFSET = 20  # of reciprocal-rank fusion
_NEW_WEIGHT = 0.5


class Scorer:
    def __init__(self, settings: Settings, knowledge: Knowledge, catalogue: Catalogue) -> None:
        self._settings = settings
        self._knowledge = knowledge
        self._catalogue = catalogue
        self._pools_version = -1
        self._trending: list[int] = []
        self._first_shown: list[int] = []

    @property
    def knows_items(self) -> bool:
        self._refresh_pools()
        return bool(self._first_shown or self._catalogue.newest(1))

    def rank(self, users: Sequence[str], present: Present) -> list[Ranking]:
        candidates = self._candidates(present)
        owner = np.repeat(np.arange(len(users)), [len(keys) for keys in candidates])
        items = np.array([key for keys in candidates for key in keys], np.int64)
        batch = Batch(
            take(present.views, owner),
            items,
            np.zeros(len(items), np.int64),
            self._catalogue.attributes(items),
        )
        scores = self._knowledge.model.predict(batch)
        figures = np.column_stack([scores.score, scores.p_click, scores.p_dislike])

        rankings, start = [], 0
        for user, keys, as_of in zip(users, candidates, present.views.facts["ts"], strict=True):
            own = scores.score[start : start + len(keys)]
            best = start + np.argsort(-own, kind="stable")[: self._settings.top_k]
            start += len(keys)
            names = self._knowledge.items.names(items[best])
            listed = [
                ScoredItem(name or self._catalogue.name(key) or "", *row)
                for name, key, row in zip(
                    names, items[best].tolist(), figures[best].tolist(), strict=True
                )
            ]
            rankings.append(Ranking(user, listed, self._knowledge.version, int(as_of)))
        return rankings

    def _candidates(self, present: Present) -> list[list[int]]:
        """Blend the sources by reciprocal rank, without what each user must not be offered."""
        self._refresh_pools()
        count, items = self._settings.candidates, self._knowledge.items
        neighbours = items.neighbours(present.views.history[:, CLICKS], 2 * count)
        neighbours[items.slots(neighbours) < 0] = 0  # evicted, and nameless with it
        listed_or_shown = zip_longest(self._catalogue.newest(_POOL), self._first_shown)
        new = list(dict.fromkeys(key for pair in listed_or_shown for key in pair if key))

        lists = []
        for row, own in enumerate(neighbours.tolist()):
            excluded = {0, *present.excluded.row(row).tolist()}
            fused: defaultdict[int, float] = defaultdict(float)
            for weight, source in ((1, own), (1, self._trending), (_NEW_WEIGHT, new)):
                for rank, key in enumerate(islice(self._allowed(source, excluded), count)):
                    fused[key] += weight / (_RANK_OFFSET + rank)
            lists.append(sorted(fused, key=fused.__getitem__, reverse=True)[:count])
        return lists

    def _allowed(self, keys: Iterable[int], excluded: set[int]) -> Iterable[int]:
        removed = self._catalogue.removed
        return (key for key in keys if key not in excluded and key not in removed)

    def _refresh_pools(self) -> None:
        if self._pools_version != self._knowledge.version:
            self._pools_version = self._knowledge.version
            self._trending = self._knowledge.items.trending(_POOL).tolist()
            self._first_shown = self._knowledge.items.newest(_POOL).tolist()
