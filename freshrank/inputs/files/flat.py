"""Flat logs: a row for each impression, with its labels."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from freshrank.config.logs import FLAT_FIELDS
from freshrank.errors import FreshrankError
from freshrank.inputs.files.fields import (
    LABEL_FORMS,
    constant,
    read_compact_ids,
    read_labels,
    read_positions,
    read_ratings,
)
from freshrank.inputs.files.log import Counts, Log, kept, read_contexts, unused_columns
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.publishers import DISLIKED_UP_TO, LIKED_FROM
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import Table
from freshrank.inputs.files.times import read_times
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION


class FlatLog(Log):
    """Its further columns are click and dislike (Boolean)."""

    @cached_property
    def counts(self) -> Counts:
        clicks, dislikes = self.columns["click"], self.columns["dislike"]
        return Counts(sum(map(len, clicks)), clicks.sum(), dislikes.sum())

    def events(self, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
        """Each row is an impression. Its click and its dislike follow, and have its number."""
        start, later = 0, pl.col("ts") + int(feedback_delay_ms)
        for chunk in self.compact_chunks():
            rows = chunk.with_columns(row=pl.int_range(start, start + chunk.height))
            start += chunk.height
            kinds = {
                CLICK: rows.filter("click").with_columns(later),
                DISLIKE: rows.filter("dislike").with_columns(later),
                IMPRESSION: rows,
            }
            yield pl.concat(
                own.drop("click", "dislike").with_columns(kind=pl.lit(kind, pl.Int8))
                for kind, own in kinds.items()
            )


def read_flat(table: Table, mapping: Mapping) -> FlatLog:
    # A missing column is better news than a bad cell in another.
    required = ("user", "item", "ts") if mapping.rating else ("user", "item", "ts", "click")
    fields = mapping.fields(table, FLAT_FIELDS, required)
    if mapping.rating:
        fields["click"] = fields["dislike"] = mapping.rating
        table.column(mapping.rating, "give the file of ratings. This one has")
    if not table.height:
        raise FreshrankError(f"{table.path} has no rows; give a log with a row for each impression")
    names = mapping.contexts(table, fields)
    contexts, indices = read_contexts(table, names)
    clicks, dislikes = _rated(table, mapping.rating) if mapping.rating else _labelled(table, fields)
    positions = read_positions(table, fields.get("position"))
    columns = {  # in the order that the digest has them
        "user": read_compact_ids(table, fields["user"]),
        "item": read_compact_ids(table, fields["item"]),
        "ts": read_times(table, fields["ts"]),
        "click": clicks,
        "dislike": dislikes,
        "position": positions,
        "context": indices,
    }
    unused = unused_columns(table, [*fields.values(), *names.values()])
    return FlatLog(kept(columns), contexts, unused)


def _labelled(table: Table, fields: dict[str, str]) -> tuple[Cells, Cells]:
    clicks = read_labels(table, fields["click"])
    table.refuse(fields["click"], clicks.empty(), LABEL_FORMS)
    if "dislike" not in fields:
        return clicks, constant(table, False, pl.Boolean())
    return clicks, read_labels(table, fields["dislike"]).map(lambda own: own.fill_null(False))


def _rated(table: Table, name: str) -> tuple[Cells, Cells]:
    stars = read_ratings(table, name)
    return stars.map(lambda own: own >= LIKED_FROM), stars.map(lambda own: own <= DISLIKED_UP_TO)
