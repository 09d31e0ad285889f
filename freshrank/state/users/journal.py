"""A user's recent events: appended in clock order, searched, and forgotten from the front."""

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import copy, inlined, routine
from freshrank.schema.events import ACTION, IMPRESSION
from freshrank.schema.examples import BUILT_IN_LABELS
from freshrank.state.users import notes
from freshrank.state.users.record import (
    CONTEXTS,
    EARLY,
    JOURNAL,
    MAX_CONTEXTS,
    MAX_JOURNAL,
    UNDO,
    User,
)

# Kept whatever their age, so that feedback past the horizon is seen to be late, not an orphan.
MIN_JOURNAL = 16


@inlined
def is_resend(user: User, event: Record) -> bool:
    if event.id > 0:
        for i in range(user.head[0].sizes[JOURNAL]):
            entry = user.journal[i]
            if entry.id != event.id or entry.kind != event.kind:
                continue
            if entry.kind == ACTION and entry.number != event.head:
                continue
            is_alike = entry.item == event.item and entry.position == event.position
            if is_alike and bool(entry.flags & UNDO) == event.undo:
                return True
    return False


@inlined
def may_be_resend(user: User, event: Record) -> bool:
    """Whether it is no newer than an event that has left the journal, so that none can tell."""
    return bool(event.id > 0 and event.ts <= user.head[0].forgotten)


@inlined
def first_pending(user: User) -> int:
    """An entry that is settled stays so, and each search can begin where the last one ended."""
    index: int = user.settled[0]
    while index < user.head[0].sizes[JOURNAL] and not user.journal[index].pending:
        index += 1
    user.settled[0] = index
    return index


@inlined
def append(user: User, event: Record, link: int, context: Array) -> int:
    """Add a settled entry and return its index. `overflow` says how to make room first."""
    head = user.head[0]
    index: int = head.sizes[JOURNAL]
    head.sizes[JOURNAL] += 1
    entry = user.journal[index]
    entry.ts, entry.at, entry.kind, entry.id = event.ts, event.at, event.kind, event.id
    entry.item, entry.position, entry.link = event.item, event.position, link
    entry.number, entry.flags = event.head, UNDO * event.undo
    entry.value = event.value if is_numeric(entry) else event.kind != IMPRESSION
    entry.pending = entry.stale = 0
    for label in range(BUILT_IN_LABELS):
        entry.labels[label] = 0
    if event.kind == IMPRESSION and not _is_latest_context(user, context):
        head.latest_context = copy(context, 0, user.contexts, head.sizes[CONTEXTS], len(context))
        head.sizes[CONTEXTS] += len(context)
    entry.context_start = head.contexts_dropped + head.sizes[CONTEXTS] - head.latest_context
    entry.context_size = head.latest_context
    return index


@inlined
def is_numeric(feedback: Record) -> bool:
    return bool(feedback.number & 1)  # see `Head.key`


@inlined
def context_start(user: User, entry: Record) -> int:
    """Where an entry's context begins among the tokens that the record still holds."""
    return int(entry.context_start - user.head[0].contexts_dropped & 0xFFFFFFFF)


@inlined
def expired(user: User, before: int) -> int:
    """How many entries at the front were applied before that clock time, and may go."""
    count = 0
    while count < user.head[0].sizes[JOURNAL] - MIN_JOURNAL and user.journal[count].at < before:
        count += 1
    return count


@inlined
def overflow(user: User, context_size: int) -> int:
    """How many entries at the front must go, whatever their state, for one more to fit."""
    sizes = user.head[0].sizes
    count = MAX_JOURNAL // 16 if sizes[JOURNAL] == MAX_JOURNAL else 0
    excess = sizes[CONTEXTS] + context_size - MAX_CONTEXTS
    while count < sizes[JOURNAL] and context_start(user, user.journal[count]) < excess:
        count += 1
    return count


@inlined
def forget(user: User, count: int) -> None:
    if count == 0:
        return
    head = user.head[0]
    for i in range(count):
        entry = user.journal[i]
        if entry.id > 0:
            head.forgotten = max(head.forgotten, min(entry.ts, entry.at))
        if entry.kind == ACTION and entry.flags & EARLY:
            # Without this entry, no sum or undo on that impression would be right.
            shown = impression_numbered(user.journal[: head.sizes[JOURNAL]], entry.link, i)
            if shown >= 0:
                user.journal[shown].stale = True
    notes.forget(user, user.journal[:count])
    head.sizes[JOURNAL] = copy(user.journal, count, user.journal, 0, head.sizes[JOURNAL] - count)
    user.settled[0] = max(user.settled[0] - count, 0)
    unused = head.sizes[CONTEXTS] - head.latest_context
    if head.sizes[JOURNAL]:
        unused = context_start(user, user.journal[0])
    kept = head.sizes[CONTEXTS] - unused
    head.sizes[CONTEXTS] = copy(user.contexts, unused, user.contexts, 0, kept)
    head.contexts_dropped += unused


@routine
def impression_numbered(entries: Array, serial: int, start: int) -> int:
    """The index of the impression with that serial, from `start` on, or -1."""
    for i in range(start, len(entries)):
        if entries[i].link == serial and entries[i].kind == IMPRESSION:
            return i
    return -1


@inlined
def answers(
    ts: int, item: int, named: int, impression: Record, impression_item: int, early_ms: int
) -> bool:
    """Whether feedback at `ts` may belong to that item of the impression."""
    if item != impression_item:
        return False
    return bool(named == impression.id if named else impression.ts <= ts + early_ms)


@inlined
def impression_for(user: User, feedback: Record, early_ms: int) -> int:
    """The index of the named impression, else of the item's latest one before the feedback."""
    best = -1
    for i in range(user.head[0].sizes[JOURNAL]):
        entry = user.journal[i]
        if entry.item != feedback.item or entry.kind != IMPRESSION:
            continue
        if not answers(feedback.ts, entry.item, feedback.impression, entry, entry.item, early_ms):
            continue
        if best < 0 or _nearness(entry, feedback) >= _nearness(user.journal[best], feedback):
            best = i
    return best


@inlined
def _nearness(impression: Record, feedback: Record) -> tuple[bool, int]:
    return impression.ts <= feedback.ts, -abs(feedback.ts - impression.ts)


@inlined
def _is_latest_context(user: User, context: Array) -> bool:
    head = user.head[0]
    same: bool = len(context) == head.latest_context
    start = head.sizes[CONTEXTS] - len(context)
    for i in range(len(context) if same else 0):
        same &= user.contexts[start + i] == context[i]
    return same
