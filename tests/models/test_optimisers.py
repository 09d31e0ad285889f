import copy
import math

import pytest
import torch
from torch import nn

from freshrank.models.nn.optimisers import Adam


def step(adam, loss):
    adam.apply(*adam.gradients(loss))


def test_adam_takes_the_same_steps_as_torchs():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    ours.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    theirs = copy.deepcopy(ours)
    adam, reference = Adam(ours, 0.01), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(50):
        x, y = torch.randn(8, 7, dtype=torch.float64).split([5, 2], dim=1)
        reference.zero_grad()
        (theirs(x) - y).square().sum().backward()
        reference.step()
        step(adam, (ours(x) - y).square().sum())
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_gradient_that_is_not_finite_is_counted_and_changes_nothing(bad, steps_before):
    layer = nn.Linear(2, 1)
    adam = Adam(layer, 0.01)
    for x in [1.0] * steps_before + [bad]:
        before = {name: table.values.clone() for name, table in adam.tables().items()}
        step(adam, layer(torch.tensor([x, 1.0])))
    after = {name: table.values for name, table in adam.tables().items()}
    torch.testing.assert_close(after, before | {"dropped": torch.tensor([1])}, rtol=0, atol=0)
