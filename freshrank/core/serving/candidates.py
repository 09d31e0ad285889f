"""Where a list's candidates come from, and how the sources are blended."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import NamedTuple, Self

import numpy as np

from freshrank.config.candidates import SourceOptions, held_for
from freshrank.config.unirec import UniRecOptions
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.content_source import ByContent
from freshrank.core.serving.custom_sources import CustomSource
from freshrank.core.serving.eligibility import EligibleItems, ItemView
from freshrank.core.serving.prescored import Prescored
from freshrank.core.serving.retrieval import Coclicked, New, Query, Source, Trending
from freshrank.core.serving.search import Search
from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.users.sequences import ServingFeatures

_RANK_OFFSET = 20  # of reciprocal-rank fusion
_CUSTOM_WEIGHT = 0.005  # so that beyond its share, a source fills only what the others leave
_DEPTH = 2  # sources go this much deeper than the blend, where they may still agree

Found = dict[str, Array]  # by source: [users, depth] keys, the best first, padded with 0


class Blended(NamedTuple):
    """A source, and its part in the blend."""

    source: Source
    weight: float
    share: float = 0  # of the candidates, which is held for its first keys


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
        self._eligible = EligibleItems(items, catalogue)
        self._custom = {name: CustomSource(name, own) for name, own in (custom or {}).items()}
        self._catalogue = catalogue
        self._sources = self._of_ranker(bundle)
        if model:
            self._sources["unirec"] = Blended(Search(model, items, search or model.options), 1.0)
        self._sources["coclick"] = Blended(Coclicked(items), 0.1)  # UniRec's score has them too
        self._sources["content"] = Blended(ByContent(catalogue), 0.1, 0.1)
        self._sources["trending"] = Blended(Trending(items), 0.03)
        self._sources["new"] = Blended(New(items), 0.005, 0.1)  # since no click vouches for them
        for name, source in self._custom.items():
            self._sources[f"custom.{name}"] = Blended(source, _CUSTOM_WEIGHT, source.share)

    @property
    def eligible(self) -> EligibleItems:
        self._eligible.catch_up()
        return self._eligible

    @property
    def troubles(self) -> list[str]:
        """A sentence for each source that is failing."""
        return [trouble for source in self._custom.values() if (trouble := source.trouble)]

    def with_ranker(self, bundle: ModelBundle) -> Self:
        """The very same sources, but for the first pass, which is that of an arm's ranker."""
        other = copy(self)
        shared = {name: one for name, one in self._sources.items() if name != "prescored"}
        other._sources = self._of_ranker(bundle) | shared
        return other

    def catch_up(self, view: ItemView) -> None:
        for blended in self._sources.values():
            if catch_up := getattr(blended.source, "catch_up", None):
                catch_up(view)

    def sources(self, serving: ServingFeatures, count: int, users: Sequence[str] = ()) -> Found:
        """As `find`, under no rule."""
        everyone = [(self.eligible, np.arange(len(serving.views.facts)))]
        return self.find(Query(users, serving, self.eligible, everyone), count)

    def find(self, query: Query, count: int) -> Found:
        """What to blend `count` candidates from, without what each user must not be offered."""
        depth = _DEPTH * count
        return {
            name: _allowed(blended.source.keys(query, depth), query.excluded, depth)
            for name, blended in self._sources.items()
        }

    def blend(self, found: Found, count: int) -> Array:
        """[users, count] keys: those that are held for a source, after the best of the rest."""
        parts = [self._sources[name] for name in found]
        held = [max(held_for(one.share, count), int(one.share > 0 and count > 1)) for one in parts]
        weights = np.array([one.weight for one in parts])
        sources = np.concatenate([keys[:, None] for keys in found.values()], 1)
        return fuse(sources, weights, np.array(held), count)

    def _of_ranker(self, bundle: ModelBundle) -> dict[str, Blended]:
        if not (prescorer := bundle.model.prescorer):
            return {}
        return {"prescored": Blended(Prescored(prescorer, bundle, self._catalogue), 1.0, 0.5)}


@kernel
def _allowed(keys: Array, excluded: Ragged, count: int) -> Array:
    """For each user, the first distinct keys that are not excluded. All may share one row."""
    allowed = np.zeros((len(excluded.starts) - 1, count), np.int64)
    for user in range(len(allowed)):
        barred = excluded.values[excluded.starts[user] : excluded.starts[user + 1]]
        seen, size = np.zeros(cells_for(len(barred) + count), np.int64), 0
        for key in barred:
            seen[cell_of(seen, key)] = key
        for key in keys[user % len(keys)]:
            cell = cell_of(seen, key)
            if key and not seen[cell] and size < count:
                seen[cell] = allowed[user, size] = key
                size += 1
    return allowed


@kernel
def fuse(sources: Array, weights: Array, held: Array, count: int) -> Array:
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
