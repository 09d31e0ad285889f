"""What makes freshrank's own lists good: fatigue, calibration, the first pass and optimism."""

from dataclasses import replace

import numpy as np
import pytest

from freshrank import Learner
from freshrank.core.serving.optimism import order_hopefully
from freshrank.demo.loop import InProcess, Outcome, play
from freshrank.demo.simulation import Feed
from freshrank.demo.worlds import WORLDS
from freshrank.kernels.columns import Ragged
from freshrank.models.base import Scores
from freshrank.schema.keys import keys_of

SETTINGS = {"model": "wide-deep", "learned_retrieval": False}


@pytest.fixture(scope="module")
def shop():
    """A small simulated shop, after 80 rounds: the learner, the feed and the second half."""
    world = replace(WORLDS["shop"], users=150, items=400, visitors=40, base=-2.4, fatigue=0.7)
    with Learner(**SETTINGS) as learner:
        feed = Feed(world, 0)
        rounds = list(play(feed, InProcess(learner, learner.recommend), 80))
        yield learner, feed, Outcome.total(rounds[40:])


def test_the_first_place_is_calibrated_for_first_showings_and_for_repeats(shop):
    *_, late = shop
    assert late.repeat_chance > 20  # enough to tell
    assert late.new_p_click == pytest.approx(late.new_chance, rel=0.15)
    assert late.repeat_p_click == pytest.approx(late.repeat_chance, rel=0.15)


def test_the_first_pass_finds_most_of_what_the_whole_ranker_would_put_first(shop):
    learner, feed, _ = shop
    shell, found = learner.shell, []
    prescorer, keys = shell.trainer.bundle.model.prescorer, keys_of(feed.items)
    pool = prescorer.pool(keys, shell.catalogue.attributes(keys), optimism=0)
    for user in feed.visitors[:10]:
        serving = shell.partition.serving_features([user])
        first = prescorer.best(pool, serving.views, serving.seen, serving.excluded, 40)
        best = learner.rank(user, list(feed.items)).items[:10]
        found.append(np.isin(keys_of(entry.item for entry in best), first).mean())
    assert np.mean(found) > 0.8  # a tenth by chance


def test_a_page_counts_against_its_items_while_its_window_is_still_open(shop):
    learner, feed, _ = shop
    shown, other = (entry.item for entry in learner.rank("new", list(feed.items)).items[:2])

    def ratio():
        chances = {one.item: one.p_click for one in learner.rank("new", [shown, other]).items}
        return chances[shown] / chances[other]

    before = ratio()
    for _ in range(2):
        learner.impression("new", [shown], ts=learner.clock + 1000)
        learner.advance(learner.clock + 2000)
    assert 0.3 < ratio() / before < 0.75  # the truth is 0.49


def hopeful(scores, hopes, topics, attribute_hope):
    """The order of one user's candidates, after one place that is empty."""
    scores = Scores(np.full((len(scores), 2), 0.2), np.array(scores, float))
    rows, tags = np.arange(-1, len(hopes))[None], Ragged.of([[topic] for topic in topics])
    return (order_hopefully(rows, scores, np.log(hopes), tags, attribute_hope, 10)[0] - 1).tolist()


def test_hope_raises_a_score_as_it_would_the_chance_of_a_click():
    # Odds of 1 to 4 become even, so 0.2 becomes 0.5, and -1 becomes 0.5 too.
    assert hopeful([0.49, 0.2, 0.51], [1, 4, 1], [1, 2, 3], 0) == [2, 1, 0, -1]
    assert hopeful([0.49, -1, 0.51], [1, 4, 1], [1, 2, 3], 0) == [2, 1, 0, -1]


def test_each_entry_spends_some_of_the_hope_in_its_topic():
    # With 0.5 at stake, the second of a topic keeps 89% of its score, and the third 81%.
    scores, topics = [1, 0.99, 0.98, 0.85], [1, 1, 1, 2]
    assert hopeful(scores, [1] * 4, topics, 0.5) == [0, 1, 3, 2, -1]
    assert hopeful(scores, [1] * 4, topics, 0) == [0, 1, 2, 3, -1]


def test_the_order_is_that_of_judging_every_candidate_anew_for_each_place():
    rng, count, k = np.random.default_rng(0), 40, 10
    chances, worth = rng.uniform(0.01, 0.9, count), rng.normal(0.5, 0.5, count)
    hopes, tags = rng.random(count), rng.integers([1, 2, 5], [2, 5, 20], (count, 3))
    expected, left = [], np.full(20, 0.4)
    for position in range(count):
        odds = np.exp(hopes - (0.4 - left[tags]).sum(1))
        values = worth + abs(worth) * (odds / (1 + chances * (odds - 1)) - 1)
        values[expected] = -np.inf
        expected.append(int(values.argmax()))
        left[tags[expected[-1]]] *= 0.7 if position < k else 1
    scores, rows = Scores(np.column_stack([chances, chances]), worth), np.arange(count)[None]
    found = order_hopefully(rows, scores, hopes, Ragged.of(tags.tolist()), 0.4, k)
    assert found[0].tolist() == expected


@pytest.mark.parametrize(("off", "is_sorted"), [({}, False), ({"optimism": 0}, True)])
def test_a_little_known_item_may_stand_above_a_better_score(off, is_sorted):
    clicks = np.random.default_rng(0).random((300, 20)) < np.linspace(0.1, 0.4, 20)
    with Learner(**SETTINGS, **off, explore_share=1e-9, top_k=25) as learner:
        for page, clicked in enumerate(clicks):
            learner.impression(f"u{page}", [f"i{n}" for n in range(20)], ts=1000 * page)
            for n in np.flatnonzero(clicked):
                learner.click(f"u{page}", f"i{n}", ts=1000 * page + 1)
        learner.advance(1_000_000)
        learner.item("unknown", {})
        scores = [entry.score for entry in learner.recommend("ann").items]
    assert (len(scores), scores == sorted(scores, reverse=True)) == (21, is_sorted)
