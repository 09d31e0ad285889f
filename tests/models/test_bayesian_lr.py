import math

import numpy as np
import pytest

from freshrank.models.features.counters import Counters, LoggedLayout
from freshrank.models.features.crosses import BIAS, ITEM, USER, USER_NOW, Features
from freshrank.models.linear import bayesian_lr
from freshrank.models.linear.blocks import blocks_of
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation, Schedule
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD
from freshrank.schema.keys import key_of

(BLOCK,) = blocks_of(BUILT_IN)
LAYOUT = LoggedLayout(len(BUILT_IN))


def features(rows):
    """Each row maps a group to the name of its feature."""
    rows = [{BIAS: ""} | row for row in rows]
    keys = np.array([key_of(f"{group}:{name}") for row in rows for group, name in row.items()])
    groups = np.array([group for row in rows for group in row], np.int8)
    return Features(np.cumsum([0, *map(len, rows)]), keys, groups, np.ones(len(keys), np.float32))


def teach(counters, rows, clicks, actions=(Operation.LEARN,), together=1):
    """Take each of the actions in turn on `together` rows, then go on to the next ones."""
    labels = np.zeros((len(rows), len(BUILT_IN)), np.float32)
    labels[:, CLICK_HEAD] = clicks
    row = np.arange(len(rows)).reshape(-1, 1, together).repeat(len(actions), 1).ravel()
    operation = np.resize(np.repeat(np.int8(actions), together), len(row))
    ts, logged = np.zeros(len(rows), np.int64), np.zeros((len(rows), LAYOUT.width), np.float32)
    targets = Targets.plain(Schedule(operation, row, labels[row]))
    return counters.walk(features(rows), ts, targets, logged)


def posterior(counters, row, at_s=0):
    """The click head's mean for each group, then its logit and the root of its variance."""
    logged, targets = np.zeros((1, LAYOUT.width), np.float32), Targets.plain(Schedule.predicting(1))
    counters.walk(features([row]), np.array([1000 * at_s]), targets, logged)
    return logged[0, [LAYOUT.line(line) + CLICK_HEAD for line in range(bayesian_lr.INPUT_LINES)]]


def prior_variance(counters, group):
    return 1 / counters.tables()["priors"].values[0, group, CLICK_HEAD, bayesian_lr.PRECISION]


def test_one_click_moves_each_weight_as_an_extended_kalman_filter_would():
    counters = Counters(1024, BLOCK)
    teach(counters, [{USER: "ann"}], [1])
    # The priors are 1 and 1/2, and p is 1/2: each mean moves by v·(y − p) / (1 + V/4).
    after, gain = posterior(counters, {USER: "ann"}), 1 / (1 + 1.5 / 4)
    assert after[[BIAS, USER]] == pytest.approx([0.5 * gain, 0.25 * gain])
    variance = sum(v - v * v * gain / 4 for v in (1, 0.5))
    assert after[-1] == pytest.approx(math.sqrt(variance))
    assert after[-2] == pytest.approx(0.75 * gain / math.sqrt(1 + math.pi / 8 * variance))


def test_an_item_is_not_blamed_for_its_picky_audience():
    counters = Counters(1024, BLOCK)
    users = [{USER: "picky"}, {USER: "eager"}]
    teach(counters, users * 200, [0, 1] * 180 + [1, 0] * 20)
    teach(counters, [users[0] | {ITEM: "gem"}, users[1] | {ITEM: "dud"}] * 10, [0, 0, 1, 1] * 5)
    assert (
        posterior(counters, {ITEM: "gem"})[ITEM]
        > 0.5
        > -0.5
        > posterior(counters, {ITEM: "dud"})[ITEM]
    )


def test_a_mood_fades_to_its_prior_while_a_taste_stays():
    counters, ann = Counters(1024, BLOCK), {USER: "ann", USER_NOW: "ann"}
    teach(counters, [ann] * 5, [1] * 5)
    now, soon, later = (posterior(counters, ann, at_s) for at_s in (0, 300, 30_000))
    assert soon[USER_NOW] == pytest.approx(now[USER_NOW] / math.e)
    assert later[USER] == now[USER] > 0
    assert later[-1] == pytest.approx(posterior(counters, ann | {USER_NOW: "stranger"})[-1])


def test_a_correction_turns_a_miss_into_nearly_a_click():
    on_time, late, rows = Counters(1024, BLOCK), Counters(1024, BLOCK), [{ITEM: "a"}]
    teach(on_time, rows, [1])
    teach(late, rows, [0])
    teach(late, rows, [1], [Operation.CORRECT])
    np.testing.assert_allclose(posterior(late, rows[0]), posterior(on_time, rows[0]), atol=0.05)


@pytest.mark.parametrize(
    ("telling", "noise", "least", "most"),
    [(ITEM, USER, 0, 0.25), (USER, ITEM, 0.4, 0.5)],  # items' has a floor, so new ones can rise
)
def test_priors_widen_for_a_group_that_predicts_and_narrow_for_noise(telling, noise, least, most):
    counters, random = Counters(1 << 14, BLOCK), np.random.default_rng(0)
    pairs = random.integers(300, size=(6000, 2))
    clicks = random.random(len(pairs)) < np.where(pairs[:, 0] % 2, 0.9, 0.1)
    rows = [{telling: first, noise: second} for first, second in pairs]
    teach(counters, rows, clicks, [Operation.PREDICT, Operation.LEARN])
    assert prior_variance(counters, telling) > 1  # from 0.5
    assert least < prior_variance(counters, noise) < most


def test_labels_that_arrive_together_do_not_vouch_for_each_other():
    counters = Counters(1 << 14, BLOCK)
    clicks = np.random.default_rng(0).integers(2, size=500).repeat(2)
    rows = [{ITEM: row // 2} for row in range(len(clicks))]
    teach(counters, rows, clicks, [Operation.PREDICT, Operation.LEARN], together=2)
    assert prior_variance(counters, ITEM) == prior_variance(Counters(4, BLOCK), ITEM)


def test_a_weight_that_is_not_finite_spreads_to_no_other():
    counters, steps = Counters(1024, BLOCK), [Operation.PREDICT, Operation.LEARN]
    assert teach(counters, [{ITEM: "a"}, {}], [1, 0], steps) == 0
    rows = counters.table.values
    rows["weighted_mean"][rows["seen"] == 1] = np.nan
    before = posterior(counters, {USER: "ann"})
    assert teach(counters, [{USER: "ann", ITEM: "a"}], [1], steps) == 2  # weights, and priors
    np.testing.assert_array_equal(posterior(counters, {USER: "ann"}), before)
