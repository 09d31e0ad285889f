"""What the workers say of themselves with each commit."""

import logging
import time
from collections.abc import Collection
from typing import Self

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


def is_recent(at_ms: int, settings: Settings) -> bool:
    """Whether a process that was alive then may be taken to be so still."""
    return now_ms() - at_ms < _ALIVE_SESSIONS * settings.session_timeout


class Report(msgspec.Struct):
    """A record on `control` that says when it was written."""

    format: int
    written_ms: int

    def is_recent(self, settings: Settings) -> bool:
        return is_recent(self.written_ms, settings)


class Frontier(msgspec.Struct, frozen=True):
    """How far a partition has copied its inputs, in the commit that reports this."""

    through: int | None  # the event time that all those which are behind have reached, if any are
    ended_ms: int  # the wall time at which the others had nothing more
    waits_at: int | None = None  # its clock, while it holds events back for the others' copies

    @classmethod
    def of_all(cls, parts: Collection[Self]) -> Self:
        return cls(
            min((one.through for one in parts if one.through is not None), default=None),
            min(one.ended_ms for one in parts),
            min((one.waits_at for one in parts if one.waits_at is not None), default=None),
        )


class Copying(msgspec.Struct):
    """A partition's part in re-keying, as it is committed with its state."""

    offsets: dict[str, dict[int, int]] = {}  # in its share of the sources, the first not copied
    checked: dict[str, int] = {}  # how far it had read those directly, in its own partition
    done: dict[int, list[int]] = {}  # by input, starts and stops of copies applied out of turn
    last_due_ms: int | None = None  # the latest event time of a stray or a copy
    mapped: int = 0  # copies made from mapped topics
    misplaced: int = 0  # and from native ones
    misplaced_ms: int = 0  # when the last stray was found
    unmapped: int = 0  # records of a kind that no section takes

    def note_time(self, due_ms: int) -> None:
        self.last_due_ms = max(due_ms, self.last_due_ms or 0)


class Handover(msgspec.Struct):
    """In format 1, the offsets by topic at which a partition left its inputs to the router."""

    applied: dict[str, int]
    checked: dict[str, int]  # bad records before this are dead letters already


class PartitionReport(Report):
    """A worker's report on one partition, which each of its commits writes."""

    offsets: dict[str, int]  # by topic, the first record that has not been applied
    users: int
    skipped: dict[str, int]
    dead_letters: int
    forgetting: int  # users whose erasure has been asked for and is not yet done
    uniform_users: int = 0
    handover: Handover | None = None  # its offsets then count in the router's copies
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
    checked: dict[str, int] = {}  # by topic, the first record that has not been read
    sources: list[str] = []  # the topics of which it copies a share
    copying: Copying = msgspec.field(default_factory=Copying)
    frontier: Frontier | None = None  # if the deployment has the topics for copies
    waiting_for: str = ""  # the schema registry's trouble
    misfits: list[str] = []  # where the mapping and the records disagree, each as a sentence


class RouterReport(Report):
    """The last report of format 1's router. Its counts stay part of the deployment's."""

    topics: list[str] = []
    offsets: dict[str, dict[int, int]] = {}  # the first record that it had not copied
    dead_letters: int = 0
    unmapped: int = 0
    expired: int = 0
