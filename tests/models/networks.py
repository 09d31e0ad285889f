"""Engines and batches in which every part matters."""

import numpy as np
import torch

from freshrank.config import load_settings
from freshrank.kernels.columns import Ragged, length
from freshrank.models.features import dense
from freshrank.models.nn.losses import outcomes_of
from freshrank.models.registry import build_engine
from freshrank.schema.features import Batch

HISTORY, TOPICS = 4, 5
CPU = torch.device("cpu")


def random_batch(count, seed=0, history=HISTORY):
    """Item n has the topic n % TOPICS, and every row has a user of its own."""
    random, batch = np.random.default_rng(seed), Batch.blank(count, history)
    filled = np.arange(history) < random.integers(history + 1, size=(count, 3, 1))
    batch.views.history[:] = random.integers(1, 100, filled.shape) * filled
    batch.views.ages_s[:] = random.uniform(1, 100, filled.shape).cumsum(2) * filled
    batch.views.facts["user"] = random.integers(1 << 60, size=count)
    return showing(batch, random.integers(1, 100, count))


def showing(batch, items):
    topics = Ragged(np.arange(len(items) + 1), 1000 + items % TOPICS)
    return batch._replace(item=items, attributes=topics)


def gathered(engine, batch):
    """With dense inputs that follow from the item."""
    inputs = np.sin(batch.item[:, None] * np.arange(dense.WIDTH), dtype=np.float32)
    return engine.gather(batch, inputs, np.arange(length(batch)))


def outcomes(engine, rows, seed=0):
    random, heads = np.random.default_rng(seed), engine.ranker.spec.heads
    labels = random.random((rows, heads)) < 0.4
    return outcomes_of(random.normal(size=(rows, engine.outputs)), labels, np.ones(heads))


def step(engine, batch, seed=0):
    """As `Joint` takes one. Return the logits from before it."""
    minibatch = gathered(engine, batch)
    logits = engine.predict(minibatch, to_learn=True)
    engine.learn(minibatch, outcomes(engine, length(batch), seed))
    return logits


def new_engine(model, kind=None, device=CPU, deep=None, **settings):
    deep = {"embedding_rows": 1 << 12} | (deep or {})
    given = load_settings(**{"history": HISTORY} | settings, model=model, deep=deep)
    return build_engine(given, device, kind)


def random_engine(model, kind=None, **settings):
    """Every weight is large, so that no part's fault can hide."""
    engine = new_engine(model, kind, **settings)
    random, seen = (
        torch.Generator().manual_seed(0),
        random_batch(500, 0, engine.ranker.spec.history),
    )
    engine.reader.note(seen, np.arange(500))
    engine.reader.remember()
    engine.reader.whitening.step(gathered(engine, seen).dense)
    for values in [engine.adam.weights.values, engine.reader.embeddings.vectors.values[1:]]:
        values.normal_(std=0.2, generator=random)
    return engine
