import asyncio
from contextlib import closing

import pytest
from aiokafka import AIOKafkaConsumer, TopicPartition, codec
from aiokafka.producer.message_accumulator import BatchBuilder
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
    CODECS,
    EAGER_CLEANER,
    batches_on_disk,
    configure,
    create,
    delete,
    produce,
)
from tests.waiting import eventually


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix)


async def all_values(topic_reader):
    return [record.value async for records in topic_reader.catch_up() for record in records]


async def followed(settings, topic):
    async with TopicReader(settings, topic) as topic_reader:
        return await all_values(topic_reader)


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
        async with TopicReader(settings, "items") as topic_reader:
            assert await all_values(topic_reader) == [next(reader).value] == [b"before"]
            await asyncio.to_thread(before.stop)
            await asyncio.to_thread(after.start)
            await asyncio.to_thread(send, sender, b"after")
            async with asyncio.timeout(60):
                while not (records := await topic_reader.poll(0.1)):
                    pass
            assert [record.value for record in records] == [next(reader).value] == [b"after"]
            reader.close()

            await asyncio.to_thread(sender.close)
            await asyncio.to_thread(delete, settings, "items")
            async with asyncio.timeout(60):
                while "The topic items is gone" not in caplog.text:
                    await topic_reader.poll(0.2)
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


@pytest.mark.parametrize("name", ["gzip", "lz4"])
def test_batches_are_compressed_at_the_fastest_level(name):
    payload = b"".join(b"%d," % (n * n % 1009) for n in range(20_000))

    def body(codec_name):
        builder = BatchBuilder(1 << 20, CODECS.index(codec_name), is_transactional=False)
        builder.append(timestamp=0, key=None, value=payload)
        return bytes(builder._build())[61:]  # without the header

    encode, records = getattr(codec, f"{name}_encode"), body("none")
    assert len(body(name)) == len(encode(records, 1)) != len(encode(records, 9))


@pytest.mark.parametrize("moment", ["a fetch waits to be tried again", "partitions are assigned"])
def test_a_consumer_stops_at_any_moment(settings, prefix, moment):
    create(settings, prefix, 2)

    async def stop():
        consumer = AIOKafkaConsumer(
            bootstrap_servers=settings.kafka, fetch_max_wait_ms=20_000, retry_backoff_ms=20_000
        )
        await consumer.start()
        consumer.assign([TopicPartition(prefix, 0)])
        await consumer.position(TopicPartition(prefix, 0))
        await asyncio.sleep(0.2)
        (fetching,) = consumer._fetcher._pending_tasks
        if moment == "partitions are assigned":
            consumer.assign([TopicPartition(prefix, 1)])
            while not fetching.cancelling():
                await asyncio.sleep(0)
        else:
            for link in list(consumer._client._conns.values()):
                link.close()  # as a broker does when a token expires
            await asyncio.sleep(0.2)
        async with asyncio.timeout(10) as limit:
            await consumer._fetcher.close()
        await consumer.stop()
        return limit.expired()

    assert not asyncio.run(stop())
