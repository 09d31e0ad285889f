"""The rules in plain Python, sharing no code with freshrank, and random rules to try them on.

A condition is its SQL with a function of {"item": ..., "user": ..., "context": ...}, which gives
True, False or None for unknown.
"""

import operator
from collections import Counter, defaultdict
from typing import NamedTuple

DAY = 86_400_000
LANGS, TAGS, AUTHORS = ["en", "de", "fr"], list("abcdefg"), ["kim", "lee", "max", 7, 10**12 + 1]
PRICES = [0, 0.1, 5, 19.98, 19.99, 20, 250.5]
ORDERS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def some(random, attributes):
    """A few are missing, null or empty, and a few numbers are sent as text."""
    sent = {}
    for name, value in attributes.items():
        if (roll := random.random()) < 0.08:
            sent |= random.choice([{}, {name: None}, {name: []}])
        else:
            is_number = type(value) in (int, float) and name != "published"
            sent[name.title() if roll > 0.9 else name] = (
                str(value) if is_number and roll < 0.2 else value
            )
    return sent


def random_item(random):
    return some(
        random,
        {
            "lang": random.choice(LANGS),
            "min_age": random.choice([0, 12, 16, 18]),
            "price": random.choice(PRICES),
            "stock": random.random() < 0.8,
            "author": random.choice(AUTHORS),
            "tags": random.sample(TAGS, random.randint(1, 3)),
            "also": random.sample(TAGS, random.randint(1, 2)),
        },
    )


def random_user(random):
    return some(
        random,
        {
            "age": random.choice([10, 12, 17, 18, 40]),
            "langs": random.sample(LANGS, random.randint(1, 2)),
            "budget": random.choice(PRICES),
            "muted": random.sample([*AUTHORS, 10**12], 2),
            "likes": random.sample(TAGS, 4),
            "premium": random.random() < 0.5,
        },
    )


def random_context(random):
    return some(random, {"lang": random.choice(LANGS), "cap": random.choice(PRICES)})


def values(attributes, name):
    found = {key.lower(): value for key, value in attributes.items()}.get(name)
    return [] if found is None else found if isinstance(found, list) else [found]


def field(text):
    side, name = text.split(".")
    return text, lambda sides: values(sides[side], name)


def literal(*given):
    return ", ".join(map(repr, given)), lambda _: list(given)


def arithmetic(left, sign, right):
    def value(sides):
        ours, theirs = left[1](sides), right[1](sides)
        if not (ours and theirs) or (sign == "/" and not float(theirs[0])):
            return []
        apply = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv}
        return [apply[sign](float(ours[0]), float(theirs[0]))]

    return f"({left[0]} {sign} {right[0]})", value


def compare(left, sign, right):
    def holds(sides):
        ours, theirs = left[1](sides), right[1](sides)
        if not (ours and theirs):
            return None
        if sign in ORDERS:
            return ORDERS[sign](float(ours[0]), float(theirs[0]))
        return bool(set(map(str, ours)) & set(map(str, theirs))) == (sign in ("=", "IN"))

    return f"{left[0]} {sign} {f'({right[0]})' if 'IN' in sign else right[0]}", holds


def join(word, left, right):
    def holds(sides):
        found, decisive = (left[1](sides), right[1](sides)), word == "OR"
        return decisive if decisive in found else None if None in found else not decisive

    return f"({left[0]} {word} {right[0]})", holds


def negate(inner):
    return f"NOT ({inner[0]})", lambda s: None if inner[1](s) is None else not inner[1](s)


def random_condition(random, depth=2):
    pick = random.choice
    if depth and random.random() < 0.6:
        left, right = (random_condition(random, depth - 1) for _ in range(2))
        return pick([join("AND", left, right), join("OR", left, right), negate(left)])
    order, equal, among = pick(list(ORDERS)), pick(["=", "<>"]), pick(["IN", "NOT IN"])
    price, age = field("item.price"), field("user.age")
    flag, anything = field(pick(["item.stock", "user.premium"])), pick(["item.tags", "user.age"])
    cost = arithmetic(price, pick("+-*/"), pick([literal(2), field("user.budget"), price]))
    ends = compare(price, ">=", literal(0.1)), compare(price, "<=", literal(19.99))
    return pick(
        [
            compare(field("item.min_age"), order, age),
            compare(age, order, literal(18)),
            compare(age, equal, literal(18)),
            compare(price, order, pick([field("user.budget"), field("context.cap")])),
            compare(price, pick([order, equal]), pick([literal(19.99), field("user.budget")])),
            compare(cost, order, literal(pick(PRICES))),
            compare(field("item.lang"), equal, pick([literal("en"), field("context.lang")])),
            compare(field("item.lang"), among, field("user.langs")),
            compare(field("item.author"), among, field("user.muted")),
            compare(field("item.author"), among, literal("kim", 7, 10**12, "x")),
            compare(price, among, literal(0, 0.1, 19.99, 20, -3)),
            compare(literal("a"), among, field(pick(["item.tags", "user.likes"]))),
            compare(field("item.tags"), among, field(pick(["user.likes", "item.also"]))),
            ("item.price BETWEEN 0.1 AND 19.99", join("AND", *ends)[1]),
            (flag[0], lambda sides: next(iter(flag[1](sides)), None)),
            (f"{flag[0]} = FALSE", negate(("", lambda s: next(iter(flag[1](s)), None)))[1]),
            (f"{flag[0]} IS NOT TRUE", lambda sides: flag[1](sides) != [True]),
            (f"{anything} IS NULL", lambda sides: not field(anything)[1](sides)),
        ]
    )


ALWAYS = "TRUE", lambda _: True


class Surface(NamedTuple):
    where: tuple = ALWAYS
    max_age: int | None = None
    max_per: dict = {}  # noqa: RUF012
    max_repeats: int | None = None
    repeats_for: int = 7 * DAY
    clicked_for: int | None = None
    context: dict = {}  # noqa: RUF012

    def settings(self):
        given = self._asdict() | {"where": self.where[0]}
        for name in ("max_age", "repeats_for", "clicked_for"):
            given[name] = None if given[name] is None else f"{given[name]}ms"
        given["repeats_for"] = self.max_repeats and given["repeats_for"]
        return {name: value for name, value in given.items() if value not in (None, {})}


class World:
    """All that has been sent, and what it allows."""

    def __init__(self, now):
        self.now = now
        self.items, self.removed, self.first = {}, set(), {}
        self.users, self.contexts = defaultdict(dict), defaultdict(dict)
        self.shown, self.clicked, self.disliked = defaultdict(list), {}, set()

    def fault(self, surface, user, item, where=ALWAYS, context=None, given=False):
        """Which rule, other than `max_per`, keeps this item from this user."""
        attributes = self.items.get(item, {})
        shown, clicked = self.shown[user, item], self.clicked.get((user, item))
        clicked_for = surface.clicked_for
        if clicked_for is None:
            clicked_for = 0 if given else 30 * DAY
        layers = (self.contexts[user], surface.context)
        layers = layers if context is None else (surface.context, context)
        merged = {name.lower(): value for layer in layers for name, value in layer.items()}
        sides = {"item": attributes, "user": self.users[user], "context": merged}
        born = (values(attributes, "published") or [self.first.get(item, self.now)])[0]
        passed_over = len(shown) - (clicked is not None)
        faults = {
            "disliked": (user, item) in self.disliked,
            "removed": item in self.removed,
            "clicked": clicked is not None and self.now - clicked < clicked_for,
            "repeated": passed_over >= (surface.max_repeats or 10**9)
            and shown[-1] > (clicked or 0)
            and self.now - shown[-1] < surface.repeats_for,
            "where": not (surface.where[1](sides) and where[1](sides)),
            "max_age": surface.max_age and self.now - born > surface.max_age,
        }
        return next((name for name, is_broken in faults.items() if is_broken), None)

    def is_varied(self, surface, items):
        return all(
            count <= most
            for name, most in surface.max_per.items()
            for count in Counter(
                str(value) for item in items for value in values(self.items.get(item, {}), name)
            ).values()
        )
