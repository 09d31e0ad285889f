"""Keeps a model that is clearly worse than the one being served from reaching the workers."""

import numpy as np

from freshrank.config import Settings
from freshrank.core.training.gate_sample import Labelled
from freshrank.kernels import tables
from freshrank.kernels.columns import Array, length
from freshrank.models.base import Model, Scores
from freshrank.models.registry import build_model
from freshrank.schema.features import CLICKS

MIN_ROWS = 64
WORSE_BY = 0.1  # of the other's loss
STANDARD_ERRORS = 3.0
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
        self.holding = False

    def serve(self, rows: tables.Snapshot, *, whole: bool) -> None:
        served = {name: table for name, table in self._served.tables().items() if table.served}
        tables.load(tables.prefixed("model", served), rows, whole=whole)

    def judge(self, candidate: Model, recent: Labelled) -> None:
        """With too few rows to tell, the last verdict stands."""
        if not length(recent):
            return
        batch, notes = recent.shown.batch, recent.shown.notes
        own, live = candidate.rescore(batch, notes), candidate.predict(batch)
        if not all(np.isfinite(column).all() for column in (*own, *live)):
            self.holding = True
        elif length(recent) >= MIN_ROWS:
            served = self._served.rescore(batch, notes)
            self.holding = (
                _is_clearly_worse(_losses(own, recent), _losses(served, recent), recent)
                or _has_slid(own, served, recent)
                or self._has_collapsed(own, live, recent)
            )

    def _has_collapsed(self, own: Scores, live: Scores, recent: Labelled) -> bool:
        """Scoring afresh also tries the counters. They now hold these rows' own labels, which can
        mislead a healthy model, so only a collapse counts."""
        ratio = _mean(live.p_click, recent) / _mean(own.p_click, recent)
        loss = _mean(_losses(live, recent), recent)
        if ratio > 1 / COLLAPSE and loss < COLLAPSE * _mean(_losses(own, recent), recent):
            return False
        served = _losses(self._served.predict(recent.shown.batch), recent)
        return _is_clearly_worse(_losses(live, recent), served, recent)


def _has_slid(own: Scores, served: Scores, recent: Labelled) -> bool:
    """Whether it misses the click rate by more, or loses to a constant by more, than `served`."""
    rates = np.average(recent.labels, axis=0, weights=recent.weights).clip(1e-6, 1 - 1e-6)
    clicks = recent.labels[:, CLICKS].sum()
    allowed = np.log(OFF_BY) + STANDARD_ERRORS * np.sqrt(1 / max(clicks, 1))
    misses = [abs(np.log(_mean(one.p_click, recent) / rates[CLICKS])) for one in (own, served)]
    if clicks and misses[0] > max(allowed, misses[1]):
        return True
    constant = -np.log(np.where(recent.labels, rates, 1 - rates)).sum(1)
    losses = _losses(own, recent)
    is_behind = _mean(losses, recent) > _mean(_losses(served, recent), recent)
    return is_behind and bool(clicks) and _is_clearly_worse(losses, constant, recent)


def _is_clearly_worse(own: Array, other: Array, recent: Labelled) -> bool:
    excess, shares = own - other, recent.weights / recent.weights.sum()
    mean = _mean(excess, recent)
    noise = STANDARD_ERRORS * np.linalg.norm(shares * (excess - mean))
    return bool(mean > max(WORSE_BY * _mean(other, recent), noise))


def _mean(values: Array, recent: Labelled) -> float:
    return float(np.average(values, weights=recent.weights))


def _losses(scores: Scores, recent: Labelled) -> Array:
    p = np.column_stack([scores.p_click, scores.p_dislike])
    losses: Array = -np.log(np.where(recent.labels, p, 1 - p)).sum(1)
    return losses
