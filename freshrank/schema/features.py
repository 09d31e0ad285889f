"""What every model is given, and what it promises."""

import math
from collections.abc import Mapping
from enum import IntEnum
from typing import TYPE_CHECKING, NamedTuple, Protocol

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.kernels.jit import kernel, routine
from freshrank.kernels.tables import Table

if TYPE_CHECKING:
    from freshrank.models.features.crosses import Features

# A user's three sequences. The first two also number a model's heads and a row's labels.
CLICKS, DISLIKES, UNCLICKS = range(3)
HEADS = 2
NO_POSITION = -1

USER_STATS = np.dtype(
    [
        ("user", "<i8"),
        ("ts", "<i8"),
        ("since_shown_ms", "<i8"),  # -1 before the first impression
        ("outcomes", "<i8", (HEADS,)),  # a bit for each closed impression, the newest lowest
        ("closed", "<i8"),  # impressions whose window has closed
        ("open", "<i8"),  # and those still waiting
        ("variance", "<f4"),  # of the click gaps, in square seconds; -1 while unknown
        ("uniform", "<i4"),
    ]
)


class UserFeatures(NamedTuple):
    """Users as they stood at one moment each."""

    facts: Array  # FACTS
    history: Array  # [rows, sequence, length] item keys, the newest first, padded with 0
    ages_s: Array  # the same shape: how long before `facts["ts"]` each one happened
    context: Ragged  # tokens
    profile: Ragged  # tokens of the user's attributes

    @staticmethod
    def blank(rows: int, history: int) -> "UserFeatures":
        return UserFeatures(
            np.zeros(rows, USER_STATS),
            np.zeros((rows, 3, history), np.int64),
            np.zeros((rows, 3, history), np.float32),
            Ragged.blank(rows),
            Ragged.blank(rows),
        )


class Batch(NamedTuple):
    """Each row is one item shown, or about to be shown, to one user."""

    views: UserFeatures
    item: Array
    position: Array
    attributes: Ragged  # tokens of the item's attributes

    @staticmethod
    def blank(rows: int, history: int) -> "Batch":
        zeros = np.zeros(rows, np.int64)
        return Batch(UserFeatures.blank(rows, history), zeros, zeros.copy(), Ragged.blank(rows))


class Operation(IntEnum):
    PREDICT = 0  # the row is shown
    LEARN = 1  # its window has closed with these labels
    CORRECT = 2  # these labels, learned as false, have turned out true


# Added to an action whose user has had their say: it changes only what is that user's own.
OWN_ONLY = 4


class Schedule(NamedTuple):
    """What happened to a batch's rows, in the order in which it happened."""

    operation: Array  # int8
    row: Array
    labels: Array  # [steps, HEADS] float32

    @staticmethod
    def predicting(rows: int) -> "Schedule":
        labels = np.zeros((rows, HEADS), np.float32)
        return Schedule(np.zeros(rows, np.int8), np.arange(rows), labels)

    def taking(self, operation: Operation) -> Array:
        """The steps with this action, whether or not they are OWN_ONLY."""
        return np.flatnonzero(self.operation & ~OWN_ONLY == operation.value)


class Scores(NamedTuple):
    p_click: Array
    p_dislike: Array
    score: Array

    @staticmethod
    def from_logits(logits: Array, dislike_weight: float) -> "Scores":
        """`score` is the chance of a click when a dislike weighs as much as several unclicks.

        It follows from the two heads if they are independent. A third logit corrects its odds.
        """
        columns = np.empty((len(Scores._fields), len(logits)))
        _score(np.ascontiguousarray(logits, np.float64), float(dislike_weight), columns)
        return Scores(*columns)


@kernel
def _score(logits: Array, dislike_weight: float, out: Array) -> None:
    for row in range(len(logits)):
        click, dislike = odds_of(logits[row, CLICKS]), odds_of(logits[row, DISLIKES])
        p_click, p_dislike = click / (1 + click), dislike / (1 + dislike)
        liked = p_click * (1 - p_dislike)
        for extra in range(HEADS, logits.shape[1]):
            liked *= odds_of(logits[row, extra])
        unliked = (1 - p_click) * (1 - p_dislike) + dislike_weight * p_dislike
        out[0, row], out[1, row], out[2, row] = p_click, p_dislike, liked / (liked + unliked)


@routine
def odds_of(logit: float) -> float:
    """Never so extreme that a probability rounds to 0 or 1. NaN stays NaN."""
    return math.exp(math.copysign(30.0, logit) if abs(logit) > 30 else logit)


class Reasons(NamedTuple):
    """What went into the scores of a batch of candidates."""

    batch: Batch  # with its numbers bucketed
    features: "Features"
    logits: Array  # [features, HEADS]: what each adds through the wide part
    attention: Array | None  # shaped like the history: each item's share of its sequence


class Model(Protocol):
    """A ranker. `tests/models/test_conformance.py` holds every model to this contract."""

    @property
    def notes_width(self) -> int:
        """How many numbers the model notes about a row when it is shown."""

    def predict(self, batch: Batch) -> Scores:
        """Score candidates for the first position, without changing any state."""

    def explain(self, batch: Batch) -> Reasons:
        """The parts of `predict` that can be read, likewise without changing any state."""

    def note(self, batch: Batch, notes: Array) -> Scores:
        """Fill in rows and their notes as `learn` does when they are shown, and change nothing."""

    def rescore(self, batch: Batch, notes: Array) -> Scores:
        """Score rows as they stood when `learn` predicted them, with the weights of now."""

    def learn(self, batch: Batch, notes: Array, schedule: Schedule) -> Scores:
        """Walk the schedule, and return a score for each of its PREDICT steps.

        A prediction depends only on the steps before it, however they were cut into calls.
        Predicting fills in the row and its `notes`; pass both back when its labels arrive.
        """

    def flush(self) -> None:
        """Train on a minibatch that is not yet full, so that the tables hold all there is."""

    def tables(self) -> Mapping[str, Table]:
        """All of the model's state."""
