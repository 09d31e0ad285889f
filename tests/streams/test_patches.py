import asyncio
import gzip
from contextlib import closing

import pytest
from aiokafka import codec
from kafka import KafkaProducer

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import Broker, free_port
from freshrank.streams.kafka.admin import partition_counts
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from tests.topics import (
    EAGER_CLEANER,
    batches_on_disk,
    configure,
    create,
    delete,
    eventually,
    produce,
)


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix)


async def all_values(follower):
    return [record.value async for records in follower.catch_up() for record in records]


async def followed(settings, topic):
    async with TopicReader(settings, topic) as follower:
        return await all_values(follower)


async def committed(settings, *records):
    writer = TransactionalProducer(settings, settings.prefix, settings.prefix, 30)
    try:
        await writer.fence()
        await writer.commit(records, {})
    finally:
        await writer.close()


def test_both_libraries_read_past_the_empty_control_batch_that_the_cleaner_leaves(
    broker, settings, prefix
):
    create(settings, prefix, configs=EAGER_CLEANER)
    with closing(KafkaProducer(bootstrap_servers=settings.kafka, transactional_id=prefix)) as dead:
        dead.init_transactions()
        dead.begin_transaction()
        dead.send(prefix, b"aborted", b"aborted").get(60)
        # Its successor's abort marker is all that is known of that epoch, so the cleaner keeps it.
        asyncio.run(committed(settings))

    def cleaned():
        produce(settings, prefix, [b"kept"])
        return any(one.is_marker and not one.records for one in batches_on_disk(broker, prefix))

    eventually(cleaned, 60)
    configure(settings, prefix, {"min.compaction.lag.ms": 3_600_000})
    produce(settings, prefix, [b"last"])
    for values in (
        [r.value for r in read(settings, prefix)],
        asyncio.run(followed(settings, prefix)),
    ):
        assert (set(values), values[-1]) == ({b"kept", b"last"}, b"last")


def test_a_compacted_examples_topic_is_named_and_not_retried(settings, prefix):
    topic = f"{prefix}-examples"
    create(settings, topic, configs={"cleanup.policy": "compact"})
    with pytest.raises(FreshrankError, match=f"--topic {topic} --add-config cleanup.policy=delete"):
        asyncio.run(committed(settings, Outgoing(topic, None, b"example", 0)))


@pytest.mark.usefixtures("kafka_tools")
def test_clients_follow_the_brokers_to_new_addresses_and_never_create_a_topic(tmp_path, caplog):
    """The second bootstrap address stands for a name that has come to mean another host."""
    creating = {"auto.create.topics.enable": "true"}
    before, after = (Broker(tmp_path / "kafka", free_port(), properties=creating) for _ in "ab")
    settings = Settings(kafka=f"{before.address},{after.address}")

    def send(sender, value):
        sender.send("items", "key", value)
        sender.flush()

    async def follow(sender, reader):
        async with TopicReader(settings, "items") as follower:
            assert await all_values(follower) == [next(reader).value] == [b"before"]
            await asyncio.to_thread(before.stop)
            await asyncio.to_thread(after.start)
            await asyncio.to_thread(send, sender, b"after")
            async with asyncio.timeout(60):
                while not (records := await follower.poll(0.1)):
                    pass
            assert [record.value for record in records] == [next(reader).value] == [b"after"]
            reader.close()

            await asyncio.to_thread(sender.close)
            await asyncio.to_thread(delete, settings, "items")
            async with asyncio.timeout(60):
                while "The topic items is gone" not in caplog.text:
                    await follower.poll(0.2)
            assert not partition_counts(settings, ["items"])

    try:
        before.start()
        create(settings, "items")
        with closing(Sender(settings)) as sender:
            send(sender, b"before")
            asyncio.run(follow(sender, read(settings, "items", follow=True, timeout=60)))
    finally:
        before.stop()
        after.stop()


def test_the_compression_levels_are_the_fast_ones():
    payload = b"".join(b"%d," % (n * n % 1009) for n in range(20_000))
    assert codec.lz4_encode(payload) == codec.lz4_encode(payload, 1) != codec.lz4_encode(payload, 9)
    assert len(codec.gzip_encode(payload)) == len(gzip.compress(payload, 1))
