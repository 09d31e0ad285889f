"""The feedback that open impressions have gathered, and the labels that it gives them."""

from typing import NamedTuple

import numpy as np

from freshrank.core.training.labels.holding import LEARNED, SILENT, UNDECLARED, Released
from freshrank.kernels.columns import Array, as_bytes
from freshrank.kernels.jit import loop
from freshrank.kernels.key_index import MISSING, KeyIndex
from freshrank.schema.examples import BUILT_IN_LABELS, Step
from freshrank.schema.heads import CLICK_HEAD, DISLIKE_HEAD, Heads

# One kind of feedback on one impression. Its label is NaN if no worker accepted the kind then.
_CELL = np.dtype([("label", "<f4"), ("feedback", "<i4"), ("undos", "<i4")])
_STORED = np.dtype([("serial", "<i8"), ("head", "<i4"), ("cell", _CELL)])
_SPARE_ROWS = 1024

# By fate: the label guard's, and then these.
SKIP_REASONS = ["", "click_outage", "late_overflow", "feedback_outage", "unknown_kind"]
SKIP_REASONS += ["forgotten", "inconsistent"]
FORGOTTEN, INCONSISTENT = UNDECLARED + 1, UNDECLARED + 2


class Outcomes(NamedTuple):
    """The labels of a batch of steps, and how many events they stand for."""

    labels: Array  # [steps, heads] float32, as a `Schedule` has them
    impressions: Array  # [fates]
    feedback: Array  # [fates, heads]
    undos: Array  # [fates]


class PendingFeedback:
    """Declared kinds' labels and all undos, by serial, until their impression is learned.

    It has a row only for an impression that has some, and so no more than there are open ones.
    """

    def __init__(self, heads: Heads) -> None:
        self._heads = heads
        self._index = KeyIndex()
        self._cells = np.zeros((_SPARE_ROWS, len(heads)), _CELL)
        self._end = 0

    def add(self, steps: Array, columns: Array) -> None:
        """Take in steps that have reached an open impression. `columns` has their heads."""
        rows = self._rows(steps["serial"])
        _add(self._cells, rows, steps, columns)

    def mark_unknown(self, serials: Array, column: int) -> None:
        rows = self._rows(serials)
        self._cells["label"][rows, column] = np.nan

    def drop(self, serials: Array) -> None:
        self._index.pop(serials)

    def close(self, released: Released, columns: Array) -> Outcomes:
        """Label each step by its fate, and let go of the impressions that these steps close."""
        steps, width, fates = released.steps, len(self._heads), len(SKIP_REASONS)
        rows = np.full(len(steps), MISSING)
        if len(self._index):
            closing = np.flatnonzero(~np.isin(steps["kind"], (Step.SHOWN, Step.CORRECTED)))
            rows[closing] = self._index.pop(steps["serial"][closing])
        counts = (np.zeros(shape, np.int64) for shape in (fates, (fates, width), fates))
        out = Outcomes(np.zeros((len(steps), width), np.float32), *counts)
        _close(self._cells, rows, released, columns, out)
        return out

    def snapshot(self, only: Array | None = None) -> Array:
        """As bytes, in which a kind is named by its key. `only` has the serials that are wanted."""
        serials = self._index.keys()
        serials = serials if only is None else serials[np.isin(serials, only)]
        stored = np.zeros((len(serials), len(self._heads)), _STORED)
        stored["serial"] = serials[:, None]
        stored["head"] = [head.key for head in self._heads]
        stored["cell"] = self._cells[self._index.find(serials)]
        return as_bytes(stored)

    def load(self, raw: Array) -> int:
        """Add a snapshot. Return how many of its events are of kinds that are no longer known."""
        stored = raw.view(_STORED)
        is_lost = np.ones(len(stored), bool)
        for column, head in enumerate(self._heads):
            own = np.flatnonzero(stored["head"] == head.key)
            rows = self._rows(stored["serial"][own])
            self._cells[rows, column], is_lost[own] = stored["cell"][own], False
        lost = stored["cell"][is_lost]
        return int(lost["feedback"].sum() + lost["undos"].sum())

    def _rows(self, serials: Array) -> Array:
        """Their rows in `_cells`, which this may replace."""
        if self._end + len(serials) > len(self._cells):
            kept, cells = self._index.keys(), self._cells[self._index.numbers()]
            room = 2 * (len(kept) + len(serials)) + _SPARE_ROWS
            self._index, self._cells = KeyIndex(), np.zeros((room, len(self._heads)), _CELL)
            self._cells[self._index.add(kept).numbers], self._end = cells, len(kept)
        rows, firsts = self._index.add(serials)
        self._end += len(firsts)
        return rows


@loop
def _add(cells: Array, rows: Array, steps: Array, columns: Array) -> None:
    for i, step in enumerate(steps):
        if not step.head:  # an undone click or dislike is in no label, so it is counted here
            cell = cells[rows[i], CLICK_HEAD if step.labels[CLICK_HEAD] else DISLIKE_HEAD]
            cell.feedback, cell.undos = cell.feedback + 1, cell.undos + 1
            continue
        cell = cells[rows[i], columns[i]]
        cell.feedback, cell.undos = cell.feedback + (not step.undo), cell.undos + step.undo
        if not np.isnan(cell.label):
            cell.label = min(max(cell.label + step.change, 0), step.total)


@loop
def _close(cells: Array, rows: Array, released: Released, columns: Array, out: Outcomes) -> None:
    for i, step in enumerate(released.steps):
        fate = released.fates[i]
        if step.kind == Step.SHOWN:
            continue
        for head in range(BUILT_IN_LABELS):
            out.labels[i, head] = step.labels[head]
            out.feedback[fate, head] += step.labels[head] > 0
        if step.kind == Step.CORRECTED:
            out.undos[fate] += step.undo
            if step.head:
                out.labels[i, columns[i]] = step.change
                out.feedback[fate, columns[i]] += not step.undo
            continue
        out.impressions[fate] += 1
        for head in range(out.labels.shape[1] if rows[i] != MISSING or released.silent[i] else 0):
            own, is_silent = int(fate), released.silent[i] >> head & 1
            if is_silent:
                out.labels[i, head], own = np.nan, SILENT if fate == LEARNED else own
            if rows[i] != MISSING:
                cell = cells[rows[i], head]
                out.labels[i, head] += cell.label
                own = UNDECLARED if fate == LEARNED and np.isnan(cell.label) else own
                out.feedback[own, head] += cell.feedback
                out.undos[own] += cell.undos
