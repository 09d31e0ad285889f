"""The eligible items and the sources, kept up by changes, against plain sets and lists."""

from collections import Counter, defaultdict
from random import Random

import numpy as np
import pytest

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.candidates import Candidates, fuse
from freshrank.kernels import tables
from freshrank.kernels.columns import Ragged
from freshrank.messages import ItemUpdate
from freshrank.schema.features import CLICKS, UserFeatures
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.stats import Items
from freshrank.state.users.sequences import ServingFeatures
from tests.driver import small_settings

NAMES = {key_of(str(number)): str(number) for number in range(200)}
SETTINGS = small_settings(model="ftrl", learned_retrieval=False, max_items=128)


def unpadded(keys):
    return [key for key in keys.tolist() if key]


def test_a_replica_offers_the_right_items_through_evictions_removals_and_snapshots():
    random, items, catalogue = Random(0), Items(SETTINGS), Catalogue(100)
    replica = ModelBundle(SETTINGS, "cpu")
    candidates = Candidates(replica, catalogue)
    for step in range(60):
        keys = np.array(random.choices(list(NAMES), k=random.choice([1, 8, 60])))
        items.observe(keys, keys % 3 > 0, NAMES)
        for name in random.choices(list(NAMES.values()), k=random.choice([0, 5, 40])):
            catalogue.update(ItemUpdate(name, removed=random.random() < 0.4))
        source = Items(SETTINGS) if step % 20 == 10 else items  # as if rolled back to the start
        whole = step % 10 < 2
        rows = tables.snapshot(source.tables(), tables.SHIPPED if whole else tables.CHANGED)
        tables.mark_shipped(source.tables(), rows)
        tables.load(replica.items.tables(), rows, whole=whole)

        eligible, table = candidates.eligible, source.table.values
        live = table[[key != 0 and key not in catalogue.removed for key in table["key"]]]
        for top, field in ((eligible.trending, "trend"), (eligible.arrivals, "arrival")):
            expected = np.sort(live[live[field] > 0], order=field)["key"][::-1]
            assert replica.items.keys(top(128)).tolist() == expected.tolist()
        everything = {*live["key"], *catalogue.newest(100)}
        assert sorted(eligible.keys) == sorted(everything)
        assert len(eligible) == len(everything)
        assert eligible.holds(np.array(list(NAMES))).tolist() == [k in everything for k in NAMES]
        assert replica.count_items() == (np.count_nonzero(table["key"]), table["high"].sum())
    drawn = Counter(eligible.draw(np.arange(400 * len(eligible))))
    assert drawn.keys() == everything
    assert 320 < min(drawn.values()) <= max(drawn.values()) < 480


def test_coclicks_are_summed_by_share_and_recency_without_the_excluded():
    random, bundle = np.random.default_rng(0), ModelBundle(SETTINGS, "cpu")
    items, keys = bundle.items, keys_of(map(str, range(90)))
    items.observe(keys, np.ones(90, bool), NAMES)
    items.pair(random.choice(keys, 900), random.choice(keys, (900, 4)))
    views = UserFeatures.blank(5, 6)
    views.history[:, CLICKS, :5] = random.choice([*keys, key_of("unknown")], (5, 5))
    excluded = [random.choice(keys, size).tolist() for size in (0, 1, 9, 40, 200)]
    found = Candidates(bundle, Catalogue(1)).sources(
        ServingFeatures(views, Ragged.of(excluded)), 10
    )
    for user, barred in enumerate(excluded):
        sums = Counter()
        for age, slot in enumerate(items.slots(views.history[user, CLICKS])):
            neighbours = items.neighbours.read(slot)[: 48 * (slot >= 0)].tolist()
            for key, weight, _ in neighbours:
                sums[key] += (1 + age) ** -0.5 * weight / (1 + sum(one[1] for one in neighbours))
        best = [sums[key] for key, _ in sums.most_common() if key and key not in barred]
        assert [sums[key] for key in unpadded(found["coclick"][user])] == pytest.approx(best[:20])


@pytest.mark.parametrize("count", [1, 7, 25])
def test_the_blend_matches_a_plain_fusion(count):
    random = np.random.default_rng(count)
    keys = random.random((4, 30, 60)).argsort()[:, :, : 2 * count] + 1
    keys *= np.arange(2 * count) < random.integers(2 * count + 1, size=(4, 30, 1))
    weights, for_new = np.array([1, 0.35, 0.1, 0.02]), count // 7
    blended = fuse(np.stack(keys, axis=1), weights, np.array([0, 0, 0, for_new]), count)
    for user, found in enumerate(blended):
        fused = defaultdict(float)
        for weight, source in zip(weights, keys[:, user], strict=True):
            for rank, key in enumerate(unpadded(source), 20):
                fused[key] += weight / rank
        held = unpadded(keys[3, user])[:for_new]
        others = [key for key in sorted(fused, key=fused.get, reverse=True) if key not in held]
        assert unpadded(found) == others[: count - len(held)] + held
