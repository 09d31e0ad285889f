"""What a source of candidates is asked, and the three sources that need no learned model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from freshrank.core.serving.eligibility import EligibleItems, ItemView
from freshrank.kernels.columns import Array, Ragged
from freshrank.schema.features import CLICKS, UserFeatures
from freshrank.state.items.coclicks import NEIGHBOURS
from freshrank.state.items.stats import Items
from freshrank.state.users.sequences import ServingFeatures

LINKED = 256  # a user's strongest co-clicked items


class Linked(NamedTuple):
    """Each user's clicks, and the items that were clicked near those, the strongest first."""

    clicked: Array  # [users, length] slots, padded with -1
    slots: Array  # [users, any], likewise
    strengths: Array

    @staticmethod
    def of(items: Items, views: UserFeatures, count: int) -> "Linked":
        clicked = items.slots(views.history[:, CLICKS])
        keys, strengths = items.neighbours.gather(clicked, count)
        return Linked(clicked, items.slots(keys), strengths)


@dataclass(frozen=True)
class Query:
    """Some users who need candidates, and the items that each may be offered."""

    users: Sequence[str]  # their ids; "" is nobody, whose list is the default one
    serving: ServingFeatures
    eligible: EligibleItems  # under no rule
    groups: Sequence[tuple[ItemView, Array]]  # each view, with the rows of the users who have it
    is_personal: bool = False  # whether a view may serve only one list, and so must cost little

    @property
    def views(self) -> UserFeatures:
        return self.serving.views

    @property
    def excluded(self) -> Ragged:
        """Each user's keys that their view holds, or may hold, and their list must not."""
        return self.serving.excluded

    @cached_property
    def linked(self) -> Linked:
        """Whether or not a user's view holds them."""
        return Linked.of(self.eligible.items, self.views, LINKED)

    @cached_property
    def _most_excluded(self) -> int:
        return max(self.excluded.sizes.tolist(), default=0)

    def reach(self, count: int) -> int:
        """So far down a source, any user's exclusions leave `count` keys."""
        return count + self._most_excluded

    def by_view(self, count: int, find: Callable[[ItemView, Array], Array]) -> Array:
        """What `find` gives for each view and its users' rows: [rows or 1, up to `count`] keys."""
        if len(self.groups) == 1:
            return np.ascontiguousarray(find(*self.groups[0]))
        found = np.zeros((len(self.views.facts), count), np.int64)
        for view, rows in self.groups:
            keys = find(view, rows)
            found[rows, : keys.shape[1]] = keys
        return found

    def only_held(self, keys: Array) -> Array:
        """[users, any] keys, with 0 for each that its user's view does not hold."""

        def held(view: ItemView, rows: Array) -> Array:
            own: Array = keys[rows]
            own *= view.holds(own.ravel()).reshape(own.shape)
            return own

        return self.by_view(keys.shape[1], held)


class Source(Protocol):
    """Offers candidates. It may also have `catch_up(view)`, to prepare after a model has loaded."""

    def keys(self, query: Query, count: int) -> Array:
        """[users or 1, any] keys that each user's view holds, the best first, with 0 for none.

        Repeats and excluded keys are taken out afterwards, and `count` should then be left.
        """


class Coclicked:
    """The items that are most often clicked near a user's own clicks."""

    def __init__(self, items: Items) -> None:
        self._items = items

    def keys(self, query: Query, count: int) -> Array:
        is_ruled = any(view is not query.eligible for view, _ in query.groups)
        most = query.views.history.shape[2] * NEIGHBOURS
        depth = most if is_ruled else min(most, query.reach(count))
        linked = query.linked if depth <= LINKED else Linked.of(self._items, query.views, depth)
        slots = linked.slots[:, :depth]
        keys = self._items.table.keys[slots]
        return query.by_view(depth, lambda view, rows: keys[rows] * view.live[slots[rows]])


class Trending:
    """The items with the most recent clicks."""

    def __init__(self, items: Items) -> None:
        self._items = items

    def keys(self, query: Query, count: int) -> Array:
        reach, keys = query.reach(count), self._items.table.keys
        return query.by_view(reach, lambda view, _: keys[view.trending(reach)][None])


class New:
    """The last listed and the last first shown, in turns, unless they have been clicked.

    A listing thus counts before a model has heard of it.
    """

    def __init__(self, items: Items) -> None:
        self._items = items

    def keys(self, query: Query, count: int) -> Array:
        reach = query.reach(count)
        size = 1 << reach.bit_length()  # so that few sizes are kept

        def find(view: ItemView, _: Array) -> Array:
            return view.derived((self, size), lambda: self._of(view, size))[None, : 2 * reach]

        found = query.by_view(2 * reach, find)
        # Each user looks only as deep as they would alone.
        depths = 2 * (count + query.excluded.sizes[:, None])
        return np.where(np.arange(found.shape[1]) < depths, found, 0)

    def _of(self, view: ItemView, count: int) -> Array:
        table, keys = self._items.table, np.zeros((count, 2), np.int64)
        listed, shown = view.newest(count), view.arrivals(count)
        slots = self._items.slots(listed)
        keys[: len(listed), 0] = listed * ((slots < 0) | ~table.clicked[slots])
        keys[: len(shown), 1] = table.keys[shown] * ~table.clicked[shown]
        return keys.ravel()
