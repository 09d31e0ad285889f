import copy

import numpy as np
import pytest
import torch
from torch import nn

from freshrank.columns import Ragged
from freshrank.models.optimisers import PADDING, Adam, Embeddings


def test_adam_takes_the_same_steps_as_torchs():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    ours.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours, 0.01), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(50):
        x, y = torch.randn(8, 7, dtype=torch.float64).split([5, 2], dim=1)
        reference.zero_grad()
        for network, optimiser in ((ours, adam), (theirs, reference)):
            (network(x) - y).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-12)


def new_embeddings():
    return Embeddings(8, 2, 0.5, torch.device("cpu"))


def vectors(embeddings):
    with torch.no_grad():
        return embeddings.lookup(np.arange(9)).numpy()


def test_a_step_moves_only_the_rows_read_and_sums_over_repeats():
    embeddings = new_embeddings()
    before = vectors(embeddings)
    embeddings.lookup(np.array([3, 3, 5, PADDING])).backward(torch.tensor([[1.0, 3.0]] * 4))
    embeddings.step()

    expected = np.zeros((9, 2))  # each reading adds the mean square, 5, to the row's sum
    expected[3] = -0.5 * np.array([2, 6]) / np.sqrt(10 + Embeddings.INITIAL_SUM)
    expected[5] = -0.5 * np.array([1, 3]) / np.sqrt(5 + Embeddings.INITIAL_SUM)
    assert vectors(embeddings) - before == pytest.approx(expected)


def test_a_bag_trains_as_the_mean_of_its_rows_would():
    bagged, plain = new_embeddings(), new_embeddings()
    gradient = torch.tensor([[1.0, -2.0], [7.0, 7.0]])
    for _ in range(2):
        bagged.means(Ragged.of([[1, 2, 4], []])).backward(gradient)
        plain.lookup(np.array([1, 2, 4])).mean(0).backward(gradient[0])
        bagged.step()
        plain.step()
    assert vectors(plain)[[1, 2, 4]].all()
    assert vectors(bagged) == pytest.approx(vectors(plain))


def test_only_the_absent_key_gets_the_padding_row():
    rows = new_embeddings().rows(np.arange(-40, 41))
    assert np.flatnonzero(rows == PADDING).tolist() == [40]
    assert set(rows) == set(range(9))


def test_the_update_for_a_gpu_matches_the_loop_for_a_cpu():
    host, device = new_embeddings(), new_embeddings()
    device._update_on_host = device._update_on_device
    for embeddings in (host, device):
        for scale in (1, 100):  # the second takes the sums past their cap
            gradient = scale * torch.tensor([[1.0, -2.0], [7.0, 7.0], [0.5, 3.0]])
            embeddings.means(Ragged.of([[1, 2, 2], [], [2, 5]])).backward(gradient)
            embeddings.lookup(np.array([2, 7, 7])).backward(gradient)
            embeddings.step()
    assert vectors(device) == pytest.approx(vectors(host), rel=1e-5)


def test_a_rows_learning_rate_never_sinks_below_a_floor():
    embeddings = new_embeddings()
    for gradient in (1e5, -1e5, 1.0):
        before = vectors(embeddings)[3]
        embeddings.lookup(np.array([3])).backward(torch.full((1, 2), gradient))
        embeddings.step()
        embeddings.tables()["vectors"].values.clamp_(-1, 1)
    assert vectors(embeddings)[3] - before == pytest.approx(
        -0.5 / Embeddings.MAX_SUM**0.5, rel=0.01
    )
