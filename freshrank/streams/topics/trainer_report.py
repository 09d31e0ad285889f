"""What the trainer says of itself with each commit, and the checkpoints that it names."""

import msgspec

from freshrank.core.experiments.figures import Measured
from freshrank.core.fingerprint import Fingerprint
from freshrank.core.fit.lookalikes import Lookalike
from freshrank.core.lineup import Lineup
from freshrank.core.serving.outdating import Outdated
from freshrank.core.sharing.invitation import Invitation
from freshrank.core.training.progress import Cursor, Tally
from freshrank.core.training.roster import Roster
from freshrank.migration import models as migration
from freshrank.runtime.notice import Notice
from freshrank.schema.assignment import Assignment
from freshrank.schema.formats import CONTROL
from freshrank.streams.topics.reports import Report


class ReadPosition(msgspec.Struct, frozen=True):
    """Where a state of the trainer stands in each partition of `examples`."""

    cursors: list[Cursor]
    opened: list[int]  # no impression that is open was shown before this offset

    @staticmethod
    def at(cursors: list[Cursor]) -> "ReadPosition":
        """With nothing open."""
        return ReadPosition(cursors, [cursor.offset for cursor in cursors])


class CheckpointName(msgspec.Struct, frozen=True):
    """Where a checkpoint is, and what it holds."""

    url: str
    checksum: str
    version: int
    written_ms: int
    impressions: int  # learned
    held: bool  # this model was kept from the workers, by the gate or to warm up
    cursors: list[Cursor]  # none once the examples that follow it may be gone
    opened: list[int]  # as in `ReadPosition`
    fingerprint: Fingerprint
    replaced_ms: int | None = None  # when the first with another fingerprint was written
    rankers: list[str] = []  # the keys of its arms' sound ones

    def for_rollback_only(self) -> "CheckpointName":
        return msgspec.structs.replace(self, cursors=[], opened=[])


class TrainerReport(Report):
    """The trainer's record on `control`. A checkpoint counts once a committed report names it."""

    fingerprint: Fingerprint
    version: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
    measured: Measured = Measured()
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
    published: ReadPosition | None = None  # of the last version
    served: Fingerprint = {}  # of the last version, if that is trained and still on `models`
    warm_up_left: int = 0  # impressions to learn before a changed model replaces that one
    topic_ids: dict[str, str | None] = {}  # of the topics in which the offsets count
    examples_lost: bool = False  # so a partition may be empty though its worker is idle
    outdated: Outdated = Outdated()
    lookalikes: list[Lookalike] = []  # among the items' attributes
    stalls: list[str] = []  # what holds it up now, each as a sentence
    notices: list[Notice] = []  # the latest few
    roster: Roster = msgspec.field(default_factory=Roster)
    lineup: Lineup = Lineup()  # of the last version
    last_promotion: str = ""  # the id of the last one answered
    promotion_error: str = ""
    trainers: int = 1  # that share the work now
    invitation: Invitation | None = None  # while it waits for more of them

    @property
    def assignment(self) -> Assignment:
        return self.lineup.assignment

    @staticmethod
    def decode(raw: bytes | None, topic: str) -> "TrainerReport":
        return CONTROL.decode(raw, TrainerReport, topic, migration.upgrade_report)

    def needed(self) -> list[int]:
        """By partition, the first offset of `examples` that a later trainer may have to read."""
        starts = [name.opened for name in self.checkpoints if name.cursors]
        if self.published:
            starts.append(self.published.opened)
        return [min(offsets) for offsets in zip(*starts, strict=True)]
