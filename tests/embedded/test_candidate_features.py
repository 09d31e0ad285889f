"""Features that come with a candidate are learned, and leave rows without any as they were."""

import json
from types import SimpleNamespace

import numpy as np
import pytest

from freshrank import Learner
from freshrank.errors import InvalidEventError
from freshrank.messages import MAX_VALUES
from freshrank.schema.event_batches import decode_events
from freshrank.schema.events import IMPRESSION, tokens_of

ITEMS, SLATES = 40, 800
QUALITY = np.random.default_rng(1).normal(size=ITEMS)


def chance(logit):
    return 1 / (1 + np.exp(2 - logit))


def simulate(learner, features_of, late_ms=0):
    """A score has the item's quality, which the model learns too, and the fit of the moment."""
    random = np.random.default_rng(0)
    for n in range(SLATES):
        user, ts = f"user-{random.integers(200)}", 2000 * n
        items = random.choice(ITEMS, 10, replace=False)
        scores = QUALITY[items] + random.normal(size=10)
        entries = zip(items.tolist(), map(features_of, scores), strict=True)
        learner.impression(user, [{"item": a, "features": b} for a, b in entries], ts=ts, id=n)
        is_late = random.random(10) < 0.1
        for at in np.flatnonzero(random.random(10) < chance(scores)):
            learner.click(user, items[at], ts=ts + 1 + late_ms * is_late[at], impression=n)
        if n % 100 == 99:
            learner.advance(ts)
    learner.drain()
    return learner


def scored(score):
    return {"retrieval_score": np.exp(score)}


def p_click(learner, entries):
    return {one.item: one.p_click for one in learner.rank("new", entries).items}


@pytest.mark.parametrize("model", ["ftrl", "wide-deep"])
def test_a_number_orders_a_request_and_changes_no_row_that_lacks_it(new_learner, model):
    learner = simulate(new_learner(model=model), scored)
    scores = np.linspace(-2.5, 2.5, 11)
    unknown = [{"item": f"new-{n}", "features": scored(x)} for n, x in enumerate(scores)]
    assert list(p_click(learner, unknown)) == [entry["item"] for entry in reversed(unknown)]

    # An item's quality is in its score already, and must not count twice.
    scores = QUALITY + np.random.default_rng(2).normal(size=ITEMS)
    found = p_click(learner, [{"item": n, "features": scored(x)} for n, x in enumerate(scores)])
    errors = np.array([found[str(n)] for n in range(ITEMS)]) - chance(scores)
    assert np.abs(errors).mean() < 0.03

    plain = simulate(new_learner(model=model), lambda _: None)
    assert p_click(learner, range(ITEMS)) == p_click(plain, range(ITEMS))
    assert learner.recommend("user-1").items == plain.recommend("user-1").items


def test_categories_are_learned_with_late_clicks_and_survive_a_save(new_learner):
    learner = simulate(new_learner(), lambda x: {"source": "good" if x > 0 else "poor"}, 300_000)
    entries = [{"item": source, "features": {"source": source}} for source in ("poor", "good")]
    found = p_click(learner, entries)
    assert found["good"] > 3 * found["poor"]
    explained = learner.rank("new", entries, explain=True).items
    good, poor = (one.explanation.wide[0] for one in explained)
    assert (good.feature, poor.feature) == ("candidate.source=good", "candidate.source=poor")
    assert good.click > 0 > poor.click
    learner.save("state")
    with Learner.load("state") as loaded:
        assert p_click(loaded, entries) == found


def test_one_item_may_come_with_features_and_a_position(learner):
    learner.impression("ann", {"item": "a", "features": {"score": 0.5}}, position=3, ts=0)
    (events,) = learner.shell.inbox.pop()
    assert (events.item_names.tolist(), events.rows["position"].tolist()) == (["a"], [3])
    assert events.features.values.tolist() == tokens_of("candidate", {"score": 0.5})


@pytest.mark.parametrize(
    ("entry", "complaint"),
    [
        ({"features": {"score": 1}}, "missing required field `item`"),
        ({"item": "a", "features": [0.5]}, r"items\[1\].features"),
        ({"item": "a", "features": {"deep": {"score": 1}}}, r"items\[1\].features"),
        ({"item": "a", "features": {"ids": list(range(MAX_VALUES + 1))}}, "257 values"),
    ],
)
def test_a_bad_entry_is_refused_by_a_call_and_in_a_topic(learner, entry, complaint):
    with pytest.raises(InvalidEventError, match=complaint):
        learner.impression("ann", ["b", entry], ts=0)
    slates = ["b", entry], [7, {"item": 8, "features": {"source": "x"}}, {"item": "c"}]
    values = (json.dumps({"user": "ann", "items": items}).encode() for items in slates)
    records = [SimpleNamespace(key=None, value=one, offset=0, timestamp=1) for one in values]
    events, _, ((_, reason),), _ = decode_events(IMPRESSION, records, 1)
    with pytest.raises(ValueError, match=complaint):
        raise reason
    assert events.item_names.tolist() == ["7", "8", "c"]
    assert events.features.sizes.tolist() == [0, 1, 0]


@pytest.mark.parametrize("model", ["ftrl", "wide-deep"])
def test_after_a_cold_start_features_do_not_learn_the_click_rate_again(new_learner, model):
    """A whole window's rows are shown before the first label, and predicted at one half."""
    learner, random = new_learner(model=model, window="1m"), np.random.default_rng(0)

    def entries(items):
        return [{"item": a, "features": {"noise": random.random()}} for a in items]

    for n in range(360):
        user, ts, items = f"user-{n}", 333 * n, random.choice(ITEMS, 10, replace=False).tolist()
        learner.impression(user, entries(items), ts=ts)
        for at in np.flatnonzero(random.random(10) < 0.1):
            learner.click(user, items[at], ts=ts + 1)
    learner.advance(ts)
    with_features, without = (
        np.mean([one.p_click for one in learner.rank("ann", given).items])
        for given in (entries(range(ITEMS)), list(range(ITEMS)))
    )
    assert without < 0.2 and with_features == pytest.approx(without, rel=0.25)
