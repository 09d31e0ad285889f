"""How a worker reads `actions` beside the other topics of a partition."""

from contextlib import closing
from dataclasses import replace

import msgspec
import pytest

from freshrank.config import load_settings
from freshrank.core.joining.partition import Partition
from freshrank.core.serving.queue import Cause
from freshrank.schema.events import ACTION, BLOCK
from freshrank.schema.formats import USERS
from freshrank.state.store import Store
from freshrank.streams.kafka.fetching import Slice
from freshrank.streams.kafka.names import Topics
from freshrank.streams.topics.layout import Layout
from freshrank.streams.worker.inputs import Inputs
from freshrank.streams.worker.offsets import CommittedOffsets
from tests.foreign import record

LAYOUT = Layout(Topics.under(""), 1, "id")
LIKES = {"like": {}}


def opened(layout=LAYOUT, committed=None, **settings):
    committed = committed or CommittedOffsets(USERS.version)
    return Inputs(load_settings(**settings), layout, 0, committed, clock=0)


def fetch(inputs, topics, now=0, most=600):
    """One fetch of what it wants, from topics that hold these values."""
    for (topic, _), start in inputs.wanted().items():
        values = topics.get(topic, [])
        end = min(start + most, len(values))
        records = [replace(record(values[at], topic), offset=at) for at in range(start, end)]
        inputs.read(topic, Slice(start, end, records, at_end=end == len(values)), now)


def event(ts, user="ann", **more):
    return {"user": user, "item": "a", "ts": ts, **more}


@pytest.mark.parametrize(
    ("feedback", "actions", "released"),
    [({}, [], 3), ({}, [event(5, type="click")], 0), (LIKES, [], 0)],
    ids=["unused", "in use", "expected"],
)
def test_an_unused_topic_holds_nothing_back(feedback, actions, released):
    inputs = opened(feedback=feedback)
    topics = dict.fromkeys(["impressions", "clicks", "dislikes"], (event(10), event(20)))
    for _ in range(2):
        fetch(inputs, topics | {"actions": actions})
    assert inputs.knows_dislikes
    assert len(inputs.release()[0].rows) == released


def test_a_dislike_deep_in_a_backlog_of_actions_blocks_before_any_list_and_counts_once():
    inputs = opened(feedback=LIKES)
    actions = [event(ts, "bob", type="like") for ts in range(3000)] + [event(3000, type="dislike")]
    while not inputs.knows_dislikes:
        fetch(inputs, {"actions": actions})
    assert inputs.merge.waiting() == 600
    assert inputs.unapplied(["ann"]).rows["kind"].tolist() == [BLOCK]
    assert inputs.queue.first(Cause.DISLIKED, 9) == ["ann"]

    while inputs.is_behind:
        fetch(inputs, {"actions": actions})
    fetch(inputs, {"actions": actions}, now=60)
    assert inputs.release()[0].rows["offset"].tolist() == list(range(3001))
    assert not len(inputs.unapplied(["ann"]).rows)


def test_a_dislike_and_its_undo_are_urgent_and_declared_kinds_wait_behind_clicks():
    inputs = opened(feedback=LIKES)
    actions = [
        event(1, "liking", type="like"),
        event(1, "clicking", type="click"),
        event(2, "disliking", type="dislike"),
        event(3, "undoing", type="dislike", undo=True),
        event("never", "untimely", type="dislike"),
        event("never", "untimely undoing", type="dislike", undo=True),
    ]
    for _ in range(2):
        fetch(inputs, {"actions": actions})
    assert inputs.queue.first(Cause.DISLIKED, 9) == ["disliking", "undoing", "untimely"]
    assert inputs.queue.first(Cause.CLICKED, 9) == ["clicking"]
    assert inputs.queue.first(Cause.OTHER, 9) == ["liking"]
    assert inputs.offsets().dead_letters == 2


@pytest.mark.parametrize(
    "runs", [(LIKES, {}), ({}, LIKES), ({}, {}), (LIKES, {}, LIKES), ({}, LIKES, {})], ids=str
)
def test_an_action_that_waits_while_the_kinds_change_counts_once(runs):
    actions = [event(1, type="click"), event(2, type="like"), event("never", type="dislike")]
    committed, counted = CommittedOffsets(USERS.version), []
    for feedback in runs:  # each stops while the click still waits in the merge
        inputs = opened(committed=committed, feedback=feedback)
        for _ in range(2):
            fetch(inputs, {"actions": actions})
        counted += [msgspec.json.decode(one.value)["offset"] for one in inputs.release()[1]]
        committed = msgspec.convert(msgspec.to_builtins(inputs.offsets()), CommittedOffsets)
        assert committed.applied[ACTION] == 0
    fetch(inputs, {"actions": actions}, now=10)
    rows = inputs.release()[0].rows
    assert sorted(counted + rows["offset"][rows["kind"] != BLOCK].tolist()) == [0, 1, 2]
    assert rows["offset"][rows["kind"] == BLOCK].tolist() == [2]
    assert not inputs.offsets().judged


@pytest.mark.parametrize(("later_ms", "blocked"), [(-500, 1), (500, 0)])
def test_a_refused_dislike_stands_against_undos_from_before_it_was_sent(
    tmp_path, later_ms, blocked
):
    inputs, sent_ms = opened(), 1_700_000_000_000
    undone_at = sent_ms + later_ms
    undo = event(undone_at, type="dislike", undo=True)
    inputs.read("dislikes", Slice(0, 1, [record(event("never"), stamp=sent_ms)], at_end=True), 0)
    for now in 0, 0, 10:
        fetch(inputs, {"actions": [undo], "dislikes": [None]}, now)
    with closing(Store(tmp_path)) as store:
        partition = Partition(store, load_settings())
        previewed = partition.serving_features(["ann"], inputs.unapplied(["ann"]))
        assert previewed.excluded.sizes == blocked
        partition.apply(inputs.release()[0], inputs.merge.clock)
        assert inputs.merge.clock == undone_at
        assert partition.serving_features(["ann"]).excluded.sizes == blocked


@pytest.mark.parametrize(
    ("feedback", "offset", "stalls"), [({}, 0, []), (LIKES, 0, ["why"]), ({}, 7, ["why"])]
)
def test_an_unread_topic_is_a_stall_only_where_actions_are_missed(feedback, offset, stalls):
    layout = replace(LAYOUT, unread=frozenset({"actions"}), why_unread="why")
    committed = CommittedOffsets(USERS.version, {ACTION: offset})
    committed.arrange(layout, 0)
    inputs = opened(layout, committed, feedback=feedback)
    for _ in range(2):
        fetch(inputs, {})
    assert inputs.knows_dislikes
    assert inputs.stalls.sentences() == stalls
    inputs.offsets().arrange(LAYOUT, 0)  # it can be read again
    assert committed.applied[ACTION] == offset


def test_offsets_stay_with_the_topic_that_they_count_in():
    spare = replace(LAYOUT, topics=replace(LAYOUT.topics, actions="native-actions"))
    committed = CommittedOffsets(USERS.version, {ACTION: 7}, {ACTION: 9})
    committed.arrange(spare, 0)
    committed.reconcile(ACTION, ("native-actions", 0), "y", range(20))
    assert (committed.applied, committed.checked) == ({ACTION: 0}, {ACTION: 0})
    committed.applied[ACTION] = 3
    committed.arrange(replace(spare, reshaped=frozenset({"native-actions"})), 0)
    assert committed.copying.offsets == {"actions": {0: 7}, "native-actions": {0: 3}}
    assert (committed.applied, committed.copying.checked["actions"]) == ({}, 9)
