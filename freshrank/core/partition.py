"""One partition of the users: their records, their timers, and the clock they share."""

import heapq
from collections.abc import Sequence

import msgspec
import numpy as np

from freshrank.columns import Array, Ragged, concat, take
from freshrank.config import Settings
from freshrank.events import BEGINNING, DISLIKE, IMPRESSION, NEVER, NO_EVENTS, Events, keys_of
from freshrank.examples import NO_VIEW, SERIAL_BITS, STEP, Examples, Step
from freshrank.state import record, uniformity
from freshrank.state.history import Present, present
from freshrank.state.join import SKIP_REASONS, Joined, Timing, join
from freshrank.state.store import Store

USER_PREFIX = b"user:"
_PREVIEWED_ROWS = 1000
_EVICTIONS_AT_ONCE = 2000
PROGRESS_KEY = b"progress"


class Progress(msgspec.Struct):
    """What a partition stores beside its users."""

    next_serial: int
    clock: int = BEGINNING
    users: int = 0
    uniform_users: int = 0
    skipped: dict[str, int] = {}
    variances: bytes = bytes(uniformity.HISTOGRAM.itemsize)


def stored_progress(store: Store, number: int = 0) -> Progress:
    if stored := store.get(PROGRESS_KEY):
        return msgspec.msgpack.decode(stored, type=Progress)
    return Progress(next_serial=number << SERIAL_BITS)


class Partition:
    """Changes go to `store.uncommitted`; the shell decides when they are committed."""

    def __init__(self, store: Store, settings: Settings, number: int = 0, of: int = 1) -> None:
        self._store = store
        self._settings = settings
        self._max_users = max(settings.max_users // of, 1)
        self.progress = stored_progress(store, number)
        names, heads = self._committed_heads()
        self._due: dict[str, int] = {}
        self._timers: list[tuple[int, str]] = []
        self._set_timers(names, heads)
        self._idlest: list[tuple[str, int]] = []  # to evict from the end, unless active since

    def apply(self, events: Events, clock: int, quiet_ms: int = 0) -> Examples:
        """Apply the events up to `clock`, which are in order, and close the windows now due."""
        progress = self.progress
        due = self._pop_due(clock + quiet_ms)
        if not due and not len(events.rows) and clock == progress.clock:
            return Examples.none(self._settings.history)

        names, keys = _distinct(
            concat([events.user_names, np.array(due, object)]),
            concat([events.rows["user"], keys_of(due)]),
        )
        store_keys, records = self._load(names)
        joined = self._join(records, keys, events, clock, quiet_ms)
        heads = self._classify(joined)
        self._set_timers(names, heads)

        progress.clock = clock
        progress.next_serial += len(events.rows)
        progress.users += int(np.count_nonzero(records.sizes == 0))
        for reason, count in zip(SKIP_REASONS, joined.skipped.tolist(), strict=True):
            progress.skipped[reason] = progress.skipped.get(reason, 0) + count
        self._store.uncommitted.update(zip(store_keys, joined.records.to_words(), strict=True))
        self._evict_idlest(most=_EVICTIONS_AT_ONCE + len(names))
        self._store.uncommitted[PROGRESS_KEY] = msgspec.msgpack.encode(progress)

        item_names, items = _distinct(events.item_names, events.rows["item"])
        return Examples(
            joined.steps, joined.views, dict(zip(items.tolist(), item_names, strict=True))
        )

    def present(self, users: Sequence[str], unapplied: Events = NO_EVENTS) -> Present:
        """These distinct users as they will stand after the unapplied events. Changes nothing."""
        return present(self.records(users, unapplied), keys_of(users), self._settings.history)

    def records(self, users: Sequence[str], unapplied: Events = NO_EVENTS) -> Ragged:
        """The records from which `present` reads."""
        keys = keys_of(users)
        order = np.argsort(keys)
        _, records = self._load([users[i] for i in order])
        theirs = take(unapplied, _worth_previewing(unapplied.rows, keys))
        if len(theirs.rows):
            records = self._join(records, keys[order], theirs, self.progress.clock, 0).records
        return take(records, np.argsort(order))

    def forget(self, users: Sequence[str]) -> Examples:
        """Erase these distinct users, and tell the trainer to drop their open impressions."""
        progress, (keys, records) = self.progress, self._load(users)
        entries = concat([record.journal_of(records.row(row)) for row in range(len(users))])
        pending = entries[entries["pending"] > 0]
        shown = pending[pending["kind"] == IMPRESSION]
        steps = np.zeros(len(shown), STEP)
        steps["kind"], steps["at"], steps["view_row"] = Step.FORGOTTEN, progress.clock, NO_VIEW
        steps["serial"], steps["labels"] = shown["link"], shown["labels"]

        waiting_feedback = len(pending) - len(shown)
        progress.skipped["forgotten"] = progress.skipped.get("forgotten", 0) + waiting_feedback
        progress.users -= int(np.count_nonzero(records.sizes))
        known = take(records, np.flatnonzero(records.sizes))
        progress.uniform_users -= _count_uniform(record.heads_of(known))
        for user in users:
            self._due.pop(user, None)
        self._store.uncommitted |= dict.fromkeys(keys)
        self._store.uncommitted[PROGRESS_KEY] = msgspec.msgpack.encode(progress)
        return Examples.none(self._settings.history)._replace(steps=steps)

    def _load(self, names: Sequence[str]) -> tuple[list[bytes], Ragged]:
        keys, stored = self._stored(names)
        return keys, Ragged.from_words(stored)

    def _stored(self, names: Sequence[str]) -> tuple[list[bytes], list[bytes | None]]:
        keys = [USER_PREFIX + name.encode() for name in names]
        return keys, self._store.get_many(keys)

    def _join(
        self, records: Ragged, users: Array, events: Events, clock: int, quiet_ms: int
    ) -> Joined:
        settings = self._settings
        timing = Timing(int(settings.window), int(settings.horizon), clock, quiet_ms)
        return join(records, users, events, self.progress.next_serial, timing, settings.history)

    def _classify(self, joined: Joined) -> Array:
        """Classes compare users with each other, so they are settled in time order, afterwards."""
        histogram = np.frombuffer(bytearray(self.progress.variances), uniformity.HISTOGRAM)
        heads = record.heads_of(joined.records)
        share = self._settings.uniform_share
        facts = joined.views.facts
        uniform_before = _count_uniform(heads)
        uniformity.classify(histogram, share, joined.steps, facts, joined.clicks_ago, heads)
        self.progress.uniform_users += _count_uniform(heads) - uniform_before
        record.write_heads(joined.records, heads)
        self.progress.variances = histogram.tobytes()
        return heads

    def _set_timers(self, names: Sequence[str], heads: Array) -> None:
        waiting = np.flatnonzero(heads["due"] != NEVER)
        for index, due in zip(waiting.tolist(), heads["due"][waiting].tolist(), strict=True):
            if due < self._due.get(names[index], NEVER):
                self._due[names[index]] = due
                heapq.heappush(self._timers, (due, names[index]))

    def _pop_due(self, through: int) -> list[str]:
        names = []
        while self._timers and self._timers[0][0] <= through:
            due, name = heapq.heappop(self._timers)
            if self._due.get(name) == due:
                del self._due[name]
                names.append(name)
        return names

    def _committed_heads(self) -> tuple[list[str], Array]:
        names, heads = [], bytearray()
        for key, value in self._store.committed_items(USER_PREFIX):
            names.append(key.removeprefix(USER_PREFIX).decode())
            heads += value[: record.HEAD.itemsize]
        return names, np.frombuffer(heads, record.HEAD)

    def _evict_idlest(self, most: int) -> None:
        """Past the cap, forget the idlest tenth, a few at a time so that commits stay small."""
        progress, floor = self.progress, int(0.9 * self._max_users)
        if not self._idlest and progress.users > self._max_users:
            names, heads = self._committed_heads()
            busy = [USER_PREFIX + name.encode() in self._store.uncommitted for name in names]
            idle = np.flatnonzero((heads["due"] == NEVER) & ~np.array(busy, bool))
            order = idle[np.argsort(heads["as_of"][idle], kind="stable")][: progress.users - floor]
            self._idlest = [(names[i], int(heads["as_of"][i])) for i in order[::-1].tolist()]
        victims, self._idlest = self._idlest[-most:], self._idlest[:-most]
        for (_, as_of), key, stored in zip(
            victims, *self._stored([n for n, _ in victims]), strict=True
        ):
            head = np.frombuffer(stored, record.HEAD, 1) if stored else None
            if head is not None and head["as_of"][0] == as_of and head["due"][0] == NEVER:
                self._store.uncommitted[key] = None
                progress.users -= 1
                progress.uniform_users -= _count_uniform(head)


def _count_uniform(heads: Array) -> int:
    return int(np.count_nonzero(heads["classes"] & 1))


def _worth_previewing(rows: Array, users: Array) -> Array:
    """Their latest events and all their dislikes, so that one user's flood delays nobody's list."""
    chosen = np.isin(rows["user"], users)
    if np.count_nonzero(chosen) > _PREVIEWED_ROWS:
        for user in users:
            own = (rows["user"] == user) & (rows["kind"] != DISLIKE)
            chosen[np.flatnonzero(own)[:-_PREVIEWED_ROWS]] = False
    return np.flatnonzero(chosen)


def _distinct(names: Array, keys: Array) -> tuple[list[str], Array]:
    """Each name once, sorted by its key."""
    distinct, first = np.unique(keys, return_index=True)
    return names[first].tolist(), distinct
