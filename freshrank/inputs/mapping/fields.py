"""The fields and conditions of one batch. Each column is read once, for all sections."""

import operator
import time
from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import polars as pl

from freshrank.config.mapping import Paths, Section
from freshrank.config.mapping.conditions import EMPTY, Condition, Term
from freshrank.inputs.mapping import cells
from freshrank.inputs.mapping.batch import ERROR, RECEIVED, Batch
from freshrank.inputs.mapping.cells import Read
from freshrank.messages import DAY_MS

_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARE["!="] = operator.ne


class Fault(NamedTuple):
    """The records that one cause makes unusable."""

    records: pl.Series  # indices in the batch
    name: str  # of the cell, if one is at fault
    cells: pl.Series | None
    fix: str
    setting: str = ""  # that maps the cell

    def reason(self, index: int = 0, others: int = 0) -> str:
        cell = None if self.cells is None else self.cells.cast(pl.String)[index]
        more = f" (and {others:,} more like it)" if others else ""
        name = self.name if self.name.isprintable() else quoted(self.name)
        found = f"{name} is {'empty' if cell is None else quoted(cell)}{more}; "
        text = found + self.fix if self.name else self.fix + more
        return f"{text} ({self.setting})" if self.setting else text


def first_of_each(faults: list[Fault]) -> list[Fault]:
    """Leave each record only the fault that was found first."""
    is_first = pl.concat([one.records.cast(pl.UInt32) for one in faults]).is_first_distinct()
    kept, start = [], 0
    for fault in faults:
        own = is_first.slice(start, len(fault.records))
        start += len(own)
        if own.any():
            cells = None if fault.cells is None else fault.cells.filter(own)
            records = fault.records.filter(own).cast(pl.UInt32)
            kept.append(fault._replace(records=records, cells=cells))
    return kept


def quoted(text: str) -> str:
    """A value as a message shows it: escaped, and short."""
    return repr(text if len(text) <= 60 else text[:57] + "...")


class Fields:
    """Reads a batch's columns for the sections, and collects the faults of the records in use."""

    def __init__(self, batch: Batch) -> None:
        self.batch, self.faults = batch, list[Fault]()
        self._read: dict[object, Read] = {}
        self.received: Any = time.time_ns() // 10**6
        if RECEIVED in batch.headers:
            self.received = batch.cells((RECEIVED,)).cast(pl.Int64).fill_null(self.received)
        self.everywhere = pl.repeat(True, batch.size, eager=True)
        if ERROR in batch.headers:
            for record, reason in enumerate(batch.cells((ERROR,))):
                if reason:
                    self.faults.append(Fault(pl.Series([record]), "", None, reason))

    def get(self, section: Section, name: str, among: pl.Series | None) -> pl.Series | None:
        """A field of every record, or None if none has it. Only those `among` can be at fault."""
        paths = section.fields.get(name, ())
        if self.batch.find(paths) is None:
            return None
        if name == "ts":
            read = self._once(self._times, paths, section.ts_unit, section.ts_format)
        elif name == "position":
            read = self._once(self._positions, paths, section.first_position)
        else:
            read = self._once(self._amounts if name == "value" else self._ids, paths)
        for bad, fix in read.faults if among is not None else ():
            self.refuse(bad & among, paths, fix, section.name and f"{section.name}.{name}")
        return read.values

    def refuse(self, bad: pl.Series, paths: Paths, fix: str, setting: str = "") -> None:
        if len(records := bad.arg_true()):
            found = [path for path in paths if self.batch.root(path)[0]] or paths
            name = " or ".join(map(self.batch.header, found))
            self.faults.append(Fault(records, name, self.batch.cells(paths)[records], fix, setting))

    def holds(self, condition: Condition, among: pl.Series | None, setting: str = "") -> pl.Series:
        """A record is at fault if the answer hangs on a cell that is no number, or no flag."""
        tables = (reduce(operator.and_, map(self.meets, x), self.everywhere) for x in condition)
        answer: pl.Series = reduce(operator.or_, tables) if condition else ~self.everywhere
        if not answer.has_nulls():
            return answer
        for term in (term for table in condition for term in table if among is not None):
            is_open = answer.is_null() & self.meets(term).is_null() & among
            fix = cells.NUMBER_FORMS if term.comparisons else cells.FLAG_FORMS
            self.refuse(is_open, (term.path,), fix, setting)
        return answer.fill_null(False)

    def meets(self, term: Term) -> pl.Series:
        """Null where the cell cannot be judged. An empty cell meets only `""`."""
        return self._once(self._meets, (term.path,), term, repr(term)).values

    def _meets(self, paths: Paths, term: Term, _: str) -> Read:
        batch, tests, words = self.batch, [], []
        if batch.find(paths) is None:
            return Read(self.everywhere & (EMPTY in term.values and not term.comparisons))
        for wanted in term.values:
            if isinstance(wanted, bool):
                flags = self._once(self._flags, paths)
                tests.append(_judged(flags.values == wanted, flags))
            elif isinstance(wanted, float):
                tests.append(self._once(self._numbers, paths).values.eq_missing(wanted))
            elif wanted == EMPTY:
                tests.append(~batch.filled(paths))
            else:
                words += [wanted] if isinstance(wanted, str) else [str(wanted), f"{wanted}.0"]
        if words:
            tests.append(self._is_in(paths, words))
        tests = [reduce(operator.or_, tests)] if tests else []
        for comparison, operand in term.comparisons:
            if isinstance(operand, float):
                numbers = self._once(self._numbers, paths)
                tests.append(_judged(_COMPARE[comparison](numbers.values, operand), numbers))
            else:
                tests += [
                    batch.filled(paths),
                    *([~self._is_in(paths, [operand])] if operand else []),
                ]
        return Read(reduce(operator.and_, tests))

    def _is_in(self, paths: Paths, words: list[str]) -> pl.Series:
        wanted = [word.lower() for word in words] if self.batch.is_caseless else words
        return self._once(self._words, paths).values.is_in(wanted).fill_null(False)

    def _once(self, read: Callable[..., Read], paths: Paths, *options: object) -> Read:
        if (key := (read.__name__, paths, options)) not in self._read:
            self._read[key] = read(paths, *options)
        return self._read[key]

    def _words(self, paths: Paths) -> Read:
        words = self.batch.cells(paths).cast(pl.String)
        return Read(words.str.to_lowercase() if self.batch.is_caseless else words)

    def _ids(self, paths: Paths) -> Read:
        found = self.batch.cells(paths, as_ids=True)
        return cells.read_ids(
            self.batch.ids(self.batch.header(paths[0]), found, self.batch.origins)
        )

    def _flags(self, paths: Paths) -> Read:
        return cells.read_flags(self.batch.cells(paths))

    def _numbers(self, paths: Paths) -> Read:
        return cells.read_numbers(self.batch.numbers(paths))

    def _amounts(self, paths: Paths) -> Read:
        return cells.read_amounts(self.batch.numbers(paths))

    def _positions(self, paths: Paths, first: int) -> Read:
        return cells.read_positions(self.batch.cells(paths), first)

    def _times(self, paths: Paths, unit: Any, form: str | None) -> Read:
        read = cells.read_times(self.batch.numbers(paths), unit, form, self.received)
        if self.batch.is_caseless:  # a table may be made up, and count from 0
            return read
        age = self.received - 1000 * read.values.clip(upper_bound=2**50)
        is_seconds = age.is_between(-DAY_MS, 3653 * DAY_MS)
        return read.unless(is_seconds, "that looks like epoch seconds; check ts_unit")


def _judged(answers: pl.Series, read: Read) -> pl.Series:
    answers = answers.fill_null(False)
    return reduce(lambda rest, fault: rest.set(fault[0], None), read.faults, answers)
