"""`[objective]` and `predicted`, through the Learner. The feeds here are simulated."""

import msgspec
import numpy as np
import pytest

from freshrank import Learner
from freshrank.config import load_settings
from freshrank.core.serving import explanations
from freshrank.demo.loop import InProcess, play
from freshrank.demo.simulation import Feed
from freshrank.demo.worlds import World
from freshrank.errors import FreshrankError
from freshrank.messages import Ranking
from freshrank.web.operations import Operation, openapi
from tests.driver import small_settings

KINDS = {"like": {}, "watch_ms": {"value": True}}
SLATE = 5
# Only an item's own appeal counts, and the most clicked quarter are the clickbait.
WORLD = World(
    users=200,
    items=60,
    visitors=40,
    slate=SLATE,
    base=-1.2,
    quality=1,
    fatigue=1,
    skew=0,
    **dict.fromkeys(["turnover", "taste", "mood", "ageing", "tagged", "profiled", "hatred"], 0),
)
ITEMS = [Feed(WORLD).items[slot] for slot in np.argsort(-Feed(WORLD).click_chances()[0])]
CLICKBAIT = set(ITEMS[:15])


class Watched(InProcess):
    """Clickbait is loud, is watched for a tenth as long, and is never liked."""

    def describe(self, items, users):
        for one in items:
            self.learner.item(one.item, {"style": "loud" if one.item in CLICKBAIT else "calm"})

    def deliver(self, activity, until_ms):
        random = np.random.default_rng(until_ms)
        for click in activity.clicks:
            is_bait, ts = click.item in CLICKBAIT, click.ts + 400
            watched = random.lognormal(np.log(2000 if is_bait else 20_000), 1)
            self.learner.action(click.user, click.item, "watch_ms", value=watched, ts=ts)
            if not is_bait and random.random() < 0.3:
                self.learner.action(click.user, click.item, "like", ts=ts)
        super().deliver(activity, until_ms)


@pytest.fixture(scope="module", params=["ftrl", "dfn"])
def folder(request, tmp_path_factory):
    """A model that has learned from its own lists, which were made for clicks."""
    folder = tmp_path_factory.mktemp("saved") / "state"
    chosen = {"top_k": SLATE, "candidates": 40, "explore_share": 0.3}
    settings = small_settings(
        model=request.param, learned_retrieval=False, feedback=KINDS, **chosen
    )
    with Learner(settings) as learner:
        list(play(Feed(WORLD), Watched(learner, learner.recommend), 20))
        learner.drain()
        learner.save(folder)
    return folder


def clickbait_share(learner):
    lists = [learner.recommend(f"newcomer-{n}").items for n in range(20)]
    return np.mean([entry.item in CLICKBAIT for entries in lists for entry in entries])


def test_an_objective_on_watch_time_more_than_halves_clickbait_with_no_retraining(folder):
    shares, predictions = [], []
    for objective in ({}, {"watch_ms": 1}):
        with Learner.load(folder, objective=objective, explore_share=0.05) as learner:
            shares.append(clickbait_share(learner))
            predictions.append(
                {one.item: one.predicted for one in learner.rank("ann", ITEMS).items}
            )
    assert shares[0] > 0.6
    assert shares[1] < shares[0] / 2
    assert predictions[0] == predictions[1]


def test_the_score_is_the_weighted_sum_and_orders_a_list_even_below_zero(folder):
    weights = {"click": -3, "dislike": -10, "like": 4, "watch_ms": -0.01}
    exploring = {"explore_share": 0.5, "optimism": 0}  # with it, a list is not strictly by score
    with Learner.load(folder, objective=weights, top_k=30, **exploring) as learner:
        listed, ranked = learner.recommend("ann"), learner.rank("ann", ITEMS).items
    assert len(listed.items) == 30
    assert msgspec.json.decode(msgspec.json.encode(listed), type=Ranking) == listed
    for entry in [*listed.items, *ranked]:
        predicted = {"click": entry.p_click, "dislike": entry.p_dislike, **entry.predicted}
        assert entry.score == pytest.approx(
            sum(weights[kind] * predicted[kind] for kind in weights)
        )
        assert entry.score < 0
        assert (entry.propensity is not None) == entry.explored
    assert any(entry.explored for entry in listed.items)
    for entries in (listed.items, ranked):
        scores = [entry.score for entry in entries if not entry.explored]
        assert scores == sorted(scores, reverse=True)


def test_without_an_objective_the_declared_kinds_do_not_touch_the_score(folder):
    with Learner.load(folder) as learner, Learner.load(folder, feedback={}) as plain:
        with_kinds, without = (one.rank("ann", ITEMS).items for one in (learner, plain))
    assert [one.score for one in with_kinds] == pytest.approx([one.score for one in without])
    assert b"predicted" not in msgspec.json.encode(without)


def test_an_explanation_covers_the_declared_kinds(folder, monkeypatch):
    monkeypatch.setattr(explanations, "LARGEST", 100)
    with Learner.load(folder) as learner:
        (entry,) = learner.rank("ann", [ITEMS[0]], explain=True).items
    (loud,) = (one for one in entry.explanation.wide if one.feature == "item.style=loud")
    assert loud.feedback.keys() == KINDS.keys()
    assert max(loud.feedback.values()) < 0 < loud.click


def test_the_openapi_document_describes_predicted_and_the_explanation_of_it():
    document = openapi([Operation("/list", clickbait_share, Ranking)])
    schemas = document["components"]["schemas"]
    numbers = {"type": "object", "additionalProperties": {"type": "number"}}
    assert numbers in schemas["ScoredItem"]["properties"]["predicted"]["anyOf"]
    assert numbers in schemas["Contribution"]["properties"]["feedback"]["anyOf"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"objective": {"share": 1}}, r"Declare it as \[feedback.share\]"),
        ({"objective": {"click": 0}}, "would order nothing"),
        ({"objective": {"click": -1e300}}, "the limit is 1e"),
        (
            {
                "feedback": {"x" * 30 + str(n): {} for n in range(14)},
                "top_k": 1000,
                "candidates": 1000,
            },
            "lower top_k to 623",
        ),
    ],
)
def test_settings_that_could_not_make_a_list_are_refused(given, cause):
    with pytest.raises(FreshrankError, match=cause):
        load_settings(**given)
