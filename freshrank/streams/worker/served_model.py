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
from freshrank.streams.kafka.waiting import cancel
from freshrank.streams.topics.replica import Replica, Update, read_items
from freshrank.streams.worker.rereading import ItemRereader

_BRIEF_BYTES = 8 << 20  # of a version that loads in milliseconds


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
        self._decoding: asyncio.Task[list[Update]] | None = None
        self._rereader = ItemRereader(settings, topics.items, self.catalogue, executor)
        metrics.served_version.set_function(lambda: self.replica.bundle.version)

    @property
    def can_rank(self) -> bool:
        return self._knows_items and self.replica.has_ranker

    @property
    def expects_versions(self) -> bool:
        return self._decoding is not None

    @property
    def has_versions(self) -> bool:
        """Whether any are decoded, and wait to be loaded."""
        return self._decoding is not None and self._decoding.done()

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
        await cancel(self._decoding)
        await self._items.stop()
        await self._models.stop()

    async def read_items(self) -> None:
        """What a poll returns is applied before the next can fail, or it would be lost."""
        executor = self._executor
        if items := await self._items.poll():  # the trainer writes their dead letters
            await executor.take_for(len(items), lambda: read_items(self.catalogue, items))
        if items or not self._knows_items:
            take = partial(executor.take_for, len(items)) if self._knows_items else executor.take
            self._knows_items = await take(lambda: self.arms.knows_items)

    async def read_models(self) -> None:
        """Begin to decode any versions that have come, beside the worker's loop."""
        await self._rereader.follow(self.replica.bundle.settings.declared)
        if not self._decoding and (records := await self._models.poll()):
            self._decoding = asyncio.create_task(asyncio.to_thread(self.replica.decode, records))

    async def load_versions(self) -> None:
        """Those that it `has_versions` of. The sources of candidates follow only the last."""
        assert self._decoding
        executor, decoding, self._decoding = self._executor, self._decoding, None
        if not (updates := decoding.result()):
            return
        for update in updates:
            size = sum(rows.nbytes for rows in update.version.rows.values())
            is_brief = size < _BRIEF_BYTES and not update.version.whole
            await (executor.take_briefly if is_brief else executor.take)(
                partial(self._load, update)
            )
            closed_ms = update.version.closed_ms
            self._metrics.window_to_weights.stop([closed_ms] if closed_ms else [])
        await self._rereader.follow(self.replica.bundle.settings.declared)
        await executor.take(self.arms.catch_up)
        self._knows_items = await executor.take_briefly(lambda: self.arms.knows_items)

    def _load(self, update: Update) -> None:
        before = self.replica.bundle
        self.replica.load(update)
        if self.replica.bundle is not before:
            self.arms = Arms(self.replica.bundle, self.catalogue)
        self.arms.follow()
