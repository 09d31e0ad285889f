"""Where a list's candidates come from, and how the sources are blended."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from freshrank.config.candidates import SourceOptions, held_for
from freshrank.config.unirec import UniRecOptions
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.custom_sources import CustomSource
from freshrank.core.serving.eligibility import EligibleItems
from freshrank.core.serving.search import Search
from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.models.unirec.inputs import Histories
from freshrank.schema.features import CLICKS
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_RANK_OFFSET = 20  # of reciprocal-rank fusion
_WEIGHTS = (1.0, 0.35, 0.1, 0.02)  # in the order of Sources
_CUSTOM_WEIGHT = 0.02  # so that beyond its share, a source fills only what the others leave
_DEPTH = 2  # sources go this much deeper than the blend, where they may still agree
_NEW_EVERY = 10  # one candidate in this many is held for a new item, which no click vouches for


class Sources(NamedTuple):
    """What each source offers some users: [users, depth] keys, the best first, padded with 0."""

    unirec: Array
    coclick: Array
    trending: Array
    new: Array  # the newest that nobody has clicked
    custom: tuple[tuple[Array, float], ...] = ()  # each with its share

    def blend(self, count: int) -> Array:
        """[users, count] keys: those that are held for a source, after the best of the rest."""
        keys = self.unirec, self.coclick, self.trending, self.new, *(one for one, _ in self.custom)
        weights = [*_WEIGHTS, *(_CUSTOM_WEIGHT for _ in self.custom)]
        for_new = -(-count // _NEW_EVERY) if count > 1 else 0
        held = [0, 0, 0, for_new, *(held_for(share, count) for _, share in self.custom)]
        return _fuse(np.stack(keys, axis=1), np.array(weights), np.array(held), count)


class Candidates:
    """Gathers users' candidates from the built-in sources and a team's own."""

    def __init__(
        self,
        bundle: ModelBundle,
        catalogue: Catalogue,
        search: UniRecOptions | None = None,
        custom: Mapping[str, SourceOptions] | None = None,
    ) -> None:
        """`search` overrides the options by which UniRec searches."""
        items, model = bundle.items, bundle.unirec
        self._items = items
        self._catalogue = catalogue
        self._eligible = EligibleItems(items, catalogue)
        self._search = model and Search(model, items, self._eligible, search or model.options)
        self._custom = [CustomSource(name, options) for name, options in (custom or {}).items()]

    @property
    def eligible(self) -> EligibleItems:
        self._eligible.catch_up()
        return self._eligible

    @property
    def troubles(self) -> list[str]:
        """A sentence for each source that is failing."""
        return [trouble for source in self._custom if (trouble := source.trouble)]

    def catch_up(self) -> None:
        self._eligible.catch_up()
        if self._search:
            self._search.catch_up()

    def sources(self, serving: ServingFeatures, count: int, users: Sequence[str] = ()) -> Sources:
        """What to blend `count` candidates from, without what each user must not be offered.

        Only a team's own sources need the `users`' ids.
        """
        items, eligible = self._items, self.eligible
        excluded, depth = serving.excluded, _DEPTH * count
        reach = depth + excluded.sizes  # so far down a source, exclusions leave `depth` keys
        deepest = int(reach.max(initial=0))
        if self._search:
            retrieved = self._search.best(Histories.of(serving.views), excluded, depth)
        else:
            retrieved = np.zeros((len(reach), depth), np.int64)
        coclicked = items.coclicked(serving.views.history[:, CLICKS], deepest)
        coclicked *= eligible.live[items.slots(coclicked)]
        trending = items.table.keys[eligible.trends.top(deepest)]
        custom = [(one.keys(users, serving, eligible, count), one.share) for one in self._custom]
        return Sources(
            retrieved,
            _allowed(coclicked, reach, excluded, depth),
            _allowed(trending[None], reach, excluded, depth),
            _allowed(self._new(deepest)[None], 2 * reach, excluded, depth),
            tuple((_allowed(keys, reach, excluded, depth), share) for keys, share in custom),
        )

    def _new(self, count: int) -> Array:
        """The last listed and the last first shown, in turns, with 0 for any that was clicked.

        A listing thus counts before a model has heard of it.
        """
        table, keys = self._items.table, np.zeros((count, 2), np.int64)
        listed, shown = self._catalogue.newest(count), self._eligible.arrivals.top(count)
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
        seen, size = np.zeros(cells_for(len(barred) + count), np.int64), 0
        for key in barred:
            seen[cell_of(seen, key)] = key
        for key in keys[user % len(keys), : reach[user]]:
            cell = cell_of(seen, key)
            if key and not seen[cell] and size < count:
                seen[cell] = allowed[user, size] = key
                size += 1
    return allowed


@kernel
def _fuse(sources: Array, weights: Array, held: Array, count: int) -> Array:
    """Reciprocal-rank fusion of [users, sources, depth] keys. Ties go to the key met first.

    Each source's first `held` keys end the row. If not all fit, the last sources' do.
    """
    users, kinds, depth = sources.shape
    fused, most = np.zeros((users, count), np.int64), kinds * depth
    seen, sums = np.zeros(cells_for(most), np.int64), np.zeros(cells_for(most))
    cells, scores, order = np.empty(most, np.int64), np.empty(most), np.empty(most, np.int64)
    kept = np.empty(count, np.int64)
    for user in range(users):
        size = holding = 0
        for kind in range(kinds):
            for rank in range(depth):
                key = sources[user, kind, rank]
                if not key:
                    break
                cell = cell_of(seen, key)
                if not seen[cell]:
                    seen[cell], sums[cell], cells[size] = key, 0, cell
                    size += 1
                sums[cell] += weights[kind] / (_RANK_OFFSET + rank)

        for kind in range(kinds - 1, -1, -1):
            for rank in range(min(held[kind], depth)):
                key = sources[user, kind, rank]
                cell = cell_of(seen, key)
                if key and sums[cell] and holding < count:
                    sums[cell], kept[holding] = 0, key
                    holding += 1
        for i in range(size):
            heaps.push(scores, order, i, sums[cells[i]], i)
        others = min(count, size) - holding
        for i in range(others):
            fused[user, i] = seen[cells[heaps.pop(scores, order, size - i)]]
        for i in range(holding):
            fused[user, others + i] = kept[i]
        for i in range(size):
            seen[cells[i]] = 0
    return fused
