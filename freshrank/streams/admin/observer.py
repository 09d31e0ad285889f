"""Follows the control topic, so that any process can speak for the whole deployment."""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from freshrank.config import Settings
from freshrank.core.fit.findings import gist
from freshrank.runtime.metrics import Metrics
from freshrank.runtime.status import Letter
from freshrank.streams.admin.status import input_partitions, status_of
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.layout import Layout

_INTERVAL_S = 1.0
_LETTERS, _LETTERS_INTERVAL_S, _LETTERS_WAIT_S = 5, 10.0, 5.0
_MENDED_AFTER_S = 60  # so that a share near its limit does not fill the log
_log = logging.getLogger(__name__)


class Observer:
    """Records the deployment's `Status` in this process's metrics, once a second."""

    def __init__(self, settings: Settings, layout: Layout, metrics: Metrics) -> None:
        self.control = Control()
        self._settings = settings
        self._layout = layout
        self._metrics = metrics
        self._letters: list[Letter] = []
        self._misfits: dict[str, tuple[str, float]] = {}  # by gist: as logged, and when last found

    async def run(self) -> None:
        """Until cancelled. While Kafka is away the last figures stand, and their age says so."""
        while True:
            try:
                async with TopicReader(self._settings, self._layout.topics.control) as reader:
                    await self._follow(reader)
            except Exception as trouble:  # watching must neither stop the roles nor end unseen
                _log.warning("Cannot read the deployment's status: %r", trouble)
                await asyncio.sleep(RETRY_S)

    async def _follow(self, reader: TopicReader) -> None:
        partitions: list[tuple[str, int]] = []
        followed, letters_seen, letters_after = None, 0, 0.0
        while True:
            async for records in reader.catch_up():
                for record in records:
                    self.control.note(record.topic, record.key, record.value)
            if followed != (reported := self.control.progress().keys()):  # as re-keying begins
                followed, topics = reported, self._layout.topics
                partitions = await asyncio.to_thread(
                    input_partitions, self._settings, topics, self.control
                )
            ranges = await reader.offset_ranges(partitions)
            status = status_of(self._settings, self.control, self._layout.partitions, ranges)
            self._metrics.record(msgspec.structs.replace(status, latest_dead_letters=self._letters))
            self._log_misfits(status.misfits)
            if status.dead_letters != letters_seen and time.monotonic() >= letters_after:
                with suppress(*KAFKA_TROUBLE):  # a login may be allowed only to write them
                    async with asyncio.timeout(_LETTERS_WAIT_S):
                        self._letters = await self._latest_letters()
                letters_seen = status.dead_letters
                letters_after = time.monotonic() + _LETTERS_INTERVAL_S
            await asyncio.sleep(_INTERVAL_S)

    def _log_misfits(self, misfits: list[str]) -> None:
        now = time.monotonic()
        for misfit in misfits:
            if not (known := self._misfits.get(key := gist(misfit))):
                _log.warning("%s", misfit)
            self._misfits[key] = known[0] if known else misfit, now
        for key, (misfit, found_at) in list(self._misfits.items()):
            if now - found_at > _MENDED_AFTER_S:
                _log.info("No longer so: %s", misfit)
                del self._misfits[key]

    async def _latest_letters(self) -> list[Letter]:
        async with TopicReader(self._settings, self._layout.topics.dead_letters) as reader:
            await reader.skip_to_last(2 * _LETTERS)  # every other offset may be a commit marker
            records = [record async for records in reader.catch_up() for record in records]
        letters = []
        for record in sorted(records, key=lambda record: -record.timestamp)[:_LETTERS]:
            with suppress(msgspec.DecodeError):  # the topic may be shared with other programs
                letters.append(msgspec.json.decode(record.value or b"", type=Letter))
        return letters
