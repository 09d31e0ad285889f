"""Asks a model about further rows in the middle of a batch that it learns, leaving no trace."""

from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Columns, Ragged, concat, length, take
from freshrank.kernels.key_index import numbered
from freshrank.models.base import Scores
from freshrank.models.protocol import Model, Teach
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule, UserFeatures


class Questions(NamedTuple):
    """Rows to score, each for an impression's user and just before that impression.

    The columns after the first are as in a `Batch` that no model has been given yet.
    """

    before: Array  # [questions], ascending: indices into `impressions_of`
    item: Array
    position: Array
    attributes: Ragged
    exposure: Array
    features: Ragged
    context: Ragged


def impressions_of(schedule: Schedule) -> Array:
    """The steps that predict a row which was really shown."""
    steps = schedule.taking(Operation.PREDICT)
    shown: Array = steps[~np.isnan(schedule.labels[steps, 0])]
    return shown


def ask(
    teach: Teach,
    model: Model,
    batch: Batch,
    logged: Array,
    schedule: Schedule,
    questions: Questions,
) -> tuple[Scores, Array]:
    """Teach the schedule. Return its scores with the answers among them, and which those are."""
    at, size = impressions_of(schedule)[questions.before], length(batch)
    predicting = schedule.taking(Operation.PREDICT)
    is_answer = np.insert(np.zeros(len(predicting), bool), predicting.searchsorted(at), True)
    if not len(at):
        return teach(model, batch, logged, schedule), is_answer

    # Rows stay in the order of their steps, as numbers are bucketed by the rows before them.
    rows = np.insert(schedule.row, at, size + np.arange(len(at)))
    numbers, firsts = numbered(rows)
    rows, views = rows[firsts], batch.views
    viewed = np.append(np.arange(size), schedule.row[at])[rows]

    def both(shown: Columns, asked: Columns) -> Columns:
        return take(concat([shown, asked]), rows)

    longer = Batch(
        UserFeatures(
            facts=views.facts[viewed],
            history=views.history[viewed],
            ages_s=views.ages_s[viewed],
            context=both(views.context, questions.context),
            profile=take(views.profile, viewed),
        ),
        *(both(getattr(batch, name), getattr(questions, name)) for name in Batch._fields[1:]),
    )
    steps = Schedule(
        np.insert(schedule.operation, at, Operation.PREDICT + OWN_ONLY),
        numbers,
        np.insert(schedule.labels, at, np.nan, axis=0),
    )
    own_logged = logged[viewed]
    scores, real = teach(model, longer, own_logged, steps), np.flatnonzero(rows < size)
    copy_back(longer, own_logged, real, batch, logged, rows[real])
    return scores, is_answer


def copy_back(
    copy: Batch, own_logged: Array, own_rows: Array, batch: Batch, logged: Array, rows: Array
) -> None:
    """Give rows of a batch what a model has filled in on their copies."""
    logged[rows] = own_logged[own_rows]
    for tokens, filled in zip(_tokens(batch), _tokens(copy), strict=True):
        own = take(filled, own_rows)
        shifts = np.repeat(tokens.starts[rows] - own.starts[:-1], own.sizes)
        tokens.values[shifts + np.arange(len(shifts))] = own.values


def _tokens(batch: Batch) -> tuple[Ragged, ...]:
    return batch.attributes, batch.features, batch.views.context, batch.views.profile
