import time

import pytest
from kafka import KafkaProducer

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.streams.kafka.admin import trim
from freshrank.streams.kafka.reading import read
from freshrank.streams.topics.layout import ensure_topics


@pytest.fixture
def settings(broker, prefix):
    return Settings(kafka=broker.address, prefix=prefix, partitions=2)


@pytest.fixture
def topic(settings):
    return ensure_topics(settings).topics.models


@pytest.fixture
def producer(settings):
    with KafkaProducer(bootstrap_servers=settings.kafka) as plain:
        yield plain


def values(records):
    return [record.value for record in records]


def test_only_committed_records_are_read_and_markers_do_not_hide_the_end(settings, topic, prefix):
    with KafkaProducer(bootstrap_servers=settings.kafka, transactional_id=prefix) as producer:
        producer.init_transactions()
        for value, finish in [
            (b"kept", producer.commit_transaction),
            (b"aborted", producer.abort_transaction),
            (b"open", producer.flush),
        ]:
            producer.begin_transaction()
            producer.send(topic, value).get(30)
            finish()
        assert values(read(settings, topic)) == [b"kept"]

        later = read(settings, topic, follow=True, from_start=False, timeout=30)
        producer.commit_transaction()
        assert next(later).value == b"open"
        assert values(read(settings, topic)) == [b"kept", b"open"]


def test_the_call_divides_old_records_from_new(settings, topic, producer):
    producer.send(topic, b"old").get(30)
    old = read(settings, topic)
    new = read(settings, topic, follow=True, from_start=False, timeout=30)
    producer.send(topic, b"new").get(30)
    assert values(old) == [b"old"]
    assert next(new).value == b"new"


def test_an_empty_or_wholly_trimmed_topic_ends_at_once(settings, topic, producer):
    assert values(read(settings, topic)) == []
    producer.send(topic, b"gone").get(30)
    trim(settings, {(topic, 0): 1})
    assert values(read(settings, topic)) == []


def test_a_reader_overtaken_by_trimming_goes_on_from_what_is_left(settings, topic, producer):
    for value in (b"gone", b"left"):
        producer.send(topic, value).get(30)
    records = read(settings, topic)
    trim(settings, {(topic, 0): 1})
    assert values(records) == [b"left"]


def test_a_slow_caller_does_not_use_up_the_timeout(settings, topic, producer):
    producer.send(topic, b"first").get(30)
    records = read(settings, topic, follow=True, timeout=1)
    assert next(records).value == b"first"
    time.sleep(1.2)
    producer.send(topic, b"second").get(30)
    assert values(records) == [b"second"]


def test_a_missing_topic_is_named(settings):
    with pytest.raises(FreshrankError, match="no topic absent"):
        read(settings, "absent")
