from freshrank.core.queue import ScoringQueue
from freshrank.events import CLICK, DISLIKE, IMPRESSION, Events


def note(queue, kind, users, now=0):
    queue.note(kind, Events.of(kind, users, ["item"] * len(users), 0), now)


def test_each_user_is_scored_once_and_dislikes_go_first():
    queue = ScoringQueue([], list_lifetime_s=300)
    note(queue, CLICK, ["ann", "bob", "ann", "cy"])
    note(queue, DISLIKE, ["cy"])
    note(queue, CLICK, ["cy"])
    assert queue.first(10) == ["cy", "ann", "bob"]


def test_an_impression_asks_for_a_list_only_if_the_user_has_no_recent_one():
    queue = ScoringQueue([], list_lifetime_s=300)
    queue.served(["ann"], now=0)
    note(queue, IMPRESSION, ["ann", "bob"], now=299)
    assert queue.first(10) == ["bob"]
    note(queue, IMPRESSION, ["ann"], now=301)
    assert queue.first(10) == ["bob", "ann"]
