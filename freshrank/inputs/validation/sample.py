"""What the checks look at, wherever it came from."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec
import polars as pl

from freshrank.messages import MAX_VALUES, Attributes
from freshrank.schema.events import BEGINNING, IMPRESSION

EVENTS = pl.Schema(
    {
        "kind": pl.Int8(),
        "user": pl.String(),
        "item": pl.String(),
        "ts": pl.Int64(),
        "id": pl.String(),
        "impression": pl.String(),
        "position": pl.Int32(),
        "head": pl.Int32(),  # as in `Events`
        "undo": pl.Boolean(),
    }
)


class BadRecords(msgspec.Struct):
    """The bad records with one reason, and where the first of them stands."""

    reason: str
    count: int
    first: str


@dataclass
class Sample:
    """Some of the events of the topics, or of a file.

    `events` has a row for each shown item and each piece of feedback. A flat log has only the first
    sort, and its `labels` say which had each kind of feedback.

    `context` and `unused` hold text, with a cell for each shown item; None if only the name is
    known.
    """

    events: pl.DataFrame = field(default_factory=EVENTS.to_frame)
    records: int = 0
    labels: pl.DataFrame | None = None  # Boolean, with a column for each kind by name
    context: dict[str, pl.Series] = field(default_factory=dict)
    unused: dict[str, pl.Series | None] = field(default_factory=dict)
    whole_from: int = BEGINNING  # events before this time may have been left out
    bad: list[BadRecords] = field(default_factory=list)
    unmapped: int = 0
    advice: list[str] = field(default_factory=list)
    rekeying: list[str] | None = None  # why it will be needed; None for a file

    @property
    def is_flat(self) -> bool:
        return self.labels is not None

    @property
    def shown(self) -> pl.DataFrame:
        return self.events.filter(kind=IMPRESSION)


def as_columns(contexts: Sequence[Attributes]) -> dict[str, pl.Series]:
    """The commonest fields, as text."""
    seen = Counter(name for context in contexts for name in context)
    return {
        name: pl.Series([as_text(context.get(name)) for context in contexts], dtype=pl.String)
        for name, _ in seen.most_common(MAX_VALUES)
    }


def as_text(value: object) -> str | None:
    return None if value is None else str(value)
