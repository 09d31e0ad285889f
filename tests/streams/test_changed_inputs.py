"""Input topics that are re-created, cut or held up, on the real broker."""

import json
import re
import signal

import pytest
from confluent_kafka import Producer

from freshrank.schema.formats import USERS
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.intake import resume
from freshrank.streams.worker.offsets import CommittedOffsets
from tests.foreign import create, produce, recreate
from tests.topics import delete

JAVA = {"partitioner": "murmur2_random"}


@pytest.mark.parametrize(
    ("stored", "held", "was", "now", "offset", "expired", "said"),
    [
        (None, range(4, 9), None, "a", 4, 0, ""),
        (5, range(9), "a", "a", 5, 0, ""),
        (5, range(9), None, "a", 5, 0, ""),  # offsets from before ids were kept
        (5, range(9), "a", None, 5, 0, ""),
        (5, range(9), "a", "b", 0, 0, "was re-created"),
        (5, range(5), "a", "b", 0, 0, "was re-created"),
        (5, range(2, 3), "a", "b", 2, 2, "was re-created"),
        (5, range(3), None, "b", 0, 0, "was re-created"),
        (5, range(3), None, None, 0, 0, "was re-created"),
        (5, range(3), "a", "a", 3, 0, "has truncated"),
        (5, range(7, 9), "a", "a", 7, 2, "Retention removed offsets 5 to 6"),
    ],
)
def test_where_reading_goes_on(stored, held, was, now, offset, expired, said):
    found = resume(("clicks", 0), stored, held, was, now)
    assert (found.offset, found.expired, bool(found.notice)) == (offset, expired, bool(said))
    assert said in found.notice


def test_events_that_waited_when_their_topic_went_count_as_expired_once():
    committed = CommittedOffsets(USERS.version, {0: 5}, {0: 8}, topic_ids={"clicks": "a"})
    for _ in range(2):
        committed.reconcile(0, ("clicks", 0), "b", range(20))
        assert (committed.applied, committed.checked, committed.expired) == ({0: 0}, {0: 0}, 3)
        assert len(committed.notices) == 1


class Traffic:
    """Simulated users who dislike all that they are shown. No event has an id."""

    def __init__(self, deployment):
        self.deployment, self.count = deployment, 0

    def send(self, count):
        topics, numbers = self.deployment.topics, range(self.count, self.count + count)
        events = [{"user": f"u{number % 9}", "item": f"i{number}"} for number in numbers]
        to = topics.impressions, topics.dislikes
        records = [(topic, event["user"], event) for event in events for topic in to]
        produce(self.deployment.settings.kafka, records, **JAVA)
        self.count += count

    def settle(self):
        self.deployment.wait_for(lambda: self.deployment.status().learned.dislikes >= self.count)
        status = self.deployment.wait_until_learned(self.count, 0, self.count)
        assert not any(status.skipped.values())
        return status

    def stalls(self, about):
        return [stall for stall in self.deployment.status().stalls if about in stall]


def test_a_recreated_input_is_read_from_its_start_and_said_to_be(deployment):
    settings, topic, traffic = deployment.settings, deployment.topics.dislikes, Traffic(deployment)
    last_said_ms = 0

    def settle_and_hear_of(topic):
        nonlocal last_said_ms
        notice = [one for one in traffic.settle().notices if "re-created" in one.text][-1]
        assert notice.at_ms > last_said_ms
        assert f"The topic {topic} was re-created" in notice.text
        assert notice.text in deployment.log()
        last_said_ms = notice.at_ms

    def recreate_unseen(partitions, events):
        deployment.processes["main"].send_signal(signal.SIGSTOP)
        recreate(settings, topic, partitions)
        traffic.send(events)
        deployment.processes["main"].send_signal(signal.SIGCONT)

    traffic.send(18)
    deployment.start()
    assert not traffic.settle().notices

    deployment.stop()
    recreate(settings, topic, 3)
    traffic.send(45)  # already longer than the old one
    deployment.start()
    settle_and_hear_of(topic)

    recreate_unseen(3, 90)
    settle_and_hear_of(topic)

    delete(settings, topic)
    deployment.wait_for(lambda: traffic.stalls(f"{topic} does not exist"))
    create(settings, {topic: 3})
    traffic.send(9)
    settle_and_hear_of(topic)
    assert not deployment.status().rekeyed

    recreate(settings, topic, 2)
    traffic.send(27)
    settle_and_hear_of(topic)
    assert deployment.status().rekeyed

    recreate_unseen(5, 180)
    settle_and_hear_of(topic)

    copies = deployment.topics.rekeyed().dislikes
    recreate(settings, copies, 3)
    traffic.send(9)
    settle_and_hear_of(copies)
    assert not traffic.stalls(topic)


@pytest.mark.parametrize("rekeyed", [False, True])
def test_an_open_transaction_is_named_until_it_ends_and_loses_nothing(deployment, rekeyed):
    topic, traffic, number = deployment.topics.dislikes, Traffic(deployment), partition_of("u0", 3)
    if rekeyed:
        recreate(deployment.settings, topic, 6)
        number = partition_of("u0", 6)
    for item in "aborted", "i9", "other":
        deployment.client.item(item, {})
    deployment.start()
    traffic.send(1)
    assert traffic.settle().rekeyed == rekeyed

    address, name = deployment.settings.kafka, deployment.topics.name("theirs")
    timeout = {"transaction.timeout.ms": 600_000}
    producer = Producer({"bootstrap.servers": address, "transactional.id": name, **timeout, **JAVA})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, json.dumps({"user": "u0", "item": "aborted"}), "u0")
    producer.flush(60)
    traffic.send(9)

    def listed():
        *_, ranking = deployment.client.scores("u0", follow=False)
        return {scored.item for scored in ranking.items} & {"aborted", "i9", "other"}

    (stall,) = deployment.wait_for(lambda: traffic.stalls("open transaction"))
    held_up = f"open transaction has held up {topic} partition {number} at offset 1 for "
    assert int(re.search(re.escape(held_up) + r"(\d+) s", stall)[1]) >= 4
    assert deployment.log().count(held_up) == 1
    if rekeyed:
        deployment.wait_for(lambda: deployment.status().learned.impressions == traffic.count)
    else:  # u0's dislike of i9 stands behind the transaction
        deployment.wait_for(lambda: listed() == {"other"})

    producer.abort_transaction(60)
    traffic.settle()
    deployment.wait_for(lambda: not traffic.stalls("open transaction"))
    assert f"Partition {number} of {topic} flows again." in deployment.log()
    deployment.client.click("u0", "other")
    deployment.client.flush()
    deployment.wait_for(lambda: listed() == {"aborted"})
