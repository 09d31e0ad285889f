"""Attribute files: a row for each item or user, or a dump of their topic."""

from collections.abc import Mapping
from typing import Literal

import numpy as np
import polars as pl

from freshrank.config import Settings, mapping
from freshrank.config.mapping.from_log import for_attributes
from freshrank.config.mapping.presets import preset_named
from freshrank.errors import FreshrankError
from freshrank.inputs.files.frames import Source
from freshrank.inputs.files.listing import Listing
from freshrank.inputs.files.opening import File
from freshrank.inputs.files.passes import Pass
from freshrank.inputs.files.reading import try_on_opening
from freshrank.inputs.mapping.rows import Mapped
from freshrank.messages import MAX_VALUES, Attributes
from freshrank.schema.attribute_columns import AttributeColumns, Field


class Described(AttributeColumns):
    """Each id's attributes, from one file."""

    def __init__(
        self, name: str, by_id: dict[str, Attributes], removed: set[str], warnings: list[str]
    ) -> None:
        names = {name for own in by_id.values() for name in own}
        fields = {x: _field(by_id, x) for x in sorted(names)} if len(names) <= MAX_VALUES else {}
        super().__init__(list(by_id), fields)
        self.name, self._by_id, self.removed, self.warnings = name, by_id, removed, warnings


def removed_from(items: Mapping[str, Attributes]) -> set[str]:
    """The ids that a file takes out of every list. Attributes from anywhere else have none."""
    return items.removed if isinstance(items, Described) else set()


class _Table(Pass):
    def _begin(self) -> None:
        self.listing = Listing()

    def _add(self, mapped: Mapped) -> None:
        self.listing.add(mapped, pl.lit(None))


def read_attributes(
    source: Source, key: Literal["item", "user"], settings: Settings | None = None
) -> Described:
    """The last row for an id wins."""
    settings = settings or Settings.model_construct()
    file = File(source, f"the table of {key}s", settings.registry)
    table = _Table(file, _choose(file, key, settings), settings)
    listing, warnings, publisher = table.listing, table.misfits, settings.log.format
    by_id = listing.items if key == "item" else listing.users
    if not table.mapping.columns:
        for name in sorted(table.headers.keys() & preset_named(publisher).outcomes):
            raise FreshrankError(
                f"{file.name} holds outcomes, such as {name!r}, which would leak the labels; "
                f"give {publisher}'s file of basic {key} features instead"
            )
    if not table.records:
        warnings.append(f"{file.name} has no rows, so no {key} has attributes.")
    if listing.replaced and table.mapping.is_tabular:
        lost = (
            f"{file.name}: {listing.replaced:,} rows are replaced by later ones for the same {key}"
        )
        has_values = any(name.endswith("value") for name in table.headers)
        if has_values and 2 * listing.replaced >= len(by_id):
            raise FreshrankError(
                f"{lost}. It seems to have a row for each property; pivot it, so that it has one "
                f"row for each {key} and a column for each property"
            )
        warnings.append(f"{lost}. To keep several values, put them in one cell, as a|b.")
    return Described(file.name, by_id, listing.removed, warnings)


def _choose(file: File, key: Literal["item", "user"], settings: Settings) -> mapping.Mapping:
    """The first way that finds ids, or else the plain one, which will say what it lacks."""
    ways, live = for_attributes(settings.log, key, settings.declared), settings.mapping
    plain, own = ways[-1], tuple(one for one in live.sections if one.role == f"{key}s")
    if own:
        ways.insert(0 if any(own[0].when) else len(ways), live._replace(sections=own))
    tried = ((way, try_on_opening(file, way, settings)) for way in ways if len(ways) > 1)
    return next((way for way, found in tried if found and found.rows.height), plain)


def _field(by_id: dict[str, Attributes], name: str) -> Field:
    values = [own.get(name) for own in by_id.values()]
    keys = values if set(map(type, values)) <= {str, int, type(None)} else list(map(repr, values))
    distinct = dict(zip(keys, values, strict=True))
    codes = dict(zip(distinct, range(len(distinct)), strict=True))
    return Field(list(distinct.values()), np.fromiter(map(codes.__getitem__, keys), np.int64))
