"""A batch's attributes, contexts and features, as JSON objects of plain values."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np
import polars as pl

from freshrank.config.mapping import WHOLE, Mapping, Section, Values
from freshrank.config.mapping.paths import MATCHING, parse_path
from freshrank.inputs.mapping.columns import Column, as_list, blanked, encoded, taken
from freshrank.inputs.mapping.faults import Fault
from freshrank.inputs.mapping.fields import Fields
from freshrank.inputs.mapping.flattening import Flattener, LeftOut
from freshrank.inputs.mapping.slates import MISFIT, entry_of
from freshrank.inputs.mapping.tally import Tally
from freshrank.kernels.columns import Array
from freshrank.kernels.key_index import numbered
from freshrank.messages import Attributes
from freshrank.schema.declared import Declared

_RECBOLE_TYPE = re.compile(r":(token|float)(_seq)?$")


class Named(NamedTuple):
    """A column that holds one value of each row, or an object of them."""

    name: str  # "" if only the names within its objects count
    header: str
    column: Column


class Objects:
    """Makes each distinct object of a batch once. Rows refer to them by index."""

    def __init__(self, fields: Fields, mapping: Mapping, tally: Tally) -> None:
        self.texts = ["{}"]
        self._batch, self._faults, self._tally = fields.batch, fields.faults, tally
        self._is_tabular = mapping.is_tabular
        # A column that is mapped to something else is no part of any object.
        paths = (path for one in mapping.sections for path in one.paths)
        self._mapped = set[str]().union(*map(self._batch.roots, paths))

    def named(self, values: Values, rows: pl.DataFrame) -> list[Named]:
        """What the paths find in each row's record."""
        found = (one for name, paths in values for one in self._find(name, paths))
        if rows.height == self._batch.size and "size" not in rows.columns:
            return list(found)
        return [one._replace(column=taken(one.column, rows["record"])) for one in found]

    def per_item(self, section: Section, rows: pl.DataFrame, own: list[Any] | None) -> list[Named]:
        """Features. Of a list beside a slate, each row takes its entry. `own` are the slate's."""
        found = []
        for name, header, column in self.named(section.features, rows):
            if "size" in rows.columns and isinstance(column, list):
                column = list(map(entry_of, column, rows["rank"].to_list(), rows["size"].to_list()))
                if any(is_misfit := [one is MISFIT for one in column]):
                    fix = f"{header} needs a list with an entry for each item"
                    self._faults.append(Fault(rows["record"].filter(is_misfit), fix, section.name))
            found.append(Named(name, header, column))
        return [*found, Named("", "features", own)] if own else found

    def add(
        self,
        rows: pl.DataFrame,
        target: str,
        columns: list[Named],
        declared: Declared,
        withheld: Collection[str] = (),
    ) -> pl.DataFrame:
        """With the column `target`: the index of each row's object. No object has what the paths
        in `withheld` lead to."""
        columns, hidden = _without(columns, withheld)
        if not columns or rows.is_empty():
            return rows
        codes, firsts = numbered(_hashes([one.column for one in columns]))
        origins = self._batch.origins[rows["record"][firsts]]
        flattener = Flattener(declared, self._is_tabular, self._tally.lengths)
        objects: list[Attributes] = [{} for _ in firsts]
        left_out = defaultdict[int, list[LeftOut]](list)
        for name, header, column in columns:
            cells, is_content = taken(column, pl.Series(firsts)), declared.holds(name)
            found = as_list(cells) if is_content else self._batch.values(header, cells, origins)
            for at, one in flattener.add_column(objects, name, found):
                left_out[at].append(one._replace(name=one.name or header))
        for at, own in enumerate(objects):
            for name in [name for name in own if name.lower() in hidden] if hidden else ():
                del own[name]
            for one in flattener.trim(own):
                left_out[at].append(one)
        for row in np.flatnonzero(np.isin(codes, [*left_out])).tolist() if left_out else ():
            self._report(rows["record"], row, left_out[codes[row]])
        indices = pl.Series(target, codes + len(self.texts), pl.UInt32)
        self.texts += (msgspec.json.encode(one, order="sorted").decode() for one in objects)
        return rows.with_columns(indices)

    def _report(self, records: pl.Series, row: int, left_out: list[LeftOut]) -> None:
        for name, why, fault in left_out:
            if self._is_tabular and fault:
                self._faults.append(Fault.of(records[row], f"{name} {fault}"))
            else:
                self._tally.leave_out(name, why)

    def _find(self, name: str, paths: tuple[str, ...]) -> Iterator[Named]:
        batch = self._batch
        if (found := batch.find(paths)) is not None:
            yield Named(name, batch.header(paths[0]), found)
        for at, path in enumerate(paths):
            # The whole record counts only where no path before it has found anything.
            earlier = [x for one in paths[:at] for x in (one, *batch.below(one)) if path == WHOLE]
            is_found = batch.filled(tuple(earlier))
            for own, inner in batch.below(path).items() if not is_found.all() else ():
                is_apart = path == WHOLE and own.partition(".")[0] == "attributes"
                if own in self._mapped or is_apart or (column := batch.find((own,))) is None:
                    continue
                inner = _RECBOLE_TYPE.sub("", inner)
                column = blanked(column, is_found)
                yield Named(f"{name}.{inner}" if name else inner, batch.header(own), column)


def _without(columns: list[Named], paths: Collection[str]) -> tuple[list[Named], set[str]]:
    """The columns that are not at these paths, and the names, in lower case, of the values in
    their objects that are."""
    places, kept, names = [parse_path(path).place.lower() for path in paths], [], set()
    for one in columns:
        header = one.header.partition(MATCHING)[0].lower()
        if not any(f"{place}[".startswith(f"{header}[") for place in places):
            kept.append(one)
            for inner in filter(None, (f".{x}".partition(f".{header}.")[2] for x in places)):
                names.add(f"{one.name.lower()}.{inner}" if one.name else inner)
    return kept, names


def _hashes(columns: list[Column]) -> Array:
    """A number for each row, which only equal rows share."""
    if all(isinstance(one, pl.Series) for one in columns):
        frame = pl.DataFrame({str(number): one for number, one in enumerate(columns)})
        return frame.hash_rows().to_numpy().view(np.int64)
    rows = zip(*map(as_list, columns), strict=True)
    return np.fromiter(map(hash, map(encoded, rows)), np.int64)
