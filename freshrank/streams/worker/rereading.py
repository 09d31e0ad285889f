"""Reads the items again when the published model declares other attributes than the last one."""

from functools import partial

from freshrank.config import Settings
from freshrank.runtime.executor import SerialExecutor
from freshrank.schema.declared import Declared
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.topics.replica import read_items


class ItemRereader:
    """Keeps a catalogue's text and vectors as the trainer reads them, whatever is set locally."""

    def __init__(
        self, settings: Settings, topic: str, catalogue: Catalogue, executor: SerialExecutor
    ) -> None:
        self._reader = partial(TopicReader, settings, topic)
        self._catalogue, self._executor = catalogue, executor
        self._read_as = catalogue.declared

    async def follow(self, declared: Declared) -> None:
        """Only each key's last record is applied, so no removed item comes back meanwhile."""
        if declared == self._read_as == self._catalogue.declared:
            return
        last: dict[tuple[int, bytes | None], int] = {}
        async with self._reader() as topic:
            async for records in topic.catch_up():
                last |= {(one.partition, one.key): one.offset for one in records if one.key}
        self._catalogue.declared = declared
        async with self._reader() as topic:
            async for records in topic.catch_up():
                own = [
                    one for one in records if one.offset >= last.get((one.partition, one.key), 0)
                ]
                await self._executor.take_for(len(own), partial(read_items, self._catalogue, own))
        self._read_as = declared
