"""Declared kinds and undos in the trainer and its guards. The feeds are simulated."""

import copy
from itertools import pairwise

import numpy as np
import pytest

from freshrank.core.joining.merge import in_order
from freshrank.core.training import carry_over
from freshrank.core.training.progress import Learned
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.kernels import tables
from freshrank.kernels.columns import take
from freshrank.schema.events import NEVER, kind_and_key
from freshrank.schema.examples import Examples
from freshrank.schema.heads import heads_with
from freshrank.state.items.catalogue import Catalogue
from tests.delayed import live_feed, sources
from tests.driver import small_settings

MINUTE = 60_000
KINDS = {"like": {}, "watch_ms": {"value": True}}
HEADS = heads_with({"like": False, "watch_ms": True})
CLICK, _, LIKE, WATCH = range(len(HEADS))


def settings_with(feedback=KINDS, **others):
    plain = {"model": "ftrl", "learned_retrieval": False}
    return small_settings(feedback=feedback, **plain | others)


def new_trainer(feedback=KINDS, **others):
    return Trainer(settings_with(feedback, **others), Catalogue(1))


class Traffic:
    """30 impressions a second with punctual clicks, and whatever other feedback a test adds."""

    def __init__(self, folder, minutes):
        self.log, self.random = live_feed(minutes, per_s=30), np.random.default_rng(3)
        self.minutes = (self.log["ts"].to_numpy() - self.log["ts"][0]) / MINUTE
        self.liked = self.random.random(self.log.height) < 0.1
        self._sources, self._folder = list(sources(self.log)), folder

    def add(self, column, rows, delay_ms=3000, value=0, undo=False):
        events = copy.deepcopy(self._sources[0])
        own = events.rows
        own["impression"], own["id"], own["value"], own["undo"] = own["id"], 0, value, undo
        own["kind"], own["head"] = kind_and_key(HEADS[column])
        own["ts"] += np.asarray(delay_ms).astype(int)
        self._sources.append(take(events, np.flatnonzero(rows)))
        return int(np.count_nonzero(rows))

    def examples(self, feedback=KINDS, declared_from=None):
        """With `declared_from`, the worker accepts the kinds only from that minute on."""
        for events in self._sources:
            events.rows["at"] = events.rows["ts"]
        events = in_order(self._sources)
        clock = int(events.rows["at"][-1])
        with Embedded(settings_with(feedback), self._folder) as shell:
            examples = shell.join(events, clock, quiet_ms=NEVER)
        if declared_from:
            is_before = examples.steps["at"] < self.time(declared_from)
            examples.steps["declared"][is_before] = 0
            return examples._replace(
                steps=examples.steps[~is_before | (examples.steps["head"] == 0)]
            )
        return examples

    def time(self, minute):
        return self.log["ts"][0] + int(minute * MINUTE)

    def between(self, examples, start, stop):
        times = [self.time(start), self.time(stop)]
        return examples.between(*np.searchsorted(examples.steps["at"], times))

    def ratios(self, predicted, truth, start):
        """The mean prediction over the true mean, by minute."""
        minutes = self.minutes[: len(predicted)].astype(int)
        return (np.bincount(minutes, predicted) / np.bincount(minutes) / truth)[start:]


@pytest.fixture
def traffic(tmp_path):
    return lambda minutes: Traffic(tmp_path, minutes)


def finish(trainer, examples):
    predicted = trainer.learn(examples).scores.predicted
    while trainer.wait(NEVER):
        pass
    assert not len(trainer.open)
    return predicted


def measured(trainer):
    return trainer.tally.experiments, trainer.measuring.figures(trainer.tally.experiments)


def accounted(trainer):
    return trainer.tally.learned.events + sum(trainer.tally.skipped.values())


@pytest.fixture
def busy(traffic):
    """Examples with every case of feedback and of undo, and the counts that they must give."""
    feed = traffic(minutes=10)
    row, clicked = np.arange(feed.log.height), feed.log["click"].to_numpy() > 0
    delay_ms = np.where(feed.minutes > 4, 2 * MINUTE, 0) + np.where(row % 7, 3000, -500)
    likes = feed.add(LIKE, feed.liked, delay_ms)
    watches = sum(feed.add(WATCH, row % 3 == 0, 25_000 * beat, 500) for beat in range(4))
    later = delay_ms + np.where(row % 8, 5000, 4 * MINUTE)
    undos = feed.add(LIKE, feed.liked & (row % 4 == 0), later, undo=True)
    undos += feed.add(CLICK, clicked & (row % 4 == 0), later, undo=True)
    undos += feed.add(WATCH, row % 30 == 0, 80_000, undo=True)
    actions = {"like": likes, "watch_ms": watches}
    return feed, feed.examples(), Learned(feed.log.height, clicked.sum(), 0, actions, undos)


def stored(trainer):
    tally = copy.deepcopy(trainer.tally)
    return carry_over.Stored(trainer.bundle.fingerprint, tally, trainer.snapshot(), 0)


def test_counts_are_exact_and_nothing_depends_on_cuts_or_restarts(busy):
    (_, examples, expected), whole, cut, found = busy, new_trainer(), new_trainer(), []
    for span in pairwise(range(0, len(examples.steps) + 4999, 4999)):
        found.append(cut.learn(examples.between(*span)).scores.predicted)
        state, cut = stored(cut), new_trainer()
        carry_over.restore(cut, state)
    finish(cut, examples.between(0, 0))
    predicted = finish(whole, examples)
    np.testing.assert_array_equal(np.concatenate(found), predicted)
    for trainer in (whole, cut):
        assert (trainer.tally.learned, trainer.tally.skipped) == (expected, {})
    assert measured(cut) == measured(whole)
    assert predicted[-3000:, WATCH].mean() == pytest.approx(2000 * 0.9 / 3, rel=0.15)
    assert set(whole.tally.live_losses()) == {head.name for head in HEADS}


@pytest.mark.parametrize("known_before", [KINDS, {"like": {}}])
def test_a_trainer_that_comes_back_from_kafka_alone_counts_exactly_too(busy, known_before):
    (feed, examples, expected), first, second = busy, new_trainer(known_before), new_trainer()
    first.learn(feed.between(examples, -1, 8))
    assert len(first.guard)
    tables.load(second.ledger(), tables.snapshot(first.ledger()), whole=True)
    second.tally = first.tally
    for minute in range(-1, 8):
        second.reopen(feed.between(examples, minute, minute + 1))
    finish(second, feed.between(examples, 8, 99))
    assert accounted(second) == expected.events
    assert (second.tally.learned == expected) == (known_before == KINDS)


def test_a_kind_that_is_removed_is_skipped_with_a_reason_and_costs_no_other(busy):
    (feed, examples, expected), first, second = busy, new_trainer(), new_trainer({"like": {}})
    first.learn(feed.between(examples, -1, 8))
    carry_over.restore(second, stored(first))
    finish(second, feed.between(examples, 8, 99))
    tally = second.tally
    assert (tally.learned.clicks, tally.learned.actions["like"]) == (
        expected.clicks,
        expected.actions["like"],
    )
    assert set(tally.skipped) == {"unknown_kind"} and accounted(second) == expected.events
    assert "watch_ms" not in tally.calibration() | tally.live_losses()


@pytest.mark.parametrize("restarted_at", [0, 5])
def test_impressions_from_before_a_kind_was_added_teach_its_head_nothing(traffic, restarted_at):
    feed, old, trainer = traffic(minutes=8), new_trainer({}), new_trainer()
    feed.add(LIKE, feed.liked, np.where(np.arange(len(feed.liked)) % 5, 3000, 2 * MINUTE))
    examples = feed.examples(declared_from=None if restarted_at else 5)
    old.learn(feed.between(examples, -1, restarted_at))
    carry_over.restore(trainer, stored(old))
    before = trainer.learn(feed.between(examples, restarted_at, 6)).scores.predicted
    assert np.ptp(before[:, LIKE]) == 0 < np.ptp(before[:, CLICK])
    finish(trainer, feed.between(examples, 6, 99))
    assert trainer.tally.learned.actions["like"] == feed.liked[feed.minutes >= 5].sum()
    assert set(trainer.tally.skipped) == {"unknown_kind"}


def test_a_kind_that_stops_is_reported_keeps_its_head_and_holds_clicks_up_only_briefly(traffic):
    feed, trainer = traffic(minutes=32), new_trainer({"like": {}})
    sent = feed.add(LIKE, feed.liked & ((feed.minutes < 6) | (feed.minutes > 24)))
    examples = feed.examples()
    during = trainer.learn(feed.between(examples, -1, 18)).scores.predicted
    assert trainer.tally.stopped == ["like"] and "like has stopped" in trainer.stalls()[0]
    assert not len(trainer.guard) and "like" not in trainer.tally.live_losses()
    predicted = np.concatenate([during, finish(trainer, feed.between(examples, 18, 99))])
    assert feed.ratios(predicted[:, LIKE], 0.1, 3) == pytest.approx(1, abs=0.25)
    assert (trainer.tally.stopped, trainer.stalls()) == ([], [])
    assert trainer.tally.learned.impressions == feed.log.height
    assert trainer.tally.learned.actions["like"] + trainer.tally.skipped["feedback_outage"] == sent


TROUBLES = {  # by the minute of the impression: how many minutes late its like is, or NaN if lost
    "lags": lambda at: 5 * (at > 6),
    "stops, then catches up": lambda at: np.where((at > 6) & (at < 12), 12 - at, 0),
    "comes in batches": lambda at: (at > 6) * (4 - at % 4),
    "is lost for a while": lambda at: np.where((at > 6) & (at < 11), np.nan, 0),
    "lags by more than is waited for": lambda at: 15 * (at > 6),
    "catches up too late": lambda at: np.where((at > 6) & (at < 22), 22 - at, 0),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_late_or_lost_feedback_of_a_kind_does_not_mislead_its_head(traffic, trouble):
    feed, trainer = traffic(minutes=40), new_trainer({"like": {}})
    late = TROUBLES[trouble](feed.minutes)
    sent = feed.add(LIKE, feed.liked & ~np.isnan(late), 3000 + MINUTE * np.nan_to_num(late))
    predicted = finish(trainer, feed.examples())
    assert feed.ratios(predicted[:, LIKE], 0.1, 3) == pytest.approx(1, abs=0.3)
    assert accounted(trainer) == feed.log.height + feed.log["click"].sum() + sent
    assert bool(trainer.tally.skipped) == (not late.max() < 10)


def test_a_kind_that_comes_in_rare_batches_is_learned_from_the_windows_that_they_reach(traffic):
    feed, trainer = traffic(minutes=90), new_trainer({"like": {}})
    feed.add(LIKE, feed.liked, MINUTE * (15 - feed.minutes % 15))
    examples = feed.examples()
    predicted = trainer.learn(feed.between(examples, -1, 89)).scores.predicted
    ratios = feed.ratios(predicted[:, LIKE], 0.1, 0)
    assert ratios[1:].max() < 5 and ratios[50:] == pytest.approx(1, abs=0.3)
    assert len(trainer.guard) < 11.1 * 60 * 30


def test_a_kind_that_never_comes_is_reported_and_holds_nothing_up(traffic):
    feed, trainer = traffic(minutes=8), new_trainer({"like": {}})
    trainer.learn(feed.examples())
    assert trainer.tally.stopped == ["like"] and "no like has" in trainer.stalls()[0]
    assert trainer.tally.learned.impressions == feed.log.height


@pytest.mark.parametrize("model", ["ftrl", "wide-deep"])
@pytest.mark.parametrize("heartbeat_ms", [10_000, None])
def test_watch_time_that_outlasts_the_window_is_learned_whole(traffic, model, heartbeat_ms):
    feed, trainer = traffic(minutes=24), new_trainer({"watch_ms": {"value": True}}, model=model)
    watched = np.minimum(feed.random.lognormal(10.3, 1, feed.log.height), 5 * MINUTE)
    watched *= feed.random.random(feed.log.height) < 0.5
    if heartbeat_ms:
        for start in range(0, 5 * MINUTE, heartbeat_ms):
            part = np.minimum(watched - start, heartbeat_ms)
            feed.add(WATCH, part > 0, start + part, part)
    else:
        feed.add(WATCH, watched > 0, watched, watched)
    predicted = finish(trainer, feed.examples())[:, -1]
    assert predicted[-15_000:].mean() == pytest.approx(watched.mean(), rel=0.1)
    assert not trainer.tally.skipped


@pytest.mark.parametrize("delay_ms", [3000, 2 * MINUTE])
def test_one_users_huge_values_are_cut_before_any_model_sees_them(traffic, delay_ms):
    feed, trainer = traffic(minutes=10), new_trainer()
    is_bot = (feed.log["user"] == "u7").to_numpy() & (feed.minutes > 1)
    sent = feed.add(WATCH, ~is_bot, value=1000)
    for beat in range(20):
        sent += feed.add(WATCH, is_bot, delay_ms + beat, 1e25)
    predicted = finish(trainer, feed.examples())
    assert feed.ratios(predicted[:, WATCH], 1000, 3) == pytest.approx(1, abs=0.1)
    _, observed = trainer.tally.rates["watch_ms"]
    assert observed < 1000 * feed.log.height + 1024 * (1000 + feed.log.height / 50)
    assert trainer.tally.learned.actions == {"watch_ms": sent}


def test_an_erased_users_actions_are_skipped_with_their_impression(new_feed):
    feed, trainer = new_feed(feedback=KINDS), new_trainer()
    feed.show("ann", "a", at=0)
    for at, undo in enumerate([False, True, False]):
        feed.act("ann", "a", "like", at=at, undo=undo)
    feed.advance_to(5)
    finish(trainer, Examples.merged([*feed.examples, feed.partition.forget(["ann"])]))
    assert (trainer.tally.learned, trainer.tally.skipped) == (Learned(), {"forgotten": 4})


def test_the_first_value_of_a_kind_counts_in_its_calibration(new_feed):
    feed, trainer = new_feed(feedback=KINDS), new_trainer()
    feed.show("ann", "a", at=0)
    feed.act("ann", "a", "watch_ms", at=1, value=8100)
    feed.drain()
    finish(trainer, Examples.merged(feed.examples))
    assert trainer.tally.rates["watch_ms"][1] == 8100
