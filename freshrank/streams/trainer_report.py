"""What the trainer says of itself with each commit, and the checkpoints that it names."""

import msgspec

from freshrank.core.progress import Cursor, Tally
from freshrank.streams.outdating import Outdated
from freshrank.streams.reports import Notice, Report


class CheckpointName(msgspec.Struct, frozen=True):
    url: str
    checksum: str
    version: int
    written_ms: int
    impressions: int  # learned
    held: bool  # the gate kept this model from the workers
    cursors: list[Cursor]  # none once the examples that follow it may be gone

    def for_rollback_only(self) -> "CheckpointName":
        return msgspec.structs.replace(self, cursors=[])


class TrainerReport(Report):
    """A checkpoint counts once a committed report names it."""

    shape: dict[str, str]
    version: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
    open_impressions: int = 0
    items: int = 0
    frequent_items: int = 0
    checkpoints: list[CheckpointName] = []  # the oldest first
    items_checked: dict[int, int] = {}  # by partition, where bad `items` records are still news
    dead_letters: int = 0
    dropped_updates: int = 0
    held: bool = False
    click_outage: bool = False
    drifts: int = 0
    last_drift_ms: int | None = None
    paused: bool = False
    last_rollback: str = ""  # the id of the last one answered
    rollback_error: str = ""
    outdated: Outdated = Outdated()
    stalls: list[str] = []  # what holds it up now, each as a sentence
    notices: list[Notice] = []  # the latest few
