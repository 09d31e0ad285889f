"""One partition of the users: their records, their timers, and the clock they share."""

from collections.abc import Sequence

import msgspec
import numpy as np

from freshrank.config import Settings
from freshrank.core.serving.calibration import ServedCalibration
from freshrank.kernels.columns import Array, Ragged, Record, concat, order_by, take
from freshrank.kernels.key_index import numbered
from freshrank.migration.users import upgrade_store
from freshrank.schema.events import (
    BEGINNING,
    BLOCK,
    CLICK,
    DISLIKE,
    IMPRESSION,
    NO_EVENTS,
    PROFILE,
    Events,
)
from freshrank.schema.examples import NO_VIEW, SERIAL_BITS, STEP, Examples, Step, signature
from freshrank.schema.keys import keys_of
from freshrank.state.store import Store
from freshrank.state.users import record, uniformity
from freshrank.state.users.cache import USER_PREFIX, RecordCache
from freshrank.state.users.eviction import UserEviction
from freshrank.state.users.join import join
from freshrank.state.users.outbox import SKIP_REASONS, UNJOINED_CAUSES, Outbox, Timing
from freshrank.state.users.sequences import ServingFeatures, filled_views, serving_features

_PREVIEWED_ROWS = 1000
PROGRESS_KEY = b"progress"


class Progress(msgspec.Struct):
    """What a partition stores beside its users."""

    next_serial: int
    clock: int = BEGINNING
    users: int = 0
    uniform_users: int = 0
    skipped: dict[str, int] = {}
    variances: bytes = bytes(uniformity.HISTOGRAM.itemsize)
    joined: int = 0  # feedback that found its impression, whether or not it changed a label
    unjoined: dict[str, int] = {}  # that skipped as `no_impression`, by its likely cause

    def count(self, counts: Record) -> None:
        """Add those of one run of the join."""
        self.joined += int(counts["joined"])
        for reason, count in zip(SKIP_REASONS, counts["skipped"].tolist(), strict=True):
            self.skipped[reason] = self.skipped.get(reason, 0) + count
        for cause, count in zip(UNJOINED_CAUSES, counts["unjoined"].tolist(), strict=True):
            if count:
                self.unjoined[cause] = self.unjoined.get(cause, 0) + count


def stored_progress(store: Store, number: int = 0) -> Progress:
    if stored := store.get(PROGRESS_KEY):
        return msgspec.msgpack.decode(stored, type=Progress)
    return Progress(next_serial=number << SERIAL_BITS)


class Partition:
    """Applies events to one partition's users, and makes examples and features from their state.

    Changes go to `store.uncommitted`; the shell decides when they are committed.
    """

    def __init__(self, store: Store, settings: Settings, number: int = 0, of: int = 1) -> None:
        upgrade_store(store)
        self._store = store
        self._settings = settings
        self.progress = stored_progress(store, number)
        self.served = ServedCalibration(of)
        self._cache = RecordCache(store, (settings.user_cache_mb << 20) // of)
        self._eviction = UserEviction(store, self._cache, max(settings.max_users // of, 1))
        self._is_saved = True

    def apply(self, events: Events, clock: int, quiet_ms: int = 0) -> Examples:
        """`advance`, then `save`."""
        examples = self.advance(events, clock, quiet_ms)
        self.save()
        return examples

    def advance(self, events: Events, clock: int, quiet_ms: int = 0) -> Examples:
        """Apply the events up to `clock`, which are in order, and close the windows now due.

        The store is then whole only after `save`.
        """
        progress, cache = self.progress, self._cache
        due = cache.due(clock + quiet_ms)
        if not len(due) and not len(events.rows) and clock == progress.clock:
            return Examples.none(self._settings.history)

        touched = np.concatenate([cache.slots(events.rows["user"], events.user_names), due])
        owners, firsts = numbered(touched)
        slots = touched[firsts]
        extents = cache.read(slots)
        progress.users += int(np.count_nonzero(extents["size"] == 0))
        joined = self._join(extents, owners[: len(events.rows)], events, clock, quiet_ms)
        examples = self._examples(joined, extents, events)
        cache.write(slots, extents)
        self.served.observe(examples)

        progress.clock = clock
        progress.next_serial += len(events.rows)
        progress.count(joined.counts[0])
        self._count_out(self._eviction.evict(progress.users, active=extents["user"]))
        cache.trim()
        self._is_saved = False
        return examples

    def save(self) -> None:
        """Put all that has changed in `store.uncommitted`."""
        if not self._is_saved:
            self._cache.save()
            self._store.uncommitted[PROGRESS_KEY] = msgspec.msgpack.encode(self.progress)
            self._is_saved = True

    def serving_features(
        self, users: Sequence[str], unapplied: Events = NO_EVENTS, now_ms: int | None = None
    ) -> ServingFeatures:
        """These distinct users as an impression would see them that is shown after the unapplied
        events, at `now_ms` or else at the clock. Changes nothing."""
        keys, now_ms = keys_of(users), self.progress.clock if now_ms is None else now_ms
        records = self._preview(users, keys, unapplied, now_ms)
        return serving_features(records, keys, self._settings.history, now_ms)

    def records(self, users: Sequence[str], unapplied: Events = NO_EVENTS) -> Ragged:
        """Their records after the unapplied events. One who has never been seen has no words."""
        return self._preview(users, keys_of(users), unapplied, self.progress.clock)

    def stored_users(self, start: str, count: int) -> dict[str, int]:
        """So many users in the order of their ids from `start` on, with each one's newest event."""
        if not start:
            self._store.flush()
        page = self._store.page(USER_PREFIX, USER_PREFIX + start.encode(), count)
        heads = np.frombuffer(b"".join(raw[: record.HEAD.itemsize] for _, raw in page), record.HEAD)
        names = (key.removeprefix(USER_PREFIX).decode() for key, _ in page)
        return dict(zip(names, heads["as_of"].tolist(), strict=True))

    def forget(self, users: Sequence[str]) -> Examples:
        """Erase these distinct users, and tell the trainer to drop their open impressions."""
        progress, records = self.progress, self.records(users)
        entries = concat([record.journal_of(records.row(row)) for row in range(len(users))])
        pending = entries[entries["pending"] > 0]
        shown = pending[pending["kind"] == IMPRESSION]
        steps = np.zeros(len(shown), STEP)
        steps["kind"], steps["at"], steps["view_row"] = Step.FORGOTTEN, progress.clock, NO_VIEW
        steps["serial"], steps["labels"] = shown["link"], shown["labels"]

        waiting_feedback = len(pending) - len(shown)
        progress.skipped["forgotten"] = progress.skipped.get("forgotten", 0) + waiting_feedback
        self._count_out(record.heads_of(take(records, np.flatnonzero(records.sizes))))
        self._cache.erase(self._cache.slots(keys_of(users), np.array(users, object)))
        self._is_saved = False
        self.save()
        examples = Examples.none(self._settings.history)._replace(steps=steps)
        self.served.observe(examples)
        self.served.forget(users)
        return examples

    def _preview(self, users: Sequence[str], keys: Array, unapplied: Events, now_ms: int) -> Ragged:
        cache, arena = self._cache, self._cache.arena
        cache.trim()
        slots = cache.slots(keys, np.array(users, object))
        extents = cache.read(slots)
        if not len(unapplied.rows) and not cache.has_due(slots, now_ms):
            return arena.read(extents)
        owners, theirs = _worth_previewing(unapplied, keys)
        # With no room, every record moves to the end, and that is given back afterwards.
        extents["room"], end = 0, arena.end
        joined = self._join(extents, owners, theirs, max(now_ms, self.progress.clock), 0)
        if CLICK in theirs.rows["kind"]:
            self._classify(joined, extents)
        arena.end = end
        return arena.read(extents)

    def _join(
        self, extents: Array, owners: Array, events: Events, clock: int, quiet_ms: int
    ) -> Outbox:
        settings, serial = self._settings, self.progress.next_serial
        timing = Timing(int(settings.window), int(settings.horizon), clock, quiet_ms)
        return join(self._cache.arena, extents, owners, events, serial, timing, settings.history)

    def _examples(self, joined: Outbox, extents: Array, events: Events) -> Examples:
        steps, self.progress.variances, gained = self._classify(joined, extents)
        self.progress.uniform_users += gained
        steps["declared"] = signature(self._settings.heads)
        views = filled_views(joined.views, joined.counts[0]["views"])
        named = numbered(events.rows["item"]).firsts
        items, names = events.rows["item"][named].tolist(), events.item_names[named].tolist()
        return Examples(
            steps, views, dict(zip(items, names, strict=True)), joined.filled_features()
        )

    def _classify(self, joined: Outbox, extents: Array) -> tuple[Array, bytes, int]:
        """Classes compare users with each other, so they are settled here, in time order.

        Returns the steps in that order, the new histogram, and the gain in uniform users.
        """
        counts = joined.counts[0]
        steps = joined.steps[: counts["steps"]]
        steps = take(steps, order_by(steps["at"], steps["kind"], steps["serial"]))
        histogram = np.frombuffer(bytearray(self.progress.variances), uniformity.HISTOGRAM)
        gained = uniformity.classify(
            histogram,
            self._settings.uniform_share,
            steps,
            joined.views.facts,
            joined.clicks_ago,
            self._cache.arena.heads,
            extents["start"][joined.owners[: counts["views"]]],
        )
        return steps, histogram.tobytes(), gained

    def _count_out(self, heads: Array) -> None:
        self.progress.users -= len(heads)
        self.progress.uniform_users -= int(np.count_nonzero(heads["classes"] & 1))


def _worth_previewing(events: Events, users: Array) -> tuple[Array, Events]:
    """Their latest events, so that one user's flood delays nobody's list, and all that rules need.

    First comes the number of each one's user among `users`, who are distinct.
    """
    owners = numbered(np.concatenate([users, events.rows["user"]])).numbers[len(users) :]
    chosen = owners < len(users)
    if np.count_nonzero(chosen) > _PREVIEWED_ROWS:
        is_optional = ~np.isin(events.rows["kind"], (DISLIKE, BLOCK, PROFILE))
        for owner in range(len(users)):
            own = (owners == owner) & is_optional
            chosen[np.flatnonzero(own)[:-_PREVIEWED_ROWS]] = False
    if chosen.all():
        return owners, events
    return owners[chosen], take(events, np.flatnonzero(chosen))
