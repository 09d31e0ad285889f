"""Simulated rows for the conformance suite, and a way to train on them as the trainer does."""

import copy
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged, length, take
from freshrank.messages import Attributes
from freshrank.models.base import Scores
from freshrank.models.protocol import Model
from freshrank.schema.events import tokens_of
from freshrank.schema.features import Batch, Operation, Schedule
from freshrank.schema.keys import keys_of

USERS = keys_of(f"user-{n}" for n in range(20))
ITEMS = keys_of(f"item-{n}" for n in range(12))
LOVED, HATED, DULL = range(3)  # an item's number modulo 3
# For each of those: the chance of a click, of a dislike, and of any other kind of feedback.
_CHANCES = np.array([[0.8, 0.02, 0.1], [0.1, 0.5, 0.1], [0.1, 0.02, 0.5]])


class Rows(NamedTuple):
    """Simulated impressions, with their labels and the truth behind those."""

    batch: Batch
    labels: Array  # [rows, heads] float32
    chances: Array  # [rows, heads]
    taste: Array  # [rows] LOVED, HATED or DULL


def random_rows(count: int, heads: int, history: int, seed: int) -> Rows:
    """Every column is filled, but the labels depend on the item alone."""
    random = np.random.default_rng(seed)
    item = random.integers(len(ITEMS), size=count)
    batch = Batch.blank(count, history)
    views, facts = batch.views, batch.views.facts
    facts["user"] = random.choice(USERS, count)
    facts["ts"] = 1_767_225_600_000 + 1000 * np.arange(count)
    facts["since_shown_ms"] = random.integers(-1, 60_000, count)
    facts["outcomes"] = random.integers(256, size=facts["outcomes"].shape)
    facts["closed"], facts["variance"] = 8, random.uniform(0, 100, count)
    facts["uniform"] = random.integers(2, size=count)
    filled = np.arange(history) < random.integers(history + 1, size=(count, 3, 1))
    views.history[:] = random.choice(ITEMS, filled.shape) * filled
    views.ages_s[:] = random.uniform(1, 100, filled.shape).cumsum(2) * filled
    contexts = [{"tab": f"tab-{n % 3}", "load": n + 0.5} for n in random.integers(50, size=count)]
    profiles: list[Attributes] = [{"country": f"c{user % 4}"} for user in facts["user"]]
    attributes = [{"tags": ["a", "b"][: n % 2 + 1], "length": n + 0.5} for n in item.tolist()]
    views = views._replace(
        context=Ragged.of([tokens_of("context", one) for one in contexts]),
        profile=Ragged.of([tokens_of("user", one) for one in profiles]),
    )
    tokens = Ragged.of([tokens_of("item", one) for one in attributes])
    chances = _CHANCES[item % 3][:, np.minimum(np.arange(heads), 2)]
    labels = (random.random((count, heads)) < chances).astype(np.float32)
    batch = Batch.of(views, ITEMS[item], random.integers(3, size=count), tokens)
    scores: list[Attributes] = [{"score": n + 0.5} if n % 2 else {} for n in range(count)]
    batch = batch._replace(features=Ragged.of([tokens_of("candidate", one) for one in scores]))
    return Rows(batch, np.ascontiguousarray(labels), chances, item % 3)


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
    """Call `learn` once for each piece of the schedule. Return the figures of each PREDICT."""
    batch = copy.deepcopy(batch)
    logged = np.zeros((length(batch), model.logged_width), np.float32)
    scores = []
    for start, stop in pairwise([0, *cuts, length(schedule)]):
        piece = take(schedule, np.arange(start, stop))
        rows, row = np.unique(piece.row, return_inverse=True)
        part, own_logged = take(batch, rows), logged[rows]
        scores.append(_figures(model.learn(part, own_logged, piece._replace(row=row))))
        logged[rows] = own_logged
        for whole, filled in zip(_token_columns(batch), _token_columns(part), strict=True):
            for index, number in enumerate(rows):
                whole.row(number)[:] = filled.row(index)
    return np.concatenate(scores)


def predict(model: Model, batch: Batch) -> Array:
    return _figures(model.predict(batch))


def _figures(scores: Scores) -> Array:
    """[rows, heads + 1]: each head's prediction, then `score`."""
    return np.column_stack([scores.predicted, scores.score])


def _token_columns(batch: Batch) -> tuple[Ragged, ...]:
    return batch.attributes, batch.views.context, batch.views.profile, batch.features
