"""The contract of a ranking model."""

from collections.abc import Callable, Mapping
from typing import Protocol

from freshrank.kernels.columns import Array
from freshrank.kernels.tables import Table
from freshrank.models.base import Reasons, Scores
from freshrank.models.prescoring import Prescorer
from freshrank.schema.features import Batch, Schedule


class Model(Protocol):
    """A whole ranking model, as the trainer and the workers use it.

    `logged` is always [rows, `logged_width`] float32.
    """

    @property
    def logged_width(self) -> int:
        """How many features the model logs about a row when it is shown, to learn from later."""

    @property
    def prescorer(self) -> Prescorer | None:
        """Its first pass over many items, if it has one."""

    def predict(self, batch: Batch) -> Scores:
        """Score candidates for the first position, without changing any state."""

    def explain(self, batch: Batch) -> Reasons:
        """The parts of `predict` that can be read, likewise without changing any state."""

    def log_features(self, batch: Batch, logged: Array) -> Scores:
        """Fill in rows and `logged` as `learn` does when they are shown, and change nothing."""

    def rescore(self, batch: Batch, logged: Array) -> Scores:
        """Score rows as they stood when `learn` predicted them, with the weights of now."""

    def learn(self, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
        """Walk the schedule, and return a score for each of its PREDICT steps.

        A prediction depends only on the steps before it, however they were cut into calls.
        Predicting fills in the row and `logged`; pass both back when its labels arrive.
        An OWN_ONLY PREDICT step with NaN for labels only asks about its row, and leaves no trace.
        """

    def is_skimmed(self, logged: Array) -> Array:
        """[rows] bool: those of a busy feed that only the model's cheap parts learn from."""

    def spare_predictions(self) -> None:
        """From now on, `learn` scores a skimmed row as NaN. What it learns stays the same."""

    def see_share(self, share: float) -> None:
        """Its rows are only this share of the feed, above 0, as other trainers have the rest."""

    def flush(self) -> None:
        """Train on a minibatch that is not yet full, so that the tables hold all there is."""

    def tables(self) -> Mapping[str, Table]:
        """All of the model's state."""


def served(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Those that scoring needs, and that a worker is therefore sent."""
    return {name: table for name, table in tables.items() if table.served}


Teach = Callable[[Model, Batch, Array, Schedule], Scores]


def teach(model: Model, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
    """The plain `Teach`. Any other must have the same effect on its arguments."""
    return model.learn(batch, logged, schedule)
