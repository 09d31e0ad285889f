"""Minibatches grow while traffic is heavy."""

import numpy as np
import pytest

from freshrank.kernels.columns import length
from freshrank.models.engines import engine
from freshrank.testing import Subject
from freshrank.testing.rows import schedule_of, train


@pytest.fixture
def sizes(monkeypatch):
    """Of the minibatches that have trained. They may grow at every second step."""
    sizes, learn = [], engine.Engine.learn

    def noting(self, minibatch, outcomes):
        sizes.append(len(minibatch.dense))
        learn(self, minibatch, outcomes)

    monkeypatch.setattr(engine.Engine, "learn", noting)
    monkeypatch.setattr(engine, "_STEPS_TO_GROW", 2)
    return sizes


@pytest.mark.parametrize("every", [10_000, 50, 7])
def test_a_minibatch_grows_only_within_a_second_and_up_to_its_limit_however_it_is_cut(sizes, every):
    subject = Subject("wide-deep", deep={"max_minibatch": 100})
    rows = subject.rows(900)
    gaps_ms = np.repeat([1, 20, 100], [576, 192, 132])
    rows.batch.views.facts["ts"] = rows.batch.views.facts["ts"][0] + gaps_ms.cumsum()
    schedule = schedule_of(rows.labels)
    pieces = train(subject.new(), rows.batch, schedule, range(0, length(schedule), every))
    assert sizes == [32, 32, 64, 64, *[96] * 4, *[64] * 3, *[32] * 4]
    np.testing.assert_allclose(pieces, train(subject.new(), rows.batch, schedule), atol=1e-4)
