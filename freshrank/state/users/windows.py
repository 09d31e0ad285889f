"""What time alone does to a user's record: windows close, and feedback stops waiting."""

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined, routine
from freshrank.schema.events import BEGINNING, IMPRESSION, NEVER
from freshrank.schema.examples import BUILT_IN_LABELS, NO_VIEW, Step
from freshrank.schema.features import UNCLICKS
from freshrank.state.users import journal, labelling, sequences, sightings
from freshrank.state.users.outbox import (
    ITEM_NOT_SHOWN,
    NO_IMPRESSION,
    OTHER_IMPRESSION,
    OTHER_TIME,
    TOO_LATE,
    USER_NOT_SHOWN,
    Outbox,
    add_step,
    skip,
)
from freshrank.state.users.record import JOURNAL, SHOWN, User


@inlined
def pass_time(user: User, through: int, out: Outbox) -> None:
    """Settle all that is due by then."""
    head, timing = user.head[0], out.timing
    if head.due > through:
        return
    head.due = NEVER
    for i in range(journal.first_pending(user), head.sizes[JOURNAL]):
        entry = user.journal[i]
        if entry.pending:
            due = entry.at + (timing.window_ms if entry.kind == IMPRESSION else timing.horizon_ms)
            if due <= through:
                # Ahead of the clock, it must still follow impressions shown at that very time.
                kind = Step.CLOSED.value if due <= timing.clock else Step.CLOSED_EARLY.value
                settle(user, entry, kind, min(due, timing.clock), out)
            else:
                head.due = min(head.due, due)


@inlined
def settle(user: User, entry: Record, kind: int, at: int, out: Outbox) -> None:
    """Close an impression's window, or stop waiting for the impression of some feedback."""
    head = user.head[0]
    entry.pending = False
    if entry.kind != IMPRESSION:
        skip(out, TOO_LATE if entry.stale else NO_IMPRESSION)
        if not entry.stale:
            cause = _why_unjoined(head, user.shown, entry, out.timing.horizon_ms)
            out.counts[0].unjoined[cause] += 1
        return
    step = out.steps[add_step(user, out, kind, at, entry.link, entry, NO_VIEW)]
    for label in range(BUILT_IN_LABELS):
        step.labels[label] = entry.labels[label]
        head.outcomes[label] = head.outcomes[label] << 1 | entry.labels[label]
    entry.number = head.closed
    head.closed += 1
    head.open -= 1
    if labelling.is_unclick(entry):
        sequences.remember(user, UNCLICKS, entry.item, entry.ts)


@routine
def _why_unjoined(head: Record, shown: Array, feedback: Record, horizon_ms: int) -> int:
    """The likely cause, by the user's showings, since those outlast the journal."""
    start, stop = sightings.span(shown, head.sizes[SHOWN], feedback.item, NEVER)
    if start == stop:
        return USER_NOT_SHOWN if head.last_shown == BEGINNING else ITEM_NOT_SHOWN
    for at in range(start, stop):
        if feedback.link and abs(sightings.time_of(shown[at]) - feedback.ts) <= horizon_ms:
            return OTHER_IMPRESSION
    return OTHER_TIME
