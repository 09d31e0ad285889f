"""Applies a mapping's sections to a batch of records."""

import operator
from collections.abc import Sequence
from functools import reduce

import polars as pl

from freshrank.config import Settings
from freshrank.config.mapping import KEY, Mapping, Section
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.choice import choose_records
from freshrank.inputs.mapping.columns import blanked
from freshrank.inputs.mapping.fields import Fields
from freshrank.inputs.mapping.numbers import Number, read_number
from freshrank.inputs.mapping.rows import ITEM, NUMBER, Mapped, complete, link_own_feedback
from freshrank.inputs.mapping.slates import spread
from freshrank.inputs.mapping.tally import Tally
from freshrank.inputs.mapping.values import Objects
from freshrank.schema.declared import UNDECLARED
from freshrank.schema.events import IMPRESSION, PROFILE, kind_and_key
from freshrank.schema.heads import BUILT_IN


class Reader:
    """Reads one source's batches, and tallies what does not fit."""

    def __init__(
        self, mapping: Mapping, settings: Settings, numbers: Sequence[Number] = ()
    ) -> None:
        self.mapping, self.numbers, self.tally = mapping, numbers, Tally()
        self.heads, self.declared = settings.heads, settings.declared

    def read(self, batch: Batch) -> Mapped:
        mapping, fields, frames = self.mapping, Fields(batch), []
        objects = Objects(fields, mapping, self.tally)
        for condition, fix in mapping.expected:
            fails = ~fields.holds(condition, batch.everywhere)
            fields.refuse(fails.arg_true(), (condition[0][0].path,), fix)
        self.tally.note_topics(batch, mapping.topics)
        chosen = choose_records(fields, mapping, self.heads)
        for section, takes in zip(mapping.sections, chosen, strict=True):
            self.tally.note_section(fields, section, takes)
            if takes.any():
                frames.append(_SectionReader(self, fields, objects, section, takes).rows())
        rows = link_own_feedback(frames, mapping.is_flat, batch.origins)
        return Mapped.of(rows, objects.texts, fields.faults, ~reduce(operator.or_, chosen))

    def columns_used(self, batch: Batch) -> set[str]:
        sections = self.mapping.sections
        paths = [path for one in sections for path in one.paths]
        paths += [path for one in self.numbers for path in one.paths]
        paths += [self.mapping.each] if self.mapping.each else []
        objects = [x for one in sections for _, own in (*one.values, *one.features) for x in own]
        return set[str]().union(*map(batch.roots, paths + objects), *map(batch.below, objects))


class _SectionReader:
    """Makes rows of the records of one batch that one section takes."""

    def __init__(
        self, reader: Reader, fields: Fields, objects: Objects, section: Section, takes: pl.Series
    ) -> None:
        self._reader, self._fields, self._objects = reader, fields, objects
        self._batch, self._section, self._takes = fields.batch, section, takes

    def rows(self) -> pl.DataFrame:
        by_role = {"impressions": self._impressions, "feedback": self._feedback}
        return by_role.get(self._section.role, self._updates)()

    def _impressions(self) -> pl.DataFrame:
        section, objects, reader = self._section, self._objects, self._reader
        rows = self._events("id", "position", kind=pl.Series([IMPRESSION], dtype=pl.Int8))
        withheld = [path for one in reader.numbers if one.is_withheld for path in one.paths]
        context = objects.named(section.values, rows)
        rows = objects.add(rows, "context", context, reader.declared, withheld)
        rows, entries = self._spread(rows)
        features = objects.per_item(section, rows, entries)
        rows = objects.add(rows, "features", features, UNDECLARED, withheld)
        if "size" in rows.columns:
            reader.tally.note_lists_per_card(rows, objects.texts)
            first = pl.col("position") if "position" in rows.columns else pl.lit(None, pl.Int32)
            listed = first.fill_null(0) + pl.col("rank")
            rows = rows.with_columns(
                position=pl.when(pl.col("size") > 0).then(listed).otherwise(first).cast(pl.Int32),
                slate=(pl.col("size").clip(1) * (pl.col("rank") == 0)).cast(pl.Int16),
            )
        numbers = {NUMBER + x.name: read_number(self._fields, x, rows) for x in reader.numbers}
        return rows.with_columns(**numbers)

    def _feedback(self) -> pl.DataFrame:
        section, heads, takes = self._section, self._reader.heads, self._takes
        own = (
            pl.Series([section.kind]) if section.kind else self._batch.cells(section.fields["type"])
        )
        names = [head.name for head in heads]
        head = own.cast(pl.String).cast(pl.Enum(names), strict=False).to_physical()
        fix = f"the kinds of feedback are {', '.join(names)}; add [feedback.NAME]"
        self._refuse((takes & head.is_null()).arg_true(), "type", fix)
        kinds, keys = zip(*map(kind_and_key, heads), strict=True)
        more = {"kind": pl.Series(kinds, dtype=pl.Int8)[head]}
        is_undo = self._fields.holds(section.retracts, takes, section.setting("undo"))
        if section.kind not in names[: len(BUILT_IN)] or is_undo.any():
            value = self._value(takes & ~is_undo, pl.Series([x.numeric for x in heads])[head])
            more |= {"head": pl.Series(keys, dtype=pl.Int32)[head], "value": value, "undo": is_undo}
        return self._spread(self._events("id", "impression", **more))[0]

    def _value(self, among: pl.Series, is_numeric: pl.Series) -> pl.Series:
        value = self._fields.get(self._section, "value", among)
        value = pl.Series([None], dtype=pl.Float64) if value is None else value
        fix = "this row's kind is a number; give it, or map it, as with --column value=NAME"
        self._refuse((among & is_numeric & value.is_null()).arg_true(), "value", fix)
        # Avro gives every kind the field, with 0 in it.
        fix = "this row's kind is no number; leave it empty, or declare it with value = true"
        self._refuse((among & ~is_numeric & (value != 0)).arg_true(), "value", fix)
        return value.fill_null(0) * among

    def _updates(self) -> pl.DataFrame:
        fields, section, takes = self._fields, self._section, self._takes
        key, setting = section.role.removesuffix("s"), section.setting("removed")
        is_gone = self._batch.is_tombstone
        is_removed = fields.holds(section.retracts, takes, setting) | is_gone
        is_removed |= ~fields.holds(section.listed, takes, setting)
        ids = fields.get(section, key, takes & ~is_gone)
        if is_gone.any():  # a tombstone has only its key
            keyed = section._replace(fields={key: (*section.fields[key], KEY)})
            by_key = fields.get(keyed, key, takes & is_gone)
            ids = pl.select(pl.when(is_gone).then(by_key).otherwise(ids)).to_series()
        kind = pl.Series([ITEM if key == "item" else PROFILE], dtype=pl.Int8)
        ts = self._settled(fields.get(section, "ts", None))
        rows = self._frame({"kind": kind, "undo": is_removed, "ts": ts, key: ids})
        rows = self._require(rows, key, "give every row an id")
        named = self._objects.named(section.values, rows)
        named = [one._replace(column=blanked(one.column, rows["undo"])) for one in named]
        return self._objects.add(rows, "context", named, self._reader.declared)

    def _events(self, *optional: str, **more: pl.Series) -> pl.DataFrame:
        """A row for each record, with the fields that every event has and with these."""
        columns: dict[str, pl.Series | None] = {}
        for name in ("user", "item", "ts", *optional):
            # A record's own field of that name may mean something else.
            is_guess = name in optional and name not in self._section.named
            among = None if is_guess and not self._reader.mapping.is_tabular else self._takes
            columns[name] = self._fields.get(self._section, name, among)
        rows = self._frame(columns | more | {"ts": self._settled(columns["ts"])})
        rows = self._require(rows, "user", "give every row an id, or remove the row")
        return self._require(rows, "ts", "give every row a time, or remove the row")

    def _spread(self, rows: pl.DataFrame) -> tuple[pl.DataFrame, list[object] | None]:
        """A row for each item, and the features that a list's own entries have."""
        rows, features = spread(self._fields, self._section, rows)
        fix = "give every row an `item`, or an impression a list of `items`, such as cards[].id"
        return self._require(rows, "item", fix), features

    def _settled(self, times: pl.Series | None) -> pl.Series | None:
        """No later than Kafka's timestamp, which also stands in for none, as in a worker."""
        received = self._batch.received
        if times is None or received is None:
            return received if times is None else times
        return pl.select(pl.min_horizontal(times, received)).to_series()

    def _frame(self, columns: dict[str, pl.Series | None]) -> pl.DataFrame:
        rows = pl.select(record=pl.int_range(self._batch.size, dtype=pl.UInt32))
        for name, cells in columns.items():
            if cells is not None:  # one cell stands for all
                own = cells if len(cells) == rows.height else cells.new_from_index(0, rows.height)
                rows = rows.hstack([own.alias(name)])
        return rows if self._takes.all() else rows.filter(self._takes)

    def _require(self, rows: pl.DataFrame, name: str, fix: str) -> pl.DataFrame:
        rows = rows if name in rows.columns else complete(rows, name)
        if rows[name].has_nulls():
            field = "items" if name == "item" and name not in self._section.fields else name
            self._refuse(rows["record"].filter(rows[name].is_null()), field, fix)
        return rows

    def _refuse(self, records: pl.Series, field: str, fix: str) -> None:
        paths = self._section.fields.get(field, (field,))
        self._fields.refuse(records, paths, fix, self._section.setting(field))
