"""The trainer walks the examples in order: it predicts each impression, then learns its label."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from freshrank.config import Settings
from freshrank.core.bundle import ModelBundle
from freshrank.core.experiments.measuring import Measuring
from freshrank.core.training import pending, tallying
from freshrank.core.training.arms import ArmRankers
from freshrank.core.training.assembly import NO_ROW, OPERATIONS, paired, rows_of
from freshrank.core.training.births import Births
from freshrank.core.training.gate_sample import Labelled, sampled
from freshrank.core.training.influence import PRIVATE, SHARED, Influence
from freshrank.core.training.item_learning import learn_items
from freshrank.core.training.labels.guard import LabelGuard
from freshrank.core.training.labels.holding import LEARNED, Released
from freshrank.core.training.open_impressions import OpenImpressions, Shown
from freshrank.core.training.progress import Learned, Tally
from freshrank.core.training.split import Split
from freshrank.kernels import slices, tables
from freshrank.kernels.columns import Array, flatten, take, unflatten
from freshrank.kernels.key_index import MISSING, KeyIndex
from freshrank.models.base import Scores
from freshrank.models.protocol import Teach, teach
from freshrank.schema.examples import (
    IS_JOINED,
    SERIAL_BITS,
    UNKNOWN_HEAD,
    Examples,
    Step,
    head_columns,
    shown_without,
)
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD, Head
from freshrank.state.items.catalogue import Catalogue


class Predictions(NamedTuple):
    """What the trainer predicted for impressions as they were shown."""

    serial: Array  # [rows]
    scores: Scores


class Trainer:
    """Trains the models on examples, and holds the impressions that wait for their labels."""

    def __init__(
        self, settings: Settings, catalogue: Catalogue, *, predicts_all: bool = False
    ) -> None:
        """Unless it `predicts_all`, it predicts and measures only a sample of a busy feed."""
        heads = self._heads = settings.heads
        self.bundle = ModelBundle(settings, settings.device)
        if self.bundle.unirec:
            self.bundle.unirec.read_attributes_from(catalogue.attributes)
        self.teach: Teach = teach  # a replay puts its own here, to ask more of the ranker
        self.tally = Tally()
        self.measuring = Measuring(settings)
        self.arms = ArmRankers(settings, self.bundle)
        if not predicts_all:
            self.arms.spare_predictions()
        self.roster = self.arms.roster
        self.split = Split(settings, self.roster)
        self.open = OpenImpressions()
        self.guard = LabelGuard(settings.window, settings.horizon, heads)
        self._pending = pending.PendingFeedback(heads)
        self._influence = Influence(settings.max_items, heads)
        self._catalogue = catalogue
        self._births = Births(self.bundle, catalogue)
        self._no_examples = Examples.none(settings.history)
        nothing = Batch.blank(0, settings.history)
        self._no_rows = Shown.of(
            np.zeros(0, np.int64), nothing, self.bundle.model.logged_width, len(heads)
        )._replace(others=self.arms.others_of(nothing, {}))
        no_labels = np.zeros((0, len(heads)), np.float32)
        self._no_labels = Labelled(self._no_rows, no_labels, np.zeros(0))
        self.recent = self._no_labels
        # [rows, heads] each: the predictions and the labels of the impressions learned last.
        self.last_learned: tuple[Array, Array] = self._no_rows.predicted, no_labels

    def learn(self, examples: Examples) -> Predictions:
        """Return the prediction for each impression, made from the steps before it alone."""
        steps, columns, says = self._judged(examples, self.tally)
        shared = take(steps, np.flatnonzero(says != PRIVATE))
        self._learn_items(examples._replace(steps=shared))
        self._births.note(steps)

        _, closed, matches = paired(steps)
        is_older = matches == NO_ROW
        says[closed] = says[matches]
        says[closed[is_older]] = self.open.says(steps["serial"][closed[is_older]])
        released = self.guard.release(steps, says, columns, examples.views.facts["ts"].copy())
        return self._take(examples, released)

    def wait(self, quiet_ms: int) -> bool:
        """No examples have come for so long. Return whether any window that waited for late
        feedback has now been dealt with; if so, call again for the next ones."""
        if not len(self.guard):
            return False
        steps, none = self._no_examples.steps, np.zeros(0, np.int64)
        released = self.guard.release(steps, np.zeros(0, np.int8), none, none, quiet_ms)
        if len(released.steps):
            self._take(self._no_examples, released)
        self._report_guard()
        return len(released.steps) > 0

    def stalls(self) -> list[str]:
        """Why labels are not being learned as their windows close."""
        return self.guard.stalls()

    def decide_split(self, now_ms: int, withheld: Collection[str] = ()) -> list[str]:
        """Put the split into force that the arms' state calls for; see `Split.decide`."""
        now_ms = now_ms if self.tally.learned.impressions or len(self.open) else 0
        notices = self.split.decide(now_ms, withheld)
        self.bundle.assignment = self.roster.assignment
        self.measuring.follow(self.tally.experiments, self.roster.assignment, now_ms)
        return notices

    def flush(self) -> None:
        """Train on the minibatches that are not yet full."""
        self.arms.flush()
        if self.bundle.unirec:
            self.bundle.unirec.flush()

    def ledger(self) -> dict[str, tables.Table]:
        """The small tables that a trainer needs, beside the served ones, to go on from a version:
        those that exact counts depend on, and the moments that the served whitening came from."""
        measured = tables.prefixed("measured", self.measuring.tables())
        moments = self.arms.moments(self.arms.control)
        return tables.prefixed("guard", self.guard.tables()) | measured | moments

    def reopen(self, examples: Examples) -> None:
        """Rebuild the open impressions from steps that the loaded tables and ledger already
        reflect. Their features are taken now, as those of their time are lost."""
        steps, columns, _ = self._judged(examples, Tally())
        shown, closed, _ = paired(steps)
        serials, held = steps["serial"], self.guard.serials()
        done = serials[closed][~np.isin(serials[closed], held)]
        self._drop(done)
        if len(still_open := take(steps, shown[~np.isin(serials[shown], done)])):
            rows = self._rows(examples, still_open, np.full(len(still_open), SHARED), [])
            self.open_anew(rows.serial, rows.batch, rows.say, self.guard.added)
            self._mark_undeclared(still_open)
        # A correction to an impression that is open even now has reached it while it was held.
        is_pending = ((steps["head"] != 0) | steps["undo"]) & self.open.has(serials)
        # Feedback of a kind that has been added since was counted as skipped at the time.
        is_pending &= ~np.isin(steps["head"], [head.key for head in self.guard.added])
        self._pending.add(steps[is_pending], columns[is_pending])

    def open_anew(
        self,
        serials: Array,
        batch: Batch,
        says: Array,
        added: Collection[Head] = (),
        stored: tables.Snapshot | None = None,
    ) -> None:
        """Add open impressions that were shown earlier, as this model sees them now.

        Their labels of the kinds `added` since then are unknown. The other arms' rankers keep
        what is `stored` for them.
        """
        if len(serials):
            rows = Shown.of(serials, batch, self.bundle.model.logged_width)
            others = self.arms.others_of(batch, stored or {})
            predicted = self.bundle.model.log_features(batch, rows.logged).predicted
            self.open.add(rows._replace(say=says, predicted=predicted, others=others))
            for head in added:
                self._pending.mark_unknown(serials, self._heads.index(head))

    def abandon(self, partitions: Sequence[int]) -> None:
        """Drop, uncounted, those partitions' impressions whose windows have yet to close."""
        serials = np.setdiff1d(self.open.serials(), self.guard.serials())
        self._drop(serials[np.isin(serials >> SERIAL_BITS, partitions)])

    def snapshot(self) -> tables.Snapshot:
        own, rows = self.state()
        return tables.snapshot(own) | slices.copied(rows)

    def state(self) -> tuple[dict[str, tables.Table], slices.SlicedSnapshot]:
        """The tables of weights, optimiser state and counters; and the open impressions."""
        self.flush()
        rows = slices.gathered(self.open.parts(self._no_rows), "open")
        rows |= flatten(self.recent, "recent")
        return self._tables(), rows | {"pending": self._pending.snapshot()}

    def restore(self, snapshot: tables.Snapshot, tally: Tally) -> None:
        self.flush()
        tables.load(self._tables(), snapshot, whole=True)
        self.open = OpenImpressions()
        self.open.add(self.arms.unflatten(snapshot, "open", self._no_rows))
        shown = self.arms.unflatten(snapshot, "recent.shown", self._no_rows)
        labels = unflatten(snapshot, "recent.labels", self._no_labels.labels)
        self.recent = Labelled(shown, labels, snapshot["recent.weights"].view(np.float64))
        self.tally, self._pending = tally, pending.PendingFeedback(self._heads)
        lost = self._pending.load(snapshot["pending"])
        tally.skip("unknown_kind", lost)
        tally.keep_kinds(self._heads)

    def roll_back(self, snapshot: tables.Snapshot, then: Learned) -> None:
        """Take the weights and optimiser state of a snapshot, and keep the item counts of now."""
        self.flush()
        self.bundle.load_weights(snapshot)
        self.tally.skip("rolled_back", self.tally.learned.events - then.events)
        self.tally.learned = then
        self.recent = self._no_labels  # they are what was undone, and must not judge the result

    def _tables(self) -> dict[str, tables.Table]:
        influence = tables.prefixed("influence", self._influence.tables())
        return self.bundle.tables() | self.arms.tables() | self.ledger() | influence

    def _learn_items(self, examples: Examples) -> None:
        learn_items(self.bundle, examples)

    def _judged(self, examples: Examples, tally: Tally) -> tuple[Array, Array, Array]:
        """The steps that can be learned, with their heads' columns and their users' says."""
        steps, columns = examples.steps, head_columns(examples.steps, self._heads)
        malformed, unknown = examples.malformed(), columns == UNKNOWN_HEAD
        if columns.any() or malformed.any():  # on a copy, since large numbers are cut in place
            tally.skip("inconsistent", int(malformed.sum()))
            tally.skip("unknown_kind", int((unknown & ~malformed).sum()))
            kept = np.flatnonzero(~(malformed | unknown))
            steps, columns = take(steps, kept), columns[kept]
        return steps, columns, self._influence.judge(steps, columns)

    def _drop(self, serials: Array) -> None:
        self.open.pop(serials)
        self._pending.drop(serials)

    def _mark_undeclared(self, steps: Array) -> None:
        for column in range(len(BUILT_IN), len(self._heads)):
            lacking = shown_without(steps, self._heads[column])
            self._pending.mark_unknown(steps["serial"][lacking], column)

    def _gather_feedback(self, released: Released) -> Released:
        """Give the JOINED steps to their impressions, and return the other steps."""
        steps = released.steps
        self._mark_undeclared(steps)
        is_joined = IS_JOINED.take(steps["kind"])
        if not is_joined.any():
            return released
        joined, shown = take(steps, np.flatnonzero(is_joined)), KeyIndex()
        shown.add(steps["serial"][steps["kind"] == Step.SHOWN])
        is_open = self.open.has(joined["serial"]) | (shown.find(joined["serial"]) != MISSING)
        self.tally.skip("inconsistent", int(np.count_nonzero(~is_open)))
        joined = take(joined, np.flatnonzero(is_open))
        self._pending.add(joined, head_columns(joined, self._heads))
        return take(released, np.flatnonzero(~is_joined))

    def _take(self, examples: Examples, released: Released) -> Predictions:
        released = self._gather_feedback(released)
        steps = released.steps
        operation = OPERATIONS.take(steps["kind"])
        shown = np.flatnonzero(operation == Operation.PREDICT)
        firsts, closed, matches = paired(steps)

        # The rows of this call: impressions and corrections in step order, then older impressions.
        fresh, row = np.flatnonzero(operation != Operation.LEARN), np.full(len(steps), NO_ROW)
        row[fresh] = np.arange(len(fresh))
        is_older = matches == NO_ROW
        closed_older, matches = closed.compress(is_older), matches.compress(~is_older)
        older = self.open.pop(steps["serial"][closed_older])
        row[closed.compress(~is_older)] = row[matches]
        row[closed_older[older.order]] = len(fresh) + np.arange(len(older.order))
        rows = self._rows(examples, take(steps, fresh), released.says[fresh], older.parts)

        fates = released.fates
        fates[(fates == LEARNED) & (steps["kind"] == Step.FORGOTTEN)] = pending.FORGOTTEN
        fates[(fates == LEARNED) & (row == NO_ROW)] = pending.INCONSISTENT
        outcomes = self._pending.close(released, head_columns(steps, self._heads))
        schedule = Schedule(operation, row, outcomes.labels)
        if fates.any():
            schedule = take(schedule, np.flatnonzero(fates == LEARNED))
        schedule.operation[rows.say[schedule.row] == PRIVATE] += OWN_ONLY
        new = row[shown]
        scores = self.arms.learn(rows, schedule, new, self.teach)
        is_open = np.zeros(len(steps), bool)
        is_open[firsts] = True
        is_open[matches] = False
        self.open.add(take(rows, new[is_open[shown]]))
        predicted = {key: rows.seen_by(key).predicted for key in self.arms.models}
        self._account(outcomes, rows.batch.views.facts, schedule, steps["at"], predicted)
        self._sample(rows, schedule)
        self._report_guard()
        return Predictions(rows.serial[new], scores)

    def _rows(
        self, examples: Examples, steps: Array, says: Array, older: list[tuple[Shown, Array]]
    ) -> Shown:
        return rows_of(steps, examples, says, older, self._catalogue, self._no_rows)

    def _account(
        self,
        outcomes: pending.Outcomes,
        facts: Array,
        schedule: Schedule,
        times: Array,
        predicted: dict[str, Array],
    ) -> None:
        """Count and measure. `facts` and each ranker's `predicted` are by the schedule's rows."""
        tallying.count(self.tally, self._heads, outcomes)
        self.measuring.note(self.tally.experiments, facts, schedule, times)
        _, row, labels = take(schedule, schedule.taking(Operation.LEARN))
        _, corrected, changes = take(schedule, schedule.taking(Operation.CORRECT))
        is_measured = ~np.isnan(predicted[self.arms.lead][corrected, CLICK_HEAD])
        late = changes[is_measured].sum(0, np.float64)
        self.last_learned = take(predicted[self.arms.lead], row), labels
        tallying.measure(self.tally, self._heads, *self.last_learned, late)
        self.arms.measure(predicted, row, labels, late)

    def _sample(self, rows: Shown, schedule: Schedule) -> None:
        is_fit = (schedule.operation == Operation.LEARN) & ~self.arms.left_out(rows)[schedule.row]
        _, row, labels = take(schedule, np.flatnonzero(is_fit))
        self.recent = sampled(self.recent, rows, row, labels, self.tally.click_rate)

    def _report_guard(self) -> None:
        self.tally.click_fall, self.tally.label_wait_ms = self.guard.fall, self.guard.wait_ms
        self.tally.stopped = self.guard.stopped + self.guard.never_came
