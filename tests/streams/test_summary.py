"""However long `control` has grown, a reader needs only its last records."""

import asyncio

import msgspec
import pytest
from aiokafka.consumer import fetcher
from kafka import KafkaProducer

from freshrank.config import Settings
from freshrank.schema.formats import CONTROL
from freshrank.streams.kafka import reading
from freshrank.streams.kafka.admin import offset_ranges
from freshrank.streams.kafka.fetching import TopicReader
from freshrank.streams.kafka.summary import SUMMARY_KEY, windows_backwards
from freshrank.streams.kafka.transactions import Outgoing, TransactionalProducer
from freshrank.streams.topics import control
from freshrank.streams.topics.control import Control, Pause, Rollback, Seed, read_control, summarise
from freshrank.streams.topics.layout import ensure_topics
from tests.topics import EAGER_CLEANER, batches_on_disk, configure
from tests.waiting import eventually

PAUSED = control.PAUSE_KEY, Pause(CONTROL.version, True)


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix, partitions=1)


@pytest.fixture
def topic(settings):
    return ensure_topics(settings).topics.control


def rollbacks(versions):
    return [
        (control.ROLLBACK_KEY, Rollback(CONTROL.version, "id", version, 0)) for version in versions
    ]


def write(settings, topic, messages):
    with KafkaProducer(bootstrap_servers=settings.kafka, linger_ms=20) as producer:
        for key, message in messages:
            producer.send(topic, message and msgspec.msgpack.encode(message), key)


def followed(settings, topic):
    """The topic as a process's start reads it, and how many records that gave."""

    async def follow():
        async with TopicReader(settings, topic) as topic_reader:
            caught_up = topic_reader.catch_up(past_open_transactions=True)
            return [record async for records in caught_up for record in records]

    found, records = Control(), asyncio.run(follow())
    for record in records:
        found.note(topic, record.key, record.value)
    return found, len(records)


@pytest.mark.parametrize("held", [range(0), range(5, 9), range(1024), range(3, 100_000)])
def test_the_windows_cover_each_offset_once(held):
    assert [at for window in reversed(list(windows_backwards(held))) for at in window] == list(held)


def test_after_a_summary_only_the_last_records_are_read(settings, topic, monkeypatch):
    write(settings, topic, [PAUSED, *rollbacks(range(8000))])
    before = read_control(settings)
    assert (before.paused, before.rollback.version) == (True, 7999)
    assert followed(settings, topic) == (before, 8001)

    summarise(settings)
    write(settings, topic, rollbacks([8000]))
    summarise(settings)  # too soon for another
    made, record = [], fetcher.ConsumerRecord
    monkeypatch.setattr(fetcher, "ConsumerRecord", lambda *own: made.append(1) or record(*own))
    after = read_control(settings)
    assert (after.paused, after.rollback.version, len(made)) == (True, 8000, 1024 + 2)
    assert followed(settings, topic) == (after, 4)


def test_a_summary_that_arrives_late_hides_nothing(settings, topic):
    write(settings, topic, [PAUSED, *rollbacks(range(500))])
    summarise(settings)
    (late,) = reading.read(settings, topic, key=SUMMARY_KEY.decode())
    resumed = control.PAUSE_KEY, Pause(CONTROL.version, False)
    write(
        settings, topic, [resumed, *rollbacks(range(3000)), (SUMMARY_KEY, msgspec.Raw(late.value))]
    )
    for found in read_control(settings), followed(settings, topic)[0]:
        assert (found.paused, found.rollback.version) == (False, 2999)


def test_a_warm_start_that_is_withdrawn_is_in_no_summary(settings, topic):
    write(
        settings,
        topic,
        [(control.SEED_KEY, Seed(CONTROL.version, 0, "r", "b")), *rollbacks(range(500))],
    )
    summarise(settings)
    assert not list(reading.read(settings, topic, key=SUMMARY_KEY.decode()))
    write(settings, topic, [(control.SEED_KEY, None)])
    summarise(settings)
    assert read_control(settings).seed is followed(settings, topic)[0].seed is None


def test_the_cleaner_removes_the_markers_and_nothing_that_is_needed(broker, settings, topic):
    async def commit_each(messages):
        writer = TransactionalProducer(settings, topic, topic, 30)
        await writer.fence()
        for key, message in messages:
            await writer.commit([Outgoing(topic, key, msgspec.msgpack.encode(message), 0)], {})
        await writer.close()

    def markers():
        return sum(batch.is_marker for batch in batches_on_disk(broker, topic))

    asyncio.run(commit_each([PAUSED, *rollbacks(range(220))]))
    eventually(lambda: offset_ranges(settings, [(topic, 0)])[topic, 0].stop == 442)
    summarise(settings)
    assert markers() == 221
    configure(settings, topic, EAGER_CLEANER)  # as if its hour had passed
    eventually(lambda: write(settings, topic, rollbacks([220])) or markers() < 10)
    for found in read_control(settings), followed(settings, topic)[0]:
        assert (found.paused, found.rollback.version) == (True, 220)
