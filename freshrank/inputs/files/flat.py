"""Flat logs: a row for each impression, with its labels."""

from collections.abc import Iterator
from functools import cached_property

import polars as pl

from freshrank.config.logs import FLAT_FIELDS
from freshrank.errors import FreshrankError
from freshrank.inputs.files.features import feature_columns, read_features
from freshrank.inputs.files.fields import (
    LABEL_FORMS,
    constant,
    read_compact_ids,
    read_feedback,
    read_labels,
    read_positions,
    read_ratings,
)
from freshrank.inputs.files.log import FEEDBACK, Counts, Log, kept, read_contexts, unused_columns
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.publishers import DISLIKED_UP_TO, LIKED_FROM
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import Table
from freshrank.inputs.files.times import read_times
from freshrank.schema.events import IMPRESSION, kind_and_key
from freshrank.schema.heads import BUILT_IN


class FlatLog(Log):
    """A log with a row for each shown item.

    Its further columns are click and dislike (Boolean) and, for each declared kind, feedback.NAME
    (Float64): its value, 1 if it is binary and happened, and else 0.
    """

    @cached_property
    def counts(self) -> Counts:
        clicks, dislikes = self.columns["click"], self.columns["dislike"]
        return Counts(sum(map(len, clicks)), clicks.sum(), dislikes.sum())

    @cached_property
    def actions(self) -> dict[str, int]:
        return {
            head.name: self.columns[FEEDBACK + head.name].map(lambda own: own > 0).sum()
            for head in self.heads[len(BUILT_IN) :]
        }

    def events(self, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
        """Each row is an impression. Its feedback follows, and has its number."""
        start, later = 0, pl.col("ts") + int(feedback_delay_ms)
        names = [head.name if head in BUILT_IN else FEEDBACK + head.name for head in self.heads]

        def marked(rows: pl.DataFrame, kind: int, key: int, value: pl.Expr) -> pl.DataFrame:
            if len(self.heads) > len(BUILT_IN):
                rows = rows.with_columns(head=pl.lit(key, pl.Int32), value=value, undo=False)
            return rows.drop(names).with_columns(kind=pl.lit(kind, pl.Int8))

        for chunk in self.compact_chunks():
            rows = chunk.with_columns(row=pl.int_range(start, start + chunk.height))
            start += chunk.height
            feedback = (
                marked(
                    rows.filter(pl.col(name).cast(pl.Boolean)).with_columns(later),
                    *kind_and_key(head),
                    pl.col(name) if head.numeric else pl.lit(0.0),
                )
                for head, name in zip(self.heads, names, strict=True)
            )
            yield pl.concat([*feedback, marked(rows, IMPRESSION, 0, pl.lit(0.0))])


def read_flat(table: Table, mapping: Mapping) -> FlatLog:
    # A missing column is better news than a bad cell in another.
    required = ("user", "item", "ts") if mapping.rating else ("user", "item", "ts", "click")
    kinds = [head.name for head in mapping.kinds]
    fields = mapping.fields(table, [*FLAT_FIELDS, *kinds], [*required, *kinds])
    if mapping.rating:
        fields["click"] = fields["dislike"] = mapping.rating
        table.column(mapping.rating, "give the file of ratings. This one has")
    if not table.height:
        raise FreshrankError(f"{table.path} has no rows; give a log with a row for each impression")
    names = mapping.contexts(table, fields)
    contexts, indices = read_contexts(table, names, mapping.declared)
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
    for head in mapping.kinds:
        cells = read_feedback(table, fields[head.name], numeric=head.numeric)
        columns[FEEDBACK + head.name] = cells.map(lambda own: own.cast(pl.Float64).fill_null(0))
    used = [*fields.values(), *names.values()]
    if features := feature_columns(table, used):
        columns["features"] = read_features(table, features)
    unused = unused_columns(table, [*used, *features.values()])
    return FlatLog(kept(columns), contexts, unused, mapping.heads, mapping.declared)


def _labelled(table: Table, fields: dict[str, str]) -> tuple[Cells, Cells]:
    clicks = read_labels(table, fields["click"])
    table.refuse(fields["click"], clicks.empty(), LABEL_FORMS)
    if "dislike" not in fields:
        return clicks, constant(table, False, pl.Boolean())
    return clicks, read_labels(table, fields["dislike"]).map(lambda own: own.fill_null(False))


def _rated(table: Table, name: str) -> tuple[Cells, Cells]:
    stars = read_ratings(table, name)
    return stars.map(lambda own: own >= LIKED_FROM), stars.map(lambda own: own <= DISLIKED_UP_TO)
