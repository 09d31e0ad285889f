import numpy as np
import pytest

from freshrank.models.base import Scores


def test_the_score_weighs_a_dislike_and_takes_a_third_logit_as_odds():
    logits = np.log([[1, 1 / 3, 2]])
    scores = Scores.from_logits(logits[:, :2], np.ones((1, 2)), 10)
    # Liked: 1/2 · 3/4. Unliked: as much again, and 10 · 1/4.
    assert np.column_stack(scores)[0] == pytest.approx([1 / 2, 1 / 4, 3 / 26])
    assert Scores.from_logits(logits, np.ones((1, 2)), 10).score == pytest.approx([6 / 29])


def test_no_logit_makes_a_certainty_and_nan_is_not_hidden():
    logits = np.array([[np.inf, -1e9], [np.nan, 0]])
    p_click, p_dislike = Scores.from_logits(logits, np.ones((2, 2)), 10).predicted.T
    assert 0 < p_dislike[0] < 1e-12 and 1 - 1e-12 < p_click[0] < 1
    assert np.isnan(p_click[1])
