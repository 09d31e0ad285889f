"""Follows the split of the users into arms, for a program that asks about it on every page view."""

import asyncio
import logging
from threading import Event, Lock, Thread

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.schema.assignment import Assignment
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.control import TRAINER_KEY, read_control
from freshrank.streams.topics.trainer_report import TrainerReport

NO_TRAINER_YET = "no trainer has reported yet, and it is the trainer that gives users their arms"
_POLL_S, _RETRY_S = 0.2, 2.0
_log = logging.getLogger(__name__)


class AssignmentWatch:
    """The assignment in the trainer's latest report. A thread keeps it fresh from the first use.

    While Kafka is away the last one stands, as it does in the workers.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._assignment: Assignment | None = None
        self._thread: Thread | None = None
        self._lock, self._closed = Lock(), Event()

    def get(self) -> Assignment:
        with self._lock:
            if self._closed.is_set():
                raise FreshrankError("this client is closed; make another")
            if not (self._thread and self._thread.is_alive()):  # a fork leaves the thread behind
                report = read_control(self._settings).trainer
                self._assignment = report.assignment if report else None
                self._thread = Thread(target=self._run, name="freshrank-arms", daemon=True)
                self._thread.start()
        if self._assignment is None:
            raise FreshrankError(NO_TRAINER_YET)
        return self._assignment

    def close(self) -> None:
        with self._lock:
            self._closed.set()
        if self._thread:
            self._thread.join(_RETRY_S)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                asyncio.run(self._follow())
            except Exception as trouble:
                _log.warning("Users keep their last known arms, after trouble: %r", trouble)
                self._closed.wait(_RETRY_S)

    async def _follow(self) -> None:
        topic = Topics.under(self._settings.prefix).control
        async with TopicReader(self._settings, topic) as reader:
            # Only the last report counts: an earlier one would move users back for a moment.
            records = [record async for some in reader.catch_up() for record in some]
            while not self._closed.is_set():
                if reports := [record for record in records if record.key == TRAINER_KEY]:
                    self._assignment = TrainerReport.decode(reports[-1].value, topic).assignment
                records = await reader.poll(_POLL_S)
