"""A simulated feed: seeded users who react to whatever lists they are served.

It knows nothing of any ranker, and a ranker sees only the messages that a real feed would send.
Its tastes are made up, so it shows that learning works, not how well it does on people.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from freshrank.demo.worlds import World
from freshrank.kernels.columns import Array
from freshrank.messages import Attributes, Feedback, Impression, ItemUpdate, UserUpdate

TOPICS = (
    *("cooking", "travel", "music", "sports", "science", "politics", "gaming", "fashion"),
    *("finance", "movies", "gardening", "pets", "history", "health", "cars", "books"),
)
_COUNTRIES = ("BR", "DE", "IN", "JP", "US")  # they say nothing about a taste
_AGES = ("18-24", "25-39", "40-59", "60+")
_AUTHORS_PER_TOPIC = 7
_DIMENSIONS = 10  # of the space of tastes
_MATCH_SCALE = 0.8  # tastes lie along the topics, which widens their match with items
_OWN_SHARE = 0.25  # of a vector's variance, beside that from its topics
_AUTHOR_SHARE, _LENGTH_SHARE = 0.3, 0.05  # of the variance of quality; clicks must reveal the rest
_STRAY_DISLIKE = 0.002


@dataclass(frozen=True)
class Activity:
    """One round's messages, each list in time order. `items` come and go as the round ends."""

    items: list[ItemUpdate]
    impressions: list[Impression]
    clicks: list[Feedback]
    dislikes: list[Feedback]


class Truth(NamedTuple):
    """What was hidden behind a round's pages. Each array is [visitors, slate]."""

    click: Array  # the chance, at that place on the page
    dislike: Array
    is_repeat: Array  # whether the user had been shown the item before


class Feed:
    """A catalogue and its audience, under the rules of a `World`.

    The seed decides the users, the items, and who visits in what mood, whatever is served. Live
    items sit in a ring of slots, so memory stays the same however long the feed runs.
    """

    def __init__(self, world: World, seed: int = 0) -> None:
        self.world = world
        self._rng, self._reactions = rng, _ = np.random.default_rng(seed).spawn(2)
        topics = rng.standard_normal((len(TOPICS), _DIMENSIONS))
        self._topics = _unit(topics - topics.mean(0))

        users = world.users
        self._users = [f"user-{number:03d}" for number in range(users)]
        self._activity = np.arange(1.0, users + 1) ** -world.skew
        self._country = rng.integers(len(_COUNTRIES), size=users)
        self._age = rng.integers(len(_AGES), size=users)
        favourites = _unit(self._topics[rng.integers(len(TOPICS), size=(users, 2))].sum(1))
        own = _mixed(favourites, self._directions(users), _OWN_SHARE)
        self._tastes = _unit(_mixed(own, self._directions(len(_AGES))[self._age], world.profiled))
        least_liked = (self._tastes @ self._topics.T).argsort(1).argsort(1)
        self._hates = least_liked < rng.integers(1, 3, size=(users, 1))

        self.items = [""] * world.items  # the live ones, by slot
        self._slots: dict[str, int] = {}
        self._attributes: list[Attributes] = [{}] * world.items
        self._author_quality = rng.standard_normal((len(TOPICS), _AUTHORS_PER_TOPIC))
        self._topic, self._number = np.zeros((2, world.items), np.int64)
        self._quality = np.zeros(world.items)
        self._vectors = np.zeros((world.items, _DIMENSIONS))
        self._interest = np.ones((users, world.items), np.float32)  # what showings have left
        self._was_shown = np.zeros((users, world.items), np.bool_)
        self._published = self._pages = 0
        for _ in range(world.items):
            self._publish()

        self._present, self._moods = np.zeros((2, 0), np.int64)
        self._turn_sessions()

    @property
    def visitors(self) -> list[str]:
        """Who sees a page in the next round, those in the longest sessions first."""
        return [self._users[user] for user in self._present.tolist()]

    def catalogue(self) -> list[ItemUpdate]:
        """The items that are live now, oldest first."""
        return [ItemUpdate(item, self._attributes[slot]) for item, slot in self._slots.items()]

    def profiles(self) -> list[UserUpdate]:
        return [
            UserUpdate(user, {"country": _COUNTRIES[country], "age": _AGES[age]})
            for user, country, age in zip(self._users, self._country, self._age, strict=True)
            if self.world.profiled
        ]

    def topic_of(self, item: str) -> str:
        """Hidden truth: the topic of any item that the feed has made, live or removed."""
        return item.rpartition("-")[0]

    def disliked_topics(self, user: str) -> list[str]:
        """Hidden truth, for reports and tests."""
        return [TOPICS[topic] for topic in np.flatnonzero(self._hates[self._users.index(user)])]

    def click_chances(self) -> Array:
        """Hidden truth, [visitors, items]: the chance of a click, were that item shown first."""
        world, users = self.world, self._present
        life_left = (self._number - self._published) / world.items + 1
        own = world.base + world.quality * self._quality + world.ageing * (life_left - 0.5)
        logits = world.taste * self._tastes[users] @ self._vectors.T + own
        logits += world.mood * (self._topic == self._moods[:, None])
        return np.asarray(self._interest[users] / (1 + np.exp(-logits)))

    def round(self, now_ms: int, lists: Sequence[Sequence[str]]) -> tuple[Activity, Truth]:
        """Each of `visitors` sees the top of their list soon after `now_ms`, and reacts.

        Removed and unknown items are passed over, and random live ones fill a short list.
        """
        world, users, rng = self.world, self._present[:, None], self._reactions
        slots = np.array([self._fill(served) for served in lists])
        attention = np.arange(1.0, world.slate + 1) ** -world.position_bias
        click = attention * np.take_along_axis(self.click_chances(), slots, 1)
        is_hated = self._hates[users, self._topic[slots]]
        dislike = attention * (1 - click) * np.where(is_hated, world.hatred, _STRAY_DISLIKE)
        truth = Truth(click, dislike, self._was_shown[users, slots])

        luck = rng.random(slots.shape)
        reacted, clicked = luck < click + dislike, luck < click
        self._interest[users, slots] *= np.where(reacted, 0, world.fatigue)
        self._was_shown[users, slots] = True

        shown_ms = now_ms + 1 + np.sort(rng.integers(world.reaction_ms // 4, size=len(slots)))
        pages = zip(self.visitors, slots.tolist(), shown_ms.tolist(), strict=True)
        impressions = [
            Impression(user, [self.items[slot] for slot in page], ts=ts, id=f"visit-{number}")
            for number, (user, page, ts) in enumerate(pages, self._pages)
        ]
        self._pages += len(slots)
        reacted_ms = shown_ms[:, None] + 1 + rng.integers(world.reaction_ms, size=slots.shape)
        clicks = self._feedback(clicked, reacted_ms, slots, impressions)
        dislikes = self._feedback(reacted & ~clicked, reacted_ms, slots, impressions)

        arrivals = self._rng.poisson(world.turnover * len(slots))
        updates = [update for _ in range(arrivals) for update in self._publish()]
        self._turn_sessions()
        return Activity(updates, impressions, clicks, dislikes), truth

    def _directions(self, count: int) -> Array:
        return _unit(self._rng.standard_normal((count, _DIMENSIONS)))

    def _publish(self) -> list[ItemUpdate]:
        """Make an item, in the place of the oldest if the catalogue is full."""
        rng, slot = self._rng, self._published % self.world.items
        topic, stray, author = rng.integers([len(TOPICS), len(TOPICS), _AUTHORS_PER_TOPIC]).tolist()
        length, luck = rng.standard_normal(2).tolist()
        own = _mixed(luck, -length, _LENGTH_SHARE / (1 - _AUTHOR_SHARE))
        self._quality[slot] = _mixed(own, self._author_quality[topic, author], _AUTHOR_SHARE)
        # At this length, a vector's match with a taste has a variance of about 1.
        vector = _mixed(self._topics[topic], self._directions(1)[0], _OWN_SHARE)
        self._vectors[slot] = vector * (_DIMENSIONS * _MATCH_SCALE) ** 0.5
        self._topic[slot], self._number[slot] = topic, self._published
        self._interest[:, slot], self._was_shown[:, slot] = 1, False

        attributes: Attributes = {
            "topic": TOPICS[topic if rng.random() < self.world.tagged else stray],
            "author": f"{TOPICS[topic]}-author-{author}",
            "length_s": round(90 * 2**length),
        }
        self._attributes[slot] = attributes if self.world.tagged else {}
        oldest, item = self.items[slot], f"{TOPICS[topic]}-{self._published:04d}"
        self._slots.pop(oldest, None)
        self.items[slot], self._slots[item] = item, slot
        self._published += 1
        return [ItemUpdate(oldest, removed=True), ItemUpdate(item, self._attributes[slot])]

    def _turn_sessions(self) -> None:
        """Some sessions end, and as many begin."""
        world, rng, present = self.world, self._rng, self._present
        moved = _mixed(self._tastes[present], self._directions(len(present)), world.drift**2)
        self._tastes[present] = _unit(moved)
        stays = rng.random(len(present)) < world.staying
        weights = self._activity.copy()
        weights[present[stays]] = 0
        count = world.visitors - int(stays.sum())
        if count:
            begun = rng.choice(world.users, count, replace=False, p=weights / weights.sum())
            self._present = np.append(present[stays], begun)
        self._moods = np.append(self._moods[stays], rng.integers(len(TOPICS), size=count))

    def _fill(self, served: Sequence[str]) -> list[int]:
        size = self.world.slate
        slots = dict.fromkeys(self._slots[item] for item in served if item in self._slots)
        if len(slots) < size:
            slots |= dict.fromkeys(self._reactions.choice(len(self.items), size, False).tolist())
        return list(slots)[:size]

    def _feedback(
        self, happened: Array, times: Array, slots: Array, impressions: list[Impression]
    ) -> list[Feedback]:
        found = np.c_[times[happened], np.argwhere(happened), slots[happened]]
        return [
            Feedback(
                impressions[page].user,
                self.items[slot],
                ts=ts,
                id=f"{impressions[page].id}-{place}",
                impression=impressions[page].id,
            )
            for ts, page, place, slot in sorted(found.tolist())
        ]


def _unit(vectors: Array) -> Array:
    return np.asarray(vectors / np.linalg.norm(vectors, axis=-1, keepdims=True))


def _mixed(first: Array | float, second: Array | float, share: float) -> Array:
    """Two independent things of equal variance as one, of which the second explains `share`."""
    return np.asarray((1 - share) ** 0.5 * first + share**0.5 * second)
