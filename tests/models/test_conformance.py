"""The contract of `Model`, which every ranker must keep."""

import copy
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple, get_args

import numpy as np
import pytest

from freshrank.config import Settings
from freshrank.config.models import DeepOptions, ModelName, WideOptions
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, Ragged, flatten, length, take
from freshrank.models.base import Model
from freshrank.models.registry import build_model
from freshrank.schema.events import keys_of, tokens_of
from freshrank.schema.features import CLICKS, DISLIKES, Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN

HISTORY = 6
USERS = keys_of(f"user-{n}" for n in range(20))
ITEMS = keys_of(f"item-{n}" for n in range(12))
LOVED, HATED, DULL = range(3)  # an item's number modulo 3
CHANCES = np.array([[0.8, 0.02], [0.1, 0.5], [0.1, 0.02]])
ROUNDING = 1e-4  # float32 sums differ with the shape of a matrix product

NewModel = Callable[..., Model]


@pytest.fixture(params=get_args(ModelName))
def new_model(request: pytest.FixtureRequest) -> NewModel:
    def build(seed: int = 0) -> Model:
        settings = Settings(
            model=request.param,
            seed=seed,
            history=HISTORY,
            wide=WideOptions(rows=1 << 15),
            deep=DeepOptions(minibatch=32, embedding_rows=1 << 10, counter_rows=1 << 15),
        )
        return build_model(settings, "cpu")

    return build


class Rows(NamedTuple):
    batch: Batch
    labels: Array
    taste: Array


def random_rows(count: int, seed: int = 0) -> Rows:
    """Every column is filled, but the labels depend on the item alone."""
    random = np.random.default_rng(seed)
    item = random.integers(len(ITEMS), size=count)
    batch = Batch.blank(count, HISTORY)
    views = batch.views
    views.facts["user"] = random.choice(USERS, count)
    views.facts["ts"] = 1_767_225_600_000 + 1000 * np.arange(count)
    views.facts["since_shown_ms"] = random.integers(-1, 60_000, count)
    views.facts["outcomes"] = random.integers(256, size=(count, len(BUILT_IN)))
    views.facts["closed"], views.facts["variance"] = 8, random.uniform(0, 100, count)
    views.facts["uniform"] = random.integers(2, size=count)
    filled = np.arange(HISTORY) < random.integers(HISTORY + 1, size=(count, 3, 1))
    views.history[:] = random.choice(ITEMS, filled.shape) * filled
    views.ages_s[:] = random.uniform(1, 100, filled.shape).cumsum(2) * filled
    contexts = [{"tab": f"tab-{n % 3}", "load": n + 0.5} for n in random.integers(50, size=count)]
    profiles = [{"country": f"c{user % 4}"} for user in views.facts["user"]]
    attributes = [{"tags": ["a", "b"][: n % 2 + 1], "length": n + 0.5} for n in item.tolist()]
    views = views._replace(
        context=Ragged.of([tokens_of("context", one) for one in contexts]),
        profile=Ragged.of([tokens_of("user", one) for one in profiles]),
    )
    tokens = Ragged.of([tokens_of("item", one) for one in attributes])
    labels = random.random((count, len(BUILT_IN))) < CHANCES[item % 3]
    batch = Batch(views, ITEMS[item], random.integers(3, size=count), tokens)
    return Rows(batch, labels.astype(np.float32), item % 3)


def schedule_of(labels: Array, lag: int = 5, late: Array | None = None) -> Schedule:
    """Each row closes `lag` rows after it is shown; its `late` labels come as a correction."""
    late = np.zeros_like(labels) if late is None else labels * late
    rows, corrected = np.arange(len(labels)), np.flatnonzero(late.any(1))
    operation = np.repeat(list(Operation), [len(rows), len(rows), len(corrected)]).astype(np.int8)
    steps = Schedule(
        operation,
        np.concatenate([rows, rows, corrected]),
        np.concatenate([np.zeros_like(labels), labels - late, late[corrected]]),
    )
    return take(steps, np.argsort(steps.row + lag * operation.astype(int), kind="stable"))


def train(model: Model, batch: Batch, schedule: Schedule, cuts: Sequence[int] = ()) -> Array:
    """Call `learn` as the trainer does, once for each piece. A row of scores for each PREDICT."""
    batch = copy.deepcopy(batch)
    notes = np.zeros((length(batch), model.notes_width), np.float32)
    scores = []
    for start, stop in pairwise([0, *cuts, length(schedule)]):
        piece = take(schedule, np.arange(start, stop))
        rows, row = np.unique(piece.row, return_inverse=True)
        part, noted = take(batch, rows), notes[rows]
        scores.append(np.column_stack(model.learn(part, noted, piece._replace(row=row))))
        notes[rows] = noted
        for whole, filled in zip(_token_columns(batch), _token_columns(part), strict=True):
            for index, number in enumerate(rows):
                whole.row(number)[:] = filled.row(index)
    return np.concatenate(scores)


def _token_columns(batch: Batch) -> tuple[Ragged, ...]:
    return batch.attributes, batch.views.context, batch.views.profile


def trained(model: Model, count: int = 300, seed: int = 0) -> Model:
    rows = random_rows(count, seed)
    train(model, rows.batch, schedule_of(rows.labels))
    model.flush()
    return model


def predict(model: Model, batch: Batch) -> Array:
    return np.column_stack(model.predict(batch))


def frozen(arrays: dict[str, Array]) -> dict[str, bytes]:
    return {name: array.tobytes() for name, array in arrays.items()}


def state_of(model: Model) -> dict[str, bytes]:
    """Every row of every table, whatever its mark."""
    return frozen(tables.snapshot(model.tables(), at_least=tables.BLANK))


def test_predicting_changes_neither_the_model_nor_the_batch(new_model):
    model, batch = trained(new_model()), random_rows(40, seed=1).batch
    before = state_of(model), frozen(flatten(batch, "batch"))
    first = predict(model, batch)
    assert (state_of(model), frozen(flatten(batch, "batch"))) == before
    np.testing.assert_array_equal(predict(model, batch), first)


def test_predicting_leaves_no_trace_on_later_training(new_model):
    asked, unasked = trained(new_model()), trained(new_model())
    predict(asked, random_rows(40, seed=1).batch)
    assert state_of(trained(asked, seed=2)) == state_of(trained(unasked, seed=2))


def test_both_heads_learn_which_items_are_loved_and_hated(new_model):
    probe = random_rows(300, seed=1)
    scores = trained(new_model(), 3000).predict(probe.batch)
    for taste, (click, dislike) in enumerate(CHANCES):
        assert scores.p_click[probe.taste == taste].mean() == pytest.approx(click, abs=0.08)
        assert scores.p_dislike[probe.taste == taste].mean() == pytest.approx(dislike, abs=0.08)
    loved, hated, dull = (scores.score[probe.taste == one].mean() for one in (LOVED, HATED, DULL))
    assert loved > dull > hated


@pytest.mark.parametrize("every", [1, 7, 64])
def test_predictions_do_not_depend_on_how_the_schedule_is_cut(new_model, every):
    rows = random_rows(150)
    late = np.random.default_rng(0).random(rows.labels.shape) < 0.2
    schedule = schedule_of(rows.labels, late=late)
    whole = train(new_model(), rows.batch, schedule)
    pieces = train(new_model(), rows.batch, schedule, range(0, length(schedule), every))
    np.testing.assert_allclose(pieces, whole, atol=ROUNDING)


@pytest.mark.parametrize("lag", [0, 5])
def test_a_prediction_ignores_its_own_and_later_labels(new_model, lag):
    rows = random_rows(200)
    flipped = rows.labels.copy()
    flipped[110:] = 1 - flipped[110:]
    honest, other = (
        train(new_model(), rows.batch, schedule_of(labels, lag))
        for labels in (rows.labels, flipped)
    )
    unaffected = 111 + lag
    np.testing.assert_array_equal(other[:unaffected], honest[:unaffected])
    assert (other[unaffected] != honest[unaffected]).all()


def test_a_loaded_snapshot_predicts_and_trains_on_identically(new_model):
    original = trained(new_model())
    restored = trained(new_model(seed=1), seed=5)  # whatever it knew must go
    tables.load(restored.tables(), tables.snapshot(original.tables()), whole=True)
    assert state_of(restored) == state_of(original)

    rows = random_rows(200, seed=2)
    schedule = schedule_of(rows.labels)
    np.testing.assert_array_equal(
        train(restored, rows.batch, schedule), train(original, rows.batch, schedule)
    )


def test_a_replica_needs_only_the_deltas_of_the_served_tables(new_model):
    model, replica, probe = new_model(), new_model(seed=1), random_rows(40, seed=9).batch
    served, copies = (
        {name: table for name, table in one.tables().items() if table.served}
        for one in (model, replica)
    )
    for round_, count in enumerate([100, 100, 3]):
        trained(model, count, round_)
        delta = tables.snapshot(served, at_least=tables.CHANGED)
        tables.mark_shipped(served, delta)
        tables.load(copies, delta, whole=False)
        np.testing.assert_array_equal(predict(replica, probe), predict(model, probe))


def test_a_score_does_not_depend_on_the_other_rows_of_its_batch(new_model):
    model, batch = trained(new_model()), random_rows(12, seed=1).batch
    alone = [predict(model, take(batch, np.array([row]))) for row in range(12)]
    np.testing.assert_allclose(np.concatenate(alone), predict(model, batch), atol=ROUNDING)


def test_candidates_that_share_a_user_score_as_they_would_alone(new_model):
    model, batch = trained(new_model()), random_rows(12, seed=1).batch
    batch = batch._replace(views=take(batch.views, np.repeat([0, 1, 0], 4)))
    alone = [predict(model, take(batch, np.array([row]))) for row in range(12)]
    np.testing.assert_allclose(np.concatenate(alone), predict(model, batch), atol=ROUNDING)


def test_unseen_ids_with_no_history_or_attributes_get_probabilities(new_model):
    batch = Batch.blank(40, HISTORY)
    batch.item[:] = batch.views.facts["user"] = keys_of(f"new-{n}" for n in range(40))
    batch.views.facts["since_shown_ms"] = batch.views.facts["variance"] = -1
    for model in (new_model(), trained(new_model())):
        before = predict(model, batch)
        learning = train(model, batch, schedule_of(np.ones((40, len(BUILT_IN)), np.float32)))
        scores = np.concatenate([before, learning, predict(model, batch)])
        assert ((scores > 0) & (scores < 1)).all()


def test_an_empty_batch_gives_no_scores_and_changes_nothing(new_model):
    model, empty = trained(new_model()), Batch.blank(0, HISTORY)
    before = state_of(model)
    assert predict(model, empty).shape == (0, 3)
    assert train(model, empty, schedule_of(np.zeros((0, len(BUILT_IN)), np.float32))).shape == (
        0,
        3,
    )
    model.flush()
    assert state_of(model) == before


def test_the_same_seed_gives_the_same_model(new_model):
    assert state_of(trained(new_model(seed=3))) == state_of(trained(new_model(seed=3)))


@pytest.mark.parametrize("top", [0, 1])
def test_candidates_are_scored_for_the_top_position(new_model, top):
    model, rows = new_model(), random_rows(1500)
    rows.labels[:, CLICKS] = rows.batch.position == 0
    rows.batch.position[:] += top
    train(model, rows.batch, schedule_of(rows.labels))

    probe = random_rows(50, seed=1).batch
    scores = predict(model, probe)
    assert scores[:, 0].mean() > 0.75
    np.testing.assert_array_equal(predict(model, probe._replace(position=np.full(50, 2))), scores)


def test_corrections_restore_the_calibration_that_late_feedback_spoils(new_model):
    rows, probe = random_rows(4000), random_rows(600, seed=1)
    late = np.random.default_rng(0).random(rows.labels.shape) < 0.5
    corrected, uncorrected = new_model(), new_model()
    train(corrected, rows.batch, schedule_of(rows.labels, late=late))
    train(uncorrected, rows.batch, schedule_of(rows.labels * ~late))

    rates = CHANCES[probe.taste].mean(0)
    for head in (CLICKS, DISLIKES):
        assert predict(uncorrected, probe.batch)[:, head].mean() < 0.7 * rates[head]
        mean = predict(corrected, probe.batch)[:, head].mean()
        assert mean == pytest.approx(rates[head], rel=0.15)
