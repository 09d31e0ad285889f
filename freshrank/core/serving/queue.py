"""Who needs a new list, and how soon. A user with many waiting events is scored once."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import islice
from typing import Any, TypeVar

from freshrank.messages import DAY_MS
from freshrank.schema.events import ACTION, BEGINNING, DISLIKE

MAX_WAITING = 200_000  # past it, users are not queued for a click, nor for an impression
MAX_LIVE_CLICKS = 256  # more than these in one fetch of one partition are a backlog
_SHORT_BELOW = 0.75  # of `top_k`
_IDLE_AFTER_MS = 30 * DAY_MS

Owner = TypeVar("Owner")


class Cause(IntEnum):
    """Why a user waits, the most urgent first."""

    DISLIKED = 0
    CLICKED = 1
    OTHER = 2  # an impression, a declared kind or a backlog's click: none may hold up new clicks
    STALE = 3  # nothing has happened, but their list is from an outdated model or has shrunk


_KEPT = {Cause.OTHER: 2, Cause.STALE: 1}  # lists in every round


class ScoringQueue:
    """The users of one partition who wait for a new list, in a line for each `Cause`."""

    def __init__(self, disliked: Iterable[str], list_lifetime_s: float) -> None:
        # For each user, when their oldest unanswered feedback was sent, if that is known.
        self._waiting: list[OrderedDict[str, int | None]] = [OrderedDict() for _ in Cause]
        self._waiting[Cause.DISLIKED].update(dict.fromkeys(disliked))
        self._listed_at: OrderedDict[str, float] = OrderedDict()
        self._lifetime_s = list_lifetime_s

    def __contains__(self, user: str) -> bool:
        return any(user in line for line in self._waiting)

    def note_feedback(self, kind: int, users: Sequence[str], sent_ms: Sequence[int]) -> None:
        """Feedback always asks for a list. A declared kind changes no sequence, so it can wait."""
        disliked, clicked, others, stale = self._waiting
        can_wait = kind == ACTION or len(users) > MAX_LIVE_CLICKS
        line = disliked if kind == DISLIKE else others if can_wait else clicked
        for user, sent in zip(users, sent_ms, strict=True):
            if line is not disliked and len(line) >= MAX_WAITING:
                return
            if line.get(user) or user in disliked or (user in clicked and line is not disliked):
                continue
            earlier = None if line is others else clicked.pop(user, None) or others.pop(user, None)
            line[user] = earlier or sent
            stale.pop(user, None)

    def note_shown(self, users: Sequence[str], now: float) -> None:
        """An impression asks for one only if the user has no recent one."""
        (disliked, clicked, others, stale), listed = self._waiting, self._listed_at
        self._expire(now)
        for user in users:
            if len(others) >= MAX_WAITING:
                return
            if not (user in clicked or user in others or user in listed or user in disliked):
                others[user] = None
                stale.pop(user, None)

    def note_stale(self, user: str) -> None:
        stale = self._waiting[Cause.STALE]
        if len(stale) < MAX_WAITING and user not in self:
            stale[user] = None

    def count(self, cause: Cause) -> int:
        return len(self._waiting[cause])

    def first(self, cause: Cause, count: int) -> list[str]:
        return list(islice(self._waiting[cause], count))

    def served(self, users: Sequence[str], now: float) -> list[int]:
        """Return when the feedback was sent that these lists answer."""
        sent_ms = [waiting.get(user) for user in users for waiting in self._waiting]
        self.drop(users)
        self._expire(now)
        self._listed_at.update(dict.fromkeys(users, now))
        return list(filter(None, sent_ms))

    def drop(self, users: Iterable[str]) -> None:
        for user in users:
            self._listed_at.pop(user, None)
            for line in self._waiting:
                line.pop(user, None)

    def last(self, cause: Cause, count: int) -> list[str]:
        return list(islice(reversed(self._waiting[cause]), count))[::-1]

    @property
    def is_empty(self) -> bool:
        return not any(self._waiting)

    @property
    def has_feedback(self) -> bool:
        return bool(self._waiting[Cause.DISLIKED] or self._waiting[Cause.CLICKED])

    def _expire(self, now: float) -> None:
        listed = self._listed_at
        while listed and now - next(iter(listed.values())) > self._lifetime_s:
            listed.popitem(last=False)


def choose(
    queues: Mapping[Owner, ScoringQueue], most: int, filled_to: int
) -> list[tuple[Owner, str]]:
    """Up to `most` users with feedback, by cause and then in the order of `queues`.

    Others fill the round to `filled_to`. They always get a few lists, so that a new user's first
    list comes however many are clicking. So do stale lists, after those.
    """
    chosen: list[tuple[Owner, str]] = []
    for cause in Cause:
        limit = max(filled_to, len(chosen) + _KEPT[cause]) if cause in _KEPT else most
        for owner, queue in queues.items():
            chosen += [(owner, user) for user in queue.first(cause, limit - len(chosen))]
    return chosen


def idle_until(clock: int) -> int:
    """A user with no event after this gets no new list unasked, so that theirs expires at last."""
    return max(clock - _IDLE_AFTER_MS, BEGINNING)


def has_shrunk(entries: Any, as_of: Any, top_k: int, clock: int) -> Any:
    """Whether a list that has lost items is worth making anew. Numbers or arrays of them."""
    return (entries < _SHORT_BELOW * top_k) & (as_of > idle_until(clock))


class RateLimiter:
    """A limit on the lists of a worker that is behind: so many a second, and 2/3 of its time."""

    _MAX_SHARE, _MAX_SAVED_S = 2 / 3, 1.0

    def __init__(self, per_s: float) -> None:
        self._per_s = per_s
        self._spent_until = 0.0

    def available(self, now: float) -> int:
        return int(self._per_s * min(max(now - self._spent_until, 0), self._MAX_SAVED_S))

    def spend(self, lists: int, started: float, now: float) -> None:
        earliest = max(self._spent_until, started - self._MAX_SAVED_S)
        self._spent_until = earliest + max(lists / self._per_s, (now - started) / self._MAX_SHARE)
