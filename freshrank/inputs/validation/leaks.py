"""Fields that look like outcomes: known only after the item was shown, and so no use to rank by."""

import re

import numpy as np
import polars as pl

from freshrank.kernels.quality import measure

_BINS = 16
_LEAST = 20  # rows that any evidence must rest on
_TOO_GOOD_AUC = 0.9
_CERTAIN = 0.95
_OUTCOME = re.compile(
    r"(^|_)(dwell\w*|(watch|play|read|stay|view)(ed)?_?(time|ratio|ms|secs?|seconds)|time_spent"
    r"|(is|has|was|did)_(click|like|hate|follow|comment|forward|share|buy|purchase)d?"
    r"|clicked|liked|disliked|purchased|converted|completed|long_view|rating|reward|label|outcome)"
    r"($|_)"
)


def is_named_like_an_outcome(name: str) -> bool:
    words = re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()
    return bool(_OUTCOME.search(words))


def evidence(cells: pl.Series, labels: pl.DataFrame) -> str | None:
    """How this field alone gives a label away. Rates are counted on half of the rows and judged
    on the rest, or any id would seem to."""
    buckets = _buckets(cells)
    counted = np.random.default_rng(0).random(len(cells)) < 0.5
    for label in labels.columns:
        y = labels[label].to_numpy()
        judged = y[~counted]
        if min(judged.sum(), (~judged).sum()) < _LEAST:
            continue
        seen, hits = (np.bincount(buckets, weights=w & counted) for w in (np.True_, y))
        rates = ((hits + judged.mean()) / (seen + 1))[buckets[~counted]]
        auc = measure(judged, rates, np.zeros(len(judged), np.int64)).auc or 0
        if auc >= _TOO_GOOD_AUC:
            return f"alone, it predicts the {label} with an AUC of {auc:.2f}"
        sure = judged[rates >= _CERTAIN]
        if len(sure) >= _LEAST and sure.mean() >= _CERTAIN and judged.mean() < 0.8:
            return f"some of its values come with a {label} {sure.mean():.0%} of the time"
    return None


def _buckets(cells: pl.Series) -> np.ndarray:
    """Quantiles for a number of many values, else the values. Bucket 0 is for empty cells."""
    numbers = cells.cast(pl.Float64, strict=False)
    if numbers.null_count() == cells.null_count() and numbers.n_unique() > _BINS:
        cells = numbers.rank("min").cast(pl.Int64) * _BINS // len(cells) * 2 + (numbers != 0)
    return cells.rank("dense").fill_null(0).cast(pl.Int64).to_numpy()
