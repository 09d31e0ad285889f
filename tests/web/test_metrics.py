import msgspec
import pytest
from prometheus_client import generate_latest

from freshrank.core.serving.queue import ScoringQueue
from freshrank.core.training.progress import Learned, Tally
from freshrank.runtime.notice import Notice
from freshrank.schema.events import CLICK, DISLIKE
from tests.web.calls import samples


def test_a_counter_does_not_fall_at_a_rollback(make_site):
    with make_site(1) as (_, _, service):
        metrics = service.metrics
        for clicks in (100, 40, 45):
            metrics.record(msgspec.structs.replace(metrics.status, learned=Learned(0, clicks, 0)))
        found = samples(generate_latest(metrics.registry).decode())
    assert found["freshrank_learned_total.click"] == 105


def test_a_fall_in_clicks_a_stall_and_a_notice_each_move_a_gauge(make_site):
    trouble = {"click_fall": 0.4, "stalls": ["held up"], "notices": [Notice(9000, "lost")]}
    trouble |= {"stopped": ["like"]}
    names = "click_fall", "stalls", "last_notice_timestamp_seconds"
    with make_site(1) as (_, _, service):
        metrics, found = service.metrics, []
        for changes in ({}, trouble):
            metrics.record(msgspec.structs.replace(metrics.status, **changes))
            gauges = samples(generate_latest(metrics.registry).decode())
            found.append([gauges[f"freshrank_{name}"] for name in names])
    assert found == [[1, 0, 0], [0.4, 1, 9]]
    assert gauges["freshrank_feedback_stopped.like"] == 1


def test_calibration_is_predicted_over_observed_and_forgets():
    tally = Tally()
    tally.calibrate(100, [20.0, 1.0], [10, 0])
    assert tally.calibration() == {"click": 2}
    tally.calibrate(100_000, [9000.0, 50.0], [9000, 100])
    assert tally.calibration() == pytest.approx({"click": 1, "dislike": 0.5}, abs=1e-5)


def test_freshness_counts_from_the_oldest_unanswered_feedback():
    queue = ScoringQueue()
    queue.note_shown(["ann", "bob"], 0)
    for kind, sent_ms in ((CLICK, 5), (CLICK, 6), (DISLIKE, 7), (DISLIKE, 8)):
        queue.note_feedback(kind, ["ann"], [sent_ms])
    assert queue.served(["ann", "bob"]) == [5]
    assert queue.served(["ann"]) == []
