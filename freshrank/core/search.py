"""UniRec's best items for a query: exactly among few, and by a walk among many.

Among many, the most trending are all scored, since the prior gives them a long lead. An item
outside them can win only by its vector, which it earned by being clicked near items with like
vectors. So the walk follows co-clicks, from the user's own clicks and then from whatever best suits
the query. It reads the model's tables where they lie, and has no index that could go stale.
"""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from freshrank.columns import Array, Ragged
from freshrank.core.offer import Offer
from freshrank.jit import kernel, prefetch, routine, summing_routine
from freshrank.models.unirec.inputs import Histories, Prior
from freshrank.state import buckets, heaps
from freshrank.state.coclicks import NEIGHBOURS, prefetch_list
from freshrank.state.items import Items
from freshrank.state.keysets import place_of, places_for

if TYPE_CHECKING:
    from freshrank.models.unirec.model import UniRec

_AHEAD = 8  # vectors on their way from memory
_PER_CACHE_LINE = 16  # of a vector's elements


class Effort(NamedTuple):
    exact_up_to: int = 32_768  # live items
    trending: int = 4096  # items that are all scored
    steps: int = 128  # co-click lists that the walk reads


class _Head(NamedTuple):
    """The items that are scored for every query."""

    slots: Array
    log_priors: Array
    below_level: float  # any other item that the walk finds has a lower trend
    steps: int


class _Tables(NamedTuple):
    keys: Array
    vectors: Array
    trend_levels: Array  # 0 if the item is not on offer
    neighbours: Array


class Search:
    def __init__(self, model: "UniRec", items: Items, offer: Offer, effort: Effort) -> None:
        self._model = model
        self._items = items
        self._offer = offer
        self._effort = effort
        self._head = self._choose_head()
        self._revision = offer.revision

    def best(self, histories: Histories, excluded: Ragged, count: int) -> Array:
        """Each user's best `count` keys, without those `excluded` for them, padded with 0."""
        items, model = self._items, self._model
        if self._revision != self._offer.revision:
            self._head, self._revision = self._choose_head(), self._offer.revision
        if not len(histories.keys):
            return np.zeros((0, count), np.int64)
        queries = model.queries(histories).cpu().numpy()
        vectors, trend_levels = model.vectors.on_host(), self._offer.trends.leaves
        tables = _Tables(items.table.keys, vectors, trend_levels, items.neighbours.values)
        clicked = items.slots(histories.keys)
        return _search(tables, self._head, model.prior(), queries, clicked, excluded, count)

    def _choose_head(self) -> _Head:
        offer, effort = self._offer, self._effort
        exact = self._items.census()[0] <= effort.exact_up_to
        slots = np.flatnonzero(offer.live) if exact else offer.trends.top(effort.trending)
        levels = offer.trends.leaves[slots]
        log_priors = np.log(self._model.prior().chances(levels))
        return _Head(slots, log_priors, levels.min(initial=np.inf), 0 if exact else effort.steps)


class _Best(NamedTuple):
    """A heap of the best so far with their scores negated, so that the worst of them leads."""

    scores: Array
    keys: Array
    barred: Array  # a set


@kernel
def _search(
    tables: _Tables,
    head: _Head,
    prior: Prior,
    queries: Array,
    clicked: Array,
    excluded: Ragged,
    count: int,
) -> Array:
    found = np.zeros((len(queries), count), np.int64)
    reached = np.empty(NEIGHBOURS, np.int64)
    room = len(head.slots) + clicked.shape[1] + head.steps * NEIGHBOURS
    tastes, frontier = np.empty(room), np.empty(room, np.int64)
    for user in range(len(queries)):
        query, own = (
            queries[user],
            excluded.values[excluded.starts[user] : excluded.starts[user + 1]],
        )
        barred = np.zeros(places_for(len(own)), np.int64)
        for key in own:
            barred[place_of(barred, key)] = key
        best = _Best(np.full(count, np.inf), np.zeros(count, np.int64), barred)

        waiting = 0
        for i, slot in enumerate(head.slots):
            if i + _AHEAD < len(head.slots):
                _prefetch_vector(tables.vectors, head.slots[i + _AHEAD])
            taste = _dot(query, tables.vectors, slot)
            if taste + head.log_priors[i] > -best.scores[0]:
                _admit(best, tables.keys[slot], taste + head.log_priors[i])
            if head.steps:
                waiting = heaps.push(tastes, frontier, waiting, taste, slot)
        for slot in clicked[user]:
            if slot >= 0:
                waiting = heaps.push(tastes, frontier, waiting, np.inf, slot)

        seen = np.zeros(places_for(head.steps * NEIGHBOURS), np.int64)
        for _ in range(head.steps):
            if not waiting:
                break
            start = heaps.pop(tastes, frontier, waiting)
            waiting -= 1
            prefetch_list(tables.neighbours, frontier[0])
            for slot in reached[: _step(tables, start, head.below_level, seen, reached)]:
                taste = _dot(query, tables.vectors, slot)
                share = 2.0 ** (tables.trend_levels[slot] - prior.total_level)
                score = taste + math.log(prior.by_trend * share + prior.floor)
                if score > -best.scores[0]:
                    _admit(best, tables.keys[slot], score)
                waiting = heaps.push(tastes, frontier, waiting, taste, slot)

        for size in range(count, 0, -1):
            found[user, size - 1] = heaps.pop(best.scores, best.keys, size)
    return found


@routine
def _step(tables: _Tables, start: int, below_level: float, seen: Array, reached: Array) -> int:
    """Put the unscored neighbours' slots in `reached`, and return how many there are.

    Each pass asks for the memory that the next one reads.
    """
    unseen = 0
    for neighbour in tables.neighbours[start]:
        place = place_of(seen, neighbour.key)
        if neighbour.key and not seen[place]:
            seen[place] = reached[unseen] = neighbour.key
            buckets.prefetch_bucket(tables.keys, neighbour.key)
            unseen += 1
    for i in range(unseen):
        reached[i] = buckets.find(tables.keys, reached[i])
        prefetch(tables.trend_levels, reached[i])
    count = 0
    for slot in reached[:unseen]:
        if slot >= 0 and 0 < tables.trend_levels[slot] < below_level:
            _prefetch_vector(tables.vectors, slot)
            reached[count] = slot
            count += 1
    return count


@routine
def _admit(best: _Best, key: int, score: float) -> None:
    if not best.barred[place_of(best.barred, key)]:
        heaps.pop(best.scores, best.keys, len(best.keys))
        heaps.push(best.scores, best.keys, len(best.keys) - 1, -score, key)


@routine
def _prefetch_vector(vectors: Array, slot: int) -> None:
    for element in range(0, vectors.shape[1], _PER_CACHE_LINE):
        prefetch(vectors[slot], element)


@summing_routine
def _dot(query: Array, vectors: Array, slot: int) -> float:
    total = np.float32(0)
    for element in range(len(query)):
        total += query[element] * vectors[slot, element]
    return np.float64(total)
