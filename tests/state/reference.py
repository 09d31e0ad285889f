"""The join's rules once more, in plain slow Python: one event at a time, for all users at once."""

import math
from bisect import insort
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import pvariance
from typing import NamedTuple

from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION
from freshrank.schema.examples import Step
from freshrank.schema.heads import BUILT_IN, Head
from freshrank.state.users.journal import MIN_JOURNAL
from freshrank.state.users.record import MAX_SEQUENCE
from freshrank.state.users.sightings import KEPT_APART
from freshrank.state.users.uniformity import BINS_PER_DOUBLING, DECAY, EPOCH_CLICKS, HYSTERESIS

CLICKS, DISLIKES, UNCLICKS = range(3)
SEQUENCES = {CLICK: CLICKS, DISLIKE: DISLIKES}


class Message(NamedTuple):
    at: int  # the clock when it is applied
    kind: int
    ts: int
    user: str
    items: tuple[str, ...]
    id: str | None
    names: str | None
    head: Head | None = None  # of feedback
    value: float | None = None
    undo: bool = False
    scores: tuple[float | None, ...] = ()  # the one feature of each item, if it has any


@dataclass(eq=False)
class Row:
    message: Message
    item: str
    position: int
    serial: int
    labels: Counter[Head] = field(default_factory=Counter)
    joined: "Row | None" = None  # the impression of feedback
    is_undone: bool = False
    has_waited: bool = False  # for the impression that it has joined
    reason: str = "no_impression"  # why feedback is skipped if it waits in vain


@dataclass(eq=False)
class Entry:
    item: str
    ts: int


@dataclass
class User:
    journal: list[Row] = field(default_factory=list)
    forgotten: float = -math.inf
    sequences: tuple[list[Entry], ...] = field(default_factory=lambda: ([], [], []))
    classes: list[bool] = field(default_factory=list)  # after each click
    verdicts: dict[str, tuple[int, bool]] = field(default_factory=dict)  # item: (ts, is disliked)
    # By item: the [time, count] of its showings, and the time of each click, the oldest first.
    shown: dict[str, list[list[int]]] = field(default_factory=lambda: defaultdict(list))
    clicked: dict[str, list[int]] = field(default_factory=lambda: defaultdict(list))

    @property
    def blocked(self) -> set[str]:
        return {item for item, (_, is_disliked) in self.verdicts.items() if is_disliked}

    def alike(self, feedback: Row) -> list[Row]:
        key = feedback.message.head, feedback.item
        return [row for row in self.journal if (row.message.head, row.item) == key]

    def counted(self, feedback: Row) -> list[Row]:
        return [r for r in self.alike(feedback) if r.joined and not (r.message.undo or r.is_undone)]

    def later_undos(self, feedback: Row) -> list[Row]:
        ts = feedback.message.ts
        return [row for row in self.alike(feedback) if row.message.undo and row.message.ts > ts]

    def retract(self, sequence: int, item: str, since: float, through: int) -> bool:
        if sequence == CLICKS and (own := [t for t in self.clicked[item] if since <= t <= through]):
            self.clicked[item].remove(own[-1])
        entries = self.sequences[sequence]
        found = [one for one in entries if one.item == item and since <= one.ts <= through]
        if found:
            entries.remove(found[-1])
        return bool(found)

    def exposure(self, item: str, ts: int, hidden_clicks=()) -> tuple:
        shown = [(time, count) for time, count in self.shown[item] if time <= ts]
        clicks = Counter(time for time in self.clicked[item] if time <= ts) - Counter(hidden_clicks)
        latest = max(dict(shown), default=None), max(clicks, default=None)
        since_s = (-1 if time is None else (ts - time) / 1000 for time in latest)
        return sum(count for _, count in shown), *since_s

    def count_showing(self, item: str, ts: int) -> None:
        entries = self.shown[item]
        insort(entries, [ts, 1], key=lambda entry: entry[0])
        if len(entries) > KEPT_APART:
            _, count = entries.pop(0)
            entries[0][1] += count


def identity(row: Row) -> tuple:
    return row.message.head, row.message.undo, row.message.id, row.item, row.position


def built_in(labels: dict[Head, float]) -> tuple:
    return tuple(labels.get(head, 0) for head in BUILT_IN)


def variance(clicks: list[Entry]) -> float:
    gaps = [(b.ts - a.ts) / 1000 for a, b in pairwise(clicks)][-50:]
    return pvariance(gaps) if len(gaps) >= 3 else -1


class Reference:
    def __init__(self, window: int, horizon: int, share: float, history: int) -> None:
        self.window, self.horizon, self.share, self.history = window, horizon, share, history
        self.users: defaultdict[str, User] = defaultdict(User)
        self.steps: list[tuple] = []  # (at, kind, serial, item, labels, key, change, total, undo)
        self.views: dict[int, tuple] = {}  # serial: (sequences, variance, uniform)
        self.shown_with: dict[int, tuple] = {}  # serial: (exposure, score)
        self.skipped: Counter[str] = Counter()
        self.joined = 0
        self.unjoined: Counter[str] = Counter()
        self._open: list[Row] = []
        self._waiting: list[Row] = []
        self._incomplete: set[Row] = set()  # impressions with an action that has left the journal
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
        user, view, exposures = self.users[message.user], None, {}
        for position, item in enumerate(message.items):
            row = Row(message, item, position, self._serial)
            self._serial += 1
            self._to_come = rows[position + 1 :]
            if not self._is_new(user, row):
                continue
            if message.kind == IMPRESSION:
                view = self.views[row.serial] = view or self._as_shown(user, message)
                if item not in exposures:
                    exposures[item] = user.exposure(item, message.ts, self._own_clicks(row))
                    user.count_showing(item, message.ts)
                self.shown_with[row.serial] = exposures[item], message.scores[position]
                self._show(row)
                user.journal.append(row)
            else:
                self._react(user, row)

    def pass_time(self, through: float) -> None:
        for row in [row for row in self._open if row.message.at + self.window <= through]:
            self._open.remove(row)
            self._step(row.message.at + self.window, Step.CLOSED, row, built_in(row.labels))
            if not any(built_in(row.labels)):
                self._remember(row, UNCLICKS)
        for row in [row for row in self._waiting if row.message.at + self.horizon <= through]:
            self._waiting.remove(row)
            self.skipped[row.reason] += 1
            if row.reason == "no_impression":
                self.unjoined[self._why_unjoined(row)] += 1

    def _why_unjoined(self, row: Row) -> str:
        message, shown = row.message, self.users[row.message.user].shown
        if not shown[row.item]:
            return "item_not_shown" if any(shown.values()) else "user_not_shown"
        is_near = any(abs(ts - message.ts) <= self.horizon for ts, _ in shown[row.item])
        return "other_impression" if message.names and is_near else "other_time"

    def _is_new(self, user: User, row: Row) -> bool:
        message = row.message
        if message.id and identity(row) in map(identity, user.journal):
            self.skipped["duplicate"] += 1
            return False
        is_doubtful = bool(message.id) and message.ts <= user.forgotten
        if message.kind == DISLIKE:
            ts = message.ts - is_doubtful
            if ts >= user.verdicts.get(row.item, (0,))[0]:
                user.verdicts[row.item] = ts, not message.undo
            while message.undo and user.retract(DISLIKES, row.item, -math.inf, ts):
                pass
        if is_doubtful:
            self.skipped["too_late"] += 1
            return False
        journal = user.journal
        while len(journal) > MIN_JOURNAL and journal[0].message.at < message.at - self.horizon:
            if (old := journal.pop(0)).message.id:
                user.forgotten = max(user.forgotten, old.message.ts)
            if old.message.kind == ACTION and old.joined:
                self._incomplete.add(old.joined)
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
        visible = [[m for m in entries if m.ts <= shown.ts] for entries in user.sequences]
        just_joined = [
            row
            for row in user.journal
            if row.has_waited and (row.message.at, row.message.ts) == (shown.at, shown.ts)
        ]
        for row in self._waiting + just_joined:
            if row.message.kind == ACTION or row.message.undo or row.is_undone:
                continue
            same_instant = (row.message.user, row.message.ts) == (shown.user, shown.ts)
            if same_instant or any(self._may_label(row, shown, item) for item in shown.items):
                entries = visible[SEQUENCES[row.message.kind]]
                twins = [m for m in entries if (m.item, m.ts) == (row.item, row.message.ts)]
                if twins:
                    entries.remove(twins[-1])
        clicks = user.sequences[CLICKS]
        unseen = [n for n, click in enumerate(clicks) if click not in visible[CLICKS]]
        classes = user.classes[: unseen[0] - len(clicks)] if unseen else user.classes
        return self._names(visible), variance(visible[CLICKS]), bool(classes and classes[-1])

    def _own_clicks(self, shown: Row) -> list[int]:
        """The times of those that have outrun the impression."""
        own = shown.message
        return [
            row.message.ts
            for row in self._waiting
            if (row.message.kind, row.message.undo) == (CLICK, False)
            and (row.message.user, row.item) == (own.user, shown.item)
            and (row.message.ts == own.ts or self._may_label(row, own, shown.item))
        ]

    def _show(self, row: Row) -> None:
        self._open.append(row)
        self._step(row.message.at, Step.SHOWN, row)
        for early in [one for one in self._waiting if self._may_label(one, row.message, row.item)]:
            if self._nearer_follows(early, row):
                continue
            if early.message.ts - row.message.ts > self.horizon:
                early.reason = "too_late"
            else:
                self._waiting.remove(early)
                early.has_waited = True
                self._attach(early, row, row.message.at)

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
        undone = [one for one in user.counted(row) if one.message.ts <= message.ts]
        latest = max(reversed(undone), key=lambda one: one.message.ts, default=None)
        if message.undo and not message.names and latest and latest.joined in user.journal:
            found = latest.joined
        elif found and self._nearer_follows(row, found):
            found = None
        user.journal.append(row)
        if found is None:
            self._waiting.append(row)
        elif message.ts - found.message.ts > self.horizon:
            row.reason = "too_late"
            if message.names:
                self.skipped["too_late"] += 1
            else:  # a newer impression of the item may yet come
                self._waiting.append(row)
        else:
            self._attach(row, found, message.at)

        if message.kind == CLICK and message.undo and not row.joined:
            user.retract(CLICKS, row.item, -math.inf, message.ts)
        if message.kind == ACTION or message.undo or row.is_undone:
            return
        if any(message.kind == DISLIKE or not undo.joined for undo in user.later_undos(row)):
            return
        past = self._names([[m for m in s if m.ts <= message.ts] for s in user.sequences])
        if message.kind == CLICK or row.item in user.blocked:
            self._remember(row, SEQUENCES[message.kind])
        if message.kind == CLICK:
            spread = variance(user.sequences[CLICKS])
            user.classes.append(spread >= 0 and self._is_uniform(message.user, spread))
            self.views[row.serial] = past, spread, user.classes[-1]
            self._step(message.at, Step.CLICKED, row)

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

    def _attach(self, row: Row, shown: Row, at: int) -> None:
        message, user = row.message, self.users[row.message.user]
        head, before, is_click = message.head, shown.labels[message.head], message.kind == CLICK
        if message.kind == ACTION and shown in self._incomplete:
            self.skipped["too_late"] += 1
            return
        self.joined += 1
        row.joined, own = shown, [one for one in user.counted(row) if one.joined is shown]
        if message.undo:
            covered = [one for one in own if one.message.ts <= message.ts]
            for one in covered:
                one.is_undone = True
                if is_click:
                    user.retract(CLICKS, one.item, one.message.ts, one.message.ts)
            kept = [one.message.value for one in own if not one.is_undone]
            after = sum(kept) if head.numeric else bool(kept)
            reason = "nothing_to_undo" if after >= before else None
            if is_click and not reason and not covered:
                user.retract(CLICKS, row.item, -math.inf, message.ts)
        elif any(undo.joined is shown for undo in user.later_undos(row)):
            row.is_undone, reason = True, "undone"
            if is_click and shown not in user.journal:  # it has waited, in the sequence
                user.retract(CLICKS, row.item, message.ts, message.ts)
        else:
            after = before + message.value if head.numeric else 1
            reason = "already_labelled" if before and not head.numeric else None
        if reason:
            self.skipped[reason] += 1
        else:
            self._relabel(user, shown, message, after, at)

    def _relabel(self, user: User, shown: Row, message: Message, after: float, at: int) -> None:
        head, was_unclick = message.head, not any(built_in(shown.labels))
        change, shown.labels[head] = after - shown.labels[head], after
        kind = Step.JOINED_EARLY if at == shown.message.at else Step.JOINED
        if shown not in self._open:
            kind, is_unclick = Step.CORRECTED, not any(built_in(shown.labels))
            if was_unclick and not is_unclick:
                user.retract(UNCLICKS, shown.item, shown.message.ts, shown.message.ts)
            if is_unclick and not was_unclick:
                self._remember(shown, UNCLICKS)
        if message.kind == ACTION:
            self._step(at, kind, shown, action=(head.key, change, after), undo=message.undo)
        elif message.undo or kind == Step.CORRECTED:
            self._step(at, kind, shown, built_in({head: change}), undo=message.undo)

    def _remember(self, row: Row, sequence: int) -> None:
        entries = self.users[row.message.user].sequences[sequence]
        entries.append(Entry(row.item, row.message.ts))
        entries.sort(key=lambda entry: entry.ts)
        del entries[:-MAX_SEQUENCE]
        if sequence == CLICKS:
            insort(self.users[row.message.user].clicked[row.item], row.message.ts)

    def _names(self, sequences: list[list[Entry]]) -> list[list[str]]:
        return [[m.item for m in reversed(entries)][: self.history] for entries in sequences]

    def _step(
        self, at: int, kind: Step, row: Row, labels=(0, 0), action=(0, 0, 0), undo=False
    ) -> None:
        self.steps.append((at, kind, row.serial, row.item, labels, *action, undo))
