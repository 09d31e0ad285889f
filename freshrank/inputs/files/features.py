"""Each shown item's own features in a log, as JSON, so that they can wait on disk."""

from collections.abc import Iterable

import msgspec
import polars as pl

from freshrank.inputs.files.log import read_contexts
from freshrank.inputs.files.spill import Cells
from freshrank.inputs.files.table import FEATURES, OWN_BAR, SEVERAL, Table
from freshrank.messages import Attributes, Candidate, Entry
from freshrank.schema.declared import UNDECLARED

_DECODER = msgspec.json.Decoder(Attributes)


def feature_columns(table: Table, taken: Iterable[str]) -> dict[str, str]:
    """The column that holds each feature."""
    names = sorted(table.columns.keys() - set(taken))
    return {name.removeprefix(FEATURES): name for name in names if name.startswith(FEATURES)}


def read_features(table: Table, names: dict[str, str]) -> Cells:
    distinct, indices = read_contexts(table, names, UNDECLARED)
    texts = [msgspec.json.encode(own).decode() if own else None for own in distinct]
    return indices.map(pl.Series(texts, dtype=pl.String).gather)


def read_entry_features(table: Table, name: str, slates: Cells) -> Cells:
    """A cell for each item of the `slates`, which are lists, from a column of as many objects."""

    def split(cells: pl.Series, slates: pl.Series) -> pl.Series:
        blank = slates.list.eval(pl.element().str.slice(0, 0))
        own = cells.str.split(SEVERAL).zip_with(cells.is_not_null(), blank).explode()
        return own.str.replace_all(OWN_BAR, SEVERAL, literal=True).replace("", None)

    def are_bad(cells: pl.Series) -> pl.Series:
        return pl.Series([not all(map(_is_sound, (one or "").split(SEVERAL))) for one in cells])

    cells = table.column(name).cells
    fix = "give each entry's features as one object of up to 256 plain values"
    table.refuse(name, cells.map(lambda own: are_bad(own).cast(pl.Boolean)), fix)
    return cells.map(split, slates)


def entry_of(item: str, features: str | None) -> Entry:
    return Candidate(item, _DECODER.decode(features)) if features else item


def _is_sound(text: str) -> bool:
    try:
        return not (text and UNDECLARED.fault("", _DECODER.decode(text.replace(OWN_BAR, SEVERAL))))
    except msgspec.DecodeError:
        return False
