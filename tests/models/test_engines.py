"""Every way to run a network must agree with its torch modules under autograd."""

from functools import partial

import numpy as np
import pytest
import torch

from freshrank.columns import take
from freshrank.models.cpu.engine import CpuEngine
from freshrank.models.gpu.engine import GpuEngine
from tests.models.networks import gathered, random_batch, random_dfn, random_wide_deep

NETWORKS = {
    "wide-deep": random_wide_deep,
    "wide-deep, odd sizes": partial(random_wide_deep, embedding_size=11, layers=(9, 7, 5)),
    "wide-deep, no layers": partial(random_wide_deep, layers=()),
    "dfn": random_dfn,
    "dfn, odd sizes": partial(random_dfn, size=9, heads=3, attention_units=5),
    "dfn, in part": partial(random_dfn, clicks=False, external_attention=False),
}


def batches():
    """Rows that fill no block; one row; candidates of a few users; users with no history."""
    candidates, newcomers = random_batch(70, seed=3), random_batch(5, seed=4)
    owners = np.repeat([0, 1, 2], [40, 3, 27])
    newcomers.views.history[:] = 0
    shared = candidates._replace(views=take(candidates.views, owners))
    return [random_batch(37, seed=1), random_batch(1, seed=2), shared, newcomers]


def run(engine):
    """Train on each batch in turn, predicting the next beside it. Return all that came of it."""
    random, results = np.random.default_rng(0), {}
    minibatches = [gathered(engine.network, batch) for batch in batches()]
    for turn, minibatch in enumerate(minibatches):
        logits, step = engine.forward([minibatch, *minibatches[turn + 1 : turn + 2]])
        step(random.standard_normal((len(minibatch.dense), logits.shape[1]), np.float32))
        results[f"logits {turn}"] = torch.tensor(logits)
        results[f"gradient {turn}"] = engine.adam.tables()["moments"].values[0, 0].clone()
    return results | {name: one.values for name, one in engine.network.embeddings.tables().items()}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_handwritten_passes_match_autograd(name):
    # Adam would blow a rounding error in a gradient of 0 up to a whole step.
    by_hand, by_autograd = (run(kind(NETWORKS[name](), 1e-9)) for kind in (CpuEngine, GpuEngine))
    torch.testing.assert_close(by_hand, by_autograd, rtol=1e-3, atol=2e-5)
