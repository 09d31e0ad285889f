"""Served as trained: a list sees its user as an impression shown at that moment would."""

import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from random import Random

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.config import load_settings
from freshrank.embedded.inbox import as_events
from freshrank.embedded.shell import Embedded
from freshrank.messages import DAY_MS, Feedback, Impression, ItemUpdate
from freshrank.schema.events import BEGINNING, CLICK, IMPRESSION
from freshrank.schema.formats import USERS
from freshrank.schema.queries import Inspect, Rank
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.layout import Layout
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import CommittedOffsets
from tests.driver import Feed, small_settings
from tests.foreign import NOW_MS, record
from tests.state.test_views import comparable

LOG_MS = NOW_MS - 1000 * DAY_MS


@given(st.integers(0, 2**32), st.sampled_from([0.5, 1, 3, 4, 5, 30, 3 * 86_400]))
def test_the_serving_view_is_the_training_view_of_an_impression_shown_then(seed, away_s):
    """Ann's last few events are read and not yet applied, as they are when a list is made."""
    random, at, context = Random(seed), 0, None
    with (
        tempfile.TemporaryDirectory() as folder,
        closing(Feed(Path(folder), window="4s", horizon="20s", uniform_share=0.5)) as feed,
    ):
        unapplied = random.randrange(6)
        for left in reversed(range(random.randrange(1, 80))):
            at += random.choice([0, 1, 1, 2, 4, 9])
            user = "ann" if left < unapplied else random.choice(["ann", "ann", "bob", "cy"])
            items = [f"item-{random.randrange(6)}" for _ in range(random.choice([1, 3]))]
            if random.random() < 0.5:
                own = {"tab": random.choice("ab")}
                context = own if user == "ann" else context
                feed.show(user, *items, at=at, context=own)
            else:
                random.choice([feed.click, feed.click, feed.dislike])(user, items[0], at=at)
            if left >= unapplied:
                feed.advance_to(at)
        feed.fetch()

        served = feed.now("ann", at=at + away_s)
        feed.show("ann", "next", at=at + away_s, context=context)
        feed.drain()
        assert comparable(served) == comparable(feed.as_shown("next"))


def test_one_who_returns_after_three_days_is_served_so_and_explores_the_same_items(tmp_path):
    settings = small_settings(model="wide-deep", learned_retrieval=False, explore_share=0.5)
    with Embedded(settings, tmp_path) as engine:
        engine.update_items(ItemUpdate(f"item-{n}") for n in range(300))
        shown = as_events(IMPRESSION, [Impression("ann", ["item-1", "item-2"], ts=1000)])
        engine.merge_and_apply([shown, as_events(CLICK, [Feedback("ann", "item-1", 2000)])], 2000)
        engine.drain()
        question = Rank("ann", ["item-1", "item-2"])
        before, ranked_before = engine.rank(["ann"])[0], engine.answer(question)
        engine.join(as_events(CLICK, []), 2000 + 3 * DAY_MS)  # time alone passes
        after, ranked_after = engine.rank(["ann"])[0], engine.answer(question)
        state = engine.answer(Inspect("ann"))

    assert before.as_of == after.as_of == ranked_after.as_of == state.as_of == 2000
    assert [moment.age_s for moment in state.unclicks] == [1]  # before `as_of`
    assert ranked_before.model_version == ranked_after.model_version
    assert ranked_before.items[0].p_click != ranked_after.items[0].p_click
    explored = [[one.item for one in ranking.items if one.explored] for ranking in (before, after)]
    assert explored[0] == explored[1] != []


class Reader:
    """A partition's inputs, under a wall clock that the test moves."""

    def __init__(self, monkeypatch):
        self.wall_ms, self._offset, self._committed = NOW_MS, 0, CommittedOffsets(USERS.version)
        for module in ("inputs", "input_records"):
            monkeypatch.setattr(f"freshrank.streams.worker.{module}.now_ms", lambda: self.wall_ms)
        self.restart(BEGINNING)

    def restart(self, clock):
        stored = msgspec.msgpack.encode(self._committed)
        self._committed = msgspec.msgpack.decode(stored, type=CommittedOffsets)
        self._committed.applied = dict.fromkeys(range(4), self._offset)
        layout = Layout(Topics.under(""), 1, "id")
        self.inputs = Inputs(load_settings(), layout, 0, self._committed, clock)

    def read(self, ts, received_ms=None, at_end=True):
        click = {"user": "ann", "item": "a", "ts": ts}
        one = replace(record(click, stamp=received_ms or self.wall_ms), offset=self._offset)
        self.inputs.read("clicks", Slice(self._offset, self._offset + 1, [one], at_end), now=0)
        self._offset += 1

    def after(self, wall_ms):
        self.wall_ms += wall_ms
        return self.inputs.serving_ms()


@pytest.fixture
def reader(monkeypatch):
    return Reader(monkeypatch)


@pytest.mark.parametrize("ts", [NOW_MS, LOG_MS], ids=["live", "old log"])
def test_a_quiet_stream_goes_on_from_its_newest_event_also_through_a_restart(reader, ts):
    assert reader.after(0) == BEGINNING
    reader.read(ts)
    assert reader.after(0) == ts
    assert reader.after(60_000) == ts + 60_000
    reader.read(ts - 5000)
    assert reader.after(1000) == ts + 61_000
    reader.wall_ms += 3 * DAY_MS
    reader.restart(ts)
    assert reader.after(0) == ts + 61_000 + 3 * DAY_MS


def test_a_backlog_is_served_at_the_clock_and_its_end_at_the_present(reader):
    yesterday = NOW_MS - DAY_MS
    reader.restart(yesterday)
    reader.read(yesterday + 1000, yesterday + 1000, at_end=False)
    assert reader.after(0) == yesterday
    reader.wall_ms += 1000
    reader.read(yesterday + 2000, yesterday + 2000)
    assert yesterday + 2000 <= reader.after(0) == reader.wall_ms


def test_an_absurd_time_in_an_old_log_counts_only_until_the_next_event(reader):
    reader.restart(LOG_MS)
    for ts in (LOG_MS + 1000, NOW_MS, LOG_MS + 2000):
        reader.read(ts)
    assert reader.after(0) == LOG_MS + 2000


def test_questions_in_a_row_see_one_time_but_not_for_long(reader):
    reader.read(NOW_MS)
    times = [reader.after(100) for _ in range(60)]
    assert sorted(set(times)) == [NOW_MS + 100, NOW_MS + 5200]
