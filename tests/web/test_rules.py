"""No answer over HTTP breaks a rule, by a plain restatement of the rules on simulated events."""

from collections import Counter
from urllib.parse import quote, urlencode

import numpy as np
import pytest

from tests.web.calls import call

START, MINUTE = 1_767_225_600_000, 60_000
LISTS = {"where": "item.min_age <= user.age", "max_per": {"author": 2}, "max_repeats": 2}
SURFACES = {
    "shop": {"where": "item.stock > 0", "max_age": "30m", "clicked_for": "5m", "top_k": 7},
    "local": {
        "where": "item.lang = context.lang",
        "context": {"lang": "de"},
        "max_per": {"author": 1},
    },
}
WHERES = {
    None: lambda item: True,
    "item.stock >= 2": lambda item: item.get("stock", -1) >= 2,
    "item.author IN ('a1', 'a2')": lambda item: item["author"] in ("a1", "a2"),
}
CAPS = {"default": 2, "shop": 1000, "local": 1}


class World:
    def __init__(self, learner, seed):
        self.learner, self.rng, self.now = learner, np.random.default_rng(seed), START
        self.items, self.removed, self.ages = {}, set(), {}
        self.disliked, self.clicked, self.shown = set(), {}, Counter()
        learner.advance(START)
        for number in range(120):
            self.describe(f"i/{number}")

    def pick(self, choices):
        return list(choices)[self.rng.integers(len(choices))]

    def some(self, most):
        return self.rng.choice(list(self.items), self.rng.integers(1, most), False).tolist()

    def describe(self, name):
        self.items[name] = {
            "author": f"a{self.rng.integers(12)}",
            "min_age": self.pick([0, 12, 18]),
            "lang": self.pick(["de", "en"]),
            "published": self.now - int(self.rng.integers(40)) * MINUTE - MINUTE // 2,
        } | ({"stock": self.pick([0, 1, 2])} if self.rng.random() < 0.9 else {})
        self.removed.discard(name)
        self.learner.item(name, self.items[name])

    def step(self):
        user, page = self.pick(["ann", "bob", "cy"]), self.some(12)
        self.ages[user] = self.pick([10, 15, 40])
        self.learner.user(user, {"age": self.ages[user]})
        page = [name for name in page if (user, name) not in self.clicked]
        self.learner.impression(user, [*page, "unlisted"], ts=self.now + 1000)
        self.shown.update((user, name) for name in page)
        for name in page[:2]:
            self.learner.click(user, name, ts=self.now + 2000)
            self.clicked[user, name] = self.now + 2000
        for name in page[2:3]:
            self.learner.dislike(user, name, ts=self.now + 3000)
            self.disliked.add((user, name))
        self.now += MINUTE
        self.learner.advance(self.now)
        for name in self.some(8):
            self.describe(name)
        self.removed.add(gone := self.pick(self.items))
        self.learner.remove_item(gone)

    def breach(self, name, user, surface, lang="de", given=False):
        item, pair = self.items[name], (user, name)
        clicked_for = 5 * MINUTE if surface == "shop" else 0 if given else np.inf
        is_worn = self.shown[pair] >= 2 and pair not in self.clicked
        passes = {
            "default": item["min_age"] <= self.ages.get(user, -1),
            "shop": item.get("stock", 0) > 0,
            "local": item["lang"] == lang,
        }
        broken = {
            "disliked": pair in self.disliked,
            "removed": name in self.removed,
            "clicked": self.now - self.clicked.get(pair, -np.inf) < clicked_for,
            "repeated": surface == "default" and is_worn,
            "where": not passes[surface],
            "max_age": surface == "shop" and self.now - item["published"] > 30 * MINUTE,
        }
        return next((reason for reason, holds in broken.items() if holds), None)

    def allowed(self, user, surface, where, lang="de"):
        return {
            name
            for name, item in self.items.items()
            if WHERES[where](item) and not self.breach(name, user, surface, lang)
        }

    def room(self, names, surface):
        """How many of these one list can hold."""
        by_author = Counter(self.items[name]["author"] for name in names)
        return sum(min(count, CAPS[surface]) for count in by_author.values())


def listed(answer):
    assert answer.status == 200, answer.text
    names = [entry["item"] for entry in answer.json["items"]]
    assert len(set(names)) == len(names)
    return names


def check_recommend(url, world, user, surface, where):
    k, lang = world.pick([None, 1, 5, 40]), world.pick(["de", "en"])
    anchor, exclude = world.pick([None, "unheard-of", *world.some(4)]), world.some(30)
    body = {"user": user, "k": k, "surface": surface, "where": where, "anchor": anchor}
    body |= {"exclude": exclude} | ({"context": {"lang": lang}} if lang != "de" else {})
    names = listed(call(url, "/recommend", body))
    allowed = world.allowed(user, surface, where, lang) - {*exclude, anchor}
    assert set(names) <= allowed, body
    wanted = k or (7 if surface == "shop" else 20)
    assert len(names) == world.room(names, surface) == min(wanted, world.room(allowed, surface)), (
        body
    )
    return len(names)


def check_rank(url, world, user, surface):
    offered = world.some(60)
    answer = call(url, "/rank", {"user": user, "surface": surface, "items": offered})
    names, dropped = listed(answer), answer.json.get("dropped", [])
    reasons = {name: world.breach(name, user, surface, given=True) for name in offered}
    allowed = {name for name, reason in reasons.items() if not reason}
    assert set(names) <= allowed
    assert len(names) == world.room(names, surface) == world.room(allowed, surface)
    assert dropped == [
        {"item": name, "reason": reasons[name] or "max_per"}
        for name in offered
        if name not in names
    ]
    return [one["reason"] for one in dropped]


def check_similar(url, world, surface, where):
    item = world.pick(world.items)
    query = urlencode({"surface": surface, "k": 8} | ({"where": where} if where else {}))
    names = listed(call(url, f"/items/{quote(item, safe='')}/similar?{query}"))
    assert set(names) <= world.allowed(None, surface, where) - {item}
    assert len(names) == world.room(names, surface) <= 8
    return len(names)


@pytest.mark.parametrize("seed", [0, 1])
def test_every_answer_keeps_the_rules_and_is_as_full_as_they_allow(make_site, seed):
    settings = {"lists": LISTS, "surfaces": SURFACES, "explore_share": 0.3 * seed}
    with make_site(0, **settings) as (url, _, service):
        world, reasons, served = World(service.learner, seed), set(), Counter()
        for _ in range(50):
            world.step()
            for surface in CAPS:
                user, where = world.pick(["ann", "bob", "cy", "stranger"]), world.pick(WHERES)
                served["recommend"] += check_recommend(url, world, user, surface, where)
                served["similar"] += check_similar(url, world, surface, where)
                reasons.update(check_rank(url, world, user, surface))
            names = listed(call(url, "/users/ann/scores"))
            allowed = world.allowed("ann", "default", None)
            assert set(names) <= allowed
            assert (
                len(names)
                == world.room(names, "default")
                == min(20, world.room(allowed, "default"))
            )
    assert min(served.values()) > 200
    assert reasons == {"disliked", "removed", "clicked", "repeated", "where", "max_age", "max_per"}
