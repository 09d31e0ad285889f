"""Every codec, whether it is the broker's choice or freshrank's."""

import asyncio
from contextlib import closing

import pytest

from freshrank.config import Settings
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from tests.topics import codecs_on_disk, create

VALUE = b"compressible " * 100


def round_trip(settings, topic):
    """Through both libraries' producers and consumers."""
    with closing(Sender(settings)) as sender:
        sender.send(topic, "key", VALUE)

    async def commit_and_follow():
        writer = TransactionalProducer(settings, topic, topic, 30)
        await writer.fence()
        await writer.commit([Outgoing(topic, b"key", VALUE, 0)], {})
        await writer.close()
        async with TopicReader(settings, topic) as reader:
            caught_up = reader.catch_up(past_open_transactions=True)
            return [record.value async for records in caught_up for record in records]

    assert asyncio.run(commit_and_follow()) == [VALUE, VALUE]
    assert [record.value for record in read(settings, topic)] == [VALUE, VALUE]


@pytest.mark.parametrize("codec", ["gzip", "snappy", "lz4", "zstd"])
def test_what_the_broker_compresses_can_be_read(broker, prefix, codec):
    settings = Settings(kafka=broker.address)
    create(settings, prefix, configs={"compression.type": codec})
    round_trip(settings, prefix)
    assert codecs_on_disk(broker, prefix) == {codec}


@pytest.mark.parametrize("codec", [None, "none", "gzip", "snappy", "lz4", "zstd"])
def test_the_setting_is_what_reaches_the_broker(broker, prefix, codec):
    settings = Settings(kafka=broker.address, compression=codec)
    create(settings, prefix)
    round_trip(settings, prefix)
    assert codecs_on_disk(broker, prefix) == ({codec} if codec else {"none", "lz4"})
