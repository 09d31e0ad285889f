"""Follows how far every partition has copied, which its reports on `control` say."""

import asyncio
import logging
import time
from collections.abc import Mapping
from typing import NamedTuple

from freshrank.config import Settings
from freshrank.schema.events import BEGINNING, NEVER
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.topic_watch import TopicWatch
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S, raise_if_final
from freshrank.streams.topics.control import Control, partition_key
from freshrank.streams.topics.layout import Layout
from freshrank.streams.topics.reports import Frontier, is_recent

_INTERVAL_S = 0.2
_WANTED_S = 5  # for which a partition is sent promises after asking
_log = logging.getLogger(__name__)


class Promise(NamedTuple):
    """What all partitions together had reported, when the copies ended at these offsets."""

    limit: int  # the inputs that were behind had been copied up to this event time
    ended_ms: int  # and the others had nothing more at this wall time
    ends: Mapping[tuple[str, int], int]


class Frontiers:
    """A worker's view of all the partitions' frontiers. Only `follow` keeps it up to date."""

    def __init__(self, settings: Settings, layout: Layout) -> None:
        self._settings, self._layout = settings, layout
        self._reported: list[Frontier | None] = [None] * layout.partitions
        self._all: Frontier | None = None
        self._promise: Promise | None = None
        self._asked_at: dict[int, float] = {}

    @property
    def pace(self) -> int:
        """The event time of the slowest, copier or owner. One that is silent could be anywhere."""
        if not (known := self._all) or not is_recent(known.ended_ms, self._settings):
            return BEGINNING
        return min((t for t in (known.through, known.waits_at) if t is not None), default=NEVER)

    @property
    def are_awaited(self) -> bool:
        """Whether some partition's events wait for the next reports."""
        return any(one and one.waits_at is not None for one in self._reported)

    def silent(self) -> list[int]:
        """The partitions that have reported a frontier, but not lately."""
        reported = enumerate(self._reported)
        return [n for n, one in reported if one and not is_recent(one.ended_ms, self._settings)]

    def promise_for(self, number: int) -> Promise | None:
        """The latest. They take a request to Kafka, so they come only while one is asked for."""
        self._asked_at[number] = time.monotonic()
        return self._promise

    def note(self, reported: list[Frontier | None]) -> None:
        known = [one for one in reported if one]
        self._reported = reported
        self._all = Frontier.of_all(known) if len(known) == len(reported) else None

    def note_ends(self, ends: Mapping[tuple[str, int], int]) -> None:
        """Found after the last `note`, so that they lie beyond all that those reports cover."""
        if known := self._all:
            limit = NEVER if known.through is None else known.through
            self._promise = Promise(limit, known.ended_ms, ends)

    async def follow(self) -> None:
        """Until cancelled."""
        topics = self._layout.topics
        while True:
            watch = TopicWatch(self._settings, topics.rekeyed().keyed_inputs)
            try:
                async with TopicReader(self._settings, topics.control) as reader:
                    await self._follow(reader, watch)
            except KAFKA_TROUBLE as trouble:
                raise_if_final(trouble)
                _log.warning("Cannot read how far re-keying has come: %r", trouble)
                await asyncio.sleep(RETRY_S)
            finally:
                await watch.close()

    async def _follow(self, reader: TopicReader, watch: TopicWatch) -> None:
        keys = list(map(partition_key, range(self._layout.partitions)))
        control, promised = Control(), None
        while True:
            latest = {record.key: record for record in await reader.poll()}
            for key in latest.keys() & keys:
                control.note(latest[key].topic, key, latest[key].value)
            self.note([one.frontier if (one := control.partitions.get(k)) else None for k in keys])
            since = time.monotonic() - _WANTED_S
            numbers = {number for number, at in list(self._asked_at.items()) if at > since}
            if numbers and self._all and (self._all, numbers) != promised:
                self.note_ends(await watch.ends(numbers))
                promised = self._all, numbers
            await asyncio.sleep(_INTERVAL_S)
