"""A user's rolling sequences, and views of them as they stood at some time."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import copy, inlined, kernel, routine
from freshrank.schema.events import BEGINNING, MAX_TOKENS
from freshrank.schema.examples import BUILT_IN_LABELS
from freshrank.schema.features import CLICKS, SEEN, USER_STATS, UserFeatures
from freshrank.state.users import exposure, sightings
from freshrank.state.users.record import (
    ATTRIBUTES,
    BLOCKED,
    CLICKED,
    CONTEXTS,
    MAX_SEQUENCE,
    SCRATCH,
    SHOWN,
    User,
    unpack,
)

MIN_GAPS, MAX_GAPS = 3, 50
_NOBODY = np.zeros(0, np.int64)


class ServingFeatures(NamedTuple):
    """Users as an impression shown now would see them, for scoring."""

    views: UserFeatures
    excluded: Ragged  # the items that each has disliked; a surface's rules add to them
    as_of: Array = _NOBODY  # [users]: each one's newest event
    seen: Ragged = Ragged.sized(_NOBODY, np.zeros(0, SEEN))  # each one's items, sorted by key


def serving_features(
    records: Ragged, keys: Array, history: int, now_ms: int = BEGINNING
) -> ServingFeatures:
    """At `now_ms`, or at a user's newest event if that is later. Windows stay as they are."""
    excluded = Ragged(np.zeros(len(keys) + 1, np.int64), np.empty_like(records.values))
    as_of = np.empty(len(keys), np.int64)
    seen = Ragged(excluded.starts.copy(), np.empty(len(records.values) // 2, SEEN))
    out = ServingFeatures(room_for_views(len(keys), history), excluded, as_of, seen)
    _serving_features(records, keys, now_ms, SCRATCH.user, nothing_hidden(), out)
    # Spare room at the end would shift the rows of any batch that is joined on after this one.
    excluded, seen = (Ragged(starts, values[: starts[-1]]) for starts, values in (excluded, seen))
    return ServingFeatures(filled_views(out.views, len(keys)), excluded, as_of, seen)


def nothing_hidden() -> Array:
    """For each sequence, a bit for each entry that a view must not show."""
    return np.zeros(3, np.int64)


def room_for_views(rows: int, history: int) -> UserFeatures:
    """The token columns are sized for the worst case; pages that are never written cost nothing."""
    return UserFeatures(
        np.empty(rows, USER_STATS),
        np.empty((rows, 3, history), np.int64),
        np.empty((rows, 3, history), np.float32),
        Ragged(np.zeros(rows + 1, np.int64), np.empty(rows * MAX_TOKENS, np.int64)),
        Ragged(np.zeros(rows + 1, np.int64), np.empty(rows * MAX_TOKENS, np.int64)),
    )


def filled_views(views: UserFeatures, rows: int) -> UserFeatures:
    context, profile = (
        Ragged(tokens.starts[: rows + 1], tokens.values[: tokens.starts[rows]].copy())
        for tokens in (views.context, views.profile)
    )
    return UserFeatures(
        views.facts[:rows], views.history[:rows], views.ages_s[:rows], context, profile
    )


@inlined
def remember(user: User, sequence: int, item: int, ts: int) -> None:
    """Insert by time, not by arrival. A full sequence loses its oldest entry."""
    entries, sizes = user.sequences[sequence], user.head[0].sizes
    if sequence == CLICKS:
        sizes[CLICKED] = sightings.add(user.clicked, sizes[CLICKED], item, ts, False)
    if sizes[sequence] == MAX_SEQUENCE:
        if ts < entries[0].ts:
            return
        _drop(user, sequence, 0)
    at = sizes[sequence]
    while at > 0 and entries[at - 1].ts > ts:
        entries[at] = entries[at - 1]
        at -= 1
    entries[at].item, entries[at].ts = item, ts
    sizes[sequence] += 1
    if sequence == CLICKS:
        user.head[0].variance = _gap_variance(entries, sizes[sequence], 0)


@routine
def retract(user: User, sequence: int, item: int, since: int, through: int) -> bool:
    """Remove the item's newest entry between those times. Return whether there was one."""
    entries, sizes = user.sequences[sequence], user.head[0].sizes
    if sequence == CLICKS:
        sizes[CLICKED] = sightings.remove(user.clicked, sizes[CLICKED], item, since, through)
    for at in range(sizes[sequence] - 1, -1, -1):
        if entries[at].item == item and since <= entries[at].ts <= through:
            _drop(user, sequence, at)
            if sequence == CLICKS:
                user.head[0].variance = _gap_variance(entries, sizes[sequence], 0)
            return True
    return False


@inlined
def hide(user: User, sequence: int, item: int, ts: int, hidden: Array) -> None:
    """Hide one such entry: an identical one may be another impression's feedback."""
    for at in range(user.head[0].sizes[sequence] - 1, -1, -1):
        entry = user.sequences[sequence, at]
        if entry.item == item and entry.ts == ts and not hidden[sequence] >> at & 1:
            hidden[sequence] |= 1 << at
            return


@inlined
def write_view(
    user: User, ts: int, context: Array, hidden: Array, views: UserFeatures, row: int
) -> int:
    """Write the user as of `ts`, without the `hidden` entries, which are then reset.

    Returns how many clicks ago the first click that it leaves out was, or 0.
    """
    head, facts = user.head[0], views.facts[row]
    facts.user, facts.ts, facts.closed, facts.open = head.user, ts, head.closed, head.open
    facts.variance, facts.uniform = head.variance, head.classes & 1
    facts.since_shown_ms = -1 if head.last_shown == BEGINNING else max(ts - head.last_shown, 0)
    for label in range(BUILT_IN_LABELS):
        facts.outcomes[label] = head.outcomes[label]
    for sequence in range(3):
        items, ages_s = views.history[row, sequence], views.ages_s[row, sequence]
        entries = user.sequences[sequence, : head.sizes[sequence]]
        hidden[sequence] = _write_entries(entries, ts, hidden[sequence], items, ages_s)
    write_row(views.context, row, context)
    write_row(views.profile, row, user.attributes[: head.sizes[ATTRIBUTES]])

    clicks_ago = 0
    if hidden[CLICKS]:
        clicks_ago = head.sizes[CLICKS]
        facts.variance = _gap_variance(user.sequences[CLICKS], clicks_ago, hidden[CLICKS])
        while not hidden[CLICKS] >> (head.sizes[CLICKS] - clicks_ago) & 1:
            clicks_ago -= 1
    for sequence in range(3):
        hidden[sequence] = 0
    return clicks_ago


@inlined
def _write_entries(entries: Array, ts: int, hidden: int, items: Array, ages_s: Array) -> int:
    """The newest first. Returns `hidden`, with those that are later than `ts` added."""
    for at in range(len(items)):
        items[at], ages_s[at] = 0, 0
    size = 0
    for at in range(len(entries) - 1, -1, -1):
        if size == len(items):
            break
        entry = entries[at]
        if entry.ts > ts:
            hidden |= 1 << at
        elif not hidden >> at & 1:
            items[size], ages_s[size] = entry.item, (ts - entry.ts) / 1000
            size += 1
    return hidden


@inlined
def write_row(ragged: Ragged, row: int, values: Array) -> None:
    start = ragged.starts[row]
    ragged.starts[row + 1] = start + copy(values, 0, ragged.values, start, len(values))


@inlined
def _drop(user: User, sequence: int, at: int) -> None:
    entries, sizes = user.sequences[sequence], user.head[0].sizes
    sizes[sequence] -= 1
    copy(entries, at + 1, entries, at, sizes[sequence] - at)


@inlined
def _gap_variance(entries: Array, size: int, hidden: int) -> float:
    """Gaps are summed as differences from the newest, so that long regular ones stay exact."""
    gaps, later, newest_gap, total, squares = -1, 0, 0, 0.0, 0.0
    for at in range(size - 1, -1, -1):
        if gaps == MAX_GAPS:
            break
        if hidden >> at & 1:
            continue
        gaps += 1
        if gaps == 1:
            newest_gap = later - entries[at].ts
        if gaps:
            difference = float(later - entries[at].ts - newest_gap)
            total += difference
            squares += difference * difference
        later = entries[at].ts
    return (squares - total * total / gaps) / gaps / 1e6 if gaps >= MIN_GAPS else -1.0


@kernel
def _serving_features(
    records: Ragged, keys: Array, now_ms: int, user: User, hidden: Array, out: ServingFeatures
) -> None:
    excluded, seen = out.excluded, out.seen
    for row, key in enumerate(keys):
        unpack(records.values[records.starts[row] : records.starts[row + 1]], key, user)
        head = user.head[0]
        context = user.contexts[head.sizes[CONTEXTS] - head.latest_context : head.sizes[CONTEXTS]]
        ts = max(now_ms, head.as_of)
        write_view(user, ts, context, hidden, out.views, row)
        shown, clicked = user.shown[: head.sizes[SHOWN]], user.clicked[: head.sizes[CLICKED]]
        seen.starts[row + 1] = exposure.write_seen(
            shown, clicked, ts, seen.values, seen.starts[row]
        )
        end = excluded.starts[row]
        for at in range(head.sizes[BLOCKED]):
            excluded.values[end] = user.blocked[at].item
            end += user.blocked[at].item >= 0
        excluded.starts[row + 1], out.as_of[row] = end, head.as_of
