"""Several partitions' inputs that copy strays to each other, over lists in place of topics.

Time is simulated, so that each partition can be as slow, and can crash as often, as a test likes.
"""

import json
import random
import time
from collections import Counter, defaultdict
from dataclasses import replace

import msgspec
import pytest

from freshrank.config import load_settings
from freshrank.core.joining import merge
from freshrank.schema.events import BEGINNING, BLOCK, CLICK, IMPRESSION, PROFILE
from freshrank.schema.formats import USERS
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.layout import FORGET_HEADER, Layout
from freshrank.streams.worker import inputs as inputs_module
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import COPY, CommittedOffsets
from freshrank.streams.worker.rekeying.copies import copy_of
from freshrank.streams.worker.rekeying.frontiers import Frontiers
from freshrank.streams.worker.rekeying.lanes import Lane
from tests.foreign import NOW_MS, record

PARTITIONS, ROOM = 3, 60
LAYOUT = Layout(Topics.under(""), PARTITIONS, "id", has_copies=True)
USER_OF = {partition_of(user, PARTITIONS): user for user in "abcdefghijkl"}
LONG_AGO = NOW_MS - 10**10


class Cluster:
    def __init__(self, layout=LAYOUT):
        self.now, self.layout, self.settings = 0.0, layout, load_settings(horizon="10m")
        self.topics = defaultdict(list)
        self.frontiers, self.reported = Frontiers(self.settings, layout), [None] * PARTITIONS
        blank = msgspec.msgpack.encode(CommittedOffsets(USERS.version))
        self.stored = [(blank, BEGINNING)] * PARTITIONS
        self.inputs = [self.reopened(number) for number in range(PARTITIONS)]
        self.applied, self.forgotten = [[] for _ in range(PARTITIONS)], []

    @property
    def wall_ms(self):
        return NOW_MS + int(1000 * self.now)

    def reopened(self, number):
        raw, clock = self.stored[number]
        committed = msgspec.msgpack.decode(raw, type=CommittedOffsets)
        return Inputs(self.settings, self.layout, number, committed, clock, self.frontiers)

    def send(self, topic, number, value, key=None, headers=()):
        held = self.topics[topic, number]
        made = record(value, topic, key, headers or (), self.wall_ms)
        held.append(replace(made, partition=number, offset=len(held)))

    def fetch(self, number, most=1000):
        for tp, start in self.inputs[number].wanted().items():
            records = [replace(one) for one in self.topics[tp][start : start + most]]
            end = start + len(records)
            fetched = Slice(start, end, records, at_end=end == len(self.topics[tp]))
            self.inputs[number].read(tp.topic, fetched, self.now)

    def commit(self, number):
        inputs = self.inputs[number]
        events, records = inputs.release()
        self.reported[number] = inputs.frontier()
        columns = [events.rows[name].tolist() for name in ("kind", "ts", "at")]
        self.applied[number] += zip(*columns, events.user_names, events.item_names, strict=True)
        self.forgotten += inputs.pop_forgotten()
        for one in records:
            self.send(one.topic, one.partition, one.value, one.key, one.headers)
        self.stored[number] = msgspec.msgpack.encode(inputs.offsets()), inputs.merge.clock

    def follow(self):
        self.frontiers.note(list(self.reported))
        names = self.layout.topics.rekeyed().keyed_inputs
        partitions = [(name, number) for name in names for number in range(PARTITIONS)]
        self.frontiers.note_ends({tp: len(self.topics[tp]) for tp in partitions})

    def run(self, seconds, numbers=range(PARTITIONS)):
        for _ in range(round(10 * seconds)):
            self.now += 0.1
            for number in numbers:
                self.fetch(number)
                self.commit(number)
            self.follow()

    def items(self, number):
        return [item for *_, item in self.applied[number]]


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setattr(merge, "MAX_WAITING", 4 * ROOM)
    monkeypatch.setattr(inputs_module, "Lane", lambda *given: Lane(*given, ROOM))
    made = Cluster()
    monkeypatch.setattr(time, "monotonic", lambda: made.now)
    monkeypatch.setattr(time, "time_ns", lambda: 10**6 * made.wall_ms)
    return made


def event(number, item, ts):
    return {"user": USER_OF[number], "item": item, "ts": ts}


@pytest.mark.parametrize(
    "shares", [(1, 1, 1), (1, 0, 0), (20, 1, 5)], ids=["even", "in one partition", "skewed"]
)
def test_a_backlog_is_applied_once_and_in_order_whoever_is_slow_or_crashes(cluster, shares):
    chance, expected = random.Random(sum(shares)), [Counter() for _ in range(PARTITIONS)]
    for count in range(1500):  # over 15 horizons
        owner, (number,) = chance.randrange(PARTITIONS), chance.choices(range(PARTITIONS), shares)
        sent = event(owner, f"i{count}", LONG_AGO + 6000 * count)
        topic, kind = ("clicks", CLICK) if chance.random() < 0.2 else ("impressions", IMPRESSION)
        items = [sent.pop("item"), "second"] if kind == IMPRESSION else [sent["item"]]
        cluster.send(topic, number, sent | ({"items": items} if kind == IMPRESSION else {}))
        expected[owner].update((kind, sent["ts"], sent["ts"], sent["user"], i) for i in items)
    most_waiting = 0
    while sum(map(len, cluster.applied)) < sum(one.total() for one in expected):
        assert cluster.now < 600
        cluster.now += 0.15
        (number,) = chance.choices(range(PARTITIONS), (5, 3, 1))
        cluster.fetch(number, most=chance.randint(2, 30))
        most_waiting = max(most_waiting, cluster.inputs[number].merge.waiting())
        if chance.random() < 0.01:
            cluster.inputs[number] = cluster.reopened(number)
        elif chance.random() < 0.7:
            cluster.commit(number)
        if chance.random() < 0.5:
            cluster.follow()
    cluster.run(3)
    assert [Counter(one) for one in cluster.applied] == expected  # each at its own time
    assert most_waiting < 7 * ROOM  # of some 900 rows
    for number, inputs in enumerate(cluster.inputs):
        committed = inputs.offsets()
        assert committed.applied == committed.checked and not committed.copying.done
        assert inputs.merge.quiet_ms() is not None, number


def test_a_stray_counts_once_and_ties_the_partitions_together_only_for_a_horizon(cluster):
    cluster.run(1)
    cluster.send("clicks", 0, event(1, "stray", cluster.wall_ms))
    cluster.send("clicks", 0, event(0, "own", cluster.wall_ms))
    cluster.run(0.1)
    cluster.inputs[0] = cluster.reopened(0)  # with its own event, and so the stray, read again
    cluster.run(1)
    assert [cluster.items(number) for number in range(PARTITIONS)] == [["own"], ["stray"], []]
    assert cluster.inputs[0].offsets().copying.misplaced == 1

    cluster.run(25, [0, 1])  # partition 2 has gone, and may hold strays
    cluster.send("clicks", 1, event(1, "held", cluster.wall_ms))
    cluster.run(3, [0, 1])
    assert cluster.items(1) == ["stray"]
    assert "Partition 2 has stopped" in cluster.inputs[1].stall_sentences()[0]
    assert cluster.inputs[1].unapplied([USER_OF[1]]).item_names.tolist() == ["held"]

    cluster.now += 600
    cluster.send("clicks", 1, event(1, "later", cluster.wall_ms))
    cluster.run(3)
    cluster.run(25, [0, 1])
    cluster.send("clicks", 1, event(1, "alone", cluster.wall_ms))
    cluster.run(0.5, [0, 1])
    assert cluster.items(1) == ["stray", "held", "later", "alone"]


def test_the_only_stray_of_a_backlog_is_waited_for(cluster):
    cluster.run(1)
    for count in range(30):  # over 3 horizons
        cluster.send("impressions", 1, event(1, f"i{count}", LONG_AGO + 60_000 * count))
    cluster.send("clicks", 0, event(1, "stray", LONG_AGO + 1))
    cluster.run(5, [1, 2])  # partition 0 is slower to start
    cluster.run(4)
    assert cluster.items(1) == ["i0", "stray", *(f"i{count}" for count in range(1, 30))]


def test_what_is_committed_does_not_grow_with_the_copies_that_wait(cluster):
    topic, inputs = LAYOUT.topics.rekeyed().clicks, cluster.inputs[1]
    for count in range(50):  # each in a transaction of its own, whose marker takes an offset
        value = b"bad" if count == 20 else json.dumps(event(1, "a", LONG_AGO + count)).encode()
        copy = copy_of(topic, 1, USER_OF[1], value, NOW_MS, LONG_AGO + count)
        held = replace(record(value, topic, copy.key, copy.headers, NOW_MS), offset=2 * count)
        inputs.read(topic, Slice(2 * count, 2 * count + 2, [held], at_end=True), cluster.now)
        cluster.commit(1)
    assert inputs.merge.waiting() == 49
    assert inputs.offsets().copying.done == {COPY + CLICK: [39, 42]}


def test_one_absurd_timestamp_among_strays_does_not_move_the_clock(cluster):
    for item, ts in [("a", LONG_AGO), ("absurd", NOW_MS - 5000), ("b", LONG_AGO + 10)]:
        cluster.send("clicks", 0, event(1, item, ts))
    cluster.run(4)
    assert (cluster.items(1), cluster.inputs[1].merge.clock) == (
        ["a", "absurd", "b"],
        LONG_AGO + 10,
    )


@pytest.mark.parametrize("topic", ["dislikes", "actions"])
def test_a_stray_keeps_its_kafka_timestamp_and_a_bad_one_is_a_letter_once_and_still_blocks(
    cluster, topic
):
    cluster.send("clicks", 0, {"user": USER_OF[1], "item": "untimed"})
    cluster.send(topic, 0, event(1, "blocked", "never") | {"type": "dislike"})
    cluster.now += 100
    cluster.run(4)
    assert {(kind, ts, item) for kind, ts, *_, item in cluster.applied[1]} == {
        (CLICK, NOW_MS, "untimed"),
        (BLOCK, NOW_MS, "blocked"),
    }
    (letter,) = cluster.topics["dead-letters", None]
    assert json.loads(letter.value)["topic"] == topic


def test_a_user_is_erased_only_once_their_strays_have_come(cluster):
    user = USER_OF[1]
    cluster.run(1)
    cluster.send("impressions", 2, event(1, "earlier", cluster.wall_ms))
    cluster.send("users", 2, {"user": user, "attributes": {"age": 30}})
    cluster.now += 0.5
    cluster.send("users", 1, None, user.encode(), [(FORGET_HEADER, b"")])
    cluster.run(3, [0, 1])
    assert not cluster.forgotten
    while not cluster.forgotten:
        assert cluster.now < 10
        cluster.run(0.1)
    assert [kind for kind, *_ in cluster.applied[1]] == [PROFILE, PROFILE, IMPRESSION]


def test_a_commit_that_does_not_join_erases_nobody_whose_late_event_waits(cluster):
    user, inputs = USER_OF[1], cluster.inputs[1]
    cluster.send("users", 1, None, user.encode(), [(FORGET_HEADER, b"")])
    cluster.fetch(1)
    cluster.send("clicks", 1, event(1, "late", cluster.wall_ms))
    for _ in range(5):
        cluster.run(0.1, [0, 2])
        cluster.fetch(1)
        cluster.reported[1] = inputs.frontier()
    inputs.merge.clock = cluster.wall_ms
    inputs.release(merged=False)
    assert not inputs.pop_forgotten()
    cluster.commit(1)
    assert cluster.items(1) == ["late"] and cluster.forgotten == [user]


def test_reading_stops_short_of_a_stray_until_there_are_topics_for_copies():
    cluster = Cluster(replace(LAYOUT, has_copies=False))
    for value in event(0, "own", 100), b"bad", event(1, "stray", 200), b"not reached":
        cluster.send("clicks", 0, value)
    for _ in range(2):
        cluster.fetch(0)
    cluster.commit(0)
    assert cluster.inputs[0].misplaced == "clicks partition 0 offset 2"
    assert len(cluster.topics["dead-letters", None]) == 1
    assert cluster.inputs[0].offsets().checked[CLICK] == 2
