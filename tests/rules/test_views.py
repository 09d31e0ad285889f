"""Cached views, kept up by changes, against plain sets."""

from random import Random

import numpy as np

from freshrank.core.bundle import ModelBundle
from freshrank.core.serving import ruled_view
from freshrank.core.serving.list_request import ListRequest
from freshrank.core.serving.scorer import Scorer
from freshrank.kernels import tables
from freshrank.messages import ItemUpdate
from freshrank.schema.events import NEVER
from freshrank.schema.keys import key_of, keys_of
from freshrank.state.items.catalogue import Catalogue
from freshrank.state.items.stats import Items
from tests.driver import small_settings
from tests.rules import oracle

NAMES = {key_of(str(number)): str(number) for number in range(900)}
KEYS = np.array(list(NAMES))
SETTINGS = small_settings(
    model="ftrl", learned_retrieval=False, max_items=512, surfaces={"new": {"max_age": "40ms"}}
)


def test_views_follow_updates_evictions_snapshots_and_a_clock_that_steps_back():
    random, items, catalogue = Random(0), Items(SETTINGS), Catalogue(600)
    replica, attributes = ModelBundle(SETTINGS, "cpu"), {}
    scorer = Scorer(SETTINGS, replica, catalogue)
    rules = [
        oracle.compare(oracle.field("item.tags"), "IN", oracle.literal("a")),
        oracle.compare(oracle.field("item.price"), "=", oracle.literal(5)),
        ("item.tags IS NULL", lambda sides: not oracle.values(sides["item"], "tags")),
        oracle.ALWAYS,
    ]
    attributes[KEYS[0]] = {"tags": "b", "price": 1}  # so that no rule looks misspelt
    catalogue.update(ItemUpdate(NAMES[KEYS[0]], attributes[KEYS[0]]), 0)
    for step in range(120):
        keys = np.array(random.choices(KEYS, k=random.choice([0, 1, 3, 150])), np.int64)
        taken = np.unique(items.observe(keys, keys % 3 > 0, NAMES))
        items.note_births(taken, step)
        for key in random.choices(KEYS, k=random.choice([0, 1, 2, 4, 200])):
            attributes[key] = oracle.random_item(random)
            catalogue.update(ItemUpdate(NAMES[key], attributes[key], random.random() < 0.2), step)
        whole = step % 20 == 10
        rows = tables.snapshot(items.tables(), tables.SHIPPED if whole else tables.CHANGED)
        tables.mark_shipped(items.tables(), rows)
        tables.load(replica.items.tables(), rows, whole=whole)

        slots, listed = items.slots(KEYS), catalogue.newest(600).tolist()
        births = np.minimum(items.births(slots), catalogue.listed_ms(KEYS))
        is_listed = np.isin(KEYS, listed)
        eligible = is_listed | ((slots >= 0) & (catalogue.removed.rows(KEYS) < 0))
        assert (births[eligible] < NEVER).all()
        for where, holds in random.sample(rules, 2):
            surface, now = random.choice(["default", "new"]), step - random.choice([0, 0, 5])
            view = scorer.view(scorer.nobody(now), ListRequest(surface, where=where))
            own = (attributes[key] if on else {} for key, on in zip(KEYS, is_listed, strict=True))
            held = eligible & [bool(holds({"item": one})) for one in own]
            held &= (births >= now - 40) | (surface == "default")
            expected = set(KEYS[held])
            assert (view.holds(KEYS) == held).all()
            assert sorted(view.keys) == sorted(expected) and len(view) == len(expected)
            live = np.sort(slots[held & (slots >= 0)])
            assert np.flatnonzero(view.live).tolist() == sorted(view.slots) == live.tolist()
            for count in (3, 300):
                assert view.newest(count).tolist() == [k for k in listed if k in expected][:count]
                for top, field in ((view.trending, "trend"), (view.arrivals, "arrival")):
                    column = items.table.values[field]
                    best = sorted(filter(None, column[live]), reverse=True)[:count]
                    assert column[top(count)].tolist() == best and view.live[top(count)].all()
            if expected:
                assert set(view.draw(np.arange(50 * len(view)))) == expected


def test_views_are_shared_mended_and_bounded(monkeypatch):
    catalogue, sizes = Catalogue(10_000), []
    catalogue.update_all({str(n): {"n": n} for n in range(2000)})
    scorer = Scorer(SETTINGS, ModelBundle(SETTINGS, "cpu"), catalogue)
    passing = ruled_view.passing
    monkeypatch.setattr(ruled_view, "passing", lambda *a: sizes.append(a[2]) or passing(*a))

    def view(where, **context):
        return scorer.view(scorer.nobody(0), ListRequest(where=where, context=context))

    where = "context.age >= 18 AND item.n < 10"
    first = view(where, age=30)
    assert view(where, age=50) is first and len(view(where, age=9)) == 0
    sizes.clear()
    catalogue.update(ItemUpdate("500", {"n": 1}))
    assert view(where, age=30) is first and first.holds(keys_of(["500"])) and sizes == [1]
    for n in range(ruled_view.MAX_VIEWS):
        view("item.n = context.n", n=n)
    assert view(where, age=30) is not first


def test_only_a_change_that_a_rule_reads_restricts_lists():
    catalogue = Catalogue(100)
    catalogue.watch(["stock"])
    for update, restricts in [
        (ItemUpdate("a", {"views": 1}), False),
        (ItemUpdate("a", {"views": 1, "stock": 3}), True),
        (ItemUpdate("a", {"views": 2, "Stock": 3.0}), False),
        (ItemUpdate("a", {"views": 2}), True),
        (ItemUpdate("a", removed=True), True),
    ]:
        before = catalogue.restricted.count
        catalogue.update(update)
        assert catalogue.restricted.since(before).tolist() == [key_of("a")] * restricts
