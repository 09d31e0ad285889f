"""A simulated feed: seeded users who react to whatever lists they are served.

It knows nothing of any ranker, and a ranker sees only the messages that a real feed would send.
Its tastes are made up, so it shows that learning works, not how well it does on people.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from freshrank.messages import Feedback, Impression, ItemUpdate, UserUpdate

TOPICS = (
    "cooking",
    "travel",
    "music",
    "sports",
    "science",
    "politics",
    "gaming",
    "fashion",
    "finance",
    "movies",
    "gardening",
    "pets",
)
_COUNTRIES = ("BR", "DE", "IN", "JP", "US")
_AGES = ("18-24", "25-39", "40-59", "60+")
_AUTHORS_PER_TOPIC = 5

# The log-odds of a click in the first position: this base, plus taste and quality, each of
# which has unit variance.
_CLICK_BASE = -2.0
_TASTE_WEIGHT = 1.2
_QUALITY_WEIGHT = 0.6
_POSITION_DECAY = 0.3  # attention is (1 + position) ** -decay
_CLICK_AGAIN = 0.03  # what is left of an item's click chance once the user has reacted to it
_CLICK_ON_DISLIKED_TOPIC = 0.005
_DISLIKE_ON_DISLIKED_TOPIC = 0.36
_DISLIKE_ELSEWHERE = 0.005


@dataclass(frozen=True)
class Activity:
    """One round's messages, each list in time order. Apply `items` before the others."""

    items: list[ItemUpdate]
    impressions: list[Impression]
    clicks: list[Feedback]
    dislikes: list[Feedback]


class Feed:
    """A catalogue and its audience. The same seed and calls give the same messages.

    Args:
        seed: decides the users, the items and every reaction.
        users: the size of the audience.
        items: the number of live items, which stays the same as they come and go.
        slate: how many items a visitor is shown.
        reaction_ms: feedback follows its impression by at least 1 ms and at most this.
        spread_ms: a round's visits fall in the `spread_ms` from its `now_ms` on.
        drift: how far a taste moves in one visit; it is mostly new after `2 / drift**2` visits.
        turnover: the mean number of new items for each visit. Each replaces the oldest.
    """

    def __init__(
        self,
        seed: int,
        users: int = 300,
        items: int = 600,
        slate: int = 10,
        *,
        reaction_ms: int = 3000,
        spread_ms: int = 100,
        drift: float = 0.05,
        turnover: float = 0.05,
    ) -> None:
        if min(users, slate, reaction_ms, spread_ms) < 1 or items < slate:
            raise ValueError("users, slate and the times must be positive, and items >= slate")
        if not (0 <= drift <= 1 and turnover >= 0):
            raise ValueError("drift must be from 0 to 1, and turnover must not be negative")
        self._rng = rng = np.random.default_rng(seed)
        self._slate, self._reaction_ms, self._spread_ms = slate, reaction_ms, spread_ms
        self._drift, self._turnover = drift, turnover
        self._visits = 0

        self._users = [f"user-{number:03d}" for number in range(users)]
        self._user_index = {user: number for number, user in enumerate(self._users)}
        self._country = rng.integers(len(_COUNTRIES), size=users)
        self._age = rng.integers(len(_AGES), size=users)
        # An age group shares part of its taste, so attributes say something about a new user.
        shared = rng.standard_normal((len(_AGES), len(TOPICS)))[self._age]
        self._taste = 0.4 * shared + np.sqrt(1 - 0.4**2) * rng.standard_normal(shared.shape)
        least_liked = self._taste.argsort(axis=1).argsort(axis=1)
        self._dislikes = least_liked < rng.integers(1, 3, size=(users, 1))

        # Live items sit in a ring of slots, so memory stays the same however long the feed runs.
        self._author_quality = rng.standard_normal((len(TOPICS), _AUTHORS_PER_TOPIC))
        self._topic = np.zeros(items, np.int64)
        self._quality = np.zeros(items)
        self._reacted = np.zeros((users, items), np.bool_)
        self._slots: dict[str, int] = {}
        self._live: dict[int, ItemUpdate] = {}
        self._published = 0
        for _ in range(items):
            self._publish()

    def catalogue(self) -> list[ItemUpdate]:
        """The items that are live now, oldest first."""
        return list(self._live.values())

    def profiles(self) -> list[UserUpdate]:
        return [
            UserUpdate(user, {"country": _COUNTRIES[country], "age": _AGES[age]})
            for user, country, age in zip(self._users, self._country, self._age, strict=True)
        ]

    def topic_of(self, item: str) -> str:
        """The topic of any item that the feed has made, live or removed."""
        return item.rpartition("-")[0]

    def disliked_topics(self, user: str) -> list[str]:
        """Hidden truth, for reports and tests."""
        return [TOPICS[topic] for topic in np.flatnonzero(self._dislikes[self._user_index[user]])]

    def click_chances(self, user: str) -> dict[str, float]:
        """Hidden truth: the chance of a click on each live item, were it shown first."""
        slots = np.fromiter(self._slots.values(), np.int64)
        chances = self._click_chances(np.array([self._user_index[user]]), slots)
        return dict(zip(self._slots, chances.tolist(), strict=True))

    def round(self, now_ms: int, lists: Mapping[str, Sequence[str]], visitors: int) -> Activity:
        """Let `visitors` distinct users see the top of their list in `lists`, and react.

        Removed and unknown items are passed over, and random live ones fill a short list.
        """
        if not 0 <= visitors <= len(self._users):
            raise ValueError(f"visitors must be from 0 to {len(self._users)}, not {visitors}")
        rng = self._rng
        arrivals = min(rng.poisson(self._turnover * visitors), len(self._topic))
        updates = [update for _ in range(arrivals) for update in self._publish()]

        users = rng.choice(len(self._users), visitors, replace=False)
        shown_ms = now_ms + np.sort(rng.integers(self._spread_ms, size=visitors))
        slates = [self._fill(lists.get(self._users[user], ())) for user in users]
        slots = np.array(slates, np.int64).reshape(visitors, self._slate)
        impressions = [
            Impression(
                self._users[user],
                items=[self._live[slot].item for slot in slate],
                ts=ts,
                id=f"visit-{self._visits + number}",
            )
            for number, (user, slate, ts) in enumerate(
                zip(users, slates, shown_ms.tolist(), strict=True)
            )
        ]
        self._visits += visitors

        clicked, disliked = self._react(users, slots)
        # Keeps each taste's variance, so that users change without growing more extreme.
        self._taste[users] *= np.sqrt(1 - self._drift**2)
        self._taste[users] += self._drift * rng.standard_normal((visitors, len(TOPICS)))
        return Activity(
            updates,
            impressions,
            self._feedback("click", clicked, impressions, slots, shown_ms),
            self._feedback("dislike", disliked, impressions, slots, shown_ms),
        )

    def _publish(self) -> list[ItemUpdate]:
        """Make an item, and remove the oldest if the catalogue is full."""
        rng, slot = self._rng, self._published % len(self._topic)
        updates = []
        if oldest := self._live.pop(slot, None):
            del self._slots[str(oldest.item)]
            updates.append(ItemUpdate(oldest.item, removed=True))
        topic, author = rng.integers(len(TOPICS)), rng.integers(_AUTHORS_PER_TOPIC)
        length = rng.standard_normal()
        # Authors and length give part of an item's quality away; clicks must reveal the rest.
        known = 0.6 * self._author_quality[topic, author] - 0.3 * length
        self._quality[slot] = known + np.sqrt(1 - 0.6**2 - 0.3**2) * rng.standard_normal()
        self._topic[slot] = topic
        self._reacted[:, slot] = False
        item = f"{TOPICS[topic]}-{self._published:04d}"
        self._published += 1
        self._slots[item] = slot
        self._live[slot] = ItemUpdate(
            item,
            {
                "topic": TOPICS[topic],
                "author": f"{TOPICS[topic]}-author-{author}",
                "length_s": round(90 * float(np.exp(0.7 * length))),
            },
        )
        return [*updates, self._live[slot]]

    def _fill(self, served: Sequence[str]) -> list[int]:
        slots = dict.fromkeys(self._slots[item] for item in served if item in self._slots)
        if len(slots) < self._slate:
            random = self._rng.choice(len(self._topic), self._slate, replace=False)
            slots.update(dict.fromkeys(random.tolist()))
        return list(slots)[: self._slate]

    def _click_chances(
        self, users: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> NDArray[np.float64]:
        topics = self._topic[slots]
        taste, quality = self._taste[users, topics], self._quality[slots]
        chance = 1 / (1 + np.exp(-_CLICK_BASE - _TASTE_WEIGHT * taste - _QUALITY_WEIGHT * quality))
        chance = np.where(self._dislikes[users, topics], _CLICK_ON_DISLIKED_TOPIC, chance)
        return np.where(self._reacted[users, slots], _CLICK_AGAIN * chance, chance)

    def _react(
        self, users: NDArray[np.int64], slots: NDArray[np.int64]
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        users = users[:, None]
        attention = np.arange(1.0, self._slate + 1) ** -_POSITION_DECAY
        clicked = self._rng.random(slots.shape) < attention * self._click_chances(users, slots)
        unwelcome = self._dislikes[users, self._topic[slots]]
        chance = np.where(unwelcome, _DISLIKE_ON_DISLIKED_TOPIC, _DISLIKE_ELSEWHERE)
        disliked = ~clicked & (self._rng.random(slots.shape) < chance)
        self._reacted[users, slots] |= clicked | disliked
        return clicked, disliked

    def _feedback(
        self,
        kind: str,
        happened: NDArray[np.bool_],
        impressions: list[Impression],
        slots: NDArray[np.int64],
        shown_ms: NDArray[np.int64],
    ) -> list[Feedback]:
        visits, positions = np.nonzero(happened)
        times = shown_ms[visits] + self._rng.integers(1, self._reaction_ms + 1, size=len(visits))
        return [
            Feedback(
                impressions[visit].user,
                self._live[slots[visit, position]].item,
                ts=ts,
                id=f"{impressions[visit].id}-{kind}-{position}",
                impression=impressions[visit].id,
            )
            for ts, visit, position in sorted(
                zip(times.tolist(), visits.tolist(), positions.tolist(), strict=True)
            )
        ]
