"""The commit mechanism, on the real broker: all or nothing, fenced, and read committed."""

import asyncio

import pytest
from aiokafka.errors import ProducerFenced

from freshrank.errors import FreshrankError
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.transactions import KAFKA_TROUBLE, Outgoing, TransactionalProducer


async def committed(settings, topic):
    async with TopicReader(settings, topic) as reader:
        whole = reader.catch_up(past_open_transactions=True)
        return [record.value async for records in whole for record in records]


async def holder(settings):
    writer = TransactionalProducer(settings, f"{settings.prefix}-id", "group", timeout_s=10)
    await writer.fence()
    return writer


def test_a_new_holder_fences_the_old_one(deployment):
    settings, topic = deployment.settings, deployment.topics.examples

    async def scenario():
        old = await holder(settings)
        await old.commit([Outgoing(topic, None, b"first", 0)], {})
        new = await holder(settings)
        with pytest.raises(ProducerFenced):
            await old.commit([Outgoing(topic, None, b"zombie", 0)], {})
        await new.commit([Outgoing(topic, None, b"second", 0)], {})
        await old.close()
        await new.close()
        return await committed(settings, topic)

    assert asyncio.run(scenario()) == [b"first", b"second"]


def test_being_fenced_between_two_sends_is_trouble_and_not_a_crash(deployment):
    settings, topics = deployment.settings, deployment.topics
    # Each new topic waits for its metadata, and meanwhile the first send is refused.
    names = topics.examples, topics.changelog, topics.control, topics.scores, topics.models

    async def scenario():
        old, new = await holder(settings), await holder(settings)
        with pytest.raises(KAFKA_TROUBLE):
            await old.commit([Outgoing(name, b"key", b"zombie", 0) for name in names], {})
        with pytest.raises(KAFKA_TROUBLE):
            await old.commit([Outgoing(topics.examples, None, b"again", 0)], {})
        await old.close()
        await new.close()
        return await committed(settings, topics.examples)

    assert asyncio.run(scenario()) == []


def test_one_refused_record_hides_the_whole_transaction(deployment):
    settings, topics = deployment.settings, deployment.topics
    keyless = Outgoing(topics.changelog, None, b"a compacted topic refuses this", 0)

    async def scenario():
        writer = await holder(settings)
        with pytest.raises(FreshrankError, match=f"refuses the records for {topics.changelog}"):
            await writer.commit([Outgoing(topics.examples, None, b"half", 0), keyless], {})
        await writer.close()
        await (await holder(settings)).close()
        return await committed(settings, topics.examples)

    assert asyncio.run(scenario()) == []
