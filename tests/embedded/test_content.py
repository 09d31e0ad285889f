"""Text and vectors through a `Learner`, on a made-up feed with two topics."""

import numpy as np
import pytest

from freshrank import InvalidEventError, Learner

START = 1_767_225_600_000
DECLARED = {"title": "text", "emb": "vector"}
SETTINGS = {"model": "ftrl", "learned_retrieval": False, "window": "1s", "explore_share": 0}
SETTINGS |= {"top_k": 5, "candidates": 20, "wide": {"rows": 1 << 18}}
CENTRES = np.random.default_rng(0).normal(size=(2, 384))


def described(name, topic, rng):
    if name == "title":
        return {"title": f"The {('Cats', 'Cars')[topic]} of {rng.integers(1000)}"}
    return {"emb": 20 + CENTRES[topic] + rng.normal(size=384)}


def teach(learner, name, rng):
    """User 0 clicks the even items, and user 1 the odd ones."""
    for n in range(120):
        learner.item(n, described(name, n % 2, rng))
        for user in range(2):
            learner.impression(user, [n], ts=START + 2000 * n)
        learner.click(n % 2, n, ts=START + 2000 * n + 1)
    learner.drain()


@pytest.mark.parametrize("name", DECLARED)
def test_an_item_that_was_never_shown_reaches_the_users_whom_it_suits(name):
    rng = np.random.default_rng(1)
    with Learner(attributes=DECLARED, **SETTINGS) as learner:
        teach(learner, name, rng)
        for n in range(110):
            learner.remove_item(n)
        learner.item("for 0", described(name, 0, rng))
        for n in range(300):  # so that it is not among the newest
            learner.item(f"for 1, {n}", described(name, 1, rng))
        lists = [[one.item for one in learner.recommend(user).items] for user in range(2)]
    assert lists[0][0] == "for 0"
    assert all(item.startswith("for 1") for item in lists[1])


def chances(learner):
    return {one.item: one.p_click for one in learner.rank(0, ["even", "odd"]).items}


def test_vectors_survive_saving_and_a_declaration_can_be_taken_back_and_added(tmp_path):
    rng = np.random.default_rng(1)
    with Learner(attributes=DECLARED, **SETTINGS) as learner:
        teach(learner, "emb", rng)
        learner.item("even", described("emb", 0, rng))
        learner.item("odd", described("emb", 1, rng))
        before = chances(learner)
        why = learner.rank(0, ["even"], explain=True).items[0].explanation.wide
        learner.save(tmp_path / "state")
    assert before["even"] > 0.7 > 0.3 > before["odd"]
    assert "user × topics" in [one.feature for one in why]
    with Learner.load(tmp_path / "state") as loaded:
        assert chances(loaded) == before
    with Learner.load(tmp_path / "state", attributes=DECLARED | {"more": "vector"}) as loaded:
        assert chances(loaded) == before
    with Learner.load(tmp_path / "state", attributes={}) as loaded:
        assert chances(loaded)["even"] == chances(loaded)["odd"]
        assert loaded.status().learned.impressions == 240


def test_a_querys_words_and_a_profiles_values_match_an_items_at_once():
    with Learner(attributes={"title": "text", "query": "text"}, **SETTINGS) as learner:
        for n in range(100):
            learner.item(n, {"title": f"all about w{n}", "lang": f"l{n}"})
            learner.user(n, {"speaks": f"l{n}", "bio": n})
            context = {"query": f"W{n}?"}
            learner.impression(n, [n, (n + 50) % 100], ts=START + 2000 * n, context=context)
            learner.click(n, n, ts=START + 2000 * n + 1)
        learner.drain()
        learner.item("a", {"title": "all about yaks", "lang": "cy"})
        learner.item("b", {"title": "all about emus", "lang": "eu"})
        learner.user("ann", {"speaks": "eu"})
        ranked = learner.rank("ann", ["a", "b"], explain=True).items[0]
        assert (ranked.item, ranked.explanation.wide[0].feature) == ("b", "user.speaks = item.lang")
        ranked = learner.rank("bob", ["a", "b"], context={"query": "Emus"}, explain=True).items[0]
        assert ranked.item == "b"
        assert ranked.explanation.wide[0].feature == "context.query = item.title"


def test_a_bad_vector_is_refused_at_the_call():
    with Learner(attributes=DECLARED, **SETTINGS) as learner:
        learner.item("a", {"emb": np.ones(4096, np.float32)})
        learner.user("ann", {"emb": [0.5, 1]})
        for call, message in [
            (lambda: learner.item("b", {"emb": [1, 2]}), "item.emb has 2 numbers, but .* 4096"),
            (lambda: learner.user("ann", {"emb": [0.5, np.nan]}), "it holds nan"),
            (lambda: learner.rank("ann", ["a"], context={"emb": ["x"]}), "give only numbers"),
            (lambda: learner.item("b", {"e": np.ones(384)}), 'declare e = "vector"'),
        ]:
            with pytest.raises(InvalidEventError, match=message):
                call()
