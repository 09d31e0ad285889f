"""The lists that the `scores` topic would hold, made by the rules that a worker follows."""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from itertools import compress
from typing import NamedTuple

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.outdating import Outdated, Outdating
from freshrank.core.serving.queue import ScoringQueue, choose, has_shrunk
from freshrank.kernels.columns import Array
from freshrank.messages import Ranking
from freshrank.schema.events import IMPRESSION, Events, keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.changes import Reader

MAX_ENTRIES = 1_000_000  # of all the lists that are kept
MAX_LISTS_IN_A_ROUND = 512  # about a second of a worker; the others stay owed
_RANKED_AT_ONCE = 32


class SavedLists(msgspec.Struct):
    """Each list with the stream time at which it was made, the oldest first."""

    lists: list[tuple[Ranking, int]] = []
    outdated: Outdated = Outdated()


class _Listed(NamedTuple):
    ranking: Ranking
    keys: Array  # [entries] int64
    made_ms: int


class PublishedLists:
    """Each user's latest list, and the queue of those who are owed a new one.

    A list that is owed or not kept is made when it is asked for. So a backlog costs no lists that
    nobody reads, and the oldest lists can give way when there are too many.
    """

    def __init__(
        self,
        settings: Settings,
        catalogue: Catalogue,
        rank: Callable[[Sequence[str]], list[Ranking]],
    ) -> None:
        self._catalogue, self._rank, self._top_k = catalogue, rank, settings.top_k
        self._lists: OrderedDict[str, _Listed] = OrderedDict()
        self._queue = ScoringQueue((), settings.list_lifetime.seconds)
        self._changed_items = Reader(catalogue.changes)
        self._outdating = Outdating(Outdated())
        self._is_read = False  # until it is, no list is made

    def note(self, events: Events) -> None:
        """These impressions and this feedback have been applied."""
        if not self._is_read:
            return
        kinds = events.rows["kind"]
        shown = (kinds == IMPRESSION) & (events.rows["slate"] > 0)
        for user, at in zip(events.user_names[shown], events.rows["at"][shown], strict=True):
            self._queue.note_shown([user], int(at) / 1000)
        for kind in np.unique(kinds[kinds != IMPRESSION]).tolist():
            users = events.user_names[kinds == kind].tolist()
            self._queue.note_feedback(kind, users, [0] * len(users))

    def withdraw(self, users: Array) -> None:
        """A backlog held events of these users, so their lists are made when asked for."""
        if self._lists:
            self._forget(self._lists.keys() & users.tolist())

    def note_learned(self, version: int, impressions: int) -> None:
        """Queue everyone again if the model has learned enough since their lists were made."""
        self._outdating.caught_up = True
        if self._outdating.is_due(impressions):
            below = self._outdating.note(version, impressions).below
            for user, listed in reversed(self._lists.items()):
                if listed.ranking.model_version < below:
                    self._queue.note_stale(user)

    def publish(self, clock: int) -> None:
        """Mend the lists, and make a round of those that are owed, the most urgent first."""
        self._drop_removed_items(clock)
        chosen = choose({0: self._queue}, MAX_LISTS_IN_A_ROUND, MAX_LISTS_IN_A_ROUND)
        for start in range(0, len(chosen), _RANKED_AT_ONCE):
            for ranking in self._rank([user for _, user in chosen[start:][:_RANKED_AT_ONCE]]):
                self._put(ranking, clock)

    def begin(self) -> None:
        """Keep lists from now on."""
        self._is_read = True

    def get(self, user: str, clock: int) -> Ranking:
        """The list of a user who has had an event."""
        self._drop_removed_items(clock)
        if user in self._queue or user not in self._lists:
            self._put(self._rank([user])[0], clock)
        ranking = self._lists[user].ranking
        return msgspec.structs.replace(ranking, items=ranking.items.copy())

    def kept(self, clock: int) -> dict[str, Ranking]:
        """By user, the lists that need not be made first."""
        self.begin()
        self._drop_removed_items(clock)
        return {user: own.ranking for user, own in self._lists.items() if user not in self._queue}

    def saved(self, clock: int) -> SavedLists:
        kept = self.kept(clock) if self._is_read else {}
        lists = [(own, self._lists[user].made_ms) for user, own in kept.items()]
        return SavedLists(lists, self._outdating.last)

    def restore(self, saved: SavedLists) -> None:
        self._outdating = Outdating(saved.outdated)
        self._is_read = bool(saved.lists)
        for ranking, made_ms in saved.lists:
            self._put(ranking, made_ms)

    def _put(self, ranking: Ranking, made_ms: int) -> None:
        keys = keys_of(scored.item for scored in ranking.items)
        self._lists[ranking.user] = _Listed(ranking, keys, made_ms)
        self._lists.move_to_end(ranking.user)
        self._queue.served([ranking.user], made_ms / 1000)
        if len(self._lists) * self._top_k > MAX_ENTRIES:
            self._forget([next(iter(self._lists))])

    def _forget(self, users: Collection[str]) -> None:
        self._queue.drop(users)
        for user in users:
            del self._lists[user]

    def _drop_removed_items(self, clock: int) -> None:
        changed, removed = self._changed_items.pop(), self._catalogue.removed
        if not self._lists or (changed is not None and not (removed.rows(changed) >= 0).any()):
            return
        lists = list(self._lists.values())
        owners = np.arange(len(lists)).repeat([len(listed.keys) for listed in lists])
        is_gone = removed.rows(np.concatenate([listed.keys for listed in lists])) >= 0
        for owner in np.unique(owners[is_gone]).tolist():
            ranking, keys, made_ms = lists[owner]
            kept = removed.rows(keys) < 0
            ranking = msgspec.structs.replace(ranking, items=list(compress(ranking.items, kept)))
            self._lists[ranking.user] = _Listed(ranking, keys[kept], made_ms)
            if has_shrunk(len(ranking.items), ranking.as_of, self._top_k, clock):
                self._queue.note_stale(ranking.user)
