"""While traffic is heavy, minibatches grow, and the rows without feedback are sampled."""

import numpy as np
import pytest

from freshrank.kernels import tables
from freshrank.kernels.columns import length
from freshrank.models import label_sample
from freshrank.models.engines import engine
from freshrank.models.label_sample import BUSY_LABELS, LabelSample
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation, Schedule
from freshrank.testing import Subject
from freshrank.testing.rows import DULL, schedule_of, train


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


def weights_of(chances, gaps_ms=0.5, labels=None, **options):
    """For rows in slates of ten, with those chances of a click and none of a dislike."""
    rows = np.arange(len(chances))
    labels = np.zeros((len(rows), 2), np.float32) if labels is None else labels
    targets = Targets.plain(Schedule(np.full(len(rows), Operation.LEARN, np.int8), rows, labels))
    logits = np.column_stack([np.log(chances / (1 - chances)), np.full(len(rows), -20)])
    shown_ms = (rows // 10 * 10 * gaps_ms).astype(np.int64)
    sampled = LabelSample(**options).weigh(targets, shown_ms, logits.astype(np.float32))
    return sampled.weight[:, 0]


def test_a_row_without_feedback_is_kept_by_its_chance_and_stands_for_those_left_out():
    chances = np.tile([0.001, 0.05, 0.125, 0.3, np.nan] * 2, 10_100)
    weights = weights_of(chances)
    assert (weights[:BUSY_LABELS] == 1).all()
    slates = weights[BUSY_LABELS:].reshape(-1, 10)
    for own, expected in zip(slates.T, [10, 5, 2, 1, 1] * 2, strict=True):
        assert own[own > 0] == pytest.approx(expected)
        assert own.mean() == pytest.approx(1, abs=0.1)
    assert set(np.count_nonzero(slates, axis=1).tolist()) == {5, 6}  # their chances add up to 5.6


def test_every_label_is_kept_if_it_has_feedback_or_the_feed_is_quiet_or_sampling_is_off():
    chances, labels = np.full(3000, 0.01), np.zeros((3000, 2), np.float32)
    labels[::7, 0] = labels[::11, 1] = 1
    weights = weights_of(chances, labels=labels)
    assert (weights[labels.any(1)] == 1).all() and not weights.all()
    assert (weights_of(chances, gaps_ms=1) == 1).all()
    assert (weights_of(chances, keeps_all=True) == 1).all()


def rare_feedback(subject, count, seed=0):
    """Rows at 2,000 a second, with a tenth of the usual feedback."""
    rows = subject.rows(count, seed)
    rows.batch.views.facts["ts"] = rows.batch.views.facts["ts"][0] + np.arange(count) // 10 * 5
    rows.labels[np.random.default_rng(seed).random(count) > 0.1] = 0
    return rows


def test_a_young_network_counts_the_labels_that_a_sample_stands_for(sizes, monkeypatch):
    monkeypatch.setattr(engine, "_STEPS_TO_GROW", 50)
    subject = Subject("wide-deep")
    rows = rare_feedback(subject, 8000)
    train(subject.new(), rows.batch, schedule_of(rows.labels))
    assert len(sizes) > 70 and set(sizes) == {32}  # with every label, they would be 64 by then


def test_a_sample_predicts_as_all_labels_do_for_every_head_with_some_feedback_late(
    sizes, monkeypatch
):
    subject = Subject("wide-deep", feedback={"like": {}})
    rows = rare_feedback(subject, 24_000)
    late = np.random.default_rng(1).random(rows.labels.shape) < 0.25
    sampled = train(subject.new(), rows.batch, schedule_of(rows.labels, late=late))
    assert sum(sizes) < 0.4 * 24_000
    monkeypatch.setattr(label_sample, "LEAST_KEPT", 1.0)
    whole = train(subject.new(), rows.batch, schedule_of(rows.labels, late=late))
    for taste in range(3):
        own = np.flatnonzero(rows.taste == taste)[2000:]
        assert sampled[own].mean(0) == pytest.approx(whole[own].mean(0), rel=0.1)


def test_a_sampled_feed_trains_the_same_model_however_it_is_cut_and_after_a_restore(sizes):
    subject = Subject("dfn")
    rows, later = rare_feedback(subject, 2000), rare_feedback(subject, 1500, 1)
    rows.batch.item[:] += np.arange(2000) * (rows.taste == DULL)  # items that are shown once
    schedule, original, restored = schedule_of(rows.labels), subject.new(), subject.new()
    whole = train(original, rows.batch, schedule)
    assert sum(sizes) < 1500
    pieces = train(subject.new(), rows.batch, schedule, range(0, length(schedule), 333))
    np.testing.assert_allclose(pieces, whole, atol=1e-4)

    original.flush()
    remembered = original.tables()["traits"].values["item"]
    assert len(np.unique(rows.batch.item % len(remembered))) == np.count_nonzero(remembered)
    tables.load(restored.tables(), tables.snapshot(original.tables()), whole=True)
    both = (train(one, later.batch, schedule_of(later.labels)) for one in (original, restored))
    np.testing.assert_array_equal(*both)
