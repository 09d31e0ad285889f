"""Scores each slate of a log as a live list would have been scored.

A row's own prediction knows its logged position, and which rows of its slate came before it. That
is right for its chance of a click, but it would hand the model the logged order and its position
bias. So each row of a slate is also asked about beforehand, as if it stood at the top.
"""

import numpy as np

from freshrank.embedded.asking import Questions, ask, impressions_of
from freshrank.kernels.columns import Array, take
from freshrank.kernels.key_index import numbered
from freshrank.models.base import Scores
from freshrank.models.protocol import Model, Teach, teach
from freshrank.schema.features import NO_POSITION, Batch, Schedule


def first_alike(one: Array, other: Array) -> Array:
    """For each row, the first row that has the same two keys, such as a user and a time."""
    numbers, firsts = numbered(numbered(one).numbers * len(one) + numbered(other).numbers)
    found: Array = firsts[numbers]
    return found


def in_slates(slates: Array) -> Array:
    """The rows that are not alone in their slate, given a number for each row's slate."""
    return np.flatnonzero(np.bincount(slates)[slates] > 1)


class SlateScorer:
    """A `Teach` that adds those questions to the schedule. They change nothing that is learned."""

    def __init__(self, heads: int) -> None:
        self.inner: Teach = teach  # is given the schedule with the questions in it
        self.ranked = np.zeros((0, heads))  # the answers for the last impressions predicted
        self.model: Model | None = None  # that gave them
        self._own = self._asked = np.zeros(0, np.int64)
        self._top = NO_POSITION

    def __call__(self, model: Model, batch: Batch, logged: Array, schedule: Schedule) -> Scores:
        rows, facts = schedule.row[impressions_of(schedule)], batch.views.facts
        known = np.append(batch.position[rows], self._top)
        if len(known := known[known != NO_POSITION]):
            self._top = int(known.min())
        firsts = first_alike(facts["user"][rows], facts["ts"][rows])
        asked = in_slates(firsts)
        # A slate's questions go ahead of its first row, where none of the slate has left a trace.
        asked = asked[np.argsort(firsts[asked], kind="stable")]
        own, leads = rows[asked], firsts[asked]
        questions = Questions(
            leads,
            batch.item[own],
            np.full(len(own), self._top),
            take(batch.attributes, own),
            # An item that a slate has twice does not count as seen before.
            batch.exposure[own[first_alike(leads, batch.item[own])]],
            take(batch.features, own),
            take(batch.views.context, own),
        )
        scores, is_answer = ask(self.inner, model, batch, logged, schedule, questions)
        self._own = np.flatnonzero(~is_answer)
        self._asked = self._own.copy()
        self._asked[asked] = np.flatnonzero(is_answer)
        self.ranked, self.model = scores.predicted[self._asked], model
        return take(scores, self._own)

    def split(self, predicted: Array) -> tuple[Array, Array]:
        """From a row for each PREDICT step that `inner` was last given, to one for each impression:
        as it was logged, and as it is ranked. They are the same for one that is in no slate."""
        return predicted[self._own], predicted[self._asked]
