"""Which published lists must be mended, and which are worth making anew. Both shells obey it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.config.lists import Surface
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.list_request import Breach, ListRequest
from freshrank.core.serving.refreshing import Schedule, idle_until
from freshrank.core.serving.scorer import Scorer
from freshrank.core.serving.served_split import ServedSplit
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.messages import Ranking
from freshrank.schema.events import BEGINNING, NEVER
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader
from freshrank.state.published import Flag, Listed, Published
from freshrank.state.users.sequences import ServingFeatures

_SHORT_BELOW = 0.75  # of `top_k`
_UNANSWERED = Breach.DISLIKED, Breach.CLICKED, Breach.REPEATED

Features = Callable[[Sequence[str]], ServingFeatures]  # of distinct users, now


class Mended(NamedTuple):
    """The lists that must be written again or withdrawn, of those that were checked."""

    rows: Array  # [lists] among those checked
    listed: Listed  # with only the entries that stay
    kept: Ragged  # for each list, whether each of its former entries stays
    is_withdrawn: Array  # [lists]


class ListKeeper:
    """Decides what becomes of some users' published lists of one surface.

    A list that may break a rule is *unfit*: the shell fetches it for `mend`, which takes out the
    entries that do, at far less cost than ranking. One that has lost much, or is from an outdated
    model, is *stale* and is made anew. Any other comes *due* by the `Schedule`, within a budget.

    A *newcomer* has attributes and no event yet. The default list serves them, unless a rule reads
    the user: then they need their own, whose `as_of` is 0. They are idle from their first list on.

    A list is held to the rules of the arm that it names. If its user has *moved* to another arm,
    it is stale, and stands until the new one comes. An external arm's marker needs only that.

    All lists of a surface that is no longer published are withdrawn.
    """

    def __init__(
        self,
        settings: Settings,
        surface: str,
        cap: int,
        catalogue: Catalogue,
        arms: Callable[[], Arms],
        features: Features,
    ) -> None:
        self.is_retired = surface not in settings.published_surfaces
        self.index = Published(0 if self.is_retired else cap)
        self.now_ms = BEGINNING  # the serving time
        self.may_have_unfit = self.may_have_stale = False
        self._request = ListRequest(surface)
        self._catalogue, self._arms, self._features = catalogue, arms, features
        self._schedule = Schedule(settings)
        self._users_per_s = settings.list_refresh_rate / len(settings.published_surfaces)
        self._credit = 0.0
        self._outdates = 0
        self._restricted = Reader(catalogue.restricted)
        self._restricted.pop()  # a list that is made or found from now on answers to those
        self._adopt(arms().split)

    @property
    def lists_newcomers(self) -> bool:
        return self._split.lists_newcomers

    def deserve_lists(self, features: ServingFeatures) -> Array:
        """Which of these users should have one."""
        is_newcomer = self.lists_newcomers & (features.views.profile.sizes > 0)
        return np.asarray((features.as_of != BEGINNING) | is_newcomer)

    def note_made(self, listed: Listed, made_ms: Array | int) -> None:
        """These were made then, and nothing that they depend on has changed since the last scan."""
        lists, before = listed.lists, self.index.get(listed.users)
        is_dated = (before["offset"] >= 0) & (before["idle_since"] > 0)
        first_ms = np.where(is_dated, before["idle_since"], made_ms)
        lists["idle_since"] = np.where(lists["as_of"] == 0, first_ms, lists["as_of"])
        lists["due"] = self._schedule.first_after(lists["idle_since"], made_ms)
        lists["due"][_is_marker(lists)] = NEVER
        lists["changes"] = lists["version"] + self._catalogue.changes.count
        self.note_mended(listed)

    def note_found(self, listed: Listed, made_ms: Array) -> None:
        """Another process left these, perhaps in a crash or under other rules."""
        if not self.is_retired:
            flags, features = listed.lists["flags"], self._features(listed.names.tolist())
            breaches = self._breaches(features, listed)
            flags[listed.count_each(breaches != Breach.NONE) > 0] |= Flag.UNFIT | Flag.PERSONAL
            is_owed = features.as_of > listed.lists["as_of"].clip(min=idle_until(self.now_ms))
            is_owed |= listed.count_each(np.isin(breaches, _UNANSWERED)) > 0
            flags[is_owed | self._is_short(listed)] |= Flag.STALE.value
        self.note_made(listed, made_ms)

    def note_mended(self, listed: Listed) -> None:
        """These stand as `mend` left them."""
        lists, items = listed.lists, listed.items
        lists["expires"], split = NEVER, self._follow()
        for scorer, rows in split.by_code(lists["arm"]) if self._ages else ():
            own = take(items, rows)
            expiries = scorer.expiries(own.values, self._request)
            np.minimum.at(lists["expires"], rows.repeat(own.sizes), expiries)
        self._flag_moved(listed.users, lists)
        self.index.put(listed)
        self.may_have_unfit |= self.index.is_full or bool((lists["flags"] & Flag.UNFIT).any())
        self.may_have_stale |= bool(self._is_stale(lists).any())

    def note_profiles(self, users: Sequence[str]) -> None:
        """These users' attributes have changed."""
        self._follow()
        if self._reads_user:
            self.recheck(users)

    def recheck(self, users: Sequence[str]) -> None:
        """Their lists may hold an item that they, and not everybody, must not be shown."""
        self.may_have_unfit |= self.index.flag(keys_of(users), Flag.UNFIT | Flag.PERSONAL)

    def withdraw(self, users: Sequence[str]) -> None:
        self.may_have_unfit |= self.index.flag(keys_of(users), Flag.UNFIT | Flag.SURPLUS)

    def outdate(self, version: int) -> bool:
        """Lists from earlier versions are stale. Return whether that is news."""
        is_news, self._outdates = version > self._outdates, version
        self.may_have_stale |= is_news
        return is_news

    def scan(self, now_ms: int) -> None:
        """Flag the lists that hold an item which has gone, changed or grown too old."""
        self.now_ms = now_ms
        self._follow()
        lists, removed = self.index.lists, self._catalogue.removed
        if self._ages:
            self._suspect(self.index.live & (lists["expires"] <= now_ms))
        if not self._restricted.is_behind:
            return
        keys = self._restricted.pop()
        if not self._reads_items:
            keys = removed.used if keys is None else keys
            keys = keys[removed.rows(keys) >= 0]
        if keys is None:  # too many to remember
            self._suspect(self.index.live)
        elif len(keys):
            self._suspect(self.index.holders(keys))

    def unfit(self) -> Array:
        """The rows of the index to give to `mend`."""
        rows = self.index.unfit()
        self.may_have_unfit = bool(len(rows))
        return rows

    def mend(self, listed: Listed) -> Mended:
        """Check these unfit lists. Those that come back stay unfit until `note_mended`."""
        flags, items = listed.lists["flags"], listed.items
        is_withdrawn, kept = flags & Flag.SURPLUS != 0, np.ones(len(items.values), bool)
        if not is_withdrawn.all():
            scorer = self._follow().default
            if self._reads_user or (flags & Flag.PERSONAL).any():
                features = self._features(listed.names.tolist())
            else:  # which spares reading an idle user's record
                features = take(scorer.nobody(self.now_ms), np.zeros(len(flags), np.int64))
            kept = self._breaches(features, listed) == Breach.NONE
        mended = listed._replace(items=Ragged.sized(listed.count_each(kept), items.values[kept]))
        flags &= Flag.STALE | Flag.QUEUED
        flags[self._is_short(mended)] |= Flag.STALE.value
        is_written = is_withdrawn | (mended.items.sizes < items.sizes)
        self.note_mended(take(mended, np.flatnonzero(~is_written)))
        rows = np.flatnonzero(is_written)
        return Mended(
            rows, take(mended, rows), take(items._replace(values=kept), rows), is_withdrawn[rows]
        )

    def pop_stale(self, most: int) -> list[str]:
        """The users of stale lists, the most recently active first. They must get new ones."""
        users = self._pop(self._is_stale(self.index.lists), most) if self.may_have_stale else []
        self.may_have_stale = len(users) == most
        return users

    def pop_due(self, version: int, seconds: float, waiting: int = 0) -> list[str]:
        """The same for lists that are due, as far as the budget for so many more seconds goes.

        So many users are still `waiting` for theirs. Budget that is not used is not saved up.
        """
        most, self._credit = divmod(self._credit + seconds * self._users_per_s, 1)
        if most <= waiting:
            return []
        lists = self.index.lists
        has_changed = lists["changes"] < version + self._catalogue.changes.count
        is_due = (lists["due"] <= self.now_ms) & has_changed & self._is_expected(lists)
        return self._pop(is_due & (lists["flags"] & Flag.QUEUED == 0), int(most) - waiting)

    def skip_to(self, until_ms: int) -> Array:
        """Nobody can read a list before then, so each need be made only when it is last due.

        Return those times.
        """
        lists = self.index.lists
        rows = np.flatnonzero(self.index.live & (lists["due"] <= until_ms))
        lists["due"][rows] = self._schedule.last_until(lists["idle_since"][rows], until_ms)
        return np.asarray(lists["due"][rows])

    def _follow(self) -> ServedSplit:
        """Flag the lists whose users have moved, and those whose arm has other rules now."""
        before, split = self._split, self._arms().split
        if split is not before:
            self._adopt(split)
            lists = self.index.lists
            self._flag_moved(self.index.users, lists)
            self.may_have_stale = True
            for code in before.scorers.keys() | split.scorers.keys():
                if vars(self._rules(before.named(code))) != vars(self._rules(split.named(code))):
                    self._suspect(self.index.live & (lists["arm"] == code), Flag.PERSONAL)
        return split

    def _adopt(self, split: ServedSplit) -> None:
        self._split, rules = split, list(map(self._rules, split.scorers.values()))
        self._ages = any(one.max_age for one in rules)
        self._reads_user = any(one.reads_user for one in rules)
        self._reads_items = any(one.item_fields for one in rules)

    def _rules(self, scorer: Scorer) -> Surface:
        return scorer.surfaces.get(self._request.surface) or Surface()

    def _flag_moved(self, users: Array, lists: Array) -> None:
        has_moved = (lists["arm"] != self._split.codes(users)) & (users != 0)
        lists["flags"] &= ~np.uint8(Flag.MOVED)
        lists["flags"][has_moved] |= Flag.MOVED.value

    def _breaches(self, features: ServingFeatures, listed: Listed) -> Array:
        items, groups = listed.items, self._follow().by_code(listed.lists["arm"])
        if len(groups) == 1:
            return groups[0][0].breaches(features, items, self._request)
        found = np.zeros(len(items.values), np.int8)
        places = items._replace(values=np.arange(len(found)))
        for scorer, rows in groups:
            own = take(features, rows), take(items, rows)
            found[take(places, rows).values] = scorer.breaches(*own, self._request)
        return found

    def _pop(self, chosen: Array, most: int) -> list[str]:
        rows = self.index.most_recent(chosen, most)
        self.index.lists["flags"][rows] |= Flag.QUEUED.value
        return list(self.index.names[rows])

    def _suspect(self, chosen: Array, also: int = 0) -> None:
        self.index.lists["flags"][chosen] |= Flag.UNFIT | also
        self.may_have_unfit |= bool(chosen.any())

    def _is_stale(self, lists: Array) -> Array:
        """And does not yet wait to be made anew."""
        is_stale = (lists["version"] < self._outdates) & ~_is_marker(lists)
        is_stale |= lists["flags"] & (Flag.STALE | Flag.MOVED) != 0
        return np.asarray(is_stale & (lists["flags"] & Flag.QUEUED == 0))

    def _is_short(self, listed: Listed) -> Array:
        lists, sizes = listed.lists, listed.items.sizes
        is_short = np.zeros(len(lists), bool)
        for scorer, rows in self._split.by_code(lists["arm"]):
            is_short[rows] = sizes[rows] < _SHORT_BELOW * self._rules(scorer).top_k
        return np.asarray(is_short & self._is_expected(lists) & ~_is_marker(lists))

    def _is_expected(self, lists: Array) -> Array:
        """Whether each one's user may well come."""
        return np.asarray((lists["as_of"] > idle_until(self.now_ms)) | (lists["as_of"] == 0))


def _is_marker(lists: Array) -> Array:
    return np.asarray(lists["arm"] < 0)


def as_published(ranking: Ranking) -> Ranking:
    """With a newcomer's `as_of` as readers see it."""
    return ranking if ranking.as_of != BEGINNING else msgspec.structs.replace(ranking, as_of=0)
