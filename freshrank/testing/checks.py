"""The checks of the conformance suite. Each is named for the promise that it tries."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from freshrank.config import load_settings
from freshrank.config.feedback import FeedbackKind
from freshrank.core.bundle import count_dropped
from freshrank.errors import FreshrankError
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, concat, flatten, length, take
from freshrank.models.protocol import Model, served
from freshrank.models.registry import build_model
from freshrank.schema.features import Batch
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD
from freshrank.schema.keys import keys_of
from freshrank.testing.rows import (
    DULL,
    HATED,
    LOVED,
    Rows,
    predict,
    random_rows,
    schedule_of,
    train,
)

_ROUNDING = 1e-4  # float32 sums differ with the shape of a matrix product
# Before a BatchNorm, a bias has only rounding errors for a gradient, and Adam follows them.
_DRIFT = 5e-3
_ROW_ALONE = "In eval mode, a row's logits must depend on that row alone."
_ALL_STATE = "Keep all state in parameters and persistent buffers, and draw only from torch."


class Subject:
    """Builds small models of one ranker, and rows that fit them."""

    def __init__(self, ranker: type | str, **settings: Any) -> None:
        given = load_settings(**{"history": 6} | settings, model=ranker)
        deep = replace(given.deep, minibatch=32, embedding_rows=1 << 10, counter_rows=1 << 15)
        small = {"wide": replace(given.wide, rows=1 << 15), "deep": deep}
        self.settings = given.model_copy(update=small)
        self.name, self.heads = given.model, len(given.heads)

    def new(self, **settings: Any) -> Model:
        return build_model(self.settings.model_copy(update=settings), "cpu")

    def rows(self, count: int, seed: int = 0) -> Rows:
        return random_rows(count, self.heads, self.settings.history, seed)

    def trained(self, model: Model | None = None, count: int = 300, seed: int = 0) -> Model:
        model, rows = model or self.new(), self.rows(count, seed)
        train(model, rows.batch, schedule_of(rows.labels))
        model.flush()
        return model


CHECKS: dict[str, Callable[[Subject], None]] = {}


def _check(function: Callable[[Subject], None]) -> Callable[[Subject], None]:
    CHECKS[function.__name__] = function
    return function


def _demand(holds: object, otherwise: str) -> None:
    """An `assert` would vanish under `python -O`."""
    if not holds:
        raise AssertionError(otherwise)


def _close(found: Array, expected: Array, within: float, advice: str) -> None:
    error = np.abs(found - expected).max(initial=0)
    _demand(error <= within, f"off by {error:.2g}, where {within:.2g} is allowed. {advice}")


def _state(model: Model) -> dict[str, bytes]:
    """Every row of every table, whatever its mark."""
    whole = tables.snapshot(model.tables(), at_least=tables.BLANK)
    return {name: array.tobytes() for name, array in whole.items()}


def _same(found: dict[str, bytes], expected: dict[str, bytes], advice: str) -> None:
    changed = [name.removesuffix(".values") for name in expected if found[name] != expected[name]]
    _demand(not changed, f"these differ: {', '.join(changed)}. {advice}")


def _none_dropped(model: Model) -> None:
    dropped = count_dropped(model.tables())
    _demand(not dropped, f"{dropped} steps were dropped, as a gradient or a buffer was not finite.")


def _loaded(model: Model, source: Model) -> Model:
    tables.load(model.tables(), tables.snapshot(source.tables()), whole=True)
    return model


@_check
def predicting_changes_nothing(subject: Subject) -> None:
    asked, unasked, batch = subject.trained(), subject.trained(), subject.rows(40, 1).batch

    def state() -> dict[str, bytes]:
        return _state(asked) | {name: one.tobytes() for name, one in flatten(batch, "rows").items()}

    before, first = state(), predict(asked, batch)
    advice = "Change state, and draw at random, only when self.training is true."
    _same(state(), before, advice)
    _close(predict(asked, batch), first, 0, advice)
    _same(_state(subject.trained(asked, seed=2)), _state(subject.trained(unasked, seed=2)), advice)


@_check
def every_head_learns_which_items_get_its_feedback(subject: Subject) -> None:
    """At any one moment a model follows the luck of its last labels, so it is allowed more."""
    model, rows, probe = subject.new(), subject.rows(4000), subject.rows(300, 1)
    as_shown = train(model, rows.batch, schedule_of(rows.labels))[2000:]
    _none_dropped(model)
    advice = "Return logits, and keep any loss least at the true chance."
    for found, truth, taste, within in [
        (as_shown, rows.labels[2000:], rows.taste[2000:], 0.07),
        (predict(model, probe.batch), probe.chances, probe.taste, 0.2),
    ]:
        means, true = (np.array([x[taste == n].mean(0) for n in range(3)]) for x in (found, truth))
        _close(means[:, :-1], true, within, advice)
        _demand(means[LOVED, -1] > means[DULL, -1] > means[HATED, -1], "`score` is out of order.")


@_check
def gradients_reach_the_network(subject: Subject) -> None:
    """The linear models would hide a network that learns nothing."""
    before, after = _state(subject.new()), _state(subject.trained())
    trained = [name for name in before if name.startswith(("network.weights", "embeddings.vec"))]
    _demand(
        not trained or any(before[name] != after[name] for name in trained),
        "no weight has changed. The logits must follow from the parameters or the embeddings.",
    )


@_check
def predictions_do_not_depend_on_how_the_stream_is_cut(subject: Subject) -> None:
    rows, model = subject.rows(150), subject.new()
    late = np.random.default_rng(0).random(rows.labels.shape) < 0.2
    schedule = schedule_of(rows.labels, late=late)
    whole = train(model, rows.batch, schedule)
    within = _DRIFT if "network.buffers" in model.tables() else _ROUNDING
    for every in (1, 7, 64):
        pieces = train(subject.new(), rows.batch, schedule, range(0, length(schedule), every))
        _close(pieces, whole, within, _ROW_ALONE)


@_check
def a_prediction_ignores_its_own_label_and_later_ones(subject: Subject) -> None:
    rows = subject.rows(200)
    flipped = rows.labels.copy()
    flipped[110:] = 1 - flipped[110:]
    for lag in (0, 5):
        honest, other = (
            train(subject.new(), rows.batch, schedule_of(labels, lag))
            for labels in (rows.labels, flipped)
        )
        _close(other[: 111 + lag], honest[: 111 + lag], 0, _ALL_STATE)
        _demand((other[111 + lag, :2] != honest[111 + lag, :2]).all(), "a label had no effect.")


@_check
def a_prediction_ignores_later_rows(subject: Subject) -> None:
    rows, others = subject.rows(96, 1), subject.rows(96, 2)
    mixed = concat([take(rows.batch, np.arange(70)), take(others.batch, np.arange(70, 96))])
    honest, other = (
        train(subject.trained(), batch, schedule_of(rows.labels, lag=0))
        for batch in (rows.batch, mixed)
    )
    _close(other[:70], honest[:70], _ROUNDING, _ROW_ALONE)


@_check
def a_score_does_not_depend_on_the_rows_beside_it(subject: Subject) -> None:
    model, apart = subject.trained(), subject.rows(12, 1).batch
    sharing = apart._replace(views=take(apart.views, np.repeat([0, 1, 0], [5, 4, 3])))
    for batch in (apart, sharing):
        alone = [predict(model, take(batch, np.array([row]))) for row in range(12)]
        _close(np.concatenate(alone), predict(model, batch), _ROUNDING, _ROW_ALONE)


@_check
def a_restored_model_predicts_and_trains_on_identically(subject: Subject) -> None:
    original, rows = subject.trained(), subject.rows(200, 2)
    restored = _loaded(subject.trained(count=200, seed=5), original)  # whatever it knew must go
    _same(_state(restored), _state(original), _ALL_STATE)
    schedule = schedule_of(rows.labels)
    _close(
        train(restored, rows.batch, schedule), train(original, rows.batch, schedule), 0, _ALL_STATE
    )


@_check
def a_worker_serves_the_trainers_function(subject: Subject) -> None:
    """It gets only the deltas of the served tables."""
    model, replica, probe = subject.new(), subject.new(seed=1), subject.rows(40, 9).batch
    own, copies = served(model.tables()), served(replica.tables())
    for seed, count in enumerate([100, 100, 3]):
        subject.trained(model, count, seed)
        delta = tables.snapshot(own, at_least=tables.CHANGED)
        tables.mark_shipped(own, delta)
        tables.load(copies, delta, whole=False)
        _close(predict(replica, probe), predict(model, probe), 0, _ALL_STATE)


@_check
def the_same_seed_gives_the_same_model(subject: Subject) -> None:
    first, second = (_state(subject.trained(subject.new(seed=3))) for _ in range(2))
    _same(first, second, _ALL_STATE)


@_check
def a_minibatch_may_have_one_row_or_none(subject: Subject) -> None:
    model, empty = subject.trained(), subject.rows(0).batch
    before = _state(model)
    _demand(predict(model, empty).shape == (0, subject.heads + 1), "no rows must give no scores.")
    _same(_state(subject.trained(model, 0)), before, "No rows must change nothing.")
    for count in (1, 2, 1):
        subject.trained(model, count, seed=count)
    _none_dropped(model)


@_check
def newcomers_with_no_history_get_probabilities(subject: Subject) -> None:
    batch = Batch.blank(40, subject.settings.history)
    batch.item[:] = batch.views.facts["user"] = keys_of(f"new-{n}" for n in range(40))
    batch.views.facts["since_shown_ms"] = batch.views.facts["variance"] = -1
    for model in (subject.new(), subject.trained()):
        before = predict(model, batch)
        learning = train(model, batch, schedule_of(np.ones((40, subject.heads), np.float32)))
        found = np.concatenate([before, learning, predict(model, batch)])
        chances = found[:, : len(BUILT_IN)]
        is_sound = np.isfinite(found).all() and ((chances > 0) & (chances < 1)).all()
        _demand(is_sound, "a prediction is not between 0 and 1. A sequence may be empty.")
        _none_dropped(model)


@_check
def candidates_are_scored_for_the_top_position(subject: Subject) -> None:
    for top in (0, 1):
        model, rows, probe = subject.new(), subject.rows(1500), subject.rows(50, 1).batch
        rows.labels[:, CLICK_HEAD] = rows.batch.position == 0
        rows.batch.position[:] += top
        train(model, rows.batch, schedule_of(rows.labels))
        found, advice = predict(model, probe), "Only rows at the top were clicked."
        _close(found[:, CLICK_HEAD].mean(), np.ones(1), 0.25, advice)
        _close(predict(model, probe._replace(position=np.full(50, 2))), found, 0, advice)


@_check
def corrections_restore_the_calibration_that_late_feedback_spoils(subject: Subject) -> None:
    rows = subject.rows(4000)
    late = np.random.default_rng(0).random(rows.labels.shape) < 0.5
    whole, halved = (
        train(subject.new(), rows.batch, schedule)[2000:, :-1].mean(0) / rows.labels[2000:].mean(0)
        for schedule in (schedule_of(rows.labels, late=late), schedule_of(rows.labels * ~late))
    )
    _demand((halved < 0.7).all(), "it predicts feedback that it was never given.")
    _close(whole, np.ones(1), 0.15, "That is each head's mean, as a share of its rate.")


@_check
def a_kind_of_feedback_can_come_and_go(subject: Subject) -> None:
    """A ranker that can be built only for the present kinds is excused."""
    added = "a" + min(["z", *subject.settings.feedback])[:8]
    settings = subject.settings.model_copy(
        update={"feedback": subject.settings.feedback | {added: FeedbackKind()}}
    )
    try:
        wider = build_model(settings, "cpu")
    except FreshrankError:
        return
    model, probe = subject.trained(), subject.rows(40, 1).batch
    column, expected = [head.name for head in settings.heads].index(added), predict(model, probe)
    advice = "Give each head its own logit, and the same number of weights."
    try:
        _loaded(wider, model)
    except ValueError as error:
        raise AssertionError(f"its weights do not fit with one more head. {advice}") from error
    _close(np.delete(predict(wider, probe), column, 1), expected, _ROUNDING, advice)
    _close(predict(_loaded(subject.new(), wider), probe), expected, _ROUNDING, advice)
