"""The trainer's role: of all the processes that offer it, one leads and the others stand by."""

import asyncio
import logging
import time
from pathlib import Path

from aiokafka import TopicPartition

from freshrank.config import Settings
from freshrank.core.bundle import check_shape, shape_of
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, RETRY_S, raise_if_final
from freshrank.streams.topics.control import read_control
from freshrank.streams.topics.layout import Layout
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.trainer.session import TrainerSession
from freshrank.streams.trainer.uploading import Pace

_log = logging.getLogger(__name__)


class TrainerRole:
    exclusive = True

    def __init__(self, settings: Settings, layout: Layout, folder: Path) -> None:
        self.group = layout.topics.trainers
        self.topics: tuple[str, ...] = (layout.topics.examples,)
        self._settings = settings
        self._layout = layout
        self._shelf = CheckpointStore(settings, folder, layout.deployment)
        self._pace = Pace()
        self._term: TrainerSession | None = None
        self._begin_after = 0.0
        self._is_ready = False

    def unready(self) -> str | None:
        """A standby is ready: it has nothing to load until it is chosen."""
        return None if self._is_ready else "the trainer is joining its group or loading its model"

    async def start(self) -> None:
        """Nothing is loaded until this process is chosen to lead, but its settings must fit."""
        if report := (await asyncio.to_thread(read_control, self._settings)).trainer:
            source = f"the model on {self._layout.topics.models}"
            check_shape(shape_of(self._settings), report.shape, source)

    def wanted(self) -> dict[TopicPartition, int]:
        return self._term.wanted() if self._term else {}

    def patience_s(self) -> float:
        return 0 if self._term and self._term.is_busy else 0.1

    async def assign(self, partitions: set[int]) -> None:
        if not partitions:
            await self._end_term()
            self._is_ready = True
            _log.info("Another process is the trainer; standing by.")

    async def handle(self, bundle: Bundle) -> None:
        try:
            if bundle.error:
                raise bundle.error
            if self._term:
                await self._term.handle(bundle)
            elif time.monotonic() >= self._begin_after:
                self._is_ready = False
                self._term = TrainerSession(self._settings, self._layout, self._shelf, self._pace)
                await self._term.begin()
                self._is_ready = True
        except KAFKA_TROUBLE as trouble:
            await self._end_term()
            raise_if_final(trouble)
            _log.warning("Reloading the last checkpoint after trouble with Kafka: %r", trouble)
            self._begin_after = time.monotonic() + RETRY_S
        except BaseException:
            await self._end_term()  # its state may be half updated, and must not be saved
            raise

    async def close(self, *, drain: bool) -> None:
        try:
            if self._term and drain:
                await self._term.save()
        except KAFKA_TROUBLE as trouble:
            _log.warning("The next trainer will begin at the checkpoint before: %r", trouble)
        finally:
            await self._end_term()

    async def _end_term(self) -> None:
        term, self._term, self._is_ready = self._term, None, False
        if term:
            await term.close()
