"""The compacted `control` topic: reports of each commit, and an operator's commands."""

import time
from dataclasses import dataclass, field

import msgspec

from freshrank.config import Settings
from freshrank.core.progress import Cursor, Tally
from freshrank.formats import decode
from freshrank.streams.reading import read
from freshrank.streams.topics import KafkaUnavailableError, Topics

TRAINER_KEY, PAUSE_KEY, ROLLBACK_KEY = b"trainer", b"pause", b"rollback"
ROUTER_KEY = b"router"
SEED_KEY = b"warm-start"  # while one is under way, also in every partition of the changelog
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


class Handover(msgspec.Struct):
    """By topic, where a partition's worker left off for the router to go on."""

    applied: dict[str, int]
    checked: dict[str, int]  # bad records before this are dead letters already


class PartitionReport(Report):
    offsets: dict[str, int]  # by topic, the first record that has not been applied
    users: int
    skipped: dict[str, int]
    dead_letters: int
    forgetting: int  # users whose erasure has been asked for and is not yet done
    uniform_users: int = 0
    handover: Handover | None = None  # from when it reads the router's topics
    address: str | None = None  # where its worker answers HTTP


class RouterReport(Report):
    """Offsets are by topic and partition."""

    topics: list[str] = []
    offsets: dict[str, dict[int, int]] = {}  # the first record that has not been copied
    checked: dict[str, dict[int, int]] = {}  # as handed over
    clock: int = 0
    dead_letters: int = 0
    unmapped: int = 0  # records of a kind that no section takes
    expired: int = 0
    waiting_for: str = ""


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


class Seed(Report):
    """A warm start."""

    replay: str  # the same for every copy of its folder
    by: str
    done: bool = False

    def may_follow(self, found: "Seed | None", settings: Settings) -> bool:
        """One that was cut short is taken up by its own process at once, by a copy after a wait."""
        if found is None:
            return True
        is_free = found.by == self.by or not found.is_recent(settings)
        return is_free and found.replay == self.replay and not found.done


class WarmStartPendingError(KafkaUnavailableError):
    def __init__(self, by: str) -> None:
        super().__init__(f"waiting for the warm start from {by}; if it has stopped, start it again")


class Pause(msgspec.Struct):
    format: int
    paused: bool


class Rollback(msgspec.Struct):
    format: int
    id: str
    version: int
    expires_ms: int  # nobody expects it after this, so a later trainer must not carry it out


@dataclass
class Control:
    """The latest record of each key, as the topic is read."""

    trainer: TrainerReport | None = None
    partitions: dict[bytes, PartitionReport] = field(default_factory=dict)
    router: RouterReport | None = None
    paused: bool = False
    rollback: Rollback | None = None
    seed: Seed | None = None

    def note(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        if key == TRAINER_KEY:
            self.trainer = decode(value, TrainerReport, topic)
        elif key == ROUTER_KEY:
            self.router = decode(value, RouterReport, topic)
        elif key == SEED_KEY:
            self.seed = decode(value, Seed, topic) if value else None
        elif key == PAUSE_KEY:
            self.paused = decode(value, Pause, topic).paused
        elif key == ROLLBACK_KEY:
            self.rollback = decode(value, Rollback, topic)
        elif key and key.startswith(_PARTITION_KEY):
            self.partitions[key] = decode(value, PartitionReport, topic)

    def handovers(self) -> dict[int, Handover]:
        return {_number(key): one.handover for key, one in self.partitions.items() if one.handover}

    def progress(self) -> dict[tuple[str, int], int]:
        """For each (topic, partition) that is being read, the first record not yet dealt with."""
        found: dict[tuple[str, int], int] = {}
        for key, report in self.partitions.items():
            left = report.handover.applied if report.handover and not self.router else {}
            found |= {(topic, _number(key)): at for topic, at in (left | report.offsets).items()}
        if router := self.router:
            for topic in router.topics:
                found |= {(topic, n): at for n, at in router.offsets.get(topic, {}).items()}
        return found


def _number(key: bytes) -> int:
    return int(key.removeprefix(_PARTITION_KEY))


def read_control(settings: Settings) -> Control:
    topic, control = Topics.under(settings.prefix).control, Control()
    for record in read(settings, topic):
        control.note(topic, record.key, record.value)
    return control
