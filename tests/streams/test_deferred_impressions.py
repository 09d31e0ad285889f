import random
from types import SimpleNamespace

import pytest
from aiokafka import TopicPartition

from freshrank.streams.faust_driver import Bundle
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.worker.deferred_impressions import WAIT_S, DeferredImpressions

SHOWN, CLICKED = TopicPartition("impressions", 0), TopicPartition("clicks", 0)


class Reader:
    """Takes a slice only from where it stands, as a partition's inputs do."""

    def __init__(self):
        self.inputs, self.next, self.keys = self, {SHOWN: 0, CLICKED: 0}, []

    def wanted(self):
        return dict(self.next)

    def read(self, topic, fetched, now):
        assert fetched.start == self.next[topic, 0]
        self.next[topic, 0] = fetched.end
        self.keys += [(topic, record.key) for record in fetched.records]

    def keys_of(self, topic):
        return [key for own, key in self.keys if own == topic]


def fetch(deferred, task, now, shown=(), clicked=(), at_end=True):
    starts, slices = deferred.wanted(task), {}
    for tp, keys in (CLICKED, clicked), (SHOWN, shown):
        records = [SimpleNamespace(key=key) for key in keys]
        slices[tp] = Slice(starts[tp], starts[tp] + len(keys), records, at_end)
    deferred.read(Bundle(slices, now), {0: task}, [SHOWN.topic])


@pytest.mark.parametrize(
    ("next_fetch", "is_read"),
    [
        ({"now": 0.01, "clicked": ["bob"]}, False),
        ({"now": 0.01, "clicked": ["ann"]}, True),
        ({"now": 0.01, "clicked": [None]}, True),
        ({"now": 0.01, "clicked": ["bob"], "shown": [None]}, True),
        ({"now": 0.01, "clicked": ["bob"], "at_end": False}, True),
        ({"now": 0.01}, True),
        ({"now": WAIT_S, "clicked": ["bob"]}, True),
    ],
)
def test_an_impression_waits_only_briefly_and_only_for_other_users_feedback(next_fetch, is_read):
    deferred, task = DeferredImpressions(), Reader()
    fetch(deferred, task, 0, shown=["ann"], clicked=["cy"])
    assert task.keys == [("clicks", "cy")]
    fetch(deferred, task, **next_fetch)
    assert (task.keys[1] == ("impressions", "ann")) == is_read


def test_every_record_is_read_once_and_in_order():
    dice, deferred, task = random.Random(0), DeferredImpressions(), Reader()
    shown, clicked = [], []
    for turn in range(300):
        new = [[dice.randrange(40) for _ in range(dice.randrange(4))] for _ in range(2)]
        fetch(deferred, task, turn * 0.02, *new)
        shown, clicked = shown + new[0], clicked + new[1]
        assert task.keys_of("clicks") == clicked
    deferred.read_for(task)
    assert task.keys_of("impressions") == shown


def test_a_partition_that_is_opened_anew_fetches_its_deferred_impressions_again():
    deferred, closed, opened = DeferredImpressions(), Reader(), Reader()
    fetch(deferred, closed, 0, shown=["ann"], clicked=["bob"])
    assert deferred.wanted(opened)[SHOWN] == 0
    fetch(deferred, opened, 1, shown=["ann"])
    assert (closed.keys_of("impressions"), opened.keys_of("impressions")) == ([], ["ann"])
