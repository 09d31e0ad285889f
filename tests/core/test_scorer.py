from collections import Counter
from contextlib import ExitStack

import msgspec
import numpy as np
import pytest

from freshrank.config import Settings
from freshrank.config.models import WideOptions
from freshrank.core.serving import exploration
from freshrank.core.serving.candidates import Candidates
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.retrieval import Query
from freshrank.core.serving.scorer import Scorer
from freshrank.embedded.shell import Embedded
from freshrank.kernels.columns import Ragged
from freshrank.messages import ItemUpdate, ScoredItem
from freshrank.schema.events import CLICK, DISLIKE, Events
from freshrank.schema.keys import keys_of

ITEMS = [f"item-{number}" for number in range(60)]
SMALL_NETWORK = {"model": "wide-deep", "learned_retrieval": False}
SMALL_NETWORK |= {"deep": {"embedding_rows": 1024, "counter_rows": 4096}}


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(**chosen):
            small = {"model": "ftrl", "wide": WideOptions(rows=4096), "max_items": 1024}
            settings = Settings(**small | {"top_k": 8, "candidates": 20} | chosen)
            return stack.enter_context(
                Embedded(settings, tmp_path / str(len(list(tmp_path.iterdir()))))
            )

        yield start


def send(engine, kind, users, items):
    first = max(engine.partition.progress.clock, 0) + 1000
    ts = first + 1000 * np.arange(len(items))
    engine.merge_and_apply([Events.of(kind, users, items, ts)], int(ts[-1]))


def warm(engine):
    """The lower an item's number, the more it is clicked."""
    items = ITEMS + [item for n, item in enumerate(ITEMS[:10]) for _ in range(5 * (10 - n))]
    items = np.random.default_rng(0).permutation(items).tolist()
    send(engine, CLICK, [f"user-{n % 80}" for n in range(len(items))], items)
    return engine


def listed(engine, user):
    return [entry.item for entry in engine.rank([user])[0].items]


def sources(engine, user, count=20):
    candidates = Candidates(engine.trainer.bundle, engine.catalogue)
    return candidates.sources(engine.partition.serving_features([user]), count)


@pytest.mark.parametrize(
    ("chosen", "k", "count"),
    [
        ({}, None, 32),
        ({}, 40, 60),
        ({"top_k": 80}, None, 100),
        ({"top_k": 150}, None, 150),
        ({"candidates": 50}, None, 50),
        ({"model": "ftrl"}, None, 100),
        ({"objective": {"click": 1, "dislike": -9}}, None, 100),
        ({"lists": {"max_per": {"author": 2}}}, None, 100),
        ({"attributes": {"title": "text"}}, None, 100),
    ],
)
def test_few_candidates_are_ranked_only_if_the_sources_foresee_the_score(start, chosen, k, count):
    engine = start(**SMALL_NETWORK | {"candidates": None} | chosen)
    engine.update_items(ItemUpdate(n, {"author": f"a{n}"}) for n in range(400))
    scorer = Scorer(engine.settings, engine.trainer.bundle, engine.catalogue)
    gathered = scorer.gather(scorer.nobody(0), [""], ListRequest(k=k))
    assert np.count_nonzero(gathered.keys) == count


def test_the_first_pass_keeps_its_pool_through_a_few_changes_and_offers_no_removed_item(start):
    engine = start(**SMALL_NETWORK)
    engine.update_items(ItemUpdate(n) for n in range(640))
    candidates = Candidates(engine.trainer.bundle, engine.catalogue)

    def offered():
        keys = candidates.sources(engine.partition.serving_features(["ann"]), 400)["prescored"][0]
        return set(candidates.eligible.names(keys[keys != 0]))

    before = offered()
    engine.update_items([ItemUpdate(7, removed=True), ItemUpdate("new")])
    assert len(before) == 640 and offered() == before - {"7"}
    found = candidates.sources(engine.partition.serving_features(["ann"]), 32)
    assert "new" in candidates.eligible.names(candidates.blend(found, 32)[0])
    engine.update_items(ItemUpdate(f"newer-{n}") for n in range(10))
    assert len(offered()) == 650


def test_with_no_items_a_list_is_empty(start):
    engine = start()
    assert listed(engine, "ann") == []
    assert engine.rank([]) == []


@pytest.mark.parametrize("learned_retrieval", [True, False])
def test_a_new_user_is_offered_what_is_popular(start, learned_retrieval):
    engine = warm(start(learned_retrieval=learned_retrieval, explore_share=0))
    items = listed(engine, "stranger")
    assert len(set(items)) == 8
    assert set(ITEMS[:3]) <= set(items)


def test_before_any_click_the_catalogue_fills_the_list(start):
    engine = start()
    engine.update_items(map(ItemUpdate, ITEMS))
    assert len(set(listed(engine, "ann")) & set(ITEMS)) == 8


@pytest.mark.parametrize("explore_share", [0, 1])
def test_clicked_disliked_and_removed_items_are_never_listed(start, explore_share):
    engine = warm(start(explore_share=explore_share))
    send(engine, CLICK, ["ann"] * 10, ITEMS[0:30:3])
    send(engine, DISLIKE, ["ann"] * 10, ITEMS[1:30:3])
    engine.rank(["ann"])  # the removals come after this version's pools were made
    engine.update_items(ItemUpdate(item, removed=True) for item in ITEMS[2:30:3])
    for _ in range(30):
        items = listed(engine, "ann")
        assert len(set(items)) == 8
        assert set(items) <= set(ITEMS[30:])
        engine.trainer.bundle.version += 1


def test_removed_items_take_no_positions_in_a_source(start):
    engine = warm(start())
    engine.update_items(ItemUpdate(item, removed=True) for item in ITEMS[:20])
    found = sources(engine, "ann")
    assert np.count_nonzero(found["unirec"]) == np.count_nonzero(found["trending"]) == 40


def test_an_item_listed_again_returns(start):
    engine = warm(start(top_k=60, candidates=60))
    engine.update_items([ItemUpdate(ITEMS[0], removed=True)])
    assert ITEMS[0] not in listed(engine, "ann")
    engine.update_items([ItemUpdate(ITEMS[0])])
    assert ITEMS[0] in listed(engine, "ann")


def test_a_new_item_is_a_candidate_at_once(start):
    engine = warm(start(top_k=20, explore_share=0))
    assert "fresh" not in listed(engine, "user-1")
    engine.update_items([ItemUpdate("fresh", {"author": "x"})])
    assert "fresh" in listed(engine, "user-1")


def test_the_blend_favours_agreement_and_keeps_a_position_for_the_new(start):
    engine, names = start(), ("unirec", "coclick", "trending", "new")
    blend = Candidates(engine.trainer.bundle, engine.catalogue).blend
    agreeing = np.array([[[1, 2, 3]], [[4, 3, 0]], [[5, 3, 0]], [[9, 8, 0]]])
    assert blend(dict(zip(names, agreeing, strict=True)), 3).tolist() == [[3, 1, 9]]
    assert blend({"new": np.array([[9, 8]])}, 4).tolist() == [[8, 9, 0, 0]]


def test_a_list_is_the_same_alone_in_company_and_asked_twice(start):
    engine = warm(start(explore_share=0.3))
    users = [f"user-{n}" for n in range(6)]
    together = engine.rank(users)
    assert together == engine.rank(users) == [engine.rank([user])[0] for user in users]


def test_only_explored_entries_mention_exploration():
    plain = msgspec.json.encode(ScoredItem("a", 0.5, 0.5, 0.0))
    assert plain == b'{"item":"a","score":0.5,"p_click":0.5,"p_dislike":0.0}'
    marked = msgspec.json.encode(ScoredItem("a", 0.5, 0.5, 0.0, True, 0.25))
    assert marked.endswith(b'"explored":true,"propensity":0.25}')


def test_exploring_keeps_the_order_of_the_other_entries(start):
    greedy = listed(warm(start(explore_share=0)), "user-1")
    entries = warm(start(explore_share=0.6)).rank(["user-1"])[0].items
    ordinary = [entry.item for entry in entries if not entry.explored]
    assert len(ordinary) < len(entries) == 8
    assert ordinary == greedy[: len(ordinary)]
    assert all(entry.explored == (entry.propensity is not None) for entry in entries)


def test_the_default_explores_about_a_hundredth_all_over_the_list(start):
    engine = start(top_k=10, candidates=100)
    engine.update_items(ItemUpdate(f"item-{n}") for n in range(500))
    rankings = engine.rank([f"user-{n}" for n in range(3000)])
    explored = np.array([[entry.explored for entry in one.items] for one in rankings])
    assert 0.008 < explored.mean() < 0.011
    assert explored.mean(0).min() > 0.004
    reached = {entry.item for one in rankings for entry in one.items}
    assert any(f"item-{n}" in reached for n in range(100))  # far from the candidates


def test_a_propensity_is_how_often_that_item_takes_that_position(start):
    engine = start(top_k=3, candidates=4, explore_share=0.9)
    engine.update_items(map(ItemUpdate, ITEMS[:7]))
    rankings = engine.rank([f"user-{n}" for n in range(4000)])  # all in the same state
    seen = Counter(
        (position, entry.item, entry.propensity)
        for one in rankings
        for position, entry in enumerate(one.items)
        if entry.explored
    )
    assert len(seen) == 3 * 4
    for (_, _, propensity), count in seen.items():
        assert abs(count - 4000 * propensity) < 4 * (4000 * propensity) ** 0.5


@pytest.mark.parametrize(
    ("new", "chances"),
    [
        ([], [(1 / 2 + 1 / 4) / 2, (1 / 2 + 1 / 4) / 2, 1 / 4 / 2]),
        ([0], [(1 / 2 + 1 + 1 / 4) / 3, (1 / 2 + 1 / 4) / 3, 1 / 4 / 3]),
    ],
)
def test_propensities_by_hand(start, new, chances):
    """Of four items, the first two are candidates and the last is excluded."""
    engine, keys, users = start(), keys_of(ITEMS[:4]), 200
    engine.update_items(map(ItemUpdate, ITEMS[:4]))
    offer = Candidates(engine.trainer.bundle, engine.catalogue).eligible
    serving = engine.partition.serving_features(["ann"])._replace(
        excluded=Ragged.of([keys[3:]] * users)
    )
    query = Query([], serving, offer, [(offer, np.arange(users))])
    pools = np.tile(keys[:2], (users, 1)), np.tile(np.append(keys[new], 0), (users, 1))
    draws = exploration.draw(*pools, query, np.arange(users)[:, None], 2, 0.5)
    assert set(draws.keys.flat) == {0, *keys[:3]}
    for key, chance in zip(keys, 0.5 * np.array(chances), strict=False):
        positions = np.nonzero(draws.keys == key)[1]
        assert draws.propensities[draws.keys == key] == pytest.approx(
            chance * (1 - chance) ** positions
        )
