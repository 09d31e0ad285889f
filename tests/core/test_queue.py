import pytest

from freshrank.core.serving.queue import (
    MAX_LIVE_CLICKS,
    Cause,
    RateLimiter,
    RoundBudget,
    ScoringQueue,
    choose,
)
from freshrank.schema.events import ACTION, CLICK, DISLIKE


def waiting(queue):
    disliked, clicked, *rest = (queue.first(cause, 10) for cause in Cause if cause != Cause.STALE)
    return [disliked, clicked, [user for line in rest for user in line]]


def show(queue, users):
    queue.note_shown(users, now=0)
    queue.release_shown(now=1)


def test_each_user_waits_once_and_for_their_most_urgent_cause():
    queue = ScoringQueue()
    show(queue, ["dee", "bob", "eve"])
    queue.note_feedback(CLICK, ["ann", "bob", "ann", "cy"], [1, 2, 3, 4])
    queue.note_feedback(DISLIKE, ["cy", "eve"], [5, 6])
    queue.note_feedback(CLICK, ["cy"], [7])
    show(queue, ["ann", "cy"])
    assert waiting(queue) == [["cy", "eve"], ["ann", "bob"], ["dee"]]


def test_a_backlog_of_clicks_does_not_hold_up_a_new_one():
    queue = ScoringQueue()
    queue.note_feedback(CLICK, ["cy"], [1])
    backlog = ["ann", "bob", "cy"] * MAX_LIVE_CLICKS
    queue.note_feedback(CLICK, backlog, range(2, 2 + len(backlog)))
    queue.note_feedback(CLICK, ["dee", "bob"], [9000, 9001])
    assert waiting(queue) == [[], ["cy", "dee", "bob"], ["ann"]]
    assert queue.served(["ann", "bob", "cy", "dee"]) == [2, 3, 1, 9000]
    assert queue.is_empty


def test_every_impression_asks_for_a_list_but_one_serves_a_page_and_its_quick_click():
    queue = ScoringQueue()
    for now in 0, 10:
        queue.note_shown(["ann", "bob"], now)
        queue.note_shown(["ann", "cy"], now + 0.4)
        queue.release_shown(now + 0.4)
        assert queue.is_empty and len(queue) == 3
        queue.note_feedback(CLICK, ["bob"], [1])
        queue.release_shown(now + 0.6)
        assert waiting(queue) == [[], ["bob"], ["ann"]]
        queue.served(["ann", "bob", "cy"])
        assert not len(queue)


def test_an_event_during_its_users_round_asks_for_another_list():
    queue, users = ScoringQueue(), ["ann", "bob", "cy", "dee", "eve"]
    queue.note_feedback(CLICK, users, [1, 2, 3, 4, 5])
    queue.begin_round(users)
    queue.note_shown(["ann", "bob"], now=0)
    queue.note_feedback(DISLIKE, ["bob", "eve"], [6, 7])
    queue.note_feedback(CLICK, ["bob", "cy"], [8, 9])
    queue.drop(["eve"])
    assert queue.served(users) == [1, 2, 3, 4]
    assert waiting(queue) == [["bob"], ["cy"], ["ann"]]

    queue.begin_round(users[:3])
    assert queue.served(users[:3]) == [6, 9]
    assert not len(queue)


def test_a_round_takes_feedback_first_and_starves_nobody():
    queues = {name: ScoringQueue() for name in "ab"}
    show(queues["a"], ["s1", "s2", "s3", "s4"])
    queues["a"].note_feedback(CLICK, ["c1", "c2"], [1, 2])
    queues["b"].note_feedback(DISLIKE, ["d1"], [3])
    busy = choose(queues, most=2, filled_to=2)
    assert busy == [("b", "d1"), ("a", "c1"), ("a", "s4"), ("a", "s3")]
    roomy = [user for _, user in choose(queues, most=32, filled_to=6)]
    assert roomy == ["d1", "c1", "c2", "s4", "s3", "s2"]
    assert [user for _, user in choose(queues, 32, 0, keeps=False)] == ["d1", "c1", "c2"]
    assert [user for _, user in choose(queues, 32, 4, keeps=False)] == ["d1", "c1", "c2", "s4"]


def test_stale_lists_go_last_and_give_way_to_any_other_cause():
    queue = ScoringQueue()
    queue.note_feedback(CLICK, ["c1"], [1])
    for user in ("c1", "o1", "d1", "o2", "s1", "o3"):
        queue.note_stale(user)
    queue.note_feedback(DISLIKE, ["d1"], [2])
    show(queue, ["s1"])
    busy, roomy = ([user for _, user in choose({0: queue}, 32, filled)] for filled in (2, 32))
    assert busy == ["d1", "c1", "s1", "o1"]
    assert roomy == ["d1", "c1", "s1", "o1", "o2", "o3"]


def test_the_newest_impressions_of_every_partition_go_first_but_after_other_feedback():
    queues = {name: ScoringQueue() for name in "ab"}
    show(queues["a"], ["a1", "a2", "a3", "a4"])
    show(queues["b"], ["b1", "b2", "b3"])
    queues["b"].note_feedback(ACTION, ["liking"], [1])
    show(queues["a"], ["a1"])
    assert [user for _, user in choose(queues, 32, 5)] == ["liking", "a1", "a4", "b3", "b2"]


def test_of_those_passed_over_a_user_with_no_list_gets_one_however_busy_the_worker():
    queue = ScoringQueue()
    show(queue, ["new", "old", "short", "back"])
    assert queue.pass_over(now=1.9, most=9) == []
    queue.note_shown(["s1", "s2", "s3"], now=1)
    queue.release_shown(now=2)
    assert queue.pass_over(now=2, most=9) == ["new", "old", "short", "back"]
    queue.note_listless(["new", "s1"])
    queue.note_stale("short")
    queue.note_shown(["back"], now=2)
    queue.release_shown(now=3)
    busy, roomy = ([user for _, user in choose({0: queue}, 32, filled)] for filled in (0, 32))
    assert busy == ["back", "s3", "new", "short"]
    assert roomy == ["back", "s3", "s2", "s1", "new", "short", "old"]
    assert queue.served(roomy) == [] and not len(queue)


def test_a_full_queue_gives_up_overdue_lists_before_first_ones(monkeypatch):
    monkeypatch.setattr("freshrank.core.serving.queue.MAX_WAITING", 3)
    queue = ScoringQueue()
    show(queue, ["new", "older", "old"])
    queue.pass_over(now=9, most=9)
    queue.note_listless(["new"])
    show(queue, ["ann"])
    assert waiting(queue)[2] == ["ann", "new", "old"]


def test_a_round_is_as_long_as_its_time_allows_less_any_other_work():
    budget = RoundBudget()
    for _ in range(100):
        budget.note_round(10, 0.0095)
    assert budget.users_in(0.02) == 21
    budget.note_other_work(0.015)
    assert budget.users_in(0.02) == 5
    budget.note_round(10, 30)  # a pause
    assert budget.users_in(0.02) == 16
    for _ in range(100):
        budget.note_round(2, 0.1)
    queue = ScoringQueue()
    queue.note_shown(["ann"], 0)
    queue.release_shown(9)
    assert queue.pass_over(9, 1) == ["ann"]
    assert choose({0: queue}, 64, budget.users_in(0.02)) == [(0, "ann")]  # though it takes 50 ms


def test_a_rate_limit_builds_up_for_a_second_at_most():
    limiter = RateLimiter(per_s=200)
    assert limiter.available(now=100) == 200
    limiter.spend(200, started=100, now=100.125)
    assert [limiter.available(now) for now in (100, 100.25, 105)] == [0, 50, 200]


def test_slow_lists_get_two_thirds_of_the_time():
    limiter, now, scoring_s = RateLimiter(per_s=200), 100.0, 0.0
    while now < 200:
        lists = limiter.available(now)
        limiter.spend(lists, now, now + lists * 0.01)
        now, scoring_s = now + lists * 0.01 + 0.1, scoring_s + lists * 0.01
    assert 64 < scoring_s < 70


def test_one_fetch_cannot_pass_the_bound_but_a_dislike_can(monkeypatch):
    monkeypatch.setattr("freshrank.core.serving.queue.MAX_WAITING", 2)
    queue = ScoringQueue()
    show(queue, ["s1", "s2", "s3"])
    queue.note_feedback(CLICK, ["c1", "c2", "c3"], [1, 2, 3])
    queue.note_feedback(DISLIKE, ["d1", "d2", "d3"], [4, 5, 6])
    assert waiting(queue) == [["d1", "d2", "d3"], ["c1", "c2"], ["s3", "s2"]]


def test_the_end_of_a_line_keeps_its_order():
    queue = ScoringQueue(["ann", "bob"])
    queue.note_feedback(DISLIKE, ["cy"], [1])
    assert queue.last(Cause.DISLIKED, 2) == ["bob", "cy"]
    assert queue.last(Cause.DISLIKED, 9) == ["ann", "bob", "cy"]


@pytest.mark.parametrize(
    ("fixed_ms", "each_ms", "expected"), [(3, 0.5, 16), (6, 1, 16), (1, 0.1, 59), (0, 9, 3)]
)
def test_rounds_with_a_fixed_cost_settle_at_a_size_that_is_worth_it(fixed_ms, each_ms, expected):
    budget = RoundBudget()
    for _ in range(200):
        budget.note_other_work(0.008)
        room = budget.room(is_quiet=False)
        budget.note_round(room, (fixed_ms + room * each_ms) / 1000)
    assert room == pytest.approx(expected, abs=1)
