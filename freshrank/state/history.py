"""A user's rolling sequences, and views of them as they stood at some moment."""

from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Ragged, Record
from freshrank.events import BEGINNING, MAX_TOKENS
from freshrank.jit import kernel, routine
from freshrank.models.base import CLICKS, HEADS, UNCLICKS, Views
from freshrank.state.record import (
    ATTRIBUTES,
    BLOCKED,
    CONTEXTS,
    MAX_BLOCKED,
    MAX_SEQUENCE,
    MOMENT,
    User,
    copy,
    unpack,
)

MIN_GAPS = 3


class Present(NamedTuple):
    """Users as they stand now, for scoring."""

    views: Views
    excluded: Ragged  # the items that each has disliked or recently clicked


def present(records: Ragged, keys: Array, history: int) -> Present:
    views = room_for_views(len(keys), history)
    excluded = Ragged(np.zeros(len(keys) + 1, np.int64), np.empty_like(records.values))
    _present(records, keys, User.scratch(), np.empty(0, MOMENT), views, excluded)
    return Present(filled_views(views, len(keys)), excluded)


def room_for_views(rows: int, history: int) -> Views:
    """The token columns are sized for the worst case; pages that are never written cost nothing."""
    context, profile = (
        Ragged(np.zeros(rows + 1, np.int64), np.empty(rows * MAX_TOKENS, np.int64))
        for _ in range(2)
    )
    return Views.blank(rows, history)._replace(context=context, profile=profile)


def filled_views(views: Views, rows: int) -> Views:
    context, profile = (
        Ragged(tokens.starts[: rows + 1], tokens.values[: tokens.starts[rows]].copy())
        for tokens in (views.context, views.profile)
    )
    return Views(views.facts[:rows], views.history[:rows], views.ages_s[:rows], context, profile)


@routine
def remember(user: User, sequence: int, item: int, ts: int) -> None:
    """Insert by time, not by arrival. A full sequence loses its oldest moment."""
    moments, sizes = user.sequences[sequence], user.head[0].sizes
    if sizes[sequence] == MAX_SEQUENCE:
        if ts < moments[0].ts:
            return
        _drop(user, sequence, 0)
    at = sizes[sequence]
    while at > 0 and moments[at - 1].ts > ts:
        moments[at] = moments[at - 1]
        at -= 1
    moments[at].item, moments[at].ts = item, ts
    sizes[sequence] += 1
    if sequence == CLICKS:
        user.head[0].variance = _gap_variance(moments, sizes[sequence])


@routine
def retract_unclick(user: User, item: int, ts: int) -> None:
    for at in range(user.head[0].sizes[UNCLICKS]):
        if user.sequences[UNCLICKS, at].item == item and user.sequences[UNCLICKS, at].ts == ts:
            _drop(user, UNCLICKS, at)
            return


@routine
def block(user: User, item: int) -> None:
    sizes = user.head[0].sizes
    for at in range(sizes[BLOCKED]):
        if user.blocked[at] == item:
            return
    if sizes[BLOCKED] == MAX_BLOCKED:
        sizes[BLOCKED] = copy(user.blocked, 1, user.blocked, 0, MAX_BLOCKED - 1)
    user.blocked[sizes[BLOCKED]] = item
    sizes[BLOCKED] += 1


@routine
def write_view(user: User, ts: int, context: Array, hidden: Array, views: Views, row: int) -> None:
    """The user as of `ts`, without the `hidden` feedback."""
    head, facts = user.head[0], views.facts[row]
    facts.user, facts.ts, facts.closed, facts.open = head.user, ts, head.closed, head.open
    facts.variance, facts.uniform = head.variance, head.uniform
    facts.since_shown_ms = -1 if head.last_shown == BEGINNING else max(ts - head.last_shown, 0)
    for label in range(HEADS):
        facts.outcomes[label] = head.outcomes[label]
    for sequence in range(3):
        size = 0
        for at in range(head.sizes[sequence] - 1, -1, -1):
            moment = user.sequences[sequence, at]
            if size == views.history.shape[2]:
                break
            if moment.ts <= ts and (sequence == UNCLICKS or not _among(moment, hidden)):
                views.history[row, sequence, size] = moment.item
                views.ages_s[row, sequence, size] = (ts - moment.ts) / 1000
                size += 1
    _write_row(views.context, row, context)
    _write_row(views.profile, row, user.attributes[: head.sizes[ATTRIBUTES]])


@routine
def _among(moment: Record, hidden: Array) -> bool:
    found = False
    for i in range(len(hidden)):
        found |= hidden[i].item == moment.item and hidden[i].ts == moment.ts
    return found


@routine
def _write_row(ragged: Ragged, row: int, values: Array) -> None:
    start = ragged.starts[row]
    ragged.starts[row + 1] = start + copy(values, 0, ragged.values, start, len(values))


@routine
def _drop(user: User, sequence: int, at: int) -> None:
    moments, sizes = user.sequences[sequence], user.head[0].sizes
    sizes[sequence] -= 1
    copy(moments, at + 1, moments, at, sizes[sequence] - at)


@routine
def _gap_variance(moments: Array, size: int) -> float:
    gaps = size - 1
    if gaps < MIN_GAPS:
        return -1.0
    mean_ms = (moments[gaps].ts - moments[0].ts) / gaps
    squares = 0.0
    for i in range(gaps):
        squares += (moments[i + 1].ts - moments[i].ts - mean_ms) ** 2
    return squares / gaps / 1e6


@kernel
def _present(
    records: Ragged, keys: Array, user: User, nothing: Array, views: Views, excluded: Ragged
) -> None:
    for row, key in enumerate(keys):
        unpack(records.values[records.starts[row] : records.starts[row + 1]], key, user)
        head = user.head[0]
        context = user.contexts[head.sizes[CONTEXTS] - head.latest_context : head.sizes[CONTEXTS]]
        write_view(user, head.as_of, context, nothing, views, row)
        _write_row(excluded, row, user.blocked[: head.sizes[BLOCKED]])
        for at in range(head.sizes[CLICKS]):
            excluded.values[excluded.starts[row + 1]] = user.sequences[CLICKS, at].item
            excluded.starts[row + 1] += 1
