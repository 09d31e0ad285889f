"""Similar items, anchors and pages, on simulated items whose clusters are known."""

import numpy as np
import pytest

from freshrank import FreshrankError
from freshrank.core.serving import similarity
from freshrank.schema.queries import MAX_EXCLUDED, MAX_K

ITEMS, CLUSTERS = 240, 12


def cluster_of(item):
    return int(item) % CLUSTERS


def share_related(lists):
    return np.mean(
        [cluster_of(one.item) == cluster_of(item) for item in lists for one in lists[item]]
    )


def names(ranking):
    return [scored.item for scored in ranking.items]


def browse(learner, visits=2500):
    """A visit stays in one of its user's two clusters, but for clicks on what is popular."""
    rng = np.random.default_rng(0)
    popularity = 1 / (1 + rng.permutation(ITEMS))
    for visit in range(visits):
        user = int(rng.integers(200))
        is_near = np.arange(ITEMS) % CLUSTERS == (user + rng.integers(2) * (user // 19)) % CLUSTERS
        chances = popularity * (
            0.75 * is_near / popularity[is_near].sum() + 0.25 / popularity.sum()
        )
        for click, item in enumerate(rng.choice(ITEMS, 3, False, chances)):
            learner.click(user, item, ts=60_000 * visit + 1000 * click)
    learner.drain()


@pytest.mark.parametrize(("learned", "scanned"), [(False, 8192), (True, 8192), (True, 16)])
def test_items_are_related_by_their_clicks_however_popular_others_are(
    new_learner, monkeypatch, learned, scanned
):
    monkeypatch.setattr(similarity, "_SCANNED", scanned)
    learner = new_learner(learned_retrieval=learned)
    browse(learner)
    items = range(0, ITEMS, 5)
    similar = {item: learner.similar(item, 5) for item in items}
    assert share_related(similar) > 0.7  # by chance, 0.08
    for item, found in similar.items():
        scores = [one.similarity for one in found]
        assert len(found) == 5 and str(item) not in dict(found)
        assert scores == sorted(scores, reverse=True) and scores[0] <= 1
    anchored = {item: learner.recommend("new", 5, anchor=item).items for item in items}
    assert share_related(anchored) > 0.65
    assert len(learner.similar(0, 10**9)) < ITEMS


@pytest.mark.parametrize("kind", ["category", "text", "vector"])
def test_an_item_that_nobody_has_clicked_is_related_by_its_content(new_learner, kind):
    learner = new_learner(attributes={} if kind == "category" else {"about": kind})
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(CLUSTERS, 64))

    def describe(item):
        words = [f"w{cluster_of(item)}x{n}" for n in rng.choice(6, 4, False)]
        about = {
            "category": f"c{cluster_of(item)}",
            "text": " ".join(["the", *words, f"any{rng.integers(50)}"]),
            "vector": 3 + centres[cluster_of(item)] + rng.normal(size=64),
        }
        learner.item(item, {"about": about[kind], "lang": "en"})

    for item in range(ITEMS):
        describe(item)
    assert share_related({item: learner.similar(item, 5) for item in range(CLUSTERS)}) > 0.9
    browse(learner, 600)
    new = range(ITEMS, ITEMS + CLUSTERS)
    for item in new:
        describe(item)
    assert share_related({item: learner.similar(item, 5) for item in new}) > 0.9
    assert share_related({item: learner.recommend(0, 5, anchor=item).items for item in new}) > 0.9
    # A few clicks say little, but already count.
    assert share_related({item: learner.similar(item, 5) for item in range(0, ITEMS, 5)}) > 0.8


def test_attributes_that_say_nothing_of_an_item_give_way_to_its_clicks(learner):
    rng = np.random.default_rng(0)
    for item in range(ITEMS):
        learner.item(item, {"shop": f"s{rng.integers(30)}", "year": rng.integers(10)})
    browse(learner)
    assert share_related({item: learner.similar(item, 5) for item in range(0, ITEMS, 5)}) > 0.65


def test_related_items_are_ordered_for_the_user_and_the_usual_ones_follow(learner):
    for item in range(4):
        learner.item(item, {"series": "saga"})
    for visit in range(300):
        learner.impression(f"u{visit}", [1, 2, 3, "hit", "a", "b"], ts=1000 * visit)
        for item in ["hit", 3][: 1 + visit % 2]:
            learner.click(f"u{visit}", item, ts=1000 * visit + 1)
    learner.dislike("ann", 1, ts=300_000)
    learner.drain()
    assert names(learner.recommend("ann", 3, anchor=0)) == ["3", "2", "hit"]
    assert names(learner.recommend("ann", 1, anchor=0)) == ["3"]
    assert learner.recommend("ann", anchor="unheard-of") == learner.recommend("ann")


@pytest.mark.parametrize("anchor", [None, 0])
def test_pages_stay_full_and_never_repeat_up_to_the_limit(new_learner, anchor):
    learner = new_learner(lists={"where": "item.stock > 0", "max_per": {"author": 2}})
    for item in range(12_000):
        learner.item(item, {"author": f"a{item // 8}", "stock": item % 2, "shelf": item % 7})
    browse(learner, 100)
    served = []
    while len(served) <= MAX_EXCLUDED:
        page = names(learner.recommend(3, MAX_K, exclude=served, anchor=anchor))
        assert len(page) == MAX_K
        assert np.bincount([int(item) // 8 for item in page]).max() <= 2
        served += page
    assert len(set(served)) == len(served) and all(int(item) % 2 for item in served)
    with pytest.raises(FreshrankError, match=f"<= {MAX_EXCLUDED}"):
        learner.recommend(3, exclude=served)
    first = learner.recommend(3)
    assert {*names(learner.recommend(3, exclude=first.items))}.isdisjoint(names(first))
