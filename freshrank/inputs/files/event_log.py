"""Event logs: a row for each message of the impressions, clicks, dislikes and actions topics."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import polars as pl

from freshrank.config.logs import EVENT_FIELDS
from freshrank.errors import FreshrankError
from freshrank.inputs.files.features import feature_columns, read_entry_features, read_features
from freshrank.inputs.files.fields import (
    constant,
    read_compact_ids,
    read_feedback,
    read_ids,
    read_labels,
    read_positions,
)
from freshrank.inputs.files.log import Counts, Log, kept, read_contexts, unused_columns
from freshrank.inputs.files.mapping import Mapping
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import OF_ENTRIES, OWN_BAR, SEVERAL, Table
from freshrank.inputs.files.times import read_times
from freshrank.messages import MAX_MESSAGE_BYTES, MAX_SLATE
from freshrank.schema.events import ACTION, CLICK, DISLIKE, IMPRESSION, kind_and_key
from freshrank.schema.features import NO_POSITION
from freshrank.schema.heads import BUILT_IN, Heads

# What a row's type means: one of these, or the number of a head.
_SHOWN, _IGNORED = -1, -2
_WORDS = {
    word + ending: meaning
    for word, meaning in {
        "impression": "impression",
        "slate": "impression",
        **{head.name: head.name for head in BUILT_IN},
    }.items()
    for ending in ("", "s")  # a dump of several topics may give each row its topic's name
}
_ITEM_FIELDS = ("item", "items")
_MAX_SLATE_BYTES = MAX_MESSAGE_BYTES - 16 * 1024


class EventLog(Log):
    """A log with a row for each shown item and each piece of feedback.

    Its further columns are kind (Int8), id and impression (String, null where absent), and slate
    (Int16): on the first row of a message, how many rows it has, and else 0. With feedback of a
    declared kind or an undo, it also has head, value and undo.
    """

    @cached_property
    def counts(self) -> Counts:
        found = self._found
        return Counts(found[IMPRESSION, 0], found[CLICK, 0], found[DISLIKE, 0])

    @cached_property
    def actions(self) -> dict[str, int]:
        counts = {head.name: self._found[ACTION, head.key] for head in self.heads[len(BUILT_IN) :]}
        undos = self.columns["undo"].sum() if "undo" in self.columns else 0
        return counts | ({"undo": undos} if undos else {})

    @cached_property
    def _found(self) -> Counter[tuple[int, int]]:
        """By kind and head, the rows that are no undo."""
        found = Counter[tuple[int, int]]()
        names = self.columns.keys() & {"kind", "head", "undo"}
        for rows in replace(self, columns={n: self.columns[n] for n in names}).compact_chunks():
            rows = rows.filter(undo=False) if "undo" in names else rows.with_columns(head=0)
            for kind, head, count in rows.group_by("kind", "head").len().iter_rows():
                found[kind, head] += count
        return found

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
    # With no declared kind, a column that is called `value` is the team's own.
    read = [name for name in EVENT_FIELDS if mapping.kinds or name != "value"]
    fields = mapping.fields(table, read, required=("type", "user", "ts"))
    if "items" not in fields:
        mapping.fields(table, ["item"], required=["item"])
    meanings = _read_meanings(table, fields["type"], mapping)
    if any((chunk == _IGNORED).any() for chunk in meanings):
        keep = meanings.map(lambda chunk: chunk != _IGNORED).kept(table.spill)
        table, meanings = table.filter(keep), meanings.map(pl.Series.filter, keep)
    kinds = _by_head(
        meanings, [kind_and_key(head)[0] for head in mapping.heads], IMPRESSION, pl.Int8()
    )
    shown = meanings.map(lambda chunk: chunk == _SHOWN)
    if not shown.sum():
        raise FreshrankError(
            f"{table.path} has no impressions; put them in one file with their clicks and dislikes"
        )
    for name in fields.keys() & {"position", "impression"}:  # each means nothing in the other rows
        blank = shown if name == "impression" else shown.map(pl.Series.not_)
        table = _without(table, fields[name], blank)
    names = mapping.contexts(table, fields)
    used = [*fields.values(), *names.values()]
    features = feature_columns(table, used)
    for column in (*names.values(), *features.values()):
        table = _without(table, column, shown.map(pl.Series.not_))
    contexts, indices = read_contexts(table, names, mapping.declared)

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
    messages |= _read_actions(table, fields, meanings, mapping.heads)
    if features:
        messages["features"] = read_features(table, features)
    _check_items(table, fields, shown)
    if "items" in fields:
        table.refuse_rounded(fields["items"])
        messages = _with_slates(table, fields["items"], messages)
        used.append(fields["items"] + OF_ENTRIES)
    unused = unused_columns(table, [*used, *features.values()])
    return EventLog(kept(messages), contexts, unused, mapping.heads, mapping.declared)


def _read_meanings(table: Table, name: str, mapping: Mapping) -> Cells:
    kinds = [head.name for head in mapping.heads]
    numbers = {"impression": _SHOWN, "ignore": _IGNORED} | {kind: n for n, kind in enumerate(kinds)}
    meant = _WORDS | {kind: kind for kind in kinds} | mapping.options.types
    words = {word: numbers[meaning] for word, meaning in meant.items()}

    def meanings_of(cells: pl.Series) -> pl.Series:
        return cells.str.to_lowercase().replace_strict(words, default=None, return_dtype=pl.Int8)

    meanings = table.column(name).cells.map(meanings_of).kept(table.spill)
    table.refuse(
        name,
        meanings.empty(),
        f"write impression, {', '.join(kinds[:-1])} or {kinds[-1]}, or say what it means with "
        f"--type WORD=impression, {', '.join(kinds)} or ignore. Declare a further kind as "
        "[feedback.NAME]. A flat log needs a click column instead",
    )
    return meanings


def _by_head(meanings: Cells, values: Sequence[int], shown: int, dtype: pl.DataType) -> Cells:
    """For each row the value of its head, or that for an impression."""
    choices = pl.Series([*values, shown], dtype=dtype)  # _SHOWN counts from the end
    return meanings.map(choices.gather)


def _read_actions(
    table: Table, fields: dict[str, str], meanings: Cells, heads: Heads
) -> dict[str, Cells]:
    """The columns head, value and undo, unless every row is an impression, click or dislike."""
    undo, values = constant(table, False, pl.Boolean()), constant(table, None, pl.Float64())
    if name := fields.get("undo"):
        undo = read_labels(table, name).map(lambda own: own.fill_null(False))
        undone = undo.map(lambda own, meaning: own & (meaning == _SHOWN), meanings)
        table.refuse(name, undone, "only feedback can be undone, and not an impression")
    is_declared = meanings.map(lambda own: own >= len(BUILT_IN))
    if not undo.sum() and not is_declared.sum():
        return {}
    is_numeric = _by_head(meanings, [head.numeric for head in heads], False, pl.Boolean())
    if name := fields.get("value"):  # as on their topics, it means nothing in the other rows
        table = _without(table, name, is_declared.map(lambda own, undo: ~own | undo, undo))
        values = read_feedback(table, name, numeric=True)
        table.refuse(
            name,
            values.map(lambda own, numeric: own.is_not_null() & ~numeric, is_numeric),
            "this row's kind is no number; leave the cell empty, or declare it with value = true",
        )
    table.refuse(
        name or fields["type"],
        values.map(lambda own, numeric, undo: own.is_null() & numeric & ~undo, is_numeric, undo),
        "this row's kind is a number; give it in the column `value`, or in --column value=NAME",
    )
    keys = _by_head(meanings, [kind_and_key(head)[1] for head in heads], 0, pl.Int32())
    return {"head": keys, "value": values.map(lambda own: own.fill_null(0)), "undo": undo}


def _without(table: Table, name: str, rows: Cells) -> Table:
    cells = table.columns[name].cells.map(lambda own, blank: own.set(blank, None), rows)
    return table.with_cells(name, cells)


def _check_items(table: Table, fields: dict[str, str], shown: Cells) -> None:
    nothing = constant(table, None, pl.String())
    item, items = (table.columns[fields[n]].cells if n in fields else nothing for n in _ITEM_FIELDS)
    if "items" in fields:
        on_feedback = items.map(lambda own, shown: own.is_not_null() & ~shown, shown)
        table.refuse(fields["items"], on_feedback, "give feedback one `item`")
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
    one_by_one = replace(
        table, columns={name: each}, row_numbers=table.row_numbers.map(repeat, sizes)
    )
    listed, rank = read_ids(one_by_one, name, optional=True), sizes.map(ranks)
    rows = {field: own.map(repeat, sizes) for field, own in messages.items()}
    if name + OF_ENTRIES in table.columns:
        own = read_entry_features(table, name + OF_ENTRIES, parts)
        rows["features"] = own.map(pl.Series.fill_null, rows.get("features", own))
    return rows | {
        "item": rows["item"].map(pl.Series.fill_null, listed),
        "position": rows["position"].map(position, listed, rank),
        "slate": sizes.map(repeat, sizes).map(lambda n, r: (n * (r == 0)).cast(pl.Int16), rank),
    }
