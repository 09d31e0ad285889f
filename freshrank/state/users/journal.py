"""A user's recent events: appended in clock order, searched, and forgotten from the front."""

from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import copy, inlined
from freshrank.schema.events import IMPRESSION
from freshrank.schema.features import HEADS
from freshrank.state.users.record import CONTEXTS, JOURNAL, MAX_CONTEXTS, MAX_JOURNAL, User

# Kept whatever their age, so that feedback past the horizon is seen to be late, not an orphan.
MIN_JOURNAL = 16


@inlined
def is_resend(user: User, event: Record) -> bool:
    if event.id > 0:
        for i in range(user.head[0].sizes[JOURNAL]):
            entry = user.journal[i]
            if entry.id != event.id or entry.kind != event.kind:
                continue
            if entry.item == event.item and entry.position == event.position:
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
    entry.ordinal = entry.pending = entry.stale = 0
    for label in range(HEADS):
        entry.labels[label] = 0
    if event.kind == IMPRESSION and not _is_latest_context(user, context):
        head.latest_context = copy(context, 0, user.contexts, head.sizes[CONTEXTS], len(context))
        head.sizes[CONTEXTS] += len(context)
    entry.context_start = head.sizes[CONTEXTS] - head.latest_context
    entry.context_size = head.latest_context
    return index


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
    while count < sizes[JOURNAL] and user.journal[count].context_start < excess:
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
    head.sizes[JOURNAL] = copy(user.journal, count, user.journal, 0, head.sizes[JOURNAL] - count)
    user.settled[0] = max(user.settled[0] - count, 0)
    unused = head.sizes[CONTEXTS] - head.latest_context
    if head.sizes[JOURNAL]:
        unused = user.journal[0].context_start
    kept = head.sizes[CONTEXTS] - unused
    head.sizes[CONTEXTS] = copy(user.contexts, unused, user.contexts, 0, kept)
    for i in range(head.sizes[JOURNAL]):
        user.journal[i].context_start -= unused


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
