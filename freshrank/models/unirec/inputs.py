"""What UniRec is given: users' click histories, and what is known about the items."""

from typing import NamedTuple, Protocol

import numpy as np

from freshrank.config.unirec import UniRecOptions
from freshrank.kernels.columns import Array
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS, UserFeatures
from freshrank.state.items.coclicks import Links

NO_SLOT = -1
PASSED = 10  # the dislikes that a query reads, and the unclicks


class Histories(NamedTuple):
    """Some users' recent clicks, and the items that they passed over."""

    keys: Array  # [users, length] clicked items, the newest first, padded with 0
    times_s: Array  # the same shape, in epoch seconds
    variance: Array  # [users] of the user's click gaps; negative while unknown
    uniform: Array  # [users] bool
    passed: Array  # [users, 2, up to PASSED] disliked items, then unclicked ones, like `keys`

    @staticmethod
    def of(views: UserFeatures, rows: Array | slice = slice(None)) -> "Histories":
        """Only the clicks' own times are kept: a list is made before the next click's is known."""
        facts = views.facts[rows]
        times_s = facts["ts"][:, None] / 1000 - views.ages_s[rows, CLICKS]
        keys, uniform = views.history[rows, CLICKS], facts["uniform"] > 0
        passed = views.history[rows, DISLIKES : UNCLICKS + 1, :PASSED]
        return Histories(keys, times_s, facts["variance"], uniform, passed)

    def passed_slots(self, items: "LiveItems") -> Array:
        """`passed`, without the padding that all users have."""
        return items.slots(self.passed[:, :, : np.count_nonzero(self.passed.any((0, 1)))])


class Clicks(NamedTuple):
    """What UniRec learns from: clicked items, each with its user's history just before."""

    item: Array  # [clicks] keys
    before: Histories


class Sequences(NamedTuple):
    """The encoder's input. In each row the padding comes last, and may hold anything."""

    slots: Array  # [rows, length], with NO_SLOT for an item that has been forgotten
    times_s: Array  # [rows, length]
    present: Array  # [rows, length] bool, false on padding
    by_calendar: Array  # [rows] bool, each row's view of time

    @staticmethod
    def of(histories: Histories, items: "LiveItems", options: UniRecOptions) -> "Sequences":
        by_calendar = ~(histories.uniform & options.interval_view) & options.calendar_view
        slots = items.slots(histories.keys)
        return Sequences(slots, histories.times_s, histories.keys != 0, by_calendar)

    def trimmed(self) -> "Sequences":
        width = max(int(self.present.sum(1).max(initial=0)), 1)
        slots = np.where(self.present, self.slots, NO_SLOT)
        return Sequences(
            slots[:, :width], self.times_s[:, :width], self.present[:, :width], self.by_calendar
        )


class Prior(NamedTuple):
    """Each live item's chance to be drawn as a negative: a share by its trend, the rest evenly."""

    by_trend: float
    total_level: float  # of all trends; a level is a logarithm to base 2
    floor: float

    def chances(self, trend_levels: Array) -> Array:
        shares = np.exp2(trend_levels - self.total_level) * (trend_levels > 0)
        chances: Array = self.by_trend * shares + self.floor
        return chances


class LiveItems(Protocol):
    """The live items, each in a numbered slot."""

    @property
    def capacity(self) -> int: ...

    def slots(self, keys: Array) -> Array: ...

    def keys(self, slots: Array) -> Array: ...

    def census(self) -> tuple[int, float]: ...

    def draw(self, evenly: Array, by_trend: Array) -> Array: ...

    def frequencies(self, slots: Array) -> Array: ...

    def are_frequent(self, slots: Array) -> Array: ...

    def links(self, slots: Array) -> Links: ...
