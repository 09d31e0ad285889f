"""Late, lost and fewer clicks, at a live pace and the default window. The feeds are simulated."""

from itertools import pairwise
from typing import get_args

import numpy as np
import polars as pl
import pytest

from freshrank.config.models import DeepOptions, ModelName
from freshrank.core.joining.merge import in_order
from freshrank.core.training.labels.guard import LabelGuard
from freshrank.core.training.trainer import Trainer
from freshrank.embedded.shell import Embedded
from freshrank.inputs.files import read_log
from freshrank.kernels.columns import take
from freshrank.schema.events import DISLIKE, NEVER
from freshrank.state.items.catalogue import Catalogue
from tests.delayed import learn, live_feed, sources
from tests.driver import small_settings

MINUTE = 60_000
every_model = pytest.mark.parametrize("model", get_args(ModelName))


@pytest.fixture
def new_engine(tmp_path):
    def start(**settings):
        plain = {"learned_retrieval": False, "model": "ftrl"} | settings
        plain["deep"] = DeepOptions(embedding_rows=1 << 12, counter_rows=1 << 17)
        return Embedded(small_settings(**plain), tmp_path / str(len(list(tmp_path.iterdir()))))

    return start


def minutes(log):
    return (log["ts"].to_numpy() - log["ts"][0]) / MINUTE


def promptly(log):
    """As people click: most within seconds, and a few near the window's end."""
    return np.minimum(np.random.default_rng(1).exponential(8000, log.height), 55_000).astype(int)


def calibration_by_half_minute(p_click, log, start):
    halves = (2 * minutes(log)).astype(int)
    ratios = np.bincount(halves, p_click) / np.bincount(halves) / log["click"].mean()
    return ratios[2 * start :]


def log_loss(p, log):
    return -np.log(np.where(log["click"], p, 1 - p)).mean()


def assert_all_learned(engine, log):
    tally = engine.trainer.tally
    assert (tally.learned.impressions, tally.learned.clicks) == (log.height, log["click"].sum())
    assert (tally.skipped, len(engine.trainer.open)) == ({}, 0)


def run_until(engine, log, delay_ms, minute):
    """Apply what has happened by then, and leave the rest."""
    events, clock = in_order(_stamped(log, delay_ms)), log["ts"][0] + int(minute * MINUTE)
    done, at = engine.partition.progress.clock, events.rows["at"]
    due = take(events, np.flatnonzero((at > done) & (at <= clock)))
    return engine.apply(due, clock).scores.p_click


def _stamped(log, delay_ms):
    events = sources(log, delay_ms)
    for source in events:
        source.rows["at"] = source.rows["ts"]
    return events


@every_model
def test_clicks_five_windows_late_train_as_a_longer_window_would(new_engine, model):
    log = live_feed(minutes=20, per_s=30)
    with new_engine(model=model) as late, new_engine(model=model, window="5m") as waiting:
        found, expected = learn(late, log, 5 * MINUTE), learn(waiting, log, 5 * MINUTE)
    assert_all_learned(late, log)
    assert log_loss(found, log) < log_loss(expected, log) + 0.02
    ratios = calibration_by_half_minute(found, log, 6)  # from its very first labels
    assert ratios == pytest.approx(1, abs=0.35) and ratios.mean() == pytest.approx(1, abs=0.05)


LAGS = {  # of the clicks, in minutes, by the minute of their impression
    "at once": lambda at: np.where((at > 6) & (at < 16), 5, 0),
    "slowly": lambda at: np.interp(at, [6, 11, 14, 24], [0, 5, 5, 0]),
    "stops, then catches up": lambda at: np.where((at > 6) & (at < 12), 12 - at, 0),
    "in batches": lambda at: np.where(at > 6, 4 - at % 4, 0),
    "for a few, in batches": lambda at: (at > 6) * (6 - at % 6) * (np.arange(len(at)) % 8 == 0),
    "for most clicks": lambda at: 5 * ((at > 6) & (np.arange(len(at)) % 10 < 7)),
}


@pytest.mark.parametrize("lag", LAGS)
@pytest.mark.parametrize("model", ["ftrl", "wide-deep"])
def test_a_clicks_topic_that_falls_behind_loses_nothing_and_misleads_no_model(
    new_engine, model, lag
):
    log = live_feed(minutes=26, per_s=40)
    delay_ms = promptly(log) + (MINUTE * LAGS[lag](minutes(log))).astype(int)
    with new_engine(model=model) as engine:
        p_click = learn(engine, log, delay_ms)
    assert_all_learned(engine, log)
    assert calibration_by_half_minute(p_click, log, 4) == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("share", [0.2, 0.5, 0.7])
def test_an_uploader_for_some_of_the_clicks_is_waited_for_once_it_is_a_habit(new_engine, share):
    log = live_feed(minutes=60, per_s=40)
    is_batched = np.random.default_rng(2).random(log.height) < share
    delay_ms = np.where(is_batched, (5 - minutes(log) % 5) * MINUTE, 2000).astype(int)
    with new_engine() as engine:
        p_click = run_until(engine, log, delay_ms, 60)
    assert p_click[-60_000:].mean() == pytest.approx(log["click"].mean(), rel=0.1)
    assert not engine.trainer.tally.skipped


def test_one_long_delay_that_has_been_caught_up_is_no_habit(new_engine):
    log = live_feed(minutes=60, per_s=20)
    at = minutes(log)
    with new_engine() as engine:
        run_until(
            engine, log, np.where((at > 10) & (at < 50), (50 - at) * MINUTE, 2000).astype(int), 57
        )
    assert (len(engine.trainer.guard), engine.trainer.tally.skipped) == (0, {})


@pytest.mark.parametrize(("before", "kept"), [(0.2, 0.1), (0.3, 0.02)])
def test_a_steep_and_lasting_fall_is_learned_and_is_no_outage(new_engine, before, kept):
    log = live_feed(minutes=60, per_s=30, rate=before)
    is_kept = (minutes(log) < 15) | (np.random.default_rng(2).random(log.height) < kept)
    log = log.with_columns(click=pl.col("click") * is_kept)
    with new_engine() as engine:
        p_click = run_until(engine, log, 2000, 60)
    assert p_click[-30_000:].mean() == pytest.approx(before * kept, rel=0.35)
    assert (engine.trainer.tally.skipped, engine.trainer.stalls()) == ({}, [])
    assert engine.trainer.tally.click_fall < 2 * kept


@every_model
def test_a_few_late_clicks_correct_the_model_and_keep_nothing_waiting(new_engine, model):
    log = live_feed(minutes=20, per_s=30)
    late = np.arange(log.height) % 20 == 0
    with new_engine(model=model) as engine:
        p_click = run_until(engine, log, np.where(late, 5 * MINUTE, 2000), 19)
        tally = engine.trainer.tally
        assert (len(engine.trainer.guard), tally.label_wait_ms) == (0, 0)
    assert p_click[-15_000:].mean() == pytest.approx(log["click"].mean(), rel=0.08)


def test_the_wait_follows_the_clicks_and_ends_when_they_are_punctual_again(new_engine):
    log = live_feed(minutes=50, per_s=30)
    delay_ms = np.where(minutes(log) < 12, 5 * MINUTE, 2000)
    with new_engine() as engine:
        run_until(engine, log, delay_ms, 10)
        assert 4 * MINUTE <= engine.trainer.tally.label_wait_ms < 4.4 * MINUTE
        run_until(engine, log, delay_ms, 49)
        assert (len(engine.trainer.guard), engine.trainer.tally.label_wait_ms) == (0, 0)


@every_model
@pytest.mark.parametrize(("late_minutes", "is_awaited"), [(5, True), (15, False)])
def test_late_dislikes_are_learned_and_hold_the_clicks_up_only_briefly(
    new_engine, model, late_minutes, is_awaited
):
    log = live_feed(minutes=4 * late_minutes, per_s=150 // late_minutes)
    shown, clicks = sources(log, 2000)
    _, dislikes = sources(log.with_columns(click="dislike"), late_minutes * MINUTE)
    dislikes.rows["kind"] = DISLIKE
    with new_engine(model=model) as engine:
        clock = int(dislikes.rows["ts"].max())
        p_dislike = engine.merge_and_apply([shown, clicks, dislikes], clock).scores.p_dislike
    assert p_dislike[-log.height // 4 :].mean() == pytest.approx(log["dislike"].mean(), rel=0.25)
    assert bool(engine.trainer.tally.label_wait_ms) == is_awaited


def test_an_uploader_that_sends_clicks_and_then_their_impressions_is_learned(new_engine):
    log = live_feed(minutes=20, per_s=30)
    log = log.with_columns(ts=pl.col("ts") // (2 * MINUTE) * 2 * MINUTE + 500)  # when it was sent
    with new_engine() as engine:
        run_until(engine, log, -400, 19)
        assert engine.trainer.tally.learned.impressions > 0.8 * log.height
        run_until(engine, log, -400, 30)
        engine.drain()
    assert_all_learned(engine, log)


@every_model
def test_a_click_outage_is_not_learned(new_engine, model):
    log = live_feed(minutes=24, per_s=30)
    clicked_at = minutes(log) + promptly(log) / MINUTE
    heard = log.with_columns(click=pl.col("click") * ((clicked_at < 8) | (clicked_at > 16)))
    with new_engine(model=model) as engine:
        p_click = learn(engine, heard, promptly(log))
    tally = engine.trainer.tally
    assert calibration_by_half_minute(p_click, log, 4) == pytest.approx(1, abs=0.25)
    assert 8 < (log.height - tally.learned.impressions) / (30 * 60) < 10.5  # minutes
    assert tally.learned.events + tally.skipped["click_outage"] == log.height + heard["click"].sum()
    feed = engine.trainer.measuring.figures(tally.experiments).feed
    rates = [rate for rate in feed.history[0].rates["click"] if rate is not None]
    assert (min(rates) > 0.05, feed.trends["click"].verdict) == (True, "steady")


@pytest.mark.parametrize("every_s", [5, 300])
def test_a_thin_feed_has_its_outages_and_falls_noticed_too(new_engine, every_s):
    log = live_feed(minutes=100, per_s=1, rate=0.3, users=300)
    row = np.arange(log.height)
    log = log.with_columns(ts=log["ts"][0] + 1000 * every_s * pl.Series(row))
    with new_engine(window="10s") as engine:
        learn(engine, log.with_columns(click=pl.col("click") * ((row < 3000) | (row > 5000))))
    assert 1850 < log.height - engine.trainer.tally.learned.impressions < 2100
    if every_s == 5:
        halved = log.with_columns(click=pl.col("click") * ((row < 3000) | (row % 2 > 0)))
        with new_engine(window="10s") as engine:
            run_until(engine, halved, 2000, 4200 * every_s / 60)
        assert engine.trainer.tally.click_fall == pytest.approx(0.5, abs=0.15)


def test_an_outage_is_named_while_it_lasts_and_is_held_for_no_longer_than_the_horizon(new_engine):
    log = live_feed(minutes=40, per_s=10)
    log = log.with_columns(click=pl.col("click") * ((minutes(log) < 8) | (minutes(log) > 35)))
    with new_engine(horizon="10m") as engine:
        trainer = engine.trainer
        run_until(engine, log, 2000, 8)
        assert not trainer.stalls()
        run_until(engine, log, 2000, 11)
        assert "clicks have stopped" in trainer.stalls()[0] and not trainer.tally.skipped
        run_until(engine, log, 2000, 34)
        assert trainer.guard.ongoing and len(trainer.open) < 11.5 * 60 * 10
        assert trainer.tally.learned.impressions < 8.5 * 60 * 10
        run_until(engine, log, 2000, 39)
        assert not trainer.stalls() and not len(trainer.guard)


def test_clicks_that_turn_up_after_an_outage_correct_nothing_that_was_skipped(new_engine):
    log = live_feed(minutes=24, per_s=30)
    at = minutes(log)
    with new_engine() as engine:
        p_click = learn(
            engine, log, np.where((at > 8) & (at < 12), (20 - at) * MINUTE, 2000).astype(int)
        )
    tally = engine.trainer.tally
    assert calibration_by_half_minute(p_click, log, 4) == pytest.approx(1, abs=0.25)
    assert tally.learned.events + tally.skipped["click_outage"] == log.height + log["click"].sum()


def test_half_the_clicks_lost_is_reported_and_makes_no_loss_look_better(new_engine):
    log = live_feed(minutes=40, per_s=100)
    is_heard = (minutes(log) < 12) | (np.arange(log.height) % 2 > 0)
    lossy = log.with_columns(click=pl.col("click") * is_heard)
    with new_engine() as engine, new_engine() as healthy:
        tally = engine.trainer.tally
        run_until(engine, lossy, 2000, 12)
        assert tally.click_fall is None and tally.live_log_loss()
        for minute in (16, 39):
            run_until(engine, lossy, 2000, minute)
            assert tally.click_fall == pytest.approx(0.5, abs=0.12)
            assert tally.live_log_loss() is None
        run_until(healthy, log, 2000, 39)
    assert tally.relative_log_loss() > healthy.trainer.tally.relative_log_loss()
    assert not tally.skipped and not len(engine.trainer.guard)  # it is the new rate, and is learned


def test_late_clicks_are_charged_to_the_loss(new_engine):
    log = live_feed(minutes=20, per_s=30)
    with new_engine() as engine:
        p_click = learn(engine, log, np.where(np.arange(log.height) % 10 == 0, 3 * MINUTE, 2000))
    tally = engine.trainer.tally
    assert tally.summed_log_loss / log.height == pytest.approx(log_loss(p_click, log), rel=0.01)


def test_one_user_who_never_clicks_holds_nothing_up(new_engine):
    log = live_feed(minutes=20, per_s=30)
    alone = pl.Series((minutes(log) > 8) & (minutes(log) < 16))
    log = log.with_columns(
        user=pl.when(alone).then(pl.lit("grumpy")).otherwise("user"), click=pl.col("click") * ~alone
    )
    with new_engine() as engine:
        run_until(engine, log, 2000, 15)
        assert not len(engine.trainer.guard)
        run_until(engine, log, 2000, 30)
    assert_all_learned(engine, log)


@pytest.mark.parametrize("rate", [0.002, 0.1])
def test_bursts_and_rare_clicks_are_neither_an_outage_nor_a_fall(new_engine, rate):
    log = live_feed(minutes=60, per_s=40, rate=rate)
    log = log.with_columns(ts=pl.col("ts") // 40_000 * 40_000)
    with new_engine() as engine:
        for minute in range(5, 70, 5):
            run_until(engine, log, 30_000, minute)
            assert engine.trainer.tally.click_fall is None
    assert_all_learned(engine, log)


@pytest.mark.parametrize("name", ["kuairand", "movielens", "beauty"])
def test_the_guard_fires_on_no_real_log(real_logs, new_engine, name):
    log = read_log(real_logs / name / "log.csv").rows.cast({"click": pl.Int8})
    examples = _examples(new_engine(), log, 10_000)
    trainer = Trainer(small_settings(model="ftrl", learned_retrieval=False), Catalogue(1))
    for span in pairwise(range(0, len(examples.steps) + 2000, 2000)):
        trainer.learn(examples.between(*span))
        assert (trainer.tally.click_fall, trainer.tally.skipped) == (None, {})


def _examples(engine, log, delay_ms):
    with engine:
        events = in_order(_stamped(log, delay_ms))
        return engine.join(events, int(events.rows["at"][-1]), quiet_ms=NEVER)


def test_a_full_queue_leaves_out_whole_stretches_and_stays_calibrated(new_engine):
    log = live_feed(minutes=40, per_s=30)
    with new_engine() as engine:
        engine.trainer.guard = LabelGuard(MINUTE, 60 * MINUTE, capacity=3000)
        p_click = learn(engine, log, 5 * MINUTE)
    tally = engine.trainer.tally
    assert 0.35 < tally.learned.impressions / log.height < 0.5  # 3,000 of every 7,200
    assert tally.learned.events + sum(tally.skipped.values()) == log.height + log["click"].sum()
    assert tally.learned.clicks / tally.learned.impressions == pytest.approx(
        log["click"].mean(), rel=0.06
    )
    assert calibration_by_half_minute(p_click, log, 15) == pytest.approx(1, abs=0.25)


def test_holding_does_not_depend_on_how_the_steps_are_cut_or_on_a_restart(new_engine):
    log = live_feed(minutes=24, per_s=20)
    at = minutes(log)
    log = log.with_columns(click=pl.col("click") * ((at < 6) | (at > 9)))
    examples = _examples(new_engine(), log, np.where((at > 13) & (at < 18), 3 * MINUTE, 2000))
    settings = small_settings(model="ftrl", learned_retrieval=False)
    whole, cut = Trainer(settings, Catalogue(1)), Trainer(settings, Catalogue(1))
    expected, found = whole.learn(examples).scores.p_click, []
    for span in pairwise(range(0, len(examples.steps) + 997, 997)):
        found.append(cut.learn(examples.between(*span)).scores.p_click)
        snapshot, tally, cut = cut.snapshot(), cut.tally, Trainer(settings, Catalogue(1))
        cut.restore(snapshot, tally)
    assert np.array_equal(np.concatenate(found), expected)
    assert (cut.tally.learned, cut.tally.skipped) == (whole.tally.learned, whole.tally.skipped)
    assert whole.tally.skipped["click_outage"] > 3000


def test_impressions_wait_for_a_first_click_but_not_for_ever(new_engine):
    log = live_feed(minutes=5, per_s=10).with_columns(click=0)
    with new_engine() as engine:
        trainer = engine.trainer
        run_until(engine, log, 0, 7)
        assert "no click has" in trainer.stalls()[0]
        assert not trainer.wait(9 * MINUTE) and trainer.wait(11 * MINUTE)
        assert "no click has" in trainer.stalls()[0]
    assert_all_learned(engine, log)
