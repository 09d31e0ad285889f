"""UniRec's best items for a query: exactly among few, and by a walk among many.

An item scores log(prior · e^taste + strength · e^(taste/2)). Its taste is query·vector, and its
strength is that of its co-clicks with the user's history, which know a pair from one sighting.

Among many, the most trending are all scored, since the prior gives them a long lead. An item
outside them can win only by its vector, which it earned by being clicked near items with like
vectors. So the walk follows co-clicks, from the user's own clicks and then from whatever best suits
the query. It reads the model's tables where they lie, and has no index that could go stale.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.core.serving.eligibility import ItemView
from freshrank.core.serving.retrieval import LINKED, Linked, Query
from freshrank.kernels import heaps
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.jit import loop, prefetch, routine, spliced, summing_routine
from freshrank.kernels.keysets import cell_of, cells_for
from freshrank.kernels.selection import floor_of_best
from freshrank.models.unirec.inputs import Histories, Prior
from freshrank.state.items import buckets
from freshrank.state.items.coclicks import NEIGHBOURS, prefetch_list
from freshrank.state.items.stats import Items

if TYPE_CHECKING:
    from freshrank.models.unirec.model import UniRec

_AHEAD = 8  # vectors on their way from memory
_PER_CACHE_LINE = 16  # of a vector's elements
_TOGETHER = 8  # users, for whom each vector of the head is read once


class _Head(NamedTuple):
    """The items that are scored for every query."""

    slots: Array
    log_priors: Array
    below_level: float  # any other item that the walk finds has a lower trend
    steps: int


class _Tables(NamedTuple):
    keys: Array
    vectors: Array
    trend_levels: Array
    live: Array  # whether the view holds the item
    neighbours: Array
    places: Array  # each slot's, in `neighbours`


class Search:
    """Finds the items of each user's view that score highest for their query."""

    def __init__(self, model: "UniRec", items: Items, options: UniRecOptions) -> None:
        self._model = model
        self._items = items
        self._options = options

    def keys(self, query: Query, count: int) -> Array:
        """Each user's best `count` keys, without those excluded for them, padded with 0."""
        items, model, histories = self._items, self._model, Histories.of(query.views)
        queries, (clicked, slots, strengths) = model.queries(histories), query.linked
        most = LINKED if (weight := self._options.coclick_weight) else 0  # others have strength 0
        excluded = Ragged(query.excluded.starts, items.slots(query.excluded.values))
        vectors, prior = model.vectors.on_host(), model.prior()

        def find(view: ItemView, rows: Array) -> Array:
            head, barred, own = self._head(view), take(excluded, rows), slots[rows, :most]
            own[~view.live[own]] = -1
            linked = Linked(clicked[rows], own, weight * strengths[rows, :most])
            lists = items.neighbours.lists, items.neighbours.places
            tables = _Tables(items.table.keys, vectors, view.trend_levels, view.live, *lists)
            found = np.empty((len(rows), count), np.int64)
            scratch = _Scratch.with_room(head, clicked.shape[1], query.reach(0), count)
            _search(tables, head, prior, queries[rows], linked, barred, scratch, found)
            return items.keys(found)

        return query.by_view(count, find)

    def catch_up(self, view: ItemView) -> None:
        self._head(view)

    def _head(self, view: ItemView) -> _Head:
        def make() -> _Head:
            options = self._options
            exact = np.count_nonzero(view.live) <= options.exact_up_to
            slots = view.slots if exact else view.trending(options.scanned)
            levels = view.trend_levels[slots]
            log_priors = np.log(self._model.prior().chances(levels))
            steps = 0 if exact else options.walk_steps
            return _Head(slots, log_priors, levels.min(initial=np.inf), steps)

        return view.derived(self, make)


class _Scratch(NamedTuple):
    """The working memory of a search, for one user at a time."""

    worst: Array  # with `best`, a heap of negated scores, so that the first to go leads
    best: Array  # slots
    tastes: Array  # with `frontier`, a heap of query·vector
    frontier: Array  # slots that the walk may step to
    barred: Array  # a set of slots, each plus 1
    seen: Array  # a set of keys
    reached: Array  # the slots that one step finds
    head_tastes: Array  # [_TOGETHER, head] float32, for the users of the present turn
    head_scores: Array  # [head] float32

    @staticmethod
    def with_room(head: _Head, clicks: int, excluded: int, count: int) -> "_Scratch":
        room = len(head.slots) + clicks + LINKED + head.steps * NEIGHBOURS
        return _Scratch(
            np.empty(count),
            np.empty(count, np.int64),
            np.empty(room),
            np.empty(room, np.int64),
            np.empty(cells_for(excluded + LINKED), np.int64),
            np.empty(cells_for(head.steps * NEIGHBOURS), np.int64),
            np.empty(NEIGHBOURS, np.int64),
            np.empty((_TOGETHER, len(head.slots)), np.float32),
            np.empty(len(head.slots), np.float32),
        )


@loop
def _search(
    tables: _Tables,
    head: _Head,
    prior: Prior,
    queries: Array,
    linked: Linked,
    excluded: Ragged,
    scratch: _Scratch,
    found: Array,
) -> None:
    """`excluded` holds slots, as will `found`, [users, count], padded with -1."""
    count = found.shape[1]
    for user in range(len(queries)):
        if not user % _TOGETHER:
            _taste(
                tables.vectors, head.slots, queries[user : user + _TOGETHER], scratch.head_tastes
            )
        for i in range(count):
            scratch.worst[i], scratch.best[i] = np.inf, -1
        for cells in (scratch.barred, scratch.seen):
            for i in range(len(cells)):
                cells[i] = 0
        for slot in excluded.values[excluded.starts[user] : excluded.starts[user + 1]]:
            scratch.barred[cell_of(scratch.barred, slot + 1)] = slot + 1
        waiting = _link(
            tables, prior, queries[user], linked.slots[user], linked.strengths[user], scratch
        )
        reach = count + excluded.starts[user + 1] - excluded.starts[user]
        waiting = _scan(head, scratch.head_tastes[user % _TOGETHER], reach, scratch, waiting)
        for slot in linked.clicked[user]:
            if slot >= 0:
                waiting = heaps.push(scratch.tastes, scratch.frontier, waiting, np.inf, slot)
        _walk(tables, head, prior, queries[user], scratch, waiting)
        for size in range(count, 0, -1):
            found[user, size - 1] = heaps.pop(scratch.worst, scratch.best, size)


@spliced
def _link(
    tables: _Tables, prior: Prior, query: Array, slots: Array, strengths: Array, scratch: _Scratch
) -> int:
    """Score the co-clicked items, and bar them from being admitted again without their strength."""
    waiting = 0
    for i, slot in enumerate(slots):
        _prefetch_vector(tables.vectors, slots[min(i + _AHEAD, len(slots) - 1)])
        if slot >= 0:
            taste = np.float64(_dot(query, tables.vectors[slot]))
            chance = _chance(prior, tables.trend_levels[slot])
            score = taste + math.log(chance + strengths[i] * math.exp(-taste / 2))
            if score > -scratch.worst[0]:
                _admit(scratch, slot, score)
                waiting = heaps.push(scratch.tastes, scratch.frontier, waiting, taste, slot)
            scratch.barred[cell_of(scratch.barred, slot + 1)] = slot + 1
    return waiting


@routine
def _taste(vectors: Array, slots: Array, queries: Array, tastes: Array) -> None:
    for i in range(len(slots)):
        _prefetch_vector(vectors, slots[min(i + _AHEAD, len(slots) - 1)])
        for user in range(len(queries)):
            tastes[user, i] = _dot(queries[user], vectors[slots[i]])


@spliced
def _scan(head: _Head, tastes: Array, reach: int, scratch: _Scratch, waiting: int) -> int:
    """Return the size of the frontier, which gains whatever was for a time among the best."""
    slots, scores = head.slots, scratch.head_scores
    for i in range(len(slots)):
        scores[i] = tastes[i] + head.log_priors[i]
    floor = -np.inf if head.steps else floor_of_best(scores, reach)
    for i in range(len(slots)):
        taste = np.float64(tastes[i])
        if scores[i] >= floor and taste + head.log_priors[i] > -scratch.worst[0]:
            _admit(scratch, slots[i], taste + head.log_priors[i])
            if head.steps:
                waiting = heaps.push(scratch.tastes, scratch.frontier, waiting, taste, slots[i])
    return waiting


@spliced
def _walk(
    tables: _Tables, head: _Head, prior: Prior, query: Array, scratch: _Scratch, waiting: int
) -> None:
    for _ in range(head.steps):
        if not waiting:
            return
        start = heaps.pop(scratch.tastes, scratch.frontier, waiting)
        waiting -= 1
        prefetch_list(tables.neighbours, tables.places[scratch.frontier[0]])
        for i in range(_step(tables, start, head.below_level, scratch.seen, scratch.reached)):
            slot = scratch.reached[i]
            taste = np.float64(_dot(query, tables.vectors[slot]))
            score = taste + math.log(_chance(prior, tables.trend_levels[slot]))
            if score > -scratch.worst[0]:
                _admit(scratch, slot, score)
            waiting = heaps.push(scratch.tastes, scratch.frontier, waiting, taste, slot)


@spliced
def _step(tables: _Tables, start: int, below_level: float, seen: Array, reached: Array) -> int:
    """Put the unscored neighbours' slots in `reached`, and return how many there are.

    Each pass asks for the memory that the next one reads.
    """
    unseen = 0
    for neighbour in tables.neighbours[tables.places[start]]:
        cell = cell_of(seen, neighbour.key)
        if neighbour.key and not seen[cell]:
            seen[cell] = reached[unseen] = neighbour.key
            buckets.prefetch_bucket(tables.keys, neighbour.key)
            unseen += 1
    for i in range(unseen):
        reached[i] = buckets.find(tables.keys, reached[i])
        prefetch(tables.trend_levels, reached[i])
    count = 0
    for slot in reached[:unseen]:
        if tables.live[slot] and 0 < tables.trend_levels[slot] < below_level:
            _prefetch_vector(tables.vectors, slot)
            reached[count] = slot
            count += 1
    return count


@routine
def _admit(scratch: _Scratch, slot: int, score: float) -> None:
    if not scratch.barred[cell_of(scratch.barred, slot + 1)]:
        heaps.pop(scratch.worst, scratch.best, len(scratch.best))
        heaps.push(scratch.worst, scratch.best, len(scratch.best) - 1, -score, slot)


@routine
def _chance(prior: Prior, level: float) -> Any:
    """As `Prior.chances`."""
    return prior.by_trend * 2.0 ** (level - prior.total_level) * (level > 0) + prior.floor


@summing_routine
def _dot(left: Array, right: Array) -> Any:
    total = np.float32(0)
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@routine
def _prefetch_vector(vectors: Array, slot: int) -> None:
    for element in range(0, vectors.shape[1], _PER_CACHE_LINE):
        prefetch(vectors[slot], element)
