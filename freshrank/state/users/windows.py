"""What time alone does to a user's record: windows close, and feedback stops waiting."""

from freshrank.kernels.columns import Record
from freshrank.kernels.jit import inlined
from freshrank.schema.events import IMPRESSION, NEVER
from freshrank.schema.examples import BUILT_IN_LABELS, NO_VIEW, Step
from freshrank.schema.features import UNCLICKS
from freshrank.state.users import journal, labelling, sequences
from freshrank.state.users.outbox import NO_IMPRESSION, TOO_LATE, Outbox, add_step, skip
from freshrank.state.users.record import JOURNAL, User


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
