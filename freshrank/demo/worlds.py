"""The simulated worlds: what kind of feed each is, as numbers that can be varied."""

from dataclasses import dataclass, replace
from typing import Self

from freshrank.errors import FreshrankError


@dataclass(frozen=True)
class World:
    """The rules of a simulated feed. Weights are in log-odds of a click in first place."""

    users: int
    items: int  # live at any time
    turnover: float  # new items for each page shown; each replaces the oldest
    base: float  # for an average item and user
    taste: float  # for one standard deviation of the match between a user and an item
    quality: float  # for one standard deviation of an item's own appeal
    mood: float  # for the topic that a session happens to be after
    ageing: float  # lost over an item's life
    fatigue: float  # the share of its chance that an item keeps each time that it is passed over
    tagged: float  # the share of items whose `topic` is true; at 0 they have no attributes
    profiled: float  # the share of a taste's variance that the age group explains; at 0, no profile

    visitors: int = 70  # each sees one page in a round
    slate: int = 10  # items on a page
    staying: float = 0.6  # the chance that a session goes on for another page
    skew: float = 0.6  # the n-th most active user begins n ** -skew as many sessions as the first
    position_bias: float = 0.4  # the n-th place is looked at with chance n ** -position_bias
    hatred: float = 0.25  # the chance of a dislike, on looking at an item of a hated topic
    drift: float = 0.02  # how far a taste moves with a page; it is mostly new after 2 / drift ** 2
    round_ms: int = 120_000
    reaction_ms: int = 20_000  # the longest that feedback takes

    def __post_init__(self) -> None:
        shares = ["turnover", "fatigue", "tagged", "profiled", "staying", "hatred", "drift"]
        rules = {
            "visitors must be from 1 to users": 1 <= self.visitors <= self.users,
            "slate must be from 1 to items": 1 <= self.slate <= self.items,
            "reaction_ms must be from 4 to half of round_ms": (
                4 <= self.reaction_ms <= self.round_ms // 2
            ),
            **{f"{name} must be from 0 to 1": 0 <= getattr(self, name) <= 1 for name in shares},
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise FreshrankError(f"not a possible world: {'; '.join(broken)}")

    def scaled(self, size: float) -> Self:
        """A world for a run of `size` times as many pages, in which a user sees as many."""
        return replace(
            self,
            users=round(self.users * size),
            items=round(self.items * size**0.5),
            visitors=round(self.visitors * size**0.5),
        )


WORLDS = {
    # Many light users, and stories that age and are gone within hours.
    "news": World(
        users=2400,
        items=900,
        turnover=0.07,
        base=-3.6,
        taste=1.0,
        quality=0.6,
        mood=0.9,
        ageing=1.4,
        fatigue=0.45,
        tagged=0.8,
        profiled=0.1,
    ),
    # Heavy users who soon tire of an item, whose tastes only other users' clicks can tell.
    "video": World(
        users=650,
        items=3200,
        turnover=0.008,
        base=-2.5,
        taste=1.3,
        quality=0.5,
        mood=1.0,
        ageing=0,
        fatigue=0.3,
        tagged=0,
        profiled=0,
    ),
    # What a session is after matters most, and showing an item again pays.
    "shop": World(
        users=1600,
        items=2200,
        turnover=0.003,
        base=-3.3,
        taste=0.7,
        quality=0.55,
        mood=2.3,
        ageing=0,
        fatigue=0.85,
        tagged=0.9,
        profiled=0.1,
    ),
}
