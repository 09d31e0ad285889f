"""What a user has been shown, and what a candidate brings: as trained, as served, and bounded."""

from random import Random

import numpy as np
import pytest

from freshrank.embedded.inbox import as_events
from freshrank.kernels.columns import concat, take
from freshrank.messages import MAX_SLATE, MAX_VALUES, Candidate, Impression, UserUpdate
from freshrank.schema.events import IMPRESSION, PROFILE, tokens_of
from freshrank.schema.examples import Step
from freshrank.schema.keys import keys_of
from freshrank.state.users import record
from freshrank.state.users.exposure import exposure_of

NEVER_SEEN = (0, -1, -1)


def exposures(feed, kind=Step.SHOWN):
    return [step.exposure for step in feed.steps(kind)]


def test_open_windows_count_and_a_resend_does_not(feed):
    for at, id in (0, "first"), (0, "first"), (5, "second"), (12, "third"):
        feed.show("ann", "a", at=at, id=id)
    feed.click("ann", "a", at=7)
    feed.advance_to(20)
    assert exposures(feed) == [NEVER_SEEN, (1, 5, -1), (2, 7, 5)]
    assert feed.seen("ann") == {"a": (3, 8, 13)}


def test_a_slate_that_names_an_item_twice_shows_it_once(feed):
    feed.show("ann", "a", "b", "a", at=0)
    feed.show("ann", "a", "a", at=5)
    feed.advance_to(5)
    assert exposures(feed) == [NEVER_SEEN] * 3 + [(1, 5, -1)] * 2
    assert feed.seen("ann")["a"] == (2, 0, -1)


def test_an_impression_knows_nothing_of_later_events_or_of_its_own_click(feed):
    feed.show("ann", "a", at=0)
    feed.show("ann", "a", at=20)
    feed.click("ann", "a", at=21)
    feed.click("ann", "b", at=29)
    feed.advance_to(25)
    feed.show("ann", "a", at=10)
    feed.show("ann", "b", at=30)
    feed.drain()
    assert exposures(feed)[2:] == [(1, 10, -1), NEVER_SEEN]


def test_an_undone_click_gives_way_to_the_one_before(feed):
    for at in 0, 100:
        feed.show("ann", "a", at=at)
        feed.click("ann", "a", at=at + 1)
    feed.act("ann", "a", "click", undo=True, at=110)
    feed.advance_to(111)
    assert feed.seen("ann") == {"a": (2, 11, 110)}


def test_serving_gives_what_the_next_impression_is_trained_on(feed):
    random, items = Random(0), list("abcdef")
    for now in range(10, 400, 10):
        feed.fetch()  # read, and not yet applied
        served, slate = feed.seen("ann", at=now), random.sample(items, 3)
        feed.wait(0)
        feed.show("ann", *slate, at=now)
        feed.advance_to(now)
        assert exposures(feed)[-3:] == [served.get(item, NEVER_SEEN) for item in slate]
        feed.show("ann", random.choice(items), at=now + 2)
        feed.click("ann", random.choice(slate), at=now + 3)


def test_each_row_is_looked_up_in_its_own_users_items(feed):
    feed.show("ann", "a", "b", at=0)
    feed.show("bob", "b", at=3)
    feed.advance_to(10)
    parts = [feed.partition.serving_features(users) for users in (["ann", "nobody"], ["bob"])]
    seen = take(concat(parts), np.array([2, 1, 0])).seen
    found = exposure_of(seen, np.array([0, 0, 1, 2, 2]), keys_of("ababc"))
    assert found.tolist() == [NEVER_SEEN, (1, 7, -1), NEVER_SEEN, (1, 10, -1), NEVER_SEEN]
    with pytest.raises(IndexError):
        exposure_of(seen, np.array([3]), keys_of("a"))


def test_a_change_of_attributes_is_served_before_it_is_applied_even_behind_a_flood(feed):
    changed = as_events(PROFILE, [UserUpdate("ann", {"age": 12})])
    flood = as_events(IMPRESSION, [Impression("ann", range(MAX_SLATE), ts=0)] * 2)
    feed.describe("ann", age=30)
    served = feed.partition.serving_features(["ann"], concat([changed, flood]), 0)
    assert served.views.profile.row(0).tolist() == tokens_of("user", {"age": 12})


def test_an_erased_user_starts_afresh(feed):
    feed.show("ann", "a", at=0)
    feed.click("ann", "a", at=1)
    feed.advance_to(2)
    feed.partition.forget(["ann"])
    assert feed.seen("ann") == {}


def test_the_least_recently_shown_go_first_and_no_showing_pushes_out_a_click(new_feed):
    feed, pages = new_feed(window="1s", horizon="2s"), 130
    feed.click("ann", "clicked", at=0)
    for n in range(pages):
        again = [f"again-{k}" for k in range(10)]
        feed.show("ann", *again, *(f"item-{40 * n + k}" for k in range(40)), at=10 + n)
    feed.advance_to(10 + pages)
    seen = feed.seen("ann")
    assert seen.pop("clicked") == (0, -1, 10 + pages)
    assert {seen.pop(item) for item in again} == {(pages, 1, -1)}
    assert record.REMEMBERED_ITEMS <= len(seen) + 10 <= record.REMEMBERED_ITEMS + 256
    assert set(seen) >= {f"item-{n}" for n in range(40 * pages - 2000, 40 * pages)}


def test_thousands_of_clicks_are_remembered(new_feed):
    feed, count = new_feed(window="1s", horizon="2s"), record.REMEMBERED_CLICKS + 600
    for n in range(count):
        feed.click("ann", f"item-{n}", at=600 * n)
    feed.drain()
    seen = feed.seen("ann")
    assert record.REMEMBERED_CLICKS <= len(seen) < count
    assert set(seen) == {f"item-{n}" for n in range(count - len(seen), count)}


def test_past_the_bound_a_correction_loses_its_features_and_keeps_its_exposure(feed):
    def features(n):
        return {"ids": list(range(n, n + MAX_VALUES))}

    items = [f"item-{n}" for n in range(MAX_SLATE // 10)]
    feed.show("ann", *items, at=0)
    feed.show("ann", *(Candidate(item, features(n)) for n, item in enumerate(items)), at=5)
    feed.click("ann", items[0], at=100)
    feed.click("ann", items[-1], at=101)
    feed.drain()
    tokens = [tokens_of("candidate", features(n)) for n in range(len(items))]
    assert [step.features for step in feed.steps(Step.SHOWN)[len(items) :]] == tokens
    assert [step.features for step in feed.steps(Step.CORRECTED)] == [[], tokens[-1]]
    assert exposures(feed, Step.CORRECTED) == [(1, 5, -1)] * 2
