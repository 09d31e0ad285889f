"""The trainer walks the examples in order: it predicts each impression, then learns its label."""

from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, concat, flatten, length, take, unflatten
from freshrank.config import Settings
from freshrank.core.item_learning import learn_items
from freshrank.core.knowledge import Knowledge
from freshrank.core.open_impressions import OpenImpressions, Shown
from freshrank.core.progress import Tally
from freshrank.examples import Examples, Step
from freshrank.models import tables
from freshrank.models.base import CLICKS, Action, Batch, Schedule, Scores
from freshrank.state.catalogue import Catalogue

_LOSS_MEMORY = 10_000  # labels
_ACTIONS = np.zeros(len(Step), np.int8)
_ACTIONS[[Step.CLOSED, Step.CLOSED_EARLY]] = Action.LEARN
_ACTIONS[Step.CORRECTED] = Action.CORRECT
_ACTIONS[Step.SHOWN] = Action.PREDICT


class Predictions(NamedTuple):
    serial: Array
    scores: Scores


class Trainer:
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.knowledge = Knowledge(settings, settings.device)
        self.tally = Tally()
        self.open = OpenImpressions()
        self._catalogue = catalogue
        self._no_rows = self._rows(Examples.none(settings.history), np.zeros(0, np.int64))

    def learn(self, examples: Examples) -> Predictions:
        """Return the prediction for each impression, made from the steps before it alone."""
        learn_items(self.knowledge, examples)
        kinds = examples.steps["kind"]
        chosen = np.flatnonzero(kinds != Step.CLICKED)
        steps, action = take(examples.steps, chosen), _ACTIONS[kinds[chosen]]
        shown, closed, corrected = (action == each for each in Action)

        # The rows of this call: new impressions, older ones that close now, and corrections.
        new = self._rows(examples, chosen[shown])
        older = self.open.pop(np.setdiff1d(steps["serial"][closed], new.serial))
        rows = concat([new, *older, self._rows(examples, chosen[corrected])])
        impressions = length(rows) - np.count_nonzero(corrected)
        by_serial = np.argsort(rows.serial[:impressions])
        row = np.empty(len(steps), np.int64)
        row[corrected] = np.arange(impressions, length(rows))
        row[~corrected] = by_serial[
            np.searchsorted(rows.serial[by_serial], steps["serial"][~corrected])
        ]

        labels = steps["labels"].astype(np.float32)
        scores = self.knowledge.model.learn(rows.batch, rows.notes, Schedule(action, row, labels))
        rows.predicted[: length(new)] = np.column_stack([scores.p_click, scores.p_dislike])
        self.open.add(take(rows, np.setdiff1d(np.arange(length(new)), row[closed])))
        self._tally(labels, closed, rows.predicted[row[closed], CLICKS])
        return Predictions(new.serial, scores)

    def flush(self) -> None:
        """Train on the minibatches that are not yet full."""
        self.knowledge.model.flush()
        if self.knowledge.unirec:
            self.knowledge.unirec.flush()

    def snapshot(self) -> tables.Snapshot:
        """The weights, optimiser state, counters and open impressions."""
        self.flush()
        open_rows = flatten(self.open.all(self._no_rows), "open")
        return tables.snapshot(self.knowledge.tables()) | open_rows

    def restore(self, snapshot: tables.Snapshot, tally: Tally) -> None:
        tables.load(self.knowledge.tables(), snapshot, whole=True)
        if self.knowledge.unirec:
            self.knowledge.unirec.drop_waiting()
        self.open = OpenImpressions()
        self.open.add(unflatten(snapshot, "open", self._no_rows))
        self.tally = tally

    def _rows(self, examples: Examples, chosen: Array) -> Shown:
        steps = take(examples.steps, chosen)
        batch = Batch(
            take(examples.views, steps["view_row"]),
            steps["item"].copy(),
            steps["position"].astype(np.int64),
            self._catalogue.attributes(steps["item"]),
        )
        return Shown.of(steps["serial"].copy(), batch, self.knowledge.model.notes_width)

    def _tally(self, labels: Array, closed: Array, p_click: Array) -> None:
        tally, learned = self.tally, self.tally.learned
        clicks, dislikes = np.count_nonzero(labels, axis=0).tolist()
        learned.impressions += len(p_click)
        learned.clicks += clicks
        learned.dislikes += dislikes
        if len(p_click):
            loss = float(-np.log(np.where(labels[closed, CLICKS], p_click, 1 - p_click)).mean())
            weight = min(len(p_click) / min(learned.impressions, _LOSS_MEMORY), 1)
            tally.log_loss = weight * loss + (1 - weight) * (tally.log_loss or 0)
