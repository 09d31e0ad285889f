from itertools import pairwise
from random import Random

import pytest

from freshrank.schema.examples import Step


def click_with_gaps(feed, gaps_by_user):
    clicks = [
        (sum(gaps[:n]), user) for user, gaps in gaps_by_user.items() for n in range(len(gaps) + 1)
    ]
    for at, user in sorted(clicks):
        feed.click(user, "a", at=at)
    feed.drain()


@pytest.mark.parametrize(
    ("gaps", "variance"),
    [
        ([10, 20], -1),
        ([10, 20, 60], 1400 / 3),
        ([90 * 86_400, 90 * 86_400 + 1, 90 * 86_400 + 2], 2 / 3),
        ([5000] + [10] * 50, 0),
        ([60] + [10] * 49, 49),
    ],
    ids=["unknown below 3", "by hand", "exact over months", "the 51st is out", "the 50th is in"],
)
def test_the_variance_is_over_the_last_fifty_click_gaps(feed, gaps, variance):
    click_with_gaps(feed, {"ann": gaps})
    assert feed.now("ann").facts["variance"] == pytest.approx(variance)


def test_the_users_with_the_steadiest_gaps_are_uniform(new_feed):
    feed = new_feed(uniform_share=0.3)
    swings = {f"user-{n}": 2**n for n in range(10)}
    click_with_gaps(feed, {u: [1000 - swing, 1000 + swing] * 10 for u, swing in swings.items()})
    assert [feed.now(user).facts["uniform"] for user in swings] == [1] * 3 + [0] * 7


def test_hysteresis_keeps_a_user_at_the_cut_from_flapping(new_feed):
    feed, random = new_feed(uniform_share=0.5), Random(0)
    swings = {f"user-{n}": 100 * 1.02**n for n in range(40)}
    gaps = {u: [round(random.gauss(1000, s)) for _ in range(150)] for u, s in swings.items()}
    click_with_gaps(feed, gaps)

    classes, bare, latest = ({user: [] for user in swings} for _ in range(3))
    for step in feed.steps(Step.CLICKED):
        if (variance := step.view.facts["variance"]) >= 0:
            latest[step.user] = [variance]
            known = [one[0] for one in latest.values() if one]
            bare[step.user].append(sum(one < variance for one in known) < len(known) / 2)
            classes[step.user].append(step.view.facts["uniform"])

    def flips(history):
        return sum(a != b for own in history.values() for a, b in pairwise(own))

    assert 0 < flips(classes) < 0.5 * flips(bare)
