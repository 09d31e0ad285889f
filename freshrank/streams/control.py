"""The compacted `control` topic: reports of each commit, and an operator's commands."""

from dataclasses import dataclass, field

import msgspec

from freshrank.config import Settings
from freshrank.formats import decode
from freshrank.streams.reading import read
from freshrank.streams.reports import Handover, PartitionReport, Report, RouterReport
from freshrank.streams.topics import KafkaUnavailableError, Topics
from freshrank.streams.trainer_report import TrainerReport

TRAINER_KEY, PAUSE_KEY, ROLLBACK_KEY = b"trainer", b"pause", b"rollback"
ROUTER_KEY = b"router"
SEED_KEY = b"warm-start"  # while one is under way, also in every partition of the changelog
_PARTITION_KEY = b"partition-"


def partition_key(number: int) -> bytes:
    return _PARTITION_KEY + str(number).encode()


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
