"""Applies a mapping's sections to a batch of records."""

import operator
from functools import reduce
from typing import NamedTuple

import msgspec
import polars as pl

from freshrank.config.mapping import KEY, TOPIC, Mapping, Section, Values
from freshrank.inputs.mapping.batch import ERROR, TOMBSTONE, Batch
from freshrank.inputs.mapping.fields import Fault, Fields
from freshrank.inputs.mapping.numbers import Number, read_number
from freshrank.inputs.mapping.rows import ITEM, NUMBER, Mapped, complete, decoded, link_own_feedback
from freshrank.inputs.mapping.slates import MISFIT, each_items_own, spread
from freshrank.inputs.mapping.tally import Tally
from freshrank.inputs.mapping.values import NESTED, Named, ValueReader, columns_of, without
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import IMPRESSION, PROFILE, kind_and_key
from freshrank.schema.heads import BUILT_IN, Heads

_CARDS_JUDGED = 50  # slates of a batch


class Reader(NamedTuple):
    """Reads one source's batches, and tallies what does not fit."""

    mapping: Mapping
    heads: Heads
    declared: Declared
    tally: Tally
    numbers: tuple[Number, ...] = ()

    def read(self, batch: Batch) -> Mapped:
        return _Reading(self, batch).result()

    def columns_used(self, batch: Batch, *, with_objects: bool = False) -> set[str]:
        """Those in which a path begins. That of a whole object counts only `with_objects`."""
        paths = [path for one in self.numbers for path in one.paths if with_objects]
        below = set[str]()
        for one in self.mapping.sections:
            paths += [path for own in one.fields.values() for path in own]
            for name, own in (*one.values, *one.features):
                paths += own if name or with_objects else ()
                below.update(x for path in own if with_objects for _, x in batch.below(path))
            paths += [term.path for table in one.when + one.retracts + one.listed for term in table]
        return below | {root for path in paths if (root := batch.root(path)[0])}


class _Reading:
    def __init__(self, reader: Reader, batch: Batch) -> None:
        self._mapping, self._heads, self._declared, self._tally, self._numbers = reader
        self._batch, self._fields = batch, Fields(batch)
        self._used = reader.columns_used(batch)
        self._objects: list[str] = ["{}"]

    def result(self) -> Mapped:
        fields, sections = self._fields, self._mapping.sections
        for condition, fix in self._mapping.expected:
            holds = fields.holds(condition, fields.everywhere)
            fields.refuse(~holds, (condition[0][0].path,), fix)
        takes = self._takers()
        frames = []
        for section, own in zip(sections, takes, strict=True):
            self._tally.note_section(fields, section, own)
            if own.any():
                read = {"impressions": self._impressions, "feedback": self._feedback}
                frames.append(read.get(section.role, self._updates)(section, own))
        is_taken = reduce(operator.or_, takes)
        self._refuse_strangers(~is_taken)
        rows = link_own_feedback(frames, self._mapping.is_flat, self._batch.origins)
        return Mapped.of(rows, self._objects, fields.faults, ~is_taken)

    def _takers(self) -> list[pl.Series]:
        """For each section, the records that it takes."""
        batch, fields, sections = self._batch, self._fields, self._mapping.sections
        is_gone = batch.filled((TOMBSTONE,)) if TOMBSTONE in batch.headers else None
        takes = []
        for one in sections:
            among = ~batch.filled((ERROR,)) if ERROR in batch.headers else fields.everywhere
            if one.topics and TOPIC in batch.headers:
                among &= batch.cells((TOPIC,)).cast(pl.String).is_in(one.topics).fill_null(False)
            own = fields.holds(one.when, among, one.name and f"{one.name}.when")
            if is_gone is not None:
                rivals = (
                    x for x in sections if x.topics == one.topics or {*x.topics} & {*one.topics}
                )
                is_keyed = one.role in ("items", "users") and len(list(rivals)) == 1
                own = own | is_gone if is_keyed else own & ~is_gone
            takes.append(own & among)
        # A click that comes without its watch time is still a click, and a slate without its
        # click is still a slate.
        whole = [
            own & ~self._lacks(one) if own.any() else own
            for one, own in zip(sections, takes, strict=True)
        ]
        is_served = reduce(operator.or_, whole)
        return [own | (all_own & ~is_served) for own, all_own in zip(whole, takes, strict=True)]

    def _lacks(self, section: Section) -> pl.Series:
        lacks, paths = ~self._fields.everywhere, section.fields
        if any(head.numeric and head.name == section.kind for head in self._heads):
            is_undo = self._fields.holds(section.retracts, None)
            lacks = ~self._batch.filled(paths.get("value", ())) & ~is_undo
        twins = (
            x
            for x in self._mapping.sections
            if (x.when, x.topics) == (section.when, section.topics)
        )
        if section.role in ("impressions", "feedback") and len(list(twins)) > 1:
            lacks |= ~self._batch.filled(paths.get("items", ()) + paths.get("item", ()))
        return lacks

    def _refuse_strangers(self, untaken: pl.Series) -> None:
        """A record of another kind is passed over. One that has no kind at all is at fault."""
        batch, sections = self._batch, self._mapping.sections
        if self._mapping.is_tabular or not untaken.any():
            return
        if TOPIC in batch.headers and (topics := self._mapping.topics):
            untaken &= batch.cells((TOPIC,)).cast(pl.String).is_in(topics).fill_null(False)
        paths = dict.fromkeys(term.path for one in sections for table in one.when for term in table)
        is_gone = batch.filled((TOMBSTONE,))
        for bad, reason in (
            (is_gone, "the record has no value"),
            (
                ~is_gone & ~batch.filled((*paths, ERROR)),
                f"the record has no {' or '.join(paths)} to tell its kind by",
            ),
        ):
            if len(records := (untaken & bad).arg_true()):
                self._fields.faults.append(Fault(records, "", None, reason))

    def _columns(
        self, section: Section, takes: pl.Series, *names: str, **more: pl.Series
    ) -> pl.DataFrame:
        """The records that a section takes, with those of its fields that any record has."""
        columns = {"record": pl.int_range(self._batch.size, dtype=pl.UInt32, eager=True), **more}
        for name in names:
            # A record's own field of that name may mean something else.
            is_guess = name in ("id", "impression", "position") and name not in section.named
            among = None if is_guess and not self._mapping.is_tabular else takes
            if (values := self._fields.get(section, name, among)) is not None:
                columns[name] = values
        received = self._fields.received
        if "ts" in names and isinstance(received, pl.Series):  # as a worker would settle it
            own = columns.get("ts", received)
            columns["ts"] = pl.select(pl.min_horizontal(own, received)).to_series()
        return pl.DataFrame(columns) if takes.all() else pl.DataFrame(columns).filter(takes)

    def _require(self, section: Section, rows: pl.DataFrame, name: str, fix: str) -> pl.DataFrame:
        if name not in rows.columns:
            rows = rows.with_columns(
                pl.lit(None, pl.Int64 if name == "ts" else pl.String).alias(name)
            )
        if rows[name].has_nulls():
            bad = ~self._fields.everywhere
            bad = bad.scatter(rows["record"].filter(rows[name].is_null()).unique().sort(), True)
            key = "items" if name == "item" and name not in section.fields else name
            paths = section.fields.get(key, (name,))
            self._fields.refuse(bad, paths, fix, section.name and f"{section.name}.{key}")
        return rows

    def _events(self, section: Section, rows: pl.DataFrame) -> tuple[pl.DataFrame, list[Named]]:
        """A row for each item, and the features that the list's own entries have."""
        own: list[Named] = []
        rows = self._require(section, rows, "user", "give every row an id, or remove the row")
        rows = self._require(section, rows, "ts", "give every row a time, or remove the row")
        if (lists := self._batch.find(section.fields.get("items", ()))) is not None:
            rows, features = spread(self._fields, section, rows, lists)
            rows = complete(rows, "item").with_columns(item=pl.coalesce("listed", "item"))
            own += [Named("", "features", features)] if features else []
        fix = "give every row an `item`, or an impression a list of `items`"
        return self._require(section, rows, "item", fix), own

    def _impressions(self, section: Section, takes: pl.Series) -> pl.DataFrame:
        rows = self._columns(section, takes, "user", "item", "ts", "id", "position")
        rows = self._with_values(
            section, rows, "context", self._named(section.values, rows), self._declared
        )
        rows, features = self._events(section, rows)
        features = [*self._named(section.features, rows, each=True), *features]
        rows = self._with_values(section, rows, "features", features, UNDECLARED)
        if "size" in rows.columns:
            self._note_lists_per_card(rows)
            first = pl.col("position") if "position" in rows.columns else pl.lit(None, pl.Int32)
            listed = first.fill_null(0) + pl.col("rank")
            rows = rows.with_columns(
                position=pl.when(pl.col("size") > 0).then(listed).otherwise(first).cast(pl.Int32),
                slate=(pl.col("size").clip(1) * (pl.col("rank") == 0)).cast(pl.Int16),
            )
        numbers = (read_number(self._fields, one, rows) for one in self._numbers)
        named = (one.alias(NUMBER + one.name) for one in numbers)
        return rows.with_columns(*named, kind=pl.lit(IMPRESSION, pl.Int8))

    def _feedback(self, section: Section, takes: pl.Series) -> pl.DataFrame:
        fields, heads, batch = self._fields, self._heads, self._batch
        names = pl.Series([section.kind]) if section.kind else batch.cells(section.fields["type"])
        numbers = {head.name: number for number, head in enumerate(heads)}
        number = names.cast(pl.String).replace_strict(numbers, default=None, return_dtype=pl.UInt8)
        kind, key = (pl.Series(x)[number] for x in zip(*map(kind_and_key, heads), strict=True))
        more = {"kind": kind.cast(pl.Int8)}
        if section.kind is None:
            fix = f"the kinds of feedback are {', '.join(numbers)}; add [feedback.NAME]"
            fields.refuse(
                takes & number.is_null(), section.fields["type"], fix, f"{section.name}.type"
            )
        is_undo = fields.holds(section.retracts, takes, section.name and f"{section.name}.undo")
        if section.kind not in [head.name for head in BUILT_IN] or (is_undo & takes).any():
            is_numeric, counts = (
                pl.Series([head.numeric for head in heads])[number],
                takes & ~is_undo,
            )
            value = fields.get(section, "value", counts)
            value = (
                pl.repeat(None, batch.size, dtype=pl.Float64, eager=True)
                if value is None
                else value
            )
            paths, setting = (
                section.fields.get("value", ("value",)),
                section.name and f"{section.name}.value",
            )
            fix = "this row's kind is a number; give it, or map it, as with --column value=NAME"
            fields.refuse(counts & is_numeric & value.is_null(), paths, fix, setting)
            # Avro gives every kind the field, with 0 in it.
            fix = "this row's kind is no number; leave it empty, or declare it with value = true"
            fields.refuse(counts & ~is_numeric & (value != 0), paths, fix, setting)
            more |= {
                "head": key.cast(pl.Int32),
                "value": value.fill_null(0) * ~is_undo,
                "undo": is_undo,
            }
        more = {
            name: x if len(x) == batch.size else x.new_from_index(0, batch.size)
            for name, x in more.items()
        }
        rows = self._columns(section, takes, "user", "item", "ts", "id", "impression", **more)
        return self._events(section, rows)[0]

    def _updates(self, section: Section, takes: pl.Series) -> pl.DataFrame:
        fields, key = self._fields, section.role.removesuffix("s")
        is_gone = self._batch.filled((TOMBSTONE,))
        setting = section.name and f"{section.name}.removed"
        is_removed = fields.holds(section.retracts, takes, setting) | is_gone
        is_removed |= ~fields.holds(section.listed, takes, setting)
        if is_gone.any():
            own = section.fields[key]
            keyed = section._replace(fields={key: (*(path for path in own if path != KEY), KEY)})
            ids = [
                fields.get(one, key, takes & x)
                for one, x in ((keyed, is_gone), (section, ~is_gone))
            ]
            found = (
                ids[0]
                if ids[1] is None or ids[0] is None
                else ids[1].fill_null(ids[0].set(~is_gone, None))
            )
        else:
            found = fields.get(section, key, takes)
        more = {"undo": is_removed} | ({} if found is None else {key: found})
        if (times := fields.get(section, "ts", None)) is not None:
            more["ts"] = times
        rows = self._require(
            section, self._columns(section, takes, **more), key, "give every row an id"
        )
        rows = self._with_values(
            section, rows, "context", self._named(section.values, rows), self._declared
        )
        return rows.with_columns(kind=pl.lit(ITEM if key == "item" else PROFILE, pl.Int8))

    def _named(self, values: Values, rows: pl.DataFrame, *, each: bool = False) -> list[Named]:
        rows = rows if each else rows.select("record")
        columns = columns_of(self._batch, values, self._used)
        return [one._replace(column=each_items_own(one.column, rows)) for one in columns]

    def _with_values(
        self,
        section: Section,
        rows: pl.DataFrame,
        name: str,
        columns: list[Named],
        declared: Declared,
    ) -> pl.DataFrame:
        """Add a column of indices into the objects."""
        hidden = [path for one in self._numbers if one.is_withheld for path in one.paths]
        columns, withheld = without(columns, hidden if section.role == "impressions" else ())
        if not columns or rows.is_empty():
            return rows
        for one in columns:
            if isinstance(one.column, list) and name == "features" and MISFIT in one.column:
                records = rows["record"].filter(pl.Series([x is MISFIT for x in one.column]))
                fix = f"{one.header} needs a list with an entry for each item"
                self._fields.faults.append(Fault(records, "", None, fix, section.name))

        def left_out(record: int, name: str, why: str) -> None:
            if self._mapping.is_tabular and why != NESTED and not why.startswith("is no object"):
                self._fields.faults.append(Fault(pl.Series([record]), "", None, f"{name} {why}"))
            else:
                self._tally.leave_out(name, why)

        reader = ValueReader(declared, self._mapping.is_tabular, self._tally.lengths)
        objects, codes = reader.read(self._batch, columns, rows["record"], left_out)
        if withheld:
            objects = [
                {x: y for x, y in one.items() if x.lower() not in withheld} for one in objects
            ]
        indices = pl.Series(name, codes + len(self._objects), pl.UInt32)
        self._objects += (msgspec.json.encode(one, order="sorted").decode() for one in objects)
        return rows.with_columns(indices)

    def _note_lists_per_card(self, rows: pl.DataFrame) -> None:
        slates = rows.filter(pl.col("size") > 1, rank=0).head(_CARDS_JUDGED)
        for index, size in (
            slates.select("context", "size").rows() if "context" in rows.columns else ()
        ):
            for name, value in decoded(self._objects[index]).items():
                text = f"The context {name!r} has a value for each card; map it under features."
                if isinstance(value, list):
                    self._tally.note(text, 1, len(value) != size)
