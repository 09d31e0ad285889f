import numpy as np
import pytest
from river import optim

from freshrank.config.models import WideOptions
from freshrank.models.features.crosses import Features
from freshrank.models.linear.ftrl import N, Wide, Z
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation, Schedule
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, DISLIKE_HEAD


def new_wide(**options):
    plain = {"rows": 64, "alpha": 0.1, "beta": 1.0, "l1": 0.0, "l2": 1.0}
    return Wide(WideOptions(**plain | options), BUILT_IN, dtype=np.float64)


def features(rows):
    """Each row maps a coordinate to its value."""
    keys = np.array([key for row in rows for key in row], np.int64)
    values = np.array([value for row in rows for value in row.values()], np.float32)
    return Features(np.cumsum([0, *map(len, rows)]), keys, np.zeros(len(keys), np.int8), values)


def teach(wide, rows, clicks, operation=Operation.LEARN, offset=0.0):
    """Return the click logit before each row."""
    labels = np.zeros((len(rows), len(BUILT_IN)), np.float32)
    labels[:, CLICK_HEAD] = clicks
    schedule = Schedule(np.full(len(rows), operation, np.int8), np.arange(len(rows)), labels)
    return wide.walk(features(rows), Targets.plain(schedule), np.full_like(labels, offset))[
        :, CLICK_HEAD
    ]


def weights(wide, count, head=CLICK_HEAD):
    return wide.parts(features([{key: 1} for key in range(count)]))[:, head]


def test_three_clicks_on_one_feature_give_the_golden_weights():
    wide = new_wide()
    logits = teach(wide, [{0: 1}] * 4, [1] * 4)
    assert logits == pytest.approx([0, 0.031250, 0.058569, 0.083420], abs=5e-7)
    assert weights(wide, 1, DISLIKE_HEAD) == pytest.approx(-weights(wide, 1, CLICK_HEAD))


@pytest.mark.parametrize(("l1", "l2"), [(0.0, 1.0), (0.8, 0.0), (0.05, 0.5)])
def test_every_prediction_matches_rivers_optimiser(l1, l2):
    random = np.random.default_rng(0)
    rows = [
        {int(key): random.integers(1, 9) / 4 for key in random.choice(30, 5, replace=False)}
        for _ in range(1000)
    ]
    clicks = [random.random() < (0.8 if min(row) < 3 else 0.2) for row in rows]

    river, expected = optim.FTRLProximal(alpha=0.1, beta=1.0, l1=l1, l2=l2), []
    for x, y in zip(rows, clicks, strict=True):
        # River refreshes its weights inside a step, so an empty step reads them.
        w = river.step(dict.fromkeys(x, 0.0), dict.fromkeys(x, 0.0))
        p = 1 / (1 + np.exp(-sum(w[key] * value for key, value in x.items())))
        river.step(w, {key: (p - y) * value for key, value in x.items()})
        expected.append(p)

    logits = teach(new_wide(l1=l1, l2=l2), rows, clicks)
    np.testing.assert_allclose(1 / (1 + np.exp(-logits)), expected, rtol=0, atol=1e-13)


def test_l1_leaves_the_weights_of_noise_at_exactly_zero():
    random = np.random.default_rng(0)
    clicks = random.integers(2, size=600)
    rows = [{int(click): 1, int(random.integers(2, 60)): 1} for click in clicks]
    sparse, dense = new_wide(l1=5.0), new_wide()
    for wide in (sparse, dense):
        teach(wide, rows, clicks)
    assert np.flatnonzero(weights(sparse, 60)).tolist() == [0, 1]
    assert weights(dense, 60).all()


def test_a_weight_returns_to_exactly_zero_when_the_evidence_cancels():
    wide = new_wide(l1=0.8)
    teach(wide, [{0: 1}] * 3, [1] * 3)
    assert weights(wide, 1)[0] > 0
    teach(wide, [{0: 1}] * 3, [0] * 3)
    assert weights(wide, 1)[0] == 0


def test_the_gradient_is_that_of_the_joint_logit():
    wide = new_wide()
    teach(wide, [{0: 1}], [1], offset=np.log(3))  # the deep part already says 0.75
    assert wide.tables()["wide"].values[0, CLICK_HEAD, [Z, N]] == pytest.approx([-0.25, 0.0625])


def test_a_correction_turns_the_gradient_of_a_miss_into_that_of_a_click():
    wide = new_wide(l1=10.0)  # with w at 0, z is the plain sum of the gradients
    teach(wide, [{0: 1}], [0])
    teach(wide, [{0: 1}], [1], Operation.CORRECT)
    assert wide.tables()["wide"].values[0, :, Z].tolist() == [-0.5, 0.5]


def test_capping_n_lets_an_old_feature_follow_a_change_of_taste():
    capped, uncapped = new_wide(max_n=25.0), new_wide(max_n=1e12)
    for wide in (capped, uncapped):
        teach(wide, [{0: 1}] * 20_200, [0, 1] * 10_000 + [1] * 200)
    assert weights(capped, 1)[0] > 5 * weights(uncapped, 1)[0] > 0


def test_a_head_whose_error_is_not_finite_is_left_out_alone():
    wide, labels = new_wide(), np.ones((1, len(BUILT_IN)), np.float32)
    schedule = Schedule(np.int8([Operation.LEARN]), np.arange(1), labels)
    wide.walk(features([{0: 1}]), Targets.plain(schedule), np.float32([[np.nan, 0]]))
    assert wide.tables()["wide"].values[0].tolist() == [[0, 0], [-0.5, 0.25]]
    assert wide.dropped.values[0] == 1


def test_a_feature_that_a_row_has_twice_takes_both_gradients():
    wide = new_wide()
    teach(wide, [{0: 1, 64: 1}], [1])  # the table has 64 rows
    assert wide.tables()["wide"].values[0, CLICK_HEAD].tolist() == [-1, 0.5]
