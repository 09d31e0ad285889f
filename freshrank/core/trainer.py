"""The trainer walks the examples in order: it predicts each impression, then learns its label."""

from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, concat, flatten, length, take, unflatten
from freshrank.config import Settings
from freshrank.core.item_learning import learn_items
from freshrank.core.knowledge import Knowledge
from freshrank.core.open_impressions import OpenImpressions, Shown
from freshrank.core.outage import OutageGuard
from freshrank.core.progress import Learned, Tally
from freshrank.examples import Examples, Step
from freshrank.models import tables
from freshrank.models.base import CLICKS, HEADS, Action, Batch, Schedule, Scores
from freshrank.state.catalogue import Catalogue

RECENT_ROWS = 256
_LOSS_MEMORY = 10_000  # labels
_ACTIONS = np.zeros(len(Step), np.int8)
_ACTIONS[[Step.CLOSED, Step.CLOSED_EARLY, Step.FORGOTTEN]] = Action.LEARN
_ACTIONS[Step.CORRECTED] = Action.CORRECT
_ACTIONS[Step.SHOWN] = Action.PREDICT


class Predictions(NamedTuple):
    serial: Array
    scores: Scores


class Labelled(NamedTuple):
    shown: Shown
    labels: Array


class Trainer:
    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.knowledge = Knowledge(settings, settings.device)
        self.tally = Tally()
        self.open = OpenImpressions()
        self.guard = OutageGuard(settings.window)
        self._catalogue = catalogue
        self._no_rows = self._rows(Examples.none(settings.history), np.zeros(0, np.int64))
        self.recent = self._no_labels = Labelled(self._no_rows, np.zeros((0, HEADS), np.float32))
        self.last_losses: Array = np.zeros(0)  # of the click labels in the last call to `learn`

    def learn(self, examples: Examples) -> Predictions:
        """Return the prediction for each impression, made from the steps before it alone."""
        learn_items(self.knowledge, examples)
        kinds = examples.steps["kind"]
        chosen = np.flatnonzero(kinds != Step.CLICKED)
        steps, action = take(examples.steps, chosen), _ACTIONS[kinds[chosen]]
        shown, closed = action == Action.PREDICT, action == Action.LEARN

        # The rows of this call: impressions and corrections in step order, then older impressions.
        fresh = self._rows(examples, chosen[~closed])
        row = np.empty(len(steps), np.int64)
        row[~closed] = np.arange(length(fresh))
        new = row[shown]
        older = self.open.pop(
            np.setdiff1d(steps["serial"][closed], fresh.serial[new], assume_unique=True)
        )
        rows = concat([fresh, *older])
        closable = np.append(new, np.arange(length(fresh), length(rows)))
        closable = closable[np.argsort(rows.serial[closable])]
        row[closed] = closable[np.searchsorted(rows.serial[closable], steps["serial"][closed])]

        everything = Schedule(action, row, steps["labels"].astype(np.float32))
        unfit = {
            "click_outage": self.guard.doubted(examples)[chosen],
            "forgotten": steps["kind"] == Step.FORGOTTEN,
        }
        schedule = self._without(everything, unfit)
        scores = self.knowledge.model.learn(rows.batch, rows.notes, schedule)
        rows.predicted[new] = np.column_stack([scores.p_click, scores.p_dislike])
        self.open.add(take(rows, np.setdiff1d(new, row[closed], assume_unique=True)))
        self._tally(rows, schedule)
        return Predictions(rows.serial[new], scores)

    def flush(self) -> None:
        """Train on the minibatches that are not yet full."""
        self.knowledge.model.flush()
        if self.knowledge.unirec:
            self.knowledge.unirec.flush()

    def snapshot(self) -> tables.Snapshot:
        """The weights, optimiser state, counters and open impressions."""
        self.flush()
        rows = flatten(self.open.all(self._no_rows), "open") | flatten(self.recent, "recent")
        return tables.snapshot(self._tables()) | rows

    def restore(self, snapshot: tables.Snapshot, tally: Tally) -> None:
        self.flush()
        tables.load(self._tables(), snapshot, whole=True)
        self.open = OpenImpressions()
        self.open.add(unflatten(snapshot, "open", self._no_rows))
        self.recent = unflatten(snapshot, "recent", self._no_labels)
        self.tally = tally

    def roll_back(self, snapshot: tables.Snapshot, then: Learned) -> None:
        """Take the weights and optimiser state of a snapshot, and keep the item counts of now."""
        self.flush()
        self.knowledge.load_weights(snapshot)
        self.tally.skip("rolled_back", self.tally.learned.events - then.events)
        self.tally.learned = then
        self.recent = self._no_labels  # they are what was undone, and must not judge the result

    def _tables(self) -> dict[str, tables.Table]:
        return self.knowledge.tables() | tables.prefixed("outage", self.guard.tables())

    def _rows(self, examples: Examples, chosen: Array) -> Shown:
        steps = take(examples.steps, chosen)
        batch = Batch(
            take(examples.views, steps["view_row"]),
            steps["item"].copy(),
            steps["position"].astype(np.int64),
            self._catalogue.attributes(steps["item"]),
        )
        return Shown.of(steps["serial"].copy(), batch, self.knowledge.model.notes_width)

    def _without(self, schedule: Schedule, unfit: dict[str, Array]) -> Schedule:
        """Leave out those steps, and count their impressions and labels as skipped."""
        for reason, steps in unfit.items():
            impressions = np.count_nonzero(schedule.action[steps] == Action.LEARN)
            self.tally.skip(reason, int(impressions + np.count_nonzero(schedule.labels[steps])))
        return take(schedule, np.flatnonzero(~np.logical_or.reduce(list(unfit.values()))))

    def _tally(self, rows: Shown, schedule: Schedule) -> None:
        tally, learned = self.tally, self.tally.learned
        _, row, labels = take(schedule, np.flatnonzero(schedule.action == Action.LEARN))
        clicks, dislikes = np.count_nonzero(schedule.labels, axis=0).tolist()
        learned.impressions += len(row)
        learned.clicks += clicks
        learned.dislikes += dislikes
        tally.calibrate(len(row), np.nansum(rows.predicted[row], 0).tolist(), (clicks, dislikes))

        p_click = rows.predicted[row, CLICKS]
        self.last_losses = -np.log(np.where(labels[:, CLICKS], p_click, 1 - p_click))
        if len(finite := self.last_losses[np.isfinite(self.last_losses)]):
            tally.summed_log_loss += float(finite.sum())
            tally.predictions += len(finite)
            weight = min(len(finite) / min(tally.predictions, _LOSS_MEMORY), 1)
            tally.log_loss = weight * float(finite.mean()) + (1 - weight) * (tally.log_loss or 0)
        if len(row):
            latest = Labelled(take(rows, row[-RECENT_ROWS:]), labels[-RECENT_ROWS:])
            recent = concat([self.recent, latest])
            self.recent = take(recent, np.arange(length(recent))[-RECENT_ROWS:])
