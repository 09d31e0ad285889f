import numpy as np
import pytest
import torch

from freshrank.models.features.counters import LoggedLayout
from freshrank.models.features.crosses import ITEM
from freshrank.models.features.exposure import ExposureStats
from freshrank.models.linear import bayesian_lr
from freshrank.models.nn.whitening import Whitening
from freshrank.schema.features import Batch


def test_a_row_gets_the_average_bias_of_its_users_earlier_items():
    exposure, batch = ExposureStats(64), Batch.blank(4, 1)
    batch.views.facts["user"], batch.item[:] = [1, 1, 2, 1], [11, 12, 13, 14]
    layout = LoggedLayout(2)
    logged = np.zeros((4, layout.width), np.float32)
    logged[:, layout.line(bayesian_lr.MEANS + ITEM)] = [1, 3, 100, 100]
    averages = exposure.walk(batch, np.arange(4), logged, np.full(4, 2))
    np.testing.assert_allclose(averages[:, :2], [[0, 0], [1, 1], [0, 0], [2, 1.2]])


def test_an_item_gets_the_averages_of_the_users_that_it_was_shown_to():
    exposure, batch = ExposureStats(64), Batch.blank(5, 1)
    batch.views.facts["user"], batch.item[:] = [1, 1, 2, 1, 3], [11, 12, 12, 12, 12]
    layout = LoggedLayout(2)
    logged = np.zeros((5, layout.width), np.float32)
    logged[:, layout.line(bayesian_lr.MEANS + ITEM)] = 6
    # A mean that begins with one imagined 0. User 2 is new, and the fourth row has no say.
    averages = exposure.walk(batch, np.arange(5), logged, np.array([2, 2, 2, 1, 2]))
    np.testing.assert_allclose(averages[:, -1], [0, 0, 3, 2, 2])


def whitened(sample):
    whitening = Whitening(sample().shape[1], torch.device("cpu"))
    for _ in range(128):
        whitening.step(sample().numpy())
    return whitening


def test_inputs_come_out_centred_and_far_less_correlated():
    torch.manual_seed(0)

    def sample():
        return 50 + torch.randn(256, 2) @ torch.tensor([[30.0, 2.0], [0.0, 1.0]])

    outputs = whitened(sample)(torch.cat([sample() for _ in range(20)]))
    assert outputs.mean(0).abs().max() < 0.1
    assert outputs.T.corrcoef()[0, 1] < 0.5  # from 0.89


def test_an_input_that_never_varied_in_training_is_ignored_in_scoring():
    whitening = whitened(lambda: torch.column_stack([torch.randn(256), torch.full([256], 3.0)]))
    usual, unheard_of = whitening(torch.tensor([[1.0, 3.0], [1.0, 1e6]])).tolist()
    assert unheard_of == pytest.approx(usual, abs=1e-3)
