import time

import pytest

from freshrank.config import Settings
from freshrank.errors import FreshrankError
from freshrank.localkafka.broker import Broker, free_port
from freshrank.streams.kafka.admin import admin_client
from freshrank.streams.kafka.reading import read
from freshrank.streams.kafka.sending import Sender
from freshrank.streams.topics.layout import ensure_topics


@pytest.fixture
def settings(broker):
    return Settings(kafka=broker.address)


@pytest.fixture
def narrow_topic(settings, prefix):
    with admin_client(settings) as admin:
        spec = {"num_partitions": 1, "configs": {"max.message.bytes": "1000"}}
        admin.create_topics({prefix: spec}, wait_for_metadata=True)
    return prefix


@pytest.mark.parametrize("finish", [Sender.flush, Sender.close])
def test_a_refused_record_is_reported_once(settings, narrow_topic, finish):
    sender = Sender(settings)
    sender.send(narrow_topic, "ann", b"x" * 2000)
    with pytest.raises(FreshrankError, match=r"did not confirm 1 .*TooLarge"):
        finish(sender)
    sender.close()


def test_a_refused_record_is_reported_by_a_later_send(settings, narrow_topic):
    sender = Sender(settings)
    sender.send(narrow_topic, "ann", b"x" * 2000)
    queued = 0
    with pytest.raises(FreshrankError, match="did not confirm 1 "):
        for _ in range(300):
            time.sleep(0.1)
            sender.send(narrow_topic, "ann", b"small")
            queued += 1
    sender.send(narrow_topic, "ann", b"small")
    sender.close()
    assert len(list(read(settings, narrow_topic))) == queued + 1


def test_a_batch_too_large_for_its_topic_still_arrives_in_order(settings, narrow_topic):
    sent = [b"%300d" % number for number in range(12)]
    sender = Sender(settings)
    for value in sent:
        sender.send(narrow_topic, "ann", value)
    sender.close()
    assert [record.value for record in read(settings, narrow_topic)] == sent


def test_a_broker_that_has_gone_is_reported(kafka_tools, tmp_path):
    with Broker(tmp_path, free_port()) as broker:
        settings = Settings(kafka=broker.address, partitions=1)
        topic = ensure_topics(settings).topics.clicks
        sender = Sender(settings, delivery_timeout_ms=4000)
        sender.send(topic, "ann", b"delivered")
        sender.flush()
    sender.send(topic, "ann", b"lost")
    with pytest.raises(FreshrankError, match=broker.address):
        sender.close()
