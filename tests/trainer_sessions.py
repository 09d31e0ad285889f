"""The trainer's role in this process, on the real broker, fed by the real join without workers."""

import asyncio
import shutil
import time
from contextlib import AsyncExitStack, suppress

import numpy as np
from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from freshrank.core.joining.merge import in_order
from freshrank.core.joining.partition import Partition
from freshrank.core.training.progress import Learned
from freshrank.embedded.inbox import as_events
from freshrank.kernels import tables
from freshrank.messages import Feedback, Impression
from freshrank.schema.events import CLICK, DISLIKE, IMPRESSION, NEVER
from freshrank.state.store import Store
from freshrank.streams.admin.seeding import read_settled
from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.fetching import TopicReader, consumer_options, fetch
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from freshrank.streams.topics import wire
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.replica import Replica
from freshrank.streams.trainer.role import TrainerRole
from tests.deployment import PATIENCE_S
from tests.driver import small_settings
from tests.foreign import delete
from tests.simulated_log import START_MS, simulated_log, totals

PARTITIONS = 2
WINDOW_S = 20
LOG = simulated_log(1500)  # of about 300 s
END_S = 330
ALL = Learned(*totals(LOG))
_FEEDBACK_DELAY_MS = 700
_COMMIT_S = 10
_QUICK = {
    "model": "ftrl",
    "learned_retrieval": False,
    "window": f"{WINDOW_S}s",
    "settle": "50ms",
    "flush_interval": "50ms",
    "publish_interval": "50ms",
    "checkpoint_interval": "1h",
    "session_timeout": "2s",
}


class TrainerSessions(AsyncExitStack):
    """Times are in seconds from the start of the simulated log."""

    def __init__(self, address, prefix, folder, **flags):
        super().__init__()
        self._flags = (
            {"kafka": address, "prefix": prefix, "partitions": PARTITIONS} | _QUICK | flags
        )
        self.settings = small_settings(**self._flags)
        self.layout = ensure_topics(self.settings)
        self.topics = self.layout.topics
        self.disk = folder / "trainer"
        self.role = self._consumer = None
        self._stores = [Store(folder / f"partition-{n}") for n in range(PARTITIONS)]
        self._partitions = [
            Partition(store, self.settings, n, PARTITIONS) for n, store in enumerate(self._stores)
        ]
        self._fed_s = [-1] * PARTITIONS
        for store in self._stores:
            self.callback(store.close)
        self.push_async_callback(self.stop)

    async def feed(self, through_s=None, partitions=range(PARTITIONS), *, idle=True):
        """Write the examples up to that time or, with none, all and with every window closed."""
        last_s = END_S if through_s is None else through_s
        records = []
        for number in partitions:
            while (start_s := self._fed_s[number]) < last_s:
                stop_s = self._fed_s[number] = min(start_s + _COMMIT_S, last_s)
                is_last, clock = stop_s == last_s, START_MS + 1000 * stop_s
                events = _events(number, START_MS + 1000 * start_s, clock)
                quiet_ms = NEVER if is_last and through_s is None else 0
                examples = self._partitions[number].apply(events, clock, quiet_ms)
                messages = wire.encode_examples(wire.Announced(examples, clock, idle and is_last))
                records += (Outgoing(self.topics.examples, None, one, number) for one in messages)
        await self.write(records)

    async def write(self, records):
        writer = TransactionalProducer(
            self.settings, self.topics.name("test"), self.topics.workers, 30
        )
        try:
            await writer.fence()
            await writer.commit(records, {})
        finally:
            await writer.close()

    async def start(self):
        self.role = TrainerRole(self.settings, self.layout, self.disk)
        self._consumer = AIOKafkaConsumer(
            **consumer_options(self.settings), auto_offset_reset="none"
        )
        await self._consumer.start()
        self._consumer.assign([TopicPartition(self.topics.examples, n) for n in range(PARTITIONS)])
        await self.role.start()
        await self.until(lambda _: not self.role.unready())
        return await self.report()

    async def stop(self, *, drain=False):
        """Without `drain`, as after kill -9."""
        if self.role:
            await self.role.close(drain=drain)
            with suppress(asyncio.CancelledError):
                await self._consumer.stop()
        self.role = None

    async def restart(self, *, drain=False, wipe=False, **changed):
        """With the first settings, apart from those that are `changed`."""
        await self.stop(drain=drain)
        self.settings = small_settings(**self._flags | changed)
        if wipe:
            shutil.rmtree(self.disk)
        return await self.start()

    async def until(self, condition):
        """Run the trainer until its committed report meets the condition, and return that."""
        deadline = time.monotonic() + PATIENCE_S
        while True:
            for _ in range(4):
                try:
                    slices = await fetch(self._consumer, self.role.wanted(), 0.03)
                    bundle = Bundle(slices, time.monotonic())
                except KafkaError as error:
                    bundle = Bundle({}, time.monotonic(), error)
                await self.role.handle(bundle)
            if (report := await self.report()) and condition(report):
                return report
            assert time.monotonic() < deadline, report

    async def learn(self, through_s=None):
        """Feed the trainer, and wait for its report of having taken it all."""
        await self.feed(through_s)
        if through_s is None:
            return await self.until(
                lambda r: r.tally.learned.impressions and not r.open_impressions
            )
        shown = self.shown()
        return await self.until(lambda r: r.tally.learned.impressions + r.open_impressions >= shown)

    @property
    def fed_s(self):
        return max(self._fed_s)

    def shown(self):
        """How many impressions have been fed."""
        return sum(
            ts <= START_MS + 1000 * self._fed_s[partition_of(user, PARTITIONS)]
            for user, ts in LOG.select("user", "ts").iter_rows()
        )

    async def report(self):
        return (await read_settled(self.settings)).trainer

    async def served(self):
        """The bytes of the model that a new worker would load."""
        replica = await self.replica()
        rows = tables.snapshot(replica.bundle.served_tables())
        return {name: column.tobytes() for name, column in rows.items()}

    async def replica(self):
        replica = Replica(self.settings)
        async with TopicReader(self.settings, self.topics.models) as models:
            async for records in models.catch_up():
                replica.read(records)
        return replica

    async def on_models(self):
        async with TopicReader(self.settings, self.topics.models) as models:
            return [one async for some in models.catch_up() for one in some]

    def held(self, topic=None, partitions=PARTITIONS):
        wanted = [(topic or self.topics.examples, number) for number in range(partitions)]
        ranges = offset_ranges(self.settings, wanted)
        return [ranges[one] for one in wanted]

    def recreate(self, topic):
        delete(self.settings, topic)
        ensure_topics(self.settings)


def _events(partition, after_ms, through_ms):
    sources = {IMPRESSION: [], CLICK: [], DISLIKE: []}
    for row, (user, item, ts, click, dislike, _) in enumerate(LOG.iter_rows()):
        if partition_of(user, PARTITIONS) == partition:
            sources[IMPRESSION].append(Impression(user, [item], ts=ts, id=row))
            for kind in np.compress([click, dislike], [CLICK, DISLIKE]):
                sources[kind].append(Feedback(user, item, ts + _FEEDBACK_DELAY_MS, impression=row))
    parts = [
        as_events(kind, (one for one in all_of_them if after_ms < one.ts <= through_ms))
        for kind, all_of_them in sources.items()
    ]
    for part in parts:
        part.rows["at"] = part.rows["ts"]
    return in_order(parts)
