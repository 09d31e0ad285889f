"""The rows that a mapping makes of its records, and the native messages that they stand for."""

from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple, Self

import msgspec
import polars as pl

from freshrank.inputs.mapping.faults import Fault, first_of_each
from freshrank.messages import (
    Action,
    Attributes,
    Candidate,
    Feedback,
    Impression,
    ItemUpdate,
    UserUpdate,
)
from freshrank.schema.calls import Message, Topic
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, PROFILE, kind_and_key
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import Heads

ITEM = 5  # the kind of a row that updates an item, beside those of `schema.events`
NUMBER = "number."  # begins the name of a column that a `Number` asks for

# Each column's type, and what it holds where a frame lacks it or has a null.
COLUMNS: dict[str, tuple[Any, Any]] = {
    "record": (pl.UInt32, 0),  # its index in the batch
    "kind": (pl.Int8, None),
    "user": (pl.String, None),
    "item": (pl.String, None),
    "ts": (pl.Int64, None),
    "id": (pl.String, None),
    "impression": (pl.String, None),
    "position": (pl.Int32, NO_POSITION),
    "context": (pl.UInt32, 0),  # an index into the objects; for an update, of its attributes
    "slate": (pl.Int16, 1),  # on a slate's first row, how many rows it has; else 0
    "head": (pl.Int32, 0),
    "value": (pl.Float64, 0),
    "undo": (pl.Boolean, False),  # for an update, a removal
    "own": (pl.Boolean, False),  # feedback that came in its impression's record, with no time
    "features": (pl.UInt32, 0),  # an index into the objects
}

decoded = msgspec.json.Decoder(Attributes).decode


class Mapped(NamedTuple):
    """What a batch of records means."""

    rows: pl.DataFrame  # some of `COLUMNS`, for the sound records
    objects: pl.Series  # contexts, features and attributes, as JSON. The first is empty.
    faults: list[Fault]  # a record is in one at most
    refused: pl.DataFrame  # as much as could be read of the records at fault
    unmapped: int  # sound records that no section takes

    @classmethod
    def of(
        cls, rows: pl.DataFrame, objects: list[str], faults: list[Fault], untaken: pl.Series
    ) -> Self:
        if not faults:
            return cls(rows, pl.Series(objects), [], rows.clear(), int(untaken.sum()))
        faults = first_of_each(faults)
        bad = pl.concat([one.records for one in faults])
        is_bad = rows["record"].is_in(bad.implode())
        unmapped = int(untaken.sum()) - int(untaken[bad].sum())
        return cls(rows.filter(~is_bad), pl.Series(objects), faults, rows.filter(is_bad), unmapped)

    def blocked(self) -> list[tuple[int, str, str]]:
        """The record, user and item of each dislike that is at fault for some other field."""
        if not self.faults:
            return []
        rows = complete(self.refused).filter(kind=DISLIKE, undo=False)
        return rows.select("record", "user", "item").drop_nulls().rows()

    def spelled_out(self) -> pl.DataFrame:
        """All the columns, with each object's JSON in place of its index."""
        rows = complete(self.rows)
        return rows.with_columns(self.objects[rows[x]].alias(x) for x in ("context", "features"))


def complete(rows: pl.DataFrame, *names: str) -> pl.DataFrame:
    """With these of `COLUMNS`, or with all."""

    def column(name: str) -> pl.Expr:
        usual = pl.lit(COLUMNS[name][1], COLUMNS[name][0])
        return pl.col(name).fill_null(usual) if name in rows.columns else usual.alias(name)

    return rows.with_columns(map(column, names or COLUMNS))


def link_own_feedback(
    frames: list[pl.DataFrame], is_flat: bool, origins: pl.Series
) -> pl.DataFrame:
    """The sections' rows as one frame. Feedback on an item that its own record shows names that
    impression, or else it would go to an earlier showing."""
    kept = pl.selectors.by_name(*COLUMNS, require_all=False) | pl.selectors.starts_with(NUMBER)
    frames = [frame.select(kept) for frame in frames]
    rows = pl.concat([complete(pl.DataFrame(), "record", "kind").clear(), *frames], how="diagonal")
    if is_flat:
        return rows
    rows = rows.sort("record", maintain_order=True) if len(frames) > 1 else rows
    is_shown, is_feedback = pl.col("kind") == IMPRESSION, pl.col("kind") < IMPRESSION
    both = rows.filter(is_shown)["record"].implode(), rows.filter(is_feedback)["record"].implode()
    is_both = rows["record"].is_in(both[0]) & rows["record"].is_in(both[1])
    if not is_both.any():
        return rows
    rows = complete(rows, "id", "impression").with_columns(origin=origins[rows["record"]])
    nth = pl.col("record") - pl.col("record").min().over("origin")  # of the events in one record
    derived = pl.when(is_shown & is_both).then(pl.format("{}@{}.{}", "ts", "origin", nth))
    rows = rows.with_columns(pl.col("id").fill_null(derived))
    keys = ["record", "user", "item"]
    shown = rows.filter(is_shown & is_both).unique(keys).select(*keys, shown="id", shown_at="ts")
    rows = rows.join(shown, keys, "left", maintain_order="left")
    named = pl.when(is_feedback).then(pl.col("impression").fill_null(pl.col("shown")))
    own = (named == pl.col("shown")) & (pl.col("ts") == pl.col("shown_at"))
    return rows.with_columns(impression=named, own=own).drop("origin", "shown", "shown_at")


def messages_of(rows: pl.DataFrame, heads: Heads) -> Iterator[tuple[int, Topic, Message]]:
    """Each with its record. `rows` are as `Mapped.spelled_out` gives them."""
    by_key = {kind_and_key(head): head for head in heads}
    remaining = rows.select(*COLUMNS).iter_rows()
    for row in remaining:
        record, kind, user, item, ts, name, named, position, context, size, *rest = row
        key, value, undo, _, _ = rest
        values = None if context == "{}" or undo else decoded(context)
        if kind == IMPRESSION:
            entries = [
                one[3] if one[-1] in (None, "{}") else Candidate(one[3], decoded(one[-1]))
                for one in (row, *islice(remaining, size - 1))
            ]
            # A lone item goes as `item`, since in a list it would have a position that it lacks.
            items, item = (None, item) if entries == [item] else (entries, None)
            first = None if position == NO_POSITION else position
            yield record, "impressions", Impression(user, items, item, first, ts, name, values)
        elif kind == ITEM:
            yield record, "items", ItemUpdate(item, values, undo)
        elif kind == PROFILE:
            yield record, "users", UserUpdate(user, values)
        elif kind == ACTION or undo:
            head = by_key[kind, key]
            amount = value if head.numeric and not undo else None
            yield record, "actions", Action(head.name, user, item, amount, undo, ts, name, named)
        else:
            topic: Topic = "clicks" if kind == CLICK else "dislikes"
            yield record, topic, Feedback(user, item, ts, name, named)
