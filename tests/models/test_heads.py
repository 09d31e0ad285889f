"""Declared kinds of feedback in every ranker, on simulated rows whose true means are known."""

from itertools import pairwise

import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.kernels import tables
from freshrank.kernels.columns import length, take
from freshrank.models.registry import build_model
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.schema.keys import keys_of

USERS, ITEMS = keys_of(f"u{n}" for n in range(40)), keys_of(f"i{n}" for n in range(12))
KINDS = {"like": {}, "watch": {"value": True}}
CLICK, DISLIKE, LIKE, WATCH = range(4)
# For each of three sorts of item: each head's chance of a label, and the mean of a watch.
CHANCES = np.array([[0.6, 0.02, 0.02, 0.2], [0.2, 0.2, 0.05, 0.2], [0.2, 0.02, 0.3, 0.5]])
MEANS = CHANCES * np.array([[1, 1, 1, 2], [1, 1, 1, 5], [1, 1, 1, 10]])

every_ranker = pytest.mark.parametrize("name", ["ftrl", "wide-deep", "dfn"])
linear_and_joint = pytest.mark.parametrize("name", ["ftrl", "wide-deep"])


def new_model(name, feedback=KINDS, **wide):
    deep = {"embedding_rows": 1 << 10, "counter_rows": 1 << 14}
    settings = {"history": 2, "wide": {"rows": 1 << 14} | wide, "deep": deep}
    return build_model(load_settings(model=name, feedback=feedback, **settings), "cpu")


def rows(count, seed=0, spread=1.2):
    """A batch, its labels and each row's sort of item. A watch is 0, or else log-normal."""
    random, batch = np.random.default_rng(seed), Batch.blank(count, 2)
    item = random.integers(len(ITEMS), size=count)
    batch.item[:], batch.views.facts["user"] = ITEMS[item], random.choice(USERS, count)
    batch.views.facts["ts"] = 1_767_225_600_000 + 1000 * np.arange(count)
    labels = (random.random((count, 4)) < CHANCES[item % 3]) * (MEANS / CHANCES)[item % 3]
    labels[:, WATCH] *= random.lognormal(-(spread**2) / 2, spread, count)
    return batch, labels.astype(np.float32), item % 3


def schedule_of(labels, changes=None):
    """Each row closes 5 rows after it is shown, and is corrected 5 rows after that."""
    changes = np.zeros_like(labels) if changes is None else changes
    every, corrected = np.arange(len(labels)), np.flatnonzero(changes.any(1))
    operation = np.repeat(np.int8(list(Operation)), [len(every), len(every), len(corrected)])
    values = np.concatenate([np.zeros_like(labels), labels, changes[corrected]])
    steps = Schedule(operation, np.concatenate([every, every, corrected]), values)
    return take(steps, np.argsort(steps.row + 5 * operation.astype(int), kind="stable"))


def learn(model, batch, schedule, cuts=()):
    """Return the predictions, each made as its row was shown."""
    logged = np.zeros((length(batch), model.logged_width), np.float32)
    pieces = (take(schedule, np.arange(*span)) for span in pairwise([0, *cuts, length(schedule)]))
    predicted = np.concatenate([model.learn(batch, logged, piece).predicted for piece in pieces])
    model.flush()
    return predicted


def trained(model, count=2000, columns=slice(None), seed=0):
    batch, labels, _ = rows(count, seed)
    learn(model, batch, schedule_of(np.ascontiguousarray(labels[:, columns])))
    return model


def by_sort(predicted, sorts):
    return np.array([predicted[sorts == sort].mean(0) for sort in range(3)])


def assert_near(found, true):
    """FTRL takes long over a small mean, so each may also miss by a share of its head's largest."""
    np.testing.assert_array_less(np.abs(found - true), 0.2 * true + 0.1 * true.max(0) + 0.005)


def loaded(model, source):
    tables.load(model.tables(), tables.snapshot(source.tables()), whole=True)
    return model


PROBE, _, PROBED_SORTS = rows(300, seed=99)


@every_ranker
def test_each_head_learns_its_own_mean_for_each_sort_of_item(name):
    batch, labels, sorts = rows(12_000)
    predicted = learn(new_model(name), batch, schedule_of(labels))[6000:]
    assert_near(by_sort(predicted, sorts[6000:]), MEANS)


@linear_and_joint
@pytest.mark.parametrize("unit", [1e-3, 1.0, 3e7])
def test_a_mean_is_calibrated_from_early_on_in_any_unit(name, unit):
    batch, labels, _ = rows(4000)
    labels[:, WATCH] *= unit
    predicted = learn(new_model(name), batch, schedule_of(labels))[:, WATCH]
    assert predicted[100:600].mean() == pytest.approx(labels[:600, WATCH].mean(), rel=0.25)
    assert predicted[600:].mean() == pytest.approx(labels[600:, WATCH].mean(), rel=0.1)


def test_the_mean_of_a_very_heavy_tail_is_not_cut_short():
    batch, labels, _ = rows(60_000, spread=2.2)
    predicted = learn(new_model("ftrl"), batch, schedule_of(labels))[:, WATCH]
    assert predicted[10_000:].mean() == pytest.approx(labels[:, WATCH].mean(), rel=0.1)


@pytest.mark.parametrize("values", [[5.0], [3.0, 4.0, 5.0]])
def test_a_number_that_is_never_zero_is_predicted_too(values):
    batch, labels, sorts = rows(3000)
    labels[:, WATCH] = np.resize(values, 3)[sorts]
    predicted = learn(new_model("ftrl"), batch, schedule_of(labels))[2000:]
    assert by_sort(predicted, sorts[2000:])[:, WATCH] == pytest.approx(
        np.resize(values, 3), rel=0.08
    )


@linear_and_joint
@pytest.mark.parametrize(("at", "value"), [(0, 1e12), (1500, 1e12), (1500, np.inf)])
def test_one_absurd_value_upsets_neither_its_own_head_nor_the_others(name, at, value):
    batch, labels, _ = rows(3000)
    clean = learn(new_model(name), batch, schedule_of(labels))
    labels[at, WATCH] = value
    model = new_model(name)
    upset = learn(model, batch, schedule_of(labels))
    assert np.abs(upset - clean)[:, :WATCH].mean(0).max() < 0.005
    soon = slice(at + 200, at + 700)
    assert upset[soon, WATCH].mean() == pytest.approx(clean[soon, WATCH].mean(), rel=0.3)
    assert upset[2500:, WATCH].mean() == pytest.approx(clean[2500:, WATCH].mean(), rel=0.1)
    assert not model.tables()["dropped"].values.any()


@linear_and_joint
@pytest.mark.parametrize("late_share", [0.5, 1.0])
def test_late_values_are_learned_as_if_they_had_come_on_time(name, late_share):
    batch, labels, sorts = rows(8000)
    late = labels * (np.random.default_rng(1).random(labels.shape) < late_share)
    late[:, :LIKE] = 0
    predicted = learn(new_model(name), batch, schedule_of(labels - late, late))[4000:]
    found, true = (by_sort(each, sorts[4000:])[:, LIKE:] for each in (predicted, labels[4000:]))
    assert_near(found, true)


@linear_and_joint
def test_long_watches_are_learned_although_only_the_short_ones_are_on_time(name):
    batch, labels, sorts = rows(8000)
    late = labels * np.float32([0, 0, 0, 1]) * (sorts == 2)[:, None]
    predicted = learn(new_model(name), batch, schedule_of(labels - late, late))[4000:]
    assert_near(by_sort(predicted, sorts[4000:]), by_sort(labels[4000:], sorts[4000:]))


@linear_and_joint
def test_what_is_undone_is_unlearned_in_every_head(name):
    batch, labels, sorts = rows(8000)
    undone = labels * (sorts == 2)[:, None] * (np.random.default_rng(1).random((8000, 1)) < 0.7)
    undone = undone.astype(np.float32)
    predicted = learn(new_model(name), batch, schedule_of(labels, -undone))[4000:]
    found, true = (by_sort(each, sorts[4000:]) for each in (predicted, (labels - undone)[4000:]))
    assert_near(found, true)


@linear_and_joint
def test_predictions_do_not_depend_on_how_the_schedule_is_cut(name):
    batch, labels, _ = rows(400)
    schedule = schedule_of(labels)
    pieces = learn(new_model(name), batch, schedule, range(0, length(schedule), 37))
    np.testing.assert_allclose(pieces, learn(new_model(name), batch, schedule), rtol=1e-3)


@every_ranker
def test_adding_or_removing_a_kind_leaves_the_other_heads_outputs_as_they_were(name):
    old = trained(new_model(name), 1000)
    before = old.predict(PROBE)
    for kinds, kept, at in [
        (KINDS | {"buy": {}}, [0, 1, 2, 3], [0, 1, 3, 4]),
        ({"watch": {"value": True}}, [0, 1, 3], [0, 1, 2]),
        ({}, [0, 1], [0, 1]),
    ]:
        after = loaded(new_model(name, kinds), old).predict(PROBE)
        np.testing.assert_allclose(after.predicted[:, at], before.predicted[:, kept], rtol=1e-6)
        np.testing.assert_allclose(after.score, before.score, rtol=1e-6)


@linear_and_joint
def test_a_kind_that_changes_its_type_begins_anew(name):
    old = trained(new_model(name), 500)
    swapped = loaded(new_model(name, {"like": {"value": True}, "watch": {}}), old).predict(PROBE)
    assert not swapped.predicted[:, LIKE].any()
    assert swapped.predicted[:, WATCH] == pytest.approx(0.05)


@every_ranker
def test_a_rare_kind_added_to_an_old_model_is_soon_near_its_rate(name):
    model = loaded(new_model(name), trained(new_model(name, {}), columns=slice(2)))
    batch, labels, _ = rows(4000, seed=1)
    labels[:, LIKE] = np.arange(4000) % 200 == 50
    predicted = learn(model, batch, schedule_of(labels))
    assert predicted[:, LIKE].max() < 0.1
    assert predicted[500:, LIKE].mean() == pytest.approx(0.005, rel=0.35)
    assert predicted[500:, WATCH].mean() == pytest.approx(labels[:, WATCH].mean(), rel=0.15)


@linear_and_joint
def test_a_kind_that_is_declared_long_before_it_is_sent_catches_up(name):
    batch, labels, _ = rows(24_000)
    labels[:20_000, LIKE:] = 0
    predicted = learn(new_model(name), batch, schedule_of(labels))
    assert predicted[10_000:20_000, LIKE:].max() < 1e-3
    assert predicted[22_000:].mean(0) == pytest.approx(labels[22_000:].mean(0), rel=0.2)


@linear_and_joint
def test_an_unknown_label_teaches_its_head_nothing(name):
    model, (batch, labels, _) = trained(new_model(name), 500), rows(500, seed=1)
    linear = {
        table: own
        for table, own in model.tables().items()
        if table.endswith("mean_watch") and not table.startswith(("network", "positives"))
    }
    before, clicks = tables.snapshot(linear), model.predict(PROBE).p_click
    labels[:, WATCH] = np.nan
    assert np.isfinite(learn(model, batch, schedule_of(labels))).all()
    np.testing.assert_equal(tables.snapshot(linear), before)
    assert (model.predict(PROBE).p_click != clicks).all()
    assert np.isfinite(model.predict(PROBE).predicted).all()
    assert not model.tables()["dropped"].values.any()


def test_a_user_who_has_had_their_say_does_not_move_a_kinds_overall_mean():
    model, (batch, labels, _) = trained(new_model("ftrl")), rows(1000, seed=1)
    before = model.predict(PROBE).predicted
    batch.views.facts["user"], labels[:, WATCH] = 7, 1e6
    schedule = schedule_of(labels)
    learn(model, batch, schedule._replace(operation=schedule.operation + np.int8(OWN_ONLY)))
    assert np.median(model.predict(PROBE).predicted / before) == 1


@linear_and_joint
@pytest.mark.parametrize(
    "rates", [{"alpha": 0.5}, {"beta": 0.1, "l2": 5.0}, {"l1": 0.0}, {"l1": 2.0}, {"max_n": 1.0}]
)
def test_new_rates_keep_the_weights_and_reach_a_reader_with_the_old_settings(name, rates):
    old = trained(new_model(name), 1000)
    before, changed = old.predict(PROBE).predicted, loaded(new_model(name, **rates), old)
    np.testing.assert_array_equal(changed.predict(PROBE).predicted, before)

    for model in (old, changed):  # one label, after which the sums are those of the new rates
        trained(model, 1, seed=5)
    after = changed.predict(PROBE).predicted
    assert np.median(np.abs(after / old.predict(PROBE).predicted - 1)) < 0.02
    reader = new_model(name)
    np.testing.assert_array_equal(loaded(reader, changed).predict(PROBE).predicted, after)

    for model in (old, changed):
        trained(model, 500, seed=6)
    assert not np.allclose(changed.predict(PROBE).predicted, old.predict(PROBE).predicted, 1e-3)
