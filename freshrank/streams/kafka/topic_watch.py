"""Notices that a topic has been deleted, re-created or grown while it is being read.

Consumers fetch by name, so they read a re-created topic on from the old one's offset without a
word. Whoever commits offsets therefore looks here first, after the fetches that it commits.
"""

import asyncio
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from kafka import KafkaAdminClient, TopicPartition
from kafka.admin import OffsetSpec
from kafka.errors import KafkaError

from freshrank.config import Settings
from freshrank.streams.kafka.admin import Identity, admin_client, identities
from freshrank.streams.kafka.connection import KafkaUnavailableError


class TopicWatch:
    """The ids and partition counts of some topics, over one lasting connection."""

    def __init__(self, settings: Settings, names: Iterable[str]) -> None:
        self._settings = settings
        self._names = sorted(set(names))
        # A look runs on when its caller is cancelled, and one whose connection is closed under it
        # can wait for ever. So they share one thread.
        self._thread = ThreadPoolExecutor(1, "topic-watch")
        self._connection = ExitStack()
        self._admin: KafkaAdminClient | None = None

    async def look(self) -> dict[str, Identity]:
        """Those of the topics that exist now."""
        return await asyncio.wrap_future(self._thread.submit(self._look))

    async def ends(self, numbers: Collection[int]) -> dict[tuple[str, int], int]:
        """Where these partitions of those topics end now, with any open transaction's records."""
        return await asyncio.wrap_future(self._thread.submit(self._ends, numbers))

    async def close(self) -> None:
        self._thread.submit(self._connection.close)
        self._thread.shutdown(wait=False)

    def _look(self) -> dict[str, Identity]:
        self._admin = self._admin or self._connection.enter_context(admin_client(self._settings))
        try:
            return identities(self._admin, self._names)
        except KafkaError as error:
            raise KafkaUnavailableError(f"Kafka did not describe the inputs: {error}") from error

    def _ends(self, numbers: Collection[int]) -> dict[tuple[str, int], int]:
        wanted = {TopicPartition(t, n): OffsetSpec.LATEST for t in self._look() for n in numbers}
        try:
            found = self._admin.list_partition_offsets(wanted) if self._admin and wanted else {}
        except KafkaError as error:
            raise KafkaUnavailableError(f"Kafka did not list the offsets: {error}") from error
        return {(tp.topic, tp.partition): one.offset for tp, one in found.items()}
