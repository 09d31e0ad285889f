"""Reaching `max_users` costs each batch a bounded amount of work."""

from random import Random

from freshrank.embedded.inbox import as_events
from freshrank.messages import Feedback
from freshrank.schema.events import CLICK, NO_EVENTS
from freshrank.state.users import eviction
from tests.state.test_bounds import stored_users


def test_the_idlest_are_found_a_page_at_a_time_and_one_who_returns_stays(new_feed, monkeypatch):
    monkeypatch.setattr(eviction, "_AT_ONCE", 50)
    feed, pages = new_feed(max_users=1000, window="1s", horizon="1s"), []
    users = [f"user-{n}" for n in range(1, 1000)]
    Random(0).shuffle(users)  # so that the store's order says nothing of who is idle
    users.insert(0, "user-0")  # the idlest of all, and on the first page

    def visit(names, at_ms):
        events = as_events(CLICK, [Feedback(u, "a", at_ms + n) for n, u in enumerate(names)])
        events.rows["at"] = events.rows["ts"]
        feed.apply(events, at_ms + len(names) + 2000)

    visit(users, 0)
    read = feed.store.page

    def counted(*where):
        page = read(*where)
        pages.append(len(page))
        return page

    monkeypatch.setattr(feed.store, "page", counted)
    monkeypatch.setattr(feed.store, "committed_items", None)
    visit(["newcomer"], 10_000)
    visit(users[:1], 20_000)
    for step in range(30):
        before = len(pages)
        feed.apply(NO_EVENTS, 30_000 + step)
        assert len(pages) <= before + 1
    assert (max(pages), sum(pages)) == (70, 1000)

    monkeypatch.undo()
    assert stored_users(feed) == {users[0], *users[101:], "newcomer"}
    assert feed.partition.progress.users == 901
