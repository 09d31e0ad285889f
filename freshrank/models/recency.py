"""Dense inputs that say what a user has been doing lately."""

import numpy as np

from freshrank.columns import Array
from freshrank.models.base import HEADS, Views

_SPANS = np.array([1, 3, 8, 20, 60])  # closed impressions
WIDTH = HEADS * len(_SPANS) + 8


def describe(views: Views) -> Array:
    """Recent label rates, and how long ago the last impression and each kind of event was."""
    facts = views.facts
    spans = np.minimum(facts["closed"][:, None], _SPANS)[:, None, :]
    hits = np.bitwise_count(facts["outcomes"][:, :, None] & ((1 << spans) - 1))
    rates = (2 * hits - spans) / (spans + 1)
    since_shown_s = facts["since_shown_ms"] / 1000
    since_last_s = np.where(views.history[:, :, 0] != 0, views.ages_s[:, :, 0], -1)
    columns = [
        rates.reshape(len(facts), HEADS * len(_SPANS)),
        _log_scale(since_shown_s),
        np.exp(-np.abs(since_shown_s) / 10) * (since_shown_s >= 0),
        since_shown_s == 0,
        _log_scale(since_last_s),
        np.log1p(facts["closed"]) / 3,
        np.log1p(facts["open"]),
    ]
    return np.column_stack(columns).astype(np.float32)


def _log_scale(values: Array) -> Array:
    """Seconds to years land between -1 and 2.5; a value that is unknown (negative) lands above."""
    return np.where(values < 0, 3.0, np.log1p(np.maximum(values, 0)) / 5 - 1)
