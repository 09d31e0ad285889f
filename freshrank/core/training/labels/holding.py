"""The label guard's kernel: a ring of closed windows, and the rules for leaving it."""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.influence import PRIVATE, WITNESS
from freshrank.core.training.labels import arrivals, delays, shortfall, silence
from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import inlined, kernel, routine, spliced
from freshrank.kernels.tables import BLANK, CHANGED
from freshrank.schema.events import NEVER
from freshrank.schema.examples import BUILT_IN_LABELS, NO_VIEW, Step
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD

# What becomes of a step. The last two are for feedback of a declared kind alone.
LEARNED, OUTAGE, OVERFLOW, SILENT, UNDECLARED = range(5)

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

    steps: Array  # [steps] STEP; a correction that has reached a held window is now JOINED
    says: Array  # [steps] int8, of those that have a view
    fates: Array  # [steps] int8
    episodes: Array  # [steps]: which OUTAGE or OVERFLOW
    silent: Array  # [steps] int32: for a closed window, a bit for each head whose label is unknown


class Arriving(NamedTuple):
    """Steps as they reach the guard."""

    steps: Array  # [steps] STEP
    says: Array  # [steps] int8
    columns: Array  # [steps], from `head_columns`
    closings: Array  # [steps]: for a correction, where its window stands
    view_ts: Array  # [views]


class State(NamedTuple):
    """The guard's tables, as its kernel takes them."""

    ring: Array
    dirty: Array
    queue: Array
    delays: Array
    arrivals: Array
    shortfall: Array
    silence: Array
    window_ms: int
    horizon_ms: int


@kernel
def release(state: State, arriving: Arriving, quiet_ms: int, out: Released) -> int:
    steps, says, columns, closings, view_ts = arriving
    queue, size = state.queue[0], 0
    first, held_before = queue.first, queue.end - queue.first
    numbers = np.full(len(steps), -1)
    for i, step in enumerate(steps):
        queue.clock = max(queue.clock, step.at)
        queue.drained = max(queue.drained - _FOR_EACH_STEP, 0)
        fate, kind, say = LEARNED, int(step.kind), says[i]
        if step.kind == Step.CLICKED:
            arrivals.hear(state.arrivals[0], 0, int(says[i] == WITNESS), queue.clock)
            continue
        if step.kind == Step.SHOWN:
            size = _drain(state, 0, out, size)
            arrivals.hear(state.arrivals[0], int(says[i] == WITNESS), 0, queue.clock)
            for head in range(BUILT_IN_LABELS, len(state.silence) * (say == WITNESS)):
                delays.note_shown(state.delays, head, state.window_ms)
                silence.hear_impression(state.silence[head], queue.clock, state.horizon_ms)
        elif step.kind == Step.CORRECTED:
            index = closings[i]
            number = first + index if 0 <= index < held_before else -1
            number = numbers[index - held_before] if index >= held_before else number
            head = columns[i] or (CLICK_HEAD if step.labels[CLICK_HEAD] else DISLIKE_HEAD)
            fate = _correct(state, step, head, say, number, view_ts[step.view_row])
            if number >= queue.first:
                if not (step.head or step.undo):
                    continue  # the window's own labels now say it
                kind = Step.JOINED.value
            elif fate == LEARNED and say != PRIVATE:
                say = say if delays.may_correct(state.delays, head, state.window_ms) else PRIVATE
        elif step.head:
            _hear_action(state, step, columns[i], say, 0, NEVER)
            _note_label(state, step, columns[i], say, True)
        elif step.kind == Step.CLOSED or step.kind == Step.CLOSED_EARLY:
            numbers[i] = _hold(state, step, says[i])
            size = _drain(state, 0, out, size)
            if numbers[i] >= 0:
                continue
            fate = OVERFLOW
        out.steps[size], out.says[size], out.silent[size] = step, say, 0
        out.steps[size].kind = kind
        out.fates[size], out.episodes[size] = fate, queue.episodes[min(fate, OVERFLOW)]
        size += 1
    if quiet_ms:
        queue.drained = queue.review_at = 0
        size = _drain(state, quiet_ms, out, size)
    return size


@inlined
def _hold(state: State, step: Record, say: int) -> int:
    """The closed window's number in the queue, or -1 if there is no room."""
    queue, capacity = state.queue[0], len(state.ring)
    for head in range(BUILT_IN_LABELS):
        if step.labels[head] and say != PRIVATE:
            delays.observe(state.delays, head, 0, queue.clock, state.window_ms)
    room = capacity - (queue.end - queue.first)
    queue.shedding = room < (capacity // _SLICES if queue.shedding else 1)
    _note_fate(queue, 1, OVERFLOW if queue.shedding else LEARNED)
    if queue.shedding:
        return -1
    held = state.ring[queue.end % capacity]
    held.serial, held.at, held.say = step.serial, queue.clock, say
    for head in range(BUILT_IN_LABELS):
        held.labels[head] = step.labels[head]
    state.dirty[queue.end % capacity] = CHANGED
    queue.end += 1
    return int(queue.end - 1)


@inlined
def _correct(state: State, step: Record, head: int, say: int, number: int, shown_at: int) -> int:
    """Note late feedback, and give it to its window if that is still held. Return its fate."""
    queue, slot = state.queue[0], number % len(state.ring)
    is_held: bool = number >= queue.first
    closed_at = state.ring[slot].at if is_held else shown_at + state.window_ms
    late_ms = max(step.at - closed_at, 1)
    if step.head:
        own = state.silence[head]
        _hear_action(state, step, head, say, late_ms, shown_at)
        if not is_held and shown_at < own.declared_at:
            return UNDECLARED
        is_unlearned = not is_held and silence.is_in_gap(own, closed_at)
        if is_unlearned and (step.undo or not silence.may_stand_in(own)):
            return SILENT
        _note_label(state, step, head, say, is_held)
        return LEARNED
    if is_held:
        say = state.ring[slot].say
        state.ring[slot].labels[head], state.dirty[slot] = not step.undo, CHANGED
        if not queue.filling and shortfall.is_suspect(state.shortfall[0], queue.first):
            # The rest of a batch is on its way, and a review would find the first half enough.
            queue.filling, queue.review_at = True, queue.clock + state.window_ms
    if say != PRIVATE and not step.undo:
        delays.observe(state.delays, head, late_ms, queue.clock, state.window_ms)
    return LEARNED


@routine
def _hear_action(
    state: State, step: Record, head: int, say: int, late_ms: int, shown_at: int
) -> None:
    if say == WITNESS:
        clock, is_first = state.queue[0].clock, _is_first(step)
        delays.observe(state.delays, head, late_ms, clock, state.window_ms)
        silence.hear_feedback(state.silence[head], is_first, shown_at, clock, state.window_ms)


@routine
def _note_label(state: State, step: Record, head: int, say: int, is_in_time: bool) -> None:
    if is_in_time and say != PRIVATE and not step.undo:
        delays.note_learned(state.delays, head)
    if say == WITNESS and _is_first(step):
        silence.note_label(state.silence[head])


@routine
def _is_first(step: Record) -> bool:
    """Whether it begins its label. A number that `Influence` has cut does not seem to."""
    return bool(step.change >= step.total)


@routine
def _drain(state: State, quiet_ms: int, out: Released, size: int) -> int:
    """Pass on the oldest windows, as far as their labels can be believed."""
    queue, watch, capacity = state.queue[0], state.shortfall[0], len(state.ring)
    while queue.first < queue.end and queue.drained < _MOST_AT_ONCE:
        held, now = state.ring[queue.first % capacity], queue.clock + quiet_ms
        ripe_at = now - _wait_ms(state)
        if held.at > ripe_at or not _is_believed(state, now, ripe_at, quiet_ms):
            break
        if len(state.silence) > BUILT_IN_LABELS and _awaits_actions(state, held.at, now):
            break
        fate = OUTAGE if shortfall.is_outage(watch, held) else LEARNED
        out.silent[size] = 0
        if fate == LEARNED:
            shortfall.count(watch, held)
            for head in range(BUILT_IN_LABELS, len(state.silence)):
                is_silent = silence.is_in_gap(state.silence[head], held.at)
                out.silent[size] |= is_silent << head
                if held.say == WITNESS:
                    silence.note_window(state.silence[head], not is_silent)
        _note_fate(queue, 0, fate)
        step = out.steps[size]
        step.kind, step.at, step.serial, step.view_row = Step.CLOSED, held.at, held.serial, NO_VIEW
        step.head = step.undo = 0
        for head in range(BUILT_IN_LABELS):
            step.labels[head] = held.labels[head]
            if held.labels[head]:
                delays.note_learned(state.delays, head)
        out.fates[size], out.episodes[size] = fate, queue.episodes[fate]
        state.dirty[queue.first % capacity] = BLANK
        queue.first, queue.drained, size = queue.first + 1, queue.drained + 1, size + 1
    return size


@spliced
def _is_believed(state: State, now: int, ripe_at: int, quiet_ms: int) -> bool:
    """Whether the oldest window, which is ripe, has its verdict."""
    queue, watch = state.queue[0], state.shortfall[0]
    if not state.delays[CLICK_HEAD].seen:  # nothing yet says how late clicks are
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
def _awaits_actions(state: State, closed_at: int, now: int) -> bool:
    is_urgent = _is_crowded(state) or closed_at <= now - state.horizon_ms
    clock, patient_at, waits = state.queue[0].clock, NEVER if is_urgent else now, False
    for head in range(BUILT_IN_LABELS, len(state.silence)):
        waits |= silence.holds(state.silence[head], closed_at, clock, patient_at, state.window_ms)
    return waits


@routine
def _is_crowded(state: State) -> bool:
    return bool(state.queue[0].end - state.queue[0].first > len(state.ring) // 2)


@routine
def _wait_ms(state: State) -> int:
    """No click is given up for lack of room while the queue waits for other feedback."""
    queue = state.queue[0]
    queue.wait_ms = min(delays.wait_ms(state.delays, state.window_ms), state.horizon_ms)
    for_clicks = min(state.delays[CLICK_HEAD].wait_ms, queue.wait_ms)
    return int(for_clicks if _is_crowded(state) else queue.wait_ms)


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
