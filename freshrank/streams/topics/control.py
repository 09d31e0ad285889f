"""The compacted `control` topic: reports of each commit, and an operator's commands."""

import asyncio
import logging
from contextlib import closing
from dataclasses import dataclass, field

import msgspec
from aiokafka.errors import KafkaError

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.schema.formats import CONTROL, Versioned
from freshrank.streams.kafka.admin import admin_client, require_topic
from freshrank.streams.kafka.connection import KafkaUnavailableError
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.refusals import raise_if_final
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.kafka.summary import SUMMARY_KEY, Summary
from freshrank.streams.kafka.waiting import run_apart
from freshrank.streams.topics.reports import PartitionReport, Report, RouterReport
from freshrank.streams.topics.trainer_report import TrainerReport

TRAINER_KEY, PAUSE_KEY, ROLLBACK_KEY = b"trainer", b"pause", b"rollback"
PROMOTION_KEY, ROUTER_KEY = b"promotion", b"router"
SEED_KEY = b"warm-start"  # while one is under way, also in every partition of the changelog
_PARTITION_KEY = b"partition-"
_SUMMARY_INTERVAL_S = 30
_SUMMARY_SPACING = 400  # offsets
_SUMMARY_TIMEOUT_MS = 9000

_log = logging.getLogger(__name__)


def partition_key(number: int) -> bytes:
    return _PARTITION_KEY + str(number).encode()


class Seed(Report):
    """The record that a warm start is under way, or done."""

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
    """A role must wait until the warm start is done."""

    def __init__(self, by: str) -> None:
        super().__init__(f"waiting for the warm start from {by}; if it has stopped, start it again")


class Pause(Versioned):
    """An operator's order to stop learning, or to go on."""

    paused: bool


class Rollback(Versioned):
    """An operator's order to return the weights to a kept version."""

    id: str
    version: int
    expires_ms: int  # nobody expects it after this, so a later trainer must not carry it out


class Promotion(Versioned):
    """An operator's order to give all users to an arm or, with none, to undo that."""

    id: str
    arm: str | None
    expires_ms: int  # as for a rollback


@dataclass
class Control:
    """The latest record of each key, as the topic is read."""

    trainer: TrainerReport | None = None
    partitions: dict[bytes, PartitionReport] = field(default_factory=dict)
    router: RouterReport | None = None
    paused: bool = False
    rollback: Rollback | None = None
    promotion: Promotion | None = None
    seed: Seed | None = None

    def note(self, topic: str, key: bytes | None, value: bytes | None) -> None:
        if key == TRAINER_KEY:
            self.trainer = TrainerReport.decode(value, topic)
        elif key == ROUTER_KEY:
            self.router = CONTROL.decode(value, RouterReport, topic)
        elif key == SEED_KEY:
            self.seed = CONTROL.decode(value, Seed, topic) if value else None
        elif key == PAUSE_KEY:
            self.paused = CONTROL.decode(value, Pause, topic).paused
        elif key == ROLLBACK_KEY:
            self.rollback = CONTROL.decode(value, Rollback, topic)
        elif key == PROMOTION_KEY:
            self.promotion = CONTROL.decode(value, Promotion, topic)
        elif key and key.startswith(_PARTITION_KEY):
            self.partitions[key] = CONTROL.decode(value, PartitionReport, topic)

    def progress(self) -> dict[tuple[str, int], int]:
        """For each (topic, partition) that is being read, the first record not yet dealt with."""
        found: dict[tuple[str, int], int] = {}
        if (router := self.router) and any(one.handover for one in self.partitions.values()):
            found |= _by_partition(router.offsets, router.topics)
        for key, report in self.partitions.items():
            left = report.handover.applied if report.handover and not self.router else {}
            found |= {(topic, _number(key)): at for topic, at in (left | report.offsets).items()}
            found |= _by_partition(report.copying.offsets, report.sources)
        return found


def _by_partition(
    offsets: dict[str, dict[int, int]], topics: list[str]
) -> dict[tuple[str, int], int]:
    return {(topic, n): at for topic in topics for n, at in offsets.get(topic, {}).items()}


def _number(key: bytes) -> int:
    return int(key.removeprefix(_PARTITION_KEY))


def read_control(settings: Settings) -> Control:
    return _control_of(settings, _read_latest(settings)[0])


def summarise(settings: Settings) -> None:
    """Write a summary, if many records have come since the last."""
    latest, unsummarised = _read_latest(settings)
    seed = _control_of(settings, latest).seed
    # A warm start may yet be withdrawn by a tombstone, which a summary could outlast.
    if unsummarised > _SUMMARY_SPACING and (seed is None or seed.done):
        with closing(Sender(settings, _SUMMARY_TIMEOUT_MS)) as sender:
            topic = Topics.under(settings.prefix).control
            sender.send(topic, SUMMARY_KEY.decode(), msgspec.msgpack.encode(latest))


async def keep_summarised(settings: Settings) -> None:
    """Until cancelled. Any process may do it, since every summary is true of its own offset."""
    while True:
        try:
            await asyncio.to_thread(summarise, settings)
        except FreshrankError as error:
            _log.warning("The control topic stays without a new summary for now: %s", error)
        await asyncio.sleep(_SUMMARY_INTERVAL_S)


def _read_latest(settings: Settings) -> tuple[Summary, int]:
    """The topic as it is now, and how many of its offsets no summary covers."""
    topic = Topics.under(settings.prefix).control
    with admin_client(settings) as admin:  # which names what is wrong with the address or prefix
        require_topic(settings, admin, topic)

    async def read() -> tuple[Summary, int]:
        async with TopicReader(settings, topic) as reader:
            latest = {r.key: r.value async for records in reader.catch_up() for r in records}
            end = reader.position(0)
        values = {k: value for k, value in latest.items() if k and value and k != SUMMARY_KEY}
        return Summary(CONTROL.version, end, values), end - reader.summarised_to

    try:
        return run_apart(read())
    except (KafkaError, TimeoutError) as trouble:
        raise_if_final(trouble)
        raise KafkaUnavailableError(f"cannot read {topic} from Kafka: {trouble!r}") from trouble


def _control_of(settings: Settings, summary: Summary) -> Control:
    topic, control = Topics.under(settings.prefix).control, Control()
    for key, value in summary.values.items():
        control.note(topic, key, value)
    return control
