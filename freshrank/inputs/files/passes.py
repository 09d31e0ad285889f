"""One pass of a mapping through a whole file, and all that it finds wrong there."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import get_args

import polars as pl

from freshrank.config import Settings
from freshrank.config.mapping import Mapping
from freshrank.config.mapping.presets import FileFormat, preset_named
from freshrank.errors import FreshrankError
from freshrank.inputs.files.dumps import guess_topics
from freshrank.inputs.files.opening import File
from freshrank.inputs.files.spelling import Spellings
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.cells import TIME_FORMS, units_of
from freshrank.inputs.mapping.fields import Fault, quoted
from freshrank.inputs.mapping.numbers import Number
from freshrank.inputs.mapping.reader import Reader
from freshrank.inputs.mapping.rows import Mapped, complete, messages_of
from freshrank.inputs.mapping.tally import Tally
from freshrank.messages import Attributes, ItemUpdate, UserUpdate
from freshrank.schema.events import PROFILE

_MOST_BAD = 0.01  # of a dump's records
_MAX_REASONS = 100
_MODERN_FROM_MS = 631_152_000_000  # 1990
_DATE_AS_DIGITS = r"^(?:19|20)\d\d(?:0[1-9]|1[0-2])[0-3]\d(?:[0-2]\d[0-5]\d(?:[0-5]\d)?)?$"


@dataclass
class Bad:
    """The records that are at fault for one reason."""

    origin: int  # of the first
    fault: Fault
    count: int = 0


@dataclass
class Listing:
    """The attributes in a file. Each id's first ones hold from the start, and so do any that have
    no time and follow no event. The others wait for their time."""

    items: dict[str, Attributes] = field(default_factory=dict)
    users: dict[str, Attributes] = field(default_factory=dict)
    removed: set[str] = field(default_factory=set)  # items
    later: list[tuple[int, ItemUpdate | UserUpdate]] = field(default_factory=list)
    replaced: int = 0  # rows, by later ones that differ
    latest_ms: int | None = None  # of the last event so far

    def add(self, mapped: Mapped, *, is_timed: bool = True) -> None:
        times = complete(mapped.rows, "ts")["ts"].forward_fill()
        rows = mapped.spelled_out().with_columns(ts=times).filter(pl.col("kind") >= PROFILE)
        for ts, (_, _, update) in zip(rows["ts"], messages_of(rows, ()), strict=True):
            assert isinstance(update, ItemUpdate | UserUpdate)
            is_item, ts = isinstance(update, ItemUpdate), self.latest_ms if ts is None else ts
            name = str(update.item if isinstance(update, ItemUpdate) else update.user)
            known, is_removal = (
                self.items if is_item else self.users,
                getattr(update, "removed", False),
            )
            if (
                is_timed
                and ts is not None
                and (is_removal or name in known or name in self.removed)
            ):
                self.later.append((ts, update))
            elif is_removal:
                known.pop(name, None)
                self.removed.add(name)
            else:
                own = update.attributes or {}
                self.replaced += known.pop(name, own) != own
                known[name] = own
                self.removed.discard(name if is_item else "")


class Pass:
    """Reads a file to its end. A subclass keeps what it wants of each batch."""

    def __init__(
        self, file: File, mapping: Mapping, settings: Settings, numbers: Sequence[Number] = ()
    ) -> None:
        self._asked = {one.name: one for one in numbers}
        self.name, self.mapping, self.heads, self.declared = (
            file.name,
            mapping,
            settings.heads,
            settings.declared,
        )
        self._file, self._format, self.place = file, settings.log.format, file.place
        spellings, self._has_unit = Spellings(), bool(mapping.sections[0].ts_unit)
        self._read(spellings)
        # A made-up log that counts milliseconds from 0 looks like seconds in its second week.
        is_made_up = self._early > 0.1 * self.records and (self._modern or self.bad)
        if is_made_up:
            sections = tuple(one._replace(ts_unit="ms") for one in mapping.sections)
            self.mapping = mapping._replace(sections=sections)
        if is_made_up or spellings.is_stale:
            self._read(spellings)
        self._refuse_faults(spellings)

    def cells_of(self, column: str) -> Iterator[pl.Series]:
        """A column's text, batch by batch."""
        batches = (one for one in self._file.batches(self.mapping) if one.size)
        return (batch.cells((column,)).cast(pl.String) for batch in batches)

    def _begin(self) -> None:
        raise NotImplementedError

    def _add(self, mapped: Mapped) -> None:
        raise NotImplementedError

    def _read(self, spellings: Spellings) -> None:
        self._begin()
        self.records = self.unmapped = self._early = self._modern = 0
        self.bad: dict[object, Bad] = {}
        self._first_early, self._are_dates = "", True
        reader = Reader(self.mapping, self.heads, self.declared, Tally(), (*self._asked.values(),))
        headers, used = dict[str, str](), set[str]()
        missing = dict(self.mapping.columns) | {x: one.paths for x, one in self._asked.items()}
        for batch in self._file.batches(self.mapping, spellings):
            headers |= batch.headers
            missing = {x: paths for x, paths in missing.items() if batch.find(paths) is None}
            guess_topics(batch, self.mapping)
            used |= reader.columns_used(batch, with_objects=True)
            if batch.size:
                self._add(mapped := reader.read(batch))
                self._note(batch, mapped)
            if missing and spellings.is_in_use:  # the header has told all that there is
                break
        self.headers = {x: y for x, y in headers.items() if x[:1] not in "@\0"}
        self._missing = missing
        self.misfits = [f"{self.name}: {text}" for text in reader.tally.sentences()]
        self.unused = [
            y for x, y in self.headers.items() if x not in used and y not in spellings.unnamed
        ]

    def _note(self, batch: Batch, mapped: Mapped) -> None:
        self.records += batch.size
        self.unmapped += mapped.unmapped
        for fault in mapped.faults:
            cause = re.sub(r"\d+|'.*'", "", fault.fix) if len(self.bad) < _MAX_REASONS else ""
            first = Bad(batch.origins[fault.records[0]], fault)
            sort = fault.name, fault.setting in self._asked, cause
            self.bad.setdefault(sort, first).count += len(fault.records)
        section = self.mapping.sections[0]
        if self.mapping.is_tabular and "ts" in mapped.rows.columns and not section.ts_format:
            early = mapped.rows["record"].filter(mapped.rows["ts"] < _MODERN_FROM_MS).unique()
            self._modern += bool((mapped.rows["ts"] >= _MODERN_FROM_MS).any())
            cells = batch.numbers(section.fields["ts"])[early.sort()].cast(pl.String)
            if len(early) and not self._has_unit and (units_of(cells) == 0).any():
                where = self.place(batch.origins[early.sort()[0]])
                header = batch.header(section.fields["ts"][0])
                self._first_early = self._first_early or f"{where}: {header} is {quoted(cells[0])}"
                self._are_dates &= bool(cells.str.contains(_DATE_AS_DIGITS).all())
                self._early += len(early)

    def _refuse_faults(self, spellings: Spellings) -> None:
        bad = sorted(self.bad.values(), key=lambda one: one.origin)
        is_json_bad = bad and not bad[0].fault.name and not self.headers
        for name, paths in self._missing.items() if not is_json_bad else ():
            found = ", ".join(map(quoted, self.headers.values()))
            raise FreshrankError(
                f"{self.name} has no {paths[0]!r} column; {self._remedy(name)}: {found}"
            )
        for is_error, origin, text in sorted(spellings.findings(), key=lambda one: one[1]):
            if is_error:
                raise FreshrankError(f"{self.place(origin)}: {text}")
            self.misfits.append(f"{self.place(origin)}: {text}")
        count = sum(one.count for one in bad)
        if bad and (self.mapping.is_tabular or count > _MOST_BAD * self.records):
            first = bad[0] if self.mapping.is_tabular else max(bad, key=lambda one: one.count)
            raise FreshrankError(self.describe(first))
        for one in (one for one in bad if one.fault.setting in self._asked):
            raise FreshrankError(self.describe(one))
        if self._early and self._modern:
            fix = "other rows hold a modern date and this does not; correct it, or set ts_unit"
            raise FreshrankError(f"{self._first_early}; {fix}")
        if self._early and self._are_dates:
            raise FreshrankError(
                f"{self._first_early}; that looks like a date in digits; {TIME_FORMS}"
            )

    def describe(self, bad: Bad) -> str:
        return f"{self.place(bad.origin)}: {bad.fault.reason(others=bad.count - 1)}"

    def _remedy(self, field: str) -> str:
        if field in self._asked:
            return f"for {field}, add it or name one of these"
        found = set(map(str.lower, self.headers))
        for name in (name for name in get_args(FileFormat) if name != self._format):
            if (marks := preset_named(name).marks) and found.issuperset(marks):
                return f"if this is {name}'s own format, add --format {name}. It has"
        if field in (head.name for head in self.heads[2:]):
            return (
                f"[feedback.{field}] is declared, and without a column it would be learned as "
                f"never happening. Add one, remove that table, or use --column {field}=NAME with "
                "one of these"
            )
        more = " (or, in an event log, type=NAME; or compare, as click=rating>=4)" * (
            field == "click"
        )
        return f"add it, or name one of these with --column {field}=NAME{more}"
