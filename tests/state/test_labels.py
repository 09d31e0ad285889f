"""How impressions and feedback become labels."""

import pytest

from freshrank.schema.events import tokens_of
from freshrank.schema.examples import Step
from freshrank.state.users.journal import MIN_JOURNAL
from tests.driver import BOTH, CLICKED, DISLIKED, UNCLICKED

HOUR = 3600


def test_an_impression_has_no_label_until_its_window_closes(feed):
    feed.show("ann", "story-1", at=0)
    feed.click("ann", "story-1", at=5)
    feed.advance_to(59.999)
    assert feed.labels() == []
    feed.advance_to(60)
    assert feed.labels() == [("ann", "story-1", CLICKED)]


@pytest.mark.parametrize("clock", [0, 2 * HOUR])  # the second is a backlog, applied in one instant
def test_a_click_in_the_second_of_a_showing_belongs_to_that_showing(feed, clock):
    feed.advance_to(clock)
    for at in (0, 1800):
        feed.show("ann", "a", at=at)
        feed.click("ann", "a", at=at)
    feed.drain()
    assert feed.labels() == [("ann", "a", CLICKED)] * 2
    assert not feed.skipped()
    assert [step.view.clicks for step in feed.steps(Step.SHOWN)] == [[], ["a"]]


@pytest.mark.parametrize("named", [False, True])
@pytest.mark.parametrize("kind", ["click", "dislike", "like"])
@pytest.mark.parametrize("messages", [["abc"], ["a", "b", "c"]])
def test_no_item_of_a_slate_sees_the_feedback_of_its_own_second(new_feed, messages, kind, named):
    feed = new_feed(feedback={"like": {}})
    for at in (0, 1800):
        for items in messages:
            feed.show("ann", *items, at=at, id=f"page-{at}")
        feed.act("ann", "b", kind, at=at, impression=f"page-{at}" if named else None)
    feed.drain()
    label = {"click": CLICKED, "dislike": DISLIKED, "like": UNCLICKED}[kind]
    assert [labels for *_, labels in feed.labels()] == [UNCLICKED, label, UNCLICKED] * 2
    shown = feed.steps(Step.SHOWN)
    liked = [step.serial for step in feed.steps(Step.JOINED, Step.JOINED_EARLY, Step.CORRECTED)]
    assert liked == ([shown[1].serial, shown[4].serial] if kind == "like" else [])
    earlier = [] if kind == "like" else ["b"]
    assert [step.view.clicks + step.view.dislikes for step in shown] == [[]] * 3 + [earlier] * 3
    assert (feed.partition.progress.joined, feed.skipped()) == (2, {})


@pytest.mark.parametrize(
    ("shown_id", "user", "item", "at", "named", "cause"),
    [
        ("i1", "ANN", "101", 1, "i1", "user_not_shown"),
        ("i1", "ann", "101.0", 1, "i1", "item_not_shown"),
        ("i1", "ann", "101", 1, "1", "other_impression"),
        (None, "ann", "101", 1, "i1", "other_impression"),
        ("i1", "ann", "101", -2 * HOUR, None, "other_time"),
        ("i1", "ann", "101", 2 * HOUR, "i2", "other_time"),
    ],
)
def test_feedback_that_never_joins_is_counted_by_its_cause(
    feed, shown_id, user, item, at, named, cause
):
    start = 10 * HOUR
    feed.show("ann", "101", "102", at=start, id=shown_id)
    feed.click("ann", "102", at=start + 1)
    feed.advance_to(start + 1)
    feed.click(user, item, at=start + at, impression=named)
    # By the time that it stops waiting, these have pushed the impression out of the journal.
    feed.show("ann", *map(str, range(MIN_JOURNAL + 2)), at=start + max(at, 1) + HOUR - 0.5)
    feed.show("ann", "last", at=start + max(at, 1) + HOUR - 0.25)
    feed.drain()
    feed.crash_and_restore()
    progress = feed.partition.progress
    assert (progress.joined, progress.unjoined) == (1, {cause: 1})
    assert feed.skipped() == {"no_impression": 1}


def test_feedback_enters_the_sequences_before_the_window_closes(feed):
    feed.show("ann", "story-1", "story-2", at=0)
    feed.click("ann", "story-1", at=5)
    feed.dislike("ann", "story-2", at=6)
    feed.advance_to(6)
    assert (feed.now("ann").clicks, feed.now("ann").dislikes) == (["story-1"], ["story-2"])


def test_each_item_of_a_slate_has_its_own_position_and_labels(feed):
    feed.show("ann", "a", "b", "c", "d", at=0)
    feed.click("ann", "b", at=1)
    feed.click("ann", "d", at=2)
    feed.dislike("ann", "c", at=3)
    feed.dislike("ann", "d", at=4)
    feed.advance_to(60)
    assert [labels for *_, labels in feed.labels()] == [UNCLICKED, CLICKED, DISLIKED, BOTH]
    assert [step.position for step in feed.steps(Step.SHOWN)] == [0, 1, 2, 3]
    assert feed.now("ann").unclicks == ["a"]


def test_the_window_includes_its_last_millisecond(feed):
    feed.show("ann", "a", "b", at=0)
    feed.click("ann", "a", at=60)
    feed.click("ann", "b", at=60.001)
    feed.advance_to(61)
    assert feed.labels() == [("ann", "a", CLICKED), ("ann", "b", UNCLICKED)]
    assert feed.corrections() == [("ann", "b", CLICKED)]


def test_at_equal_times_feedback_comes_first_then_closing_windows_then_impressions(feed):
    feed.show("ann", "a", "b", at=0)
    feed.show("ann", "c", at=60)
    feed.click("ann", "a", at=60)
    feed.advance_to(60)
    kinds = [step.kind for step in feed.steps() if step.at == 60_000]
    assert kinds == [Step.CLICKED, Step.CLOSED, Step.CLOSED, Step.SHOWN]
    assert (feed.as_shown("c").clicks, feed.as_shown("c").unclicks) == (["a"], ["b"])


def test_a_second_click_is_no_second_label_but_enters_the_sequence(feed):
    feed.show("ann", "a", at=0)
    for at in (1, 2, 100):
        feed.click("ann", "a", at=at)
    feed.advance_to(100)
    assert (feed.labels(), feed.corrections()) == ([("ann", "a", CLICKED)], [])
    assert feed.skipped() == {"already_labelled": 2}
    assert feed.now("ann").clicks == ["a", "a", "a"]


@pytest.mark.parametrize(
    ("named", "expected"), [("i1", [CLICKED, UNCLICKED]), (None, [UNCLICKED, CLICKED])]
)
def test_feedback_belongs_to_the_impression_it_names_or_else_to_the_latest(feed, named, expected):
    feed.show("ann", "a", at=0, id="i1")
    feed.show("ann", "a", at=10, id="i2")
    feed.click("ann", "a", at=20, impression=named)
    feed.advance_to(70)
    assert [labels for *_, labels in feed.labels()] == expected


def test_the_latest_impression_is_the_latest_before_the_feedback_not_the_last_to_arrive(feed):
    feed.show("ann", "a", at=0)
    feed.show("ann", "a", at=10)
    feed.advance_to(20)
    feed.click("ann", "a", at=9)
    feed.advance_to(70)
    assert [labels for *_, labels in feed.labels()] == [CLICKED, UNCLICKED]


def test_feedback_never_labels_the_impression_of_another_user_or_item(feed):
    feed.show("ann", "a", at=0, id="i1")
    feed.click("bob", "a", at=1, impression="i1")
    feed.click("ann", "b", at=1, impression="i1")
    feed.drain()
    assert feed.labels() == [("ann", "a", UNCLICKED)]
    assert feed.skipped() == {"no_impression": 2}


@pytest.mark.parametrize(
    ("named", "shown_at", "expected"),
    [
        (None, 60, CLICKED),
        (None, 60.001, UNCLICKED),
        ("i1", HOUR - 0.001, CLICKED),
        ("i1", HOUR, UNCLICKED),
    ],
)
def test_early_feedback_waits_a_window_or_the_horizon_if_named(feed, named, shown_at, expected):
    feed.click("ann", "a", at=0, impression=named)
    feed.advance_to(1)
    feed.show("ann", "a", at=shown_at, id="i1")
    feed.drain()
    assert feed.labels() == [("ann", "a", expected)]
    assert feed.skipped() == ({} if expected == CLICKED else {"no_impression": 1})


def test_feedback_finds_an_impression_that_was_delayed_on_its_way(feed):
    feed.click("ann", "a", at=5)
    feed.advance_to(600)
    feed.show("ann", "a", at=0)
    feed.advance_to(660)
    assert feed.labels() == [("ann", "a", CLICKED)]


def test_late_feedback_corrects_the_label_and_takes_back_the_unclick(feed):
    feed.show("ann", "a", "b", at=0, context={"tab": "home"})
    feed.show("ann", "c", at=1, context={"tab": "news"})
    feed.advance_to(100)
    assert feed.now("ann").unclicks == ["c", "b", "a"]
    feed.click("ann", "b", at=HOUR)
    feed.advance_to(HOUR)

    (correction,) = feed.steps(Step.CORRECTED)
    assert (correction.item, correction.position, correction.labels) == ("b", 1, CLICKED)
    assert correction.view.context == tokens_of("context", {"tab": "home"})
    assert correction.view.clicks == []
    assert correction.view.facts["outcomes"].tolist() == [0, 0]
    assert (feed.now("ann").clicks, feed.now("ann").unclicks) == (["b"], ["c", "a"])
    assert feed.now("ann").facts["outcomes"].tolist() == [0b010, 0]


def test_a_late_dislike_of_a_clicked_impression_leaves_its_twins_unclick(feed):
    feed.show("ann", "a", at=0, id="i1")
    feed.show("ann", "a", at=0, id="i2")
    feed.click("ann", "a", at=1, impression="i1")
    feed.dislike("ann", "a", at=100, impression="i1")
    feed.advance_to(100)
    assert feed.corrections() == [("ann", "a", DISLIKED)]
    assert feed.now("ann").unclicks == ["a"]


@pytest.mark.parametrize("named", ["i1", None])
def test_a_dislike_beyond_the_horizon_is_too_late_but_still_blocks_its_item(feed, named):
    feed.show("ann", "a", at=0, id="i1")
    feed.dislike("ann", "a", at=HOUR + 0.001, impression=named)
    feed.drain()
    assert (feed.labels(), feed.corrections()) == ([("ann", "a", UNCLICKED)], [])
    assert feed.skipped() == {"too_late": 1}
    assert feed.excluded("ann") == {"a"}


def test_feedback_beyond_the_horizon_is_too_late_even_if_it_arrives_first(feed):
    feed.click("ann", "a", at=2 * HOUR, impression="i1")
    feed.advance_to(2 * HOUR)
    feed.show("ann", "a", at=0, id="i1")
    feed.drain()
    assert feed.labels() == [("ann", "a", UNCLICKED)]
    assert feed.skipped() == {"too_late": 1}


def test_a_click_with_no_impression_still_reaches_the_sequence_and_the_trainer(feed):
    feed.click("ann", "a", at=0)
    feed.advance_to(HOUR - 1)
    assert [(step.kind, step.item) for step in feed.steps()] == [(Step.CLICKED, "a")]
    assert (feed.now("ann").clicks, feed.skipped()) == (["a"], {})
    feed.advance_to(HOUR)
    assert feed.skipped() == {"no_impression": 1}


def test_resends_count_once_even_across_a_restart(feed):
    for _ in range(2):
        feed.show("ann", "a", "b", at=0, id="same")
        feed.click("ann", "a", at=1, id="same")
        feed.dislike("ann", "a", at=2, id="same")
        feed.advance_to(HOUR)
        feed.crash_and_restore()
    feed.drain()
    assert feed.labels() == [("ann", "a", BOTH), ("ann", "b", UNCLICKED)]
    assert feed.skipped() == {"duplicate": 4}
    assert feed.now("ann").clicks == ["a"]


def test_one_id_may_be_shared_by_the_rows_of_a_page(feed):
    feed.show("ann", "a", at=0, id="page")
    feed.show("ann", "b", at=0, id="page")
    feed.show("ann", "a", at=0, id="page", position=5)
    feed.show("bob", "a", at=0, id="page")
    feed.drain()
    assert (len(feed.labels()), feed.skipped()) == (4, {})


def test_events_without_an_id_are_distinct(feed):
    feed.show("ann", "a", at=0)
    feed.show("ann", "a", at=0)
    feed.drain()
    assert (len(feed.labels()), feed.skipped()) == (2, {})


def test_a_resend_of_what_the_journal_has_forgotten_is_too_late_not_learned_twice(feed):
    feed.show("ann", "old", at=0, id="i0")
    for n in range(MIN_JOURNAL + 1):
        feed.show("ann", "new", at=2 * HOUR + n)
    feed.advance_to(3 * HOUR)
    feed.show("ann", "old", at=0, id="i0")
    feed.show("ann", "merely-late", at=1, id="i1")
    feed.drain()
    assert [item for _, item, _ in feed.labels() if item != "new"] == ["old", "merely-late"]
    assert feed.skipped() == {"too_late": 1}


def test_a_click_survives_a_restart(feed):
    feed.show("ann", "story-1", at=0)
    feed.advance_to(1)
    feed.crash_and_restore()
    feed.click("ann", "story-1", at=5)
    feed.advance_to(60)
    assert feed.labels() == [("ann", "story-1", CLICKED)]


def test_windows_of_users_who_never_return_close_after_a_restart(feed):
    feed.show("ann", "a", at=0)
    feed.click("bob", "b", at=0)
    feed.advance_to(1)
    feed.crash_and_restore()
    feed.advance_to(HOUR)
    assert (feed.labels(), feed.skipped()) == ([("ann", "a", UNCLICKED)], {"no_impression": 1})


def test_work_lost_in_a_crash_is_redone_and_counts_once(feed):
    feed.show("ann", "a", at=0)
    feed.advance_to(1)
    feed.click("ann", "a", at=5)
    feed.show("ann", "b", at=6)
    feed.advance_to(100, commit=False)
    feed.crash_and_restore()
    assert feed.now("ann").clicks == []
    feed.advance_to(100)
    assert feed.labels() == [("ann", "a", CLICKED), ("ann", "b", UNCLICKED)]
    assert (feed.now("ann").clicks, feed.skipped()) == (["a"], {})
