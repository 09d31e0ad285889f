"""What every model is given: users' features, batches of shown items, and their labels."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged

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

    def with_history(self, length: int) -> "UserFeatures":
        """With the sequences cut or padded to that length."""
        if self.history.shape[2] == length:
            return self
        padding = (0, 0), (0, 0), (0, max(length - self.history.shape[2], 0))
        history, ages_s = (
            np.pad(one[..., :length], padding) for one in (self.history, self.ages_s)
        )
        return self._replace(history=history, ages_s=ages_s)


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
