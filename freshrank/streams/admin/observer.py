"""Follows the control topic, so that any process can speak for the whole deployment."""

import asyncio
import logging
import time
from contextlib import suppress

import msgspec

from freshrank.config import Settings
from freshrank.runtime.metrics import Metrics
from freshrank.runtime.overview import Letter, Overview
from freshrank.streams.admin.status import input_places, status_of
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S
from freshrank.streams.topics.control import Control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import now_ms

_INTERVAL_S = 1.0
_LETTERS, _LETTERS_INTERVAL_S, _LETTERS_WAIT_S = 5, 10.0, 5.0
_log = logging.getLogger(__name__)


class Observer:
    def __init__(self, settings: Settings, layout: Layout, metrics: Metrics) -> None:
        self.control = Control()
        self._settings = settings
        self._layout = layout
        self._metrics = metrics
        self._letters: list[Letter] = []

    async def run(self) -> None:
        """Until cancelled. While Kafka is away the last figures stand, and their age says so."""
        while True:
            try:
                async with TopicReader(self._settings, self._layout.topics.control) as follower:
                    await self._follow(follower)
            except Exception as trouble:  # watching must neither stop the roles nor end unseen
                _log.warning("Cannot read the deployment's status: %r", trouble)
                await asyncio.sleep(RETRY_S)

    async def _follow(self, follower: TopicReader) -> None:
        places: list[tuple[str, int]] = []
        followed, letters_seen, letters_after = None, 0, 0.0
        while True:
            async for records in follower.catch_up():
                for record in records:
                    self.control.note(record.topic, record.key, record.value)
            if followed != (reported := self.control.progress().keys()):  # as re-keying begins
                followed, topics = reported, self._layout.topics
                places = await asyncio.to_thread(input_places, self._settings, topics, self.control)
            overview = self._overview(await follower.offset_ranges(places))
            self._metrics.record(overview)
            if overview.dead_letters != letters_seen and time.monotonic() >= letters_after:
                with suppress(*KAFKA_TROUBLE):  # a login may be allowed only to write them
                    async with asyncio.timeout(_LETTERS_WAIT_S):
                        self._letters = await self._latest_letters()
                letters_seen = overview.dead_letters
                letters_after = time.monotonic() + _LETTERS_INTERVAL_S
            await asyncio.sleep(_INTERVAL_S)

    async def _latest_letters(self) -> list[Letter]:
        async with TopicReader(self._settings, self._layout.topics.dead_letters) as follower:
            await follower.skip_to_last(2 * _LETTERS)  # every other offset may be a commit marker
            records = [record async for records in follower.catch_up() for record in records]
        letters = []
        for record in sorted(records, key=lambda record: -record.timestamp)[:_LETTERS]:
            with suppress(msgspec.DecodeError):  # the topic may be shared with other programs
                letters.append(msgspec.json.decode(record.value or b"", type=Letter))
        return letters

    def _overview(self, ranges: dict[tuple[str, int], range]) -> Overview:
        control, trainer = self.control, self.control.trainer
        status = status_of(self._settings, control, self._layout.partitions, ranges)
        further = {
            "at_ms": now_ms(),
            "latest_dead_letters": msgspec.to_builtins(self._letters),
            "calibration": trainer.tally.calibration() if trainer else {},
            "uniform_users": sum(report.uniform_users for report in control.partitions.values()),
            "items": trainer.items if trainer else 0,
            "frequent_items": trainer.frequent_items if trainer else 0,
        }
        return msgspec.convert(msgspec.to_builtins(status) | further, Overview)
