"""The join, by the rules of `state/users/join.py`, but over a whole sample and with no window."""

from typing import NamedTuple

import polars as pl

from freshrank.schema.events import IMPRESSION, kind_and_key
from freshrank.schema.heads import Head, Heads

_SAME = "kind", "head", "undo", "user", "item", "position"


class Joined(NamedTuple):
    """A sample's feedback with the impressions that it meets, and so their labels."""

    feedback: pl.DataFrame  # kind, head, ts, impression; row and delay, null with no impression
    labels: pl.DataFrame  # by kind, whether each shown item had it


def is_resend() -> pl.Expr:
    first = pl.struct(*_SAME, "id").is_first_distinct()
    return pl.col("id").is_not_null() & ~first


def is_unmarked_copy() -> pl.Expr:
    """With no id to tell it by, it would count again."""
    first = pl.struct(*_SAME, "ts", "impression").is_first_distinct()
    return pl.col("id").is_null() & ~first


def is_of(head: Head) -> pl.Expr:
    kind, key = kind_and_key(head)
    return (pl.col("kind") == kind) & (pl.col("head") == key)


def join(events: pl.DataFrame, early_ms: int, heads: Heads) -> Joined:
    """Feedback may be `early_ms` before the impression that it does not name. Undos are left
    out: they may come long after, and need no impression."""
    pair = ["user", "item"]
    shown = events.filter(kind=IMPRESSION).select(*pair, "id", shown_at="ts").with_row_index("row")
    feedback = events.filter(pl.col("kind") != IMPRESSION, ~is_resend(), ~pl.col("undo"))

    by_id = shown.unique([*pair, "id"], keep="first").rename({"id": "impression"})
    named = feedback.drop_nulls("impression").join(by_id, [*pair, "impression"], "left")

    unnamed = feedback.filter(pl.col("impression").is_null()).sort("ts")
    by_time = shown.drop("id").sort("shown_at")

    def nearest(rows: pl.DataFrame, *, before: bool) -> pl.DataFrame:
        return rows.join_asof(
            by_time,
            left_on="ts",
            right_on="shown_at",
            by=pair,
            strategy="backward" if before else "forward",
            tolerance=None if before else int(early_ms),
            check_sortedness=False,
        )

    latest = nearest(unnamed, before=True)
    early = nearest(unnamed.filter(latest["row"].is_null()), before=False)
    delay = (pl.col("ts") - pl.col("shown_at")).clip(0)
    found = pl.concat(
        part.select("kind", "head", "ts", "impression", "row", delay=delay)
        for part in (named, latest.drop_nulls("row"), early)
    )
    labels = {
        head.name: shown["row"].is_in(found.filter(is_of(head))["row"].drop_nulls().implode())
        for head in heads
    }
    return Joined(found, pl.DataFrame(labels))
