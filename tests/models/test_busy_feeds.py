"""While traffic is heavy, minibatches grow, and slates and rows without feedback are sampled."""

import numpy as np
import pytest

from freshrank.kernels import tables
from freshrank.kernels.columns import length
from freshrank.models import slate_sample
from freshrank.models.engines import engine
from freshrank.models.label_sample import LabelSample
from freshrank.models.linear.targets import Targets
from freshrank.models.slate_sample import QUIET, SKIMMED, STUDIED, SlateSample
from freshrank.schema.features import OWN_ONLY, USER_STATS, Operation, Schedule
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


def slates_of_ten(rows, per_second, start_ms=0):
    facts, slate = np.zeros(rows, USER_STATS), np.arange(rows) // 10
    facts["user"], facts["ts"] = slate % 97, start_ms + slate * 10_000 // per_second
    return facts


def marks_of(sample, facts, operation=Operation.PREDICT, label=0):
    schedule, marks = Schedule.predicting(len(facts)), np.zeros(len(facts), np.float32)
    schedule.operation[:], schedule.labels[:] = operation, label
    sample.mark(facts, schedule, marks)
    return marks


@pytest.mark.parametrize(
    ("per_second", "trainers", "share"),
    [(950, 1, 1), (1250, 1, 0.16), (625, 2, 0.16), (9000, 1, 0.1)],
)
def test_whole_slates_are_studied_at_the_set_rate_or_the_least_share(per_second, trainers, share):
    sample, facts = SlateSample(200), slates_of_ten(400_000, per_second)
    sample.share_of_feed = 1 / trainers
    marks = marks_of(sample, facts)
    assert (marks[: 20_000 // trainers] != SKIMMED).all()
    slates = (marks[300_000:] != SKIMMED).reshape(-1, 10)
    assert slates.mean() == pytest.approx(share, rel=0.1)
    assert (slates.all(1) == slates.any(1)).mean() > 0.995
    assert (marks == QUIET).all() == (share == 1)
    corrected = marks_of(sample, facts[300_000:], Operation.CORRECT, 1) != SKIMMED
    assert corrected.mean() == pytest.approx(share, rel=0.1)


def test_a_new_ranker_studies_more_rows_whole_where_clicks_are_common():
    sample, facts = SlateSample(200), slates_of_ten(140_000, 2000)
    marks_of(sample, facts, Operation.LEARN, (np.arange(len(facts)) % 2)[:, None])
    assert 124_000 < np.argmax(marks_of(sample, facts) == SKIMMED) < 130_000  # a quarter of 500,000


def test_the_rate_outlasts_late_rows_but_not_a_pause_or_an_older_log_and_a_flood_adds_nothing():
    sample, facts = SlateSample(200), slates_of_ten(20_000, 2000, 10**9)
    facts["ts"][::50] -= 3_600_000
    assert (marks_of(sample, facts)[14_500:] == STUDIED).all()
    assert (marks_of(sample, facts, label=np.nan) == QUIET).all()  # only asked about
    assert (marks_of(sample, slates_of_ten(5000, 100))[600:] == QUIET).all()
    marks_of(sample, slates_of_ten(20_000, 2000, 2 * 10**9))
    later = slates_of_ten(20_000, 2000, 3 * 10**9)
    assert (marks_of(sample, later[:10]) == QUIET).all()
    assert (marks_of(sample, later, Operation.PREDICT + OWN_ONLY) == QUIET).all()


def weights_of(chances, mark=STUDIED, labels=None):
    """For rows with those chances of a click and none of a dislike."""
    rows = np.arange(len(chances))
    labels = np.zeros((len(rows), 2), np.float32) if labels is None else labels
    targets = Targets.plain(Schedule(np.full(len(rows), Operation.LEARN, np.int8), rows, labels))
    logits = np.column_stack([np.log(chances / (1 - chances)), np.full(len(rows), -20)])
    marks, facts = np.full(len(rows), mark, np.float32), slates_of_ten(len(rows), 2000)
    return LabelSample().weigh(targets, facts, marks, logits.astype(np.float32))


def test_a_row_without_feedback_is_kept_by_its_chance_and_stands_for_those_left_out():
    slates = weights_of(np.tile([0.001, 0.05, 0.125, 0.3, np.nan] * 2, 10_000)).reshape(-1, 10)
    for own, expected in zip(slates.T, [10, 5, 2, 1, 1] * 2, strict=True):
        assert own[own > 0] == pytest.approx(expected)
        assert own.mean() == pytest.approx(1, abs=0.1)
    assert set(np.count_nonzero(slates, axis=1).tolist()) == {5, 6}  # their chances add up to 5.6


def test_every_label_is_kept_if_it_has_feedback_or_the_feed_is_quiet():
    chances, labels = np.full(3000, 0.01), np.zeros((3000, 2), np.float32)
    labels[::7, 0] = labels[::11, 1] = 1
    weights = weights_of(chances, labels=labels)
    assert (weights[labels.any(1)] == 1).all() and not weights.all()
    assert (weights_of(chances, QUIET) == 1).all()


def rare_feedback(subject, count, seed=0):
    """Rows at 2,000 a second, with a tenth of the usual feedback."""
    rows = subject.rows(count, seed)
    rows.batch.views.facts["ts"] = rows.batch.views.facts["ts"][0] + np.arange(count) // 10 * 5
    rows.labels[np.random.default_rng(seed).random(count) > 0.1] = 0
    return rows


def test_a_young_network_counts_the_labels_that_a_sample_stands_for(sizes, monkeypatch):
    monkeypatch.setattr(engine, "_STEPS_TO_GROW", 50)
    subject = Subject("wide-deep", deep={"rows_per_second": 20})
    rows = rare_feedback(subject, 8000)
    train(subject.new(), rows.batch, schedule_of(rows.labels))
    assert len(sizes) > 70 and set(sizes) == {32}  # with every label, they would be 64 by then


def test_the_samples_keep_every_head_calibrated_with_some_feedback_late(sizes, monkeypatch):
    monkeypatch.setattr(slate_sample, "YOUNG_ROWS", 0)
    monkeypatch.setattr(slate_sample, "BUSY_FACTOR", 1)
    subject = Subject("wide-deep", feedback={"like": {}}, deep={"rows_per_second": 500})
    rows, model = rare_feedback(subject, 50_000), subject.new()
    late = np.random.default_rng(1).random(rows.labels.shape) < 0.25
    model.spare_predictions()
    predicted = train(model, rows.batch, schedule_of(rows.labels, late=late))[:, :-1]
    assert sum(sizes) < 0.3 * 50_000
    studied = np.flatnonzero(np.isfinite(predicted[:, 0]))[4000:]
    assert predicted[studied].mean(0) == pytest.approx(rows.labels[studied].mean(0), rel=0.1)
    for head in range(3):
        own = studied[rows.taste[studied] == head]
        assert predicted[own, head].mean() == pytest.approx(rows.labels[own, head].mean(), rel=0.15)


def test_a_sampled_feed_trains_the_same_model_however_it_is_cut_spared_or_restored(
    sizes, monkeypatch
):
    monkeypatch.setattr(slate_sample, "YOUNG_ROWS", 0)
    monkeypatch.setattr(slate_sample, "BUSY_FACTOR", 1)
    subject = Subject("dfn", feedback={"like": {}}, deep={"rows_per_second": 50})
    rows, later = rare_feedback(subject, 2000), rare_feedback(subject, 1500, 1)
    rows.batch.item[:] += np.arange(2000) * (rows.taste == DULL)  # items that are shown once
    schedule, original, restored = schedule_of(rows.labels), subject.new(), subject.new()
    whole = train(original, rows.batch, schedule)
    assert sum(sizes) < 1000 and np.isfinite(whole).all()
    (sparing := subject.new()).spare_predictions()
    pieces = train(sparing, rows.batch, schedule, range(0, length(schedule), 333))
    studied = np.isfinite(pieces).all(1)
    assert 0.4 < studied.mean() < 0.8
    np.testing.assert_allclose(pieces[studied], whole[studied], atol=1e-4)

    original.flush()
    remembered = original.tables()["traits"].values["item"]
    assert len(np.unique(rows.batch.item % len(remembered))) == np.count_nonzero(remembered)
    tables.load(restored.tables(), tables.snapshot(original.tables()), whole=True)
    both = (train(one, later.batch, schedule_of(later.labels)) for one in (original, restored))
    np.testing.assert_array_equal(*both)
