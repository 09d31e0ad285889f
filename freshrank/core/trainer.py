"""The trainer walks the examples in order: it predicts each impression, then learns its label."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from freshrank.columns import Array, Columns, concat, flatten, gather, length, take, unflatten
from freshrank.config import Settings
from freshrank.core.item_learning import learn_items
from freshrank.core.knowledge import Knowledge
from freshrank.core.open_impressions import OpenImpressions, Shown
from freshrank.core.outage import OutageGuard
from freshrank.core.progress import Learned, Tally
from freshrank.examples import Examples, Step
from freshrank.key_index import numbered
from freshrank.models import tables
from freshrank.models.base import CLICKS, HEADS, Action, Batch, Schedule, Scores, Views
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
        nothing = Batch.blank(0, settings.history)
        self._no_rows = Shown.of(np.zeros(0, np.int64), nothing, self.knowledge.model.notes_width)
        self.recent = self._no_labels = Labelled(self._no_rows, np.zeros((0, HEADS), np.float32))
        self.last_losses: Array = np.zeros(0)  # of the click labels in the last call to `learn`

    def learn(self, examples: Examples) -> Predictions:
        """Return the prediction for each impression, made from the steps before it alone."""
        learn_items(self.knowledge, examples)
        chosen = np.flatnonzero(examples.steps["kind"] != Step.CLICKED)
        steps = take(examples.steps, chosen)
        action = _ACTIONS.take(steps["kind"])
        shown, closed = (np.flatnonzero(action == one) for one in (Action.PREDICT, Action.LEARN))

        # The rows of this call: impressions and corrections in step order, then older impressions.
        fresh, row = np.flatnonzero(action != Action.LEARN), np.empty(len(steps), np.int64)
        row[fresh] = np.arange(len(fresh))
        new = row[shown]
        matches = numbered(steps["serial"][np.append(shown, closed)]).numbers[len(shown) :]
        is_older = matches >= len(shown)
        closed_older, closed_new = closed.compress(is_older), closed.compress(~is_older)
        matches = matches.compress(~is_older)
        older = self.open.pop(steps["serial"][closed_older])
        row[closed_new] = new[matches]
        row[closed_older[older.order]] = len(fresh) + np.arange(len(closed_older))
        rows = self._rows(examples.views, take(steps, fresh), older.parts)

        everything = Schedule(action, row, _labels_of(steps))
        unfit = {
            "click_outage": self.guard.doubted(examples)[chosen],
            "forgotten": steps["kind"] == Step.FORGOTTEN,
        }
        schedule = self._without(everything, unfit)
        scores = self.knowledge.model.learn(rows.batch, rows.notes, schedule)
        for head in range(HEADS):
            rows.predicted[:, head][new] = scores[head]
        self.open.add(take(rows, np.delete(new, matches)))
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

    def _rows(self, views: Views, steps: Array, older: list[tuple[Shown, Array]]) -> Shown:
        """A row for each step, then the older ones. Views are most of the bytes, and move once."""

        def ending(fresh: Columns, column: Callable[[Shown], Columns]) -> Columns:
            return concat([fresh, *(take(column(part), rows) for part, rows in older)])

        item, position = steps["item"].copy(), steps["position"].astype(np.int64)
        older_views = [(part.batch.views, rows) for part, rows in older]
        batch = Batch(
            gather([(views, steps["view_row"].astype(np.int64)), *older_views]),
            ending(item, lambda part: part.batch.item),
            ending(position, lambda part: part.batch.position),
            ending(self._catalogue.attributes(item), lambda part: part.batch.attributes),
        )
        notes = np.zeros((len(steps), self.knowledge.model.notes_width), np.float32)
        return Shown(
            ending(steps["serial"].copy(), lambda part: part.serial),
            batch,
            ending(notes, lambda part: part.notes),
            ending(np.zeros((len(steps), HEADS)), lambda part: part.predicted),
        )

    def _without(self, schedule: Schedule, unfit: dict[str, Array]) -> Schedule:
        """Leave out those steps, and count their impressions and labels as skipped."""
        for reason, marked in unfit.items():
            steps = np.flatnonzero(marked)
            impressions = np.count_nonzero(schedule.action[steps] == Action.LEARN)
            self.tally.skip(reason, int(impressions + np.count_nonzero(schedule.labels[steps])))
        left_out = np.logical_or.reduce(list(unfit.values()))
        return take(schedule, np.flatnonzero(~left_out)) if left_out.any() else schedule

    def _tally(self, rows: Shown, schedule: Schedule) -> None:
        tally, learned = self.tally, self.tally.learned
        _, row, labels = take(schedule, np.flatnonzero(schedule.action == Action.LEARN))
        clicks, dislikes = (int(np.count_nonzero(head)) for head in schedule.labels.T)
        learned.impressions += len(row)
        learned.clicks += clicks
        learned.dislikes += dislikes
        predicted = take(rows.predicted, row).T
        expected = [float(np.nansum(head)) for head in predicted]
        tally.calibrate(len(row), expected, (clicks, dislikes))

        p_click = predicted[CLICKS]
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


def _labels_of(steps: Array) -> Array:
    """Head by head: numpy is slow along a short last axis."""
    labels = np.empty((len(steps), HEADS), np.float32)
    for head in range(HEADS):
        labels[:, head] = steps["labels"][:, head]
    return labels
