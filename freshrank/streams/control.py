"""The compacted `control` topic: reports of each commit, and an operator's commands."""

import time
from dataclasses import dataclass, field

import msgspec

from freshrank.config import Settings
from freshrank.core.progress import Cursor, Tally
from freshrank.formats import decode
from freshrank.streams.reading import read
from freshrank.streams.topics import Topics

TRAINER_KEY, PAUSE_KEY, ROLLBACK_KEY = b"trainer", b"pause", b"rollback"
_PARTITION_KEY = b"partition-"
_ALIVE_SESSIONS = 2


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def partition_key(number: int) -> bytes:
    return _PARTITION_KEY + str(number).encode()


class Report(msgspec.Struct):
    format: int
    written_ms: int

    def is_recent(self, settings: Settings) -> bool:
        return now_ms() - self.written_ms < _ALIVE_SESSIONS * settings.session_timeout


class PartitionReport(Report):
    offsets: dict[str, int]  # by topic, the first record that has not been applied
    users: int
    skipped: dict[str, int]
    dead_letters: int
    forgetting: int  # users whose erasure has been asked for and is not yet done
    uniform_users: int = 0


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


class Pause(msgspec.Struct):
    format: int
    paused: bool


class Rollback(msgspec.Struct):
    format: int
    id: str
    version: int


@dataclass
class Control:
    """The latest record of each key, as the topic is read."""

    trainer: TrainerReport | None = None
    partitions: dict[bytes, PartitionReport] = field(default_factory=dict)
    paused: bool = False
    rollback: Rollback | None = None

    def note(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        if key == TRAINER_KEY:
            self.trainer = decode(value, TrainerReport, topic)
        elif key == PAUSE_KEY:
            self.paused = decode(value, Pause, topic).paused
        elif key == ROLLBACK_KEY:
            self.rollback = decode(value, Rollback, topic)
        elif key and key.startswith(_PARTITION_KEY):
            self.partitions[key] = decode(value, PartitionReport, topic)


def read_control(settings: Settings) -> Control:
    topic, control = Topics.under(settings.prefix).control, Control()
    for record in read(settings, topic):
        control.note(topic, record.key, record.value)
    return control
