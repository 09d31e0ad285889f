"""What feedback does to the impression that it has found: its labels, and what an undo takes back.

A label is the sum of the feedback that has JOINED the impression and is not UNDONE, and at most 1
for a binary kind. An undo covers what is no later than itself, in whatever order they arrive.
"""

import numpy as np

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined, routine
from freshrank.schema.events import ACTION, BEGINNING, CLICK, DISLIKE
from freshrank.schema.examples import NO_VIEW, Step
from freshrank.schema.features import CLICKS, DISLIKES, UNCLICKS
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD
from freshrank.state.users import journal, notes, sequences
from freshrank.state.users.outbox import (
    ALREADY_LABELLED,
    ALREADY_UNDONE,
    NOTHING_TO_UNDO,
    TOO_LATE,
    Outbox,
    add_features,
    add_step,
    add_view,
    skip,
)
from freshrank.state.users.record import EARLY, JOINED, JOURNAL, NOTES, UNDO, UNDONE, User

_OUTCOME_BITS = 63


@inlined
def sequence_of(kind: int) -> int:
    """Of a CLICK or a DISLIKE. Other feedback enters no sequence."""
    return CLICKS if kind == CLICK else DISLIKES


@inlined
def is_unclick(shown: Record) -> bool:
    return not (shown.labels[CLICK_HEAD] or shown.labels[DISLIKE_HEAD])


@routine
def attach(user: User, feedback: Record, shown: Record, at: int, out: Outbox) -> None:
    """Join feedback to its impression, and report it as a step or count it as skipped."""
    was_waiting, feedback.pending = feedback.pending, False
    if feedback.kind == ACTION and shown.stale:
        skip(out, TOO_LATE)
        return
    entries, feedback.link = user.journal[: user.head[0].sizes[JOURNAL]], shown.link
    before = _total(entries, feedback) if feedback.kind == ACTION else _built_in(shown, feedback)
    feedback.flags |= JOINED | EARLY * was_waiting
    out.counts[0].joined += 1
    if feedback.flags & UNDO:
        taken, after = _take_back(user, feedback), _total(entries, feedback)
        if after >= before:
            skip(out, NOTHING_TO_UNDO)
            return
        if feedback.kind == CLICK and not taken:  # the click itself has left the journal
            sequences.retract(user, CLICKS, feedback.item, BEGINNING, feedback.ts)
    elif _has_later_undo(entries, feedback, JOINED, True):
        feedback.flags |= UNDONE
        if feedback.kind == CLICK and was_waiting:
            sequences.retract(user, CLICKS, feedback.item, feedback.ts, feedback.ts)
        skip(out, ALREADY_UNDONE)
        return
    elif before and not journal.is_numeric(feedback):
        skip(out, ALREADY_LABELLED)
        return
    else:
        after = _total(entries, feedback) if before else feedback.value
    _relabel(user, feedback, shown, at, before, after, out)


@routine
def stands(entries: Array, feedback: Record) -> bool:
    """Whether a click or a dislike belongs in its sequence, as far as the journal's undos say."""
    if feedback.flags & (UNDO | UNDONE) or _has_later_undo(entries, feedback, 0, False):
        return False
    return bool(feedback.kind == CLICK or not _has_later_undo(entries, feedback, JOINED, False))


@routine
def impression_to_undo(entries: Array, undo: Record) -> int:
    """The index of the impression with the latest feedback that this undo could take back."""
    best = -1
    for i, entry in enumerate(entries):
        if _is_alike(entry, undo) and _counts(entry) and entry.ts <= undo.ts:
            best = i if best < 0 or entry.ts >= entries[best].ts else best
    return journal.impression_numbered(entries, entries[best].link, 0) if best >= 0 else -1


@inlined
def _relabel(
    user: User, feedback: Record, shown: Record, at: int, before: float, after: float, out: Outbox
) -> None:
    is_undo, label = bool(feedback.flags & UNDO), _label_of(feedback)
    if feedback.kind != ACTION:
        was_unclick, shown.labels[label] = is_unclick(shown), not is_undo
        if shown.pending and not is_undo:
            return  # the window's closing says it
        if was_unclick and not shown.pending:
            sequences.retract(user, UNCLICKS, shown.item, shown.ts, shown.ts)
    kind, view = Step.JOINED_EARLY.value if at == shown.at else Step.JOINED.value, NO_VIEW
    if not shown.pending:
        start = journal.context_start(user, shown)
        context = user.contexts[start : start + shown.context_size]
        kind, view = Step.CORRECTED.value, add_view(user, shown.ts, context, out)
    step = out.steps[add_step(user, out, kind, at, shown.link, shown, view)]
    step.undo = is_undo
    if not shown.pending:
        start, stop = notes.recall(user.notes[: user.head[0].sizes[NOTES]], shown.link, step)
        add_features(step, user.features[start:stop], out)
    if feedback.kind == ACTION:
        step.head, step.change, step.total = feedback.number, after - before, after
        return
    step.labels[label] = -1 if is_undo else 1
    if not shown.pending:
        head = user.head[0]
        closed_since = head.closed - 1 - shown.number & 0xFFFFFFFF
        if closed_since < _OUTCOME_BITS:
            head.outcomes[label] ^= 1 << closed_since
        if is_unclick(shown):
            sequences.remember(user, UNCLICKS, shown.item, shown.ts)


@inlined
def _take_back(user: User, undo: Record) -> int:
    """Return how many entries it has covered."""
    taken = 0
    for i in range(user.head[0].sizes[JOURNAL]):
        entry = user.journal[i]
        if entry.link == undo.link and _is_alike(entry, undo) and _counts(entry):
            if entry.ts > undo.ts:
                continue
            entry.flags |= UNDONE
            taken += 1
            if entry.kind == CLICK:
                sequences.retract(user, CLICKS, entry.item, entry.ts, entry.ts)
    return taken


@routine
def _total(entries: Array, feedback: Record) -> float:
    """The label of this feedback's kind on its impression."""
    total = 0.0
    for entry in entries:
        if entry.link == feedback.link and _is_alike(entry, feedback) and _counts(entry):
            total += entry.value
    return float(np.float32(total if journal.is_numeric(feedback) else min(total, 1.0)))


@inlined
def _has_later_undo(entries: Array, feedback: Record, joined: int, is_own: bool) -> bool:
    """Among the undos that have `joined` an impression, or else those that have found none.

    With `is_own`, only on the feedback's own impression.
    """
    for i in range(len(entries) - 1, -1, -1):
        entry = entries[i]
        if entry.at <= feedback.ts:  # nothing is applied before it happens
            break
        is_later = entry.flags & (UNDO | JOINED) == UNDO | joined and entry.ts > feedback.ts
        if is_later and _is_alike(entry, feedback) and (entry.link == feedback.link or not is_own):
            return True
    return False


@inlined
def _is_alike(entry: Record, feedback: Record) -> bool:
    is_same_kind = entry.kind == feedback.kind and entry.number == feedback.number
    return bool(entry.item == feedback.item and is_same_kind)


@inlined
def _counts(entry: Record) -> bool:
    return bool(entry.flags & (UNDO | JOINED | UNDONE) == JOINED)


@inlined
def _built_in(shown: Record, feedback: Record) -> float:
    return float(shown.labels[_label_of(feedback)])


@inlined
def _label_of(feedback: Record) -> int:
    return DISLIKE_HEAD if feedback.kind == DISLIKE else CLICK_HEAD
