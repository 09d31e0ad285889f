"""How far the clock may go. Event times are in milliseconds, wall times in seconds."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.core.joining.merge import MAX_WAITING, Merge, Settling
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, NO_EVENTS, Events
from freshrank.schema.keys import keys_of

HORIZON, SETTLE, ABSURD = 1000, 2.0, 10**12
KINDS = (IMPRESSION, CLICK, DISLIKE)


@pytest.fixture
def merge():
    return Merge(KINDS, 0, HORIZON, SETTLE)


def fetch(merge, kind, times=(), *, now=0.0, at_end=True, first_offset=0):
    events = Events.of(kind, ["ann"] * len(times), ["a"] * len(times), times)
    events.rows["offset"] = first_offset + np.arange(len(times))
    merge.add(kind, events, at_end=at_end, now=now)


def find_nothing(merge, now, kinds=KINDS):
    for kind in kinds:
        fetch(merge, kind, now=now)


def released(merge, field="ts"):
    return merge.release().rows[field].tolist()


def test_the_clock_stops_short_of_the_source_that_is_furthest_behind(merge):
    fetch(merge, IMPRESSION, [10, 20, 30, 40], at_end=False)
    fetch(merge, CLICK, [15, 30], at_end=False)
    fetch(merge, DISLIKE, [500], at_end=False)
    assert released(merge) == [10, 15, 20]  # more clicks may share the time 30
    assert (merge.clock, merge.waiting()) == (29, 4)
    assert [merge.first_waiting_offset(kind) for kind in KINDS] == [2, 1, 0]


class LiveMerge(Merge):
    """The wall clock reads 10,000 at `now` = 0. Live events settle in 0.25 s."""

    def __init__(self, clock, horizon=HORIZON):
        self.now = 0
        super().__init__(KINDS, clock, horizon, 2.5, lambda: int(10_000 + 1000 * self.now))


def live_fetch(merge, times, now):
    merge.now = now
    fetch(merge, IMPRESSION, times, now=now)
    find_nothing(merge, now)


def test_live_events_settle_quickly_and_the_clock_follows_them_meanwhile():
    merge = LiveMerge(9500)
    live_fetch(merge, [10_000], now=0)
    assert (released(merge), merge.clock) == ([], 9750)
    live_fetch(merge, [10], now=0.125)  # a straggler cannot move the clock, and changes nothing
    find_nothing(merge, 0.375)
    assert released(merge) == [10_000, 10]
    find_nothing(merge, 1.375)
    assert merge.quiet_ms() == 1000


def test_an_old_log_settles_in_full_even_where_it_reaches_the_present():
    merge = LiveMerge(0, 10**6)
    live_fetch(merge, [100], now=0)
    live_fetch(merge, [11_000], now=1)
    find_nothing(merge, 1.9)
    assert released(merge) == []
    fetch(merge, CLICK, [150], now=1.9)
    live_fetch(merge, [14_500], now=4.5)
    assert released(merge) == [100, 150, 11_000]
    find_nothing(merge, 4.75)
    assert released(merge) == [14_500]


def test_a_live_leap_in_time_does_not_move_the_clock_before_it_has_settled():
    merge = LiveMerge(9500)
    live_fetch(merge, [ABSURD], now=0)
    assert (released(merge), merge.clock) == ([], 9500)


@pytest.mark.parametrize(("settle_s", "live_s"), [(0, 0), (0.1, 0.1), (1, 0.2), (2, 0.2), (30, 3)])
def test_live_events_wait_a_tenth_as_long_but_no_less_than_200_ms(settle_s, live_s):
    settling = Settling(settle_s, lambda: 50_000)
    settling.note(np.array([50_000]), clock=0, now=0)
    assert settling.seconds == pytest.approx(live_s)


def test_a_source_that_was_never_fetched_holds_the_clock(merge):
    fetch(merge, IMPRESSION, [10, 20])
    find_nothing(merge, 100, [IMPRESSION, CLICK])
    assert (released(merge), merge.quiet_ms()) == ([], None)


def test_a_source_at_its_end_holds_the_clock_until_a_later_fetch_still_finds_it_there(merge):
    fetch(merge, IMPRESSION, [10, 20], now=5)
    find_nothing(merge, 6.9)
    assert released(merge) == []
    fetch(merge, CLICK, [15], now=7)
    find_nothing(merge, 7, [IMPRESSION])
    assert released(merge) == []
    fetch(merge, DISLIKE, now=7)
    assert released(merge) == [10, 15, 20]
    assert merge.first_waiting_offset(IMPRESSION) is None


def test_a_source_with_a_backlog_holds_the_clock_however_long_it_takes(merge):
    fetch(merge, IMPRESSION, [10, 20, 30])
    fetch(merge, CLICK, [11, 12], at_end=False)
    find_nothing(merge, 100, [IMPRESSION, DISLIKE])
    assert released(merge) == [10, 11]


def test_an_event_behind_the_clock_applies_at_once_and_keeps_its_own_time(merge):
    merge.clock = 500
    fetch(merge, CLICK, [100])
    rows = merge.release().rows
    assert (rows["ts"].tolist(), rows["at"].tolist(), merge.clock) == ([100], [500], 500)


@pytest.mark.parametrize("at_end", [False, True])
def test_a_full_source_drains_without_being_fetched_even_if_all_its_times_are_equal(merge, at_end):
    fetch(merge, IMPRESSION, [10] * MAX_WAITING, at_end=at_end)
    assert merge.is_full(IMPRESSION)
    find_nothing(merge, SETTLE, [CLICK, DISLIKE])
    assert len(released(merge)) == MAX_WAITING
    assert not merge.is_full(IMPRESSION)


def test_quiet_counts_from_the_last_event_less_the_time_to_settle(merge):
    fetch(merge, CLICK, [10], now=1)
    find_nothing(merge, 10)
    assert merge.quiet_ms() is None
    merge.release()
    assert (merge.quiet_ms(), merge.clock) == (7000, 10)
    fetch(merge, CLICK, now=11, at_end=False)
    assert merge.quiet_ms() is None


def test_time_spent_down_is_not_quiet(merge):
    find_nothing(merge, 5000)
    assert merge.quiet_ms() == 0


def test_an_absurd_timestamp_takes_the_time_of_the_next_message(merge):
    fetch(merge, IMPRESSION, [10, ABSURD, 20, 30])
    find_nothing(merge, SETTLE)
    assert (released(merge), merge.clock) == ([10, 20, 20, 30], 30)


def test_an_absurd_timestamp_at_the_end_of_a_fetch_waits_for_the_next(merge):
    fetch(merge, IMPRESSION, [10, 20, ABSURD], at_end=False)
    find_nothing(merge, 100, [CLICK, DISLIKE])
    assert released(merge) == [10]
    fetch(merge, IMPRESSION, [30], now=100)
    find_nothing(merge, 102)
    assert (released(merge), merge.clock) == ([20, 30, 30], 30)


def test_an_absurd_last_dislike_cannot_move_the_clock_while_other_events_flow(merge):
    fetch(merge, DISLIKE, [ABSURD])
    for second in range(10):
        fetch(merge, IMPRESSION, [100 * second], now=second)
        find_nothing(merge, second, [CLICK, DISLIKE])
        merge.release()
    assert merge.clock == 700


def test_one_timestamp_from_the_distant_past_delays_nothing(merge):
    merge.clock = ABSURD
    fetch(merge, IMPRESSION, [ABSURD + 10, 0, ABSURD + 20])
    find_nothing(merge, SETTLE)
    assert released(merge, "at") == [ABSURD + 10, ABSURD + 10, ABSURD + 20]


def test_gaps_of_months_are_normal(merge):
    times = [n * 10**10 for n in range(1, 5)]
    fetch(merge, IMPRESSION, times)
    find_nothing(merge, SETTLE)
    assert (released(merge, "at"), merge.clock) == (times, times[-1])


def test_waiting_events_are_shown_in_order_and_stay_waiting(merge):
    fetch(merge, IMPRESSION, [10, 30])
    fetch(merge, CLICK, [20])
    assert merge.waiting_from(keys_of(["ann"])).rows["at"].tolist() == [10, 20, 30]
    assert (len(merge.waiting_from(keys_of(["bob"])).rows), merge.waiting()) == (0, 3)


def test_an_idle_source_at_its_end_holds_nothing_back(merge):
    fetch(merge, IMPRESSION, [10, 20])
    for is_idle, expected in ((False, []), (True, [10])):
        for kind in (CLICK, DISLIKE):
            merge.add(kind, NO_EVENTS, at_end=True, now=0, is_idle=is_idle)
        assert released(merge, "at") == expected


@given(
    gaps=st.tuples(*[st.lists(st.sampled_from([0, 0, 1, 7, 5 * HORIZON]), max_size=25)] * 3),
    fetches=st.lists(st.tuples(st.sampled_from(KINDS), st.integers(0, 6)), max_size=40),
)
def test_a_backlog_comes_out_sorted_however_its_sources_are_fetched(gaps, fetches):
    merge = Merge(KINDS, 0, HORIZON, SETTLE)
    times = {kind: np.cumsum([1, *gaps[kind]]).tolist()[1:] for kind in KINDS}
    read, out = dict.fromkeys(KINDS, 0), []
    for now, (kind, count) in enumerate(fetches + [(kind, 99) for kind in KINDS] * 3):
        start, read[kind] = read[kind], read[kind] + count
        at_end = read[kind] >= len(times[kind])
        fetch(merge, kind, times[kind][start : read[kind]], now=now, at_end=at_end)
        out += merge.release().rows[["at", "ts", "kind"]].tolist()
    assert out == sorted((ts, ts, kind) for kind in KINDS for ts in times[kind])
