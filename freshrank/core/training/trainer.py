"""The trainer walks the examples in order: it predicts each impression, then learns its label."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.training.gate_sample import Labelled, sampled
from freshrank.core.training.influence import PRIVATE, SHARED, Influence
from freshrank.core.training.item_learning import learn_items
from freshrank.core.training.labels.guard import SKIP_REASONS, LabelGuard
from freshrank.core.training.labels.holding import Released
from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.core.training.progress import Learned, Tally
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, Columns, concat, flatten, gather, take, unflatten
from freshrank.kernels.key_index import KeyIndex
from freshrank.models.base import Scores
from freshrank.schema.examples import SERIAL_BITS, Examples, Step
from freshrank.schema.features import (
    CLICKS,
    HEADS,
    OWN_ONLY,
    Batch,
    Operation,
    Schedule,
    UserFeatures,
)
from freshrank.state.items.catalogue import Catalogue

_OPERATIONS = np.full(len(Step), -1, np.int8)
_OPERATIONS[[Step.CLOSED, Step.CLOSED_EARLY, Step.FORGOTTEN]] = Operation.LEARN
_OPERATIONS[Step.CORRECTED] = Operation.CORRECT
_OPERATIONS[Step.SHOWN] = Operation.PREDICT
_NO_ROW = -1


class Predictions(NamedTuple):
    serial: Array
    scores: Scores


class Trainer:
    """Owns all that spans users, and the impressions that wait for their labels."""

    def __init__(self, settings: Settings, catalogue: Catalogue) -> None:
        self.bundle = ModelBundle(settings, settings.device)
        self.tally = Tally()
        self.open = OpenImpressions()
        self.guard = LabelGuard(settings.window, settings.horizon)
        self._influence = Influence(settings.max_items)
        self._catalogue = catalogue
        self._no_examples = Examples.none(settings.history)
        nothing = Batch.blank(0, settings.history)
        self._no_rows = Shown.of(np.zeros(0, np.int64), nothing, self.bundle.model.notes_width)
        self._no_labels = Labelled(self._no_rows, np.zeros((0, HEADS), np.float32), np.zeros(0))
        self.recent = self._no_labels
        self.last_losses: Array = np.zeros(0)  # of the click labels that were learned last

    def learn(self, examples: Examples) -> Predictions:
        """Return the prediction for each impression, made from the steps before it alone."""
        if (malformed := examples.malformed()).any():
            self.tally.skip("inconsistent", int(np.count_nonzero(malformed)))
            examples = examples._replace(steps=examples.steps[~malformed])
        says = self._influence.judge(examples)
        shared = take(examples.steps, np.flatnonzero(says != PRIVATE))
        learn_items(self.bundle, examples._replace(steps=shared))

        steps = examples.steps
        _, closed, matches = _paired(steps)
        is_older = matches == _NO_ROW
        says[closed] = says[matches]
        says[closed[is_older]] = self.open.says(steps["serial"][closed[is_older]])
        released = self.guard.release(steps, says, examples.views.facts["ts"].copy())
        return self._take(examples.views, released)

    def wait(self, quiet_ms: int) -> bool:
        """No examples have come for so long. Return whether any window that waited for late
        feedback has now been dealt with; if so, call again for the next ones."""
        if not len(self.guard):
            return False
        steps, views, _ = self._no_examples
        released = self.guard.release(steps, np.zeros(0, np.int8), np.zeros(0, np.int64), quiet_ms)
        if len(released.steps):
            self._take(views, released)
        self._report_guard()
        return len(released.steps) > 0

    def stalls(self) -> list[str]:
        """Why labels are not being learned as their windows close."""
        guard = self.guard
        reasons = {
            "Impressions have come but clicks have stopped, so labels wait.": guard.ongoing,
            "Impressions have come but no click has; check its producer.": guard.awaits_first_click,
        }
        return [reason for reason, applies in reasons.items() if applies]

    def flush(self) -> None:
        """Train on the minibatches that are not yet full."""
        self.bundle.model.flush()
        if self.bundle.unirec:
            self.bundle.unirec.flush()

    def ledger(self) -> dict[str, tables.Table]:
        """The small tables that a trainer needs, beside the served ones, to go on from a version:
        those that exact counts depend on, and the moments that the served whitening came from."""
        own = self.bundle.tables().items()
        moments = {name: table for name, table in own if ".whitening." in name and not table.served}
        return tables.prefixed("guard", self.guard.tables()) | moments

    def reopen(self, examples: Examples) -> None:
        """Rebuild the open impressions from steps that the loaded tables and ledger already
        reflect. Their notes are taken now, as those of their time are lost."""
        steps = examples.steps[~examples.malformed()]
        shown, closed, _ = _paired(steps)
        serials, held = steps["serial"], self.guard.serials()
        done = serials[closed][~np.isin(serials[closed], held)]
        self.open.pop(done)
        if len(still_open := take(steps, shown[~np.isin(serials[shown], done)])):
            rows = self._rows(examples.views, still_open, np.full(len(still_open), SHARED), [])
            self.open_anew(rows.serial, rows.batch, rows.say)

    def open_anew(self, serials: Array, batch: Batch, says: Array) -> None:
        """Add open impressions that were shown earlier, as this model sees them now."""
        if len(serials):
            rows = Shown.of(serials, batch, self.bundle.model.notes_width)._replace(say=says)
            self.open.add(
                rows._replace(predicted=self.bundle.model.note(batch, rows.notes).predicted)
            )

    def abandon(self, partitions: Sequence[int]) -> None:
        """Drop, uncounted, those partitions' impressions whose windows have yet to close."""
        serials = np.setdiff1d(self.open.serials(), self.guard.serials())
        self.open.pop(serials[np.isin(serials >> SERIAL_BITS, partitions)])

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
        self.bundle.load_weights(snapshot)
        self.tally.skip("rolled_back", self.tally.learned.events - then.events)
        self.tally.learned = then
        self.recent = self._no_labels  # they are what was undone, and must not judge the result

    def _tables(self) -> dict[str, tables.Table]:
        influence = tables.prefixed("influence", self._influence.tables())
        return self.bundle.tables() | self.ledger() | influence

    def _take(self, views: UserFeatures, released: Released) -> Predictions:
        steps = released.steps
        operation = _OPERATIONS.take(steps["kind"])
        shown = np.flatnonzero(operation == Operation.PREDICT)
        firsts, closed, matches = _paired(steps)

        # The rows of this call: impressions and corrections in step order, then older impressions.
        fresh, row = np.flatnonzero(operation != Operation.LEARN), np.full(len(steps), _NO_ROW)
        row[fresh] = np.arange(len(fresh))
        is_older = matches == _NO_ROW
        closed_older, matches = closed.compress(is_older), matches.compress(~is_older)
        older = self.open.pop(steps["serial"][closed_older])
        row[closed.compress(~is_older)] = row[matches]
        row[closed_older[older.order]] = len(fresh) + np.arange(len(older.order))
        rows = self._rows(views, take(steps, fresh), released.says[fresh], older.parts)

        fates = {reason: released.fates == fate for fate, reason in SKIP_REASONS.items()}
        unfit = {"forgotten": steps["kind"] == Step.FORGOTTEN, "inconsistent": row == _NO_ROW}
        schedule = self._without(Schedule(operation, row, _labels_of(steps)), fates | unfit)
        schedule.operation[rows.say[schedule.row] == PRIVATE] += OWN_ONLY
        scores = self.bundle.model.learn(rows.batch, rows.notes, schedule)
        new = row[shown]
        rows.predicted[new] = scores.predicted
        is_open = np.zeros(len(steps), bool)
        is_open[firsts] = True
        is_open[matches] = False
        self.open.add(take(rows, new[is_open[shown]]))
        self._tally(rows, schedule)
        self._report_guard()
        return Predictions(rows.serial[new], scores)

    def _rows(
        self, views: UserFeatures, steps: Array, says: Array, older: list[tuple[Shown, Array]]
    ) -> Shown:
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
        notes = np.zeros((len(steps), self.bundle.model.notes_width), np.float32)
        return Shown(
            ending(steps["serial"].copy(), lambda part: part.serial),
            batch,
            ending(notes, lambda part: part.notes),
            ending(np.zeros((len(steps), HEADS)), lambda part: part.predicted),
            ending(says.astype(np.int8), lambda part: part.say),
        )

    def _without(self, schedule: Schedule, unfit: dict[str, Array]) -> Schedule:
        """Leave out those steps, and count their impressions and labels as skipped."""
        left_out = np.zeros(len(schedule.row), bool)
        for reason, marked in unfit.items():
            steps = np.flatnonzero(marked & ~left_out)
            impressions = np.count_nonzero(schedule.operation[steps] == Operation.LEARN)
            self.tally.skip(reason, int(impressions + np.count_nonzero(schedule.labels[steps])))
            left_out[steps] = True
        return take(schedule, np.flatnonzero(~left_out)) if left_out.any() else schedule

    def _tally(self, rows: Shown, schedule: Schedule) -> None:
        tally, learned = self.tally, self.tally.learned
        operation, row, labels = take(schedule, schedule.taking(Operation.LEARN))
        clicks, dislikes = (int(np.count_nonzero(head)) for head in schedule.labels.T)
        learned.impressions += len(row)
        learned.clicks += clicks
        learned.dislikes += dislikes
        predicted = take(rows.predicted, row).T
        expected = [float(np.nansum(head)) for head in predicted]
        tally.calibrate(len(row), expected, (clicks, dislikes))

        p_click, clicked = predicted[CLICKS], labels[:, CLICKS] > 0
        self.last_losses = -np.log(np.where(clicked, p_click, 1 - p_click))
        finite = np.isfinite(self.last_losses)
        hits, late = p_click[clicked & finite], clicks - int(np.count_nonzero(clicked))
        loss, cost = float(self.last_losses[finite].sum()), float(np.log(1 / hits - 1).sum())
        tally.score(int(np.count_nonzero(finite)), loss, len(hits), cost, late)
        shared = np.flatnonzero(operation == Operation.LEARN)
        self.recent = sampled(self.recent, rows, row[shared], labels[shared], tally.click_rate)

    def _report_guard(self) -> None:
        self.tally.click_fall, self.tally.label_wait_ms = self.guard.fall, self.guard.wait_ms


def _paired(steps: Array) -> tuple[Array, Array, Array]:
    """The steps that first show, those that close, and for each of these the one that showed it."""
    operation = _OPERATIONS.take(steps["kind"])
    shown, closed = (
        np.flatnonzero(operation == one) for one in (Operation.PREDICT, Operation.LEARN)
    )
    index = KeyIndex(len(shown))
    shown = shown[index.add(steps["serial"][shown]).firsts]
    matches = np.append(shown, _NO_ROW)[index.pop(steps["serial"][closed])]
    matches[matches > closed] = _NO_ROW
    return shown, closed, matches


def _labels_of(steps: Array) -> Array:
    """Head by head: numpy is slow along a short last axis."""
    labels = np.empty((len(steps), HEADS), np.float32)
    for head in range(HEADS):
        labels[:, head] = steps["labels"][:, head]
    return labels
