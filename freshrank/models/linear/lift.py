"""A last logistic regression over the features that come with a candidate.

It adds to the logits that the rest of the model gave, and the rest never sees those features. So a
row without any, as in freshrank's own lists, is scored exactly as if none had ever been sent. In
one joint model, it would lack the share of the bias and of each item's worth that they had taken.
"""

import math

import numpy as np

from freshrank.config.models import WideOptions
from freshrank.kernels.columns import Array, Ragged, take
from freshrank.kernels.jit import inlined, kernel, loop
from freshrank.kernels.tables import CHANGED, ArrayTable, Table, prefixed
from freshrank.models.base import odds_of
from freshrank.models.features.crosses import ATTRIBUTE, USER_ATTRIBUTE, Features
from freshrank.models.features.quantiles import SAMPLE, Quantiles
from freshrank.models.linear.ftrl import Wide
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import OWN_ONLY, Batch, Operation
from freshrank.schema.heads import CLICK_HEAD, Heads
from freshrank.schema.tokens import FIELD_MASK, VALUE_MASK, mix

_OPTIONS = WideOptions(rows=1 << 17)
_CONSTANTS, _MOST_OF_A_TOKEN = 2, 5  # inputs
_CROWD = 6  # a row with more tokens shares out their speed, or one step would overshoot
_MEMORY = 2000  # rows, for the usual logit
_GROWN = 20_000  # labels, beyond which the rest of the model changes slowly


class Lift:
    """What a candidate's own features add to its logits.

    A number enters by smooth curves over its rank, so it can order any two candidates. Each curve
    averages 0, so a number that is left out counts as a usual one. The click logit so far is an
    input too: a retrieval score and the model often know the same thing, which must count once.
    """

    def __init__(self, heads: Heads) -> None:
        # The last columns of `logged`: the logits so far less the baseline, the click's input,
        # and how many labels the model had learned.
        self._heads, self.logged_width = len(heads), len(heads) + 2
        self._labels = ArrayTable(1, np.int64, served=False, trained=True)
        self._quantiles = Quantiles(levels=SAMPLE)
        self._wide = Wide(_OPTIONS, heads)
        self._usual = ArrayTable((1, 2), np.float64, trained=True)  # sums of p and of p × logit

    def predict(self, batch: Batch, predicting: Targets, logits: Array, logged: Array) -> None:
        """Add to the [rows, outputs] `logits`, without changing any state."""
        if len(batch.features.values):
            batch = batch._replace(features=self._quantiles.bucket(batch.features))
            logged[:, -1] = self._labels.values[0]
            self._walk(batch, predicting, logits, logged, np.zeros(len(logged), np.bool_))

    def learn(self, batch: Batch, targets: Targets, logits: Array, logged: Array) -> None:
        """Learn the labels, and add to `logits`, which has a row for each PREDICT step.

        The rows' numbers become their ranks, for good. A label is left out if the model has doubled
        its labels since the row was shown: it has outgrown that error, which would count twice.
        """
        schedule, before = targets.schedule, self._labels.values[0]
        labels = np.minimum(before + np.cumsum(schedule.operation == Operation.LEARN), _GROWN)
        if len(labels) and labels[-1] > before:
            self._labels.values[0], self._labels.dirty[0] = labels[-1], CHANGED
        if len(batch.features.values):
            shown = schedule.taking(Operation.PREDICT)
            logged[schedule.row[shown], -1] = labels[shown]
            is_label = schedule.operation & ~OWN_ONLY == Operation.LEARN
            is_outgrown = is_label & (2 * logged[schedule.row, -1] < labels)
            targets = targets._replace(weight=targets.weight * ~is_outgrown[:, None])
            is_sampled = np.zeros(len(logged), np.bool_)
            is_sampled[schedule.row[schedule.operation == Operation.PREDICT]] = True
            self._quantiles.observe(batch.features, is_sampled)
            self._walk(batch, targets, logits, logged, is_sampled)

    def parts(self, batch: Batch) -> Array:
        """[tokens, heads]: what each token of the rows' features adds to the logits."""
        ranked, users = self._quantiles.bucket(batch.features), batch.views.facts["user"].copy()
        inputs, owners = _inputs(ranked, users, np.zeros(len(users), np.float32))
        sums = np.zeros((len(ranked.values) + 1, self._heads))
        np.add.at(sums, owners, self._wide.parts(inputs))
        return sums[:-1]

    def tables(self) -> dict[str, Table]:
        own = {"quantiles": self._quantiles.table, "usual": self._usual, "labels": self._labels}
        return prefixed("lift", own | self._wide.tables())

    def _walk(
        self, batch: Batch, targets: Targets, logits: Array, logged: Array, is_sampled: Array
    ) -> None:
        schedule, own = targets.schedule, logged[:, -self.logged_width :]
        steps = np.flatnonzero(batch.features.sizes[schedule.row])
        is_shown = schedule.operation[steps] & ~OWN_ONLY == Operation.PREDICT
        lines = np.searchsorted(schedule.taking(Operation.PREDICT), steps[is_shown])
        targets, heads = take(targets, steps), self._heads
        rows, baseline = targets.schedule.row[is_shown], targets.baseline[is_shown]

        clicks = logits[lines, CLICK_HEAD]
        _centre(self._usual.values[0], self._usual.dirty, clicks, is_sampled[rows])
        own[rows, :heads], own[rows, heads] = logits[lines, :heads] - baseline, clicks

        inputs, _ = _inputs(batch.features, batch.views.facts["user"].copy(), own[:, heads].copy())
        added = self._wide.walk(inputs, targets, own[:, :heads].copy())
        logits[lines, :heads] += added[is_shown] - baseline


@loop
def _centre(sums: Array, dirty: Array, logits: Array, is_sampled: Array) -> None:
    """Subtract the mean logit of the rows that get clicked.

    A correction comes with no logged features, and so stands at that very mean.
    """
    for i, logit in enumerate(logits):
        if is_sampled[i] and math.isfinite(logit):
            chance = 1 / (1 + odds_of(-logit))
            sums[0] += chance - sums[0] / _MEMORY
            sums[1] += chance * logit - sums[1] / _MEMORY
            dirty[0] = CHANGED
        logits[i] = logit - sums[1] / sums[0] if sums[0] else 0


@kernel
def _inputs(tokens: Ragged, users: Array, click_logits: Array) -> tuple[Features, Array]:
    """The rows' inputs, and for each of these the index of its token, or -1."""
    room = _CONSTANTS * len(users) + _MOST_OF_A_TOKEN * len(tokens.values)
    starts, keys = np.zeros(len(users) + 1, np.int64), np.empty(room, np.int64)
    out, at = Features(starts, keys, np.empty(room, np.int8), np.empty(room, np.float32)), 0
    owners = np.full(room, -1)
    for row, user in enumerate(users):
        first, last = tokens.starts[row], tokens.starts[row + 1]
        pace = math.sqrt(_CROWD / max(last - first, _CROWD))
        at = _add(out, at, ATTRIBUTE, mix(0, 0), 1.0)
        at = _add(out, at, ATTRIBUTE, mix(0, 1), click_logits[row])
        for index in range(first, last):
            start, at = at, _add_token(out, at, tokens.values[index], user, pace)
            owners[start:at] = index
        starts[row + 1] = at
    return Features(starts, keys[:at], out.groups[:at], out.values[:at]), owners[:at]


@inlined
def _add_token(out: Features, at: int, token: int, user: int, pace: float) -> int:
    if token & VALUE_MASK >= SAMPLE:  # a hash, and no rank
        at = _add(out, at, ATTRIBUTE, mix(token, 0), pace)
        return _add(out, at, USER_ATTRIBUTE, mix(token, user), 0.5 * pace)
    field, x = token & FIELD_MASK, (2 * (token & VALUE_MASK) + 1) / SAMPLE - 1
    # Legendre's polynomials, and a curve that is steep at both ends as most numbers are.
    tails = min(max(math.atanh(x), -2.5), 2.5)
    for curve, value in enumerate((1.5 * x, tails, 1.5 * x * x - 0.5, x**3 - 0.6 * x)):
        at = _add(out, at, ATTRIBUTE, mix(field, curve), pace * value)
    return _add(out, at, USER_ATTRIBUTE, mix(field, user), 0.5 * pace * x)


@inlined
def _add(out: Features, at: int, group: int, key: int, value: float) -> int:
    out.keys[at], out.groups[at], out.values[at] = key, group, value
    return at + 1
