from itertools import pairwise

import msgspec
import numpy as np
import pytest

from freshrank.config import load_settings
from freshrank.core.joining.partition import Partition
from freshrank.core.training.backlog import MAX_RELEASED, MAX_WAITING, Backlog
from freshrank.core.training.progress import Cursor
from freshrank.embedded.inbox import as_events
from freshrank.errors import FreshrankError
from freshrank.kernels.columns import flatten, take
from freshrank.messages import Candidate, Impression
from freshrank.schema.events import IMPRESSION
from freshrank.schema.examples import NO_VIEW, Examples
from freshrank.state.store import Store
from freshrank.streams.kafka.limits import MAX_INTERNAL_BYTES
from freshrank.streams.topics import wire


def shown_at(folder, times, context=None):
    shown = {ts: Candidate(f"i{ts}", {"rank": ts} if ts % 3 else None) for ts in times}
    messages = [Impression(f"u{ts % 7}", [shown[ts]], ts=ts, context=context) for ts in times]
    events = as_events(IMPRESSION, messages)
    events.rows["at"] = events.rows["ts"]
    store = Store(folder)
    examples = Partition(store, load_settings(window="1s")).apply(events, max(times))
    store.close()
    return examples


def content(examples):
    rows = examples.steps["view_row"]
    views = flatten(take(examples.views, rows[rows != NO_VIEW]), "views")
    views |= flatten(take(examples.features, examples.steps["features_row"]), "features")
    steps = examples.steps[["at", "serial", "item", "kind"]].tolist()
    return steps, {name: raw.tobytes() for name, raw in views.items()}, examples.item_names


def test_many_large_examples_travel_in_messages_that_kafka_accepts(tmp_path):
    examples = shown_at(tmp_path, range(6000), {f"field{n}": n for n in range(256)})
    messages = list(wire.encode_examples(wire.Announced(examples, 5999, idle=True)))
    parts = [wire.decode_examples(message, 20, "examples") for message in messages]

    assert max(map(len, messages)) < MAX_INTERNAL_BYTES < sum(map(len, messages))
    assert content(Examples.merged([part.examples for part in parts])) == content(examples)
    assert [part.idle for part in parts] == [False] * (len(parts) - 1) + [True]
    for part, later in pairwise(parts):
        assert part.clock <= later.examples.steps["at"].min()


@pytest.mark.parametrize(
    ("raw", "complaint"),
    [
        (b"{}", "did not write"),
        (None, "did not write"),
        (msgspec.msgpack.encode({"format": 99}), "format 99"),
    ],
)
def test_a_foreign_or_newer_message_is_named(raw, complaint):
    with pytest.raises(FreshrankError, match=complaint):
        wire.decode_examples(raw, 20, "examples")


def times(released):
    return [] if released is None else released.steps["at"].tolist()


def test_the_trainer_waits_for_a_partition_that_is_behind_but_not_for_an_idle_one(tmp_path):
    backlog = Backlog([Cursor(), Cursor()], settle_s=2)
    backlog.add(0, 0, shown_at(tmp_path / "0", [10, 30, 50]), clock=50, idle=False, now=0)
    assert times(backlog.release()) == []

    backlog.add(1, 0, shown_at(tmp_path / "1", [20]), clock=35, idle=False, now=0)
    backlog.note_fetch(1, at_end=True, now=100)
    assert times(backlog.release()) == [10, 20, 30]

    backlog.add(1, 1, Examples.none(20), clock=35, idle=True, now=0)
    backlog.note_fetch(1, at_end=True, now=1)
    assert times(backlog.release()) == []
    backlog.note_fetch(1, at_end=True, now=2)
    assert times(backlog.release()) == [50]


@pytest.mark.parametrize(("present", "released"), [(2000, [10, 30]), (2020, [])])
def test_an_idle_partition_holds_back_only_old_steps_for_long(tmp_path, present, released):
    backlog = Backlog([Cursor(), Cursor()], settle_s=2, present_ms=lambda: present)
    backlog.add(0, 0, shown_at(tmp_path, [10, 30]), 30, False, now=0)
    backlog.add(1, 0, Examples.none(20), clock=0, idle=True, now=0)
    backlog.note_fetch(1, at_end=True, now=0.2)
    assert times(backlog.release()) == released


def test_a_partition_is_ahead_until_the_last_has_committed(tmp_path):
    backlog = Backlog([Cursor(), Cursor()], settle_s=2)
    backlog.add(1, 0, Examples.none(20), clock=20, idle=False, now=0)
    backlog.add(0, 0, shown_at(tmp_path, [10, 990]), clock=1000, idle=False, now=0)
    assert (times(backlog.release()), backlog.is_ahead(500)) == ([10], True)
    backlog.add(1, 1, Examples.none(20), clock=980, idle=False, now=0)
    assert (times(backlog.release()), backlog.is_ahead(500)) == ([], False)


def test_cursors_resume_in_the_middle_of_a_batch(tmp_path):
    examples = shown_at(tmp_path, [10, 30, 50])
    backlog = Backlog([Cursor(), Cursor()], settle_s=2)
    backlog.add(0, 7, examples, clock=50, idle=False, now=0)
    backlog.add(1, 0, Examples.none(20), clock=30, idle=False, now=0)
    assert times(backlog.release()) == [10, 30]

    resumed = Backlog(backlog.cursors(), settle_s=2)
    resumed.add(0, 7, examples, clock=50, idle=False, now=0)
    resumed.add(1, 1, Examples.none(20), clock=99, idle=False, now=0)
    rest = resumed.release()
    assert times(rest) == [50]
    assert np.array_equal(rest.views.facts["ts"], [50])


def test_a_partition_that_fills_just_as_it_ends_is_not_held_back_by_an_idle_one(tmp_path):
    examples = shown_at(tmp_path, range(MAX_WAITING))
    backlog = Backlog([Cursor(), Cursor()], settle_s=2)
    backlog.add(0, 0, examples, clock=MAX_WAITING, idle=True, now=0)
    backlog.add(1, 0, Examples.none(20), clock=-1, idle=True, now=0)
    backlog.note_fetch(0, at_end=True, now=0)
    assert backlog.is_full(0)  # so only the other is fetched from now on
    backlog.note_fetch(1, at_end=True, now=3)
    sizes = [len(times(backlog.release())) for _ in range(4)]
    assert sum(sizes) == len(examples.steps)
    assert max(sizes) <= MAX_RELEASED + 2  # and the steps that share the last one's time
