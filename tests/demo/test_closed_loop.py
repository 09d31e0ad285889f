"""Policies in the closed loop. The worlds are simulated, and small."""

from dataclasses import replace

import pytest

from benchmarks import closed_loop
from freshrank.demo.loop import Outcome, play
from freshrank.demo.simulation import Feed
from freshrank.demo.worlds import WORLDS


def compare(world, rounds, *names, **settings):
    found = closed_loop.compare(world, 0, rounds, names, settings)
    return {name: (gain, outcome) for name, gain, outcome in found}


def test_the_yardsticks_are_0_and_1_and_the_hand_built_policies_lie_between():
    names = "random", "trending", "bandit", "insider", "oracle"
    found = compare(WORLDS["shop"].scaled(0.05), 90, *names, "neighbours")
    gains = [found[name][0] for name in names]
    assert gains == sorted(gains) and (gains[0], gains[-1]) == (0, 1)
    assert 0 < found["neighbours"][0] < found["insider"][0] < 0.6
    oracle = found["oracle"][1]
    assert oracle.repeats > 0.2 * oracle.shown  # in a shop, they pay
    assert oracle.new_p_click == pytest.approx(oracle.new_chance)
    assert oracle.repeat_p_click == pytest.approx(oracle.repeat_chance)


def test_the_lists_that_wait_beat_trending_with_the_default_settings():
    keen = {"base": -2.2, "taste": 1.4, "quality": 0.4, "hatred": 0.5}
    world = replace(WORLDS["news"], users=80, items=600, visitors=30, **keen)
    (theirs, trending), (ours, topic) = compare(world, 36, "trending", "topic").values()
    assert ours > theirs + 0.05
    assert topic.expected_dislikes < 0.7 * trending.expected_dislikes


@pytest.mark.parametrize("name", ["request", "untold"])
def test_freshrank_learns_every_event_that_it_is_told_of(name):
    feed = Feed(WORLDS["news"].scaled(0.05))
    with closed_loop.embedded(name, feed, {"model": "ftrl", "learned_retrieval": False}) as policy:
        total = Outcome.total(play(feed, policy, 5))
        learned = policy.learner.status().learned
    assert total.clicks and total.dislikes
    told = total.dislikes if name == "request" else 0
    assert (learned.impressions, learned.clicks, learned.dislikes) == (*total[:2], told)
