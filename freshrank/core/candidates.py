"""Where a list's candidates come from, and how the sources are blended."""

from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property
from itertools import chain, islice, zip_longest
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from freshrank.columns import Array
from freshrank.core.knowledge import Knowledge
from freshrank.models.base import CLICKS
from freshrank.models.unirec.inputs import Histories
from freshrank.state.catalogue import Catalogue
from freshrank.state.history import Present

if TYPE_CHECKING:
    from freshrank.models.unirec.index import Index

_POOL = 2000  # trending and new items held ready, so that exclusions rarely shorten a list
_MAX_UNSHOWN = 100_000  # the newest listings, which exploration reaches though never shown
_RANK_OFFSET = 20  # of reciprocal-rank fusion
_WEIGHTS = (1.0, 0.35, 0.1, 0.02)  # in the order of Sources
_DEPTH = 2  # sources go this much deeper than the blend, where they may still agree
_NEW_PLACES = 10  # one candidate in this many is held for a new item, which no click vouches for


class Sources(NamedTuple):
    """One user's item keys from each source, the best first."""

    unirec: list[int]
    coclick: list[int]
    trending: list[int]
    new: list[int]  # the newest that nobody has clicked

    def blend(self, count: int) -> list[int]:
        """Fuse by reciprocal rank."""
        fused: defaultdict[int, float] = defaultdict(float)
        for weight, source in zip(_WEIGHTS, self, strict=True):
            for rank, key in enumerate(source, _RANK_OFFSET):
                fused[key] += weight / rank
        reserved = self.new[: -(-count // _NEW_PLACES)] if count > 1 else []
        ordered = sorted(fused, key=fused.__getitem__, reverse=True)
        others = (key for key in ordered if key not in reserved)
        return [*islice(others, count - len(reserved)), *reserved]


class _Pools:
    """What is the same for all users until the knowledge changes, each made when first needed."""

    def __init__(self, knowledge: Knowledge, catalogue: Catalogue) -> None:
        self.version = knowledge.version
        self._knowledge = knowledge
        self._catalogue = catalogue
        self._items = knowledge.items

    @cached_property
    def trending(self) -> list[int]:
        return self._offered(self._items.trending(_POOL + len(self.removed)))

    @cached_property
    def first_shown(self) -> list[int]:
        return self._offered(self._items.newest(_POOL + len(self.removed)))

    @cached_property
    def everything(self) -> Array:
        listed = np.array(self._catalogue.newest(_MAX_UNSHOWN), np.int64)
        unshown = listed[self._items.slots(listed) < 0]
        return np.sort(np.append(self._live[~np.isin(self._live, self.removed)], unshown))

    @cached_property
    def index(self) -> "Index | None":
        if self._knowledge.unirec is None:
            return None
        from freshrank.models.unirec.index import Index

        return Index(self._knowledge.unirec, self._items, self.removed)

    @cached_property
    def _live(self) -> Array:
        return self._items.keys(self._items.occupied())

    @cached_property
    def removed(self) -> Array:
        removed = self._catalogue.removed
        keys = filter(removed.__contains__, self._live.tolist()) if removed else ()
        return np.fromiter(keys, np.int64)

    def _offered(self, keys: Array) -> list[int]:
        offered: list[int] = keys[~np.isin(keys, self.removed)].tolist()
        return offered


class Candidates:
    def __init__(self, knowledge: Knowledge, catalogue: Catalogue) -> None:
        self._knowledge = knowledge
        self._catalogue = catalogue
        self._cached = _Pools(knowledge, catalogue)

    @property
    def exist(self) -> bool:
        return bool(self._catalogue.newest(1) or self._pools.first_shown)

    @property
    def everything(self) -> Array:
        """The sorted keys of all items that could be offered."""
        return self._pools.everything

    def sources(self, present: Present, count: int) -> list[Sources]:
        """What to blend `count` candidates from, without what each user must not be offered."""
        depth = _DEPTH * count
        pools, items, users = self._pools, self._knowledge.items, len(present.views.facts)
        spare = depth + int(present.excluded.sizes.max(initial=0))
        retrieved = np.zeros((users, 0), np.int64)
        if pools.index:
            retrieved = pools.index.search(Histories.of(present.views), present.excluded, depth)
        coclicked = items.neighbours(present.views.history[:, CLICKS], spare)
        coclicked[items.slots(coclicked) < 0] = 0  # evicted, and nameless with it
        new = self._new(spare)

        found = []
        for row in range(users):
            excluded = {0, *present.excluded.row(row).tolist()}
            sources = retrieved[row].tolist(), coclicked[row].tolist(), pools.trending, new
            found.append(Sources(*(self._allowed(keys, excluded, depth) for keys in sources)))
        return found

    def _new(self, count: int) -> list[int]:
        """The catalogue is read afresh, so that a listing counts before a model has heard of it."""
        items = self._knowledge.items
        pairs = zip_longest(self._catalogue.newest(count), self._pools.first_shown[:count])
        keys = np.fromiter(dict.fromkeys(filter(None, chain.from_iterable(pairs))), np.int64)
        unclicked = items.frequencies(items.slots(keys)) == 0
        listed_again = np.isin(keys, self._pools.removed)  # the other sources still lack these
        new: list[int] = keys[unclicked | listed_again].tolist()
        return new

    def _allowed(self, keys: Iterable[int], excluded: set[int], count: int) -> list[int]:
        removed = self._catalogue.removed
        return list(islice((k for k in keys if k not in excluded and k not in removed), count))

    @property
    def _pools(self) -> _Pools:
        if self._cached.version != self._knowledge.version:
            self._cached = _Pools(self._knowledge, self._catalogue)
        return self._cached
