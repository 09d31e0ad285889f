"""What a worker ranks with: its copies of the catalogue and the model, kept up to date."""

import asyncio
from functools import partial

from freshrank.config import Settings
from freshrank.core.serving.arms import Arms
from freshrank.runtime.executor import SerialExecutor
from freshrank.runtime.metrics import Metrics
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.replica import Replica, Update, read_items
from freshrank.streams.worker.rereading import ItemRereader


class ServedModel:
    """Follows `items` and `models`. Requests read its copies, so they change only in `executor`."""

    def __init__(
        self, settings: Settings, topics: Topics, executor: SerialExecutor, metrics: Metrics
    ) -> None:
        self.catalogue = Catalogue(settings.max_catalogue, settings.declared)
        self.replica = Replica(settings)
        self.arms = Arms(self.replica.bundle, self.catalogue)  # replaced when the bundle is
        self._executor, self._metrics = executor, metrics
        self._knows_items = False
        self._items = TopicReader(settings, topics.items)
        self._models = TopicReader(settings, topics.models)
        self._rereader = ItemRereader(settings, topics.items, self.catalogue, executor)
        metrics.served_version.set_function(lambda: self.replica.bundle.version)

    @property
    def can_rank(self) -> bool:
        return self._knows_items and self.replica.has_ranker

    async def start(self) -> None:
        await self._items.start()
        await self._models.start()
        async for records in self._items.catch_up():
            read_items(self.catalogue, records)
        async for records in self._models.catch_up():
            for update in await asyncio.to_thread(self.replica.decode, records):
                self._load(update)
        await self._rereader.follow(self.replica.bundle.settings.declared)

    async def stop(self) -> None:
        await self._items.stop()
        await self._models.stop()

    async def read_items(self) -> None:
        """What a poll returns is applied before the next can fail, or it would be lost."""
        executor = self._executor
        if items := await self._items.poll():  # the trainer writes their dead letters
            await executor.take_for(len(items), lambda: read_items(self.catalogue, items))
        if items or not self._knows_items:
            self._knows_items = await executor.take(lambda: self.arms.knows_items)

    async def read_models(self) -> bool:
        """Return whether a version was loaded."""
        executor = self._executor
        models = await self._models.poll()
        updates = await asyncio.to_thread(self.replica.decode, models) if models else []
        for update in updates:
            await executor.take(partial(self._load, update))
            closed_ms = update.version.closed_ms
            self._metrics.window_to_weights.stop([closed_ms] if closed_ms else [])
        await self._rereader.follow(self.replica.bundle.settings.declared)
        if updates:
            await executor.take(self.arms.catch_up)
            self._knows_items = await executor.take_briefly(lambda: self.arms.knows_items)
        return bool(updates)

    def _load(self, update: Update) -> None:
        before = self.replica.bundle
        self.replica.load(update)
        if self.replica.bundle is not before:
            self.arms = Arms(self.replica.bundle, self.catalogue)
        self.arms.follow()
