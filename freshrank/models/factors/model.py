"""The factorisation as a ranker uses it: a few signals for each row, learned from its clicks."""

import math
from typing import Any

import numpy as np

from freshrank.kernels.columns import Array
from freshrank.kernels.jit import inlined, loop, routine
from freshrank.kernels.tables import CHANGED, ArrayTable, DroppedUpdates, Table
from freshrank.models.base import odds_of
from freshrank.models.factors import fitting, vectors
from freshrank.models.factors.fitting import Tables
from freshrank.models.factors.vectors import ITEM, SIZE, USER, WAYS, attributes_of
from freshrank.schema.features import CLICKS, OWN_ONLY, UNCLICKS, Batch, Operation, Schedule
from freshrank.schema.heads import CLICK_HEAD

# A row's signals. TASTE is the product of its user's and its item's vectors, as log-odds.
WIDTH = 6
TASTE, ITEM_BIAS, USER_BIAS, LIKE_CLICKED, LIKE_UNCLICKED, AGE = range(WIDTH)

_POSITIONS, _REPEATS = 32, 8
_OFFSETS = 1 + _POSITIONS + _REPEATS + 1  # log-odds: of all rows, by position, and by repeats
_TOTALS = np.dtype(
    [
        ("labels", "<i8"),
        ("now_s", "<i8"),  # when the newest of them was shown
        ("log_scale", "<f8"),  # the vectors are shrunk against noise, and this undoes the excess
        ("scale_precision", "<f8"),
        ("offsets", "<f4", (_OFFSETS,)),
        ("precisions", "<f4", (_OFFSETS,)),
    ]
)
_MOST_PRECISION, _SCALE_PRIOR = 1000.0, 20.0
_LOG_SCALES = -3.0, 1.0
_SKIMMED_PATIENCE = 4


class Factors:
    """A logistic matrix factorisation, which knows what users with like tastes have clicked.

    It holds `rows` vectors, and fits them to the last `labels` impressions.
    """

    def __init__(self, rows: int, labels: int, dropped: DroppedUpdates) -> None:
        rows, self._dropped = max(rows // WAYS, 1) * WAYS, dropped
        self.rows = ArrayTable(rows, vectors.ROW, trained=True)
        self._chains = ArrayTable(rows, fitting.CHAIN, served=False, trained=True)
        self._labels = ArrayTable(max(labels, 1), fitting.LABEL, served=False, trained=True)
        self._totals = ArrayTable(1, _TOTALS, trained=True)

    @property
    def scale(self) -> float:
        """What makes TASTE of a product of two vectors."""
        return math.exp(self._totals.values["log_scale"][0])

    @property
    def now_s(self) -> int:
        return int(self._totals.values["now_s"][0])

    def walk(
        self, batch: Batch, schedule: Schedule, logged: Array, first_column: int, in_full: Array
    ) -> None:
        """Learn the labels in order, and log each row's signals as it is shown.

        Unless a step is taken `in_full`, its label waits for a later fit, and its row is not
        likened to the user's latest items.
        """
        own = self.rows, self._chains, self._labels
        columns = (column for table in own for column in (table.values, table.dirty))
        tables = Tables._make([*columns, self._totals.values, np.empty((SIZE + 2, SIZE), "f4")])
        scratch = np.empty((5, SIZE), np.float32)
        if dropped := _walk(tables, batch, schedule, in_full, logged, first_column, scratch):
            self._dropped.add(dropped)
        if schedule.operation.any():
            self._totals.dirty[:] = CHANGED

    def tables(self) -> dict[str, Table]:
        own = self.rows, self._chains, self._labels, self._totals
        return dict(zip(("rows", "chains", "labels", "totals"), own, strict=True))


@loop
def _walk(
    tables: Tables,
    batch: Batch,
    schedule: Schedule,
    in_full: Array,
    logged: Array,
    first: int,
    scratch: Array,
) -> int:
    """Return how many steps were dropped for not being finite."""
    dropped = 0
    for step, row in enumerate(schedule.row):
        operation, label = schedule.operation[step] & ~OWN_ONLY, schedule.labels[step, CLICK_HEAD]
        is_shared, signals = schedule.operation[step] < OWN_ONLY, logged[row][first:]
        if operation == Operation.PREDICT:
            follows = step > 0 and schedule.operation[step - 1] & ~OWN_ONLY == Operation.PREDICT
            follows = follows and in_full[step - 1] == in_full[step]
            if not (follows and _share_view(batch, row, schedule.row[step - 1], in_full[step])):
                _describe_user(tables.rows, batch, row, in_full[step], scratch)
            _describe(tables, batch, row, scratch, signals)
        elif operation == Operation.LEARN and not math.isnan(label):
            patience = 1 if in_full[step] else _SKIMMED_PATIENCE
            dropped += _learn(tables, batch, row, label > 0, is_shared, patience, signals)
        elif operation == Operation.CORRECT and abs(label) > 0:
            user = batch.views.facts[row].user
            fitting.relabel(tables, user, batch.item[row], label > 0, is_shared)
            if is_shared:  # its signals as shown are gone, so those of now stand in
                _describe_user(tables.rows, batch, row, False, scratch)
                _describe(tables, batch, row, scratch, scratch[-1])
                _learn_totals(tables.totals, _offsets_of(batch, row), label, False, scratch[-1])
    return dropped


@inlined
def _share_view(batch: Batch, row: int, other: int, in_full: bool) -> bool:
    """Whether `_describe_user` would say the same of both, as of a slate's or a list's rows."""
    views = batch.views
    ours, theirs = attributes_of(views.profile, row), attributes_of(views.profile, other)
    same: bool = views.facts[row].user == views.facts[other].user and len(ours) == len(theirs)
    for i in range(len(ours) if same else 0):
        same &= ours[i] == theirs[i]
    for kind in CLICKS, UNCLICKS:
        for i in range(views.history.shape[2] if same and in_full else 0):
            same &= views.history[row, kind, i] == views.history[other, kind, i]
            same &= views.ages_s[row, kind, i] == views.ages_s[other, kind, i]
    return same


@inlined
def _describe_user(rows: Array, batch: Batch, row: int, in_full: bool, out: Array) -> None:
    views = batch.views
    vectors.write_vector(rows, ~views.facts[row].user, attributes_of(views.profile, row), out[0])
    for line, kind in ((1, CLICKS), (2, UNCLICKS)):
        items = views.history[row, kind][: views.history.shape[2] * in_full]
        vectors.write_lately(rows, items, views.ages_s[row, kind], out[line])


@inlined
def _describe(tables: Tables, batch: Batch, row: int, scratch: Array, signals: Array) -> None:
    user, clicked, unclicked, item = scratch[0], scratch[1], scratch[2], scratch[3]
    attributes = attributes_of(batch.attributes, row)
    own = vectors.write_vector(tables.rows, batch.item[row], attributes, item)
    signals[TASTE] = math.exp(tables.totals[0].log_scale) * vectors.product(user, item)
    signals[ITEM_BIAS], signals[USER_BIAS] = item[USER], user[ITEM]
    signals[LIKE_CLICKED] = vectors.product(clicked, item) / vectors.length_of(item)
    signals[LIKE_UNCLICKED] = vectors.product(unclicked, item) / vectors.length_of(item) / 4
    signals[AGE] = vectors.age_of(tables.rows, own, batch.views.facts[row].ts // 1000)


@routine
def _learn(
    tables: Tables,
    batch: Batch,
    row: int,
    clicked: bool,
    is_shared: bool,
    patience: int,
    signals: Array,
) -> int:
    totals, facts, offsets = tables.totals[0], batch.views.facts[row], _offsets_of(batch, row)
    totals.labels += 1
    at, now_s = totals.labels % len(tables.labels), max(facts.ts // 1000, 0)
    label, totals.now_s = tables.labels[at], max(totals.now_s, now_s)
    label.offsets[0], label.offsets[1] = offsets
    label.clicked, tables.labels_dirty[at] = clicked, CHANGED
    if is_shared:
        _learn_totals(tables.totals, offsets, np.float32(clicked), True, signals)

    profile, own = attributes_of(batch.views.profile, row), attributes_of(batch.attributes, row)
    user = fitting.link(tables, USER, ~facts.user, profile, now_s, True)
    if not is_shared and vectors.find(tables.rows, batch.item[row]) < 0:
        label.rows[ITEM], label.checks[ITEM] = 0, -1  # nor may it take another item's row
        return 0
    item, dropped = fitting.link(tables, ITEM, batch.item[row], own, now_s, is_shared), 0
    if is_shared and fitting.is_due(tables, ITEM, item, patience):
        dropped += not fitting.fit(tables, ITEM, item, own, is_shared)
    if tables.rows[user].key == ~facts.user and fitting.is_due(tables, USER, user, patience):
        dropped += not fitting.fit(tables, USER, user, profile, is_shared)
    return dropped


@inlined
def _offsets_of(batch: Batch, row: int) -> tuple[int, int]:
    exposure = batch.exposure[row]
    repeats = _REPEATS if exposure.since_clicked_s >= 0 else min(exposure.shown, _REPEATS - 1)
    return 1 + min(max(batch.position[row], 0), _POSITIONS - 1), 1 + _POSITIONS + repeats


@routine
def _learn_totals(
    table: Array, chosen: tuple[int, int], label: Any, is_new: bool, signals: Array
) -> None:
    """The offsets and the scale answer to what the vectors said before they knew the label."""
    totals, taste = table[0], signals[TASTE]
    own = 0, chosen[0], chosen[1]
    logit, variance = taste + signals[ITEM_BIAS] + signals[USER_BIAS], 0.0
    if not math.isfinite(logit):
        return
    for at in own:
        logit += totals.offsets[at]
        variance += 1 / (1 + totals.precisions[at])
    p = 1 / (1 + odds_of(-logit))
    error, curvature = label - p * is_new, p * (1 - p) * is_new
    # The vectors are fitted without the scale. Offsets that had it would drive all biases up.
    surprise = label - is_new / (1 + odds_of(taste - taste / math.exp(totals.log_scale) - logit))
    for at in own:
        totals.offsets[at] += surprise / (1 + totals.precisions[at]) / (1 + curvature * variance)
        totals.precisions[at] = min(totals.precisions[at] + curvature, _MOST_PRECISION)
    totals.scale_precision = min(totals.scale_precision + curvature * taste**2, _MOST_PRECISION)
    moved = totals.log_scale + error * taste / (_SCALE_PRIOR + totals.scale_precision)
    totals.log_scale = min(max(moved, _LOG_SCALES[0]), _LOG_SCALES[1])
