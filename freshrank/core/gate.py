"""Keeps a model that is clearly worse than the one being served from reaching the workers."""

import numpy as np

from freshrank.columns import Array, length
from freshrank.config import Settings
from freshrank.core.trainer import Labelled
from freshrank.models import tables
from freshrank.models.base import Model, Scores
from freshrank.models.registry import build_model

MIN_ROWS = 64
WORSE_BY = 0.1  # of the served model's loss
STANDARD_ERRORS = 3.0
COLLAPSE = 2.0  # nats for each row


class Gate:
    """Holds a copy of the served ranker, and tries both on the latest labelled impressions.

    The candidate has trained on those rows, so a healthy one wins easily. What the gate catches is
    a model that has diverged; one that has faithfully learned wrong labels takes a rollback.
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
        batch, notes, labels = recent.shown.batch, recent.shown.notes, recent.labels
        own = _losses(candidate.rescore(batch, notes), labels)
        # Scoring afresh also tries the counters. They now hold these rows' own labels, which can
        # mislead a healthy model, so only a collapse counts.
        live = _losses(candidate.predict(batch), labels)
        if not np.isfinite([own, live]).all():
            self.holding = True
        elif len(own) >= MIN_ROWS:
            self.holding = self._is_worse(own, recent) or self._has_collapsed(live, recent)

    def _is_worse(self, own: Array, recent: Labelled) -> bool:
        shown = recent.shown
        served = _losses(self._served.rescore(shown.batch, shown.notes), recent.labels)
        excess = own - served
        noise = STANDARD_ERRORS * excess.std() / np.sqrt(len(excess))
        return bool(excess.mean() > max(WORSE_BY * served.mean(), noise))

    def _has_collapsed(self, live: Array, recent: Labelled) -> bool:
        if live.mean() <= COLLAPSE:  # no loss is negative, so the served model need not be asked
            return False
        served = _losses(self._served.predict(recent.shown.batch), recent.labels)
        return bool(live.mean() > served.mean() + COLLAPSE)


def _losses(scores: Scores, labels: Array) -> Array:
    p = np.column_stack([scores.p_click, scores.p_dislike])
    losses: Array = -np.log(np.where(labels, p, 1 - p)).sum(1)
    return losses
