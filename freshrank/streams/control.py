"""The compacted `control` topic, where the trainer and each partition report their commits."""

import time
from dataclasses import dataclass, field

import msgspec

from freshrank.core.progress import Cursor, Tally
from freshrank.streams.wire import decode

TRAINER_KEY = b"trainer"
_PARTITION_KEY = b"partition-"


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def partition_key(number: int) -> bytes:
    return _PARTITION_KEY + str(number).encode()


class PartitionReport(msgspec.Struct):
    format: int
    written_ms: int
    offsets: dict[str, int]  # by topic, the first record that has not been applied
    users: int
    skipped: dict[str, int]
    dead_letters: int


class CheckpointName(msgspec.Struct):
    path: str
    checksum: str
    cursors: list[Cursor]


class TrainerReport(msgspec.Struct):
    """A checkpoint counts once a committed report names it."""

    format: int
    shape: dict[str, str]
    written_ms: int = 0
    version: int = 0
    tally: Tally = msgspec.field(default_factory=Tally)
    open_impressions: int = 0
    checkpoints: list[CheckpointName] = []  # the oldest first
    items_checked: dict[int, int] = {}  # by partition, where bad `items` records are still news
    dead_letters: int = 0


@dataclass
class Reports:
    """The latest of each, as the topic is read."""

    trainer: TrainerReport | None = None
    partitions: dict[bytes, PartitionReport] = field(default_factory=dict)

    def note(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        if key == TRAINER_KEY:
            self.trainer = decode(value, TrainerReport, topic)
        elif key and key.startswith(_PARTITION_KEY):
            self.partitions[key] = decode(value, PartitionReport, topic)
