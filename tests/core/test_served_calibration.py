"""The gauge of the `p_click` that was served in first place. The feeds are simulated."""

import numpy as np
import pytest

from freshrank import Learner
from freshrank.core.serving import calibration
from freshrank.core.serving.served_clicks import ServedClicks
from freshrank.messages import DAY_MS, Ranking, ScoredItem
from tests.driver import small_settings
from tests.simulated_log import START_MS

ITEMS = list("abcdefghij")


@pytest.fixture
def learner():
    with Learner(small_settings(model="ftrl", learned_retrieval=False, window="1s")) as made:
        yield made


def serve(learner, user, item, p_click, as_of=0):
    entry = ScoredItem(item, score=p_click, p_click=p_click, p_dislike=0)
    learner.shell.partition.served.note([Ranking(user, [entry], 0, as_of)])


def counted(learner):
    learner.drain()
    return pytest.approx(tuple(learner.shell.partition.served.clicks), abs=0.01)


@pytest.mark.parametrize(("is_cached", "low", "high"), [(True, 1.7, 3), (False, 0.8, 1.25)])
def test_it_catches_stale_lists_that_the_overall_figure_misses(learner, is_cached, low, high):
    rng, times = np.random.default_rng(0), iter(range(START_MS, START_MS + DAY_MS, 2000))

    def visit(lists, chance_of_a):
        now = next(times)
        for user, items in lists.items():
            learner.impression(user, items, ts=now)
            for item in items:
                if rng.random() < (chance_of_a if item == "a" else 0.1):
                    learner.click(user, item, ts=now + 1)
        learner.advance(now + 1500)

    def ask(user):
        return [entry.item for entry in learner.rank(user, ITEMS).items]

    for group in range(8):
        visit({f"early-{group}-{n}": ITEMS for n in range(50)}, 0.7)
    groups = [[f"user-{group}-{n}" for n in range(50)] for group in range(14)]
    cached = {user: ask(user) for users in groups for user in users} if is_cached else {}
    for group in range(16):  # the item cools, and the model follows
        visit({f"later-{group}-{n}": ITEMS for n in range(50)}, 0.3)
    for users in groups:
        visit({user: cached.get(user) or ask(user) for user in users}, 0.3)

    status = learner.status()
    assert 0.9 < status.calibration["click"] < 1.1
    assert low < status.served_calibration < high
    assert status.served_clicks > 150


def test_an_impression_is_matched_to_the_list_from_before_it(learner):
    serve(learner, "ann", "a", 0.9, as_of=START_MS - 9)
    serve(learner, "ann", "a", 0.5, as_of=START_MS - 5)
    serve(learner, "ann", "other", 0.7, as_of=START_MS - 5)
    serve(learner, "ann", "a", 0.1, as_of=START_MS)  # a worker ranks before it applies
    serve(learner, "bob", "a", 0.3)
    for user, items in ("ann", ["a", "b"]), ("ann", ["a", "b"]), ("bob", ["b", "a"]), ("eve", "a"):
        learner.impression(user, items, ts=START_MS, id="only-once")
    for user, item in ("ann", "b"), ("bob", "a"), ("bob", "b"), ("eve", "a"):
        learner.click(user, item, ts=START_MS + 1)
    assert counted(learner) == (0.5, 0)
    assert learner.status().served_calibration is None

    learner.click("ann", "a", ts=START_MS + 60_000)
    assert counted(learner) == (0.5, 1)
    learner.action("ann", "a", "click", undo=True, ts=START_MS + 61_000)
    assert counted(learner) == (0.5, 0)


def test_a_published_list_counts_and_an_erased_user_does_not(learner):
    learner.item("a")
    learner.impression("ann", ["b"], ts=START_MS)
    learner.advance(START_MS + 5000)
    first = learner.published("ann").items[0]
    serve(learner, "bob", "a", 0.4)
    for user, item in ("ann", first.item), ("bob", "a"):
        learner.impression(user, [item], ts=START_MS + 6000)
    learner.advance()
    learner.shell.learn(learner.shell.partition.forget(["bob"]))
    learner.impression("bob", ["a"], ts=START_MS + 7000)
    assert counted(learner) == (first.p_click, 0)


def test_past_its_bound_it_samples_users_and_keeps_the_lists_that_wait_longest(learner):
    served, users = learner.shell.partition.served, 4 * calibration._MAX_USERS
    for n in range(users):
        serve(learner, f"user-{n}", "a", 0.01)
    assert len(served._firsts) <= calibration._MAX_USERS
    for n in range(800):
        learner.impression(f"user-{n}", ["a"], ts=START_MS)
    learner.drain()
    assert 70 < served.clicks.predicted / 0.01 < 240  # an eighth or a quarter of them


def test_the_partitions_figures_add_up():
    assert ServedClicks.total([]).calibration is None
    assert ServedClicks.total([ServedClicks(8, 2), ServedClicks(7, 4)]).calibration == 2.5
