"""What the trainer counts for each arm, and how it is shown. The feeds are simulated."""

import copy
import re

import msgspec
import numpy as np
import pytest
from prometheus_client import generate_latest
from prometheus_client.parser import text_string_to_metric_families

import freshrank
from freshrank.cli.experiments import experiment_lines
from freshrank.core.training import carry_over
from freshrank.kernels import tables
from freshrank.runtime.metrics import Metrics
from freshrank.schema.assignment import buckets_of
from tests.core.test_any_feedback import (
    LIKE,
    MINUTE,
    Traffic,
    finish,
    measured,
    new_trainer,
    stored,
)
from tests.driver import small_settings

ARMS = {"b": {"share": 0.3, "warm_up": 0}, "old": {"share": 0.2, "external": True}}
T0 = 1_767_225_600_000


def started(state=None):
    trainer = new_trainer(arms=ARMS)
    if state:
        carry_over.restore(trainer, state)
    trainer.decide_split(0)
    return trainer


@pytest.fixture(scope="module")
def liked(tmp_path_factory):
    """Likes, of which a few come late or are undone late, with their examples."""
    feed = Traffic(tmp_path_factory.mktemp("feed"), minutes=10)
    row = np.arange(feed.log.height)
    feed.add(LIKE, feed.liked, np.where(row % 50, 3000, 4 * MINUTE))
    feed.add(LIKE, feed.liked & (row % 40 == 1), 4 * MINUTE, undo=True)
    return feed, feed.examples(), feed.liked & (row % 40 != 1)


def test_each_label_counts_once_for_its_arm_through_a_restart_and_a_rollback(liked):
    (feed, examples, stands), first = liked, started()
    first.learn(feed.between(examples, -1, 3))
    early = stored(first)
    first.learn(feed.between(examples, 3, 6))
    second = started(stored(first))
    carry_over.roll_back(second, early)
    finish(second, feed.between(examples, 6, 99))

    owners = second.bundle.assignment.owners()[buckets_of(feed._sources[0].rows["user"])]
    clicked, (records, figures) = feed.log["click"].to_numpy(), measured(second)
    for arm in ("control", "b", "old"):
        own, totals = owners == arm, records.totals[arm]
        assert totals.impressions == figures.tests[0].results[arm].impressions == own.sum() > 0
        found = totals.feedback["click"], totals.feedback["like"]
        assert found == (clicked[own].sum(), stands[own].sum())
    assert sum(figures.feed.history[0].impressions) == feed.log.height


def test_the_figures_come_back_from_a_version_alone(liked):
    (feed, examples, _), first, second = liked, started(), started()
    first.learn(feed.between(examples, -1, 6))
    tables.load(second.ledger(), tables.snapshot(first.ledger()), whole=True)
    second.tally = copy.deepcopy(first.tally)
    second.decide_split(feed.time(6))
    second.reopen(feed.between(examples, -1, 6))
    for trainer in (first, second):
        finish(trainer, feed.between(examples, 6, 99))
    assert measured(second) == measured(first)


@pytest.fixture(scope="module")
def statuses(tmp_path_factory):
    """While b's users click twice as much as the others, and after its promotion and a reload."""
    settings = small_settings(model="ftrl", learned_retrieval=False, arms=ARMS, window="1s")
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("saved")
    with freshrank.Learner(settings) as learner:
        for number in range(2000):
            user, ts = f"user-{number % 1000}", T0 + 30 * number
            items = [f"item-{item}" for item in random.choice(200, 5, replace=False)]
            learner.impression(user, items, ts=ts)
            for item in np.compress(
                random.random(5) < (0.4 if learner.arm(user) == "b" else 0.2), items
            ):
                learner.click(user, str(item), ts=ts + 1)
        learner.advance(T0 + 2 * MINUTE)
        running = learner.status()
        learner.shell.promote("b")
        learner.save(folder)
    with freshrank.Learner.load(folder) as loaded:
        return running, loaded.status()


def test_a_learner_reports_its_arms_and_keeps_a_finished_test(statuses):
    running, promoted = statuses
    assert [(arm.name, arm.model, arm.state, arm.share) for arm in running.arms] == [
        ("control", "ftrl", "serving", 0.5),
        ("b", "ftrl", "serving", 0.3),
        ("old", None, "external", 0.2),
    ]
    assert sum(arm.impressions for arm in running.arms) == running.learned.impressions == 10_000
    assert sum(arm.feedback["click"] for arm in running.arms) == running.learned.clicks
    assert [arm.result.differences["click"].verdict for arm in running.arms[1:]] == [
        "higher",
        "unclear",
    ]
    assert [(arm.share, arm.result) for arm in promoted.arms] == [(0, None), (1, None), (0, None)]
    assert (promoted.tests[0].results, promoted.feed) == (running.tests[0].results, running.feed)
    assert msgspec.json.decode(msgspec.json.encode(running), type=type(running)) == running


def test_status_says_it_in_words(statuses):
    running, promoted = ("\n".join(experiment_lines(status)) for status in statuses)
    assert re.search(r"click +2\d(\.\d)?%, steady: ", running)
    assert re.search(r"arm old +external, 20% of users", running)
    assert re.search(
        r"click +[\d.]+%, higher: \+[\d.]+% \(\+.* to \+.*\), which is better", running
    )
    assert "to 2026-01-01 00:02:00 UTC, when b was promoted" in promoted


def test_the_metrics_have_the_same_figures(statuses, tmp_path):
    (status, _), metrics = statuses, Metrics(tmp_path)
    metrics.record(status)
    found = {
        (sample.name.removeprefix("freshrank_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(generate_latest(metrics.registry).decode())
        for sample in family.samples
    }
    result = status.arms[1].result
    assert found["feed_rate", "click"] == status.feed.rates["click"]
    assert found["arm_rate", "b", "click"] == result.rates["click"]
    assert found["arm_difference", "b", "low", "click"] == result.differences["click"].low
    assert (found["arm_verdict", "b", "click"], found["arm_verdict", "old", "click"]) == (1, 0)
    assert found["arm_state", "old", "external"] == 1
