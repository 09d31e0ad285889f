"""Event logs: a row for each message of the impressions, clicks and dislikes topics."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from freshrank.config.logs import EVENT_FIELDS, EventType
from freshrank.errors import FreshrankError
from freshrank.inputs.files.fields import constant, read_compact_ids, read_ids, read_positions
from freshrank.inputs.files.log import Counts, Log, kept, read_contexts, unused_columns
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import OWN_BAR, SEVERAL, Table
from freshrank.inputs.files.times import read_times
from freshrank.messages import MAX_MESSAGE_BYTES, MAX_SLATE
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION
from freshrank.schema.features import NO_POSITION

_IGNORED = -1
_KINDS = {"impression": IMPRESSION, "click": CLICK, "dislike": DISLIKE, "ignore": _IGNORED}
_WORDS = {
    word + ending: _KINDS.get(word, IMPRESSION)
    for word in ("impression", "slate", "click", "dislike")
    for ending in ("", "s")  # a dump of several topics may give each row its topic's name
}
_ITEM_FIELDS = ("item", "items")
_MAX_SLATE_BYTES = MAX_MESSAGE_BYTES - 16 * 1024


class EventLog(Log):
    """A row for each shown item, click and dislike.

    Its further columns are kind (Int8), id and impression (String, null where absent), and slate
    (Int16): on the first row of a message, how many rows it has, and else 0.
    """

    @cached_property
    def counts(self) -> Counts:
        found = sum(np.bincount(chunk.to_numpy(), minlength=3) for chunk in self.columns["kind"])
        return Counts(*np.asarray(found)[[IMPRESSION, CLICK, DISLIKE]].tolist())

    @property
    def shown(self) -> pl.DataFrame:
        return self.rows.filter(kind=IMPRESSION)

    def events(self, feedback_delay_ms: int) -> Iterator[pl.DataFrame]:
        """Feedback has its own time, and is numbered apart from the shown items."""
        shown = others = 0
        is_shown = pl.col("kind") == IMPRESSION
        for chunk in self.compact_chunks():
            before = pl.int_range(pl.len()).over(is_shown)
            yield chunk.with_columns(row=before + pl.when(is_shown).then(shown).otherwise(others))
            count = int((chunk["kind"] == IMPRESSION).sum())
            shown, others = shown + count, others + chunk.height - count


def read_events(table: Table, mapping: Mapping) -> EventLog:
    fields = mapping.fields(table, EVENT_FIELDS, required=("type", "user", "ts"))
    if "items" not in fields:
        mapping.fields(table, ["item"], required=["item"])
    kinds = _read_kinds(table, fields["type"], mapping.options.types)
    if any((chunk == _IGNORED).any() for chunk in kinds):
        keep = kinds.map(lambda chunk: chunk != _IGNORED).kept(table.spill)
        table, kinds = table.filter(keep), kinds.map(pl.Series.filter, keep)
    shown = kinds.map(lambda chunk: chunk == IMPRESSION)
    if not shown.sum():
        raise FreshrankError(
            f"{table.path} has no impressions; put them in one file with their clicks and dislikes"
        )
    for name in fields.keys() & {"position", "impression"}:  # each means nothing in the other rows
        blank = shown if name == "impression" else shown.map(pl.Series.not_)
        table = _without(table, fields[name], blank)
    names = mapping.contexts(table, fields)
    for column in names.values():
        table = _without(table, column, shown.map(pl.Series.not_))
    contexts, indices = read_contexts(table, names)

    def optional_ids(name: str) -> Cells:
        if name not in fields:
            return constant(table, None, pl.String())
        return read_ids(table, fields[name], optional=True)

    messages = {
        "kind": kinds,
        "user": read_compact_ids(table, fields["user"]),
        "item": optional_ids("item"),
        "ts": read_times(table, fields["ts"]),
        "id": optional_ids("id"),
        "impression": optional_ids("impression"),
        "position": read_positions(table, fields.get("position")),
        "context": indices,
        "slate": constant(table, 1, pl.Int16()),
    }
    _check_items(table, fields, shown)
    if "items" in fields:
        messages = _with_slates(table, fields["items"], messages)
    unused = unused_columns(table, [*fields.values(), *names.values()])
    return EventLog(kept(messages), contexts, unused)


def _read_kinds(table: Table, name: str, own_words: dict[str, EventType]) -> Cells:
    words = _WORDS | {word: _KINDS[meaning] for word, meaning in own_words.items()}

    def kinds_of(cells: pl.Series) -> pl.Series:
        return cells.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Int8)

    kinds = table.column(name).cells.map(kinds_of).kept(table.spill)
    table.refuse(
        name,
        kinds.empty(),
        "write impression, click or dislike, or say what it means with --type WORD=impression, "
        "click, dislike or ignore. A flat log needs a click column instead",
    )
    return kinds


def _without(table: Table, name: str, rows: Cells) -> Table:
    cells = table.columns[name].cells.map(lambda own, blank: own.set(blank, None), rows)
    return table.with_cells(name, cells)


def _check_items(table: Table, fields: dict[str, str], shown: Cells) -> None:
    nothing = constant(table, None, pl.String())
    item, items = (table.columns[fields[n]].cells if n in fields else nothing for n in _ITEM_FIELDS)
    if "items" in fields:
        on_feedback = items.map(lambda own, shown: own.is_not_null() & ~shown, shown)
        table.refuse(fields["items"], on_feedback, "give a click or a dislike one `item`")
        both = items.map(lambda own, item: own.is_not_null() & item.is_not_null(), item)
        table.refuse(fields["items"], both, "give an impression `item` or `items`, not both")
    neither = items.map(lambda own, item: own.is_null() & item.is_null(), item)
    name = fields.get("item") or fields["items"]
    table.refuse(name, neither, "give every row an `item`, or an impression a list of `items`")


def _with_slates(table: Table, name: str, messages: dict[str, Cells]) -> dict[str, Cells]:
    """Repeat each message for each of its items."""
    column = table.column(name)
    cells = column.cells
    if not column.lists:
        table.refuse(
            name,
            cells.matches(r"^[\[{(].*[\]})]$|^[^|]*[,;][^|]*$"),
            f"separate the items with {SEVERAL} alone, as in a{SEVERAL}b{SEVERAL}c, or put "
            "a single id in `item`",
        )
    gap = rf"(?:^|[{SEVERAL}])\s*(?:$|[{SEVERAL}])"
    table.refuse(name, cells.matches(gap), "one of its ids is empty")
    parts = cells.map(lambda own: own.fill_null("").str.split(SEVERAL))
    sizes = parts.map(lambda own: own.list.len()).kept(table.spill)
    table.refuse(name, sizes.map(lambda own: own > MAX_SLATE), f"keep to {MAX_SLATE} items")
    too_large = cells.map(lambda own: own.str.len_bytes() > _MAX_SLATE_BYTES)
    table.refuse(name, too_large, f"keep to {_MAX_SLATE_BYTES:,} bytes")

    def repeat(own: pl.Series, sizes: pl.Series) -> pl.Series:
        return own.gather(np.repeat(np.arange(len(own)), sizes.to_numpy()))

    def split(parts: pl.Series) -> pl.Series:
        ids = parts.explode().str.strip_chars().str.replace_all(OWN_BAR, SEVERAL, literal=True)
        return ids.replace("", None)

    def ranks(sizes: pl.Series) -> pl.Series:
        counts = sizes.to_numpy().astype(np.int64)
        return pl.Series(np.arange(counts.sum()) - np.repeat(counts.cumsum() - counts, counts))

    def position(first: pl.Series, listed: pl.Series, rank: pl.Series) -> pl.Series:
        start = first.set(listed.is_not_null() & (first == NO_POSITION), 0)
        return (start + rank).cast(pl.Int32)

    each = replace(column, cells=parts.map(split).kept(table.spill), lists=False)
    one_by_one = replace(table, columns={name: each}, places=table.places.map(repeat, sizes))
    listed, rank = read_ids(one_by_one, name, optional=True), sizes.map(ranks)
    rows = {field: own.map(repeat, sizes) for field, own in messages.items()}
    return rows | {
        "item": rows["item"].map(pl.Series.fill_null, listed),
        "position": rows["position"].map(position, listed, rank),
        "slate": sizes.map(repeat, sizes).map(lambda n, r: (n * (r == 0)).cast(pl.Int16), rank),
    }
