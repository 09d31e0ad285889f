import numpy as np
import pytest

from freshrank.models.features.counters import Counters
from freshrank.models.features.crosses import BIAS, ITEM, LASTING, Features
from freshrank.models.linear.blocks import blocks_of
from freshrank.models.linear.targets import Targets
from freshrank.schema.features import Operation, Schedule
from freshrank.schema.heads import BUILT_IN
from freshrank.schema.keys import key_of

(BLOCK,) = blocks_of(BUILT_IN)
SEEN, CLICK_ODDS, DISLIKE_ODDS = range(3)  # of each group's inputs


def features(items):
    keys = np.array([key_of(name) for item in items for name in ("bias", item)])
    groups = np.tile(np.int8([BIAS, ITEM]), len(items))
    return Features(np.arange(0, len(keys) + 1, 2), keys, groups, np.ones(len(keys), np.float32))


def count(counters, items, clicks, operation=Operation.LEARN):
    labels = np.zeros((len(items), len(BUILT_IN)), np.float32)
    labels[:, 0] = clicks
    schedule = Schedule(np.full(len(items), operation, np.int8), np.arange(len(items)), labels)
    logged = np.zeros((len(items), counters.layout.width), np.float32)
    counters.walk(features(items), np.zeros(len(items), np.int64), Targets.plain(schedule), logged)
    return logged


def described(counters, item):
    logged = count(counters, [item], [0], Operation.PREDICT)
    return logged[0, : counters.layout.seen(LASTING)].reshape(LASTING, -1)[ITEM]


def test_an_item_is_described_against_the_overall_rate():
    counters = Counters(1024, BLOCK)
    count(counters, ["loved"] * 10 + ["dull"] * 10 + ["rare"], [1] * 10 + [0] * 10 + [1])
    loved, dull, rare, unseen = (described(counters, n) for n in ("loved", "dull", "rare", "new"))
    assert loved[SEEN] == dull[SEEN] > rare[SEEN] > 0
    assert loved[CLICK_ODDS] > rare[CLICK_ODDS] > 0 > dull[CLICK_ODDS]
    assert loved[DISLIKE_ODDS] == dull[DISLIKE_ODDS]
    assert not unseen.any()


def test_a_correction_counts_as_if_the_click_had_come_on_time():
    on_time, late = Counters(1024, BLOCK), Counters(1024, BLOCK)
    count(on_time, ["a", "a", "b"], [1, 0, 0])
    count(late, ["a", "a", "b"], [0, 0, 0])
    count(late, ["a"], [1], Operation.CORRECT)
    np.testing.assert_array_equal(described(late, "a"), described(on_time, "a"))


def test_an_undo_counts_as_if_the_click_had_never_come():
    never, undone = Counters(1024, BLOCK), Counters(1024, BLOCK)
    count(never, ["a", "a", "b"], [0, 0, 1])
    count(undone, ["a", "a", "b"], [1, 0, 1])
    count(undone, ["a"], [-1], Operation.CORRECT)
    np.testing.assert_array_equal(described(undone, "a"), described(never, "a"))


@pytest.mark.parametrize("change", [1, -1])
def test_corrections_with_nothing_left_to_correct_keep_the_inputs_finite(change):
    counters = Counters(1024, BLOCK)
    count(counters, ["a"], [0])
    count(counters, ["a", "forgotten"] * 50, [change] * 100, Operation.CORRECT)
    assert np.isfinite(count(counters, ["a"], [0], Operation.PREDICT)).all()
    assert not described(counters, "forgotten").any()


def test_a_full_table_evicts_the_rare_and_a_newcomer_inherits_nothing():
    counters, fresh = Counters(4, BLOCK), Counters(1024, BLOCK)
    items = [name for n in range(200) for name in ("hit", f"rare-{n}")]
    count(counters, items, [1, 0] * 200)
    count(fresh, items, [1, 0] * 200)
    assert described(counters, "hit")[CLICK_ODDS] > 0
    assert not described(counters, "rare-0").any()
    assert described(counters, "rare-199")[SEEN] == described(fresh, "rare-199")[SEEN]


def test_a_busy_counter_becomes_a_moving_average():
    counters = Counters(1024, BLOCK)
    count(counters, ["a"] * 100_000, [0] * 100_000)
    settled = described(counters, "a")[SEEN]
    count(counters, ["a"] * 50_000, [1] * 50_000)
    assert described(counters, "a")[SEEN] == pytest.approx(settled)
    busiest = counters.table.values[counters.table.values["seen"].argmax()]
    assert busiest["hits"][0] / busiest["seen"] > 0.8
