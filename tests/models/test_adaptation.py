from typing import get_args

import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.config.models import ModelName
from freshrank.kernels.columns import Ragged
from freshrank.models.linear.ftrl import N, Z
from freshrank.models.registry import build_model
from freshrank.schema.content import Declared, content_tokens
from freshrank.schema.features import CLICKS, Batch, Schedule
from freshrank.schema.heads import BUILT_IN
from freshrank.testing.rows import random_rows, schedule_of, train

ITEMS = np.array([11, 12])
AGE = 1e7


def teach(model, count, chances):
    """Return the click chances of ITEMS afterwards."""
    random, batch = np.random.default_rng(0), Batch.blank(count, 1)
    which = random.integers(2, size=count)
    batch.item[:] = ITEMS[which]
    labels = np.zeros((count, len(BUILT_IN)), np.float32)
    labels[:, CLICKS] = random.random(count) < np.array(chances)[which]
    steps = Schedule(
        np.tile(np.int8([0, 1]), count), np.arange(count).repeat(2), labels.repeat(2, 0)
    )
    model.learn(batch, np.zeros((count, model.logged_width), np.float32), steps)
    return model.predict(Batch.blank(2, 1)._replace(item=ITEMS)).p_click


def grow_old(model, max_n):
    """Put the accumulators where AGE times as many labels would have left them."""
    tables = model.tables()
    wide = tables["wide"].values
    aged = np.minimum(wide[..., N] * AGE, max_n)
    wide[..., Z] *= (1 + np.sqrt(aged)) / (1 + np.sqrt(wide[..., N]))  # so that the weights hold
    wide[..., N] = aged
    if "counters" in tables:
        tables["embeddings.sums"].values.mul_(AGE)
        for name in ("network.steps", "whitening.steps"):
            tables[name].values *= int(AGE)
        for field in ("seen", "hits", "precision", "weighted_mean"):
            tables["counters"].values[field] *= AGE


@pytest.mark.parametrize("name", get_args(ModelName))
def test_an_old_model_follows_a_reversal_of_taste(name):
    deep = {"embedding_rows": 64, "counter_rows": 1024}
    settings = load_settings(model=name, history=1, wide={"rows": 1024}, deep=deep)
    model = build_model(settings, "cpu")
    assert teach(model, 2000, [0.8, 0.2]) == pytest.approx([0.8, 0.2], abs=0.1)
    grow_old(model, settings.wide.max_n)
    assert teach(model, 12_000, [0.2, 0.8]) == pytest.approx([0.2, 0.8], abs=0.1)


def test_inputs_that_were_always_zero_wake_without_harm():
    """A feed begins to send titles, which say nothing."""
    deep = {"embedding_rows": 64, "counter_rows": 1 << 16, "minibatch": 32}
    attributes, random = {"title": "text"}, np.random.default_rng(0)
    settings = load_settings(model="wide-deep", history=1, deep=deep, attributes=attributes)
    early, late = (random_rows(count, 2, 1, seed) for seed, count in enumerate([8000, 4000]))
    titles = [{"title": " ".join(map(str, random.integers(50, size=5)))} for _ in late.labels]
    titled = Ragged.of(
        [
            [*late.batch.attributes.row(row), *content_tokens("item", one, Declared.of(attributes))]
            for row, one in enumerate(titles)
        ]
    )
    errors = []
    for batch in (late.batch, late.batch._replace(attributes=titled)):
        model = build_model(settings, "cpu")
        train(model, early.batch, schedule_of(early.labels))
        found = train(model, batch, schedule_of(late.labels))
        errors.append(np.abs(found[:, :2] - late.chances).reshape(8, -1).mean(1))
    assert (errors[1] != errors[0]).all() and (errors[1] < errors[0] + 0.02).all()
