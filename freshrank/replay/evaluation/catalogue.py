"""Contenders that choose from the catalogue, and so must score items that were not shown."""

import numpy as np

from freshrank.config import Settings
from freshrank.config.candidates import MANY_CANDIDATES
from freshrank.config.lists import CLICKED_FOR
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.replay.comparison.baselines import Popularity
from freshrank.replay.comparison.contenders import POPULARITY, ranker_alone
from freshrank.replay.evaluation.choices import Choices, tie_breaker, worth
from freshrank.replay.evaluation.design import Design
from freshrank.replay.evaluation.estimators import NOT_CHOSEN
from freshrank.replay.evaluation.slates import Slates
from freshrank.schema.examples import Examples, Step
from freshrank.schema.features import CLICKS, DISLIKES, Batch, UserFeatures, unexposed

_ROUNDS = 500  # in a log, unless that makes them too small or too large
_LEAST_SLATES, _MOST_PAIRS = 32, 1 << 15  # of a round
_RECENT_SHARE, _LEAST_RECENT = 0.1, 10_000  # of the rows; items in none of them may be gone


class CatalogueChooser:
    """An `Observer` that makes each contender's lists in rounds, as a worker does.

    A round's lists come from the weights as they were before it, and from each user's view as of
    their slate. Nothing in them depends on what that slate held. The candidates are the recent
    items with the best record so far.
    """

    def __init__(self, settings: Settings, design: Design, models: list[str]) -> None:
        self._settings, self._design, self._models = settings, design, models
        slates, heads = design.slates, len(settings.heads)
        self._count = max(settings.candidates or MANY_CANDIDATES, 2 * design.top)
        self._firsts = np.flatnonzero(slates.rank == 0)
        wanted = max(len(self._firsts) // _ROUNDS, _LEAST_SLATES)
        self._round = max(min(wanted, _MOST_PAIRS // self._count), 1)
        self._by_row = np.argsort(slates.row)
        self._showings = _Showings(slates)
        self._shortlist, self._listed_at = slates.item[:0], 0
        self._random = tie_breaker(settings.seed)
        size = len(slates.row)
        self.predicted, judged = np.zeros((size, heads)), np.zeros(size, bool)
        self.choices = {
            name: Choices(
                judged, np.full(size, NOT_CHOSEN), 0 * slates.item, np.zeros((size, heads))
            )
            for name in (*models, POPULARITY)
        }

    def begin(self, shell: Embedded) -> None:
        settings, self._catalogue = self._settings, shell.catalogue
        self._trainers = {
            name: Trainer(ranker_alone(settings, name), shell.catalogue, predicts_all=True)
            for name in self._models
        }
        self._popularity = Popularity(settings.heads, list(range(len(settings.heads))))

    def observe(self, examples: Examples, rows: Array) -> None:
        slates, shown = self._design.slates, np.flatnonzero(examples.steps["kind"] == Step.SHOWN)
        own = self._by_row.take(slates.row.searchsorted(rows, sorter=self._by_row), mode="clip")
        is_used = slates.row[own] == rows
        own, shown = own[is_used], shown[is_used]
        # A slate is seen from its earliest step, before any of it has left a trace.
        earliest = np.sort(np.unique(slates.slate[own], return_index=True)[1])
        firsts, steps, learned = (own - slates.rank[own])[earliest], shown[earliest], 0
        is_wanted = slates.place[firsts] < self._design.top
        firsts, steps = firsts[is_wanted], steps[is_wanted]
        for at in range(0, len(steps), self._round):
            self._learn(examples, learned, learned := int(steps[at]))
            views = take(examples.views, examples.steps["view_row"][steps[at : at + self._round]])
            self._choose(firsts[at : at + self._round], views)
        self._learn(examples, learned, len(examples.steps))

    def _learn(self, examples: Examples, start: int, stop: int) -> None:
        if start < stop:
            self._popularity.learn(part := examples.between(start, stop))
            for trainer in self._trainers.values():
                trainer.learn(part)

    def _candidates(self, now: int) -> Array:
        """Sorted keys, from the rows before that one."""
        slates, settings = self._design.slates, self._settings
        if now - self._listed_at >= len(slates.row) // _ROUNDS:
            recent = max(int(len(slates.row) * _RECENT_SHARE), _LEAST_RECENT)
            keys, self._listed_at = np.unique(slates.item[max(now - recent, 0) : now]), now
            record = worth(self._popularity.predict(keys), settings.objective, settings.heads)
            self._shortlist = np.sort(keys[np.argsort(-record, kind="stable")[: self._count]])
        return self._shortlist[self._catalogue.removed.rows(self._shortlist) < 0]

    def _choose(self, firsts: Array, views: UserFeatures) -> None:
        """Make the lists for the slates that begin at these rows."""
        slates, top, settings = self._design.slates, self._design.top, self._settings
        if not len(keys := self._candidates(int(firsts.min()))):
            return
        predicted, allowed = self._predict(firsts, views, keys)
        rewards = predicted[self._models[0]]
        owners = np.arange(len(firsts)).repeat(slates.size[firsts])
        rows = firsts[owners] + np.arange(len(owners)) - owners.searchsorted(owners)
        places = slates.place[rows]
        needed = np.minimum(slates.place[firsts + slates.size[firsts] - 1] + 1, top)
        columns = keys.searchsorted(slates.item[rows]).clip(max=len(keys) - 1)
        is_candidate = keys[columns] == slates.item[rows]
        self.predicted[rows] = rewards[owners, columns]
        for name, choices in self.choices.items():
            scores = worth(predicted[name], settings.objective, settings.heads)
            ties = self._random.random(allowed.shape)
            order = np.lexsort((ties, np.where(allowed, -scores, np.inf)))
            given = order.argsort()[owners, columns]
            choices.judged[rows] = (allowed.sum(1) >= needed)[owners]
            choices.place[rows] = np.where(
                is_candidate & (given < needed[owners]), given, NOT_CHOSEN
            )
            own = order[owners, places.clip(max=len(keys) - 1)]
            choices.item[rows], choices.expected[rows] = keys[own], rewards[owners, own]

    def _predict(
        self, firsts: Array, views: UserFeatures, keys: Array
    ) -> tuple[dict[str, Array], Array]:
        """Each contender's [slates, keys, heads], and which of [slates, keys] may be listed."""
        owners, items = np.arange(len(firsts)).repeat(len(keys)), np.tile(keys, len(firsts))
        exposure, shape = self._showings.before(firsts[owners], items), (len(firsts), len(keys), -1)
        clicked_s, disliked_s = (_ages_s(views, kind, keys) for kind in (CLICKS, DISLIKES))
        exposure["since_clicked_s"] = np.where(np.isinf(clicked_s), -1, clicked_s).ravel()
        tokens, no_features = self._catalogue.tokens(items), Ragged.blank(len(items))
        batch = Batch(take(views, owners), items, 0 * items, tokens, exposure, no_features)
        predicted = {
            name: trainer.bundle.model.predict(batch).predicted.reshape(shape)
            for name, trainer in self._trainers.items()
        }
        predicted[POPULARITY] = self._popularity.predict(keys)[None]
        if self._design.kind != "explored":
            return predicted, np.ones(shape[:2], bool)
        # freshrank never drew these, so the log could say nothing of them.
        span = self._settings.lists.clicked_for
        spent_s = (CLICKED_FOR if span is None else span).seconds
        return predicted, np.isinf(disliked_s) & (clicked_s >= spent_s)


def _ages_s(views: UserFeatures, sequence: int, keys: Array) -> Array:
    """[views, keys]: how long ago each item entered that sequence, or infinity."""
    history, found = views.history[:, sequence], np.full((len(views.facts), len(keys)), np.inf)
    columns = keys.searchsorted(history).clip(max=len(keys) - 1)
    users, at = np.nonzero(keys[columns] == history)
    np.minimum.at(found, (users, columns[users, at]), views.ages_s[users, sequence, at])
    return found


class _Showings:
    """Each user's past with each item. Examples have it only for the items that they show."""

    def __init__(self, slates: Slates) -> None:
        self._slates, self._items = slates, np.unique(slates.item)
        rows = np.arange(len(slates.row))
        self._pairs, numbers = np.unique(self._pair(rows, slates.item), return_inverse=True)
        self._sightings = np.sort(numbers * len(rows) + rows)

    def before(self, rows: Array, items: Array) -> Array:
        """[rows] EXPOSURE of `items`, for the user of each row and from the rows above it."""
        ts, pairs = self._slates.ts, self._pair(rows, items)
        numbers = self._pairs.searchsorted(pairs).clip(max=len(self._pairs) - 1)
        start, stop = (self._sightings.searchsorted(numbers * len(ts) + x) for x in (0, rows))
        exposure = unexposed(len(rows))
        exposure["shown"] = (stop - start) * (self._pairs[numbers] == pairs)
        since_s = (ts[rows] - ts[self._sightings[stop - 1] % len(ts)]) / 1000
        exposure["since_shown_s"] = np.where(exposure["shown"], since_s, -1)
        return exposure

    def _pair(self, rows: Array, items: Array) -> Array:
        pairs: Array = self._slates.user[rows] * len(self._items) + self._items.searchsorted(items)
        return pairs
