"""Finding items by their content, on made-up catalogues."""

import numpy as np
import pytest

from freshrank.core.serving import content_index, signature_scans
from freshrank.core.serving.content_index import ContentIndex
from freshrank.kernels.columns import Ragged, concat
from freshrank.messages import ItemUpdate
from freshrank.schema.declared import UNDECLARED, Declared
from freshrank.schema.events import tokens_of
from freshrank.schema.features import CLICKS, DISLIKES, UserFeatures
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.catalogue import Catalogue

DECLARED = Declared.of({"title": "text", "query": "text", "emb": "vector"})
TOPICS, ITEMS = 50, 3000
RNG = np.random.default_rng(0)
CENTRES = RNG.normal(size=(TOPICS, 96))


class Among:
    def __init__(self, names):
        self.keys = keys_of(map(str, names))

    def __len__(self):
        return len(self.keys)

    def holds(self, keys):
        return np.isin(keys, self.keys)


def described(kind, topic, rng=RNG):
    words = [f"w{topic}x{n}" for n in rng.choice(5, 3, replace=False)]
    return {
        "emb": {"emb": (500 + 7 * (CENTRES[topic] + 0.7 * rng.normal(size=96))).tolist()},
        "title": {"title": " ".join(["The", *words, f"any{rng.integers(999)}"])},
        "plain": {"brand": f"b{topic}", "stock": True, "size": f"s{rng.integers(3)}", "kg": 0.5},
    }[kind]


def catalogue_of(kind, count=ITEMS, declared=DECLARED):
    catalogue = Catalogue(10 * ITEMS, declared)
    catalogue.update_all({str(n): described(kind, n % TOPICS) for n in range(count)})
    return catalogue


def topics_of(catalogue, keys):
    return [int(catalogue.name(key)) % TOPICS for key in keys.tolist() if key]


def user_with(clicks=(), dislikes=(), profile=None, context=None):
    user = UserFeatures.blank(1, 20)
    for sequence, items in ((CLICKS, clicks), (DISLIKES, dislikes)):
        user.history[0, sequence, : len(items)] = keys_of(map(str, items))
    return user._replace(
        profile=Ragged.of([tokens_of("user", profile, DECLARED)]),
        context=Ragged.of([tokens_of("context", context, DECLARED)]),
    )


@pytest.fixture(scope="module", params=["emb", "title", "plain"])
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def catalogue(kind):
    return catalogue_of(kind)


def test_the_items_most_like_one_share_its_topic(catalogue):
    index = ContentIndex.of(catalogue)
    found = index.like(key_of("7"), Among(range(ITEMS)), 20)
    assert topics_of(catalogue, found) == [7] * 20
    assert key_of("7") not in found
    assert (np.diff(index.likeness(key_of("7"), found)) <= 1e-6).all()
    assert not len(index.like(key_of("unlisted"), Among(range(ITEMS)), 20))


def test_a_user_gets_the_topics_of_their_clicks_and_not_of_their_dislikes(catalogue):
    index, view = ContentIndex.of(catalogue), Among(range(ITEMS))
    topics = topics_of(catalogue, index.suited(user_with([3, 4]), view, 100)[0])
    assert min(topics.count(3), topics.count(4)) >= 30  # of 60 each
    users = user_with([3, 4]), user_with([3, 4], dislikes=[53, 103])
    before, after = (topics_of(catalogue, index.suited(user, view, 30)[0]) for user in users)
    assert after.count(3) < before.count(3) - 5
    assert not index.suited(user_with(), view, 30).any()


def test_a_profile_or_a_query_finds_items_with_its_values(kind, catalogue):
    traits = {"emb": described("emb", 9), "title": {"query": "W9x1 w9x2"}, "plain": {"likes": "b9"}}
    for side in ("profile", "context"):
        user = user_with(**{side: traits[kind]})
        found = ContentIndex.of(catalogue).suited(user, Among(range(ITEMS)), 20)
        assert topics_of(catalogue, found[0]) == [9] * 20


def test_a_view_that_few_items_pass_is_searched_whole(catalogue, monkeypatch):
    monkeypatch.setattr(content_index, "_SHORTLIST", 1)
    view = Among([*range(20), 2957])
    assert catalogue.name(ContentIndex.of(catalogue).like(key_of("7"), view, 1)[0]) == "2957"


@pytest.mark.parametrize(("rows", "count"), [(0, 5), (3, 5), (500, 1), (500, 77), (500, 500)])
def test_a_shortlist_has_exactly_the_nearest_rows_and_of_equals_the_later(rows, count):
    rng = np.random.default_rng(rows)
    wanted = rng.integers(2**64, size=4, dtype=np.uint64)
    kinds = np.vstack([wanted, ~wanted, rng.integers(2**64, size=(18, 4), dtype=np.uint64)])
    halves = kinds[rng.integers(len(kinds), size=rows)]
    distances = np.unpackbits((halves ^ wanted).view(np.uint8), axis=1).sum(1)
    expected = sorted(range(rows), key=lambda row: (distances[row], -row))[:count]
    assert signature_scans.nearest(halves, wanted, count).tolist() == sorted(expected)[::-1]


def test_users_who_are_searched_together_get_what_each_would_alone(catalogue):
    index, view = ContentIndex.of(catalogue), Among(range(ITEMS))
    users = [user_with([3, 4]), user_with(), user_with(dislikes=[5]), user_with([9], [3])]
    alone = np.vstack([index.suited(user, view, 30) for user in users])
    assert alone.any(1).tolist() == [True, False, False, True]
    np.testing.assert_array_equal(index.suited(concat(users), view, 30), alone)


def test_a_common_category_counts_for_less_than_a_vector():
    catalogue = Catalogue(ITEMS, DECLARED)
    items = {str(n): described("emb", n % TOPICS) | {"size": f"s{n % 3}"} for n in range(900)}
    catalogue.update_all(items)
    found = ContentIndex.of(catalogue).like(key_of("7"), Among(range(900)), 15)
    assert topics_of(catalogue, found) == [7] * 15


def test_it_follows_listings_changes_and_removals():
    catalogue, view = catalogue_of("emb", 0), Among(range(1000))
    index = ContentIndex.of(catalogue)
    for n in range(300):
        catalogue.update(ItemUpdate(str(n), described("emb", n % TOPICS)))
        index.catch_up()
    catalogue.update(ItemUpdate("57", removed=True))
    catalogue.update(ItemUpdate("107", described("emb", 8)))
    catalogue.update(ItemUpdate("999", described("emb", 7)))
    found = index.like(key_of("7"), view, 4)
    assert sorted(map(catalogue.name, found.tolist())) == ["157", "207", "257", "999"]


@pytest.mark.parametrize(("declared", "budget"), [(DECLARED, 256), (UNDECLARED, 1024)])
def test_past_its_budget_a_scan_has_the_newest_and_in_time_all(monkeypatch, declared, budget):
    monkeypatch.setattr(content_index, "_SCANNED", budget)
    catalogue, user, seen = catalogue_of("plain", 1000, declared), user_with([7]), set()
    for second in range(40):
        user.facts["ts"] = 1000 * second
        found = ContentIndex.of(catalogue).suited(user, Among(range(1000)), 10)[0]
        assert key_of("957") in found
        seen |= set(found.tolist())
    assert seen >= set(keys_of(map(str, range(7, 1000, TOPICS))).tolist())
