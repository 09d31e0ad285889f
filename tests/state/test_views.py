"""What an impression knows of its user: all that came before it, and nothing else."""

import pytest

from freshrank.kernels.columns import as_bytes
from freshrank.schema.events import tokens_of
from freshrank.schema.examples import Step


def comparable(view):
    return view._replace(facts=as_bytes(view.facts).tobytes())


def test_a_view_holds_the_past_with_its_ages_and_not_the_future(feed):
    feed.show("ann", "a", "b", "c", at=0)
    feed.click("ann", "a", at=10)
    feed.dislike("ann", "b", at=20)
    feed.show("ann", "open", at=70)
    feed.show("ann", "d", at=100)
    feed.click("ann", "open", at=101)
    feed.drain()
    view = feed.as_shown("d")
    assert (view.clicks, view.dislikes, view.unclicks) == (["a"], ["b"], ["c"])
    assert view.ages_s == [[90], [80], [100]]
    assert (view.facts["closed"], view.facts["open"], view.facts["since_shown_ms"]) == (
        3,
        1,
        30_000,
    )
    assert view.facts["outcomes"].tolist() == [0b100, 0b010]


def test_the_items_of_a_slate_do_not_see_each_other(feed):
    feed.show("ann", "a", "b", at=0)
    feed.advance_to(0)
    facts = feed.as_shown("b").facts
    assert (facts["open"], facts["since_shown_ms"]) == (0, -1)


def test_history_is_ordered_by_time_not_by_arrival(feed):
    for item, at in [("second", 20), ("third", 30), ("first", 10)]:
        feed.click("ann", item, at=at)
        feed.advance_to(30)
    assert feed.now("ann").clicks == ["third", "second", "first"]


def test_a_delayed_impression_sees_neither_later_clicks_nor_their_gaps(feed):
    for at in (0, 10, 20, 30, 500):
        feed.click("ann", f"at-{at}", at=at)
    feed.advance_to(500)
    feed.show("ann", "delayed", at=35)
    feed.advance_to(500)
    assert feed.as_shown("delayed").clicks == ["at-30", "at-20", "at-10", "at-0"]
    assert feed.as_shown("delayed").facts["variance"] == 0


def test_a_delayed_impression_does_not_become_the_users_latest(feed):
    feed.show("ann", "a", at=100)
    feed.show("ann", "delayed", at=10)
    feed.show("ann", "b", at=105)
    feed.advance_to(105)
    assert feed.as_shown("b").facts["since_shown_ms"] == 5000


@pytest.mark.parametrize("earlier_clicks", [3, 10, 100])
@pytest.mark.parametrize(("named", "early_s"), [("i1", 0), (None, 0), ("i1", 90), (None, 5)])
def test_feedback_that_outruns_its_impression_leaves_no_trace_in_its_view(
    new_feed, earlier_clicks, named, early_s
):
    views = []
    for reacts in (False, True):
        feed = new_feed(history=50)
        for n in range(earlier_clicks):
            feed.click("ann", f"old-{n}", at=10 * n + n % 3)
            feed.click("bob", f"old-{n}", at=10 * n + n % 7)
        if reacts:  # after so long a gap, this click makes ann the less uniform of the two
            feed.click("ann", "b", at=3000 - early_s, impression=named)
            feed.dislike("ann", "a", at=3000 - early_s, impression=named)
        feed.advance_to(2000)
        feed.show("ann", "a", "b", at=3000, id="i1")
        feed.advance_to(3000)
        views.append(comparable(feed.as_shown("b")))
    assert views[0] == views[1]


def test_hiding_an_impressions_own_click_spares_the_same_click_on_its_twin(feed):
    feed.show("ann", "a", at=0, id="i1")
    feed.show("ann", "a", at=5, id="i2")
    feed.click("ann", "a", at=5, impression="i1")
    feed.click("ann", "a", at=5, impression="i2")
    feed.advance_to(5)
    assert [step.view.clicks for step in feed.steps(Step.SHOWN)] == [[], ["a"]]


def test_a_slate_that_is_partly_a_resend_still_hides_its_own_feedback(feed):
    feed.show("ann", "a", at=10, id="i1")
    feed.click("ann", "c", at=9, impression="i1")
    feed.show("ann", "a", "b", "c", at=10, id="i1")
    feed.advance_to(10)
    assert feed.as_shown("c").clicks == []


def test_a_click_tells_the_trainer_the_clicks_before_it(feed):
    feed.click("ann", "a", at=0)
    feed.click("ann", "b", at=1)
    feed.advance_to(1)
    assert [step.view.clicks for step in feed.steps(Step.CLICKED)] == [[], ["a"]]


def test_the_latest_attributes_of_a_user_replace_the_earlier_ones(feed):
    feed.describe("ann", country="DE", plan="free")
    feed.describe("ann", country="FR")
    feed.crash_and_restore()
    feed.show("ann", "a", at=0)
    feed.advance_to(0)
    assert feed.as_shown("a").profile == tokens_of("user", {"country": "FR"})


def test_scoring_sees_the_latest_context_and_the_time_of_the_clock(feed):
    feed.show("ann", "a", at=0, context={"tab": "home"})
    feed.show("ann", "b", at=1, context={"tab": "news"})
    feed.click("ann", "a", at=2)
    feed.advance_to(30)
    assert feed.now("ann").context == tokens_of("context", {"tab": "news"})
    assert feed.now("ann").facts["ts"] == 30_000


def test_a_dislike_blocks_its_item_as_soon_as_it_is_read_and_still_counts_once(feed):
    feed.show("ann", "a", "b", at=0)
    feed.dislike("ann", "a", at=1)
    feed.fetch()
    assert (feed.excluded("ann"), feed.excluded("bob")) == ({"a"}, set())
    assert feed.store.uncommitted == {}
    feed.drain()
    assert (feed.now("ann").dislikes, feed.skipped()) == (["a"], {})


def test_several_users_are_presented_in_the_order_asked(feed):
    users = [f"user-{n}" for n in range(8)]
    for n, user in enumerate(users):
        feed.click(user, "a", at=n)
    feed.advance_to(10)
    assert feed.partition.serving_features(users).as_of.tolist() == list(range(0, 8000, 1000))
