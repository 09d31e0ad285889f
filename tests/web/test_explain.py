import math

import numpy as np
import pytest
import torch

from freshrank.core.serving import explanations
from freshrank.demo.simulation import Activity
from freshrank.messages import Feedback, Impression, ItemUpdate, UserUpdate
from freshrank.models.rankers.attention import SelfAttention, SelfAttentions
from freshrank.schema import tokens, vocabulary
from tests.web.calls import call


def explained(url, user, items, **context):
    ranked = call(url, "/rank?explain=true", {"user": user, "items": items, **context}).json
    return {entry["item"]: entry for entry in ranked["items"]}


def test_every_wide_feature_is_named_and_they_add_up(make_site, monkeypatch):
    monkeypatch.setattr(explanations, "LARGEST", 100)
    with make_site(0) as (url, _, service):
        # The user and an item share an id, as they do wherever both are numbered.
        items = [
            ItemUpdate("1", {"Topic": "jazz", "price": -2.5}),
            ItemUpdate("2", {"topic": "rock"}),
        ]
        service.describe(items, [UserUpdate("1", {"country": "DE"})])
        for _ in range(5):
            now = service.now_ms()
            shown = [Impression("1", ["2", "1"], ts=now, context={"tab": "home"})]
            service.deliver(Activity([], shown, [Feedback("1", "1", now + 1)], []), now + 2000)
        entries = explained(url, "1", ["1", "2"])
        (blank,) = explained(url, "stranger", ["unheard-of"], context={}).values()

    wide = entries["1"]["explanation"]["wide"]
    clicks = {one["feature"]: one["click"] for one in wide}
    traits = ["item.topic=jazz", "item.price≈-2.5"]
    assert clicks.keys() >= {
        *("item=1", "user=1 × item=1", "item=1 × context.tab=home", "clicked=1 × item=1"),
        *("user=1", "user=1 × context.tab=home", "context.tab=home", "user.country=DE"),
        *(
            f"{left}{trait}"
            for left in ("", "user=1 × ", "context.tab=home × ")
            for trait in traits
        ),
    }
    assert clicks["item.topic=jazz"] > 0
    sizes = [max(abs(one["click"]), abs(one["dislike"])) for one in wide]
    assert sizes == sorted(sizes, reverse=True)
    assert blank["explanation"]["wide"] == blank["explanation"]["attention"] == []
    for entry in entries.values():
        for head in ("click", "dislike"):
            own, base = (math.log(e[f"p_{head}"] / (1 - e[f"p_{head}"])) for e in (entry, blank))
            assert sum(one[head] for one in entry["explanation"]["wide"]) == pytest.approx(
                own - base
            )


def test_words_vectors_profiles_repeats_and_own_features_are_named(make_site, monkeypatch):
    monkeypatch.setattr(explanations, "LARGEST", 1000)
    rng = np.random.default_rng(0)
    with make_site(0, attributes={"title": "text", "bio": "text", "emb": "vector"}) as site:
        url, learner = site[0], site[2].learner
        for n in range(20):
            genre, own = ["jazz", "rock"][n % 2], {"lang": "de", "emb": n % 2 + rng.normal(size=8)}
            learner.item(n, {"title": f"{genre} night {n}", **own})
            learner.user(f"u{n}", {"bio": f"likes {genre} {n}", **own})
        for step in range(300):
            user, items = rng.integers(20), rng.choice(20, 4, False)
            shown = [{"item": item, "features": {"source": "editor"}} for item in items]
            learner.impression(f"u{user}", shown, ts=60_000 * step)
            for item in items[items % 2 == user % 2]:
                learner.click(f"u{user}", item, ts=60_000 * step + 1000)
        learner.user("ann", {"bio": "likes jazz", "lang": "de", "emb": rng.normal(size=8)})
        for minute in 300, 301:
            learner.impression("ann", [0], ts=60_000 * minute)
        learner.click("ann", 0, ts=60_000 * 303)
        learner.advance(60_000 * 306)
        entries = explained(url, "ann", [{"item": 0, "features": {"source": "editor"}}, 1])

    named = {one["feature"] for entry in entries.values() for one in entry["explanation"]["wide"]}
    assert named >= {
        *("item.title=jazz", "user=ann × item.title=jazz", "user.bio = item.title"),
        *("user.lang=de × item.lang=de", "user.lang=de × item=0", "user.lang = item.lang"),
        *("topics", "vectors", "user × topics", "vector · item's vector"),
        "candidate.source=editor",
        "shown 2 times, last 0:05:00 ago; clicked 0:03:00 ago",
    }
    assert not [name for name in named if "#" in name]


@pytest.mark.parametrize("candidates", [["jazz-new"], ["jazz-new", "a", "b"]])
def test_dfn_attends_to_the_click_that_is_like_the_candidate(make_site, candidates):
    with make_site(0, model="dfn") as (url, _, service):
        names = ["rock-1", "jazz-1", "folk-1", "jazz-new", "rock-new"]
        service.describe([ItemUpdate(n, {"topic": n[:4], "by": n[:3]}) for n in names], [])
        now = service.now_ms()
        shown = [Impression("ann", names[:3], ts=now)]
        clicks = [Feedback("ann", name, now + 1 + at) for at, name in enumerate(names[:2])]
        service.deliver(Activity([], shown, clicks, []), now + 2000)
        service.engine.drain()
        entries = explained(url, "ann", candidates) | explained(url, "ann", ["rock-new"])
        plain = call(url, "/rank", {"user": "ann", "items": ["jazz-new"]}).json["items"][0]
        assert explained(url, "stranger", ["a"])["a"]["explanation"]["attention"] == []

    jazz, rock = (
        {
            (one["sequence"], one["item"]): one["weight"]
            for one in entries[name]["explanation"]["attention"]
        }
        for name in ("jazz-new", "rock-new")
    )
    assert jazz["clicks", "jazz-1"] > rock["clicks", "jazz-1"]
    assert jazz["clicks", "jazz-1"] + jazz["clicks", "rock-1"] == pytest.approx(1)
    assert (len(jazz), jazz["unclicks", "folk-1"]) == (3, pytest.approx(1))
    assert plain["score"] == pytest.approx(entries["jazz-new"]["score"], rel=1e-4)


def test_the_targets_weights_match_a_hand_worked_case():
    attention = SelfAttention(size=1, heads=1, length=3)
    with torch.no_grad():
        attention.project.weight.fill_(1)
        attention.recency.copy_(torch.tensor([9, 0, -math.log(2), 0]))
        history, present = torch.tensor([[[0], [math.log(6)], [5]]]), torch.arange(3)[None] < 2
        weights = SelfAttentions.of([attention]).of_target(
            torch.ones(1, 1, 1), history[None], present[None]
        )
    np.testing.assert_allclose(weights.flatten(), [0.25, 0.75, 0], atol=1e-6)


def test_past_a_cap_a_token_is_named_by_its_hash(monkeypatch):
    monkeypatch.setattr(vocabulary, "MAX_VALUES_OF_A_FIELD", 1)
    known, (kept, late) = vocabulary.Vocabulary(), (tokens.category(1 << 40, n) for n in (1, 255))
    known.note(kept, "item.title", "x" * 100)
    known.note(late, "item.title", "late")
    assert known.name(kept, "item") == f"item.title={'x' * 59}…"
    assert known.name(late, "item") == "item.title=#ff"
    assert known.name(tokens.number(2 << 40, 0.5), "user") == "user.#2≈0.5"
