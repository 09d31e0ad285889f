"""The factorisation, on simulated users and items that fall into a few hidden groups."""

import numpy as np
import pytest

from freshrank.kernels import tables
from freshrank.kernels.columns import Ragged, take
from freshrank.models.factors import model
from freshrank.schema.features import OWN_ONLY, Batch, Operation, Schedule
from freshrank.schema.keys import keys_of

GROUPS, USERS, ITEMS = 4, 120, 200
USER_KEYS, ITEM_KEYS = (keys_of(f"{side}{n}" for n in range(1000)) for side in "ui")


def new_factors(rows=4096, labels=1 << 16):
    return model.Factors(rows, labels, tables.DroppedUpdates())


def rows_of(users, items, tagged=False):
    batch = Batch.blank(len(users), history=2)._replace(item=ITEM_KEYS[items])
    batch.views.facts["user"] = USER_KEYS[users]
    tags = Ragged.sized(np.ones(len(items), np.int64), 1 + items % GROUPS)
    return batch._replace(attributes=tags) if tagged else batch


def signals(factors, batch):
    logged = np.zeros((len(batch.item), model.WIDTH), np.float32)
    factors.walk(batch, Schedule.predicting(len(logged)), logged, 0, np.ones(len(logged), bool))
    return logged


def teach(factors, batch, clicked, operations=(Operation.PREDICT, Operation.LEARN)):
    logged = np.zeros((len(clicked), model.WIDTH), np.float32)
    row = np.arange(len(clicked)).repeat(len(operations))
    labels = np.column_stack([clicked, 0 * clicked]).astype(np.float32)[row]
    factors.walk(
        batch,
        Schedule(np.resize(np.int8(operations), len(row)), row, labels),
        logged,
        0,
        np.ones(len(row), bool),
    )
    return logged


def impressions(count, tagged=False, seed=0):
    random = np.random.default_rng(seed)
    users, items = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
    clicked = random.random(count) < np.where(users % GROUPS == items % GROUPS, 0.5, 0.05)
    return rows_of(users, items, tagged), clicked


def lead_of_own_group(factors, items=range(ITEMS), tagged=False):
    """In log-odds. The truth is 2.9."""
    users, items = (grid.ravel() for grid in np.meshgrid(range(USERS), items))
    taste = signals(factors, rows_of(users, items, tagged))[:, model.TASTE]
    is_own = users % GROUPS == items % GROUPS
    return taste[is_own].mean() - taste[~is_own].mean()


def test_it_finds_groups_that_no_attribute_names():
    teach(factors := new_factors(), *impressions(20_000))
    assert lead_of_own_group(factors) == pytest.approx(2.9, abs=0.7)


def test_it_finds_none_in_noise():
    batch, clicked = impressions(20_000)
    logged = teach(new_factors(), batch, np.random.default_rng(1).permutation(clicked))
    assert logged[-5000:, model.TASTE].std() < 0.1


def test_an_item_that_was_never_shown_has_the_vector_of_its_attributes():
    teach(factors := new_factors(), *impressions(20_000, tagged=True))
    assert lead_of_own_group(factors, range(ITEMS, 2 * ITEMS), tagged=True) > 1
    assert lead_of_own_group(factors, range(ITEMS, 2 * ITEMS)) == 0


def test_what_has_left_the_ring_is_not_forgotten():
    teach(factors := new_factors(labels=2000), *impressions(60_000))
    assert lead_of_own_group(factors) > 2


def test_it_goes_on_from_the_served_tables_alone():
    teach(first := new_factors(), *impressions(20_000))
    served = {name: table for name, table in first.tables().items() if table.served}
    tables.load((second := new_factors()).tables(), tables.snapshot(served), whole=True)
    teach(second, *impressions(3000, seed=1))
    assert lead_of_own_group(second) == pytest.approx(lead_of_own_group(first), abs=0.3)


def test_tables_that_are_far_too_small_stay_finite():
    logged = teach(new_factors(rows=4, labels=3), *impressions(3000, tagged=True))
    assert np.abs(logged).max() < 10


def test_how_the_steps_are_cut_changes_nothing():
    (batch, clicked), factors = impressions(3000), new_factors()
    parts = np.array_split(np.arange(3000), 7)
    cut = np.vstack([teach(factors, take(batch, rows), clicked[rows]) for rows in parts])
    assert np.array_equal(cut, teach(new_factors(), batch, clicked))


def test_a_late_click_replaces_its_unclick():
    (batch, clicked), factors = impressions(24_000), new_factors()
    for rows in np.array_split(np.arange(24_000), 120):
        teach(factors, take(batch, rows), 0 * clicked[rows])
        teach(factors, take(batch, rows), clicked[rows], [Operation.CORRECT])
    assert lead_of_own_group(factors) > 1.5


def test_a_user_who_has_had_their_say_moves_nobody_else():
    teach(factors := new_factors(), *impressions(5000, tagged=True))
    others = rows_of(np.arange(1, USERS), np.zeros(USERS - 1, int), tagged=True)
    own = rows_of(np.zeros(500, int), np.zeros(500, int), tagged=True)
    before, own_before = signals(factors, others), signals(factors, own)[0]
    teach(factors, own, np.ones(500), [OWN_ONLY + Operation.PREDICT, OWN_ONLY + Operation.LEARN])
    assert np.array_equal(signals(factors, others), before)
    assert signals(factors, own)[0, model.USER_BIAS] > own_before[model.USER_BIAS] + 1


def test_attributes_that_everyone_has_do_not_run_away_with_the_offsets():
    random, count = np.random.default_rng(0), 150_000
    users, items = random.integers(20_000, size=count), random.integers(1000, size=count)
    common = Ragged.sized(np.full(count, 8), np.tile(np.arange(1, 9), count))
    batch = rows_of(0 * users, items)._replace(attributes=common)
    batch.views.facts["user"] = keys_of(map(str, users))
    batch = batch._replace(
        views=batch.views._replace(profile=common._replace(values=common.values + 9))
    )
    keenness = random.normal(size=20_000)[users] + random.normal(size=1000)[items]
    logged = teach(new_factors(1 << 16, 1 << 18), batch, random.logistic(size=count) < keenness)
    assert np.abs(logged[-5000:, model.TASTE]).mean() < 0.2
