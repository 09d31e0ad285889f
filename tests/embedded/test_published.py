"""`Learner.published`: who gets a list, and what it may hold."""

import numpy as np
import polars as pl
import pytest

from freshrank.core.serving.scorer import Scorer
from freshrank.embedded import lists
from freshrank.errors import FreshrankError
from tests.simulated_log import START_MS, simulated_log

MINUTE = 60_000


@pytest.fixture
def learner(new_learner):
    """It has learned so much that no test's events outdate its lists."""
    learner = new_learner(top_k=8, explore_share=0)
    learner.learn(simulated_log(300))
    learner.published("nobody")
    return learner


def names(ranking):
    return [scored.item for scored in ranking.items]


def show(learner, user, minute):
    learner.impression(user, ["i0"], ts=START_MS + (10 + minute) * MINUTE)
    learner.advance()
    return learner.published(user)


def test_only_a_user_with_an_applied_event_has_a_list_of_their_own(learner):
    learner.user("ann", {"country": "DE"})
    assert len(learner.recommend("ann").items) == 8
    learner.impression("ann", ["i0"], ts=learner.clock)
    assert learner.published("ann") == learner.published("nobody")
    learner.advance()
    assert learner.published("ann") == learner.recommend("ann")
    assert learner.published("u1") == learner.recommend("u1")  # from the log


def test_the_default_list_keeps_each_surfaces_rules_and_follows_the_model(new_learner):
    rule = {"where": "item.min_age <= user.age"}
    surfaces = {"adults": rule, "open": {"where": "item.min_age = 0 OR " + rule["where"]}}
    learner = new_learner(surfaces=surfaces | {"search": {"publish": False}}, top_k=2)
    assert learner.published("ann") is None
    for item, age in {"liked": 0, "adult": 18, "newest": 0}.items():
        learner.item(item, {"min_age": age})
    assert (
        learner.published("ann").user == "" and not learner.published("ann", surface="adults").items
    )
    assert {*names(learner.published("ann", surface="open"))} == {"liked", "newest"}

    learner.user("adult", {"age": 30})
    own = learner.published("adult", surface="adults")
    assert (own.user, own.as_of, len(own.items)) == ("adult", 0, 2)
    learner.user("adult", {})
    assert learner.published("adult", surface="adults").user == ""

    for n in range(50):
        learner.impression(n, ["newest", "adult", "liked"], ts=START_MS + n)
        learner.click(n, "liked", ts=START_MS + 1000)
    learner.advance(START_MS + MINUTE)
    assert names(learner.published("ann"))[0] == "liked"
    learner.remove_item("liked")
    assert names(learner.published("ann", surface="open")) == ["newest"]
    with pytest.raises(FreshrankError, match="'search' is published; there is default, adults"):
        learner.published("ann", surface="search")


def test_a_program_that_reads_no_published_list_makes_none(new_learner, monkeypatch):
    learner = new_learner()
    monkeypatch.delattr(Scorer, "gather")
    learner.impression("ann", ["a", "b"], ts=START_MS)
    learner.click("ann", "a", ts=START_MS)
    learner.advance(START_MS + 60 * MINUTE)
    learner.save("state")
    assert learner.status().learned.impressions == 2


def test_every_impression_and_every_click_brings_a_list(learner):
    first = show(learner, "ann", 0)
    second = show(learner, "ann", 0.01)
    assert second.as_of == learner.clock > first.as_of

    learner.click("ann", names(second)[0], ts=learner.clock + 1)
    learner.advance()
    assert names(second)[0] not in names(learner.published("ann"))


@pytest.fixture
def made(learner, monkeypatch):
    """Each list from now on, as its user and the seconds since `show`'s minute 0."""
    found, rank = [], Scorer.rank

    def noting(self, users, *others):
        found.extend((user, (learner.clock - START_MS) // 1000 - 600) for user in users if user)
        return rank(self, users, *others)

    monkeypatch.setattr(Scorer, "rank", noting)
    return found


def test_an_idle_users_list_is_made_when_it_is_due_and_not_when_it_is_read(learner, made):
    show(learner, "ann", 0)
    for minute, item in (1, None), (20, None), (21, "new"), (26, "newer"), (60, None):
        if item:
            learner.item(item, {})
        learner.advance(START_MS + (10 + minute) * MINUTE)
        learner.published("ann")
    # The window is learned at 18.75 s. Nothing changes until minute 20, so the list of minute 12
    # comes late. That of minute 27 could not be read before the next replaced it.
    assert made == [("ann", 0), ("ann", 18), ("ann", 20 * 60 + 1), ("ann", 48 * 60)]


@pytest.mark.parametrize(("rate", "renewed"), [(0, []), (0.105, [9, 8, 7, 6, 5, 4])])
def test_a_short_budget_goes_to_the_most_recently_active(new_learner, rate, renewed):
    learner = new_learner(list_refresh_rate=rate, window="1h")
    learner.published("nobody")
    for n in range(10):
        learner.impression(n, ["a"], ts=START_MS + n)
    learner.advance(START_MS + 4 * MINUTE)
    learner.item("new", {})
    learner.advance(START_MS + 5 * MINUTE)
    assert [n for n in range(9, -1, -1) if "new" in names(learner.published(n))] == renewed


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
    show(learner, "ann", 0)
    learner.advance(learner.clock + MINUTE // 2)
    first = learner.published("ann")
    for minute, is_outdated in ((1, False), (2, True)):
        learner.impression("bob", range(200), ts=learner.clock)
        learner.advance(START_MS + (10 + minute) * MINUTE)
        assert (learner.published("ann") != first) == is_outdated


def test_a_later_log_replaces_its_users_lists(learner):
    top = names(learner.published("u1"))[0]
    row = {"user": "u1", "item": top, "ts": learner.clock, "click": 0, "dislike": 1}
    learner.learn(pl.DataFrame(row))
    assert top not in names(learner.published("u1"))


def test_lists_beyond_the_bounds_are_made_when_asked_for(new_learner, monkeypatch):
    monkeypatch.setattr(lists, "MAX_ENTRIES", 3 * 8)
    monkeypatch.setattr(lists, "MAX_LISTS_IN_A_ROUND", 4)
    learner = new_learner(top_k=8, explore_share=0)
    learner.learn(simulated_log(300))
    top = names(show(learner, "user-9", 0))[0]
    for n in range(10):
        learner.dislike(f"user-{n}", top, ts=learner.clock)
    learner.advance()
    assert 0 < len(learner.shell.lists.saved(learner.clock).surfaces["default"]) <= 3
    for n in reversed(range(10)):
        assert learner.published(f"user-{n}") == learner.recommend(f"user-{n}")
        assert top not in names(learner.published(f"user-{n}"))


def test_changing_a_returned_list_changes_nothing(learner):
    show(learner, "ann", 0).items.clear()
    assert len(learner.published("ann").items) == 8


@pytest.mark.parametrize("seed", range(3))
def test_no_waiting_list_breaks_a_rule_whatever_changes(new_learner, seed):
    rules = {"where": "item.level <= user.level", "max_per": {"author": 2}, "max_repeats": 2}
    surfaces = {"fresh": {"max_age": "10m", "where": "item.level < 2"}}
    learner, rng = new_learner(lists=rules, surfaces=surfaces, top_k=6), np.random.default_rng(seed)
    items, levels, shown, barred, now, entries = {}, {}, [], set(), START_MS, 0
    learner.item("first", {})  # which fails every rule
    for _ in range(120):
        user, item, level, author = map(str, rng.integers([5, 30, 3, 6]))
        learner.advance(now := now + int(rng.integers(30_000)))
        change = rng.choice(["item", "remove", "user", "page"], p=[0.5, 0.1, 0.15, 0.25])
        if change == "item":
            items[item] = {"level": int(level), "author": author, "published": now}
            learner.item(item, items[item])
        elif change == "remove":
            items.pop(item, None)
            learner.remove_item(item)
        elif change == "user":
            levels[user] = int(level)
            learner.user(user, {"level": levels[user]})
        else:
            page = names(learner.published(user))[:3] or [item]
            learner.impression(user, page, ts=now)
            (learner.click if level == "0" else learner.dislike)(user, page[0], ts=now)
            learner.advance()
            shown += [(user, one) for one in page]
            barred.add((user, page[0]))

        for user in map(str, range(6)):
            home, fresh = (
                names(learner.published(user, surface=on)) for on in ("default", "fresh")
            )
            authors, entries = [items[one]["author"] for one in home], entries + len(home + fresh)
            assert barred.isdisjoint((user, one) for one in home + fresh)
            assert all(items[one]["level"] <= levels[user] for one in home)
            assert all(shown.count((user, one)) < 2 for one in home)
            assert all(authors.count(author) <= 2 for author in authors)
            assert all(items[one]["level"] < 2 for one in fresh)
            assert all(now - items[one]["published"] <= 10 * MINUTE for one in fresh)
    assert entries > 1000


def test_a_newcomers_empty_list_fills_when_items_come_that_pass(new_learner):
    learner = new_learner(lists={"where": "item.lang = user.lang"})
    learner.advance(START_MS)
    learner.item("english", {"lang": "en"})
    learner.user("ann", {"lang": "de"})
    assert names(learner.published("ann")) == []
    for minutes, item in (2, "first"), (4, "second"):
        learner.item(item, {"lang": "de"})
        learner.advance(START_MS + minutes * MINUTE)
        assert item in names(learner.published("ann"))
    learner.item("third", {"lang": "de"})
    learner.advance(START_MS + 11 * MINUTE)
    assert "third" not in names(learner.published("ann"))  # the gaps grow, as for any idle user
