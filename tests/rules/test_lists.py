"""Lists under rules, by every path of a `Learner`."""

from collections import Counter
from functools import partial
from random import Random
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from freshrank import CandidateSource, Learner
from freshrank.core.bundle import ModelBundle
from freshrank.core.serving.item_columns import SomeItems
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.surfaces import PATIENCE
from freshrank.errors import RuleError
from freshrank.kernels import tables
from freshrank.messages import ItemUpdate
from freshrank.schema.keys import keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.streams.topics.replica import read_items
from tests.embedded.conftest import new_learner
from tests.rules import oracle
from tests.rules.oracle import DAY, Surface

__all__ = ["new_learner"]

START, HOUR = 1_700_000_000_000, 3_600_000
ITEMS, USERS = [f"i{n}" for n in range(150)], [f"u{n}" for n in range(5)]


class Everything(CandidateSource):
    def candidates(self, request):
        return ITEMS


def names(ranking):
    return [entry.item for entry in ranking.items]


def random_surface(random, **more):
    pick = random.choice
    return Surface(
        where=pick([oracle.ALWAYS, *(oracle.random_condition(random) for _ in range(4))]),
        max_age=pick([None, 2 * DAY]),
        max_per=pick([{}, {"author": 1}, {"author": 2}, {"tags": 2, "lang": 3}]),
        max_repeats=pick([None, 1, 2]),
        repeats_for=pick([DAY, 7 * DAY]),
        clicked_for=pick([None, 0, DAY]),
        **more,
    )


class Play:
    """Tells a learner and the oracle the same random things."""

    def __init__(self, random, learner):
        self.random, self.learner, self.world = random, learner, oracle.World(START)
        learner.advance(START)
        for item in ITEMS[:100]:
            self.list(item)
        for user in USERS[1:]:
            self.describe(user)

    def list(self, item):
        attributes, world = oracle.random_item(self.random), self.world
        if self.random.random() < 0.3:
            attributes["published"] = world.now - self.random.randrange(3 * DAY)
        self.learner.item(item, attributes)
        world.items[item] = attributes
        world.removed.discard(item)
        world.first.setdefault(item, world.now)

    def remove(self, item):
        self.learner.remove_item(item)
        self.world.items.pop(item, None)
        self.world.removed.add(item)

    def describe(self, user):
        self.world.users[user] = oracle.random_user(self.random)
        self.learner.user(user, self.world.users[user])

    def show(self, user, items):
        random, world, learner = self.random, self.world, self.learner
        world.contexts[user] = oracle.random_context(random)
        learner.impression(user, items, ts=world.now + 1000, context=world.contexts[user])
        for item in items:
            world.shown[user, item].append(world.now + 1000)
            if item not in world.removed:
                world.first.setdefault(item, world.now + 1000)
            if (roll := random.random()) < 0.2:
                learner.click(user, item, ts=world.now + 2000)
                world.clicked[user, item] = world.now + 2000
            elif roll < 0.25:
                learner.dislike(user, item, ts=world.now + 2000)
                world.disliked.add((user, item))
        self.wait(3000)

    def wait(self, ms):
        self.world.now += ms
        self.learner.advance(self.world.now)

    def step(self, user, served):
        random, roll = self.random, self.random.random()
        chosen = [*random.sample(served, min(len(served), 2)), *random.sample(ITEMS, 2)]
        if roll < 0.35:
            shown = dict.fromkeys([*served[:5], random.choice(ITEMS)])
            self.show(user, [item for item in shown if item not in self.world.removed] or ["x"])
        elif roll < 0.65:
            for item in [*chosen, *random.sample(ITEMS, 6)]:
                self.list(item)
        elif roll < 0.75:
            for item in chosen:
                self.remove(item)
        elif roll < 0.87:
            self.describe(user)
        else:
            self.wait(random.choice([HOUR, 13 * HOUR]) + 7001)


@pytest.mark.parametrize("seed", range(8))
def test_no_list_by_any_path_breaks_a_rule(new_learner, seed):
    random, checked = Random(seed), Counter()
    surfaces = {
        "default": random_surface(random),
        "rail": random_surface(random, context={"Lang": "de"}),
    }
    learner = new_learner(
        lists=surfaces["default"].settings(),
        surfaces={"rail": surfaces["rail"].settings()},
        top_k=8,
        candidates=16,
        explore_share=random.choice([0, 0.3]),
        learned_retrieval=seed % 4 == 0,
        unirec={"exact_up_to": 20, "scanned": 10},
        candidate_sources={"all": {"source": Everything, "share": 0.2}} if seed % 2 else {},
    )
    play = Play(random, learner)
    world = play.world

    def check(path, surface, user, items, **request):
        faults = {item: world.fault(surface, user, item, **request) for item in items}
        assert not any(faults.values()), (path, surface.settings(), faults)
        assert len(faults) == len(items) and world.is_varied(surface, items), (path, items)
        checked[path] += len(items)

    for _ in range(45):
        user, (name, surface) = random.choice(USERS), random.choice(list(surfaces.items()))
        k, exclude = random.choice([3, 8, 40]), random.sample(ITEMS, random.choice([0, 30]))
        asked = {"where": random.choice([oracle.ALWAYS, oracle.random_condition(random, 1)])}
        asked["context"] = random.choice([None, oracle.random_context(random)])
        sent = {"surface": name, "where": asked["where"][0], "context": asked["context"]}
        ranking = learner.recommend(user, k, exclude=exclude, **sent)
        check("recommend", surface, user, served := names(ranking), **asked)
        assert not set(served) & set(exclude)
        # Full: no other item could join it. A draw may take the place of one with more values.
        is_explored = any(entry.explored for entry in ranking.items)
        if len(served) != k and not (is_explored and "tags" in surface.max_per):
            for item in world.items.keys() - {*served, *exclude}:
                is_barred = world.fault(surface, user, item, **asked)
                assert is_barred or not world.is_varied(surface, [*served, item]), item

        anchored = names(learner.recommend(user, anchor=random.choice(ITEMS), **sent))
        check("anchored", surface, user, anchored, **asked)
        given = random.sample([*ITEMS, "never-met"], 30)
        ranked = learner.rank(user, given, surface=name, context=asked["context"])
        check("rank", surface, user, names(ranked), context=asked["context"], given=True)
        assert sorted(given) == sorted(entry.item for entry in [*ranked.items, *ranked.dropped])
        for dropped in ranked.dropped:
            fault = world.fault(surface, user, dropped.item, context=asked["context"], given=True)
            assert dropped.reason == (fault or "max_per")

        waiting = learner.published(user, surface=name)
        play.step(user, names(waiting) if waiting and waiting.items else served)
        for name, surface in surfaces.items():
            for who in [*USERS, "stranger"]:
                if waiting := learner.published(who, surface=name):
                    check("published" if waiting.user else "default", surface, who, names(waiting))
    assert min(checked[path] for path in ("recommend", "anchored", "rank", "published")) > 20


def listed(learner, count, attributes):
    learner.advance(START)
    for n in range(count):
        learner.item(f"i{n}", attributes(n))


def clicked(learner, items):
    for n, item in enumerate(items):
        learner.click(f"fan{n % 40}", item, ts=START + n)
    learner.advance()


@pytest.mark.parametrize("learned_retrieval", [False, True])
def test_a_rule_that_one_in_a_hundred_pass_fills_the_list(new_learner, learned_retrieval):
    rules = {"where": "item.lang = user.lang"}
    learner = new_learner(lists=rules, learned_retrieval=learned_retrieval, max_items=8192)
    listed(learner, 5000, lambda n: {"lang": n % 100})
    clicked(learner, [f"i{n}" for n in range(900) if n % 100 != 7 or n < 300])
    for lang in (7, 8):
        learner.user("ann", {"lang": lang})
        served = names(learner.recommend("ann"))
        assert len(served) == 20 and {int(item[1:]) % 100 for item in served} == {lang}


@pytest.mark.parametrize("most", [300, 4000])
def test_a_personal_rule_binds_every_source_in_a_large_catalogue(new_learner, most):
    learner = new_learner(lists={"where": "item.n < user.most"}, max_items=8192)
    listed(learner, 5000, lambda n: {"n": n, "topic": n % 7})
    clicked(learner, [f"i{n}" for n in range(4000, 5000)])
    learner.user("fan1", {"most": most})
    served = names(learner.recommend("fan1", 200))
    assert len(set(served)) == 200 and max(int(item[1:]) for item in served) < most


def test_max_per_goes_deeper_when_all_the_best_share_an_author(new_learner):
    learner = new_learner(lists={"max_per": {"author": 2}}, max_items=8192)
    listed(learner, 3000, lambda n: {"author": n if n < 18 else "star"})
    clicked(learner, [f"i{n}" for n in range(1000, 1900)])
    for user in ("fan1", "stranger"):
        numbers = sorted(int(item[1:]) for item in names(learner.recommend(user)))
        assert numbers[:18] == list(range(18)) and len(numbers) == 20


@pytest.mark.parametrize("max_per", [{}, {"author": 1}, {"author": 2, "tags": 2}], ids=str)
def test_a_propensity_under_rules_is_how_often_that_item_takes_that_position(new_learner, max_per):
    rules, users = {"where": "item.ok", "max_per": max_per}, 2000
    learner = new_learner(lists=rules, top_k=3, candidates=4, explore_share=0.9)
    tags = [["a"], ["b", "c"], ["a", "c"], [], ["d"]]
    listed(learner, 20, lambda n: {"ok": n % 2, "author": n % 8, "tags": tags[n % 5]})
    rankings = learner.shell.rank([f"user-{n}" for n in range(users)])  # all in the same state
    assert {len(one.items) for one in rankings} == {3}
    seen = Counter(
        (position, entry.item, entry.propensity)
        for one in rankings
        for position, entry in enumerate(one.items)
        if entry.explored
    )
    assert len(seen) == len({key[:2] for key in seen}) >= 3 * 5
    for (_, item, propensity), count in seen.items():
        assert int(item[1:]) % 2
        assert abs(count - users * propensity) < 4 * (users * propensity) ** 0.5
    for position in range(3):  # which sums show more sharply
        own = {key[2:] + key[1:2]: n for key, n in seen.items() if key[0] == position}
        expected = users * sum(propensity for propensity, _ in own)
        assert abs(sum(own.values()) - expected) < 3 * expected**0.5


def test_a_click_is_kept_out_for_a_time_however_many_follow(new_learner):
    learner = new_learner(surfaces={"shop": {"clicked_for": "0s"}})
    listed(learner, 200, lambda n: {})
    for n in range(199):
        learner.click("ann", f"i{n}", ts=START + n * 1000)
    learner.advance(START + 30 * DAY - 1000)
    assert names(learner.recommend("ann")) == ["i199"]
    assert names(learner.rank("ann", ["i0"])) == ["i0"]
    assert len(learner.recommend("ann", surface="shop").items) == 20
    learner.advance(START + 30 * DAY + 500)
    assert sorted(names(learner.recommend("ann"))) == ["i0", "i199"]


def test_a_surface_has_its_own_objective_size_and_context(new_learner):
    rail = {"objective": {"click": -1}, "top_k": 2, "context": {"page": "rail"}}
    learner = new_learner(surfaces={"rail": rail, "plain": {}}, explore_share=0)
    for n in range(400):
        page, ts = ["home", "rail"][n % 2], START + n * 20_000
        learner.impression(f"u{n}", ["a", "b", "c"], ts=ts, context={"page": page, "os": "x"})
        if page == "rail" or n % 8 == 0:
            learner.click(f"u{n}", "a", ts=ts + 1000)
    learner.impression("ann", ["c"], ts=ts, context={"page": "home", "os": "x"})
    learner.advance(ts + 60_000)
    assert names(learner.recommend("ann", surface="plain"))[0] == "a"
    assert sorted(names(learner.recommend("ann", surface="rail"))) == ["b", "c"]
    on_rail, at_home, asked = (
        learner.rank("ann", ["a"], **request).items[0].p_click
        for request in ({"surface": "rail"}, {}, {"context": {"page": "rail", "os": "x"}})
    )
    assert on_rail == pytest.approx(asked) and on_rail > at_home + 0.1


@pytest.mark.parametrize(
    "published",
    [
        *(START, START / 1000, START * 10**6, str(START), "2023-11-14T23:13:20+01:00"),
        *("2023-11-14 22:13:20 UTC", "2023-11-14 23:13:20 +0100", "Tue, 14 Nov 2023 17:13:20 EST"),
    ],
)
def test_an_age_counts_from_published_in_any_usual_form(new_learner, published):
    learner = new_learner(lists={"max_age": "1d"})
    learner.advance(START + DAY)
    learner.item("a", {"Published": published})
    assert names(learner.recommend("ann")) == ["a"]
    learner.advance(START + DAY + 1)
    assert names(learner.recommend("ann")) == []


def test_a_written_time_has_no_unit_to_guess_and_a_truth_is_no_time(new_learner):
    learner = new_learner(lists={"max_age": "1d"})
    listed(learner, 2, lambda n: {"published": ["1972-03-24", True][n]})
    assert names(learner.recommend("ann")) == ["i1"]
    assert learner.status().stalls == []


def test_values_that_a_rule_cannot_read_are_reported_until_they_are_mended(new_learner):
    learner = new_learner(lists={"where": "item.price < 9 AND item.tag <> 'x'", "max_age": "1d"})
    good = {"price": "5.00", "tag": "a", "published": START}
    listed(learner, 3, lambda n: good | [{}, {"price": "$5"}, {"published": "14/11/2023"}][n])
    assert sorted(names(learner.recommend("ann"))) == ["i0", "i2"]
    price, published = learner.status().stalls
    assert "item.price is no number" in price and "'i1'" in price and "'i2'" in published
    learner.item("i1", good)
    learner.remove_item("i2")
    learner.recommend("ann")
    assert learner.status().stalls == []


def test_an_age_outlasts_updates_saving_and_a_compacted_topic(new_learner, tmp_path):
    learner, items = new_learner(lists={"max_age": "1d"}), ["early", "updated", "shown", "unlisted"]
    learner.item("early")  # before there is a clock
    learner.advance(START)
    learner.advance(START + 1)
    for item in items[1:3]:
        learner.item(item)
    learner.impression("bob", items[2:], ts=START + HOUR)
    learner.advance(START + 2 * HOUR)
    learner.remove_item("updated")
    for item in items[1:3]:
        learner.item(item, {"price": 2})
    learner.impression("bob", ["shown"], ts=START + 3 * HOUR)
    learner.advance()
    learner.save(tmp_path / "saved")
    with Learner.load(tmp_path / "saved") as loaded:
        for now, left in [(0, items), (1, items[1:]), (2, items[3:]), (HOUR + 1, [])]:
            loaded.advance(START + DAY + now)
            assert sorted(names(loaded.recommend("ann"))) == sorted(left)

    # A new worker has the model, and only each item's last record.
    settings, catalogue = learner.shell.settings, Catalogue(10)
    stamps = {"early": START, "updated": START + 2 * HOUR, "shown": START + 2 * HOUR}
    records = [
        SimpleNamespace(
            key=None, value=msgspec.json.encode(ItemUpdate(item)), timestamp=ms, partition=0
        )
        for item, ms in stamps.items()
    ]
    assert not read_items(catalogue, records)
    replica, served = ModelBundle(settings, "cpu"), learner.shell.trainer.bundle.served_tables()
    tables.load(replica.served_tables(), tables.snapshot(served), whole=True)
    births = SomeItems(replica.items, catalogue, keys_of(items)).births()
    assert (births - START).tolist() == [0, 1, 1, HOUR]


def test_rules_that_nothing_passes_are_reported_until_something_does(new_learner):
    learner = new_learner(surfaces={"rail": {"where": "item.minage <= user.age"}})
    listed(learner, 3, lambda n: {"min_age": n})
    [stall] = learner.shell.status().stalls
    assert "[surfaces.rail] read item.minage, which no item has" in stall
    learner.item("a", {"minAge": 1})
    learner.user("ann", {"age": "adult"})
    learner.shell.rank(["ann", *map(str, np.arange(PATIENCE))], ListRequest("rail"))
    [stall] = learner.shell.status().stalls
    assert "[surfaces.rail] are empty" in stall and "no usable user.age" in stall
    learner.user("ann", {"age": 30})
    assert names(learner.recommend("ann", surface="rail")) == ["a"]
    assert learner.shell.status().stalls == []


def test_a_requests_misspelt_attribute_is_refused_and_one_that_is_only_absent_is_not(new_learner):
    learner = new_learner()
    learner.item("a", {"breaking": True})
    learner.item("b", {"author": "kim"})
    for ask in partial(learner.recommend, "ann"), partial(learner.similar, "a"):
        with pytest.raises(RuleError, match=r"no item has had item\.autor; check its spelling"):
            ask(where="item.autor = 'kim'")
    assert len(learner.recommend("ann", where="item.autor IS NULL").items) == 2
    learner.remove_item("a")
    assert not learner.recommend("ann", where="item.breaking = true").items
