"""What the checks look at, wherever it came from, and what they find."""

from collections.abc import Iterable

import msgspec
import polars as pl

from freshrank.inputs.doubts import Described
from freshrank.schema.events import BEGINNING, NO_EVENTS, Events


class BadRecords(msgspec.Struct):
    """The bad records with one reason, and where the first of them stands."""

    reason: str
    count: int
    first: str


class Leak(msgspec.Struct):
    """A field that may give a label away."""

    name: str
    used: bool  # as context
    evidence: str
    by_name_only: bool


class Report(msgspec.Struct):
    """All that `freshrank validate` has found. `docs/validate.md` explains each field."""

    records: int = 0
    impressions: int = 0
    clicks: int = 0
    dislikes: int = 0
    actions: dict[str, int] = {}  # by declared kind
    undos: int = 0
    unmapped: int = 0
    resends: int = 0
    duplicates_without_id: int = 0
    bad_records: int = 0
    bad_reasons: list[BadRecords] = []
    rekeying: list[str] | None = None  # None for a file
    items_with_attributes: float | None = None
    users_with_attributes: float | None = None
    join_rate: float | None = None
    click_delay_ms: dict[str, int] = {}
    within_window: float | None = None
    suggested_window: str | None = None
    leaks: list[Leak] = []
    unused_columns: list[str] = []
    notes: list[str] = []  # on how a file was read
    problems: list[str] = []
    advice: list[str] = []


class Sample(msgspec.Struct):
    """Some of the events of the topics, or of a file, in the order in which they happened."""

    report: Report  # with what reading them has shown
    events: Events = NO_EVENTS
    items: Described = {}
    users: Described = {}
    context: Iterable[str] = ()  # the names of its fields
    whole_from: int = BEGINNING  # events before this time may have been left out
    name: str = ""  # of the file
    is_flat: bool = False
    may_be_flat: bool = False
    unused: dict[str, pl.Series | None] = {}  # a flat log's text, for each shown item
