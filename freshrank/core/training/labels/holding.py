"""The label guard's kernel: a ring of closed windows, and the rules for leaving it."""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.influence import PRIVATE, WITNESS
from freshrank.core.training.labels import arrivals, delays, shortfall
from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined, kernel, routine
from freshrank.kernels.tables import BLANK, CHANGED
from freshrank.schema.examples import NO_VIEW, Step
from freshrank.schema.features import CLICKS, DISLIKES, HEADS

LEARNED, OUTAGE, OVERFLOW = range(3)

# A long queue drains over many calls, so that the trainer can publish and obey in between.
_MOST_AT_ONCE, _FOR_EACH_STEP = 16_384, 8
_SLICES = 16  # a full queue takes or gives up this part of itself at a time
_REVIEWS_IN_A_WINDOW = 8
FEW = 300  # windows, which a quiet feed that has had no click yet learns without waiting for one

QUEUE = np.dtype(
    [
        ("first", "<i8"),  # the number of the oldest window held
        ("end", "<i8"),
        ("clock", "<i8"),
        ("wait_ms", "<i8"),
        ("review_at", "<i8"),
        ("filling", "<i8"),  # whether late feedback has reached a held window since the last review
        ("drained", "<i8"),  # lately, against _MOST_AT_ONCE
        ("shedding", "<i8"),
        ("episodes", "<i8", (3,)),  # by fate, how often it has begun
        ("last_fates", "<i8", (2,)),  # at the queue's front, and at its back
    ]
)


class Released(NamedTuple):
    """Steps in the order in which the trainer takes them."""

    steps: Array  # STEP
    says: Array  # of those that have a view
    fates: Array  # LEARNED, OUTAGE or OVERFLOW
    episodes: Array


class State(NamedTuple):
    ring: Array
    dirty: Array
    queue: Array
    delays: Array
    arrivals: Array
    shortfall: Array
    window_ms: int
    horizon_ms: int


@kernel
def release(
    state: State,
    steps: Array,
    says: Array,
    view_ts: Array,
    closings: Array,
    quiet_ms: int,
    out: Released,
) -> int:
    queue, size = state.queue[0], 0
    first, held_before = queue.first, queue.end - queue.first
    numbers = np.full(len(steps), -1)
    for i, step in enumerate(steps):
        queue.clock = max(queue.clock, step.at)
        queue.drained = max(queue.drained - _FOR_EACH_STEP, 0)
        fate, say = LEARNED, says[i]
        if step.kind == Step.CLICKED:
            arrivals.hear(state.arrivals[0], 0, int(says[i] == WITNESS), queue.clock)
            continue
        if step.kind == Step.SHOWN:
            size = _drain(state, 0, out, size)
            arrivals.hear(state.arrivals[0], int(says[i] == WITNESS), 0, queue.clock)
        elif step.kind == Step.CORRECTED:
            place = closings[i]
            number = first + place if 0 <= place < held_before else -1
            number = numbers[place - held_before] if place >= held_before else number
            if _correct(state, step, says[i], number, view_ts[step.view_row]):
                continue
            head = CLICKS if step.labels[CLICKS] else DISLIKES
            if say != PRIVATE and not delays.may_correct(state.delays, head, state.window_ms):
                say = PRIVATE
        elif step.kind == Step.CLOSED or step.kind == Step.CLOSED_EARLY:
            numbers[i] = _hold(state, step, says[i])
            size = _drain(state, 0, out, size)
            if numbers[i] >= 0:
                continue
            fate = OVERFLOW
        out.steps[size], out.says[size] = step, say
        out.fates[size], out.episodes[size] = fate, queue.episodes[fate]
        size += 1
    if quiet_ms:
        queue.drained = queue.review_at = 0
        size = _drain(state, quiet_ms, out, size)
    return size


@inlined
def _hold(state: State, step: Record, say: int) -> int:
    """The closed window's number in the queue, or -1 if there is no room."""
    queue, capacity = state.queue[0], len(state.ring)
    for head in range(HEADS):
        if step.labels[head] and say != PRIVATE:
            delays.observe(state.delays, head, 0, queue.clock, state.window_ms)
    room = capacity - (queue.end - queue.first)
    queue.shedding = room < (capacity // _SLICES if queue.shedding else 1)
    _note_fate(queue, 1, OVERFLOW if queue.shedding else LEARNED)
    if queue.shedding:
        return -1
    held = state.ring[queue.end % capacity]
    held.serial, held.at, held.say = step.serial, queue.clock, say
    for head in range(HEADS):
        held.labels[head] = step.labels[head]
    state.dirty[queue.end % capacity] = CHANGED
    queue.end += 1
    return int(queue.end - 1)


@inlined
def _correct(state: State, step: Record, say: int, number: int, shown_at: int) -> bool:
    """Whether its window is still held, and has taken the label."""
    queue = state.queue[0]
    is_held: bool = number >= queue.first
    slot = number % len(state.ring)
    closed_at = shown_at + state.window_ms
    if is_held:
        closed_at, say = state.ring[slot].at, state.ring[slot].say
        if not queue.filling and shortfall.is_suspect(state.shortfall[0], queue.first):
            # The rest of a batch is on its way, and a review would find the first half enough.
            queue.filling, queue.review_at = True, queue.clock + state.window_ms
    for head in range(HEADS):
        if step.labels[head]:
            if say != PRIVATE:
                late_ms = max(step.at - closed_at, 1)
                delays.observe(state.delays, head, late_ms, queue.clock, state.window_ms)
            if is_held:
                state.ring[slot].labels[head], state.dirty[slot] = True, CHANGED
    return is_held


@inlined
def _drain(state: State, quiet_ms: int, out: Released, size: int) -> int:
    """Pass on the oldest windows, as far as their labels can be believed."""
    queue, watch, capacity = state.queue[0], state.shortfall[0], len(state.ring)
    while queue.first < queue.end and queue.drained < _MOST_AT_ONCE:
        held, now = state.ring[queue.first % capacity], queue.clock + quiet_ms
        ripe_at = now - _wait_ms(state)
        if held.at > ripe_at or not _is_believed(state, now, ripe_at, quiet_ms):
            break
        fate = OUTAGE if shortfall.is_outage(watch, held) else LEARNED
        if fate == LEARNED:
            shortfall.count(watch, held)
        _note_fate(queue, 0, fate)
        step = out.steps[size]
        step.kind, step.at, step.serial, step.view_row = Step.CLOSED, held.at, held.serial, NO_VIEW
        for head in range(HEADS):
            step.labels[head] = held.labels[head]
            if held.labels[head]:
                delays.note_learned(state.delays, head)
        out.fates[size], out.episodes[size] = fate, queue.episodes[fate]
        state.dirty[queue.first % capacity] = BLANK
        queue.first, queue.drained, size = queue.first + 1, queue.drained + 1, size + 1
    return size


@inlined
def _is_believed(state: State, now: int, ripe_at: int, quiet_ms: int) -> bool:
    """Whether the oldest window, which is ripe, has its verdict."""
    queue, watch = state.queue[0], state.shortfall[0]
    if not state.delays[CLICKS].seen:  # nothing yet says how late clicks are
        patience_ms = shortfall.PATIENCE * state.window_ms * (queue.end - queue.first >= FEW)
        return bool(quiet_ms > patience_ms or _overdue(state, now) > queue.first)
    warned = state.arrivals[0]
    if warned.warning == arrivals.FRESH and not quiet_ms:
        if now < warned.warned_at + state.window_ms and _has_room(state):
            return False
        warned.warning, watch.ahead, queue.review_at = arrivals.HEEDED, True, 0
    if not shortfall.is_suspect(watch, queue.first):
        watch.silent &= queue.first < watch.cleared
        return True
    if queue.clock >= queue.review_at or not _has_room(state):
        queue.review_at = queue.clock + state.window_ms // _REVIEWS_IN_A_WINDOW
        queue.filling, ripe = False, _closed_through(state, ripe_at)
        overdue = min(_overdue(state, now), ripe)
        waiting = shortfall.Waiting(state.ring, queue.first, ripe, overdue, ripe_at)
        shortfall.review(watch, waiting, state.window_ms)
    return not shortfall.is_suspect(watch, queue.first)


@routine
def _wait_ms(state: State) -> int:
    """No click is given up for lack of room while the queue waits for dislikes."""
    queue = state.queue[0]
    queue.wait_ms = min(delays.wait_ms(state.delays, state.window_ms), state.horizon_ms)
    is_crowded = queue.end - queue.first > len(state.ring) // 2
    return int(min(state.delays[CLICKS].wait_ms, queue.wait_ms) if is_crowded else queue.wait_ms)


@routine
def _overdue(state: State, now: int) -> int:
    """The number below which windows can wait no longer, for lack of time or of room."""
    crowded = 0 if _has_room(state) else len(state.ring) // _SLICES
    return max(_closed_through(state, now - state.horizon_ms), int(state.queue[0].first + crowded))


@routine
def _has_room(state: State) -> bool:
    return bool(state.queue[0].end - state.queue[0].first < len(state.ring))


@routine
def _closed_through(state: State, at: int) -> int:
    return shortfall.closed_through(state.ring, state.queue[0].first, state.queue[0].end, at)


@inlined
def _note_fate(queue: Record, end: int, fate: int) -> None:
    queue.episodes[fate] += fate != queue.last_fates[end]
    queue.last_fates[end] = fate
