"""The join's rules once more, in plain slow Python: one event at a time, for all users at once."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import pvariance
from typing import NamedTuple

from freshrank.schema.events import CLICK, IMPRESSION
from freshrank.schema.examples import Step
from freshrank.state.users.journal import MIN_JOURNAL
from freshrank.state.users.record import MAX_SEQUENCE
from freshrank.state.users.uniformity import BINS_PER_DOUBLING, DECAY, EPOCH_CLICKS, HYSTERESIS

UNCLICK = 2


class Message(NamedTuple):
    at: int  # the clock when it is applied
    kind: int
    ts: int
    user: str
    items: tuple[str, ...]
    id: str | None
    names: str | None


@dataclass(eq=False)
class Row:
    message: Message
    item: str
    position: int
    serial: int
    labels: set[int] = field(default_factory=set)
    reason: str = "no_impression"  # why feedback is skipped if it waits in vain


@dataclass(eq=False)
class Moment:
    item: str
    ts: int


@dataclass
class User:
    journal: list[Row] = field(default_factory=list)
    forgotten: float = -math.inf
    sequences: tuple[list[Moment], ...] = field(default_factory=lambda: ([], [], []))
    classes: list[bool] = field(default_factory=list)  # after each click
    blocked: set[str] = field(default_factory=set)


def identity(row: Row) -> tuple:
    return row.message.kind, row.message.id, row.item, row.position


def variance(clicks: list[Moment]) -> float:
    gaps = [(b.ts - a.ts) / 1000 for a, b in pairwise(clicks)][-50:]
    return pvariance(gaps) if len(gaps) >= 3 else -1


class Reference:
    def __init__(self, window: int, horizon: int, share: float, history: int) -> None:
        self.window, self.horizon, self.share, self.history = window, horizon, share, history
        self.users: defaultdict[str, User] = defaultdict(User)
        self.steps: list[tuple] = []  # (at, kind, serial, item, labels)
        self.views: dict[int, tuple] = {}  # serial: (sequences, variance, uniform)
        self.skipped: Counter[str] = Counter()
        self._open: list[Row] = []
        self._waiting: list[Row] = []
        self._counted: dict[str, tuple[int, int]] = {}  # user: (bin, epoch)
        self._clicks = self._serial = 0
        self._to_come: list[Row] = []  # of this user, at this instant

    def take(self, message: Message, rest: list[Message]) -> None:
        """`rest` has the messages that follow it."""
        instant = [one for one in rest if (one.at, one.user) == (message.at, message.user)]
        rows = [
            Row(one, item, n, 0) for one in (message, *instant) for n, item in enumerate(one.items)
        ]
        self.pass_time(message.at if message.kind == IMPRESSION else message.at - 1)
        user, view = self.users[message.user], None
        for position, item in enumerate(message.items):
            row = Row(message, item, position, self._serial)
            self._serial += 1
            self._to_come = rows[position + 1 :]
            if not self._is_new(user, row):
                continue
            if message.kind == IMPRESSION:
                view = self.views[row.serial] = view or self._as_shown(user, message)
                self._show(row)
            else:
                self._react(user, row)
            user.journal.append(row)

    def pass_time(self, through: float) -> None:
        for row in [row for row in self._open if row.message.at + self.window <= through]:
            self._open.remove(row)
            self._step(row.message.at + self.window, Step.CLOSED, row, row.labels)
            if not row.labels:
                self._remember(row, UNCLICK)
        for row in [row for row in self._waiting if row.message.at + self.horizon <= through]:
            self._waiting.remove(row)
            self.skipped[row.reason] += 1

    def _is_new(self, user: User, row: Row) -> bool:
        message = row.message
        if message.kind not in (CLICK, IMPRESSION):
            user.blocked.add(row.item)
        if message.id and identity(row) in map(identity, user.journal):
            self.skipped["duplicate"] += 1
            return False
        if message.id and message.ts <= user.forgotten:
            self.skipped["too_late"] += 1
            return False
        journal = user.journal
        while len(journal) > MIN_JOURNAL and journal[0].message.at < message.at - self.horizon:
            if (old := journal.pop(0).message).id:
                user.forgotten = max(user.forgotten, old.ts)
        return True

    def _may_label(self, feedback: Row, shown: Message, item: str) -> bool:
        own = feedback.message
        if (own.user, feedback.item) != (shown.user, item):
            return False
        return own.names == shown.id if own.names else shown.ts - own.ts <= self.window

    def _nearer_follows(self, feedback: Row, shown: Row) -> bool:
        own, user = feedback.message, self.users[feedback.message.user]
        after = shown.message.ts if shown.message.ts <= own.ts else -math.inf
        return not own.names and any(
            (one.message.kind, one.item) == (IMPRESSION, feedback.item)
            and after < one.message.ts <= own.ts
            and not (one.message.id and identity(one) in map(identity, [*user.journal, shown]))
            and not (one.message.id and one.message.ts <= user.forgotten)
            for one in self._to_come
        )

    def _as_shown(self, user: User, shown: Message) -> tuple:
        visible = [[m for m in moments if m.ts <= shown.ts] for moments in user.sequences]
        for row in self._waiting:
            same_instant = (row.message.user, row.message.ts) == (shown.user, shown.ts)
            if same_instant or any(self._may_label(row, shown, item) for item in shown.items):
                moments = visible[row.message.kind]
                twins = [m for m in moments if (m.item, m.ts) == (row.item, row.message.ts)]
                if twins:
                    moments.remove(twins[-1])
        clicks = user.sequences[CLICK]
        unseen = [n for n, click in enumerate(clicks) if click not in visible[CLICK]]
        classes = user.classes[: unseen[0] - len(clicks)] if unseen else user.classes
        return self._names(visible), variance(visible[CLICK]), bool(classes and classes[-1])

    def _show(self, row: Row) -> None:
        self._open.append(row)
        self._step(row.message.at, Step.SHOWN, row, set())
        for early in [one for one in self._waiting if self._may_label(one, row.message, row.item)]:
            if self._nearer_follows(early, row):
                continue
            if early.message.ts - row.message.ts > self.horizon:
                early.reason = "too_late"
            else:
                self._waiting.remove(early)
                self._label(row, early.message.kind)

    def _react(self, user: User, row: Row) -> None:
        message = row.message
        shown = [
            one
            for one in user.journal
            if one.message.kind == IMPRESSION and self._may_label(row, one.message, one.item)
        ]
        before = [one for one in shown if one.message.ts <= message.ts]
        found = min(
            reversed(before or shown), key=lambda s: abs(s.message.ts - message.ts), default=None
        )
        if found is None or self._nearer_follows(row, found):
            self._waiting.append(row)
        elif message.ts - found.message.ts > self.horizon:
            row.reason = "too_late"
            if message.names:
                self.skipped["too_late"] += 1
            else:  # a newer impression of the item may yet come
                self._waiting.append(row)
        elif self._label(found, message.kind) and found not in self._open:
            self._step(message.at, Step.CORRECTED, found, {message.kind})
            unclicks = user.sequences[UNCLICK]
            twins = [m for m in unclicks if (m.item, m.ts) == (found.item, found.message.ts)]
            if twins and len(found.labels) == 1:
                unclicks.remove(twins[0])

        past = self._names([[m for m in s if m.ts <= message.ts] for s in user.sequences])
        self._remember(row, message.kind)
        if message.kind == CLICK:
            spread = variance(user.sequences[CLICK])
            user.classes.append(spread >= 0 and self._is_uniform(message.user, spread))
            self.views[row.serial] = past, spread, user.classes[-1]
            self._step(message.at, Step.CLICKED, row, set())

    def _is_uniform(self, name: str, spread: float) -> bool:
        share = self.share
        if name in self._counted:
            share += HYSTERESIS if self.users[name].classes[-1] else -HYSTERESIS
        self._clicks += 1
        own, now = int(BINS_PER_DOUBLING * math.log2(1 + spread)), self._clicks // EPOCH_CLICKS
        self._counted[name] = own, now
        weights = [(bin_, DECAY ** (now - then)) for bin_, then in self._counted.values()]
        below = sum(weight * ((bin_ < own) + (bin_ == own) / 2) for bin_, weight in weights)
        return below / sum(weight for _, weight in weights) < share

    def _label(self, shown: Row, kind: int) -> bool:
        is_first = kind not in shown.labels
        self.skipped["already_labelled"] += not is_first
        shown.labels.add(kind)
        return is_first

    def _remember(self, row: Row, sequence: int) -> None:
        moments = self.users[row.message.user].sequences[sequence]
        moments.append(Moment(row.item, row.message.ts))
        moments.sort(key=lambda moment: moment.ts)
        del moments[:-MAX_SEQUENCE]

    def _names(self, sequences: list[list[Moment]]) -> list[list[str]]:
        return [[m.item for m in reversed(moments)][: self.history] for moments in sequences]

    def _step(self, at: int, kind: Step, row: Row, labels: set[int]) -> None:
        self.steps.append((at, kind, row.serial, row.item, (0 in labels, 1 in labels)))
