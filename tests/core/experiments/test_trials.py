"""Whom an impression counts for, and what begins and ends a test. The users are simulated."""

import numpy as np
import pytest

from freshrank.core.experiments.records import MAX_TESTS
from freshrank.kernels import tables
from tests.core.experiments.meter import USERS, Meter

ARMS = {"b": {"optimism": 0.1}, "c": {}}


@pytest.fixture
def meter():
    return Meter(arms=ARMS)


def clicks(test, arm="b"):
    return test.results[arm].differences["click"]


def test_a_backlog_and_late_feedback_count_for_the_arm_of_their_time(meter):
    meter.split(10, b=0.1)
    first = meter.of("b")
    meter.split(20, b=0.5)
    second = meter.of("b")
    meter.split(30, promoted="b")
    for at in (9.999, 10, 19.999, 20, 30):
        meter.show(at, 0)
    meter.show(10, 1, late=True)
    meter.show(10, -1, users=USERS[first][:7], late=True)

    totals = meter.records.totals
    assert totals["b"].impressions == 2 * first.sum() + second.sum() + len(USERS)
    assert totals["b"].impressions + totals["control"].impressions == 5 * len(USERS)
    assert totals["b"].feedback["click"] == first.sum() - 7
    assert totals["control"].feedback["click"] == (~first).sum()
    assert [
        (t.since_ms, t.until_ms, t.ended_by, t.results["b"].impressions) for t in meter.tests
    ] == [
        (20_000, 30_000, "b was promoted", second.sum()),
        (10_000, 20_000, "the share of b changed", 2 * first.sum()),
    ]
    assert [test.results["control"].rates["click"] for test in meter.tests] == [0, 0.5]


def test_a_ramp_while_the_rate_drifts_fakes_no_difference(meter):
    for at, share, rate in (1, 0.05, 0.1), (2, 0.5, 0.3):
        meter.split(at, b=share)
        for _ in range(10):
            meter.show(at, rate)
    b, control = (meter.records.totals[arm] for arm in ("b", "control"))
    assert (
        b.feedback["click"] / b.impressions > 1.5 * control.feedback["click"] / control.impressions
    )
    assert [clicks(test).verdict for test in meter.tests] == ["unclear", "unclear"]


def test_the_objective_says_which_way_is_better():
    meter = Meter(arms=ARMS, feedback={"like": {}, "skip": {}}, objective={"click": 1, "skip": -1})
    meter.split(0, b=0.5)
    more = np.where(meter.of("b"), 0.4, 0.2)
    meter.show(1, more, more, more, 0.6 - more)
    found = meter.tests[0].results["b"].differences
    assert {kind: (one.verdict, one.better) for kind, one in found.items()} == {
        "click": ("higher", True),
        "dislike": ("higher", False),
        "like": ("higher", None),
        "skip": ("lower", True),
    }
    assert found["click"].low < 1 < found["click"].high


def test_a_robot_decides_nothing(meter):
    meter.split(0, b=0.5)
    meter.show(1, 0.2)
    meter.show(1, 0, users=USERS[meter.of("b")][:1].repeat(50_000))
    result = meter.tests[0].results["b"]
    assert (result.impressions, clicks(meter.tests[0]).verdict) == (
        meter.of("b").sum() + 50_000,
        "unclear",
    )
    assert result.rates["click"] == pytest.approx(0.2, abs=0.03)


def test_an_arm_that_drops_out_leaves_the_others_test_running(meter):
    meter.split(0, b=0.3, c=0.3)
    shown = {arm: meter.of(arm).sum() for arm in ("control", "b", "c")}
    meter.show(1, 0.2)
    meter.split(5, b=0.3)
    meter.show(6, 0.2)
    running, finished = meter.tests
    assert (running.since_ms, running.until_ms) == (0, None)
    assert {arm: own.impressions for arm, own in running.results.items()} == {
        "control": 2 * shown["control"],  # without the users who came back from c
        "b": 2 * shown["b"],
    }
    assert (finished.ended_by, finished.results["c"].impressions) == (
        "c stopped taking users",
        shown["c"],
    )


def test_arms_that_leave_the_control_no_users_are_compared_with_nothing(meter):
    meter.split(0, b=0.5, c=0.5)
    meter.show(1, 1)
    meter.split(5, b=0.5)
    finished = meter.tests[1]
    assert [(own.rates["click"], own.differences) for own in finished.results.values()] == [
        (1, {})
    ] * 2
    assert finished.ended_by == "control began to take users"


def test_only_a_change_to_an_arm_with_users_restarts_its_test(meter):
    meter.split(0, b=0.5)
    meter.show(1, 0.2)
    assert meter.restarted(2, arms=ARMS | {"c": {"model": "ftrl"}}).tests == meter.tests
    for name, settings in {"b": {"arms": {"b": {}}}, "control": {"arms": ARMS, "seed": 7}}.items():
        running, finished = meter.restarted(2, **settings).tests
        assert (running.since_ms, running.results["b"].impressions) == (2000, 0)
        assert finished.ended_by == f"the settings of {name} changed"
        assert finished.results == meter.tests[0].results


def test_a_warm_start_keeps_its_log_out_of_the_live_test(meter):
    meter.split(0, b=0.5)
    meter.show(1, 0.2)
    for at in (5, 9):  # the second start is a plain restart
        assert meter.records.deploy(1000 * at) == (at == 5)
        meter = meter.restarted(at, arms=ARMS)
    meter.show(2, 0.2)  # the log's last windows close only now
    meter.show(6, 0.2)
    running, finished = meter.tests
    served, totals = meter.of("b").sum(), meter.records.totals
    assert (running.since_ms, running.results["b"].impressions) == (5000, served)
    assert (totals["b"].impressions, totals["control"].impressions) == (
        served,
        3 * len(USERS) - served,
    )
    assert finished.ended_by == "the deployment began"


def test_a_kind_that_is_added_or_stops_is_measured_only_where_it_is_known(meter):
    meter.split(0, b=0.5)
    meter.show(1, 0.2)
    later = meter.restarted(2, arms=ARMS, feedback={"like": {}})
    assert later.tests[0].results["b"].rates == meter.tests[0].results["b"].rates
    later.show(3, 0.2, 0, 1)
    later.show(4, 0.2, 0, np.nan)
    (test,) = later.tests
    assert (test.results["b"].rates["like"], later.feed.rates["like"]) == (1, 1)
    assert later.feed.history[0].rates["like"] == [None, None, 1, None]


@pytest.mark.parametrize(("count", "lost"), [(4000, 0.3), (4000, 1), (1_000_000, 0.1)])
def test_an_arm_that_lacks_users_is_not_compared(meter, count, lost):
    users = np.random.default_rng(2).integers(1 << 63, size=count)
    meter.split(0, b=0.5)
    is_lost = meter.of("b", users) & (np.arange(count) < lost * count)
    meter.show(1, 0.2, users=users[~is_lost])
    result = meter.tests[0].results["b"]
    assert (result.mismatch, result.differences["click"].verdict) == (True, "mismatch")
    assert result.users == pytest.approx(count * (1 - lost) / 2, rel=0.05)
    meter.show(1, 0.2, users=users[is_lost])
    for _ in range(3):  # users who come back more often are a result, and no mismatch
        meter.show(1, 0.2, users=users[:4000][meter.of("b", users[:4000])])
    assert not meter.tests[0].results["b"].mismatch


def test_old_tests_make_room_and_deltas_carry_that(meter):
    own, shipped = meter.measuring.tables(), []
    for at in range(1, 30):
        meter.split(at, b=at / 100)
        meter.show(at, 0.2, users=USERS[100 * at :][:100])
        shipped.append(tables.snapshot(own, tables.CHANGED))
        tables.mark_shipped(own, shipped[-1])
    before = meter.tests, meter.feed
    assert [sum(r.impressions for r in t.results.values()) for t in before[0]] == [100] * MAX_TESTS
    assert len(meter.records.splits) == 16
    other = meter.restarted(30, arms=ARMS)
    tables.load(other.measuring.tables(), tables.merged(shipped), whole=True)
    assert (other.tests, other.feed) == before
