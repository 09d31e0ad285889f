"""Every cap holds, and reaching one loses no count."""

from freshrank.embedded.inbox import as_events
from freshrank.embedded.shell import Embedded
from freshrank.messages import MAX_SLATE, MAX_VALUES, Impression
from freshrank.schema.events import IMPRESSION, tokens_of
from freshrank.schema.examples import Step
from freshrank.state.users import record
from freshrank.state.users.cache import USER_PREFIX
from freshrank.state.users.journal import MIN_JOURNAL
from freshrank.state.users.outbox import Outbox
from tests.driver import CLICKED, UNCLICKED, small_settings


def sizes(feed, user):
    raw = feed.store.get(USER_PREFIX + user.encode())[: record.HEAD.itemsize]
    return memoryview(raw).cast("q")[-record.SECTIONS :]


def stored_users(feed):
    return {key[len(USER_PREFIX) :].decode() for key, _ in feed.store.committed_items(USER_PREFIX)}


def test_a_full_journal_closes_its_oldest_windows_early_with_their_labels(feed):
    slates = record.MAX_JOURNAL // MAX_SLATE + 2
    for n in range(slates):
        feed.show("bot", *(f"item-{n}-{k}" for k in range(MAX_SLATE)), at=n, id=n)
    feed.click("bot", "item-0-0", at=0.5)
    feed.advance_to(slates)
    assert feed.labels()[:2] == [("bot", "item-0-0", CLICKED), ("bot", "item-0-1", UNCLICKED)]
    assert sizes(feed, "bot")[record.JOURNAL] <= record.MAX_JOURNAL

    feed.drain()
    closed = [step.serial for step in feed.steps(Step.CLOSED, Step.CLOSED_EARLY)]
    assert len(closed) == len(set(closed)) == slates * MAX_SLATE
    assert feed.now("bot").facts["open"] == 0


def test_a_flood_of_dislikes_keeps_the_newest_blocked_and_counts_them_all(feed):
    items = [f"item-{n}" for n in range(record.MAX_BLOCKED + 5)]
    for n, item in enumerate(items):
        feed.dislike("bot", item, at=n / 1000)
    feed.drain()
    assert feed.excluded("bot") == set(items[5:])
    assert feed.skipped() == {"no_impression": len(items)}


def test_the_largest_contexts_push_out_old_entries_and_spoil_nothing_else(feed):
    count = record.MAX_CONTEXTS // MAX_VALUES
    contexts = [{"seen": list(range(n, n + MAX_VALUES))} for n in range(count)]
    feed.describe("ann", **contexts[0])
    feed.dislike("ann", "blocked", at=0)
    for n, context in enumerate(contexts):
        feed.show("ann", f"item-{n}", at=n / 10, context=context)
    feed.click("ann", f"item-{count - 9}", at=100)
    feed.drain()

    assert sizes(feed, "ann")[record.CONTEXTS] <= record.MAX_CONTEXTS
    assert len(feed.labels()) == count
    assert feed.steps(Step.CORRECTED)[0].view.context == tokens_of("context", contexts[-9])
    assert feed.now("ann").profile == tokens_of("user", contexts[0])
    assert feed.excluded("ann") == {"blocked", f"item-{count - 9}"}


def test_a_batch_of_nothing_but_late_clicks_has_room_for_all_its_views(feed, monkeypatch):
    """The kernel checks no bounds, so it gets spare room here, which it must leave alone."""
    with_room, outboxes = Outbox.with_room, []

    def with_spare_room(timing, steps, views, **others):
        out = with_room(timing, steps=steps + 1000, views=views + 1000, **others)
        outboxes.append((out.counts, steps, views))
        return out

    monkeypatch.setattr(Outbox, "with_room", with_spare_room)
    items = [f"item-{n}" for n in range(200)]
    feed.show("ann", *items, at=0)
    feed.advance_to(60)
    for item in items:
        feed.click("ann", item, at=61)
    feed.advance_to(61)
    assert feed.corrections() == [("ann", item, CLICKED) for item in items]
    assert max(used["views"][0] for used, *_ in outboxes) == 2 * len(items)
    for used, steps, views in outboxes:
        assert used["steps"][0] <= steps and used["views"][0] <= views


def test_a_steady_users_record_stops_growing(new_feed):
    feed = new_feed(window="1s", horizon="5s")
    for n in range(300):
        feed.show("ann", "a", "b", at=10 * n, id=n, context={"page": f"p{n}"})
        feed.click("ann", "a", at=10 * n + 1, id=n)
    feed.drain()
    clicks, _, unclicks, journal, contexts, *_ = sizes(feed, "ann")
    assert clicks == unclicks == record.MAX_SEQUENCE
    assert contexts <= journal <= MIN_JOURNAL + 3


def test_past_max_users_the_idlest_are_forgotten(new_feed):
    feed = new_feed(max_users=10)
    for n in range(30):
        feed.show(f"user-{n}", "a", at=100 * n)
        feed.advance_to(100 * n + 60)
        assert feed.partition.progress.users == len(stored_users(feed)) <= 10
    assert stored_users(feed) >= {f"user-{n}" for n in range(21, 30)}
    assert len(feed.labels()) == 30


def test_a_user_with_an_open_window_outlasts_max_users_until_it_closes(new_feed):
    feed = new_feed(max_users=10)
    for n in range(30):
        feed.show(f"user-{n}", "a", at=n)
        feed.advance_to(n)
    feed.advance_to(100)
    feed.advance_to(101)
    assert len(feed.labels()) == 30
    assert feed.partition.progress.users == len(stored_users(feed)) <= 10


def test_a_shell_that_publishes_nothing_keeps_no_names_of_evicted_items(tmp_path):
    settings = small_settings(model="ftrl", learned_retrieval=False, max_items=64)
    with Embedded(settings, tmp_path) as engine:
        for n in range(20):
            shown = Impression("ann", [f"item-{n}-{k}" for k in range(50)], ts=n)
            engine.merge_and_apply([as_events(IMPRESSION, [shown])], clock=n)
        assert len(engine.trainer.bundle.items.pop_changes()) == 64


def test_the_store_is_not_scanned_while_nearly_nobody_could_be_forgotten(new_feed, monkeypatch):
    feed, scans = new_feed(max_users=10, window="60s"), []
    read = feed.store.page
    monkeypatch.setattr(feed.store, "page", lambda *place: scans.append(place) or read(*place))
    for n in range(200):
        feed.show(f"user-{n}", "a", at=n / 4)
        feed.advance_to(n / 4)
    feed.advance_to(60)  # the first window closes
    feed.advance_to(60.1)
    assert not scans
    feed.advance_to(200)
    feed.advance_to(201)
    assert feed.partition.progress.users <= 10
