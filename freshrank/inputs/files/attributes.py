"""Attribute files: a row for each item or user."""

import logging
from collections.abc import Mapping
from typing import Literal

import polars as pl

from freshrank.config.logs import LogOptions
from freshrank.errors import FreshrankError
from freshrank.inputs.files.fields import keys_of_cells, read_compact_ids, refuse_totals
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.mapping import parents
from freshrank.inputs.files.opening import read_table
from freshrank.inputs.files.publishers import PUBLISHERS, Attribute
from freshrank.inputs.files.table import Kind, Table, Wanted
from freshrank.inputs.files.values import read_fields
from freshrank.kernels.key_index import numbered
from freshrank.schema.attribute_columns import AttributeColumns
from freshrank.schema.declared import UNDECLARED, Declared

_log = logging.getLogger(__name__)


def read_attributes(
    source: Source,
    key: Literal["item", "user"],
    options: LogOptions | None = None,
    declared: Declared = UNDECLARED,
) -> AttributeColumns:
    """Each id's attributes, without its empty cells. The last row for an id wins."""
    options = options or LogOptions()
    publisher = PUBLISHERS[options.format]
    published = publisher.columns.get(key)
    keys = list(filter(None, [options.columns.get(key), published, key]))
    if own_key := options.columns.get(f"{key}_key"):
        keys = [own_key]
    nested = frozenset({"attributes"}.union(*map(parents, keys)))
    table = read_table(source, Wanted(frozenset(keys), nested=nested), f"the table of {key}s")
    path = table.path
    id_column = next((name for name in keys if name in table.columns), keys[0])
    table.column(id_column, f"add it, or name one of these with --column {key}_key=NAME")
    ids = read_compact_ids(table, id_column).whole()
    refuse_totals(table, id_column)
    if ids.is_empty():
        _log.warning("%s has no rows, so no %s has attributes.", path, key)

    if id_column == published and (outcomes := publisher.outcomes & table.columns.keys()):
        raise FreshrankError(
            f"{path} holds outcomes, such as {min(outcomes)!r}, which would leak the labels; "
            f"give {options.format}'s file of basic {key} features instead"
        )
    if id_column == published and key in publisher.attributes:
        table, names = _published(table, publisher.attributes[key])
    else:
        names = _own(table, id_column)
    from_end = numbered(keys_of_cells(ids)[::-1]).firsts
    rows = pl.Series(len(ids) - 1 - from_end[::-1])
    fields = read_fields(table, names, rows, declared)
    return AttributeColumns(ids.gather(rows).cast(pl.String).to_list(), fields)


def _published(table: Table, attributes: Mapping[str, Attribute]) -> tuple[Table, dict[str, str]]:
    for name, rewrite in attributes.values():
        cells = table.column(name, "give the publisher's file unchanged. This one has").cells
        if rewrite:
            table = table.with_cells(name, cells.map(rewrite), Kind.UNDECLARED)
    return table, {attribute: source.column for attribute, source in attributes.items()}


def _own(table: Table, id_column: str) -> dict[str, str]:
    """The column that holds each attribute."""
    names: dict[str, str] = {}
    for name, column in table.columns.items():
        if name == id_column or _is_row_counter(table, name):
            continue
        if name in table.unnamed:
            table.refuse(name, column.cells.filled(), "give that column a header, or remove it")
        if name == "removed":
            # On the items topic this takes an item out of every list; as an attribute it would not.
            table.refuse(
                name,
                column.cells.matches(r"(?i)^(?:true|1|yes)$"),
                "a file cannot remove anything; leave such rows out, or rename the column",
            )
        attribute = name.removeprefix("attributes.")
        if names.setdefault(attribute, name) != name:
            raise FreshrankError(
                f"{table.path}: {names[attribute]!r} and {name!r} are the same attribute; "
                "remove one"
            )
    return names


def _is_row_counter(table: Table, name: str) -> bool:
    """Whether this is the nameless column in which pandas and R number the rows."""
    if name not in table.unnamed:
        return False
    numbers = table.columns[name].cells.whole().cast(pl.Int64, strict=False)
    return numbers[0] in (0, 1) and not numbers.has_nulls() and (numbers.diff() == 1).all()
