import asyncio

from freshrank.core.training.progress import Cursor
from freshrank.core.training.trainer import Trainer
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.topics.layout import ensure_topics
from freshrank.streams.topics.replica import Replica
from freshrank.streams.topics.trainer_report import ReadPosition
from freshrank.streams.trainer.checkpoint_store import CheckpointStore
from freshrank.streams.trainer.publisher import Publisher
from freshrank.streams.trainer.uploading import Pace
from tests.driver import small_settings


def test_a_snapshot_that_shortens_the_topic_is_loaded_only_by_newcomers(broker, prefix, tmp_path):
    settings = small_settings(
        kafka=broker.address, prefix=prefix, partitions=1, model="ftrl", learned_retrieval=False
    )
    layout = ensure_topics(settings)
    running, newcomer = (Replica(settings) for _ in range(2))

    async def loads(replica, start=0):
        async with TopicReader(settings, layout.topics.models) as models:
            records = [one async for some in models.catch_up() for one in some]
        versions = [u.version for u in replica.decode(r for r in records if r.offset >= start)]
        return [(version.number, version.whole) for version in versions], records[-1].offset + 1

    async def publish_twice():
        store, trainer = CheckpointStore(settings, tmp_path, "id"), Trainer(settings, Catalogue(10))
        publisher = Publisher(settings, layout, store, trainer, Pace())
        await publisher.fence()
        await publisher.publish(ReadPosition.at([Cursor()]), [], save=False)
        first, offset = await loads(running)
        publisher._bytes_until_snapshot = 0
        await publisher.publish(ReadPosition.at([Cursor()]), [], save=False)
        await publisher.close()
        return first + (await loads(running, offset))[0]

    assert asyncio.run(publish_twice()) == [(1, True), (2, False)]
    assert asyncio.run(loads(newcomer))[0] == [(2, True)]
