"""Who needs a new list. A user with many waiting events is scored once, and dislikes go first."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from freshrank.events import DISLIKE, IMPRESSION, Events

MAX_WAITING = 200_000  # past it, users are not queued for a click or an impression


class ScoringQueue:
    def __init__(self, disliked: Iterable[str], list_lifetime_s: float) -> None:
        self.disliked = OrderedDict.fromkeys(disliked)
        self._others: OrderedDict[str, None] = OrderedDict()
        self._listed_at: OrderedDict[str, float] = OrderedDict()
        self._lifetime_s = list_lifetime_s

    def __len__(self) -> int:
        return len(self.disliked) + len(self._others)

    def note(self, kind: int, events: Events, now: float) -> None:
        """Feedback always asks for a list; an impression only if the user has no recent one."""
        listed = self._listed_at
        while listed and now - next(iter(listed.values())) > self._lifetime_s:
            listed.popitem(last=False)
        for user in dict.fromkeys(events.user_names.tolist()):
            if kind == DISLIKE:
                self._others.pop(user, None)
                self.disliked[user] = None
            elif user in self.disliked or (kind == IMPRESSION and user in listed):
                continue
            elif len(self._others) < MAX_WAITING:
                self._others[user] = None

    def first(self, count: int) -> list[str]:
        return list(islice(chain(self.disliked, self._others), count))

    def served(self, users: Sequence[str], now: float) -> None:
        self.drop(users)
        self._listed_at.update(dict.fromkeys(users, now))

    def drop(self, users: Iterable[str]) -> None:
        for user in users:
            for entries in (self.disliked, self._others, self._listed_at):
                entries.pop(user, None)
