"""The host gathers the next minibatch while a device works, and the result is the same."""

import numpy as np
import pytest

from freshrank.kernels import tables
from freshrank.kernels.columns import length
from freshrank.models.engines import engine
from freshrank.models.engines.pipeline import Pipeline
from freshrank.testing import Subject
from freshrank.testing.rows import schedule_of, train


@pytest.fixture
def calls(monkeypatch):
    """Of the engine's methods, in order."""
    calls = []

    def noting(method):
        return lambda *given, **named: calls.append(method.__name__) or method(*given, **named)

    for name in ("gather", "launch", "collect", "learn"):
        monkeypatch.setattr(engine.Engine, name, noting(getattr(engine.Engine, name)))
    return calls


def test_the_host_gathers_between_launching_and_collecting_and_leaves_nothing_in_flight(calls):
    subject = Subject("wide-deep")
    rows = subject.rows(400)
    train(subject.new(), rows.batch, schedule_of(rows.labels))
    collects = [at for at, name in enumerate(calls) if name == "collect"]
    assert len(collects) > 10
    assert all(
        calls[at - 2 : at + 2] == ["launch", "gather", "collect", "learn"] for at in collects[:-1]
    )
    assert "launch" not in calls[collects[-1] :]


@pytest.mark.parametrize("every", [10_000, 333])
def test_overlapping_changes_no_prediction_and_no_weight(monkeypatch, every):
    """On a busy feed, whose minibatches grow by the steps that have been taken."""
    monkeypatch.setattr(engine, "_STEPS_TO_GROW", 3)
    subject = Subject("dfn")
    rows = subject.rows(1500)
    rows.batch.views.facts["ts"] = rows.batch.views.facts["ts"][0] + np.arange(1500) // 10 * 5
    schedule, then = schedule_of(rows.labels), Pipeline.then

    def trained():
        model = subject.new()
        predicted = train(model, rows.batch, schedule, range(0, length(schedule), every))
        return tables.snapshot(model.tables()) | {"predicted": predicted}

    overlapped = trained()
    monkeypatch.setattr(Pipeline, "then", lambda own, work: (then(own, work), own.finish()))
    np.testing.assert_equal(overlapped, trained())
