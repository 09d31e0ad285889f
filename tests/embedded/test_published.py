"""`Learner.published`: who gets a list, and what it may hold."""

import polars as pl
import pytest

from freshrank.embedded import lists
from tests.simulated_log import START_MS, simulated_log

MINUTE = 60_000


@pytest.fixture
def learner(new_learner):
    """It has learned so much that no test's events outdate its lists."""
    learner = new_learner(top_k=8, explore_share=0, list_lifetime="5m")
    learner.learn(simulated_log(300))
    learner.published("nobody")
    return learner


def names(ranking):
    return [scored.item for scored in ranking.items]


def show(learner, user, minute):
    learner.impression(user, ["i0"], ts=START_MS + (10 + minute) * MINUTE)
    learner.advance()
    return learner.published(user)


def test_only_a_user_with_an_applied_event_has_a_list(learner):
    learner.user("ann", {"country": "DE"})
    assert len(learner.recommend("ann").items) == 8
    learner.impression("ann", ["i0"], ts=learner.clock)
    assert learner.published("ann") is None
    learner.advance()
    assert learner.published("ann") == learner.recommend("ann")
    assert learner.published("u1") == learner.recommend("u1")  # from the log


def test_an_impression_brings_a_list_only_after_the_last_ones_lifetime_and_a_click_always(learner):
    first = show(learner, "ann", 0)
    assert show(learner, "ann", 4) == first != learner.recommend("ann")
    second = show(learner, "ann", 6)
    assert second.as_of == learner.clock > first.as_of

    learner.click("ann", names(second)[0], ts=learner.clock + 1)
    learner.advance()
    assert names(second)[0] not in names(learner.published("ann"))


def test_a_list_is_made_at_its_event_and_not_when_the_clock_stops(learner):
    learner.impression("ann", ["i0"], ts=learner.clock)
    learner.advance(learner.clock + MINUTE)
    assert learner.published("ann").model_version < learner.status().model_version


def test_removed_items_leave_a_list_and_one_that_has_shrunk_is_made_anew(learner):
    first = show(learner, "ann", 0)
    for item in names(first)[:2]:
        learner.remove_item(item)
    assert learner.published("ann").items == first.items[2:]
    learner.remove_item(names(first)[2])
    renewed = names(learner.published("ann"))
    assert len(renewed) == 8
    assert not set(renewed) & set(names(first)[:3])


def test_an_idle_users_list_is_made_anew_once_the_model_has_learned_twice_as_much(learner):
    first = show(learner, "ann", 0)
    for minute, is_outdated in ((1, False), (2, True)):
        learner.impression("bob", range(200), ts=learner.clock)
        learner.advance(START_MS + (10 + minute) * MINUTE)
        assert (learner.published("ann") != first) == is_outdated


def test_a_later_log_replaces_its_users_lists(learner):
    top = names(learner.published("u1"))[0]
    row = {"user": "u1", "item": top, "ts": learner.clock, "click": 0, "dislike": 1}
    learner.learn(pl.DataFrame(row))
    assert top not in names(learner.published("u1"))


def test_lists_beyond_the_bounds_are_made_when_asked_for(learner, monkeypatch):
    monkeypatch.setattr(lists, "MAX_ENTRIES", 3 * 8)
    monkeypatch.setattr(lists, "MAX_LISTS_IN_A_ROUND", 4)
    top = names(show(learner, "user-9", 0))[0]
    for n in range(10):
        learner.dislike(f"user-{n}", top, ts=learner.clock)
    learner.advance()
    assert len(learner.shell.lists.kept(learner.clock)) == 3
    for n in reversed(range(10)):
        assert learner.published(f"user-{n}") == learner.recommend(f"user-{n}")
        assert top not in names(learner.published(f"user-{n}"))


def test_changing_a_returned_list_changes_nothing(learner):
    show(learner, "ann", 0).items.clear()
    assert len(learner.published("ann").items) == 8
