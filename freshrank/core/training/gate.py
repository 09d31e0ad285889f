"""The gate: it keeps a model that is clearly worse than the served one from the workers."""

import numpy as np

from freshrank.config import Settings
from freshrank.core.training.gate_copy import ServedCopy
from freshrank.core.training.gate_kinds import KindSample
from freshrank.core.training.gate_sample import STANDARD_ERRORS, Labelled, is_clearly_worse
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, length
from freshrank.models.base import Scores
from freshrank.models.linear.targets import recent_labels
from freshrank.models.protocol import Model
from freshrank.schema.heads import BUILT_IN, CLICK_HEAD

MIN_ROWS = 64
OFF_BY = 1.25  # times the click rate
COLLAPSE = 3.0  # times the mean `p_click` that the same rows get as they were shown


class Gate:
    """Holds a copy of the served ranker, and tries both on the latest labelled impressions.

    The candidate has trained on those rows, so a healthy one wins easily. It is held if it is
    clearly worse than the served one, or if it is bad by itself and the served one is better:
    a slide in small steps ends there. Each verdict is made afresh, so the gate lets go as soon as
    the candidate recovers or the served model is no better. One that has faithfully learned wrong
    labels takes a rollback.
    """

    def __init__(self, settings: Settings) -> None:
        self._served = ServedCopy(settings)
        self._heads = settings.heads
        self.holding = False
        self.has_copy = False
        # Whether the copy, which lacks some changes, does as well as the trainer did on these rows
        # when they were shown.
        self.can_trail = False

    def serve(self, rows: tables.Snapshot, *, whole: bool) -> None:
        tables.load(self.copy(), rows, whole=whole)
        self.has_copy = True

    def copy(self) -> dict[str, tables.Table]:
        """The tables of the served ranker."""
        return self._served.tables

    def judge(self, candidate: Model, recent: Labelled) -> None:
        """With too few rows to tell, the last verdict stands."""
        self.can_trail = False
        if not length(recent):
            return
        batch, logged = recent.shown.batch, recent.shown.logged
        own, live = candidate.rescore(batch, logged), candidate.predict(batch)
        if not all(np.isfinite(column).all() for column in (*own, *live)):
            self.holding = True
        elif length(recent) >= MIN_ROWS:
            served, kinds = self._served.rescore(batch, logged), self._kinds(candidate, recent)
            self.holding = (
                _is_worse(own.predicted, served.predicted, recent, kinds)
                or _has_collapsed(self._served, own, live, recent)
                or _has_lost_a_kind(self._served, own, live, recent, kinds)
            )
            is_sound = bool(np.isfinite(served.predicted).all())
            as_shown = recent.shown.predicted
            self.can_trail = is_sound and not _is_worse(served.predicted, as_shown, recent, kinds)

    def _kinds(self, candidate: Model, recent: Labelled) -> dict[int, KindSample]:
        """By column, the declared kinds that have enough labels to judge by."""
        kinds = {}
        for column, head in enumerate(self._heads[len(BUILT_IN) :], len(BUILT_IN)):
            stream = recent_labels(candidate.tables(), head)
            kinds[column] = KindSample.of(recent.labels[:, column], recent.weights, stream)
        return {column: kind for column, kind in kinds.items() if len(kind.rows) >= MIN_ROWS}


def _is_worse(own: Array, other: Array, recent: Labelled, kinds: dict[int, KindSample]) -> bool:
    """Of two models' predictions, [rows, heads]."""
    return (
        is_clearly_worse(_losses(own, recent), _losses(other, recent), recent.weights)
        or _has_slid(own, other, recent)
        or any(kind.is_worse(own[:, column], other[:, column]) for column, kind in kinds.items())
    )


def _has_lost_a_kind(
    other: ServedCopy, own: Scores, live: Scores, recent: Labelled, kinds: dict[int, KindSample]
) -> bool:
    """As `_has_collapsed`, for the declared kinds."""
    for column, kind in kinds.items():
        if kind.can_order:
            losses = kind.deviances(live.predicted[:, column])
            if kind.mean(losses) > COLLAPSE * kind.mean(kind.deviances(own.predicted[:, column])):
                of_served = other.predict(recent.shown.batch).predicted[:, column]
                if is_clearly_worse(losses, kind.deviances(of_served), kind.weights):
                    return True
    return False


def _has_collapsed(other: ServedCopy, own: Scores, live: Scores, recent: Labelled) -> bool:
    """Scoring afresh also tries the counters. They now hold these rows' own labels, which can
    mislead a healthy model, so only a collapse counts."""
    ratio = _mean(live.p_click, recent) / _mean(own.p_click, recent)
    losses, as_logged = _losses(live.predicted, recent), _losses(own.predicted, recent)
    if ratio > 1 / COLLAPSE and _mean(losses, recent) < COLLAPSE * _mean(as_logged, recent):
        return False
    served = _losses(other.predict(recent.shown.batch).predicted, recent)
    return is_clearly_worse(losses, served, recent.weights)


def _has_slid(own: Array, served: Array, recent: Labelled) -> bool:
    """Whether it misses the click rate by more, or loses to a constant by more, than `served`."""
    labels = recent.labels[:, : len(BUILT_IN)]
    rates = np.average(labels, axis=0, weights=recent.weights).clip(1e-6, 1 - 1e-6)
    clicks = labels[:, CLICK_HEAD].sum()
    allowed = np.log(OFF_BY) + STANDARD_ERRORS * np.sqrt(1 / max(clicks, 1))
    means = np.array([_mean(one[:, CLICK_HEAD], recent) for one in (own, served)])
    misses = abs(np.log(means / rates[CLICK_HEAD]))
    if clicks and misses[0] > max(allowed, misses[1]):
        return True
    constant = -np.log(np.where(labels, rates, 1 - rates)).sum(1)
    losses = _losses(own, recent)
    is_behind = _mean(losses, recent) > _mean(_losses(served, recent), recent)
    return is_behind and bool(clicks) and is_clearly_worse(losses, constant, recent.weights)


def _mean(values: Array, recent: Labelled) -> float:
    return float(np.average(values, weights=recent.weights))


def _losses(predicted: Array, recent: Labelled) -> Array:
    """[rows]: the log-loss of the click and the dislike head together."""
    p, labels = (columns[:, : len(BUILT_IN)] for columns in (predicted, recent.labels))
    losses: Array = -np.log(np.where(labels, p, 1 - p)).sum(1)
    return losses
