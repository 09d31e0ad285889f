"""Fields that look like outcomes: known only after the item was shown, and so no use to rank by."""

import re
from collections.abc import Iterator

import numpy as np
import polars as pl

from freshrank.inputs.validation.sample import Leak, Sample
from freshrank.kernels.quality import measure
from freshrank.schema import tokens
from freshrank.schema.events import IMPRESSION, tokens_of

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


def find(sample: Sample, labels: pl.DataFrame, start_ms: int) -> Iterator[Leak]:
    """`labels` has a row for each shown item. Those before `start_ms` may lack theirs."""
    rows, (starts, values) = sample.events.rows, sample.events.tokens
    is_shown = rows["kind"] == IMPRESSION
    fields = [(name, False, cells) for name, cells in sample.unused.items()]
    for name in sorted(sample.context)[:256]:
        zero = tokens_of("context", {name: 0})[-1]  # less this, a number's token keeps its order
        (own,) = np.nonzero((values >= 0) & ((values ^ zero) & tokens.FIELD_MASK == 0))
        cells = pl.Series(values[own] - zero).cast(pl.String)
        cells = cells if (values[own] & tokens.NUMBER).any() else "#" + cells
        last = np.full(len(rows), len(own))
        last[starts.searchsorted(own, "right") - 1] = np.arange(len(own))
        fields.append((name, True, cells.extend_constant(None, 1).gather(last[is_shown])))
    is_whole = rows["ts"][is_shown] >= start_ms
    for name, used, held in fields:
        if held is not None and (
            found := _evidence(held.filter(is_whole), labels.filter(is_whole))
        ):
            yield Leak(name, used, found, by_name_only=False)
        elif _OUTCOME.search(re.sub(r"(?<=[a-z])(?=[A-Z])|\W+", "_", name).lower()):
            yield Leak(name, used, "it is named like an outcome", by_name_only=True)


def _evidence(cells: pl.Series, labels: pl.DataFrame) -> str | None:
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
        auc = measure(judged, rates).auc or 0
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
