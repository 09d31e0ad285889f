"""A log's shown items, grouped into slates, each with its place and its propensity."""

from typing import NamedTuple

import numpy as np
import polars as pl

from freshrank.config import Settings
from freshrank.config.mapping.paths import several
from freshrank.inputs.files import Log, Number
from freshrank.kernels.columns import Array
from freshrank.schema.features import NO_POSITION
from freshrank.schema.keys import keys_of

PROPENSITY = "--column propensity=NAME"


class Slates(NamedTuple):
    """A row for each shown item, by time, user and position. A slate is one user's at one time."""

    row: Array  # its number in the log
    slate: Array  # numbered in order of time
    user: Array  # numbered from 0
    item: Array  # keys
    ts: Array
    place: Array  # its position, with the log's top as 0
    rank: Array  # the rows of its slate that are above it
    size: Array  # of its slate
    propensity: Array  # NaN where the log has none

    def wholly(self, holds: Array) -> Array:
        """For each row, whether this holds of every row of its slate."""
        found: Array = (np.bincount(self.slate, ~holds) == 0)[self.slate]
        return found


def propensity_number(settings: Settings) -> Number:
    """Where the settings say that the propensities are, or else beside the items or in them."""
    source = settings.sources.impressions
    paths = several(settings.log.columns.get("propensity") or (source and source.propensity) or ())
    if not paths:
        lists = several(settings.log.columns.get("items") or (source and source.items) or ())
        entries = (f"{path.partition('[]')[0]}[].propensity" for path in (*lists, "items"))
        paths = ("propensity", *(path for path in entries if " " not in path))
    return Number(PROPENSITY, paths, above=0, at_most=1, may_be_empty=True, is_withheld=True)


def slates_of(log: Log, propensities: Array) -> Slates:
    """Without resent impressions. An item with no position is a slate by itself."""
    rows = log.shown.with_row_index("row").sort("ts", "user", "position", "row")
    if not log.is_flat:
        is_first = pl.struct("user", "id", "item", "position").is_first_distinct()
        rows = rows.filter(is_first | pl.col("id").is_null())
    position, is_placed = pl.col("position"), pl.col("position") != NO_POSITION
    rows = rows.with_columns(
        slate=pl.struct("ts", "user", pl.when(~is_placed).then("row")).rle_id(),
        user=pl.col("user").rank("dense") - 1,
        place=pl.when(is_placed).then(position - position.filter(is_placed).min()).otherwise(0),
    ).with_columns(rank=pl.int_range(pl.len()).over("slate"), size=pl.len().over("slate"))
    names = rows["item"].unique().sort()
    keys = keys_of(names.to_list())[names.search_sorted(rows["item"]).to_numpy()]
    row, slate, user, ts, place, rank, size = (
        rows[name].to_numpy().astype(np.int64)
        for name in ("row", "slate", "user", "ts", "place", "rank", "size")
    )
    return Slates(row, slate, user, keys, ts, place, rank, size, propensities[row])
