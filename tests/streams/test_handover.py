"""What a partition leaves to the router when it meets a record of another partition's user."""

from dataclasses import replace

import pytest

from freshrank.config import load_settings
from freshrank.schema.formats import USERS
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.names import Topics
from freshrank.streams.kafka.partitioning import partition_of
from freshrank.streams.topics.layout import FORGET_HEADER, Layout
from freshrank.streams.topics.reports import Handover
from freshrank.streams.worker.inputs import CommittedOffsets, Inputs
from tests.foreign import record

NATIVE = Layout(Topics.under(""), 2, "id")
OURS, THEIRS = (next(u for u in "abcdefgh" if partition_of(u, 2) == n) for n in (0, 1))


def inputs_at(layout, committed):
    committed.applied = dict.fromkeys(range(4), 0)
    return Inputs(load_settings(), layout, 0, committed, clock=0)


def read(inputs, topic, *values, start=0, **more):
    records = [record(value, topic, **more) for value in values]
    numbered = [replace(one, offset=offset) for offset, one in enumerate(records, start)]
    inputs.read(topic, Slice(start, start + len(values), numbered, at_end=True), now=0)


def event(user, ts):
    return {"user": user, "item": "a", "ts": ts}


@pytest.fixture
def committed():
    inputs = inputs_at(NATIVE, CommittedOffsets(USERS.version))
    read(inputs, "users", {"user": OURS})
    read(inputs, "users", None, start=1, key=OURS.encode(), headers=[(FORGET_HEADER, b"")])
    read(inputs, "dislikes", event(OURS, 500))
    read(inputs, "clicks", event(OURS, 100), b"bad", event(THEIRS, 200), b"not reached")
    assert inputs.misplaced == "clicks partition 0 offset 2"
    assert len(inputs.release()[1]) == 1
    left = inputs.offsets()
    left.hand_over(NATIVE.topics)
    return left


def test_the_router_gets_every_waiting_event_and_unfinished_erasure_but_no_dead_letter(committed):
    assert committed.handover == Handover(
        applied={"impressions": 0, "clicks": 0, "dislikes": 0, "users": 1, "actions": 0},
        checked={"impressions": 0, "clicks": 2, "dislikes": 1, "users": 2, "actions": 0},
    )
    assert not committed.forgetting


def test_no_list_goes_out_until_a_dislike_that_was_waiting_has_come_back(committed):
    inputs = inputs_at(replace(NATIVE, routed=True), committed)
    read(inputs, "rekeyed-dislikes")
    read(inputs, "rekeyed-actions")
    assert not inputs.knows_dislikes
    read(inputs, "rekeyed-dislikes", event(OURS, 500))
    assert inputs.knows_dislikes
