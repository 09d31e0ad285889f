"""A real worker on the real broker, whose loop the test turns by hand. There is no trainer."""

import json
import time
from contextlib import AsyncExitStack, asynccontextmanager

from aiokafka import AIOKafkaConsumer, TopicPartition

from freshrank.client import Client
from freshrank.runtime.metrics import Metrics
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.fetching import TopicReader, consumer_options, fetch
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.worker.role import Worker
from tests.deployment import PATIENCE_S

PARTITIONS, TOP_K = 3, 8
ITEMS = [f"i{number}" for number in range(30)]
USERS = [f"u{number}" for number in range(24)]


class Rig:
    def __init__(self, settings, folder):
        self.settings, self.folder = settings, folder
        self.client, self.sender = Client(settings), Sender(settings)
        self.layout = ensure_topics(settings)
        self.topics = self.layout.topics
        self.records = []  # all of `scores`, as (partition, user, list or None)
        for item in ITEMS:
            self.client.item(item, {})

    def close(self):
        self.client.close()
        self.sender.close()

    def plant(self, user, items, version=0, as_of=None):
        """A list as any earlier process may have left it."""
        entries = [{"item": item, "score": 0.25, "p_click": 0.5, "p_dislike": 0} for item in items]
        as_of = as_of or int(1000 * time.time())
        planted = {"user": user, "items": entries, "model_version": version, "as_of": as_of}
        self.sender.send(self.topics.scores, user, json.dumps(planted).encode())
        return planted

    @property
    def lists(self):
        return {user: value for _, user, value in self.records}

    def items_of(self, user):
        return [entry["item"] for entry in (self.lists.get(user) or {}).get("items", [])]

    def holders(self, item):
        return {user for user in self.lists if item in self.items_of(user)}

    @asynccontextmanager
    async def working(self, tasks=range(PARTITIONS), also=()):
        """A new worker with an empty disk, which ends as if it were killed.

        `others` gets the latest value of each (topic, key) in the topics `also`.
        """
        self.flush()
        folder = self.folder / str(time.time_ns())
        self.worker = Worker(self.settings, self.layout, folder, Metrics(folder))
        self.records, self._scores = [], TopicReader(self.settings, self.topics.scores)
        self.others, readers = {}, [TopicReader(self.settings, topic) for topic in also]
        self._other_readers = readers
        self._inputs = AIOKafkaConsumer(**consumer_options(self.settings))
        async with self._inputs, self._scores, AsyncExitStack() as stack:
            for reader in readers:
                await stack.enter_async_context(reader)
            partitions = [(topic, n) for topic in self.worker.topics for n in range(PARTITIONS)]
            self._inputs.assign([TopicPartition(*one) for one in partitions])
            try:
                await self.worker.start()
                await self.worker.assign(set(tasks))
                async for records in self._scores.catch_up():
                    self._note(records)
                yield
            finally:
                await self.worker.close(drain=False)

    def flush(self):
        self.client.flush()
        self.sender.flush()

    async def until(self, condition):
        self.flush()
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert time.monotonic() < deadline, self.lists
            slices = await fetch(self._inputs, self.worker.wanted(), 0.01)
            await self.worker.handle(Bundle(slices, time.monotonic()))
            self._note(await self._scores.poll(0.01))
            for reader in self._other_readers:
                for one in await reader.poll(0.01):
                    self.others[one.topic, one.key.decode()] = one.value and json.loads(one.value)

    async def store_users(self, users):
        """Each has an impression in the state, and waits for no list."""
        for user in users:
            self.client.impression(user, ["seen"])
        async with self.working():
            await self.until(lambda: len(self.lists) == len(users))
            await self.until_stored()

    async def until_stored(self):
        """Until all that was sent has been committed, and the scores topic has been read."""
        self.flush()
        partitions = [(topic, n) for topic in self.worker.topics for n in range(PARTITIONS)]
        ends = await self._scores.offset_ranges(partitions)
        tasks = self.worker._tasks

        def is_stored():
            reports = {n: task._report(task.inputs._committed) for n, task in tasks.items()}
            return len(tasks) == PARTITIONS and all(
                reports[n].offsets[topic] >= held.stop for (topic, n), held in ends.items()
            )

        await self.until(is_stored)
        await self.worker._owned.commit_all()

    def _note(self, records):
        for record in records:
            if record.value is None or record.value.startswith(b"{"):
                value = record.value and json.loads(record.value)
                self.records.append((record.partition, record.key.decode(), value))
