"""The label join: a state machine over one user's record, run for each user of a batch.

An impression waits for its window, then closes with its labels. Feedback finds its impression,
or waits for it. `docs/events.md` gives the rules in full.
"""

from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Ragged, Record, take
from freshrank.events import CLICK, DISLIKE, IMPRESSION, NEVER, PROFILE, Events
from freshrank.examples import NO_VIEW, Step
from freshrank.jit import kernel, routine
from freshrank.models.base import HEADS, UNCLICKS, Views
from freshrank.state import history, journal
from freshrank.state.outbox import (
    ALREADY_LABELLED,
    DUPLICATE,
    NO_IMPRESSION,
    SKIP_REASONS,
    TOO_LATE,
    Outbox,
    Timing,
    add_step,
    add_view,
    skip,
)
from freshrank.state.record import (
    ATTRIBUTES,
    ENTRY_WORDS,
    HEAD_WORDS,
    JOURNAL,
    User,
    copy,
    pack,
    unpack,
)

__all__ = ["SKIP_REASONS", "Joined", "Timing", "join"]

_OUTCOME_BITS = 63


class Joined(NamedTuple):
    records: Ragged
    steps: Array  # in time order
    views: Views
    skipped: Array  # a count for each of SKIP_REASONS
    clicks_ago: Array  # for each view, how far back the first click that it leaves out lies


def join(
    records: Ragged,
    users: Array,
    events: Events,
    first_serial: int,
    timing: Timing,
    history_length: int,
) -> Joined:
    """Apply time-ordered events to the records of `users`, who are sorted by key."""
    size = len(events.rows)
    order = np.argsort(events.rows["user"], kind="stable")
    by_user = Ragged(np.append(np.searchsorted(events.rows["user"][order], users), size), order)
    growth = (ENTRY_WORDS + 3) * size + len(events.tokens.values) + HEAD_WORDS * len(users)
    updated = Ragged(
        np.zeros(len(users) + 1, np.int64), np.empty(2 * len(records.values) + growth, np.int64)
    )
    out = Outbox.with_room(
        timing,
        steps=2 * size + len(records.values) // ENTRY_WORDS,
        views=size + int(np.count_nonzero(events.rows["kind"] == CLICK)),  # a late click has two
        history_length=history_length,
    )
    scratch = User.scratch()
    _join(records, users, by_user, events.rows, events.tokens, first_serial, scratch, out, updated)
    counts = out.counts[0]
    steps = out.steps[: counts["steps"]]
    return Joined(
        Ragged(updated.starts, updated.values[: updated.starts[-1]]),
        take(steps, np.lexsort((steps["serial"], steps["kind"], steps["at"]))),
        history.filled_views(out.views, counts["views"]),
        counts["skipped"],
        out.clicks_ago[: counts["views"]],
    )


@kernel
def _join(
    records: Ragged,
    users: Array,
    by_user: Ragged,
    events: Array,
    tokens: Ragged,
    first_serial: int,
    user: User,
    out: Outbox,
    updated: Ragged,
) -> None:
    for u, key in enumerate(users):
        unpack(records.values[records.starts[u] : records.starts[u + 1]], key, user)
        view, slate = NO_VIEW, events[:0]
        for row in by_user.values[by_user.starts[u] : by_user.starts[u + 1]]:
            event, own = events[row], tokens.values[tokens.starts[row] : tokens.starts[row + 1]]
            if event.kind == PROFILE:
                user.head[0].sizes[ATTRIBUTES] = copy(own, 0, user.attributes, 0, len(own))
                continue
            # A window is inclusive: feedback at its last instant comes before it closes.
            _pass_time(user, event.at - (event.kind != IMPRESSION), out)
            if event.slate:
                view, slate = NO_VIEW, events[row : row + event.slate]
            if not _admit(user, event, len(own), out):
                continue
            if event.kind != IMPRESSION:
                _react(user, event, first_serial + row, own, out)
                continue
            if view == NO_VIEW:
                view = _view_for_slate(user, event, slate, own, out)
            _show(user, event, first_serial + row, view, own, out)
        _pass_time(user, out.timing.clock + out.timing.quiet_ms, out)
        updated.starts[u + 1] = pack(user, updated.values, updated.starts[u])


@routine
def _pass_time(user: User, through: int, out: Outbox) -> None:
    head, timing = user.head[0], out.timing
    if head.due > through:
        return
    head.due = NEVER
    for i in range(head.sizes[JOURNAL]):
        entry = user.journal[i]
        if entry.pending:
            due = entry.at + (timing.window_ms if entry.kind == IMPRESSION else timing.horizon_ms)
            if due <= through:
                # Ahead of the clock, it must still follow impressions shown at that very time.
                kind = Step.CLOSED.value if due <= timing.clock else Step.CLOSED_EARLY.value
                _settle(user, entry, kind, min(due, timing.clock), out)
            else:
                head.due = min(head.due, due)


@routine
def _settle(user: User, entry: Record, kind: int, at: int, out: Outbox) -> None:
    """Close an impression's window, or stop waiting for the impression of some feedback."""
    head = user.head[0]
    entry.pending = False
    if entry.kind != IMPRESSION:
        skip(out, TOO_LATE if entry.stale else NO_IMPRESSION)
        return
    step = out.steps[add_step(out, kind, at, entry.link, entry, NO_VIEW)]
    for label in range(HEADS):
        step.labels[label] = entry.labels[label]
        head.outcomes[label] = head.outcomes[label] << 1 | entry.labels[label]
    entry.ordinal = head.closed
    head.closed += 1
    head.open -= 1
    if not (entry.labels[CLICK] or entry.labels[DISLIKE]):
        history.remember(user, UNCLICKS, entry.item, entry.ts)


@routine
def _admit(user: User, event: Record, context_size: int, out: Outbox) -> bool:
    """Whether the event is new. If so, there is now room for it in the journal."""
    head = user.head[0]
    if event.kind == DISLIKE:
        history.block(user, event.item)  # whatever becomes of its label
    head.as_of = max(head.as_of, event.ts)
    if journal.is_resend(user, event):
        skip(out, DUPLICATE)
        return False
    if event.id > 0 and event.ts <= head.forgotten:  # it may be a resend, and none can tell
        skip(out, TOO_LATE)
        return False
    leaving = max(
        journal.expired(user, event.at - out.timing.horizon_ms),
        journal.overflow(user, context_size),
    )
    for i in range(leaving):
        if user.journal[i].pending:
            _settle(user, user.journal[i], Step.CLOSED_EARLY.value, event.at, out)
    journal.forget(user, leaving)
    return True


@routine
def _view_for_slate(user: User, shown: Record, slate: Array, context: Array, out: Outbox) -> int:
    """The user as shown, without feedback on this very moment that has outrun its impression."""
    for i in range(user.head[0].sizes[JOURNAL]):
        entry = user.journal[i]
        if entry.pending and entry.kind != IMPRESSION:
            own = entry.ts == shown.ts
            for row in range(len(slate)):
                own |= journal.answers(
                    entry.ts, entry.item, entry.link, shown, slate[row].item, out.timing.window_ms
                )
            if own:
                history.hide(user, entry.kind, entry.item, entry.ts, out.hidden)
    return add_view(user, shown.ts, context, out)


@routine
def _show(user: User, event: Record, serial: int, view: int, context: Array, out: Outbox) -> None:
    head, timing = user.head[0], out.timing
    index = journal.append(user, event, serial, context)
    shown = user.journal[index]
    shown.pending = True
    head.open += 1
    head.due = min(head.due, event.at + timing.window_ms)
    head.last_shown = max(head.last_shown, event.ts)
    add_step(out, Step.SHOWN.value, event.at, serial, shown, view)
    for i in range(index):
        early = user.journal[i]
        if (
            early.pending
            and early.kind != IMPRESSION
            and journal.answers(
                early.ts, early.item, early.link, shown, shown.item, timing.window_ms
            )
        ):
            if early.ts - shown.ts > timing.horizon_ms:
                early.stale = True
            else:
                early.pending = False
                _label(shown, early.kind, out)


@routine
def _react(user: User, event: Record, serial: int, nothing: Array, out: Outbox) -> None:
    head, timing = user.head[0], out.timing
    found = journal.impression_for(user, event, timing.window_ms)
    feedback = user.journal[journal.append(user, event, event.impression, nothing)]
    feedback.stale = found >= 0 and event.ts - user.journal[found].ts > timing.horizon_ms
    if feedback.stale and event.impression:
        skip(out, TOO_LATE)
    elif feedback.stale or found < 0:
        feedback.pending = True
        head.due = min(head.due, event.at + timing.horizon_ms)
    elif _label(user.journal[found], event.kind, out) and not user.journal[found].pending:
        _correct(user, user.journal[found], event, out)

    view = add_view(user, event.ts, nothing, out) if event.kind == CLICK else NO_VIEW
    history.remember(user, event.kind, event.item, event.ts)
    if event.kind == CLICK:
        out.views.facts[view].variance = head.variance  # the class follows this click's gap too
        add_step(out, Step.CLICKED.value, event.at, serial, feedback, view)


@routine
def _label(impression: Record, label: int, out: Outbox) -> bool:
    if impression.labels[label]:
        skip(out, ALREADY_LABELLED)
        return False
    impression.labels[label] = True
    return True


@routine
def _correct(user: User, impression: Record, feedback: Record, out: Outbox) -> None:
    head = user.head[0]
    if not (impression.labels[CLICK] and impression.labels[DISLIKE]):
        history.retract_unclick(user, impression.item, impression.ts)
    start = impression.context_start
    view = add_view(
        user, impression.ts, user.contexts[start : start + impression.context_size], out
    )
    closed_since = head.closed - 1 - impression.ordinal
    if closed_since < _OUTCOME_BITS:
        head.outcomes[feedback.kind] |= 1 << closed_since
    step = add_step(out, Step.CORRECTED.value, feedback.at, impression.link, impression, view)
    out.steps[step].labels[feedback.kind] = True
