"""The feed's history and its trend. The users are simulated."""

import msgspec
import numpy as np
import pytest

from tests.core.experiments.meter import DAY, HOUR, USERS, Meter

START = 1_767_225_600  # a midnight


@pytest.fixture
def meter():
    return Meter()


def verdict(meter):
    return meter.feed.trends["click"].verdict


def test_a_young_feed_compares_its_halves(meter):
    assert (meter.feed.rates, meter.feed.history) == ({}, [])
    for second, share in (0, 0.1), (1, 0.1), (3, 0.2):
        meter.show(START + second, np.arange(4000) < 4000 * share, np.arange(4000) < 400 * share)
    feed = meter.feed
    (series,) = feed.history
    assert (series.start_ms, series.step_ms) == (1000 * START, 1000)
    assert series.impressions == [4000, 4000, 0, 4000]
    assert series.rates["click"] == [0.1, 0.1, None, 0.2]
    assert (feed.span_ms, feed.rates) == (2000, {"click": 0.2, "dislike": 0.02})
    trend = feed.trends["click"]
    assert (trend.verdict, trend.change, trend.better) == ("rising", 1, True)


def test_noise_among_users_who_differ_is_no_trend(meter):
    own, verdicts = meter.random.gamma(2, 0.05, len(USERS)), []
    for second in range(200):
        visitors = meter.random.choice(len(USERS), 20).repeat(10)
        meter.show(START + second, own[visitors], users=USERS[visitors])
        verdicts.append(verdict(meter))
    assert (verdicts[0], verdicts[-1], set(verdicts)) == (
        "too early",
        "steady",
        {"too early", "steady"},
    )


@pytest.mark.parametrize(
    ("on_time", "late"),
    [((0.2, 0.2), (0.1, 0)), ((0.2, 0.3), (0.1, 0))],
    ids=["still to come", "now waited for"],
)
def test_late_labels_are_no_trend(meter, on_time, late):
    for second in range(20):
        meter.show(START + second, on_time[second // 10])
        meter.show(START + second, late[second // 10], late=True)
    assert verdict(meter) not in ("rising", "falling")


def test_a_feed_that_has_levelled_off_still_shows_its_gain(meter):
    for second in range(50):
        meter.show(START + second, 0.15 if second < 2 else 0.2)
    gain = meter.feed.since_start["click"]
    assert (verdict(meter), gain.verdict) == ("steady", "rising")
    assert gain.low < 0.2 / 0.18 - 1 < gain.high


def test_one_robot_is_no_trend(meter):
    for second in range(4):
        meter.show(START + second, 0.2)
    meter.show(START + 3, 0, users=USERS[:1].repeat(20_000))
    assert verdict(meter) == "too early"


def test_a_collapse_is_a_fall(meter):
    meter.show(START, 0.2)
    meter.show(START + 1, 0)
    assert (verdict(meter), meter.feed.trends["click"].better) == ("falling", False)


def test_daily_and_weekly_cycles_are_no_trend_and_the_report_stays_small(meter):
    for hour in range(70 * 24):
        day, chance = hour // 24, 0.2 + 0.1 * np.sin(2 * np.pi * hour / 24)
        chance *= (1.5 if day % 7 > 4 else 1) * (1.2 if day >= 63 else 1)
        meter.show(START + hour * HOUR, chance, users=USERS[:500])
        if hour % 5 == 0 and (2 * 24 < hour < 5 * 24 or 15 <= day < 25):
            span = DAY if day < 5 else 7 * DAY
            assert (verdict(meter), meter.feed.span_ms) == ("steady", 1000 * span)
    feed = meter.feed
    assert (verdict(meter), feed.trends["click"].change) == ("rising", pytest.approx(0.2, abs=0.03))
    steps = [(series.step_ms // 1000, len(series.impressions)) for series in feed.history]
    assert steps == [(DAY, 60), (HOUR, 60), (60, 1)]
    assert feed.history[0].impressions == [24 * 500] * 60
    assert len(msgspec.msgpack.encode(feed)) < 4000
    assert meter.restarted(0).feed == feed


@pytest.mark.parametrize("old", [1, 4000], ids=["a stray time", "a log from weeks ago"])
def test_old_impressions_do_not_keep_a_new_feed_from_its_trend(meter, old):
    meter.show(START - 20 * DAY, 0.5, users=USERS[:old])
    for second in range(10):
        meter.show(START + second, 0.1 + second / 100)
    assert (verdict(meter), meter.feed.span_ms) == ("rising", 5000)
