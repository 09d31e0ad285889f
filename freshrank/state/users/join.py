"""The label join: a state machine over one user's record, run for each user of a batch.

An impression waits for its window, then closes with its labels. Feedback finds its impression,
or waits for it. `docs/events.md` gives the rules in full.
"""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, Record
from freshrank.kernels.jit import copy, inlined, kernel, loop, routine, spliced
from freshrank.messages import MAX_VALUES
from freshrank.schema.events import (
    ACTION,
    BEGINNING,
    BLOCK,
    CLICK,
    DISLIKE,
    IMPRESSION,
    PROFILE,
    Events,
)
from freshrank.schema.examples import NO_VIEW, Step
from freshrank.schema.features import CLICKS, DISLIKES
from freshrank.state.users import blocking, exposure, journal, labelling, notes, sequences, windows
from freshrank.state.users.arena import Arena, expect, put
from freshrank.state.users.outbox import (
    DUPLICATE,
    TOO_LATE,
    Outbox,
    Timing,
    add_features,
    add_step,
    add_view,
    skip,
)
from freshrank.state.users.record import (
    ATTRIBUTES,
    BLOCKED,
    EARLY,
    ENTRY_WORDS,
    HEAD_WORDS,
    JOURNAL,
    MAX_JOURNAL,
    SCRATCH,
    UNDO,
    UNDONE,
    User,
    unpack,
)

_AHEAD = 2  # users, whose records are on their way from memory
_MOST_FEATURES = 2 * MAX_VALUES  # tokens of one row
_EVENT_WORDS = ENTRY_WORDS + 9  # with two entries of sequences or blocks, a sighting and a note


class _Rest(NamedTuple):
    """The events of a user that come after `row`."""

    events: Array
    following: Array
    row: int


def join(
    arena: Arena,
    extents: Array,
    owners: Array,
    events: Events,
    first_serial: int,
    timing: Timing,
    history_length: int,
) -> Outbox:
    """Apply time-ordered events to the records at `extents`, which follow those that move.

    `owners` has each event's row in `extents`. The steps come out user by user.
    """
    size, words = len(owners), int(extents["size"].sum())
    rows, tokens, scratch = events.rows, (events.tokens, events.features), SCRATCH.user
    growth = _EVENT_WORDS * size + sum(len(one.values) for one in tokens)
    arena.reserve(words + growth + HEAD_WORDS * len(extents))
    feedback = int(np.count_nonzero(rows["kind"] != IMPRESSION))
    out = Outbox.with_room(
        timing,
        steps=2 * size + words // ENTRY_WORDS,
        views=size + int(np.count_nonzero(rows["kind"] == CLICK)),  # a late click has two
        features=len(events.features.values) + _MOST_FEATURES * feedback,
        history_length=history_length,
    )
    chains = _chained(owners, len(extents))
    arena.end = _join(
        arena.words, arena.end, extents, chains, rows, tokens, first_serial, scratch, out
    )
    return out


@loop
def _join(
    words: Array,
    end: int,
    extents: Array,
    chains: tuple[Array, Array],
    events: Array,
    tokens: tuple[Ragged, Ragged],
    first_serial: int,
    user: User,
    out: Outbox,
) -> int:
    first, following = chains
    for u, extent in enumerate(extents):
        expect(words, extents[min(u + _AHEAD, len(extents) - 1)])
        unpack(words[extent.start : extent.start + extent.size], extent.user, user)
        first_view = out.counts[0].views
        _walk(user, events, tokens, first[u], following, first_serial, out)
        for view in range(first_view, out.counts[0].views):
            out.owners[view] = u
        end = put(user, extent, words, end)
    return end


@kernel
def _chained(owners: Array, users: int) -> tuple[Array, Array]:
    """Each user's first event, and each event's next of that user; -1 where there is none."""
    first, following = np.full(users, -1), np.empty(len(owners), np.int64)
    for row in range(len(owners) - 1, -1, -1):
        following[row], first[owners[row]] = first[owners[row]], row
    return first, following


@spliced
def _walk(
    user: User,
    events: Array,
    tokens: tuple[Ragged, Ragged],
    row: int,
    following: Array,
    serial: int,
    out: Outbox,
) -> None:
    """Apply one user's events, from `row` on. `serial` is that of row 0."""
    view, slate, slate_serial = NO_VIEW, events[:0], serial
    while row >= 0:
        event, own = (
            events[row],
            tokens[0].values[tokens[0].starts[row] : tokens[0].starts[row + 1]],
        )
        if event.kind == PROFILE:
            user.head[0].sizes[ATTRIBUTES] = copy(own, 0, user.attributes, 0, len(own))
        elif event.kind == BLOCK:
            # Its `ts` is only when it was sent, so it also overrules every undo so far.
            undone_at = blocking.decided_at(user.blocked, user.head[0].sizes[BLOCKED], event.item)
            _block(user, event, max(event.ts, event.at, undone_at))
            user.head[0].as_of = max(user.head[0].as_of, 0)
        else:
            # A window is inclusive: feedback at its last instant comes before it closes.
            windows.pass_time(user, event.at - (event.kind != IMPRESSION), out)
            if event.slate:
                view, slate, slate_serial = NO_VIEW, events[row : row + event.slate], serial + row
            is_new, rest = _admit(user, event, len(own), out), _Rest(events, following, row)
            if is_new and event.kind == IMPRESSION:
                if view == NO_VIEW:
                    view = _view_for_slate(user, event, slate, own, out)
                step = out.steps[_show(user, event, serial + row, view, own, out)]
                exposure.show(user, event, slate_serial, out.timing.window_ms, step)
                features = tokens[1].values[tokens[1].starts[row] : tokens[1].starts[row + 1]]
                notes.keep(user, step, features[:_MOST_FEATURES])
                add_features(step, features[:_MOST_FEATURES], out)
                _attach_early_feedback(user, event.at, rest, out)
            elif is_new:
                _react(user, event, serial + row, own, rest, out)
        row = following[row]
    windows.pass_time(user, out.timing.clock + out.timing.quiet_ms, out)


@inlined
def _admit(user: User, event: Record, context_size: int, out: Outbox) -> bool:
    """Whether the event is new. If so, there is now room for it in the journal."""
    head = user.head[0]
    head.as_of = max(head.as_of, event.ts)
    if journal.is_resend(user, event):
        skip(out, DUPLICATE)
        return False
    is_doubtful = journal.may_be_resend(user, event)
    if event.kind == DISLIKE:  # whatever becomes of its label; if it may be a resend, it loses ties
        _block(user, event, event.ts - is_doubtful)
    if is_doubtful:
        skip(out, TOO_LATE)
        return False
    leaving = max(
        journal.expired(user, event.at - out.timing.horizon_ms),
        journal.overflow(user, context_size),
    )
    for i in range(leaving):
        if user.journal[i].pending:
            windows.settle(user, user.journal[i], Step.CLOSED_EARLY.value, event.at, out)
    journal.forget(user, leaving)
    return True


@routine
def _block(user: User, event: Record, ts: int) -> None:
    """Block the item or, for an undo, lift that and take its dislikes out of their sequence."""
    sizes = user.head[0].sizes
    sizes[BLOCKED] = blocking.note(user.blocked, sizes[BLOCKED], event.item, ts, event.undo)
    while event.undo and sequences.retract(user, DISLIKES, event.item, BEGINNING, ts):
        pass


@inlined
def _view_for_slate(user: User, shown: Record, slate: Array, context: Array, out: Outbox) -> int:
    """The user as shown, without feedback at this very time that has outrun its impression.

    A slate may come as a message for each item, so that impression may have just been shown.
    """
    start = journal.first_pending(user)
    while start and user.journal[start - 1].at == shown.at:
        start -= 1
    for i in range(start, user.head[0].sizes[JOURNAL]):
        entry = user.journal[i]
        is_early = entry.pending or (entry.flags & EARLY and entry.at == shown.at)
        if is_early and entry.kind in (CLICK, DISLIKE) and not entry.flags & (UNDO | UNDONE):
            own = entry.ts == shown.ts
            for row in range(len(slate) if entry.pending else 0):
                own |= journal.answers(
                    entry.ts, entry.item, entry.link, shown, slate[row].item, out.timing.window_ms
                )
            if own:
                sequence = labelling.sequence_of(entry.kind)
                sequences.hide(user, sequence, entry.item, entry.ts, out.hidden)
    return add_view(user, shown.ts, context, out)


@spliced
def _show(user: User, event: Record, serial: int, view: int, context: Array, out: Outbox) -> int:
    """Open its window, and return the index of its step."""
    head, timing = user.head[0], out.timing
    shown = user.journal[journal.append(user, event, serial, context)]
    shown.pending = True
    head.open += 1
    head.due = min(head.due, event.at + timing.window_ms)
    head.last_shown = max(head.last_shown, event.ts)
    return add_step(user, out, Step.SHOWN.value, event.at, serial, shown, view)


@spliced
def _attach_early_feedback(user: User, at: int, rest: _Rest, out: Outbox) -> None:
    """To the impression that has just been shown."""
    index, timing = user.head[0].sizes[JOURNAL] - 1, out.timing
    shown = user.journal[index]
    for i in range(journal.first_pending(user), index):
        early = user.journal[i]
        if (
            early.pending
            and early.kind != IMPRESSION
            and journal.answers(
                early.ts, early.item, early.link, shown, shown.item, timing.window_ms
            )
            and (early.link or not _nearer_follows(user, early, shown, rest))
        ):
            if early.ts - shown.ts > timing.horizon_ms:
                early.stale = True
            else:
                labelling.attach(user, early, shown, at, out)


@spliced
def _react(
    user: User, event: Record, serial: int, nothing: Array, rest: _Rest, out: Outbox
) -> None:
    head, timing = user.head[0], out.timing
    found = journal.impression_for(user, event, timing.window_ms)
    feedback = user.journal[journal.append(user, event, event.impression, nothing)]
    entries = user.journal[: head.sizes[JOURNAL]]
    if not event.impression:
        undone = labelling.impression_to_undo(entries, feedback) if event.undo else -1
        if undone >= 0 or (found >= 0 and _nearer_follows(user, feedback, entries[found], rest)):
            found = undone
    feedback.stale = found >= 0 and event.ts - entries[found].ts > timing.horizon_ms
    if feedback.stale and event.impression:
        skip(out, TOO_LATE)
    elif feedback.stale or found < 0:
        feedback.pending = True
        head.due = min(head.due, event.at + timing.horizon_ms)
    else:
        labelling.attach(user, feedback, entries[found], event.at, out)

    if event.kind == CLICK and event.undo and (feedback.stale or found < 0):
        sequences.retract(user, CLICKS, event.item, BEGINNING, event.ts)
    if event.kind == ACTION or not labelling.stands(entries, feedback):
        return
    view = add_view(user, event.ts, nothing, out) if event.kind == CLICK else NO_VIEW
    if event.kind == CLICK or blocking.is_blocked(user.blocked, head.sizes[BLOCKED], event.item):
        sequences.remember(user, labelling.sequence_of(event.kind), event.item, event.ts)
    if event.kind == CLICK:
        out.views.facts[view].variance = head.variance  # the class follows this click's gap too
        add_step(user, out, Step.CLICKED.value, event.at, serial, feedback, view)


@inlined
def _nearer_follows(user: User, feedback: Record, shown: Record, rest: _Rest) -> bool:
    """Feedback goes first at an instant, so the showing that it answers may be still to come."""
    row, at = rest.following[rest.row], rest.events[rest.row].at
    for _ in range(MAX_JOURNAL):
        if row < 0 or rest.events[row].at != at:
            break
        later, row = rest.events[row], rest.following[row]
        if later.kind != IMPRESSION or later.item != feedback.item or later.ts > feedback.ts:
            continue
        is_nearer = not later.ts <= shown.ts <= feedback.ts
        if is_nearer and not (journal.is_resend(user, later) or journal.may_be_resend(user, later)):
            return True
    return False
