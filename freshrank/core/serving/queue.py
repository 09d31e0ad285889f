"""Who needs a new list, and how soon. A user with many waiting events is scored once."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import islice
from typing import TypeVar

from freshrank.schema.events import ACTION, DISLIKE

MAX_WAITING = 200_000  # past it, users are not queued for a click, nor for an impression
MAX_LIVE_CLICKS = 256  # more than these in one fetch of one partition are a backlog
SHOWN_WAIT_S = 0.5  # for the rest of a page that is sent an item at a time, and for quick feedback

Owner = TypeVar("Owner")


class Cause(IntEnum):
    """Why a user waits, the most urgent first."""

    DISLIKED = 0
    CLICKED = 1
    OTHER = 2  # an impression, a declared kind or a backlog's click: none may hold up new clicks
    STALE = 3  # nothing has happened, but their list is outdated, has shrunk or is due


_KEPT = {Cause.OTHER: 2, Cause.STALE: 1}  # lists in every round


class ScoringQueue:
    """The users of one partition who wait for a new list, in a line for each `Cause`."""

    def __init__(self, disliked: Iterable[str] = ()) -> None:
        # For each user, when their oldest unanswered feedback was sent, if that is known.
        self._waiting: list[OrderedDict[str, int | None]] = [OrderedDict() for _ in Cause]
        self._waiting[Cause.DISLIKED].update(dict.fromkeys(disliked))
        self._shown: OrderedDict[str, float] = OrderedDict()  # in no line yet, and since when

    def __len__(self) -> int:
        return len(self._shown) + sum(map(len, self._waiting))

    def __contains__(self, user: str) -> bool:
        return user in self._shown or any(user in line for line in self._waiting)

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
            self._shown.pop(user, None)

    def note_shown(self, users: Sequence[str], now: float) -> None:
        """Every impression asks for a list too, but first waits for `release_shown`."""
        (disliked, clicked, others, stale), shown = self._waiting, self._shown
        for user in users:
            if len(others) + len(shown) >= MAX_WAITING:
                return
            if not (user in shown or user in clicked or user in others or user in disliked):
                shown[user] = now
                stale.pop(user, None)

    def release_shown(self, now: float) -> None:
        """Those whose first unanswered impression has waited long enough join their line."""
        shown, others = self._shown, self._waiting[Cause.OTHER]
        while shown and now - next(iter(shown.values())) >= SHOWN_WAIT_S:
            others[shown.popitem(last=False)[0]] = None

    def note_stale(self, user: str) -> None:
        stale = self._waiting[Cause.STALE]
        if len(stale) < MAX_WAITING and user not in self:
            stale[user] = None

    def count(self, cause: Cause) -> int:
        return len(self._waiting[cause])

    def first(self, cause: Cause, count: int) -> list[str]:
        return list(islice(self._waiting[cause], count))

    def served(self, users: Sequence[str]) -> list[int]:
        """Return when the feedback was sent that these lists answer."""
        sent_ms = [waiting.get(user) for user in users for waiting in self._waiting]
        self.drop(users)
        return list(filter(None, sent_ms))

    def drop(self, users: Iterable[str]) -> None:
        for user in users:
            self._shown.pop(user, None)
            for line in self._waiting:
                line.pop(user, None)

    def last(self, cause: Cause, count: int) -> list[str]:
        return list(islice(reversed(self._waiting[cause]), count))[::-1]

    @property
    def is_empty(self) -> bool:
        """Whether nobody stands in a line."""
        return not any(self._waiting)

    @property
    def has_feedback(self) -> bool:
        return bool(self._waiting[Cause.DISLIKED] or self._waiting[Cause.CLICKED])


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
