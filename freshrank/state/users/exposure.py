"""How often and when a user was shown each item, and when they clicked it."""

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record
from freshrank.kernels.jit import inlined, kernel, routine
from freshrank.schema.events import CLICK, IMPRESSION
from freshrank.schema.features import unexposed
from freshrank.state.users import journal, notes, sightings
from freshrank.state.users.record import CLICKED, JOURNAL, NOTES, SHOWN, UNDO, User
from freshrank.state.users.sightings import count_of, time_of


def exposure_of(seen: Ragged, users: Array, items: Array) -> Array:
    """[rows] EXPOSURE of `items`, each for that row of `ServingFeatures.seen` which `users` has."""
    exposure = unexposed(len(items))
    users, items = (np.ascontiguousarray(one, np.int64) for one in (users, items))
    _look_up(seen, users, items, exposure)
    return exposure


@inlined
def show(user: User, event: Record, slate_serial: int, early_ms: int, step: Record) -> None:
    """Give a SHOWN step the exposure from before its slate, and then count the showing.

    An item that a slate names twice is shown once. `slate_serial` is that of the slate's first row.
    """
    sizes = user.head[0].sizes
    start, stop = sightings.span(user.shown, sizes[SHOWN], event.item, event.ts)
    if start < sizes[SHOWN] and user.shown[start].item == event.item:
        twin = _twin(user.journal[: sizes[JOURNAL] - 1], event.item, slate_serial)
        if twin >= 0:
            notes.recall(user.notes[: sizes[NOTES]], twin, step)
            return
    for at in range(start, stop):
        step.shown += count_of(user.shown[at])
        step.since_shown_s = (event.ts - time_of(user.shown[at])) / 1000
    start, stop = sightings.span(user.clicked, sizes[CLICKED], event.item, event.ts)
    if start < stop:
        waiting = user.journal[journal.first_pending(user) : sizes[JOURNAL]]
        step.since_clicked_s = _since_clicked_s(user.clicked[start:stop], waiting, event, early_ms)
    sizes[SHOWN] = sightings.add(user.shown, sizes[SHOWN], event.item, event.ts, True)


@routine
def write_seen(shown: Array, clicked: Array, ts: int, seen: Array, end: int) -> int:
    """Write a SEEN for each item of the two logs, from `end` on. Return the new end."""
    i = j = 0
    while i < len(shown) or j < len(clicked):
        is_shown = j == len(clicked) or (i < len(shown) and shown[i].item <= clicked[j].item)
        item, out = shown[i].item if is_shown else clicked[j].item, seen[end]
        out.item, out.shown, out.since_shown_s, out.since_clicked_s = item, 0, -1, -1
        while i < len(shown) and shown[i].item == item:
            out.shown += count_of(shown[i])
            out.since_shown_s = (ts - time_of(shown[i])) / 1000
            i += 1
        while j < len(clicked) and clicked[j].item == item:
            out.since_clicked_s = (ts - time_of(clicked[j])) / 1000
            j += 1
        end += 1
    return end


@routine
def _twin(earlier: Array, item: int, slate_serial: int) -> int:
    """The serial of an earlier row of this slate with the same item, or -1."""
    for i in range(len(earlier) - 1, -1, -1):
        if earlier[i].kind != IMPRESSION or earlier[i].link < slate_serial:
            break
        if earlier[i].item == item:
            return int(earlier[i].link)
    return -1


@routine
def _since_clicked_s(clicks: Array, entries: Array, shown: Record, early_ms: int) -> float:
    """Without the clicks that have outrun this very impression, as they are its label."""
    alike = 0  # clicks at this time so far: one may be this impression's, and one another's
    for at in range(len(clicks) - 1, -1, -1):
        ts, own = time_of(clicks[at]), 0
        alike = alike + 1 if at + 1 < len(clicks) and time_of(clicks[at + 1]) == ts else 1
        for one in entries:
            is_waiting = one.pending and one.kind == CLICK and not one.flags & UNDO
            if is_waiting and one.item == shown.item and one.ts == ts:
                is_answer = journal.answers(ts, one.item, one.link, shown, one.item, early_ms)
                own += is_answer or ts == shown.ts
        if alike > own:
            return float(shown.ts - ts) / 1000
    return -1.0


@kernel
def _look_up(seen: Ragged, users: Array, items: Array, out: Array) -> None:
    for row, user in enumerate(users):
        if not 0 <= user < len(seen.starts) - 1:
            raise IndexError("no such user among those whose items are given")
        at, size = seen.starts[user], seen.starts[user + 1] - seen.starts[user]
        while size > 1:
            half = size // 2
            at += half * (seen.values[at + half].item <= items[row])
            size -= half
        if size and seen.values[at].item == items[row]:
            notes.copy_exposure(seen.values[at], out[row])
