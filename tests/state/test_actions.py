"""Declared kinds of feedback, and undos of any kind, as the join's rules have them."""

from collections import Counter
from itertools import permutations

import pytest

from freshrank.schema.examples import Examples, Step
from freshrank.state.users import record
from freshrank.state.users.journal import MIN_JOURNAL
from tests.driver import CLICKED, DISLIKED, UNCLICKED

KINDS = {"like": {}, "watch_ms": {"value": True}}


@pytest.fixture
def feed(new_feed):
    return new_feed(window="60s", horizon="1h", settle="2s", feedback=KINDS)


def labels(feed):
    """Those that are not 0, by the impression's number and the kind, once all is said."""
    feed.drain()
    heads, found = feed.settings.heads, Counter()
    shown = [step.serial for step in feed.steps(Step.SHOWN)]
    for serial, column, change in zip(
        *Examples.merged(feed.examples).label_changes(heads), strict=True
    ):
        found[shown.index(serial), heads[column].name] += change
    return {key: label for key, label in found.items() if label}


def test_a_like_counts_once_and_watch_time_adds_up_before_within_and_after_the_window(feed):
    feed.show("ann", "a", "b", at=10, id="i1")
    for at in (9, 10, 70, 71, 500):
        feed.act("ann", "b", "like", at=at, impression="i1")
        for _ in range(2):
            feed.act("ann", "b", "watch_ms", at=at, value=at, id=at)
    assert labels(feed) == {(1, "like"): 1, (1, "watch_ms"): 660}
    assert feed.skipped() == {"already_labelled": 4, "duplicate": 5}
    assert [step.at for step in feed.steps(Step.CORRECTED)] == [71_000, 500_000]


def test_an_impression_with_other_feedback_but_no_click_is_an_unclick(feed):
    feed.show("ann", "a", at=0)
    feed.act("ann", "a", "like", at=1)
    feed.drain()
    assert (feed.now("ann").unclicks, feed.excluded("ann")) == (["a"], set())


@pytest.mark.parametrize("undone_at", [30, 300])
@pytest.mark.parametrize("kind", ["click", "dislike", "like", "watch_ms"])
def test_an_undo_leaves_the_user_as_if_the_feedback_had_never_come(feed, kind, undone_at):
    for user in ("ann", "bob"):
        feed.show(user, "a", at=0)
    for at in (1, 2):
        feed.act("ann", "a", kind, at=at, value=500 if kind == "watch_ms" else None)
    feed.act("ann", "a", kind, at=undone_at, undo=True)
    assert labels(feed) == {}
    ann, bob = feed.now("ann"), feed.now("bob")
    assert ann[1:5] == bob[1:5] and ann.facts.tobytes()[8:] == bob.facts.tobytes()[8:]
    assert feed.excluded("ann") == set()


@pytest.mark.parametrize("is_shown", [True, False])
@pytest.mark.parametrize("order", list(permutations([(1, False), (2, True), (3, False)])))
@pytest.mark.parametrize("last", [2, 3])
def test_dislikes_and_their_undo_go_by_event_time_in_any_order(feed, order, last, is_shown):
    if is_shown:
        feed.show("ann", "a", at=0)
    for at, undo in order:
        if at <= last:
            feed.act("ann", "a", "dislike", at=at, undo=undo)
            feed.advance_to(10)
    expected = ["a"] if last == 3 else []
    assert labels(feed) == ({(0, "dislike"): 1} if expected and is_shown else {})
    assert (list(feed.excluded("ann")), feed.now("ann").dislikes) == (expected, expected)


@pytest.mark.parametrize("id", ["d1", None])
@pytest.mark.parametrize("resent_at", [10, 100_000])
def test_neither_a_resent_dislike_nor_a_resent_undo_overrules_a_later_word(feed, id, resent_at):
    def history():
        for item in "ab":
            feed.dislike("ann", item, at=1, id=id)
            feed.act("ann", item, "dislike", at=2, undo=True, id=id)

    history()
    feed.dislike("ann", "b", at=3)
    for n in range(MIN_JOURNAL + 1):
        feed.show("ann", f"other-{n}", at=resent_at)
    feed.advance_to(resent_at)
    history()
    feed.drain()
    assert (feed.excluded("ann"), feed.now("ann").dislikes) == ({"b"}, ["b"])


def test_an_undo_unblocks_for_scoring_before_it_is_applied(feed):
    feed.dislike("ann", "a", at=1)
    feed.advance_to(5)
    feed.act("ann", "a", "dislike", at=6, undo=True)
    feed.fetch()
    assert feed.merge.waiting() and feed.excluded("ann") == set()


def test_an_undo_that_names_no_impression_finds_the_one_that_has_the_feedback(feed):
    for at in (0, 100, 200):
        feed.show("ann", "a", at=at)
    for at, undo in ((1, False), (101, False), (201, True)):
        feed.act("ann", "a", "like", at=at, undo=undo)
    assert labels(feed) == {(0, "like"): 1}


def test_a_late_undo_corrects_with_a_negative_label_and_a_second_is_skipped(feed):
    feed.show("ann", "a", "b", at=0)
    feed.click("ann", "a", at=1)
    feed.dislike("ann", "b", at=1)
    for at in (100, 101):
        feed.act("ann", "a", "click", at=at, undo=True)
    feed.act("ann", "b", "dislike", at=102, undo=True)
    feed.drain()
    assert [closed for *_, closed in feed.labels()] == [CLICKED, DISLIKED]
    assert feed.corrections() == [("ann", "a", (-1, 0)), ("ann", "b", (0, -1))]
    assert feed.skipped() == {"nothing_to_undo": 1}


def test_more_heartbeats_than_the_journal_holds_stay_bounded_and_count_once(feed):
    sent = record.MAX_JOURNAL + 500
    feed.show("ann", "a", at=0)
    for n in range(sent):
        feed.act("ann", "a", "watch_ms", at=(n + 1) / 10, value=100, id=n)
    learned = record.MAX_JOURNAL  # the last of them finds the journal full
    assert labels(feed) == {(0, "watch_ms"): 100 * (learned - 1)}
    assert feed.skipped() == {"no_impression": sent - learned + 1}
    assert feed.labels() == [("ann", "a", UNCLICKED)]
    assert len(record.journal_of(feed.partition.records(["ann"]).row(0))) <= record.MAX_JOURNAL


def test_a_flood_of_undos_pushes_no_dislike_out(feed):
    feed.dislike("ann", "a", at=0)
    for n in range(record.MAX_BLOCKED + 5):
        feed.act("ann", f"item-{n}", "dislike", at=1, undo=True)
    feed.dislike("ann", "b", at=2)
    feed.drain()
    assert feed.excluded("ann") == {"a", "b"}
