import numpy as np
import pytest
import torch

from freshrank.models.base import Scores
from freshrank.models.nn.losses import logits_and_labels, outcomes_of
from freshrank.models.nn.tensors import to_device
from tests.models.networks import CPU, new_engine

UNITS = np.ones((1, 2))


def gradients(model, logits, labels, on_time=(1, 1), stands_for=1, **settings):
    """Of its loss, with respect to the logits."""
    outcomes = to_device(
        outcomes_of(logits, np.float32(labels), np.array(on_time), stands_for), CPU
    )
    own = torch.zeros(logits.shape, requires_grad=True)
    new_engine(model, **settings).ranker.loss(*logits_and_labels(own, outcomes)).sum().backward()
    return own.grad.numpy()


def test_score_is_the_minimiser_of_the_three_term_loss_until_a_third_logit_corrects_it():
    logits = np.log([[1, 1 / 4, 2]])  # p_click 1/2 and p_dislike 1/5: 0.4 liked, 0.4 skipped
    assert Scores.from_logits(logits[:, :2], UNITS, 10).score == pytest.approx(
        0.4 / (0.4 + 0.4 + 2)
    )
    assert Scores.from_logits(logits[:, :2], UNITS, 1).score == pytest.approx(0.4)
    assert Scores.from_logits(logits, UNITS, 10).score == pytest.approx(0.8 / (0.8 + 0.4 + 2))


def test_dfns_gradients_are_those_of_log_loss_and_of_the_three_term_loss():
    logits = np.random.default_rng(0).normal(size=(4, 3))
    labels = np.array([[1, 0], [0, 0], [0, 1], [1, 1]], np.float32)
    scores = Scores.from_logits(logits, np.ones((4, 2)), 7)
    heads = torch.tensor(np.column_stack(scores)).logit().requires_grad_()
    p = heads.sigmoid()
    log_loss = -torch.where(torch.tensor(labels > 0), p[:, :2], 1 - p[:, :2]).log().sum()
    click, unclick, dislike, both = p[:, 2]
    three_terms = -click.log() - (1 - unclick).log() - 7 * ((1 - dislike) * (1 - both)).log()
    (log_loss + three_terms / 7).backward()
    found = gradients("dfn", logits, labels, dislike_weight=7)
    np.testing.assert_allclose(found, heads.grad, rtol=1e-5)


def test_a_false_label_counts_as_the_chance_that_its_feedback_is_still_to_come():
    # Of 4 rows at p = 1/2, one is clicked on time, one late and two never.
    found = gradients("wide-deep", np.zeros((1, 2)), [[0, 0]], on_time=(0.5, 1))
    assert found[0] == pytest.approx([1 / 2 - 1 / 3, 1 / 2])


def test_a_sampled_row_has_the_gradient_of_all_the_rows_that_it_stands_for():
    logits, labels = np.random.default_rng(0).normal(size=(3, 3)), [[0, 0], [1, 0], [0, 0]]
    stands_for = np.array([[10], [1], [2.5]])
    found = gradients("dfn", logits, labels, stands_for=stands_for)
    np.testing.assert_allclose(found, stands_for * gradients("dfn", logits, labels), rtol=1e-5)


def test_a_label_counts_for_less_if_half_are_undone():
    found = gradients("wide-deep", np.zeros((1, 2)), [[1, 1]], on_time=(2, 1))
    assert found[0] == pytest.approx([0, -1 / 2])


@pytest.mark.parametrize(("model", "outputs"), [("wide-deep", 2), ("dfn", 3)])
def test_a_label_that_is_unknown_or_nearly_always_late_has_not_even_a_faint_gradient(
    model, outputs
):
    logits = np.random.default_rng(0).normal(0, 3, (101, outputs))
    assert not gradients(model, logits, [[1, np.nan]] * 101, on_time=(0.1, 1))[:, :2].any()
