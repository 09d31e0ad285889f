import copy
import math

import pytest
import torch
from torch import nn

from freshrank.models.optimisers import Adam


@pytest.fixture(params=["host", "device"])
def new_adam(request):
    def build(module):
        adam = Adam(module, 0.01)
        if request.param == "device":
            adam.apply_on_host = lambda gradient: adam.apply(torch.from_numpy(gradient))
        return adam

    return build


def test_adam_takes_the_same_steps_as_torchs(new_adam):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    ours.unused = nn.Parameter(torch.ones(3, dtype=torch.float64))
    theirs = copy.deepcopy(ours)
    adam, reference = new_adam(ours), torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(50):
        x, y = torch.randn(8, 7, dtype=torch.float64).split([5, 2], dim=1)
        reference.zero_grad()
        for network, optimiser in ((ours, adam), (theirs, reference)):
            (network(x) - y).square().sum().backward()
            optimiser.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
@pytest.mark.parametrize("steps_before", [0, 2])
def test_a_gradient_that_is_not_finite_is_counted_and_changes_nothing(new_adam, bad, steps_before):
    layer = nn.Linear(2, 1)
    adam = new_adam(layer)
    for x in [1.0] * steps_before + [bad]:
        before = {name: table.values.clone() for name, table in adam.tables().items()}
        layer(torch.tensor([x, 1.0])).backward()
        adam.step()
    after = {name: table.values for name, table in adam.tables().items()}
    torch.testing.assert_close(after, before | {"dropped": torch.tensor([1])}, rtol=0, atol=0)
