"""Hand-built ways to choose lists, which freshrank must beat in the closed loop.

They hear only a feed's messages. The insider has also been told the world's rules.
"""

from collections import defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from freshrank.demo.loop import Policy, best_of
from freshrank.demo.simulation import TOPICS, Activity
from freshrank.demo.worlds import World
from freshrank.kernels.columns import Array
from freshrank.messages import ItemUpdate, ScoredItem, UserUpdate

_DRAWS = 8  # of the items' click rates in a round, which the visitors share
_FACTORS = 8


class Pages(NamedTuple):
    """A round's pages as [pages, slate] arrays, but for `users`, which is [pages, 1]."""

    users: Array
    slots: Array
    clicked: Array
    disliked: Array
    looks: Array  # how much of a first place's attention each got


class Trending(Policy):
    """Samples each item's recent click rate, with its author's as a prior, and avoids repeats."""

    def __init__(self, world: World) -> None:
        self.world, self._rng = world, np.random.default_rng(0)
        self._users = _Numbers()
        self._items, self._slots = [""] * world.items, {}
        self._free = list(range(world.items))
        self._topic_numbers, self._author_numbers = _Numbers(), _Numbers()
        self._topic, self._author = np.zeros((2, world.items), np.int64)
        self._of_items = np.zeros((2, world.items))  # clicks and looks
        self._of_authors = np.zeros((2, 16 * len(TOPICS)))
        self._showings = np.zeros((world.users, world.items), np.int16)

    def describe(self, items: Sequence[ItemUpdate], users: Sequence[UserUpdate]) -> None:
        for update in items:
            if update.removed:
                self._free.append(self._slots.pop(update.item))
                continue
            slot = self._slots[update.item] = self._free.pop()
            self._items[slot] = update.item
            self._topic[slot] = self._topic_numbers[update.attributes.get("topic")]
            self._author[slot] = self._author_numbers[update.attributes.get("author")]
            self._clear(slot)

    def lists(self, users: Sequence[str]) -> list[Sequence[ScoredItem]]:
        rows = np.array([self._users[user] for user in users])
        clicks, looks = self._evidence()
        # Four times the evidence: a full Thompson sample explores more than pays.
        rates = self._rng.gamma(4 * clicks, size=(_DRAWS, len(clicks))) / (4 * looks)
        rates = rates[self._rng.integers(_DRAWS, size=len(rows))]
        return best_of(rates * self._personal(rows), self._items, self.world.slate)

    def deliver(self, activity: Activity, until_ms: int) -> None:
        super().deliver(activity, until_ms)
        shown = activity.impressions
        users = np.array([[self._users[page.user]] for page in shown])
        slots = np.array([[self._slots[item] for item in page.items] for page in shown])
        clicked, disliked = (
            np.array([[(page.user, item) in pairs for item in page.items] for page in shown])
            for feedback in (activity.clicks, activity.dislikes)
            for pairs in [{(one.user, one.item) for one in feedback}]
        )
        looks = np.ones(slots.shape) / np.arange(1, slots.shape[1] + 1) ** self.world.position_bias
        self._learn(Pages(users, slots, clicked, disliked, looks))
        self._showings[users, slots] += 1

    def _evidence(self) -> tuple[Array, Array]:
        """Each item's clicks and looks, with three clicks' worth of its author's rate."""
        clicks, looks = self._of_authors
        prior = ((clicks + 100 * self._mean_rate()) / (looks + 100))[self._author]
        return self._of_items[0] + 3, self._of_items[1] + 3 / prior

    def _mean_rate(self) -> float:
        clicks, looks = self._of_items.sum(1)
        return (clicks + 1) / (looks + 10)

    def _personal(self, users: Array) -> Array:
        """[users, items]: the factor by which each user's rates differ."""
        return np.where(self._showings[users] > 0, 0.01, 1)

    def _clear(self, slot: int) -> None:
        self._of_items[:, slot] = self._showings[:, slot] = 0

    def _learn(self, pages: Pages) -> None:
        self._of_items *= 0.995
        for row, values in enumerate((pages.clicked, pages.looks)):
            np.add.at(self._of_items[row], pages.slots, values)
            np.add.at(self._of_authors[row], self._author[pages.slots], values)


class Bandit(Trending):
    """Trending, times a sample of how much more than others the user clicks on each topic."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._of_topics = np.zeros((2, world.users, len(TOPICS)))  # clicks, and those due

    def _personal(self, users: Array) -> Array:
        clicks, due = self._of_topics[:, users]
        lift = self._rng.gamma(4 * (clicks + 1)) / (4 * (due + 1))
        return super()._personal(users) * lift[:, self._topic]

    def _learn(self, pages: Pages) -> None:
        where = pages.users, self._topic[pages.slots]
        self._of_topics[:, pages.users] *= 0.95
        np.add.at(self._of_topics[0], where, pages.clicked)
        np.add.at(self._of_topics[1], where, self._mean_rate() * pages.looks + 2 * pages.disliked)
        super()._learn(pages)


class Neighbours(Trending):
    """Trending, raised for the items that others clicked together with the user's last clicks."""

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._coclicks = np.zeros((world.items, world.items), np.float32)
        self._clicks: defaultdict[int, deque[str]] = defaultdict(lambda: deque(maxlen=20))

    def _personal(self, users: Array) -> Array:
        recents = [self._recent(user) for user in users.tolist()]
        near = np.array([0.9 ** np.arange(len(own)) @ self._coclicks[own] for own in recents])
        near /= self._of_items[0] + 3
        return super()._personal(users) * np.sqrt(1 + near / (near.mean(1, keepdims=True) + 1e-9))

    def _recent(self, user: int) -> list[int]:
        return [self._slots[item] for item in self._clicks[user] if item in self._slots]

    def _clear(self, slot: int) -> None:
        super()._clear(slot)
        self._coclicks[slot] = self._coclicks[:, slot] = 0

    def _learn(self, pages: Pages) -> None:
        super()._learn(pages)
        for page, place in np.argwhere(pages.clicked).tolist():
            user, slot = int(pages.users[page, 0]), pages.slots[page, place]
            earlier = self._recent(user)
            self._coclicks[slot, earlier] += 1
            self._coclicks[earlier, slot] += 1
            self._clicks[user].appendleft(self._items[slot])


class Insider(Trending):
    """Knows the rules. It multiplies an item's rate by its fatigue, a taste and a session's mood.

    Tastes are factors of each user's clicks less those expected: by topic, or with no attributes,
    by item. The mood is a posterior over the topics, from the session's pages so far.
    """

    def __init__(self, world: World) -> None:
        super().__init__(world)
        self._column = self._topic if world.tagged else np.arange(world.items)
        columns = len(TOPICS) if world.tagged else world.items
        self._surplus, self._expected = np.zeros((2, world.users, columns), np.float32)
        self._basis = self._rng.standard_normal((columns, _FACTORS)).astype(np.float32)
        self._factors = np.zeros_like(self._basis)
        self._interest = np.ones((world.users, world.items), np.float32)
        self._moods = np.zeros((world.users, len(TOPICS)))  # log-likelihoods
        self._rounds = 0

    def _personal(self, users: Array) -> Array:
        factors = self._factors
        pairs = (factors[:, :, None] * factors[:, None]).reshape(len(factors), -1)
        precision = (self._expected[users] @ pairs).reshape(-1, _FACTORS, _FACTORS)
        pull = self._surplus[users] @ factors
        tastes = np.linalg.solve(precision + np.eye(_FACTORS), pull[..., None])[..., 0]
        lift = np.exp((tastes @ factors.T).clip(-3, 1.5))[:, self._column]
        likelihood = np.exp(self._moods[users])
        mood = 1 + np.expm1(self.world.mood) * likelihood / likelihood.sum(1, keepdims=True)
        return self._interest[users] * lift * mood[:, self._topic]

    def _clear(self, slot: int) -> None:
        super()._clear(slot)
        self._interest[:, slot] = 1
        if not self.world.tagged:
            self._surplus[:, slot] = self._expected[:, slot] = self._factors[slot] = 0

    def _learn(self, pages: Pages) -> None:
        users, slots, clicked, disliked, looks = pages
        looks = looks * self._interest[users, slots]
        expected = looks * np.divide(*self._evidence())[slots]
        np.add.at(self._surplus, (users, self._column[slots]), clicked - expected - disliked)
        np.add.at(self._expected, (users, self._column[slots]), expected)
        if self.world.tagged:
            moods = np.zeros_like(self._moods)  # a session ends with a round that has no page
            moods[users] = self._moods[users]
            told = self.world.mood * clicked - np.expm1(self.world.mood) * expected / 2
            np.add.at(moods, (users, self._topic[slots]), told)
            self._moods = moods.clip(-20, 20)
        self._interest[users, slots] *= np.where(clicked | disliked, 0, self.world.fatigue)
        super()._learn(pages._replace(looks=looks))
        self._rounds += 1
        if self._rounds % 5 == 0:
            self._factorise()

    def _factorise(self) -> None:
        """Two steps of subspace iteration, from the last basis."""
        scaled = self._surplus / np.sqrt(self._expected + 1)
        for _ in range(2):
            self._basis, triangle = np.linalg.qr(scaled.T @ (scaled @ self._basis))
        factors = self._basis * np.sqrt(np.abs(triangle.diagonal()))
        lengths = np.linalg.norm(factors, axis=1, keepdims=True)
        self._factors = self.world.taste * factors / (lengths + lengths.mean() + 1e-9)


class _Numbers(dict):
    """Numbers names in the order in which they come."""

    def __missing__(self, name: object) -> int:
        return self.setdefault(name, len(self))


HAND_BUILT = {"trending": Trending, "bandit": Bandit, "neighbours": Neighbours, "insider": Insider}
