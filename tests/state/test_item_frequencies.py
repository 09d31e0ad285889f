"""Item frequencies and classes, against a slow reference."""

import math
from itertools import pairwise
from random import Random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from freshrank.kernels import tables
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.stats import HYSTERESIS, Items
from tests.driver import small_settings

SHARE = 0.3137  # no count of items lands exactly on the cut


def observe(items, events):
    names = [name for name, _ in events]
    clicked = np.array([clicked for _, clicked in events], bool)
    items.observe(keys_of(names), clicked, {key_of(name): name for name in names})


def stats(items, names):
    slots = items.slots(keys_of(names))
    return {one.item: one for one in items.stats(slots[slots >= 0])}


def reference(events, half_life, margin=HYSTERESIS):
    """Every count decays at every click; the cut is remade each time clicks grow by an eighth."""
    counts, high, clicks, next_cut, flips = {}, set(), 0, 0, 0
    for name, clicked in events:
        if not clicked:
            continue
        counts = {item: count * 0.5 ** (1 / half_life) for item, count in counts.items()}
        counts[name] = counts.get(name, 0) + 1
        clicks += 1
        if clicks > next_cut:
            next_cut = clicks + min(clicks // 8, 1024)
            was, last = high, len(counts) - 1
            high = {
                item
                for rank, item in enumerate(sorted(counts, key=counts.get))
                if (item in was and rank >= (1 - SHARE - margin) * last)
                or rank > (1 - SHARE + margin) * last
            }
            flips += len(was ^ high)
    return counts, high, flips


def test_a_click_is_worth_half_after_a_half_life_of_other_clicks():
    items = Items(small_settings(frequency_half_life=10))
    observe(items, [("a", True), *[("b", True)] * 10, *[("c", False)] * 99])
    found = stats(items, ["a", "c"])
    assert found["a"].frequency == pytest.approx(0.5)
    assert (found["c"].frequency, found["c"].frequency_class) == (0, "low")


@given(
    seed=st.integers(0, 2**32),
    size=st.integers(1, 800),
    half_life=st.sampled_from([20, 300, 100_000]),
    cuts=st.lists(st.tuples(st.integers(0, 800), st.booleans()), max_size=8),
)
def test_frequencies_and_classes_match_the_reference_across_cuts_and_restarts(
    seed, size, half_life, cuts
):
    random = Random(seed)
    events = [
        (f"item-{int(random.expovariate(0.1)) + n // 100}", random.random() < 0.6)
        for n in range(size)
    ]
    settings = small_settings(frequency_half_life=half_life, frequent_share=SHARE, max_items=8192)
    items = Items(settings)
    for (start, _), (stop, restart) in pairwise([(0, False), *sorted(cuts), (800, False)]):
        observe(items, events[start:stop])
        if restart:
            saved, items = tables.snapshot(items.tables()), Items(settings)
            tables.load(items.tables(), saved, whole=True)

    counts, high, _ = reference(events, half_life)
    names = {name for name, _ in events}
    found = stats(items, names)
    frequencies = {name: one.frequency for name, one in found.items()}
    assert frequencies == pytest.approx({name: counts.get(name, 0) for name in names})
    assert {name for name, one in found.items() if one.frequency_class == "high"} == high


def test_hysteresis_keeps_items_at_the_cut_from_flapping():
    random, names = Random(0), [f"item-{n}" for n in range(60)]
    weights = [math.exp(n / 15) for n in range(60)]
    events = [(name, True) for name in random.choices(names, weights, k=8000)]
    items = Items(small_settings(frequency_half_life=2000, frequent_share=SHARE))
    high, flips = set(), 0
    for start in range(0, len(events), 10):
        observe(items, events[start : start + 10])
        now = {name for name, one in stats(items, names).items() if one.frequency_class == "high"}
        high, flips = now, flips + len(now ^ high)
    assert len(high) <= flips < 0.6 * reference(events, 2000, margin=0)[2]


def test_past_max_items_the_rare_are_evicted_and_the_frequent_keep_their_counts():
    items, listed = Items(small_settings(max_items=64, frequency_half_life=10**12)), {}
    items.track_evictions()
    for round_ in range(20):
        observe(items, [("hit", True)] * 2 + [(f"rare-{round_}-{n}", True) for n in range(50)])
        listed |= items.pop_changes()
    kept = {name: one for name, one in listed.items() if one}
    assert len(kept) == 64
    assert kept.keys() == stats(items, listed).keys()
    assert kept["hit"].frequency == pytest.approx(40)
