"""The gate: it keeps a model that is clearly worse than the served one from the workers."""

import numpy as np

from freshrank.config import Settings
from freshrank.core.training.gate_kinds import KindSample
from freshrank.core.training.gate_sample import STANDARD_ERRORS, Labelled, is_clearly_worse
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, length
from freshrank.models.base import Scores
from freshrank.models.linear.targets import recent_labels
from freshrank.models.protocol import Model
from freshrank.models.registry import build_model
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
        self._served = build_model(settings, "cpu")
        self._heads = settings.heads
        self.holding = False
        self.has_copy = False

    def serve(self, rows: tables.Snapshot, *, whole: bool) -> None:
        tables.load(self.copy(), rows, whole=whole)
        self.has_copy = True

    def copy(self) -> dict[str, tables.Table]:
        """The tables of the served ranker."""
        served = {name: table for name, table in self._served.tables().items() if table.served}
        return tables.prefixed("model", served)

    def judge(self, candidate: Model, recent: Labelled) -> None:
        """With too few rows to tell, the last verdict stands."""
        if (is_worse := self._is_worse(candidate, self._served, recent)) is not None:
            self.holding = is_worse

    def can_stand_for(self, candidate: Model, recent: Labelled) -> bool:
        """Whether the copy, which has taken only some of the candidate's changes, passes beside
        it. With too few rows to tell, it does not."""
        return self._is_worse(self._served, candidate, recent) is False

    def _is_worse(self, candidate: Model, other: Model, recent: Labelled) -> bool | None:
        if not length(recent):
            return None
        batch, logged = recent.shown.batch, recent.shown.logged
        own, live = candidate.rescore(batch, logged), candidate.predict(batch)
        if not all(np.isfinite(column).all() for column in (*own, *live)):
            return True
        if length(recent) < MIN_ROWS:
            return None
        served = other.rescore(batch, logged)
        return bool(
            is_clearly_worse(_losses(own, recent), _losses(served, recent), recent.weights)
            or _has_slid(own, served, recent)
            or _has_collapsed(other, own, live, recent)
            or self._fails_a_kind(candidate, other, own, live, served, recent)
        )

    def _fails_a_kind(
        self,
        candidate: Model,
        other: Model,
        own: Scores,
        live: Scores,
        served: Scores,
        recent: Labelled,
    ) -> bool:
        for column, head in enumerate(self._heads[len(BUILT_IN) :], len(BUILT_IN)):
            stream = recent_labels(candidate.tables(), head)
            kind = KindSample.of(recent.labels[:, column], recent.weights, stream)
            if len(kind.rows) < MIN_ROWS:
                continue
            noted, afresh = own.predicted[:, column], live.predicted[:, column]
            if kind.is_worse(noted, served.predicted[:, column]):
                return True
            if kind.can_order:  # as in `_has_collapsed`
                losses = kind.deviances(afresh)
                if kind.mean(losses) > COLLAPSE * kind.mean(kind.deviances(noted)):
                    of_served = other.predict(recent.shown.batch).predicted[:, column]
                    if is_clearly_worse(losses, kind.deviances(of_served), kind.weights):
                        return True
        return False


def _has_collapsed(other: Model, own: Scores, live: Scores, recent: Labelled) -> bool:
    """Scoring afresh also tries the counters. They now hold these rows' own labels, which can
    mislead a healthy model, so only a collapse counts."""
    ratio = _mean(live.p_click, recent) / _mean(own.p_click, recent)
    loss = _mean(_losses(live, recent), recent)
    if ratio > 1 / COLLAPSE and loss < COLLAPSE * _mean(_losses(own, recent), recent):
        return False
    served = _losses(other.predict(recent.shown.batch), recent)
    return is_clearly_worse(_losses(live, recent), served, recent.weights)


def _has_slid(own: Scores, served: Scores, recent: Labelled) -> bool:
    """Whether it misses the click rate by more, or loses to a constant by more, than `served`."""
    labels = recent.labels[:, : len(BUILT_IN)]
    rates = np.average(labels, axis=0, weights=recent.weights).clip(1e-6, 1 - 1e-6)
    clicks = labels[:, CLICK_HEAD].sum()
    allowed = np.log(OFF_BY) + STANDARD_ERRORS * np.sqrt(1 / max(clicks, 1))
    misses = [abs(np.log(_mean(one.p_click, recent) / rates[CLICK_HEAD])) for one in (own, served)]
    if clicks and misses[0] > max(allowed, misses[1]):
        return True
    constant = -np.log(np.where(labels, rates, 1 - rates)).sum(1)
    losses = _losses(own, recent)
    is_behind = _mean(losses, recent) > _mean(_losses(served, recent), recent)
    return is_behind and bool(clicks) and is_clearly_worse(losses, constant, recent.weights)


def _mean(values: Array, recent: Labelled) -> float:
    return float(np.average(values, weights=recent.weights))


def _losses(scores: Scores, recent: Labelled) -> Array:
    """[rows]: the log-loss of the click and the dislike head together."""
    p, labels = (columns[:, : len(BUILT_IN)] for columns in (scores.predicted, recent.labels))
    losses: Array = -np.log(np.where(labels, p, 1 - p)).sum(1)
    return losses
