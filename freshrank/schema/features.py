"""What every model is given: users' features, batches of shown items, and their labels."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from freshrank.kernels.columns import Array, Ragged
from freshrank.schema.heads import BUILT_IN

# The indices of a user's three sequences.
CLICKS, DISLIKES, UNCLICKS = range(3)
NO_POSITION = -1

USER_STATS = np.dtype(
    [
        ("user", "<i8"),
        ("ts", "<i8"),
        ("since_shown_ms", "<i8"),  # -1 before the first impression
        # For clicks and dislikes, a bit for each closed impression, the newest lowest.
        ("outcomes", "<i8", (len(BUILT_IN),)),
        ("closed", "<i8"),  # impressions whose window has closed
        ("open", "<i8"),  # and those still waiting
        ("variance", "<f4"),  # of the click gaps, in square seconds; -1 while unknown
        ("uniform", "<i4"),
    ]
)

# One user's past with one item. The times are -1 for never.
EXPOSURE = np.dtype([("shown", "<i4"), ("since_shown_s", "<f4"), ("since_clicked_s", "<f4")])
SEEN = np.dtype([("item", "<i8"), *EXPOSURE.descr])


def unexposed(rows: int) -> Array:
    """[rows] EXPOSURE of items that were never shown or clicked."""
    exposure = np.zeros(rows, EXPOSURE)
    exposure["since_shown_s"] = exposure["since_clicked_s"] = -1
    return exposure


class UserFeatures(NamedTuple):
    """A batch of users' features, each as of one time."""

    facts: Array  # [rows] USER_STATS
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
    """A model's input: each row is one item shown, or about to be shown, to one user."""

    views: UserFeatures
    item: Array  # [rows] keys
    position: Array  # [rows], from 0, or NO_POSITION
    attributes: Ragged  # tokens of the item's attributes
    exposure: Array  # [rows] EXPOSURE, from before this showing
    features: Ragged  # tokens of the features that came with this candidate

    @staticmethod
    def of(views: UserFeatures, item: Array, position: Array, attributes: Ragged) -> "Batch":
        """First showings, with no features of their own."""
        rows = len(item)
        return Batch(views, item, position, attributes, unexposed(rows), Ragged.blank(rows))

    @staticmethod
    def blank(rows: int, history: int) -> "Batch":
        zeros = np.zeros(rows, np.int64)
        return Batch.of(UserFeatures.blank(rows, history), zeros, zeros.copy(), Ragged.blank(rows))


class Operation(IntEnum):
    """What a model does with a row in one step of a `Schedule`."""

    PREDICT = 0  # the row is shown
    LEARN = 1  # its window has closed with these labels
    CORRECT = 2  # its labels, already learned, have changed by this much


# Added to an operation whose user has had their say: it changes only what is that user's own.
OWN_ONLY = 4


class Schedule(NamedTuple):
    """The steps that a model takes over a batch's rows, in the order in which they happened.

    Labels are raw values. In a LEARN step, that of a declared kind is NaN if it is not known.
    """

    operation: Array  # [steps] int8
    row: Array  # [steps]
    labels: Array  # [steps, heads] float32

    @staticmethod
    def predicting(rows: int) -> "Schedule":
        labels = np.zeros((rows, len(BUILT_IN)), np.float32)
        return Schedule(np.zeros(rows, np.int8), np.arange(rows), labels)

    def taking(self, operation: Operation) -> Array:
        """The steps with this operation, whether or not they are OWN_ONLY."""
        return np.flatnonzero(self.operation & ~OWN_ONLY == operation.value)
