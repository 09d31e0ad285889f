import asyncio

import pytest
from aiokafka.protocol.api import Request

from freshrank.config import Settings
from freshrank.streams.kafka import aiokafka_patches
from freshrank.streams.kafka.admin import admin_client, trim
from freshrank.streams.kafka.fetching import TopicReader
from tests.topics import create, delete, produce


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix)


async def polled_until(reader, *wanted):
    found = []
    async with asyncio.timeout(90):
        while not set(wanted) <= set(found):
            found += [record.value for record in await reader.poll(0.1)]
    return found


def test_added_partitions_are_read_and_the_others_go_on_where_they_were(settings, prefix):
    async def follow():
        async with TopicReader(settings, prefix) as reader:
            assert await polled_until(reader, b"old") == [b"old"]
            with admin_client(settings) as admin:
                admin.create_partitions({prefix: 3})
            for number in range(3):
                await asyncio.to_thread(produce, settings, prefix, [b"%d" % number], number)
            assert sorted(await polled_until(reader, b"0", b"1", b"2")) == [b"0", b"1", b"2"]
            assert reader.restarts == 0

    create(settings, prefix)
    produce(settings, prefix, [b"old"])
    asyncio.run(follow())


@pytest.mark.parametrize(("records", "partitions"), [(2, 1), (9, 2)], ids=["shorter", "longer"])
def test_a_recreated_topic_is_read_from_its_start(settings, prefix, caplog, records, partitions):
    old, new = [b"old%d" % n for n in range(5)], [b"new%d" % n for n in range(records)]

    async def follow():
        async with TopicReader(settings, prefix) as reader:
            await polled_until(reader, *old)
            delete(settings, prefix)  # these block, so the reader does not see the topic go
            create(settings, prefix, partitions)
            produce(settings, prefix, new)
            found = await polled_until(reader, new[0])
            found += [record.value async for some in reader.catch_up() for record in some]
            assert (found[-records:], reader.restarts) == (new, 1)

    create(settings, prefix, 2)
    produce(settings, prefix, old)
    asyncio.run(follow())
    assert f"{prefix} was re-created" in caplog.text


def test_a_trimmed_topic_is_read_from_what_is_left_even_without_topic_ids(
    settings, prefix, monkeypatch
):
    def as_on_an_old_broker(request, versions):
        return Request.prepare(request, versions | {3: (0, 9)})

    async def follow():
        async with TopicReader(settings, prefix) as reader:
            found = [record.value async for some in reader.catch_up() for record in some]
            return found, reader.restarts

    create(settings, prefix)
    produce(settings, prefix, [b"a", b"b", b"c"])
    trim(settings, {(prefix, 0): 2})
    assert asyncio.run(follow()) == ([b"c"], 0)
    monkeypatch.setattr(aiokafka_patches._TopicIdRequest, "prepare", as_on_an_old_broker)
    assert asyncio.run(follow()) == ([b"c"], 0)
