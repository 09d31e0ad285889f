"""The leading trainer's side of `trainers`: it invites standbys, and keeps in touch with them."""

import asyncio
import logging
import threading
import time

from freshrank.config import Settings
from freshrank.core.sharing.group import Meeting, TrainerLostError
from freshrank.core.sharing.leader import Leader
from freshrank.streams.topics.trainer_report import TrainerReport

_SILENT_SESSIONS = 3  # after which another trainer counts as lost, or as missing
_ROLL_CALL_S = 0.5
_LONGEST_PAUSE = 16  # times the timeout, between two meetings that fail
_log = logging.getLogger(__name__)


def timeout_s(settings: Settings) -> float:
    return _SILENT_SESSIONS * settings.session_timeout.seconds


class Followers:
    """The leader learns alone until all are there. With `trainers = 1` this does nothing."""

    def __init__(self, settings: Settings, leader: Leader, partitions: int) -> None:
        self._partitions = partitions
        self._settings = settings
        self._leader = leader
        self._meeting: Meeting | None = None
        self._alone_since = self._invite_at = 0.0
        self._pause_s = 0.0  # after the next meeting, if it fails
        self._stop = threading.Event()
        self._loss: TrainerLostError | None = None

    @property
    def stalls(self) -> list[str]:
        since = self._alone_since
        if not since or time.monotonic() - since < timeout_s(self._settings):
            return []
        return [
            f"One trainer does all the work until {self._settings.trainers} are running with the "
            "same release and model settings, and reach each other at their trainer_host."
        ]

    def describe(self, report: TrainerReport) -> None:
        """Standbys find the invitation in the report."""
        report.invitation = self._meeting.invitation if self._meeting else None
        report.trainers = self._leader.trainers

    async def have_come(self) -> bool:
        """Whether it is time to `begin`. It raises `TrainerLostError` if one has gone."""
        if self._loss:
            raise self._loss
        settings = self._settings
        if self._leader.trainers == settings.trainers:
            return False
        self._alone_since = self._alone_since or time.monotonic()
        if time.monotonic() < self._invite_at:
            return False
        if self._meeting is None:
            place = settings.trainer_host, settings.trainers, timeout_s(settings)
            self._meeting = await asyncio.to_thread(Meeting, self._leader.terms(), *place)
        return self._meeting.is_full

    async def begin(self) -> None:
        """A meeting that fails can stop learning for a whole timeout. One trainer that the others
        cannot reach would make each fail, so they grow rare."""
        assert self._meeting
        meeting, self._meeting = self._meeting, None
        try:
            await asyncio.to_thread(lambda: self._leader.lead(meeting.begin(), self._partitions))
        except TrainerLostError as loss:
            _log.warning("A trainer went before it could share the work: %s.", loss)
            self._invite_at, timeout = time.monotonic() + self._pause_s, timeout_s(self._settings)
            self._pause_s = min(2 * max(self._pause_s, timeout), _LONGEST_PAUSE * timeout)
            return
        self._alone_since, self._pause_s, self._stop = 0, 0, threading.Event()
        threading.Thread(target=self._call_roll, args=(self._stop,), daemon=True).start()
        _log.info("%d trainers share the work.", self._leader.trainers)

    async def dismiss(self) -> None:
        """Before the leader changes its tables by itself. They will be invited again."""
        self._stop.set()
        if self._leader.trainers > 1:
            await asyncio.to_thread(self._leader.dismiss)

    async def close(self) -> None:
        self._stop.set()
        self._meeting = None
        if self._leader.trainers > 1:
            await asyncio.to_thread(self._leader.hang_up)

    def _call_roll(self, stop: threading.Event) -> None:
        """On a thread, since publishing can keep the session busy for longer than they wait."""
        try:
            while not stop.wait(_ROLL_CALL_S):
                self._leader.call_roll()
        except TrainerLostError as loss:
            self._loss = loss
