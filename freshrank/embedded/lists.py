"""The lists that a surface's topic would hold, made by the rules that a worker follows."""

import math
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.arms import Arms
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.outdating import Outdated, Outdating
from freshrank.core.serving.queue import Cause, ScoringQueue, choose
from freshrank.core.serving.upkeep import Features, ListKeeper, as_published
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import Array, take
from freshrank.messages import Ranking
from freshrank.schema.events import BEGINNING, IMPRESSION, PROFILE, Events
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.published import Listed

MAX_ENTRIES = 1_000_000  # of all the lists that are kept for one surface
MAX_LISTS_IN_A_ROUND = 512  # about a second of a worker; the others stay owed
_RANKED_AT_ONCE = 32
_LOOK_EVERY_MS = 1000  # as a worker does, for lists that are overdue
_MAX_STOPS = 8  # in one stretch of silence


class SavedLists(msgspec.Struct):
    """By surface, each list with the stream time at which it was made."""

    surfaces: dict[str, list[tuple[Ranking, int]]] = {}
    outdated: Outdated = Outdated()


class Serving(NamedTuple):
    """The parts of the shell that lists are made with."""

    catalogue: Catalogue
    arms: Arms
    features: Features
    rank: Callable[[Sequence[str], ListRequest], list[Ranking]]


class PublishedLists:
    """What the topics of lists would hold. A surface's are kept from the first time that one of
    them is read, so that a program which reads none pays for none."""

    def __init__(self, settings: Settings, serving: Serving) -> None:
        self._settings, self._serving = settings, serving
        self._surfaces: dict[str, SurfaceLists] = {}
        self._outdating = Outdating(Outdated())

    def of(self, surface: str, clock: int) -> "SurfaceLists":
        if surface not in self._surfaces:
            if surface not in (published := self._settings.published_surfaces):
                raise FreshrankError(
                    f"no surface called {surface!r} is published; there is {', '.join(published)}"
                )
            self._surfaces[surface] = SurfaceLists(self._settings, surface, self._serving, clock)
        return self._surfaces[surface]

    def note(self, events: Events) -> None:
        """These impressions and this feedback have been applied."""
        for lists in self._surfaces.values():
            lists.note(events)

    def note_profiles(self, events: Events) -> None:
        """The changes to users' attributes among these have been applied."""
        for lists in self._surfaces.values():
            lists.keeper.note_profiles(events.user_names[events.rows["kind"] == PROFILE].tolist())

    def withdraw(self, users: Array) -> None:
        """A backlog held events of these users, so their lists are made when asked for."""
        for lists in self._surfaces.values():
            lists.forget(set(users.tolist()))

    def note_learned(self, version: int, impressions: int) -> None:
        """All lists are stale if the model has learned enough since they were made."""
        self._outdating.caught_up = True
        if self._outdating.is_due(impressions):
            self._outdating.note(version, impressions)
        for lists in self._surfaces.values():
            lists.keeper.outdate(self._outdating.last.below)

    def stops(self, clock: int, until_ms: int) -> list[int]:
        """The times at which lists come due in the silence before `until_ms`, and then that.

        Of many, a few stand for the rest. A list is never made before its time.
        """
        due = [lists.keeper.skip_to(until_ms) for lists in self._surfaces.values()]
        if not due:
            return [until_ms]
        times = np.unique(np.concatenate(due).clip(min=clock + _LOOK_EVERY_MS))
        runs = np.array_split(times[times < until_ms], _MAX_STOPS)
        return [*(int(run[-1]) for run in runs if len(run)), until_ms]

    def publish(self, clock: int, version: int) -> None:
        for lists in self._surfaces.values():
            lists.publish(clock, version)

    def saved(self, clock: int) -> SavedLists:
        surfaces = {name: lists.kept(clock) for name, lists in self._surfaces.items()}
        return SavedLists(surfaces, self._outdating.last)

    def restore(self, saved: SavedLists, clock: int) -> None:
        self._outdating = Outdating(saved.outdated)
        for surface, kept in saved.surfaces.items():
            lists = self.of(surface, clock)
            lists.keeper.outdate(saved.outdated.below)
            lists.put([ranking for ranking, _ in kept], [made_ms for _, made_ms in kept])


class SurfaceLists:
    """Each user's latest list of one surface, and the queue of those who are owed a new one.

    A list that is owed, or not kept, is made when it is asked for. So a backlog costs no lists that
    nobody reads, and the idlest users' can give way when there are too many. One that is only due
    is never made then: it waits for the clock and the budget, as in a worker.
    """

    def __init__(self, settings: Settings, surface: str, serving: Serving, clock: int) -> None:
        cap = MAX_ENTRIES // settings.all_surfaces[surface].top_k
        catalogue, arms, features, _ = self._serving = serving
        self.keeper = ListKeeper(settings, surface, cap, catalogue, lambda: arms, features)
        self._request = ListRequest(surface)
        self._lists: dict[str, tuple[Ranking, int]] = {}
        self._queue = ScoringQueue()
        self._published_ms = clock
        self._defaults: dict[str | None, tuple[object, Ranking]] = {}  # by arm

    def note(self, events: Events) -> None:
        kinds = events.rows["kind"]
        shown = (kinds == IMPRESSION) & (events.rows["slate"] > 0)
        self._queue.note_shown(events.user_names[shown].tolist(), 0)
        self._queue.release_shown(math.inf)  # no more of their pages can come before the round
        for kind in np.unique(kinds[kinds != IMPRESSION]).tolist():
            users = events.user_names[kinds == kind].tolist()
            self._queue.note_feedback(kind, users, [0] * len(users))

    def publish(self, clock: int, version: int) -> None:
        """Mend the lists, make a round of those that are owed, and then those that are due."""
        self._mend(clock)
        chosen = choose({0: self._queue}, MAX_LISTS_IN_A_ROUND, MAX_LISTS_IN_A_ROUND)
        self._make([user for _, user in chosen], clock)
        last_ms, self._published_ms = self._published_ms, clock
        if last_ms != BEGINNING:
            seconds, waiting = (clock - last_ms) / 1000, self._queue.count(Cause.STALE)
            self._make(self.keeper.pop_due(version, seconds, waiting), clock)

    def get(self, user: str, clock: int, version: int) -> Ranking | None:
        """The user's own list, or else their arm's default list, if any item is known.

        An external arm's user has their marker, even before their first event.
        """
        self._mend(clock)
        is_missing = user not in self._lists
        if user in self._queue or (is_missing and self._deserves_list(user)):
            self._make([user], clock)
        found = self._lists[user][0] if user in self._lists else self._default(user, clock, version)
        return found and msgspec.structs.replace(found, items=found.items.copy())

    def kept(self, clock: int) -> list[tuple[Ranking, int]]:
        """The lists that need not be made first, each with when it was."""
        self._mend(clock)
        return [made for user, made in self._lists.items() if user not in self._queue]

    def put(self, rankings: list[Ranking], made_ms: list[int]) -> None:
        users = [ranking.user for ranking in rankings]
        self._lists.update(zip(users, zip(rankings, made_ms, strict=True), strict=True))
        self._queue.drop(users)
        self.keeper.note_made(Listed.of(rankings, 0), np.array(made_ms, np.int64))

    def forget(self, users: Collection[str]) -> None:
        self._queue.drop(users)
        self.keeper.index.drop(keys_of(users), 0)
        for user in users:
            self._lists.pop(user, None)

    def _make(self, users: list[str], clock: int) -> None:
        for start in range(0, len(users), _RANKED_AT_ONCE):
            rankings = self._serving.rank(users[start : start + _RANKED_AT_ONCE], self._request)
            self.put(list(map(as_published, rankings)), [clock] * len(rankings))
            eventless = [one.user for one in rankings if one.as_of == BEGINNING]
            self.forget([user for user in eventless if not self._deserves_list(user)])

    def _mend(self, clock: int) -> None:
        keeper, index = self.keeper, self.keeper.index
        keeper.scan(clock)
        if keeper.may_have_unfit and len(rows := keeper.unfit()):
            rankings = [self._lists[user][0] for user in index.names[rows]]
            mended = keeper.mend(Listed.of(rankings, 0)._replace(lists=index.lists[rows]))
            for at, user in enumerate(mended.listed.names):
                ranking, made_ms = self._lists[user]
                items = list(compress(ranking.items, mended.kept.row(at)))
                self._lists[user] = msgspec.structs.replace(ranking, items=items), made_ms
            keeper.note_mended(take(mended.listed, np.flatnonzero(~mended.is_withdrawn)))
            self.forget(mended.listed.names[mended.is_withdrawn].tolist())
        for user in keeper.pop_stale(len(index) + 1):
            self._queue.note_stale(user)

    def _deserves_list(self, user: str) -> bool:
        return bool(self.keeper.deserve_lists(self._serving.features([user]))[0])

    def _default(self, user: str, clock: int, version: int) -> Ranking | None:
        catalogue, arms, _, rank = self._serving
        scorer, state = arms.split.of(user), (clock, version, catalogue.changes.count, arms.split)
        if scorer.is_external:
            return as_published(*rank([user], self._request))
        if not arms.knows_items:
            return None
        if scorer.arm not in self._defaults or self._defaults[scorer.arm][0] != state:
            self._defaults[scorer.arm] = state, arms.default_list(clock, self._request, scorer.arm)
        return self._defaults[scorer.arm][1]
