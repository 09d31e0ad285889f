import math

import numpy as np
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from freshrank.kernels.quality import CalibrationBin, Quality, calibration_curve, measure


def test_figures_match_hand_worked_values():
    quality = measure([0, 0, 1, 1], [0.1, 0.4, 0.4, 0.8], bins=1)
    assert quality.auc == 3.5 / 4  # three pairs won, one tied
    assert quality.log_loss == pytest.approx(-math.log(0.9 * 0.6 * 0.4 * 0.8) / 4)
    assert quality.rate == 0.5
    assert quality.mean_p == pytest.approx(0.425)
    assert quality.calibration_error == pytest.approx(0.075)


@pytest.mark.parametrize("decimals", [1, 12])
def test_figures_match_scikit_learn(decimals):
    rng = np.random.default_rng(decimals)
    p = rng.uniform(0.06, 0.94, 600).round(decimals)
    y = rng.random(600) < p

    quality = measure(y, p)

    assert quality.auc == pytest.approx(roc_auc_score(y, p))
    assert quality.log_loss == pytest.approx(log_loss(y, p))


def test_undefined_figures_are_none():
    assert measure([], []) == Quality(None, None, None, None, None)
    one_class = measure([1, 1], [0.5, 0.5])
    assert one_class.auc is None
    assert one_class.log_loss == pytest.approx(math.log(2))


def test_a_certain_and_wrong_prediction_has_a_finite_loss():
    assert 30 < measure([0], np.ones(1, np.float32)).log_loss < 40


def test_calibration_bins_hold_equal_counts():
    labels, p = [1, 0, 1, 0], [0.875, 0.125, 0.625, 0.375]
    assert calibration_curve(labels, p, bins=2) == [
        CalibrationBin(rows=2, mean_p=0.25, rate=0.0),
        CalibrationBin(rows=2, mean_p=0.75, rate=1.0),
    ]
    assert measure(labels, p, bins=2).calibration_error == 0.25
    assert len(calibration_curve(labels, p, bins=10)) == 4
    assert calibration_curve([], []) == []


def test_equal_predictions_share_a_bin():
    assert calibration_curve([0] * 10 + [1] * 10, [0.5] * 20) == [CalibrationBin(20, 0.5, 0.5)]


@pytest.mark.parametrize(
    ("labels", "p", "message"),
    [
        ([1], [math.nan], "between 0 and 1"),
        ([1], [1.5], "between 0 and 1"),
        ([2], [0.5], "0 or 1"),
        ([1, 0], [0.5], "one probability for each label"),
    ],
)
def test_bad_input_is_refused(labels, p, message):
    with pytest.raises(ValueError, match=message):
        measure(labels, p)
