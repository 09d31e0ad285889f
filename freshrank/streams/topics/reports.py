"""What the workers and the router say of themselves with each commit."""

import logging
import time

import msgspec

from freshrank.config import Settings
from freshrank.core.fit.findings import Fit
from freshrank.core.serving.served_clicks import ServedClicks
from freshrank.runtime.notice import Notice

_ALIVE_SESSIONS = 2
_MAX_NOTICES = 8
_log = logging.getLogger(__name__)


def now_ms() -> int:
    return time.time_ns() // 1_000_000


def announce(notices: list[Notice], text: str) -> None:
    """Log it, and keep it among the latest few."""
    _log.error("%s", text)
    notices[:] = [*notices, Notice(now_ms(), text)][-_MAX_NOTICES:]


class Report(msgspec.Struct):
    """A record on `control` that says when it was written."""

    format: int
    written_ms: int

    def is_recent(self, settings: Settings) -> bool:
        return now_ms() - self.written_ms < _ALIVE_SESSIONS * settings.session_timeout


class Handover(msgspec.Struct):
    """The offsets, by topic, at which a partition's worker left off for the router to go on."""

    applied: dict[str, int]
    checked: dict[str, int]  # bad records before this are dead letters already
    topic_ids: dict[str, str] = {}


class PartitionReport(Report):
    """A worker's report on one partition, which each of its commits writes."""

    offsets: dict[str, int]  # by topic, the first record that has not been applied
    users: int
    skipped: dict[str, int]
    dead_letters: int
    forgetting: int  # users whose erasure has been asked for and is not yet done
    uniform_users: int = 0
    handover: Handover | None = None  # from when it reads the router's topics
    address: str | None = None  # where its worker answers HTTP
    commits: int = 0  # to the changelog
    next_serial: int = 0  # this and the clock serve a worker whose changelog has been cut
    clock: int | None = None
    stalls: list[str] = []  # what holds it up now, each as a sentence
    notices: list[Notice] = []  # the latest few
    arm_faults: dict[str, str] = {}  # by arm, why its worker cannot serve it
    served: ServedClicks = ServedClicks()
    surfaces: list[str] = []  # the named ones on whose topics its users may have lists
    waiting_for_lists: int = 0  # users
    overdue_for_lists: int = 0  # those of them whose impressions were passed over
    fit: Fit = msgspec.field(default_factory=Fit)
    joined: int = 0  # feedback that found its impression
    unjoined: dict[str, int] = {}  # that skipped as `no_impression`, by its likely cause


class RouterReport(Report):
    """The repartitioner's report, which is also its state. Offsets are by topic and partition."""

    topics: list[str] = []
    offsets: dict[str, dict[int, int]] = {}  # the first record that has not been copied
    checked: dict[str, dict[int, int]] = {}  # as handed over
    clock: int = 0
    dead_letters: int = 0
    unmapped: int = 0  # records of a kind that no section takes
    expired: int = 0
    waiting_for: str = ""
    misfits: list[str] = []  # where the mapping and the records disagree, each as a sentence
    topic_ids: dict[str, str] = {}  # of the topics in which the offsets count
    stalls: list[str] = []  # what holds it up now, each as a sentence
    notices: list[Notice] = []  # the latest few
