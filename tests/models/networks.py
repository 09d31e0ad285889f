"""Networks and batches in which every part matters."""

import numpy as np
import torch

from freshrank.config.models import DeepOptions, DfnOptions
from freshrank.kernels.columns import Ragged, length
from freshrank.models.features import dense
from freshrank.models.rankers.dfn import Dfn
from freshrank.models.rankers.wide_deep import WideDeep
from freshrank.schema.features import Batch

HISTORY, TOPICS = 4, 5
CPU = torch.device("cpu")


def random_batch(count, seed=0):
    """Item n has the topic n % TOPICS, and every row has a user of its own."""
    random, batch = np.random.default_rng(seed), Batch.blank(count, HISTORY)
    filled = np.arange(HISTORY) < random.integers(HISTORY + 1, size=(count, 3, 1))
    batch.views.history[:] = random.integers(1, 100, filled.shape) * filled
    batch.views.ages_s[:] = random.uniform(1, 100, filled.shape).cumsum(2) * filled
    batch.views.facts["user"] = random.integers(1 << 60, size=count)
    return showing(batch, random.integers(1, 100, count))


def showing(batch, items):
    topics = Ragged(np.arange(len(items) + 1), 1000 + items % TOPICS)
    return batch._replace(item=items, attributes=topics)


def gathered(network, batch):
    """With dense inputs that follow from the item."""
    inputs = np.sin(batch.item[:, None] * np.arange(dense.WIDTH), dtype=np.float32)
    return network.gather(batch, inputs, np.arange(length(batch)))


def random_dfn(**options):
    return _randomised(
        Dfn(DeepOptions(embedding_rows=1 << 12), DfnOptions(**options), HISTORY, CPU)
    )


def random_wide_deep(**options):
    return _randomised(WideDeep(DeepOptions(embedding_rows=1 << 12, **options), CPU))


def _randomised(network):
    """Every weight is large, so that no part's fault can hide."""
    torch.manual_seed(0)
    seen = random_batch(500)
    network.remember(seen, np.arange(500))
    network.whitening.step(gathered(network, seen).dense)
    for values in [*network.parameters(), network.embeddings.vectors.values[1:]]:
        torch.nn.init.normal_(values, std=0.2)
    return network
