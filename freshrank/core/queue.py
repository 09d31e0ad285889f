"""Who needs a new list. A user with many waiting events is scored once, and dislikes go first."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain, islice

from freshrank.events import DISLIKE, IMPRESSION, Events

MAX_WAITING = 200_000  # past it, users are not queued for a click or an impression


class ScoringQueue:
    def __init__(self, disliked: Iterable[str], list_lifetime_s: float) -> None:
        # For each user, when their oldest unanswered feedback was sent, if that is known.
        self.disliked: OrderedDict[str, int | None] = OrderedDict.fromkeys(disliked)
        self._others: OrderedDict[str, int | None] = OrderedDict()
        self._listed_at: OrderedDict[str, float] = OrderedDict()
        self._lifetime_s = list_lifetime_s

    def __len__(self) -> int:
        return len(self.disliked) + len(self._others)

    def note(self, kind: int, events: Events, now: float, sent_ms: Mapping[str, int] = {}) -> None:
        """Feedback always asks for a list; an impression only if the user has no recent one."""
        listed = self._listed_at
        while listed and now - next(iter(listed.values())) > self._lifetime_s:
            listed.popitem(last=False)
        for user in dict.fromkeys(events.user_names.tolist()):
            if kind == DISLIKE:
                earlier = self._others.pop(user, None) or self.disliked.get(user)
                self.disliked[user] = earlier or sent_ms.get(user)
            elif user in self.disliked or (kind == IMPRESSION and user in listed):
                continue
            elif len(self._others) < MAX_WAITING:
                self._others[user] = self._others.get(user) or sent_ms.get(user)

    def first(self, count: int) -> list[str]:
        return list(islice(chain(self.disliked, self._others), count))

    def served(self, users: Sequence[str], now: float) -> list[int]:
        """Return when the feedback was sent that these lists answer."""
        sent_ms = [self.disliked.get(user) or self._others.get(user) for user in users]
        self.drop(users)
        self._listed_at.update(dict.fromkeys(users, now))
        return list(filter(None, sent_ms))

    def drop(self, users: Iterable[str]) -> None:
        for user in users:
            for entries in (self.disliked, self._others, self._listed_at):
                entries.pop(user, None)
