"""Who needs a new list, and how soon. A user with many waiting events is scored once."""

from collections import Counter, OrderedDict
from collections.abc import Iterable, Mapping, Sequence
from enum import IntEnum
from itertools import islice, repeat, takewhile
from typing import Any, TypeVar

from freshrank.schema.events import ACTION, DISLIKE

MAX_WAITING = 200_000  # users: in a line of feedback, and in all those of impressions
MAX_LIVE_CLICKS = 256  # more than these in one fetch of one partition are a backlog
SHOWN_WAIT_S = 0.5  # for the rest of a page that is sent an item at a time, and for quick feedback
OVERDUE_AFTER_S = 2.0

Owner = TypeVar("Owner")


class Cause(IntEnum):
    """Why a user waits, the most urgent first."""

    DISLIKED = 0
    CLICKED = 1
    OTHER = 2  # a declared kind or a backlog's click: neither may hold up new clicks
    SHOWN = 3
    LISTLESS = 4  # overdue, and they have no list at all
    STALE = 5  # nothing has happened, but their list is outdated, has shrunk or is due
    OVERDUE = 6  # their impression was passed over for newer ones


FEEDBACK = Cause.DISLIKED, Cause.CLICKED, Cause.OTHER
# These lines go newest first, since whoever saw a page last is the likeliest to ask for another.
IMPRESSIONS = Cause.SHOWN, Cause.LISTLESS, Cause.OVERDUE
# Places that a round keeps for each.
_KEPT = {Cause.OTHER: 2, Cause.SHOWN: 2, Cause.LISTLESS: 2, Cause.STALE: 1, Cause.OVERDUE: 0}


class ScoringQueue:
    """The users of one partition who wait for a new list, each in the line of one `Cause`."""

    def __init__(self, disliked: Iterable[str] = ()) -> None:
        # For each user, when their oldest unanswered feedback was sent, if that is known. In the
        # line SHOWN, when their impression was noted.
        self._waiting: list[OrderedDict[str, int]] = [OrderedDict() for _ in Cause]
        self._waiting[Cause.DISLIKED].update(dict.fromkeys(disliked, 0))
        self._shown: OrderedDict[str, float] = OrderedDict()  # in no line yet, and since when
        # Those of the present round, with the place in a line that an event since then has earned.
        self._in_round: dict[str, tuple[Cause, int] | None] = {}

    def __len__(self) -> int:
        return len(self._shown) + sum(map(len, self._waiting))

    def __contains__(self, user: str) -> bool:
        return user in self._shown or any(user in line for line in self._waiting)

    def note_feedback(self, kind: int, users: Sequence[str], sent_ms: Sequence[int]) -> None:
        """Feedback always asks for a list. A declared kind changes no sequence, so it can wait."""
        disliked, clicked, others, *lower = self._waiting
        can_wait = kind == ACTION or len(users) > MAX_LIVE_CLICKS
        cause = Cause.DISLIKED if kind == DISLIKE else Cause.OTHER if can_wait else Cause.CLICKED
        self._note_too_late(cause, users, sent_ms)
        line = self._waiting[cause]
        for user, sent in zip(users, sent_ms, strict=True):
            if line is not disliked and len(line) >= MAX_WAITING:
                return
            if line.get(user) or user in disliked or (user in clicked and line is not disliked):
                continue
            earlier = 0 if line is others else clicked.pop(user, 0) or others.pop(user, 0)
            line[user] = earlier or sent
            self._shown.pop(user, None)
            for other in lower:
                other.pop(user, None)

    def note_shown(self, users: Sequence[str], now: float) -> None:
        """Every impression asks for a list too, but first waits for `release_shown`."""
        (disliked, clicked, others, shown, listless, stale, overdue) = self._waiting
        self._note_too_late(Cause.SHOWN, users, repeat(int(1000 * now)))
        for user in users:
            if user in self._shown or user in clicked or user in others or user in disliked:
                continue
            if user in shown:
                shown[user] = int(1000 * now)
                shown.move_to_end(user)
            else:
                self._shown[user] = now
                for line in listless, stale, overdue:
                    line.pop(user, None)
        self._shed()

    def release_shown(self, now: float) -> None:
        """Those whose first unanswered impression has waited long enough join their line."""
        shown, line = self._shown, self._waiting[Cause.SHOWN]
        while shown and now - next(iter(shown.values())) >= SHOWN_WAIT_S:
            user, noted = shown.popitem(last=False)
            line[user] = int(1000 * noted)

    def pass_over(self, now: float, most: int) -> list[str]:
        """Move up to so many whose impressions have become overdue to that line. Return them."""
        shown, until_ms = self._waiting[Cause.SHOWN], 1000 * (now - OVERDUE_AFTER_S)
        users = list(takewhile(lambda user: shown[user] <= until_ms, islice(shown, most)))
        self._move(users, Cause.SHOWN, Cause.OVERDUE)
        return users

    def note_listless(self, users: Iterable[str]) -> None:
        """These have no list, so those of them who are overdue move up."""
        self._move(users, Cause.OVERDUE, Cause.LISTLESS)

    def note_stale(self, user: str) -> None:
        stale = self._waiting[Cause.STALE]
        if len(stale) < MAX_WAITING:
            self._waiting[Cause.OVERDUE].pop(user, None)
            if user not in self:
                stale[user] = 0

    def count(self, *causes: Cause) -> int:
        return sum(len(self._waiting[cause]) for cause in causes)

    def first(self, cause: Cause, count: int) -> list[str]:
        line = self._waiting[cause]
        return list(islice(reversed(line) if cause in IMPRESSIONS else line, count))

    def begin_round(self, users: Iterable[str]) -> None:
        """Their lists are being made, so an event that is noted from now on needs another."""
        self._in_round = dict.fromkeys(users)

    def served(self, users: Sequence[str]) -> list[int]:
        """Return when the feedback was sent that these lists answer."""
        sent_ms = [self._waiting[cause].get(user) for user in users for cause in FEEDBACK]
        again = {user: place for user in users if (place := self._in_round.get(user))}
        self.drop(users)
        for user, (cause, since_ms) in again.items():
            self._waiting[cause][user] = since_ms
        return list(filter(None, sent_ms))

    def drop(self, users: Iterable[str]) -> None:
        for user in users:
            self._shown.pop(user, None)
            self._in_round.pop(user, None)
            for line in self._waiting:
                line.pop(user, None)

    def last(self, cause: Cause, count: int) -> list[str]:
        """The latest to have joined that line, in the order in which they did."""
        return list(islice(reversed(self._waiting[cause]), count))[::-1]

    @property
    def is_empty(self) -> bool:
        """Whether nobody stands in a line."""
        return not any(self._waiting)

    @property
    def has_feedback(self) -> bool:
        return bool(self._waiting[Cause.DISLIKED] or self._waiting[Cause.CLICKED])

    def _note_too_late(self, cause: Cause, users: Iterable[str], times_ms: Iterable[int]) -> None:
        for user, at_ms in zip(users, times_ms, strict=False) if self._in_round else ():
            if user in self._in_round:
                self._in_round[user] = min(self._in_round[user] or (cause, at_ms), (cause, at_ms))

    def _move(self, users: Iterable[str], source: Cause, target: Cause) -> None:
        for user in users:
            if self._waiting[source].pop(user, None) is not None:
                self._waiting[target][user] = 0

    def _shed(self) -> None:
        """Past the bound, the least useful of the impressions' lists are given up."""
        excess = len(self._shown) + self.count(*IMPRESSIONS) - MAX_WAITING
        lines: list[OrderedDict[str, Any]] = [self._waiting[cause] for cause in IMPRESSIONS]
        for line in *reversed(lines), self._shown:
            while excess > 0 and line:
                line.popitem(last=False)
                excess -= 1


def choose(
    queues: Mapping[Owner, ScoringQueue], most: int, filled_to: int, *, keeps: bool = True
) -> list[tuple[Owner, str]]:
    """Up to `most` users with feedback, by cause and then in the order of `queues`.

    Others fill the round to `filled_to`. If it `keeps` places, most causes get a few lists beyond
    that, so that a new user's first list comes however many are clicking.
    """
    waiting = {cause: sum(queue.count(cause) for queue in queues.values()) for cause in Cause}
    kept = {cause: min(count * keeps, waiting[cause]) for cause, count in _KEPT.items()}
    chosen: list[tuple[Owner, str]] = []
    for cause in Cause:
        if cause in kept:
            least = kept.pop(cause)
            count = max(least, filled_to - len(chosen) - sum(kept.values()))
        else:
            count = most - len(chosen)
        if waiting[cause] and count > 0:
            chosen += _in_turns(queues, cause, count)
    return chosen


def _in_turns(
    queues: Mapping[Owner, ScoringQueue], cause: Cause, count: int
) -> list[tuple[Owner, str]]:
    """The first of that line in every queue, then the second, and so on; grouped by queue."""
    lines = {owner: queue.first(cause, count) for owner, queue in queues.items()}
    turns = (owner for at in range(count) for owner, line in lines.items() if at < len(line))
    taken = Counter(islice(turns, count))
    return [(owner, user) for owner, line in lines.items() for user in line[: taken[owner]]]


class RoundBudget:
    """How many users a round can take, so that feedback which comes meanwhile waits only briefly.

    It goes by what lists have lately cost, less the time of other work since the last round.
    """

    _MEMORY = 8  # rounds
    _BUSY_S, _QUIET_S = 0.015, 0.04  # a round's length while feedback comes, and while none does
    _WORTH_A_ROUND = 16  # users; with fewer, a round's fixed cost is most of its time

    def __init__(self) -> None:
        self._each_s = 0.003
        self._spent_s = 0.0

    def room(self, *, is_quiet: bool) -> int:
        """Small rounds make each list look costly, so time alone would shrink them ever further."""
        most = self.users_in(self._QUIET_S)
        wanted = max(self.users_in(self._BUSY_S), self._WORTH_A_ROUND)
        return most if is_quiet else min(wanted, most)

    def users_in(self, seconds: float) -> int:
        """At least one, or lists that take longer than a round would never be made."""
        return max(int((seconds - self._spent_s) / self._each_s), 1)

    def note_other_work(self, seconds: float) -> None:
        self._spent_s += seconds

    def note_round(self, users: int, seconds: float) -> None:
        """One pause, as for compiling or swapping, must not shrink many rounds."""
        self._spent_s = 0.0
        if users:
            each_s = min(max(seconds / users, 1e-5), 3 * self._each_s)
            self._each_s += (each_s - self._each_s) / self._MEMORY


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
