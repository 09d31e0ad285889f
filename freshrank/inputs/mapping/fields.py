"""The fields and conditions of one batch. Each column is read once, for all sections."""

import operator
import time
from collections.abc import Callable
from functools import reduce

import polars as pl

from freshrank.config.mapping import Paths, Section, Unit
from freshrank.config.mapping.conditions import EMPTY, Condition, Term
from freshrank.inputs.mapping import cells
from freshrank.inputs.mapping.batch import Batch
from freshrank.inputs.mapping.cells import Read
from freshrank.inputs.mapping.columns import Column, as_ids
from freshrank.inputs.mapping.faults import Fault
from freshrank.messages import DAY_MS

_COMPARE = {">=": operator.ge, "<=": operator.le, ">": operator.gt, "<": operator.lt}
_COMPARE["!="] = operator.ne


class Fields:
    """Reads a batch's columns for the sections, and collects the faults of the records in use."""

    def __init__(self, batch: Batch) -> None:
        self.batch = batch
        self.faults = [Fault.of(record, reason) for record, reason in batch.errors.items()]
        self._read: dict[object, Read] = {}

    def get(self, section: Section, name: str, among: pl.Series | None) -> pl.Series | None:
        """A field of every record, or None if none has it. Only those `among` can be at fault."""
        paths = section.fields.get(name, ())
        if self.batch.find(paths) is None:
            return None
        if name == "ts":
            read = self._once(self._times, paths, section.ts_unit, section.ts_format)
        elif name == "position":
            read = cells.read_positions(self.batch.cells(paths), section.first_position)
        elif name == "value":
            read = cells.read_amounts(self.number_cells(paths))
        else:
            read = self._once(self._ids, paths)
        for bad, fix in read.faults if among is not None else ():
            self.refuse((bad & among).arg_true(), paths, fix, section.setting(name))
        return read.values

    def refuse(
        self,
        records: pl.Series,
        paths: Paths,
        fix: str,
        setting: str = "",
        found: pl.Series | None = None,
    ) -> None:
        """`found` has the cells at fault, if they are but a part of what the paths find."""
        if len(records):
            found = self.batch.cells(paths)[records] if found is None else found
            present = [x for x in paths if self.batch.is_ragged or self.batch.roots(x)]
            name = " or ".join(map(self.batch.header, dict.fromkeys(present or paths)))
            self.faults.append(Fault(records, fix, setting, name, found))

    def read_ids(self, paths: Paths, column: Column, origins: pl.Series) -> Read:
        found, is_odd = as_ids(column)
        return cells.read_ids(self.batch.ids(self.batch.header(paths[0]), found, origins), is_odd)

    def number_cells(self, paths: Paths) -> pl.Series:
        batch = self.batch
        return batch.numbers(batch.header(paths[0]), batch.cells(paths), batch.origins)

    def holds(self, condition: Condition, among: pl.Series | None, setting: str = "") -> pl.Series:
        """A record is at fault if the answer hangs on a cell that is no number, or no flag."""
        everywhere = self.batch.everywhere
        tables = (reduce(operator.and_, map(self.meets, x), everywhere) for x in condition)
        answer: pl.Series = reduce(operator.or_, tables, ~everywhere)
        if not answer.has_nulls():
            return answer
        for term in (term for table in condition for term in table if among is not None):
            is_open = answer.is_null() & self.meets(term).is_null() & among
            fix = cells.NUMBER_FORMS if term.comparisons else cells.FLAG_FORMS
            self.refuse(is_open.arg_true(), (term.path,), fix, setting)
        return answer.fill_null(False)

    def meets(self, term: Term) -> pl.Series:
        """Null where the cell cannot be judged. An empty cell meets only `""`."""
        return self._once(self._meets, term).values

    def _meets(self, term: Term) -> Read:
        batch, paths, tests, words = self.batch, (term.path,), [], []
        if batch.find(paths) is None:
            return Read(batch.everywhere & (EMPTY in term.values and not term.comparisons))
        for wanted in term.values:
            if isinstance(wanted, bool):
                flags = self._once(self._flags, paths)
                tests.append(flags.judged(flags.values == wanted))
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
                tests.append(numbers.judged(_COMPARE[comparison](numbers.values, operand)))
            else:
                tests.append(batch.filled(paths))
                tests += [~self._is_in(paths, [operand])] if operand else []
        return Read(reduce(operator.and_, tests))

    def _is_in(self, paths: Paths, words: list[str]) -> pl.Series:
        wanted = [word.lower() for word in words] if self.batch.is_caseless else words
        return self._once(self._words, paths).values.is_in(wanted).fill_null(False)

    def _once(self, read: Callable[..., Read], *arguments: object) -> Read:
        if (key := (read.__name__, repr(arguments))) not in self._read:  # as 1 == True
            self._read[key] = read(*arguments)
        return self._read[key]

    def _words(self, paths: Paths) -> Read:
        words = self.batch.cells(paths).cast(pl.String)
        return Read(words.str.to_lowercase() if self.batch.is_caseless else words)

    def _ids(self, paths: Paths) -> Read:
        found = self.batch.find(paths)
        assert found is not None
        return self.read_ids(paths, found, self.batch.origins)

    def _flags(self, paths: Paths) -> Read:
        return cells.read_flags(self.batch.cells(paths))

    def _numbers(self, paths: Paths) -> Read:
        return cells.read_numbers(self.number_cells(paths))

    def _times(self, paths: Paths, unit: Unit | None, form: str | None) -> Read:
        now_ms, stamps = time.time_ns() // 10**6, self.batch.received
        received = now_ms if stamps is None else stamps.fill_null(now_ms)
        read = cells.read_times(self.number_cells(paths), unit, form, received)
        if self.batch.is_caseless:  # a table may be made up, and count from 0
            return read
        age = received - 1000 * read.values.clip(upper_bound=2**50)
        is_seconds = age.is_between(-DAY_MS, 3653 * DAY_MS)
        return read.unless(is_seconds, "that looks like epoch seconds; check ts_unit")
