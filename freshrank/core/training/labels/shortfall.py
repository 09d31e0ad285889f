"""Notices when the labels hold too few clicks, and finds out whether they are late, lost or fewer.

A CUSUM (Page, 1954) weighs "the click rate has halved" against "it is as it was". While that
evidence is strong, closed windows wait, and `review` looks ahead through them:

- If late clicks have filled them, or the rate has come back, they are learned.
- A stretch with no click at all is an outage. It waits for its clicks, and is skipped if later
  windows have theirs again first, or the horizon passes.
- A lower rate that lasts for `PATIENCE` windows is accepted as the new one.
"""

import math
from typing import NamedTuple

import numpy as np

from freshrank.core.training.influence import WITNESS
from freshrank.kernels.columns import Array, Record
from freshrank.kernels.jit import routine
from freshrank.schema.examples import BUILT_IN_LABELS
from freshrank.schema.heads import CLICK_HEAD

PATIENCE = 10  # windows
MIN_CLICKS = 100  # before that many, the rate is not known well enough to miss any
MISSING_CLICKS = 30.0  # in a row, for an outage
ALARM_MS = 3_600_000  # how long a fall that has been accepted is still reported
SUSPECT, _CERTAIN = 12.0, 30.0  # nats
_RECOVERED = 0.85  # of the rate before a fall
_COMEBACK, _DUE_FOR_COMEBACK = 1 / 3, 20  # of the rate before an outage, over so many clicks due
_RATE_MEMORY = 5000  # clicks
_SHORTEST_OUTAGE = 0.1  # windows; a burst that nobody clicks on, amid clicks, is none

HELD = np.dtype(  # a closed window; they are numbered in order, and lie in a ring
    [("serial", "<i8"), ("at", "<i8"), ("labels", "i1", (BUILT_IN_LABELS,)), ("say", "i1")]
)
SHORTFALL = np.dtype(
    [
        ("clicks", "<f8"),  # of witnesses, decayed
        ("shown", "<f8"),
        ("known", "<i8"),  # the clicks so far
        ("evidence", "<f8"),
        ("ahead", "<i8"),  # whether the last review left a shortfall among the waiting windows
        ("clickless", "<i8"),  # witnesses learned since the last click
        ("clicked_at", "<i8"),  # and when that click's window closed
        ("cleared", "<i8"),  # windows below this number have had their verdict
        ("outage_from", "<i8"),  # windows that closed after this time
        ("outage_through", "<i8"),  # and through this one are skipped
        ("silent", "<i8"),
        ("rate_before", "<f8"),  # of the fall that is being reported, or 0
        ("rate_since", "<f8"),
        ("fell_at", "<i8"),
    ]
)


class Waiting(NamedTuple):
    """The windows that would be learned now, if their clicks were not too few."""

    ring: Array  # [capacity] HELD
    first: int
    ripe: int  # the number after the last
    overdue: int  # those below it can wait no longer
    ripe_at: int  # the latest closing time that is ripe


@routine
def is_suspect(state: Record, number: int) -> bool:
    return bool((state.evidence >= SUSPECT or state.ahead) and number >= state.cleared)


@routine
def is_outage(state: Record, held: Record) -> bool:
    return bool(state.outage_from < held.at <= state.outage_through)


@routine
def count(state: Record, held: Record) -> None:
    """Note a window that is being learned."""
    clicked = held.labels[CLICK_HEAD]
    if clicked:
        state.clickless, state.clicked_at = 0, held.at
    if held.say != WITNESS:
        return
    state.clickless += 1 - clicked
    if state.known >= MIN_CLICKS:
        state.evidence = min(max(state.evidence + weight(state, 1, clicked), 0.0), SUSPECT)
    count_rate(state, 1, clicked)
    if state.rate_before and not state.evidence:
        state.rate_since = _rate(state)
        if state.rate_since > _RECOVERED * state.rate_before or held.at > state.fell_at + ALARM_MS:
            state.rate_before = 0


@routine
def review(state: Record, waiting: Waiting, window_ms: int) -> None:
    """Move `cleared` past the waiting windows whose fate can be told."""
    cleared, state.ahead = max(waiting.first, state.cleared), False
    ring, rate, evidence = waiting.ring, _rate(state), state.evidence
    shown, clicks, clickless, clicked_at = 0, 0, state.clickless, state.clicked_at
    for number in range(waiting.first, waiting.ripe):
        held = ring[number % len(ring)]
        if held.labels[CLICK_HEAD]:
            lasted = held.at - clicked_at >= _SHORTEST_OUTAGE * window_ms
            if lasted and clickless * rate >= MISSING_CLICKS:
                comeback = _comeback(waiting, number, _rate(state), window_ms)
                if comeback < 0 and waiting.overdue <= waiting.first:
                    _keep_lead_in(state, waiting, cleared, window_ms)
                    return
                if not 0 <= comeback < _COMEBACK:
                    _skip(state, clicked_at - window_ms, held.at + window_ms, number + 1)
                    state.evidence = state.silent = state.clickless = 0
                    return
                rate = (clicks + 1) / (shown + 1)  # clicks flow, only far fewer: judge by these
            clickless, clicked_at = 0, held.at
        if held.say == WITNESS:
            shown, clicks = shown + 1, clicks + held.labels[CLICK_HEAD]
            clickless += 1 - held.labels[CLICK_HEAD]
            evidence = max(evidence + weight(state, 1, held.labels[CLICK_HEAD]), 0.0)
            if evidence < SUSPECT / 2:
                state.cleared, shown, clicks = number + 1, 0, 0

    if evidence >= SUSPECT:
        _keep_lead_in(state, waiting, cleared, window_ms)
    last_at = ring[(waiting.ripe - 1) % len(ring)].at
    state.silent = clickless * rate >= MISSING_CLICKS
    if state.silent:
        if waiting.overdue > max(waiting.first, state.cleared):
            through = ring[(waiting.overdue - 1) % len(ring)].at
            _skip(state, clicked_at - window_ms, through, waiting.overdue)
        return
    if evidence < _CERTAIN:
        state.cleared = max(state.cleared, waiting.overdue)
        return
    state.rate_before = max(state.rate_before, _rate(state))
    state.rate_since, state.fell_at = clicks / shown, last_at
    since = ring[max(waiting.first, state.cleared) % len(ring)].at
    if since + PATIENCE * window_ms <= waiting.ripe_at or waiting.overdue > waiting.first:
        state.clicks = min(clicks + 1, _RATE_MEMORY)
        state.shown = state.clicks * shown / (clicks + 1)
        state.cleared, state.evidence, state.ahead = waiting.ripe, 0, False


@routine
def closed_through(ring: Array, low: int, high: int, at: int) -> int:
    """The number after the last of those windows that had closed by then."""
    while low < high:
        middle = (low + high) // 2
        if ring[middle % len(ring)].at <= at:
            low = middle + 1
        else:
            high = middle
    return low


@routine
def _comeback(waiting: Waiting, start: int, rate: float, window_ms: int) -> float:
    """The clicks after that window, as a share of those due; -1 if it is too early to say."""
    ring, due, clicks = waiting.ring, 0.0, 0
    for number in range(start + 1, waiting.ripe):
        held = ring[number % len(ring)]
        if due >= _DUE_FOR_COMEBACK and held.at > ring[start % len(ring)].at + window_ms:
            return clicks / due
        if held.say == WITNESS:
            due, clicks = due + rate, clicks + held.labels[CLICK_HEAD]
    return -1.0


@routine
def _keep_lead_in(state: Record, waiting: Waiting, least: int, window_ms: int) -> None:
    """A shortfall begins up to a window before it shows, so those windows wait with it."""
    state.ahead = True
    if state.cleared > least:
        shows_at = waiting.ring[(state.cleared - 1) % len(waiting.ring)].at
        state.cleared = closed_through(waiting.ring, least, state.cleared, shows_at - window_ms)


@routine
def _skip(state: Record, after: int, through: int, cleared: int) -> None:
    """The windows on either side of an outage overlap it, and lack some of their clicks too."""
    state.outage_from, state.outage_through, state.cleared = after, through, cleared


@routine
def _rate(state: Record) -> float:
    return float(state.clicks / max(state.shown, 1.0))


@routine
def weight(state: Record, shown: int, clicks: int) -> float:
    """The log-likelihood ratio of these counts, if clicks come as a Poisson process."""
    return shown * _rate(state) / 2 - clicks * math.log(2)


@routine
def count_rate(state: Record, shown: int, clicks: int) -> None:
    kept = 1 - clicks / _RATE_MEMORY
    state.clicks, state.shown = kept * state.clicks + clicks, kept * state.shown + shown
    state.known += clicks
