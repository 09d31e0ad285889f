import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from freshrank.kernels.quality import CalibrationBin, Quality, calibration_curve, measure


def test_figures_match_hand_worked_values():
    quality = measure([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8], [7, 7, 7, 7], bins=1)
    assert quality.auc == quality.user_auc == 3.5 / 4  # three pairs won, one tied
    assert quality.log_loss == pytest.approx(-math.log(0.9 * 0.6 * 0.4 * 0.8) / 4)
    assert quality.rate == 0.5
    assert quality.mean_p == pytest.approx(0.425)
    assert quality.calibration_error == pytest.approx(0.075)


def test_user_auc_weighs_users_by_rows_and_skips_those_with_one_label():
    users = [1, 1, 1, 2, 2, 3, 3]
    labels = [1, 0, 0, 1, 0, 1, 1]
    p = [0.9, 0.2, 0.3, 0.1, 0.2, 0.5, 0.6]
    assert measure(labels, p, users).user_auc == pytest.approx((3 * 1 + 2 * 0) / 5)


@pytest.mark.parametrize("most_pairs", [12, 100_000])
@pytest.mark.parametrize("decimals", [1, 12])
def test_figures_match_scikit_learn(decimals, most_pairs, monkeypatch):
    monkeypatch.setattr("freshrank.kernels.quality._MOST_PAIRS", most_pairs)
    rng = np.random.default_rng(decimals)
    p = rng.uniform(0.06, 0.94, 600).round(decimals)
    y, users = rng.random(600) < p, rng.integers(-40, 40, 600)
    mixed = [rows for u in np.unique(users) if len(set(y[rows := users == u])) == 2]
    per_user = [roc_auc_score(y[rows], p[rows]) for rows in mixed]

    quality = measure(y, p, users)

    assert quality.auc == pytest.approx(roc_auc_score(y, p))
    assert quality.log_loss == pytest.approx(log_loss(y, p))
    assert quality.user_auc == pytest.approx(np.average(per_user, weights=np.sum(mixed, axis=1)))


def test_undefined_figures_are_none():
    assert measure([], [], []) == Quality(None, None, None, None, None, None)
    one_class = measure([1, 1], [0.5, 0.5], [0, 1])
    assert (one_class.auc, one_class.user_auc) == (None, None)
    assert one_class.log_loss == pytest.approx(math.log(2))
    assert measure([1, 0], [0.6, 0.5], [0, 1]).user_auc is None


def test_a_certain_and_wrong_prediction_has_a_finite_loss():
    assert 30 < measure([0], np.ones(1, np.float32), [0]).log_loss < 40


def test_calibration_bins_hold_equal_counts():
    labels, p = [1, 0, 1, 0], [0.875, 0.125, 0.625, 0.375]
    assert calibration_curve(labels, p, bins=2) == [
        CalibrationBin(rows=2, mean_p=0.25, rate=0.0),
        CalibrationBin(rows=2, mean_p=0.75, rate=1.0),
    ]
    assert measure(labels, p, [0] * 4, bins=2).calibration_error == 0.25
    assert len(calibration_curve(labels, p, bins=10)) == 4
    assert calibration_curve([], []) == []


def test_equal_predictions_share_a_bin():
    assert calibration_curve([0] * 10 + [1] * 10, [0.5] * 20) == [CalibrationBin(20, 0.5, 0.5)]


@pytest.mark.parametrize(
    ("labels", "p", "users", "message"),
    [
        ([1], [math.nan], [0], "between 0 and 1"),
        ([1], [1.5], [0], "between 0 and 1"),
        ([2], [0.5], [0], "0 or 1"),
        ([1, 0], [0.5], [0, 0], "one probability for each label"),
        ([1], [0.5], [0, 0], "2 users for 1 labels"),
    ],
)
def test_bad_input_is_refused(labels, p, users, message):
    with pytest.raises(ValueError, match=message):
        measure(labels, p, users)
