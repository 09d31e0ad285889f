"""The clock as the trainer sees it, and the examples that a partition sends."""

from contextlib import closing

import numpy as np

from freshrank.core.joining.partition import Partition
from freshrank.kernels.columns import concat
from freshrank.schema.events import IMPRESSION, Events
from freshrank.schema.examples import NO_VIEW, Examples, Step
from freshrank.schema.keys import key_of
from freshrank.state.store import Store
from tests.driver import CLICKED, UNCLICKED, small_settings


def test_on_a_quiet_stream_a_window_closes_in_wall_time_and_the_clock_stays(feed):
    feed.show("ann", "a", at=0)
    feed.show("ann", "b", at=50)
    feed.wait(9)
    assert feed.labels() == []
    feed.wait(1)
    assert feed.labels() == [("ann", "a", UNCLICKED)]
    feed.wait(60)
    assert len(feed.labels()) == 2
    assert feed.partition.progress.clock == feed.steps()[-1].at == 50_000


def test_feedback_for_a_window_closed_in_wall_time_is_a_correction(feed):
    feed.show("ann", "a", at=0)
    feed.wait(60)
    feed.click("ann", "a", at=5)
    feed.advance_to(5)
    assert (feed.labels(), feed.corrections()) == (
        [("ann", "a", UNCLICKED)],
        [("ann", "a", CLICKED)],
    )


def test_a_label_follows_its_impression_when_one_batch_brings_both_it_and_the_quiet(feed):
    feed.show("ann", "a", at=10)
    feed.wait(60)
    assert [step.kind for step in feed.steps()] == [Step.SHOWN, Step.CLOSED_EARLY]


def test_an_absurd_timestamp_closes_no_window_and_leaves_no_mark_on_its_user(feed):
    feed.show("ann", "a", "b", at=0)
    feed.click("ann", "a", at=10**9)
    feed.click("ann", "b", at=5)
    feed.advance_to(10)
    assert (feed.labels(), feed.partition.serving_features(["ann"]).as_of[0]) == ([], 5000)
    feed.advance_to(60)
    assert feed.labels() == [("ann", "a", CLICKED), ("ann", "b", CLICKED)]


def test_a_backlog_gives_the_same_examples_as_live_traffic(new_feed):
    live, backlog = new_feed(window="10s"), new_feed(window="10s")
    for feed in (live, backlog):
        for n in range(60):
            feed.show(f"user-{n % 4}", f"item-{n}", at=3 * n)
            if n >= 5:
                earlier = n - n % 6
                feed.click(f"user-{earlier % 4}", f"item-{earlier}", at=3 * n + 1)
            if feed is live:
                feed.wait(0)
        feed.drain()
    assert live.corrections()
    assert repr(backlog.steps()) == repr(live.steps())


def test_serials_are_unique_across_partitions_and_restarts(tmp_path):
    serials = []
    for number in (0, 1, 0, 1):
        with closing(Store(tmp_path / str(number))) as store:
            events = Events.of(IMPRESSION, ["ann", "bob"], ["a", "a"], 0)
            examples = Partition(store, small_settings(), number, of=2).apply(events, 0)
            serials += examples.steps["serial"].tolist()
            store.commit()
    assert len(set(serials)) == 8


def owners(examples):
    rows = examples.steps["view_row"].tolist()
    return [None if row == NO_VIEW else examples.views.facts["user"][row] for row in rows]


def test_merging_and_cutting_examples_keeps_each_step_with_its_view_and_name(new_feed):
    parts = []
    for user, first in (("ann", 0), ("bob", 1)):
        feed = new_feed(window="1s")
        feed.show(user, f"{user}-1", at=first)
        feed.show(user, f"{user}-2", at=first + 2)
        feed.drain()
        parts += feed.examples
    ann, bob = key_of("ann"), key_of("bob")
    merged = Examples.merged(parts)
    assert (np.diff(merged.steps["at"]) >= 0).all()
    assert owners(merged) == [ann, None, bob, ann, None, None, bob, None]

    cut = merged.between(2, 4)
    assert (owners(cut), len(cut.views.facts)) == ([bob, ann], 2)
    assert sorted(cut.item_names.values()) == ["ann-2", "bob-1"]


def test_users_of_several_partitions_ranked_together_each_keep_their_own_exclusions(feed):
    feed.dislike("ann", "a", at=0)
    feed.dislike("bob", "b", at=0)
    feed.advance_to(1)
    excluded = concat([feed.partition.serving_features([user]) for user in ("ann", "bob")]).excluded
    assert [excluded.row(row).tolist() for row in (0, 1)] == [[key_of("a")], [key_of("b")]]


def test_a_flood_from_one_user_is_previewed_in_part_but_with_every_dislike(feed):
    feed.dislike("bot", "spam", at=0)
    for number in range(3000):
        feed.show("bot", f"item-{number}", at=1)
    feed.fetch()
    assert feed.now("bot").facts["open"] == 1000
    assert feed.excluded("bot") == {"spam"}
    feed.drain()
    assert len(feed.labels()) == 3000


def test_stored_users_come_a_page_at_a_time_with_their_newest_events(feed):
    for at, user in enumerate(["cy", "ann", "bob"]):
        feed.click(user, "a", at=at)
    feed.advance_to(10)
    assert feed.partition.stored_users("", 2) == {"ann": 1000, "bob": 2000}
    assert feed.partition.stored_users("bob\0", 2) == {"cy": 0}


def test_what_is_stored_of_users_depends_on_no_model_setting(new_feed):
    other = {"model": "ftrl", "history": 3, "max_items": 64, "wide": {"rows": 512}, "seed": 5}
    stored = []
    for feed in new_feed(), new_feed(**other):
        feed.describe("ann", country="DE")
        for n in range(30):
            feed.show("ann", f"item-{n}", f"other-{n}", at=10 * n, context={"tab": n % 2})
            (feed.click if n % 3 else feed.dislike)("ann", f"item-{n}", at=10 * n + 1)
        feed.advance_to(300)
        stored.append(dict(feed.store.committed_items(b"")))
    assert stored[0] == stored[1]
    longer = Partition(feed.store, small_settings(history=20)).serving_features(["ann"])
    assert np.count_nonzero(longer.views.history[0], axis=1).tolist() == [20, 10, 20]
