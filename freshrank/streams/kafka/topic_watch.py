"""Notices that a topic has been deleted, re-created or grown while it is being read.

Consumers fetch by name, so they read a re-created topic on from the old one's offset without a
word. Whoever commits offsets therefore looks here first, after the fetches that it commits.
"""

import asyncio
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from kafka import KafkaAdminClient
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

    async def close(self) -> None:
        self._thread.submit(self._connection.close)
        self._thread.shutdown(wait=False)

    def _look(self) -> dict[str, Identity]:
        self._admin = self._admin or self._connection.enter_context(admin_client(self._settings))
        try:
            return identities(self._admin, self._names)
        except KafkaError as error:
            raise KafkaUnavailableError(f"Kafka did not describe the inputs: {error}") from error
