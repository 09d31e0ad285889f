"""Where a list's candidates come from, and how the sources are blended."""

from typing import NamedTuple

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.eligibility import EligibleItems
from freshrank.core.serving.search import Search
from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.keysets import place_of, places_for
from freshrank.models.unirec.inputs import Histories
from freshrank.schema.features import CLICKS
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_RANK_OFFSET = 20  # of reciprocal-rank fusion
_WEIGHTS = (1.0, 0.35, 0.1, 0.02)  # in the order of Sources
_DEPTH = 2  # sources go this much deeper than the blend, where they may still agree
_NEW_PLACES = 10  # one candidate in this many is held for a new item, which no click vouches for


class Sources(NamedTuple):
    """For each user, a row of item keys from each source: the best first, padded with 0."""

    unirec: Array
    coclick: Array
    trending: Array
    new: Array  # the newest that nobody has clicked

    def blend(self, count: int) -> Array:
        """Fuse by reciprocal rank, into rows of the same kind."""
        reserved = -(-count // _NEW_PLACES) if count > 1 else 0
        return _fuse(np.stack(self, axis=1), count, reserved)


class Candidates:
    def __init__(
        self, bundle: ModelBundle, catalogue: Catalogue, search: UniRecOptions | None = None
    ) -> None:
        """`search` overrides the options by which UniRec searches."""
        items, model = bundle.items, bundle.unirec
        self._items = items
        self._catalogue = catalogue
        self._offer = EligibleItems(items, catalogue)
        self._search = model and Search(model, items, self._offer, search or model.options)

    @property
    def offer(self) -> EligibleItems:
        self._offer.catch_up()
        return self._offer

    def catch_up(self) -> None:
        self._offer.catch_up()
        if self._search:
            self._search.catch_up()

    def sources(self, present: ServingFeatures, count: int) -> Sources:
        """What to blend `count` candidates from, without what each user must not be offered."""
        items, offer, excluded, depth = self._items, self.offer, present.excluded, _DEPTH * count
        reach = depth + excluded.sizes  # so far down a source, exclusions leave `depth` keys
        deepest = int(reach.max(initial=0))
        if self._search:
            retrieved = self._search.best(Histories.of(present.views), excluded, depth)
        else:
            retrieved = np.zeros((len(reach), depth), np.int64)
        coclicked = items.coclicked(present.views.history[:, CLICKS], deepest)
        coclicked *= offer.live[items.slots(coclicked)]
        trending = items.table.keys[offer.trends.top(deepest)]
        return Sources(
            retrieved,
            _allowed(coclicked, reach, excluded, depth),
            _allowed(trending[None], reach, excluded, depth),
            _allowed(self._new(deepest)[None], 2 * reach, excluded, depth),
        )

    def _new(self, count: int) -> Array:
        """The last listed and the last first shown, in turns, with 0 for any that was clicked.

        A listing thus counts before a model has heard of it.
        """
        table, keys = self._items.table, np.zeros((count, 2), np.int64)
        listed, shown = self._catalogue.newest(count), self._offer.arrivals.top(count)
        slots = self._items.slots(listed)
        keys[: len(listed), 0] = listed * ((slots < 0) | ~table.clicked[slots])
        keys[: len(shown), 1] = table.keys[shown] * ~table.clicked[shown]
        return keys.ravel()


@kernel
def _allowed(keys: Array, reach: Array, excluded: Ragged, count: int) -> Array:
    """For each user, the first distinct keys within reach. All may share one row of `keys`."""
    allowed = np.zeros((len(reach), count), np.int64)
    for user in range(len(reach)):
        barred = excluded.values[excluded.starts[user] : excluded.starts[user + 1]]
        seen, size = np.zeros(places_for(len(barred) + count), np.int64), 0
        for key in barred:
            seen[place_of(seen, key)] = key
        for key in keys[user % len(keys), : reach[user]]:
            place = place_of(seen, key)
            if key and not seen[place] and size < count:
                seen[place] = allowed[user, size] = key
                size += 1
    return allowed


@kernel
def _fuse(sources: Array, count: int, reserved: int) -> Array:
    """The first `reserved` of the last source end each row. Ties go to the key met first."""
    users, kinds, depth = sources.shape
    fused, most = np.zeros((users, count), np.int64), kinds * depth
    seen, sums = np.zeros(places_for(most), np.int64), np.zeros(places_for(most))
    places, scores, order = np.empty(most, np.int64), np.empty(most), np.empty(most, np.int64)
    for user in range(users):
        size = 0
        for kind in range(kinds):
            for rank, key in enumerate(sources[user, kind]):
                if not key:
                    break
                place = place_of(seen, key)
                if not seen[place]:
                    seen[place], sums[place], places[size] = key, 0, place
                    size += 1
                sums[place] += _WEIGHTS[kind] / (_RANK_OFFSET + rank)

        new, held = sources[user, kinds - 1, :reserved], 0
        while held < len(new) and new[held]:
            sums[place_of(seen, new[held])] = 0
            held += 1
        for i in range(size):
            heaps.push(scores, order, i, sums[places[i]], i)
        others = min(count, size) - held
        for i in range(others):
            fused[user, i] = seen[places[heaps.pop(scores, order, size - i)]]
        for i in range(held):
            fused[user, others + i] = new[i]
        for i in range(size):
            seen[places[i]] = 0
    return fused
