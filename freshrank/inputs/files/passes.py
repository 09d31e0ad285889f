"""One pass of a mapping through a whole file, and all that it finds wrong there."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import polars as pl

from freshrank.config import Settings
from freshrank.config.mapping import Mapping, Paths
from freshrank.config.mapping.presets import FileFormat, preset_named
from freshrank.errors import FreshrankError
from freshrank.inputs.files.early_times import EarlyTimes
from freshrank.inputs.files.opening import File
from freshrank.inputs.files.spelling import Spellings, UntypedBatch
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.faults import Fault, quoted
from freshrank.inputs.mapping.numbers import Number
from freshrank.inputs.mapping.reader import Reader
from freshrank.inputs.mapping.rows import Mapped
from freshrank.schema.heads import BUILT_IN

_MOST_BAD = 0.01  # of a dump's records
_MAX_REASONS = 100


@dataclass
class Bad:
    """The records that are at fault for one reason."""

    origin: int  # of the first
    fault: Fault
    count: int = 0


class Pass(ABC):
    """Reads a file to its end, or refuses it. A subclass keeps what it wants of each batch."""

    def __init__(
        self, file: File, mapping: Mapping, settings: Settings, numbers: Sequence[Number] = ()
    ) -> None:
        self.name, self.place, self.mapping = file.name, file.place, mapping
        self.heads, self.declared = settings.heads, settings.declared
        self._file, self._settings, self._spellings = file, settings, Spellings()
        self._asked = {one.name: one for one in numbers}
        self._read()
        # A made-up log that counts milliseconds from 0 looks like seconds in its second week.
        early = self._early
        is_made_up = early.count > 0.1 * self.records and (early.has_modern or self.bad)
        if is_made_up:
            self.mapping = mapping.with_each(ts_unit="ms")
        if is_made_up or self._spellings.is_stale:
            self._read(EarlyTimes(mapping.sections[0]))
        self._refuse_faults()

    def cells_of(self, column: str) -> Iterator[pl.Series]:
        """A column's text, batch by batch."""
        batches = (one for one in self._file.batches(self.mapping) if one.size)
        return (batch.cells((column,)).cast(pl.String) for batch in batches)

    def describe(self, bad: Bad) -> str:
        return f"{self.place(bad.origin)}: {bad.fault.reason(others=bad.count - 1)}"

    @abstractmethod
    def _begin(self) -> None:
        """Forget all that was added, since a file may have to be read twice."""

    @abstractmethod
    def _add(self, mapped: Mapped) -> None: ...

    def _read(self, early: EarlyTimes | None = None) -> None:
        self._begin()
        self.records = self.unmapped = 0
        self.bad: dict[object, Bad] = {}
        self.headers: dict[str, str] = {}
        self._early = early or EarlyTimes(self.mapping.sections[0])
        reader = Reader(self.mapping, self._settings, [*self._asked.values()])
        missing = dict(self.mapping.columns) | {x: one.paths for x, one in self._asked.items()}
        used = set[str]()
        for batch in self._file.batches(self.mapping, self._spellings):
            self.headers |= {x: y for x, y in batch.headers.items() if not x.startswith("@")}
            used |= reader.columns_used(batch)
            missing = {x: paths for x, paths in missing.items() if batch.find(paths) is None}
            if missing and isinstance(batch, UntypedBatch):  # its header has told all there is
                break
            if batch.size:
                self._add(mapped := reader.read(batch))
                self._note(batch, mapped)
        if self.headers or not self.bad:  # or else it is no JSON, and that is the cause
            self._refuse_missing(missing)
        self.misfits = [f"{self.name}: {x}" for x in reader.tally.sentences(with_values=True)]
        others = (header for name, header in self.headers.items() if name not in used)
        self.unused = [header for header in others if header not in self._spellings.unnamed]

    def _note(self, batch: Batch, mapped: Mapped) -> None:
        self.records += batch.size
        self.unmapped += mapped.unmapped
        for fault in mapped.faults:
            cause = re.sub(r"\d+|'.*'", "", fault.fix) if len(self.bad) < _MAX_REASONS else ""
            first = Bad(batch.origins[fault.records[0]], fault)
            sort = fault.name, fault.setting in self._asked, cause
            self.bad.setdefault(sort, first).count += len(fault.records)
        if self.mapping.is_tabular:
            self._early.note(batch, mapped.rows)

    def _refuse_faults(self) -> None:
        for origin, text, is_error in sorted(self._spellings.findings()):
            if is_error:
                raise FreshrankError(f"{self.place(origin)}: {text}")
            self.misfits.append(f"{self.place(origin)}: {text}")
        bad = sorted(self.bad.values(), key=lambda one: one.origin)
        # A dump's few bad records are skipped, as a topic's would be.
        if not self.mapping.is_tabular and sum(x.count for x in bad) > _MOST_BAD * self.records:
            raise FreshrankError(self.describe(max(bad, key=lambda one: one.count)))
        for one in bad:
            if self.mapping.is_tabular or one.fault.setting in self._asked:
                raise FreshrankError(self.describe(one))
        if mistake := self._early.mistake():
            raise FreshrankError(f"{self.place(mistake[0])}: {mistake[1]}")

    def _refuse_missing(self, missing: dict[str, Paths]) -> None:
        for field, paths in missing.items():
            found = ", ".join(map(quoted, self.headers.values()))
            raise FreshrankError(
                f"{self.name} has no {paths[0]!r} column; {self._remedy(field)}: {found}"
            )

    def _remedy(self, field: str) -> str:
        if field in self._asked:
            return f"for {field}, add it or name one of these"
        found = set(map(str.lower, self.headers))
        for name in (name for name in get_args(FileFormat) if name != self._settings.log.format):
            if (marks := preset_named(name).marks) and found.issuperset(marks):
                return f"if this is {name}'s own format, add --format {name}. It has"
        if field in (head.name for head in self.heads[len(BUILT_IN) :]):
            return (
                f"[feedback.{field}] is declared, and without a column it would be learned as "
                f"never happening. Add one, remove that table, or use --column {field}=NAME with "
                "one of these"
            )
        more = " (or, in an event log, type=NAME; or compare, as click=rating>=4)"
        return f"add it, or name one of these with --column {field}=NAME{more * (field == 'click')}"
