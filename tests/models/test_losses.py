import numpy as np
import pytest
import torch

from freshrank.models.base import Scores
from freshrank.models.nn.losses import gradients

ON_TIME, UNITS = np.ones(2), np.ones((1, 2))


def test_score_is_the_minimiser_of_the_three_term_loss_until_a_third_logit_corrects_it():
    logits = np.log([[1, 1 / 4, 2]])  # p_click 1/2 and p_dislike 1/5: 0.4 liked, 0.4 skipped
    assert Scores.from_logits(logits[:, :2], UNITS, 10).score == pytest.approx(
        0.4 / (0.4 + 0.4 + 2)
    )
    assert Scores.from_logits(logits[:, :2], UNITS, 1).score == pytest.approx(0.4)
    assert Scores.from_logits(logits, UNITS, 10).score == pytest.approx(0.8 / (0.8 + 0.4 + 2))


def test_the_gradients_are_those_of_log_loss_and_of_the_three_term_loss():
    logits = np.random.default_rng(0).normal(size=(4, 3))
    labels = np.array([[1, 0], [0, 0], [0, 1], [1, 1]], np.float32)
    scores = Scores.from_logits(logits, np.ones((4, 2)), 7)
    heads = torch.tensor(np.column_stack(scores)).logit().requires_grad_()
    p = heads.sigmoid()
    log_loss = -torch.where(torch.tensor(labels > 0), p[:, :2], 1 - p[:, :2]).log().sum()
    click, unclick, dislike, both = p[:, 2]
    three_terms = -click.log() - (1 - unclick).log() - 7 * ((1 - dislike) * (1 - both)).log()
    (log_loss + three_terms / 7).backward()
    np.testing.assert_allclose(gradients(logits, labels, ON_TIME, 7), heads.grad, rtol=1e-5)


def test_a_false_label_counts_as_the_chance_that_its_feedback_is_still_to_come():
    # Of 4 rows at p = 1/2, one is clicked on time, one late and two never.
    slopes = gradients(np.zeros((1, 2)), np.zeros((1, 2)), np.array([0.5, 1]), 10)
    assert slopes[0] == pytest.approx([1 / 2 - 1 / 3, 1 / 2])
